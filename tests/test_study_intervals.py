import numpy as np
import pytest

import interp
from interp.studies.report import plot_summary
from interp.studies.statistics import by_input, mean_interval, seeds_needed
from interp.studies.tables import readable


def test_the_interval_by_hand():
    # The seeds' means are 0.75 and 0.25, and the rows' are 1, 0.5, 0.5 and 0.
    scores = np.array([[1.0, 1, 1, 0], [1, 0, 0, 0]])
    half = np.hypot(12.7062 * 0.25, 3.18245 * np.sqrt(1 / 24))
    unbounded = mean_interval([scores], (-np.inf, np.inf))
    assert unbounded == pytest.approx((0.5, 0.5 - half, 0.5 + half), abs=1e-4)
    assert mean_interval([scores]) == (0.5, -1, 1)
    assert mean_interval([np.ones((3, 30))], (0, 1)) == pytest.approx((1, 0.9, 1))


def test_rows_that_share_an_input_count_once_and_keep_the_mean():
    scores = np.random.default_rng(0).integers(0, 2, (4, 30)).astype(float)
    inputs = [str(n) for n in range(30)]
    copied = by_input(np.tile(scores, 5), inputs * 5)
    assert mean_interval([copied]) == pytest.approx(mean_interval([scores]))
    # The mean is 3/4, so the two inputs' rows lie 3/4 above it and 3/4 below it in all.
    assert by_input(np.array([[1.0, 1, 0, 1]]), list("aaba")).tolist() == [[1.125, 0.375]]


def two_seeds(score, right, wrong):
    """Of 24 rows, the arm "a" gets 8 right under both seeds, and "b" gets 10 and then 20."""
    arms = {"a": {}, "b": {}}
    study = interp.Study(name="s", models=["m"], tasks=["t"], seeds=2, arms=arms, score=score)
    facts = dict.fromkeys(["inference_seconds", "balanced_accuracy", "prompt_tokens"])

    def arm(n):
        found = {"correct": ("1" * n).ljust(24, "0"), "scores": [right] * n + [wrong] * (24 - n)}
        return facts | {"fit_seconds": 0, "collapsed": False} | found

    cell = {"model": "m", "task": "t", "shots": 8, "classification": True}
    records = [cell | {"seed": n, "arms": {"a": arm(8), "b": arm(10 + 10 * n)}} for n in (0, 1)]
    return interp.StudyResults(study, records, 0).summary()


def test_an_interval_that_rules_nothing_out_says_so():
    summary = two_seeds("token-f1", 1.0, 0.0)
    ends = summary.filter(regex="low$|high$").iloc[1]
    assert list(ends) == [0, 1, -1, 1, 0, 1, -1, 1]
    known, unknown = readable(summary, "a").to_dict("records")
    assert known["accuracy [95%]"] == "33.3 [13.0, 53.7]"
    assert unknown["minus a [95%]"] == "+29.2 [could be anything]"
    assert unknown["score [95%]"] == "0.625 [could be anything]"
    accuracy, difference, _ = (axes.collections for axes in plot_summary(summary, "a").axes)
    assert list(accuracy[0].get_segments()[1][:, 0]) == [0, 100]
    assert list(difference[0].get_segments()[1][:, 0]) == [-100, 100]
    assert [dashes is None for _, dashes in accuracy[0].get_linestyles()] == [True, False]


def test_a_score_is_cut_only_where_it_has_a_bound():
    log_prob, logits = (
        two_seeds(name, -1, -9).iloc[1] for name in ("log-prob", "logit-difference")
    )
    assert log_prob["score_high"] == 0 < logits["score_high"]
    assert log_prob["score_low"] == logits["score_low"] < -9
    assert log_prob["score_difference_high"] > 9


def test_the_seeds_needed_are_the_fewest_that_exclude_zero():
    def study(seeds):
        spread = np.linspace(-1, 1, seeds)
        return [np.repeat((0.05 + 0.1 * spread / spread.std(ddof=1))[:, None], 400, 1)]

    needed = seeds_needed(study(3))
    assert mean_interval(study(needed))[1] > 0 >= mean_interval(study(needed - 1))[1]
    assert seeds_needed([np.tile([1.0, -1, 1, 0], (3, 1))]) is None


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
        right = list((rng.random(chances.shape) < chances).astype(float))
        _, low, high = mean_interval(right, (0, 1))
        covered.append(low <= 0.6 <= high)
    assert 100 * np.mean(covered) == pytest.approx(documented, abs=1)
