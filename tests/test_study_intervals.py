import numpy as np
import pytest

from interp.studies.statistics import mean_interval


def test_the_interval_by_hand():
    # The seeds' means are 0.75 and 0.25, and the rows' are 1, 0.5, 0.5 and 0.
    scores = np.array([[1.0, 1, 1, 0], [1, 0, 0, 0]])
    half = np.hypot(12.7062 * 0.25, 3.18245 * np.sqrt(1 / 24))
    assert mean_interval([scores]) == pytest.approx((0.5, 0.5 - half, 0.5 + half), abs=1e-4)
    assert mean_interval([np.ones((3, 30))]) == pytest.approx((1, 0.9, 1.1))


@pytest.mark.parametrize(
    ("tasks", "seeds", "rows", "spread", "documented"),
    [
        (1, 2, 200, "normal", 96),
        (1, 3, 200, "normal", 97),
        (1, 3, 1000, "normal", 95),
        (6, 3, 200, "normal", 98),
        (1, 3, 1000, "uniform", 92),
        (1, 3, 1000, "two-valued", 75),
    ],
)
def test_the_coverage_is_as_documented(tasks, seeds, rows, spread, documented):
    """Accuracy averages 60%, and a seed moves it with a standard deviation of 10 points."""
    rng, covered, shape = np.random.default_rng(0), [], (tasks, seeds, 1)
    draw = {
        "normal": lambda: rng.normal(0, 0.1, shape),
        "uniform": lambda: rng.uniform(-0.1, 0.1, shape) * np.sqrt(3),
        "two-valued": lambda: rng.choice([-0.1, 0.1], shape),
    }[spread]
    for _ in range(2000):
        chances = 0.6 + draw() + rng.uniform(-0.1, 0.1, (tasks, 1, rows))
        _, low, high = mean_interval(list((rng.random(chances.shape) < chances).astype(float)))
        covered.append(low <= 0.6 <= high)
    assert 100 * np.mean(covered) == pytest.approx(documented, abs=1)
