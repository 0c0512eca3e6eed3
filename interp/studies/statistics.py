"""An interval for a mean over tasks, in which both the shots and the test rows are random."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy import stats


def mean_interval(tasks: Sequence[Float[np.ndarray, "seed row"]]) -> tuple[float, float, float]:
    """The mean of the tasks' means, and its 95% interval. The tasks themselves are fixed.

    Each task adds the variance of its mean over seeds and that over rows, with Satterthwaite's
    degrees of freedom. Both hold the seed-by-row noise, so the interval errs wide. With one seed
    the choice of shots can't be measured, and the interval is left out.
    """
    mean = float(np.mean([scores.mean() for scores in tasks]))
    margins = [scores.mean(axis) for scores in tasks for axis in (0, 1)]
    if min(map(len, margins)) < 2:
        return mean, np.nan, np.nan
    variances = np.array([margin.var(ddof=1) / len(margin) for margin in margins])
    if not variances.any():  # Every score is the same, so use the rule of three.
        half = 3 / sum(scores.shape[1] for scores in tasks)
    else:
        freedom = variances.sum() ** 2 / sum(variances**2 / [len(margin) - 1 for margin in margins])
        half = stats.t.ppf(0.975, freedom) * np.sqrt(variances.sum()) / len(tasks)
    return mean, mean - half, mean + half
