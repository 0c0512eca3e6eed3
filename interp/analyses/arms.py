"""Scoring the arms of a test on the same rows, with 95% intervals."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

import pandas as pd
from jaxtyping import Float
from scipy import stats
from torch import Tensor

import dyvec_tl as dv

Rows = Iterable[Sequence[str]]
Results = Sequence[dv.Evaluation]
Steered = dv.Intervention | dv.MaskedICL
Metric = str | Callable[[str, str], float]
"""A ``score`` of ``dv.evaluate``."""
SHARES = ("accuracy", "first-token", "token-f1", "json")
"""The metrics that lie between 0 and 1."""


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def columns(self, name: str, prefix: str | None = None) -> dict[str, float]:
        """As ``name``, ``name_low`` and ``name_high``, or with another prefix for the last two."""
        prefix = f"{name}_" if prefix is None else prefix
        return {name: self.value, f"{prefix}low": self.low, f"{prefix}high": self.high}


def examples(rows: Rows) -> list[dv.Example]:
    if isinstance(rows, dv.Task):
        raise ValueError(f"Got the task {rows.name!r} for rows. Pass its .test instead.")
    if not (found := list(dv.Shots(list(rows)))):
        raise ValueError("There are no rows to score on.")
    return found


def rows_or_shots(vector: Steered, rows: Rows | None) -> list[dv.Example]:
    if rows is None and isinstance(vector, dv.MaskedICL):
        raise ValueError("Masked ICL has its shots in its prompt, so pass other rows to run it on.")
    if rows is None and not vector.shots:
        raise ValueError("This intervention holds no shots, so pass rows to run it on.")
    return examples(vector.shots if rows is None else rows)


def zero_shot(vector: Steered) -> dv.Prompted:
    return dv.Prompted(vector.template, vector.labels)


def few_shot(vector: Steered, edits: Steered | None = None) -> dv.Prompted:
    """Its shots in the prompt, with or without edits at the last token."""
    return dv.Prompted(vector.template, vector.labels, tuple(vector.prompt_shots), edits)


def scorer_for(adapter: dv.Adapter, vector: Steered, rows: Rows) -> dv.Scorer:
    return dv.Scorer(adapter, rows, template=vector.template, labels=vector.labels)


def score(
    adapter: dv.Adapter, arms: Mapping[Any, Sequence[Any]], rows: Rows, *metrics: Metric
) -> dict[Any, list[dv.Evaluation]]:
    """Each draw of each arm, whose ``score`` is the first metric. Draws that are equal run once."""
    numbers: dict[Any, int] = {}
    for draws in arms.values():
        for method in draws:
            numbers.setdefault(method, len(numbers))
    methods = dict(enumerate(numbers))
    results = dv.evaluate_each(
        adapter, methods, examples(rows), stop_when_wrong=True, score=metrics
    )
    return {arm: [results[numbers[method]] for method in draws] for arm, draws in arms.items()}


def accuracy(draws: Results, *, sampled: bool = True) -> Estimate:
    """The mean accuracy. For one draw, the interval is ``evaluate``'s.

    Args:
        sampled: Whether the draws stand for others that might have been drawn.
    """
    each = [Estimate(draw.accuracy, *draw.interval) for draw in draws]
    value, low, high = _over_draws(each, sampled)
    return Estimate(value, max(low, 0.0), min(high, 1.0))


def difference(draws: Results, other: dv.Evaluation, *, sampled: bool = True) -> Estimate:
    """The draws' mean accuracy minus the other's, paired by row."""
    gaps = [draw.by("accuracy").minus(other.by("accuracy")) for draw in draws]
    value, low, high = _over_draws([Estimate(gap.value, *gap.interval) for gap in gaps], sampled)
    return Estimate(value, max(low, -1.0), min(high, 1.0))


def values(
    draws: Results, other: dv.Evaluation, *, sampled: bool = True, rival: bool = False
) -> dict[str, Any]:
    """The columns for the metric: its mean, and its difference from the other's.

    Args:
        rival: The other might be just one more of these draws. The difference's interval then
            covers a single further draw, and not only the draws' mean.
    """
    own = _over_draws([Estimate(draw.score, *draw.score_interval) for draw in draws], sampled)
    gaps = [Estimate(gap.value, *gap.interval) for gap in (draw.minus(other) for draw in draws)]
    gap = _over_draws(gaps, sampled * (math.sqrt(1 + len(draws)) if rival else 1))
    if other.score_name in SHARES:
        own = Estimate(own.value, max(own.low, 0.0), min(own.high, 1.0))
        gap = Estimate(gap.value, max(gap.low, -1.0), min(gap.high, 1.0))
    gap = Estimate(0.0, 0.0, 0.0) if len(draws) == 1 and draws[0] is other else gap
    return {"metric": other.score_name} | own.columns("value") | gap.columns("value_difference")


def mean(values: Float[Tensor, "draw row"]) -> Estimate:
    """The mean of a number for each row, with Student's interval."""
    each = []
    for draw in values.tolist():
        centre, margin = fmean(draw), margin_of(draw)
        each.append(Estimate(centre, centre - margin, centre + margin))
    return _over_draws(each, 1)


def margin_of(values: Sequence[float]) -> float:
    """Half the width of Student's interval for their mean. One value has none."""
    if len(values) < 2 or not all(map(math.isfinite, values)):
        return math.nan
    return float(stats.t.ppf(0.975, len(values) - 1)) * stdev(values) / math.sqrt(len(values))


def arm_table(
    results: Mapping[str, Results],
    against: Mapping[str, str],
    fixed: Collection[str] = (),
    rivals: Collection[str] = (),
) -> pd.DataFrame:
    """A row for each arm, with its difference from the arm that ``against`` names for it."""
    table = []
    for arm, draws in results.items():
        sampled, other = arm not in fixed, against[arm]
        gap = difference(draws, results[other][0], sampled=sampled)
        table.append(
            {"arm": arm}
            | accuracy(draws, sampled=sampled).columns("accuracy", "")
            | {"draws": len(draws), "against": other}
            | (Estimate(0.0, 0.0, 0.0) if arm == other else gap).columns("difference")
            | values(draws, results[other][0], sampled=sampled, rival=arm in rivals)
        )
    return pd.DataFrame(table)


def _over_draws(each: Sequence[Estimate], weight: float) -> Estimate:
    """The rows' margin and the draws' are added in quadrature, so neither hides the other."""
    if len(each) == 1:
        return each[0]
    value, low, high = map(fmean, zip(*each, strict=True))
    margin = weight * margin_of([draw.value for draw in each])
    below, above = math.hypot(value - low, margin), math.hypot(high - value, margin)
    return Estimate(value, value - below, value + above)


def sign_of(metric: Metric) -> int:
    """-1 for a metric in which lower is better, and otherwise 1."""
    return -1 if metric == "kl" else 1
