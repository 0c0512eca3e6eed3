"""How an intervention shows itself: a few facts, and its map."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import Literal, NamedTuple, Self

from einops import reduce
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.edits.edit import Edit, widen
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.models.heads import head_name, head_names
from dyvec_tl.models.sites import SITES, Site

_MAP_WIDTH, _ROW_HEIGHT, _MARGIN = 480, 12, 42
_BLUE, _ORANGE = "#0072b2", "#d55e00"
_MOST_NAMED, _LARGEST = 32, 6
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
    return model.public.full_name + (" (processed weights)" if model.processed else "")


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


def describe_effects(effects: Tensor, site: Site, model: Fingerprint) -> str:
    """The whole fall in loss, and the heads that give the most of it or, elsewhere, the layers."""
    if SITES[site].is_heads:
        totals = pooled(effects, model.n_heads, "sum").flatten().tolist()
        names = [head_name(*divmod(number, model.n_heads)) for number in range(len(totals))]
    else:
        totals, names = effects.sum(1).tolist(), [f"layer {n}" for n in range(len(effects))]
    ranked = sorted(zip(totals, names, strict=True), reverse=True)[:_LARGEST]
    largest = ", ".join(f"{name} ({total:.2f})" for total, name in ranked if total > 0)
    return f"{effects.sum():.2f} nats in all" + (f"; most from {largest}" if largest else "")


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


class Picture(NamedTuple):
    """A vector's map, ready to draw in a notebook or a terminal.

    Attributes:
        shades: From -1 to 1. Only a harmful effect is below 0.
        totals: Each layer's effect, or the sum of its gates.
        caption: What the values and the columns are.
        scale: What the darkest shade stands for.
        has_heads: Whether the columns are heads.
    """

    shades: Float[Tensor, "layer column"]
    totals: Float[Tensor, " layer"]
    caption: str
    scale: str
    has_heads: bool

    @classmethod
    def of(cls, mask: Tensor, effects: Tensor | None, site: Site, model: Fingerprint) -> Self:
        """The effects, summed into H columns, or the mask if there are none."""
        segments, columns = mask.shape[1], model.n_heads
        if effects is None:
            columns = segments if segments <= max(_MAX_COLUMNS, columns) else columns
            values = pooled(mask, columns)
            what, how, top, scale = "Gates", "averaged", 1.0, "an open gate"
        else:
            values = pooled(effects, columns, "sum")
            top = float(values.abs().max()) or 1.0
            what, how, scale = "Effects", "summed", f"{top:.2g} nats"
        has_heads = unit_name(site, columns, model) == "head"
        unit = "head" if has_heads else "segment" if columns == segments else "column"
        caption = f"{what} at {site}, by layer and {unit}"
        if columns != segments:
            caption += f" ({segments} segments {how} into {columns})"
        totals = (mask if effects is None else effects).detach().cpu().sum(1)
        return cls(values / top, totals, caption, scale, has_heads)


def to_text(kind: str, facts: Mapping[str, str]) -> str:
    """The facts, one on each line, under the name of the ``kind`` of thing that they describe."""
    width = max(map(len, facts))
    return "\n".join([kind, *(f"  {name:{width}}  {value}" for name, value in facts.items())])


def to_html(pictures: Sequence[Picture], facts: Mapping[str, str]) -> str:
    rows = "".join(
        f'<tr><th>{escape(name)}</th><td style="text-align:left">{escape(value)}</td></tr>'
        for name, value in facts.items()
    )
    maps = "".join(map(_drawn, pictures))
    layout = "display:flex;flex-wrap:wrap;gap:2em;align-items:center"
    return f'<div class="tex2jax_ignore" style="{layout}">{maps}<table>{rows}</table></div>'


def _drawn(picture: Picture) -> str:
    layers, columns = picture.shades.shape
    height, width = layers * _ROW_HEIGHT, _MAP_WIDTH / columns

    def name(layer: int, column: int) -> str:
        return head_name(layer, column) if picture.has_heads else f"layer {layer}"

    cells = "".join(
        f'<rect x="{column * width:.1f}" y="{height - (layer + 1) * _ROW_HEIGHT}" '
        f'width="{width:.2f}" height="{_ROW_HEIGHT}" opacity="{abs(shade):.2f}" '
        f'fill="{_BLUE if shade > 0 else _ORANGE}">'
        f"<title>{name(layer, column)}</title></rect>"
        for layer, row in enumerate(picture.shades.tolist())
        for column, shade in enumerate(row)
        if abs(shade) >= 0.005
    )
    legend = f"Full blue is {picture.scale}."
    legend += " Orange raises the loss." if (picture.shades < 0).any() else ""
    return (
        f'<svg role="img" aria-label="{picture.caption}" font-size="11" '
        f'width="{_MAP_WIDTH + _MARGIN}" height="{height + 34}" fill="currentColor" '
        f'viewBox="-{_MARGIN} 0 {_MAP_WIDTH + _MARGIN} {height + 34}">'
        f'<rect width="{_MAP_WIDTH}" height="{height}" fill="white" stroke="grey"/>'
        f'{cells}<g text-anchor="end">'
        f'<text x="-4" y="10">{layers - 1}</text><text x="-4" y="{height / 2 + 4}">layer</text>'
        f'<text x="-4" y="{height}">0</text></g>'
        f'<text y="{height + 14}">{picture.caption}</text>'
        f'<text y="{height + 28}">{legend}</text></svg>'
    )
