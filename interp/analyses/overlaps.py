"""How alike vectors and circuits are in where they lie, beside how alike chance would make them."""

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
from dyvec_tl.edits.edit import widen
from dyvec_tl.methods.display import pooled
from dyvec_tl.methods.steering import swap_or_itself
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.models.heads import Heads, as_mask, head_pairs
from interp.analyses.positions import (
    Map,
    Mapped,
    are_judged_by_effects,
    common_columns,
    effects_of,
    is_whole_layers,
    mask_of,
    shuffled_within_layers,
    site_of,
    where_it_acts,
)

_PERMUTATIONS = 999
_BY_CHANCE = (
    *("chance", "chance_low", "chance_high", "chance_within_layers", "p_value"),
    *("within_low", "within_high", "p_anywhere", "adjusted"),
)
_MOST = 1024  # No model has this many layers, or this many heads in one.


def overlap(
    vectors: Mapping[Any, Mapped | Heads] | Sequence[Mapped | Heads],
    seed: int = 0,
    *,
    model: Any = None,
    tokenizer: Any = None,
) -> pd.DataFrame:
    """The Jaccard overlap of each pair, which for weights is sum(min) / sum(max).

    Sparse masks and heads are ``compared`` by their ``"gates"``. A pair with a dense vector is
    compared by ``"effects"``: each column's share of the effects that are above 0. ``correlation``
    is Pearson's, between the same two maps with their signs.

    ``chance`` is the overlap's mean, and ``chance_low`` to ``chance_high`` its 95% range, when one
    map is shuffled. ``chance_within_layers``, ``within_low`` and ``within_high`` shuffle each layer
    by itself. ``adjusted`` is 0 at that level and 1 for the same map.

    ``p_value`` is the larger of the two shuffles' p-values, so maps that agree only on layers
    don't pass; ``p_anywhere`` is the first's. Both are NaN for fits that shared their noise or
    their start, which no shuffle accounts for. ``caveat`` says so.

    Args:
        vectors: Two or more vectors, circuits, swaps or lists of heads, in a list or by name.
        model: Lists of heads don't say how many heads there are to shuffle. If nothing else is
            compared, chance is NaN without the model.
    """
    given = dict(vectors) if isinstance(vectors, Mapping) else dict(enumerate(vectors))
    named = {name: swap_or_itself(one) for name, one in given.items()}
    mapped = [one for one in named.values() if isinstance(one, Mapped)]
    models = [one.fingerprint for one in mapped]
    if model is not None:
        models.append(Fingerprint.of(dv.adapt(model, tokenizer)))
    sites = {site_of(one) if isinstance(one, Mapped) else "aha" for one in named.values()}
    shapes = {(one.n_layers, one.n_heads, one.width(site)) for one in models for site in sites}
    if len(named) < 2 or len(sites) > 1 or len(shapes) > 1:
        raise ValueError(
            "Overlap needs two or more vectors with the same site, layers and width. Circuits and "
            "lists of heads lie at the 'aha' site."
        )
    if not models:
        return _compare_lists(named)
    for name, one in named.items():
        if not isinstance(one, Mapped):
            named[name] = as_mask(one, models[0].n_layers, models[0].n_heads).float()
    return compare(named, seed)


def compare_depths(vectors: Mapping[Any, Mapped], bins: int = 5) -> pd.DataFrame:
    """Compare where vectors lie by relative depth, which also works across models of other shapes.

    The table has a row for each band of ``depth``, from 0 at a model's input to 1 at its output.
    Each vector has a column, with the share of its gates that lie in that band. For a dense vector
    with effects, that is the share of its effects above 0.

    Args:
        vectors: Circuits or vectors, by name.
        bins: How many bands of depth.
    """
    check_count("bins", bins)
    shares = {}
    for name, vector in vectors.items():
        by_layer = where_it_acts(swap_or_itself(vector)).sum(1)
        # A layer that straddles two bands counts towards each in proportion.
        by_band = by_layer.repeat_interleave(bins).view(bins, -1).sum(1)
        shares[name] = (by_band / by_band.sum()).tolist()
    return pd.DataFrame(shares, pd.interval_range(0.0, 1.0, bins, name="depth"))


def compare(
    named: Mapping[Any, Mapped | Map], seed: int, masks: Mapping[Any, Map] | None = None
) -> pd.DataFrame:
    """``overlap``'s table. Any ``masks`` are compared in place of the vectors' gates or effects."""
    generator, table = torch.Generator().manual_seed(seed), []
    for first, second in combinations(named, 2):
        pair = named[first], named[second]
        by_effects = not masks and are_judged_by_effects(pair)
        if by_effects:
            maps = list(map(_effects_or_gates, pair))
        elif masks:
            maps = [masks[first], masks[second]]
        else:
            maps = [one if isinstance(one, Tensor) else mask_of(one) for one in pair]
        weights = list(map(shares_of, maps)) if by_effects else maps
        numbers = _against_chance(weights[0], weights[1], generator)
        if caveat := _shared_origin(*pair):
            numbers |= {"p_value": math.nan, "p_anywhere": math.nan}
            message = f"{first!r} and {second!r} {caveat}, so their overlap has no p-value."
            warnings.warn(message, stacklevel=3)
        table.append(
            {"first": first, "second": second, **numbers, "correlation": correlation(*maps)}
            | {"compared": "effects" if by_effects else "gates"}
            | {"caveat": caveat or _reading(weights, numbers, by_effects)}
        )
    return pd.DataFrame(table)


def shares_of(effects: Map) -> Map:
    """Each position's share of the effects that are above 0."""
    helpful = effects.clamp(min=0)
    return (helpful / helpful.sum()).nan_to_num()


def correlation(one: Map, other: Map) -> float:
    """Pearson's, over the positions. It is NaN if either map is the same everywhere."""
    columns = common_columns(one, other)
    both = torch.stack([widen(one, columns), widen(other, columns)]).flatten(1)
    return float(both.double().corrcoef()[0, 1])


def _jaccard(one: Map, other: Map) -> float:
    """Two empty masks share nothing, so their overlap is 0."""
    columns = common_columns(one, other)
    one, other = widen(one, columns), widen(other, columns)
    return float((one.minimum(other).sum() / one.maximum(other).sum()).nan_to_num())


def _effects_or_gates(given: Mapped | Map) -> Map:
    if isinstance(given, Tensor):
        return given
    effects = effects_of(given)
    return pooled(mask_of(given), given.fingerprint.n_heads) if effects is None else effects


def _compare_lists(named: Mapping[Any, Heads]) -> pd.DataFrame:
    if any(isinstance(one, Tensor) for one in named.values()):
        raise ValueError("A tensor of gates doesn't say which model it is for, so pass model=.")
    heads = {name: set(head_pairs(one, _MOST, _MOST)) for name, one in named.items()}
    return pd.DataFrame(
        {"first": a, "second": b}
        | {"overlap": len(heads[a] & heads[b]) / max(1, len(heads[a] | heads[b]))}
        | dict.fromkeys([*_BY_CHANCE, "correlation"], math.nan)
        | {"compared": "gates", "caveat": "pass model= to compare with chance"}
        for a, b in combinations(heads, 2)
    )


def _against_chance(one: Map, other: Map, generator: torch.Generator) -> dict[str, float]:
    coarse, fine = sorted((one, other), key=Tensor.numel)

    def shuffles(groups: Tensor) -> Float[Tensor, " shuffle"]:
        masks = (shuffled_within_layers(groups, generator) for _ in range(_PERMUTATIONS))
        return torch.tensor([_jaccard(mask.view_as(coarse), fine) for mask in masks])

    def p_value(null: Tensor) -> float:
        return (1 + int((null >= observed - 1e-6).sum())) / (1 + _PERMUTATIONS)

    observed = _jaccard(coarse, fine)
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


def _reading(weights: list[Map], numbers: Mapping[str, float], by_effects: bool) -> str:
    if not all(one.any() for one in weights):
        return "no effect is above 0" if by_effects else "an empty mask overlaps with nothing"
    if any(map(is_whole_layers, weights)):
        return "whole layers: read p_anywhere"
    if numbers["p_anywhere"] < 0.05 <= numbers["p_value"]:
        return "agree on layers only"
    if by_effects:  # Some places sway the loss whatever is put there, which no shuffle allows for.
        return "compare with a fit to noise"
    if any(((mask > 0) & (mask < 1)).any() for mask in weights):
        return "soft gates overlap by chance: read adjusted"
    return ""


def _shared_origin(one: Any, other: Any) -> str:
    """Why two fits would be alike whatever their tasks, as far as their records tell."""
    if not (_is_as_found(one) and _is_as_found(other)):
        return ""
    if _is_a_stored_map(one) and _is_a_stored_map(other):
        return "are one stored map" if torch.equal(one.probs, other.probs) else ""
    if all(_is_a_stored_map(vector) or _began_at_one(vector) for vector in (one, other)):
        return "both began at a stored map"
    if _noise(one) is not None and _noise(one) == _noise(other):
        return "shared their search's noise"
    return ""


def _is_as_found(vector: Any) -> bool:
    """Whether its mask is its search's. One that was put in by ``replace`` has no history."""
    if not isinstance(vector, dv.DyVec | dv.SharedMap):
        return False
    inside, outside = vector.probs[vector.mask > 0], vector.probs[vector.mask == 0]
    return not (len(inside) and len(outside)) or bool(inside.min() >= outside.max())


def _is_a_stored_map(vector: Any) -> bool:
    return isinstance(vector, dv.SharedMap) or vector.search.get("name") == "shared map"


def _began_at_one(vector: dv.DyVec) -> bool:
    return vector.config is not None and "start" in vector.config.needs


def _noise(vector: Any) -> int | None:
    """A version 1 file's search was seeded by ``seed`` alone. Soft gates draw no mask."""
    if _is_a_stored_map(vector):
        return None
    is_by_hand = torch.equal(vector.probs, vector.mask)
    if is_by_hand or vector.search.get("name") in ("soft", None):
        return None
    return vector.search.get("noise_seed", vector.seed)
