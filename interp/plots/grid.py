"""A (layer, segment) map, made ready for either kind of figure."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d

from interp.analyses.positions import Map, Mapped, labelled, mask_of, plain, unit_of

_MAX_COLUMNS = 48  # More than this read as a barcode. A vector's own view has the same limit.


@dataclass(frozen=True, eq=False)
class Grid:
    """A map's values, and how to show them.

    Attributes:
        values: Every position's value. One that is outside the mask has NaN.
        unit: What a column is.
        label: What the values are.
    """

    values: Map
    unit: str = "segment"
    label: str = "mask"

    @classmethod
    def of(cls, values: Map | Mapped, within: Mapped | None = None, unit: str = "") -> Self:
        if isinstance(values, Mapped):
            values = labelled(mask_of(values), "mask", values)
        if not isinstance(values, Tensor) or values.ndim != 2:
            raise ValueError("A map must be a vector, a shared map or a [layer, segment] tensor.")
        label, own_unit = getattr(values, "legend", ("value", "head or segment"))
        values = plain(values)
        if within is not None:
            if (mask := mask_of(within)).shape != values.shape:
                raise ValueError(
                    f"The values have shape {list(values.shape)}, but the mask {list(mask.shape)}."
                )
            unit, values = unit or unit_of(within), values.masked_fill(mask == 0, torch.nan)
        return cls(values, unit or own_unit, label)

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
        means = adaptive_avg_pool1d(self.values.nan_to_num(), self.columns)
        inside = adaptive_avg_pool1d((~self.values.isnan()).float(), self.columns)
        return means.masked_fill(inside == 0, torch.nan).numpy()

    @property
    def caption(self) -> str:
        if self.columns == self.segments:
            return self.unit
        return f"{self.unit} ({self.segments} pooled into {self.columns} means)"

    @property
    def totals(self) -> list[float]:
        return self.values.nansum(1).tolist()
