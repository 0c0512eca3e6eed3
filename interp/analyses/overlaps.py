"""How alike masks are, beside how alike they would be by chance."""

import math
import warnings
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

import dyvec_tl as dv
from dyvec_tl.checks import check_count
from dyvec_tl.edits.segments import widen
from interp.analyses.positions import (
    Map,
    Mapped,
    common_columns,
    is_whole_layers,
    mask_of,
    shuffled_within_layers,
    site_of,
)

_PERMUTATIONS = 999


def overlap(vectors: Mapping[Any, Mapped] | Sequence[Mapped], seed: int = 0) -> pd.DataFrame:
    """The Jaccard overlap of each pair of masks, which for soft gates is sum(min) / sum(max).

    ``chance`` is its mean, and ``chance_low`` to ``chance_high`` its 95% range, when one mask's
    positions are shuffled. ``chance_within_layers``, ``within_low`` and ``within_high`` shuffle
    each layer by itself. ``adjusted`` is 0 at that level and 1 for the same mask.

    ``p_value`` is the larger of the two shuffles' p-values, so masks that agree only on layers
    don't pass; ``p_anywhere`` is the first's. Both are NaN for fits that shared their noise or
    their start, which no shuffle accounts for. ``caveat`` says so.

    Args:
        vectors: Two or more vectors or shared maps, in a list or by name.
    """
    named = dict(vectors) if isinstance(vectors, Mapping) else dict(enumerate(vectors))
    if len(named) < 2 or len(set(map(_space, named.values()))) > 1:
        raise ValueError("Overlap needs two or more vectors with the same site, layers and width.")
    return compare_masks(named, {name: mask_of(vector) for name, vector in named.items()}, seed)


def compare_depths(vectors: Mapping[Any, Mapped], bins: int = 5) -> pd.DataFrame:
    """Compare where masks lie by relative depth, which also works across models of other shapes.

    The table has a row for each band of ``depth``, from 0 at a model's input to 1 at its output.
    Each mask has a column, with the share of its gates that lie in that band.

    Args:
        vectors: Circuits, vectors or shared maps, by name.
        bins: How many bands of depth.
    """
    check_count("bins", bins)
    shares = {}
    for name, vector in vectors.items():
        by_layer = mask_of(vector).sum(1)
        # A layer that straddles two bands counts towards each in proportion.
        by_band = by_layer.repeat_interleave(bins).view(bins, -1).sum(1)
        shares[name] = (by_band / by_band.sum()).tolist()
    return pd.DataFrame(shares, pd.interval_range(0.0, 1.0, bins, name="depth"))


def compare_masks(named: Mapping[Any, Mapped], masks: Mapping[Any, Map], seed: int) -> pd.DataFrame:
    """``overlap``, of masks that stand for the vectors' own."""
    generator, table = torch.Generator().manual_seed(seed), []
    for first, second in combinations(named, 2):
        numbers = _against_chance(masks[first], masks[second], generator)
        caveat = _shared_origin(named[first], named[second])
        if caveat:
            numbers |= {"p_value": math.nan, "p_anywhere": math.nan}
            message = f"{first!r} and {second!r} {caveat}, so their overlap has no p-value."
            warnings.warn(message, stacklevel=3)
        caveat = caveat or _reading(masks[first], masks[second], numbers)
        table.append({"first": first, "second": second, **numbers, "caveat": caveat})
    return pd.DataFrame(table)


def _space(vector: Mapped) -> tuple[str, int, int]:
    site = site_of(vector)
    return site, vector.fingerprint.n_layers, vector.fingerprint.width(site)


def _against_chance(one: Map, other: Map, generator: torch.Generator) -> dict[str, float]:
    coarse, fine = sorted((one, other), key=Tensor.numel)

    def shuffles(groups: Tensor) -> Float[Tensor, " shuffle"]:
        masks = (shuffled_within_layers(groups, generator) for _ in range(_PERMUTATIONS))
        return torch.stack([_jaccard(mask.view_as(coarse), fine) for mask in masks])

    def p_value(null: Tensor) -> float:
        return (1 + int((null >= observed - 1e-6).sum())) / (1 + _PERMUTATIONS)

    observed = float(_jaccard(coarse, fine))
    anywhere, within = shuffles(coarse.flatten()[None]), shuffles(coarse)
    level = float(within.mean())
    return {
        "overlap": observed,
        "chance": float(anywhere.mean()),
        "chance_low": float(anywhere.quantile(0.025)),
        "chance_high": float(anywhere.quantile(0.975)),
        "chance_within_layers": level,
        "p_value": max(p_value(anywhere), p_value(within)),
        "within_low": float(within.quantile(0.025)),
        "within_high": float(within.quantile(0.975)),
        "p_anywhere": p_value(anywhere),
        "adjusted": (observed - level) / (1 - level) if level < 1 - 1e-6 else math.nan,
    }


def _jaccard(one: Map, other: Map) -> Float[Tensor, ""]:
    columns = common_columns(one, other)
    one, other = widen(one, columns), widen(other, columns)
    return (one.minimum(other).sum() / one.maximum(other).sum()).nan_to_num(1.0)


def _reading(one: Map, other: Map, numbers: Mapping[str, float]) -> str:
    if is_whole_layers(one) or is_whole_layers(other):
        return "whole layers: read p_anywhere"
    if numbers["p_anywhere"] < 0.05 <= numbers["p_value"]:
        return "agree on layers only"
    if any(((mask > 0) & (mask < 1)).any() for mask in (one, other)):
        return "soft gates overlap by chance: read adjusted"
    return ""


def _shared_origin(one: Any, other: Any) -> str:
    """Why two masks would be alike whatever their tasks, as far as their records tell."""
    if not (_is_as_found(one) and _is_as_found(other)):
        return ""
    if _is_a_map(one) and _is_a_map(other):
        return "are one shared map" if torch.equal(one.probs, other.probs) else ""
    if all(_is_a_map(vector) or _began_at_a_map(vector) for vector in (one, other)):
        return "both began at a shared map"
    if _noise(one) is not None and _noise(one) == _noise(other):
        return "shared their search's noise"
    return ""


def _is_as_found(vector: Mapped) -> bool:
    """Whether its mask is its search's. One that was put in by ``replace`` has no history."""
    if not isinstance(vector, dv.DyVec | dv.SharedMap):
        return False
    inside, outside = vector.probs[vector.mask > 0], vector.probs[vector.mask == 0]
    return not (len(inside) and len(outside)) or bool(inside.min() >= outside.max())


def _is_a_map(vector: dv.DyVec | dv.SharedMap) -> bool:
    return isinstance(vector, dv.SharedMap) or vector.search.get("name") == "shared map"


def _began_at_a_map(vector: Mapped) -> bool:
    config = vector.config if isinstance(vector, dv.DyVec) else None
    return config is not None and "start" in config.needs


def _noise(vector: Mapped) -> int | None:
    """A version 1 file's search was seeded by ``seed`` alone. Soft gates draw no mask."""
    if not isinstance(vector, dv.DyVec) or _is_a_map(vector):
        return None
    is_by_hand = torch.equal(vector.probs, vector.mask)
    if is_by_hand or vector.search.get("name") in ("soft", None):
        return None
    return vector.search.get("noise_seed", vector.seed)
