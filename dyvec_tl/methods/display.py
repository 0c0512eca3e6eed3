"""How an intervention or a shared map shows itself: a few facts, and its map."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import Literal

from einops import reduce
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.edits.edit import Edit
from dyvec_tl.edits.segments import widen
from dyvec_tl.files import without_folders
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.models.heads import head_names
from dyvec_tl.models.sites import SITES, Site

_MAP_WIDTH, _ROW_HEIGHT, _MARGIN, _COLOUR = 480, 12, 42, "#0072b2"
_MOST_NAMED = 32
_MAX_COLUMNS = 48  # More than this read as a barcode.


def describe_edits(edits: Sequence[Edit], model: Fingerprint) -> dict[str, str]:
    facts = {"model": model_name(model)}
    for number, edit in enumerate(edits, 1):
        parts = {
            "site": edit.site,
            "mask": describe_mask(edit.mask, edit.site, model),
            "strategy": f"alpha = {edit.alpha:g}, beta = {edit.beta:g}",
            "steer": edit.steer + ("" if edit.answer_latents is None else ", with answer latents"),
        }
        facts |= parts if len(edits) == 1 else {f"edit {number}": "; ".join(parts.values())}
    return facts


def model_name(model: Fingerprint) -> str:
    return without_folders(model.name) + (" (processed weights)" if model.processed else "")


def unit_name(site: Site, segments: int, model: Fingerprint) -> str:
    """What a column of the mask is."""
    return "head" if SITES[site].is_heads and segments == model.n_heads else "segment"


def describe_mask(mask: Tensor, site: Site, model: Fingerprint) -> str:
    layers, segments = mask.shape
    units = "heads" if unit_name(site, segments, model) == "head" else "positions"
    used, total = int(mask.count_nonzero()), float(mask.detach().sum())
    soft = "" if total == used else f", with soft gates of {total / used:.2g} on average"
    named = (
        f" ({', '.join(head_names(mask))})" if units == "heads" and 0 < used <= _MOST_NAMED else ""
    )
    return f"{used} of {layers} x {segments} {units}{soft}{named}"


def pooled(
    values: Float[Tensor, "layer segment"], columns: int, how: Literal["mean", "sum"] = "mean"
) -> Float[Tensor, "layer column"]:
    """Pool a map into equal columns. At the ``"aha"`` site, ``n_heads`` columns are the heads.

    Gates are averaged, and effects are summed. A segment that lies in several columns is shared
    among them in proportion, so a layer's total effect stays the same.
    """
    segments = values.shape[1]
    fine = widen(values.detach().cpu().float(), math.lcm(segments, columns))
    means = reduce(fine, "layer (column part) -> layer column", "mean", column=columns)
    return means if how == "mean" else means * segments / columns


def gate_columns(segments: int, model: Fingerprint) -> int:
    """How many columns to draw a mask in. Heads are never pooled, and nor are a few segments."""
    return segments if segments <= max(_MAX_COLUMNS, model.n_heads) else model.n_heads


def to_text(kind: str, facts: Mapping[str, str]) -> str:
    """The facts, one on each line, under the name of the ``kind`` of thing that they describe."""
    width = max(map(len, facts))
    return "\n".join([kind, *(f"  {name:{width}}  {value}" for name, value in facts.items())])


def to_html(masks: Mapping[Site, Tensor], model: Fingerprint, facts: Mapping[str, str]) -> str:
    rows = "".join(
        f'<tr><th>{escape(name)}</th><td style="text-align:left">{escape(value)}</td></tr>'
        for name, value in facts.items()
    )
    maps = "".join(_map(mask, site, model) for site, mask in masks.items())
    layout = "display:flex;flex-wrap:wrap;gap:2em;align-items:center"
    return f'<div class="tex2jax_ignore" style="{layout}">{maps}<table>{rows}</table></div>'


def _map(mask: Tensor, site: Site, model: Fingerprint) -> str:
    layers, segments = mask.shape
    shown, unit = pooled(mask, gate_columns(segments, model)), unit_name(site, segments, model)
    caption = f"{escape(site)}: {unit}s 0 to {segments - 1}"
    if shown.shape != mask.shape:
        caption += f", pooled into {shown.shape[1]}"
    height, width = layers * _ROW_HEIGHT, _MAP_WIDTH / shown.shape[1]
    cells = "".join(
        f'<rect x="{column * width:.1f}" y="{height - (layer + 1) * _ROW_HEIGHT}" '
        f'width="{width:.2f}" height="{_ROW_HEIGHT}" opacity="{value:.2f}"/>'
        for layer, row in enumerate(shown.tolist())
        for column, value in enumerate(row)
        if value >= 0.005
    )
    return (
        f'<svg role="img" aria-label="The mask, by layer and {unit}" font-size="11" '
        f'width="{_MAP_WIDTH + _MARGIN}" height="{height + 20}" fill="currentColor" '
        f'viewBox="-{_MARGIN} 0 {_MAP_WIDTH + _MARGIN} {height + 20}">'
        f'<rect width="{_MAP_WIDTH}" height="{height}" fill="white" stroke="grey"/>'
        f'<g fill="{_COLOUR}">{cells}</g><g text-anchor="end">'
        f'<text x="-4" y="10">{layers - 1}</text><text x="-4" y="{height / 2 + 4}">layer</text>'
        f'<text x="-4" y="{height}">0</text></g>'
        f'<text y="{height + 14}">{caption}; darker is in the mask</text></svg>'
    )
