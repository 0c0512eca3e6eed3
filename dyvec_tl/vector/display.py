"""How a vector shows itself: a few settings, and its map."""

from html import escape
from typing import TYPE_CHECKING

from torch.nn.functional import adaptive_avg_pool1d

if TYPE_CHECKING:
    from dyvec_tl.vector.core import DyVec

_MAP_WIDTH, _ROW_HEIGHT, _MARGIN, _COLOUR = 480, 12, 42, "#0072b2"
_MAX_COLUMNS = 240  # Finer segments are averaged, or they would add megabytes to a notebook.


def summary(vector: "DyVec") -> dict[str, str]:
    model = vector.fingerprint
    return {
        "model": model.name + (" (processed weights)" if model.processed else ""),
        "site": vector.site,
        "mask": f"{vector.mask.sum():.4g} of {model.n_layers} x {vector.segments} positions",
        "strategy": f"alpha = {vector.alpha:g}, beta = {vector.beta:g}",
        "steer": vector.steer,
        "search": f"{vector.search.get('name')}, seed {vector.seed}",
        "shots": str(len(vector.shots)),
        "labels": ", ".join(vector.labels) if vector.labels else "none (open answers)",
    }


def to_html(vector: "DyVec") -> str:
    rows = "".join(
        f'<tr><th>{name}</th><td style="text-align:left">{escape(value)}</td></tr>'
        for name, value in summary(vector).items()
    )
    layout = "display:flex;flex-wrap:wrap;gap:2em;align-items:center"
    return f'<div class="tex2jax_ignore" style="{layout}">{_map(vector)}<table>{rows}</table></div>'


def _map(vector: "DyVec") -> str:
    layers, segments = vector.mask.shape
    shown = adaptive_avg_pool1d(vector.mask, min(segments, _MAX_COLUMNS))
    height, width = layers * _ROW_HEIGHT, _MAP_WIDTH / shown.shape[1]
    cells = "".join(
        f'<rect x="{segment * width:.1f}" y="{height - (layer + 1) * _ROW_HEIGHT}" '
        f'width="{width:.2f}" height="{_ROW_HEIGHT}" opacity="{value:.2f}"/>'
        for layer, row in enumerate(shown.tolist())
        for segment, value in enumerate(row)
        if value >= 0.005
    )
    return (
        f'<svg role="img" aria-label="The mask, by layer and segment" font-size="11" '
        f'width="{_MAP_WIDTH + _MARGIN}" height="{height + 20}" fill="currentColor" '
        f'viewBox="-{_MARGIN} 0 {_MAP_WIDTH + _MARGIN} {height + 20}">'
        f'<rect width="{_MAP_WIDTH}" height="{height}" fill="white" stroke="grey"/>'
        f'<g fill="{_COLOUR}">{cells}</g><g text-anchor="end">'
        f'<text x="-4" y="10">{layers - 1}</text><text x="-4" y="{height / 2 + 4}">layer</text>'
        f'<text x="-4" y="{height}">0</text></g>'
        f'<text y="{height + 14}">segments 0 to {segments - 1}; darker is injected</text></svg>'
    )
