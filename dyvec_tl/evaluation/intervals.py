"""95% intervals for an accuracy, and for the difference between two on the same rows."""

from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple

from scipy import stats

Interval = tuple[float, float]


class Difference(NamedTuple):
    """One method's accuracy less another's, and the p-value of McNemar's exact test."""

    value: float
    interval: Interval
    p_value: float


def accuracy_interval(correct: int, n: int) -> Interval:
    """Wilson's score interval."""
    low, high = stats.binomtest(correct, n).proportion_ci(method="wilson")
    return float(low), float(high)


def paired_difference(first: Sequence[bool], second: Sequence[bool]) -> Difference:
    """``first`` less ``second``, with Bonett and Price's adjusted Wald interval.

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
