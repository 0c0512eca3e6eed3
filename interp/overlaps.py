"""How alike maps are, beside how alike they would be by chance."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import pandas as pd
import torch
from torch import Tensor

import dyvec_tl as dv

_PERMUTATIONS = 999


def overlap(vectors: Mapping[Any, dv.DyVec] | Sequence[dv.DyVec], seed: int = 0) -> pd.DataFrame:
    """The Jaccard overlap of each pair of masks, which for soft gates is sum(min) / sum(max).

    ``chance`` is its mean, and ``chance_low`` to ``chance_high`` its 95% range, when one mask's
    positions are shuffled. ``chance_within_layers`` shuffles each layer by itself: maps that beat
    only ``chance`` agree on layers, not on segments.
    """
    named = dict(vectors) if isinstance(vectors, Mapping) else dict(enumerate(vectors))
    if len(named) < 2 or len({(v.site, v.latents.shape) for v in named.values()}) > 1:
        raise ValueError("Overlap needs two or more vectors with the same site, layers and width.")
    generator, rows = torch.Generator().manual_seed(seed), []
    for first, second in combinations(named, 2):
        coarse, fine = sorted((named[first].mask, named[second].mask), key=Tensor.numel)
        observed = _jaccard(coarse, fine)
        anywhere = _by_chance(coarse.flatten()[None], coarse.shape, fine, generator)
        low, high = anywhere.quantile(torch.tensor([0.025, 0.975])).tolist()
        rows.append(
            {
                "first": first,
                "second": second,
                "overlap": float(observed),
                "chance": float(anywhere.mean()),
                "chance_low": low,
                "chance_high": high,
                "chance_within_layers": float(
                    _by_chance(coarse, coarse.shape, fine, generator).mean()
                ),
                "p_value": (1 + int((anywhere >= observed - 1e-6).sum())) / (1 + _PERMUTATIONS),
            }
        )
    return pd.DataFrame(rows)


def _by_chance(
    groups: Tensor, shape: torch.Size, other: Tensor, generator: torch.Generator
) -> Tensor:
    """Overlaps with ``other`` when each row of ``groups`` is shuffled."""
    orders = (torch.rand(groups.shape, generator=generator).argsort() for _ in range(_PERMUTATIONS))
    return torch.stack([_jaccard(groups.gather(1, order).view(shape), other) for order in orders])


def _jaccard(one: Tensor, other: Tensor) -> Tensor:
    common = math.lcm(one.shape[1], other.shape[1])
    one, other = (mask.repeat_interleave(common // mask.shape[1], dim=1) for mask in (one, other))
    return (one.minimum(other).sum() / one.maximum(other).sum()).nan_to_num(1.0)
