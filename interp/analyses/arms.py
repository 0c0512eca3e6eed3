"""Scoring the arms of a test on the same rows, with 95% intervals."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from statistics import fmean
from typing import Any, NamedTuple

import pandas as pd
from jaxtyping import Float
from torch import Tensor

import dyvec_tl as dv
from dyvec_tl.evaluation.intervals import BOUNDS, UNBOUNDED, Interval, mean_interval, student
from dyvec_tl.evaluation.rows import fair_test

Rows = Iterable[Sequence[str]]
TestRows = dv.Task | Rows
"""Rows, or a task that stands for its test rows."""
Results = Sequence[dv.Evaluation]
Steered = dv.Intervention | dv.MaskedICL
Metric = str | Callable[[str, str], float]
"""A ``score`` of ``dv.evaluate``."""


class Covering(Enum):
    """What an interval allows for, besides the choice of rows."""

    THESE_DRAWS = auto()
    """Nothing more. The draws are all that there are, such as the tasks that a user listed."""
    MEAN_DRAW = auto()
    """The choice of draws. This is a confidence interval for the mean of all such draws."""
    ONE_MORE_DRAW = auto()
    """A single further draw. This is a prediction interval, for a method that may be just that."""


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def columns(self, name: str, prefix: str | None = None) -> dict[str, float]:
        """As ``name``, ``name_low`` and ``name_high``, or with another prefix for the last two."""
        prefix = f"{name}_" if prefix is None else prefix
        return {name: self.value, f"{prefix}low": self.low, f"{prefix}high": self.high}

    def within(self, least: float, most: float) -> "Estimate":
        """Cut the interval to the values that the quantity can take."""
        return Estimate(self.value, max(self.low, least), min(self.high, most))


NONE = Estimate(0.0, 0.0, 0.0)
"""The difference between a method and itself."""
UNKNOWN = Estimate(math.nan, math.nan, math.nan)


def examples(rows: TestRows, *methods: Any) -> list[dv.Example]:
    """The listed rows, or the task's test rows without those that the methods learned from."""
    if isinstance(rows, dv.Task):
        return fair_test(rows, methods).test
    if not (found := list(dv.Shots(list(rows)))):
        raise ValueError("There are no rows to score on.")
    return found


def rows_or_shots(vector: Steered, rows: TestRows | None) -> list[dv.Example]:
    if rows is None and isinstance(vector, dv.MaskedICL):
        raise ValueError("A swap holds no rows outside its own prompt, so pass rows to run it on.")
    if rows is None and not vector.shots:
        raise ValueError("This intervention holds no shots, so pass rows to run it on.")
    return examples(vector.shots if rows is None else rows, vector)


def is_instructed(method: Steered) -> bool:
    """Whether it is a swap whose template alone gives the task, so that it has no zero-shot."""
    return isinstance(method, dv.MaskedICL) and not method.shots


def zero_shot(vector: Steered) -> dv.Prompted:
    return dv.Prompted(vector.template, vector.labels)


def few_shot(vector: Steered, edits: Steered | None = None) -> dv.Prompted:
    """Its shots in the prompt, with or without edits at the last token."""
    shots = tuple(vector.prompt_shots) if vector.shots else ()
    return dv.Prompted(vector.template, vector.labels, shots, edits)


def scorer_for(adapter: dv.Adapter, vector: Steered, rows: Rows) -> dv.Scorer:
    return dv.Scorer(adapter, rows, template=vector.template, labels=vector.labels)


def score(
    adapter: dv.Adapter, arms: Mapping[Any, Sequence[Any]], rows: TestRows, *metrics: Metric
) -> dict[Any, list[dv.Evaluation]]:
    """Each draw of each arm, whose ``score`` is the first metric. Draws that are equal run once."""
    numbers: dict[Any, int] = {}
    for draws in arms.values():
        for method in draws:
            numbers.setdefault(method, len(numbers))
    methods = dict(enumerate(numbers))
    results = dv.evaluate_each(adapter, methods, rows, stop_when_wrong=True, score=metrics)
    return {arm: [results[numbers[method]] for method in draws] for arm, draws in arms.items()}


def sign_of(metric: Metric) -> int:
    """-1 for a metric in which lower is better, and otherwise 1."""
    return -1 if metric == "kl" else 1


def accuracy(draws: Results, covering: Covering = Covering.MEAN_DRAW) -> Estimate:
    """The mean accuracy. For one draw, the interval is ``evaluate``'s."""
    each = [Estimate(draw.accuracy, *draw.interval) for draw in draws]
    return _over_draws(each, covering).within(0.0, 1.0)


def difference(
    draws: Results, other: dv.Evaluation, covering: Covering = Covering.MEAN_DRAW
) -> Estimate:
    """The draws' mean accuracy minus the other's, paired by row."""
    if _is_itself(draws, other):
        return NONE
    return _gap([draw.by("accuracy") for draw in draws], other.by("accuracy"), covering)


def values(
    draws: Results, other: dv.Evaluation, covering: Covering = Covering.MEAN_DRAW
) -> dict[str, Any]:
    """The columns for the metric: its mean, and its difference from the other's."""
    each = [Estimate(draw.score, *draw.score_interval) for draw in draws]
    own = _over_draws(each, _of_a_mean(covering))
    own = own.within(*BOUNDS.get(other.score_name, UNBOUNDED))
    gap = NONE if _is_itself(draws, other) else _gap(draws, other, covering)
    return {"metric": other.score_name} | own.columns("value") | gap.columns("value_difference")


def mean(
    values: Float[Tensor, "draw row"], bounds: Interval = UNBOUNDED, rows: Rows | None = None
) -> Estimate:
    """The mean of a number for each row. Any ``rows`` that share an input count as one."""
    inputs = None if rows is None else [text for text, _ in rows]
    each = [Estimate(fmean(x), *mean_interval(x, bounds, inputs)) for x in values.tolist()]
    return _over_draws(each, Covering.MEAN_DRAW).within(*bounds)


def arm_table(
    results: Mapping[str, Results],
    against: Mapping[str, str],
    coverings: Mapping[str, Covering] | None = None,
) -> pd.DataFrame:
    """A row for each arm, with its difference from the arm that ``against`` names for it."""
    table = []
    for arm, draws in results.items():
        covering, other = (coverings or {}).get(arm, Covering.MEAN_DRAW), results[against[arm]][0]
        table.append(
            {"arm": arm}
            | accuracy(draws, _of_a_mean(covering)).columns("accuracy", "")
            | {"draws": len(draws), "against": against[arm]}
            | difference(draws, other, _of_a_mean(covering)).columns("difference")
            | values(draws, other, covering)
        )
    return pd.DataFrame(table)


def _of_a_mean(covering: Covering) -> Covering:
    """Only the difference that a verdict rests on gets a prediction interval."""
    return Covering.MEAN_DRAW if covering is Covering.ONE_MORE_DRAW else covering


def _is_itself(draws: Results, other: dv.Evaluation) -> bool:
    return all(draw is other for draw in draws)


def _gap(draws: Results, other: dv.Evaluation, covering: Covering) -> Estimate:
    def minus(draw: dv.Evaluation) -> Estimate:
        value, (low, high), p_value = draw.minus(other)
        # Rows that all give the very same gap have no spread to bound it, so their signs decide.
        is_unanimous = math.isinf(low) and math.isinf(high) and p_value < 0.05
        return Estimate(value, value, value) if is_unanimous else Estimate(value, low, high)

    gap = _over_draws(list(map(minus, draws)), covering)
    least, most = BOUNDS.get(other.score_name, UNBOUNDED)
    return gap.within(least - most, most - least)


def _over_draws(each: Sequence[Estimate], covering: Covering) -> Estimate:
    """The rows' margin and the draws' are added in quadrature, so neither hides the other."""
    value, low, high = map(fmean, zip(*each, strict=True))
    means = [draw.value for draw in each]
    if covering is Covering.THESE_DRAWS or math.isclose(min(means), max(means)):
        return Estimate(value, low, high)
    margin = student(means).interval[1] - value
    if covering is Covering.ONE_MORE_DRAW:
        margin *= math.sqrt(1 + len(each))
    below, above = math.hypot(value - low, margin), math.hypot(high - value, margin)
    return Estimate(value, value - below, value + above)
