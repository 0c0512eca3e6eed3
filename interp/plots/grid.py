"""A (layer, segment) map, made ready for either kind of figure."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dyvec_tl.methods.display import pooled
from dyvec_tl.methods.steering import swap_or_itself
from dyvec_tl.models.heads import Heads, head_name
from interp.analyses.heads import head_mask
from interp.analyses.positions import (
    EFFECT,
    GATE,
    LabelledMap,
    Map,
    Mapped,
    effects_of,
    labelled,
    mask_of,
    plain,
    site_of,
    unit_of,
)

_MAX_COLUMNS = 48  # More than this read as a barcode.
_NAMED, _FAINT = 6, 0.02  # A head with less than this share of the largest effect isn't named.


@dataclass(frozen=True, eq=False)
class Grid:
    """A map's values, and how to show them.

    Attributes:
        values: Every position's value. One that is outside the mask has NaN.
        unit: What a column is.
        label: What the values are.
        title: What a vector's figure shows, unless the user gives another title.
        marked: 1 for each ``[layer, head]`` to mark.
    """

    values: Map
    unit: str = "segment"
    label: str = GATE
    title: str = ""
    marked: Map | None = None

    @classmethod
    def of(
        cls,
        given: Map | Mapped,
        within: Mapped | None = None,
        unit: str = "",
        circuit: Heads | None = None,
    ) -> Self:
        """A vector is shown by its effects if it has any, and anything else by its gates."""
        given, within = swap_or_itself(given), swap_or_itself(within)
        values, title = _picture_of(given) if isinstance(given, Mapped) else (given, "")
        if not isinstance(values, Tensor) or values.ndim != 2:
            raise ValueError("A map must be a vector, a circuit or a [layer, segment] tensor.")
        if isinstance(values, LabelledMap):
            label, own_unit = values.label, values.unit
        else:
            is_binary = bool(((values == 0) | (values == 1)).all() and values.any())
            label, title = (GATE, "Gates") if is_binary else ("value", "")
            own_unit = "segment"
        values = plain(values)
        if within is not None:
            mask = mask_of(within)
            if label == EFFECT and len(mask) == len(values):
                mask = pooled(mask, values.shape[1])
            if mask.shape != values.shape:
                raise ValueError(
                    f"The values have shape {list(values.shape)}, but the mask {list(mask.shape)}."
                )
            values = values.masked_fill(mask == 0, torch.nan)
            own_unit = own_unit if label == EFFECT else unit_of(within)
        unit = unit or own_unit
        marked = None if circuit is None else _marked(circuit, [given, within], values, unit)
        return cls(values, unit, label, title, marked)

    @property
    def segments(self) -> int:
        return self.values.shape[1]

    @property
    def columns(self) -> int:
        """How many are drawn. Heads are never pooled."""
        if self.segments <= _MAX_COLUMNS or self.unit == "head":
            return self.segments
        counts = range(_MAX_COLUMNS // 2, _MAX_COLUMNS + 1)
        return max((n for n in counts if self.segments % n == 0), default=_MAX_COLUMNS)

    @property
    def pooled(self) -> np.ndarray:
        """Each column's mean, in which a position outside the mask counts as 0."""
        means = pooled(self.values.nan_to_num(), self.columns)
        inside = pooled(~self.values.isnan(), self.columns)
        return means.masked_fill(inside == 0, torch.nan).numpy()

    @property
    def caption(self) -> str:
        if self.columns == self.segments:
            return self.unit
        return f"{self.unit} ({self.segments} pooled into {self.columns} means)"

    @property
    def totals(self) -> list[float]:
        return self.values.nansum(1).tolist()

    @property
    def notes(self) -> list[str]:
        """The lines under a title, which name the heads of largest effect and explain any marks."""
        notes = []
        if self.unit == "head" and self.label == EFFECT:
            best = self.values.nan_to_num().flatten().topk(min(_NAMED, self.values.numel()))
            is_visible = best.values > _FAINT * best.values[0].abs()
            places = (divmod(n, self.segments) for n in best.indices[is_visible].tolist())
            if names := ", ".join(head_name(*place) for place in places):
                notes.append(f"largest: {names}")
        if self.marked is not None and self.marked.any():
            how = "heads are outlined" if self.unit == "head" else "layers have arrows"
            notes.append(f"the circuit's {how}")
        return notes


def _picture_of(vector: Mapped) -> tuple[Map, str]:
    site = site_of(vector).upper()
    if (effects := effects_of(vector)) is None:
        return labelled(mask_of(vector), GATE, vector), f"Gates at {site}"
    values: Any = labelled(effects, EFFECT, vector)
    if values.unit != "head" and effects.shape[1] < vector.segments:
        values.unit = f"column ({vector.segments} segments summed into {effects.shape[1]})"
    return values, f"Effects at {site}"


def _marked(circuit: Heads, others: list[Any], values: Map, unit: str) -> Map:
    """A tensor's columns are heads only if it says so, but its rows are always layers."""
    models = [x.fingerprint for x in (*others, swap_or_itself(circuit)) if isinstance(x, Mapped)]
    n_heads = values.shape[1] if unit == "head" or not models else models[0].n_heads
    return head_mask(circuit, (len(values), n_heads))
