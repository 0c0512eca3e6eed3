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
from dyvec_tl.edits.segments import widen
from interp.analyses import arms
from interp.analyses.maps import position_map
from interp.analyses.positions import Map, check, mask_of, own_order, plain, ranked

Order = Int[Tensor, " position"]


@torch.no_grad()
def faithfulness(
    model: Any,
    vector: arms.Steered,
    rows: arms.Rows,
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
    ``"own"`` at the mask's size is the vector. Masked ICL has no ``"norms"``, and its size 0 is the
    few-shot prompt with no reading heads.

    ``difference`` is the accuracy minus ``"own"``'s at that size. ``faithfulness`` is the gain over
    zero-shot as a share of the whole vector's, and is NaN if that gains nothing. ``area`` is the
    ranking's mean accuracy over log(1 + size).

    Args:
        sizes: The default runs from none to all, by doublings that pass through the mask's size.
        rankings: More of them, each as a score for every position.
        draws: How many random rankings to average.
        metric: What the ``value`` columns measure: any ``score`` of ``dv.evaluate``.
    """
    check_count("draws", draws, 2)
    adapter, rows = dv.adapt(model, tokenizer), arms.examples(rows)
    check(vector, adapter, takes_readers=True)
    sizes = _sizes(sizes, mask_of(vector))
    orders = _orders(vector, rankings or {}, draws, torch.Generator().manual_seed(seed))
    gates = _gates_by_rank(vector, orders["own"][0])
    cut = {
        (name, size): [_keeping(vector, gates, order[:size]) for order in each]
        for name, each in orders.items()
        for size in sizes
    }
    lines: dict[str, list[Any]] = {"vector": [vector], "zero_shot": [arms.zero_shot(vector)]}
    if vector.shots:
        lines["icl"] = [arms.few_shot(vector)]
    results = arms.score(adapter, {**cut, **lines}, rows, metric)
    losses = _losses(adapter, vector, cut, rows)

    levels = {"icl_accuracy": math.nan, "icl_loss": math.nan, "icl_value": math.nan}
    for name in lines:
        levels[f"{name}_accuracy"] = results[name][0].accuracy
        levels[f"{name}_loss"] = float(losses[name].mean())
        levels[f"{name}_value"] = results[name][0].score
    floor = levels["zero_shot_accuracy"]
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
                | (arms.Estimate(0.0, 0.0, 0.0) if name == "own" else gap).columns("difference")
                | arms.mean(losses[name, size]).columns("loss")
                | {"faithfulness": (accuracy.value - floor) / gain if gain > 0 else math.nan}
                | area.columns("area")
                | arms.values(results[name, size], results["own", size][0])
                | levels
            )
    return pd.DataFrame(table)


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
    adapter: dv.Adapter, vector: arms.Steered, cut: Mapping[Any, list[Any]], rows: list[dv.Example]
) -> dict[Any, Float[Tensor, "draw row"]]:
    groups: dict[Any, list[Any]] = {**cut, "vector": [vector], "zero_shot": [None]}
    distinct = list(dict.fromkeys(one for draws in groups.values() for one in draws))
    found = dict(zip(distinct, arms.scorer_for(adapter, vector, rows)(distinct), strict=True))
    losses = {key: torch.stack([found[one] for one in draws]) for key, draws in groups.items()}
    if vector.shots:
        demonstrations = [list(vector.prompt_shots)] * len(rows)
        losses["icl"] = dv.Scorer(
            adapter,
            rows,
            template=vector.template,
            labels=vector.labels,
            demonstrations=demonstrations,
        )([None])
    return losses


def _area(by_size: list[list[dv.Evaluation]], sizes: list[int]) -> arms.Estimate:
    """Each row has an area of its own, and the interval is for their mean."""
    if len(sizes) < 2:
        return arms.Estimate(math.nan, math.nan, math.nan)
    correct = torch.tensor([[draw.correct for draw in draws] for draws in by_size]).double()
    places = torch.tensor(sizes).double().log1p()
    areas = torch.trapezoid(correct, places, dim=0) / (places[-1] - places[0])
    value, low, high = arms.mean(areas)
    return arms.Estimate(value, max(low, 0.0), min(high, 1.0))


@torch.no_grad()
def placement(
    adapter: dv.Adapter, vector: arms.Steered, rows: arms.Rows, metric: arms.Metric, seed: int
) -> pd.DataFrame:
    """The vector, against the same gates on random positions that it doesn't use.

    A draw that does worse than zero-shot counts as zero-shot. Otherwise one draw that breaks the
    model would widen the interval, though it is no evidence against the mask.
    """
    generator, used = torch.Generator().manual_seed(seed), mask_of(vector) > 0
    gates, size = _gates_by_rank(vector, own_order(vector, generator)), int(used.sum())
    orders = [ranked([(~used).float()], generator) for _ in range(7)]
    methods: dict[str, list[Any]] = {
        "own": [vector],
        "elsewhere": [_keeping(vector, gates, o[:size]) for o in orders],
    }
    results = arms.score(adapter, methods | {"floor": [arms.zero_shot(vector)]}, rows, metric)
    (floor,), sign = results.pop("floor"), arms.sign_of(metric)
    results["elsewhere"] = [
        max(floor, one, key=lambda e: sign * e.score) for one in results["elsewhere"]
    ]
    return arms.arm_table(results, dict.fromkeys(methods, "own"), rivals=["elsewhere"])
