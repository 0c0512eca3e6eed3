"""95% intervals for a mean score, and for the difference between two on the same rows."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy import stats

from dyvec_tl.tasks.task import input_key

Interval = tuple[float, float]

PROPORTIONS = ("accuracy", "first-token", "json")
"""The scores by which each row is either right or wrong."""
UNBOUNDED = (-math.inf, math.inf)
BOUNDS = dict.fromkeys([*PROPORTIONS, "token-f1"], (0.0, 1.0))
BOUNDS |= {"log-prob": (-math.inf, 0.0), "kl": (0.0, math.inf)}


class Difference(NamedTuple):
    """One method's mean minus another's, with the p-value of McNemar's test or a paired t-test."""

    value: float
    interval: Interval
    p_value: float


def accuracy_interval(correct: int, n: int) -> Interval:
    """Wilson's score interval."""
    low, high = stats.binomtest(correct, n).proportion_ci(method="wilson")
    return float(low), float(high)


def are_verdicts(values: Sequence[float]) -> bool:
    """Whether each value is true or false. Numbers that happen to be 0 and 1 are not."""
    return all(isinstance(value, bool | np.bool_) for value in values)


def mean_interval(
    values: Sequence[float], bounds: Interval = UNBOUNDED, inputs: Sequence[str] | None = None
) -> Interval:
    """Wilson's interval for true and false, and otherwise Student's.

    Args:
        bounds: The least and the greatest value that the score can take.
        inputs: Each value's input. The values of one input count as one piece of evidence.
    """
    each = _by_input(values, inputs)
    if are_verdicts(values):
        # An input whose rows disagree is a fraction of a success, which is rounded outwards.
        low = accuracy_interval(math.floor(sum(each)), len(each))[0]
        high = accuracy_interval(math.ceil(sum(each)), len(each))[1]
        return _holding(fmean(values), (low, high))
    return _holding(fmean(values), student(each, bounds).interval)


def mean_difference(
    first: Sequence[float],
    second: Sequence[float],
    bounds: Interval = UNBOUNDED,
    inputs: Sequence[str] | None = None,
) -> Difference:
    """``first`` minus ``second``, paired by row. The other arguments are ``mean_interval``'s."""
    gaps = [float(a) - float(b) for a, b in zip(first, second, strict=True)]
    each, widest = _by_input(gaps, inputs), bounds[1] - bounds[0]
    found = _of_wins(each) if are_verdicts([*first, *second]) else student(each, (-widest, widest))
    return Difference(fmean(gaps), _holding(fmean(gaps), found.interval), found.p_value)


def paired_difference(first: Sequence[bool], second: Sequence[bool]) -> Difference:
    """``first`` minus ``second``, where each says which of the same rows were right."""
    return mean_difference(list(map(bool, first)), list(map(bool, second)))


def student(values: Sequence[float], bounds: Interval = UNBOUNDED) -> Difference:
    """The values' mean, with Student's interval and test. One value has neither.

    Equal values don't show how far another might lie from them. Their interval allows for as many
    other values as Wilson's does, anywhere within the ``bounds``, and their test is a sign test.
    """
    mean, n = fmean(values), len(values)
    if n < 2:
        return Difference(mean, (math.nan, math.nan), math.nan)
    if math.isclose(min(values), max(values)):
        unseen = accuracy_interval(0, n)[1]
        low, high = (mean + unseen * (bound - mean) for bound in bounds)
        return Difference(mean, (low, high), 2 * 0.5**n if mean else 1.0)
    test = stats.ttest_1samp(values, 0)
    low, high = np.clip(test.confidence_interval(), *bounds).tolist()
    return Difference(mean, (low, high), float(test.pvalue))


def _of_wins(gaps: Sequence[float]) -> Difference:
    """Bonett and Price's adjusted Wald interval, and McNemar's test, for gaps from -1 to 1.

    One row is added to each kind of disagreement, so the interval doesn't shrink to a point when
    the methods happen to agree.
    """
    wins, losses = (sum(max(sign * gap, 0) for gap in gaps) for sign in (1, -1))
    up, down = (wins + 1) / (len(gaps) + 2), (losses + 1) / (len(gaps) + 2)
    spread = math.sqrt((up + down - (up - down) ** 2) / (len(gaps) + 2))
    low, high = np.clip(stats.norm.interval(0.95, up - down, spread), -1, 1).tolist()
    disagreements = round(wins) + round(losses)
    p_value = stats.binomtest(round(wins), disagreements).pvalue if disagreements else 1.0
    return Difference(fmean(gaps), (low, high), float(p_value))


def _by_input(values: Sequence[float], inputs: Sequence[str] | None) -> list[float]:
    """The mean value of each different input."""
    groups = defaultdict(list)
    keys = range(len(values)) if inputs is None else map(input_key, inputs)
    for key, value in zip(keys, values, strict=True):
        groups[key].append(value)
    return list(map(fmean, groups.values()))


def _holding(mean: float, interval: Interval) -> Interval:
    """Where some inputs have more rows than others, the rows' mean may lie outside the interval."""
    return min(interval[0], mean), max(interval[1], mean)
