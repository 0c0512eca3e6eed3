"""How much of a vector's effect its best positions keep (MIB; Mueller et al., 2025)."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

import dyvec_tl as dv
from dyvec_tl.checks import check_count
from dyvec_tl.edits.edit import widen
from interp.analyses import arms
from interp.analyses.maps import position_map
from interp.analyses.positions import (
    Map,
    as_method,
    mask_of,
    own_order,
    plain,
    ranked,
    strongest_columns,
)

Order = Int[Tensor, " position"]

_LINES = ("icl", "vector", "zero_shot")
_PLACEMENTS = 7


@torch.no_grad()
def faithfulness(
    model: Any,
    vector: arms.Steered,
    rows: arms.TestRows,
    sizes: Iterable[int] | None = None,
    *,
    rankings: Mapping[str, Map] | None = None,
    draws: int = 5,
    seed: int = 0,
    metric: arms.Metric = "accuracy",
    tokenizer: Any = None,
) -> pd.DataFrame:
    """Accuracy and loss when only a ranking's first ``size`` positions are injected.

    The rankings are ``"own"`` (by gate, then by the search's probability), ``"norms"`` (the
    latents' lengths) and ``"random"``. Each orders all the model's positions, and its nth gets the
    vector's nth largest gate, or the smallest once those run out. So size 0 is zero-shot, and
    ``"own"`` at the mask's size is the vector. A swap has no ``"norms"``, and at size 0 every head
    reads the rival's prompt.

    ``difference`` is the accuracy minus ``"own"``'s at that size. ``faithfulness`` is the gain over
    zero-shot as a share of the whole vector's, and is NaN if that gains nothing. ``area`` is the
    ranking's mean accuracy over log(1 + size). A swap between two instructions has no zero-shot, so
    its gain is over the swap with no heads.

    Args:
        sizes: The default runs from none to all, by doublings that pass through the mask's size.
        rankings: More of them, each as a score for every position.
        draws: How many random rankings to average.
        metric: What the ``value`` columns measure: any ``score`` of ``dv.evaluate``.
    """
    check_count("draws", draws, 2)
    adapter = dv.adapt(model, tokenizer)
    vector = as_method(vector, adapter)
    rows, sizes = arms.examples(rows, vector), _sizes(sizes, mask_of(vector))
    orders = _orders(vector, rankings or {}, draws, torch.Generator().manual_seed(seed))
    gates = _gates_by_rank(vector, orders["own"][0])
    cut = {
        (name, size): [_keeping(vector, gates, order[:size]) for order in each]
        for name, each in orders.items()
        for size in sizes
    }
    lines = _lines(vector)
    results = arms.score(adapter, {**cut, **lines}, rows, metric)
    losses = _losses(adapter, vector, {**cut, **lines}, rows)

    levels = {f"{name}_{of}": math.nan for name in _LINES for of in ("accuracy", "loss", "value")}
    for name in lines:
        levels[f"{name}_accuracy"] = results[name][0].accuracy
        levels[f"{name}_loss"] = float(losses[name].mean())
        levels[f"{name}_value"] = results[name][0].score
    floor = levels["zero_shot_accuracy" if "zero_shot" in lines else "no_heads_accuracy"]
    gain = levels["vector_accuracy"] - floor

    table = []
    for name in orders:
        area = _area([results[name, size] for size in sizes], sizes)
        for size in sizes:
            accuracy = arms.accuracy(results[name, size])
            gap = arms.difference(results[name, size], results["own", size][0])
            table.append(
                {"size": size, "ranking": name}
                | accuracy.columns("accuracy", "")
                | gap.columns("difference")
                | arms.mean(losses[name, size], (0.0, math.inf), rows).columns("loss")
                | {"faithfulness": (accuracy.value - floor) / gain if gain > 0 else math.nan}
                | area.columns("area")
                | arms.values(results[name, size], results["own", size][0])
                | levels
            )
    return pd.DataFrame(table)


def _lines(vector: arms.Steered) -> dict[str, list[Any]]:
    """The levels that the curves are read against."""
    if arms.is_instructed(vector):
        no_heads = vector.gated(0 * mask_of(vector))
        return {"vector": [vector], "no_heads": [no_heads], "icl": [arms.few_shot(vector)]}
    lines: dict[str, list[Any]] = {"vector": [vector], "zero_shot": [arms.zero_shot(vector)]}
    return lines | {"icl": [arms.few_shot(vector)]} if vector.shots else lines


def _sizes(given: Iterable[int] | None, mask: Map) -> list[int]:
    used, total = int(mask.count_nonzero()), mask.numel()
    if given is None:
        around = (min(math.ceil(max(used, 1) * 2.0**power), total) for power in range(-3, 24))
        return sorted({0, *around, total})
    sizes = list(given) if isinstance(given, Iterable) else []
    if not sizes or not all(isinstance(size, Integral) and 0 <= size <= total for size in sizes):
        raise ValueError(f"sizes={given!r:.60} must list whole numbers from 0 to {total}.")
    return sorted(set(map(int, sizes)))


def _orders(
    vector: arms.Steered, more: Mapping[str, Map], draws: int, generator: torch.Generator
) -> dict[str, list[Order]]:
    shape, orders = mask_of(vector).shape, {"own": [own_order(vector, generator)]}
    if isinstance(vector, dv.Intervention):
        orders["norms"] = [ranked([position_map(vector, "norms")], generator)]
    orders["random"] = [torch.randperm(shape.numel(), generator=generator) for _ in range(draws)]
    for name, scores in more.items():
        if name in orders or scores.shape != shape or scores.isnan().any():
            raise ValueError(
                f"The ranking {name!r} needs a name of its own, and a number for each of the "
                f"{list(shape)} positions."
            )
        orders[name] = [ranked([plain(scores)], generator)]
    return orders


def _gates_by_rank(vector: arms.Steered, order: Order) -> Float[Tensor, "edit rank"]:
    masks = torch.stack([widen(plain(edit.mask), vector.segments) for edit in vector.edits])
    gates, used = masks.flatten(1)[:, order], int(mask_of(vector).count_nonzero())
    gates[:, used:] = gates[:, used - 1, None].clone() if used else 1
    return gates


def _keeping(vector: arms.Steered, gates: Float[Tensor, "edit rank"], kept: Order) -> arms.Steered:
    masks = torch.zeros_like(gates)
    masks[:, kept] = gates[:, : len(kept)]
    pairs = zip(vector.edits, masks.unflatten(1, (-1, vector.segments)), strict=True)
    return vector.with_edits(replace(edit, mask=mask) for edit, mask in pairs)


def _losses(
    adapter: dv.Adapter,
    vector: arms.Steered,
    every: Mapping[Any, list[Any]],
    rows: list[dv.Example],
) -> dict[Any, Float[Tensor, "draw row"]]:
    edited = {key: draws for key, draws in every.items() if key not in ("zero_shot", "icl")}
    distinct = list(dict.fromkeys(one for draws in edited.values() for one in draws))
    *each, unsteered = arms.scorer_for(adapter, vector, rows)([*distinct, None])
    found = dict(zip(distinct, each, strict=True))
    losses = {key: torch.stack([found[one] for one in draws]) for key, draws in edited.items()}
    losses["zero_shot"] = unsteered[None]
    if "icl" in every:
        shown = [every["icl"][0].demonstrations] * len(rows)
        how: dict[str, Any] = {"template": vector.template, "labels": vector.labels}
        losses["icl"] = dv.Scorer(adapter, rows, demonstrations=shown, **how)([None])
    return losses


def _area(by_size: list[list[dv.Evaluation]], sizes: list[int]) -> arms.Estimate:
    """Each row has an area of its own, and the interval is for their mean."""
    if len(sizes) < 2:
        return arms.UNKNOWN
    correct = torch.tensor([[draw.correct for draw in draws] for draws in by_size]).double()
    places = torch.tensor(sizes).double().log1p()
    areas = torch.trapezoid(correct, places, dim=0) / (places[-1] - places[0])
    return arms.mean(areas, (0.0, 1.0), by_size[0][0].rows)


@torch.no_grad()
def placement(
    adapter: dv.Adapter, vector: arms.Steered, rows: arms.Rows, metric: arms.Metric, seed: int
) -> pd.DataFrame:
    """The vector's own places, against as many others at random.

    A sparse mask's gates are moved to positions that it doesn't use. A dense vector is cut to its
    columns of largest effect, and to as many of its other columns.

    The arm ``"elsewhere"`` is as it was measured. A draw that breaks the model widens that arm's
    interval, though it is no evidence against the mask. So if any draw does worse than zero-shot,
    the arm ``"floored"`` has the same draws with zero-shot in place of those.
    """
    generator, columns = torch.Generator().manual_seed(seed), strongest_columns(vector)
    if columns is None:
        used, own = mask_of(vector) > 0, vector
        gates = _gates_by_rank(vector, own_order(vector, generator))
    else:
        used, own = columns > 0, vector.gated(columns)

    def elsewhere() -> arms.Steered:
        drawn = ranked([(~used).float()], generator)[: int(used.sum())]
        if columns is None:
            return _keeping(vector, gates, drawn)
        return vector.gated(torch.zeros(used.numel()).index_fill(0, drawn, 1).view_as(used))

    methods: dict[str, list[Any]] = {
        "own": [own],
        "elsewhere": [elsewhere() for _ in range(_PLACEMENTS)],
        "unsteered": [arms.zero_shot(vector)],
    }
    results = arms.score(adapter, methods, rows, metric)
    (floor,), sign = results["unsteered"], arms.sign_of(metric)
    floored = [max(one, floor, key=lambda x: sign * x.score) for one in results["elsewhere"]]
    if any(one is floor for one in floored):
        results["floored"] = floored
    coverings = dict.fromkeys(("elsewhere", "floored"), arms.Covering.ONE_MORE_DRAW)
    return arms.arm_table(results, dict.fromkeys(results, "own"), coverings)
