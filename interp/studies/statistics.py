"""An interval for a mean over tasks, in which both the shots and the test rows are random."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy import stats


def mean_interval(tasks: Sequence[Float[np.ndarray, "seed row"]]) -> tuple[float, float, float]:
    """The mean of the tasks' means, and its 95% interval. The tasks themselves are fixed.

    The seeds and the rows each give a t interval, and their half-widths add in quadrature. Pooling
    their degrees of freedom would be too narrow: a few seeds that agree by chance would borrow the
    rows' certainty. With one seed the choice of shots can't be measured, and the interval is left
    out.
    """
    mean = float(np.mean([scores.mean() for scores in tasks]))
    if min(min(scores.shape) for scores in tasks) < 2:
        return mean, np.nan, np.nan
    over_seeds = _half_width([scores.mean(axis=1) for scores in tasks])
    over_rows = _half_width([scores.mean(axis=0) for scores in tasks])
    # Scores that hardly vary say little of their variance, so the rule of three is the floor.
    floor = 3 / sum(scores.shape[1] for scores in tasks)
    half = max(float(np.hypot(over_seeds, over_rows)), floor)
    return mean, mean - half, mean + half


def _half_width(samples: Sequence[Float[np.ndarray, " sample"]]) -> float:
    """For the mean of the samples' means, with Satterthwaite's degrees of freedom."""
    sizes = np.array([len(sample) for sample in samples])
    variances = np.array([sample.var(ddof=1) for sample in samples]) / sizes
    if not variances.any():
        return 0.0
    freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum()
    return float(stats.t.ppf(0.975, freedom) * np.sqrt(variances.sum()) / len(samples))
