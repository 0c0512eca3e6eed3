"""95% intervals for a mean score, and for the difference between two on the same rows."""

from collections.abc import Sequence
from math import nan, sqrt
from statistics import fmean
from typing import NamedTuple

from scipy import stats

Interval = tuple[float, float]


class Difference(NamedTuple):
    """One method's mean minus another's, with the p-value of McNemar's test or a paired t-test."""

    value: float
    interval: Interval
    p_value: float


def accuracy_interval(correct: int, n: int) -> Interval:
    """Wilson's score interval."""
    low, high = stats.binomtest(correct, n).proportion_ci(method="wilson")
    return float(low), float(high)


def mean_interval(values: Sequence[float]) -> Interval:
    """Wilson's interval for zeros and ones, and otherwise Student's. One other value has none."""
    if set(values) <= {0, 1}:
        return accuracy_interval(int(sum(values)), len(values))
    return student(values).interval


def mean_difference(first: Sequence[float], second: Sequence[float]) -> Difference:
    """``first`` minus ``second``, paired by row."""
    if {*first, *second} <= {0, 1}:
        return paired_difference(list(map(bool, first)), list(map(bool, second)))
    return student([a - b for a, b in zip(first, second, strict=True)])


def student(values: Sequence[float]) -> Difference:
    """The values' mean, with Student's interval and test. One value has neither."""
    mean, n = fmean(values), len(values)
    if n < 2:
        return Difference(mean, (nan, nan), nan)
    if min(values) == max(values):  # scipy divides by their spread.
        return Difference(mean, (mean, mean), float(mean == 0))
    test = stats.ttest_1samp(values, 0)
    low, high = test.confidence_interval()
    return Difference(mean, (float(low), float(high)), float(test.pvalue))


def paired_difference(first: Sequence[bool], second: Sequence[bool]) -> Difference:
    """``first`` minus ``second``, with Bonett and Price's adjusted Wald interval.

    One row is added to each kind of disagreement, so the interval doesn't shrink to a point when
    the methods happen to agree.
    """
    pairs = list(zip(first, second, strict=True))
    wins, losses, n = pairs.count((True, False)), pairs.count((False, True)), len(pairs)
    up, down = (wins + 1) / (n + 2), (losses + 1) / (n + 2)
    spread = sqrt((up + down - (up - down) ** 2) / (n + 2))
    low, high = stats.norm.interval(0.95, up - down, spread)
    p_value = stats.binomtest(wins, wins + losses).pvalue if wins + losses else 1.0
    return Difference(
        (wins - losses) / n, (max(-1.0, float(low)), min(1.0, float(high))), float(p_value)
    )
