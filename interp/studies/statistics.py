"""An interval for a mean over tasks, in which both the shots and the test rows are random."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy import stats


def mean_interval(
    tasks: Sequence[Float[np.ndarray, "seed row"]], bounds: tuple[float, float] = (-1, 1)
) -> tuple[float, float, float]:
    """The mean of the tasks' means, and its 95% interval. The tasks themselves are fixed.

    The seeds and the rows each give a t interval, and their half-widths add in quadrature. Pooling
    their degrees of freedom would be too narrow: a few seeds that agree by chance would borrow the
    rows' certainty. With one seed the choice of shots can't be measured, and the interval is left
    out.

    Args:
        bounds: The least and the most that the mean can be, at which the interval is cut. That
            costs no coverage. The default is for a difference between accuracies.
    """
    mean = float(np.mean([scores.mean() for scores in tasks]))
    if min(min(scores.shape) for scores in tasks) < 2:
        return mean, np.nan, np.nan
    over_seeds = _half_width([scores.mean(axis=1) for scores in tasks])
    over_rows = _half_width([scores.mean(axis=0) for scores in tasks])
    # Scores that hardly vary say little of their variance, so the rule of three is the floor.
    floor = 3 / sum(scores.shape[1] for scores in tasks)
    half = max(float(np.hypot(over_seeds, over_rows)), floor)
    return mean, max(mean - half, bounds[0]), min(mean + half, bounds[1])


def by_input(
    scores: Float[np.ndarray, "seed row"], inputs: Sequence[str]
) -> Float[np.ndarray, "seed input"]:
    """Join the rows that share an input, since they are one piece of evidence.

    Each seed's mean stays the same. An input's distance from that mean is weighted by its number
    of rows, so an interval over the result is the cluster-robust one.
    """
    _, owners = np.unique(inputs, return_inverse=True)
    if (count := owners.max() + 1) == len(owners):
        return scores
    means = scores.mean(axis=1, keepdims=True)
    sums = np.stack([np.bincount(owners, distances) for distances in scores - means])
    return means + sums * count / len(owners)


def seeds_needed(tasks: Sequence[Float[np.ndarray, "seed row"]]) -> int | None:
    """The seeds at which the interval would exclude zero, if the mean and the spreads stayed.

    It is ``None`` if a thousand wouldn't do, as when the rows' own margin is too wide.
    """
    mean = abs(np.mean([scores.mean() for scores in tasks]))
    by_seed = [scores.mean(axis=1) for scores in tasks]
    over_rows = _half_width([scores.mean(axis=0) for scores in tasks])
    if mean <= max(over_rows, 3 / sum(scores.shape[1] for scores in tasks)):
        return None
    counts = range(min(map(len, by_seed)) + 1, 1001)
    return next((n for n in counts if np.hypot(_half_width(by_seed, n), over_rows) < mean), None)


def _half_width(samples: Sequence[Float[np.ndarray, " sample"]], size: int = 0) -> float:
    """For the mean of the samples' means, with Satterthwaite's degrees of freedom."""
    sizes = np.array([size or len(sample) for sample in samples])
    variances = np.array([sample.var(ddof=1) for sample in samples]) / sizes
    if not variances.any():
        return 0.0
    freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum()
    return float(stats.t.ppf(0.975, freedom) * np.sqrt(variances.sum()) / len(samples))
