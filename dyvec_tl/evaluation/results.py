"""One method's answers on some rows, and their metrics."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import pandas as pd

from dyvec_tl.errors import CollapseWarning
from dyvec_tl.evaluation.intervals import (
    BOUNDS,
    PROPORTIONS,
    UNBOUNDED,
    Difference,
    Interval,
    mean_difference,
    mean_interval,
)
from dyvec_tl.tasks.examples import Example, accepted

_COLLAPSED_SHARE = 0.95


@dataclass(frozen=True, repr=False)
class Evaluation:
    """One method's answers on some rows.

    Attributes:
        predictions: The method's answer to each row.
        first_token_correct: For each row, whether the likeliest token of the whole vocabulary is
            the answer's first. ``None`` for a method that doesn't predict tokens, and if all the
            answers begin with the same one.
        prompt_tokens: The mean length of a row's prompt.
        inference_seconds: The time to answer all the rows. It leaves out the self-check, and the
            tokens that all the prompts share, since those run once however many rows there are.
        scores: Each row's value of each score that was asked for, by the score's name.
        label_log_probs: In classification, each row's log-probability of each label, if the method
            gives them.
        left_out: How many of a task's test rows weren't scored, since a method learned from them
            or they repeat an input.
        proportions: The names of the ``scores`` whose function gave only true or false.
    """

    rows: list[Example]
    predictions: list[str]
    labels: tuple[str, ...] | None
    first_token_correct: list[bool] | None = None
    prompt_tokens: float = 0.0
    inference_seconds: float = 0.0
    scores: dict[str, list[float]] = field(default_factory=dict)
    label_log_probs: list[tuple[float, ...]] | None = None
    left_out: int = 0
    proportions: frozenset[str] = frozenset()

    @property
    def n(self) -> int:
        return len(self.rows)

    @property
    def correct(self) -> list[bool]:
        pairs = zip(self.predictions, self.rows, strict=True)
        return [prediction.strip() in accepted(row.output) for prediction, row in pairs]

    @property
    def accuracy(self) -> float:
        """The fraction of rows whose whole answer is right."""
        return fmean(self.correct)

    @property
    def interval(self) -> Interval:
        """A 95% interval for ``accuracy``, which reflects the choice of rows but not of shots.

        Rows that share an input count as one, here and in every other interval.
        """
        return mean_interval(self.correct, inputs=self._inputs)

    @property
    def score_name(self) -> str:
        """The first score that was asked for, or ``"accuracy"``."""
        return next(iter(self.scores), "accuracy")

    @property
    def score(self) -> float:
        """That score's mean over the rows."""
        return fmean(self._values)

    @property
    def score_interval(self) -> Interval:
        """A 95% interval for ``score``."""
        return mean_interval(self._values, self._bounds, self._inputs)

    @property
    def _values(self) -> Sequence[float]:
        values = self.scores.get(self.score_name) or self.correct
        is_proportion = self.score_name in (*PROPORTIONS, *self.proportions)
        return list(map(bool, values)) if is_proportion else values

    @property
    def _bounds(self) -> Interval:
        return BOUNDS.get(self.score_name, UNBOUNDED)

    @property
    def _inputs(self) -> list[str]:
        return [row.input for row in self.rows]

    @property
    def _true_and_predicted(self) -> tuple[list[str], list[str]]:
        """Any accepted answer counts as the row's own label."""
        true = [row.output for row in self.rows]
        triples = zip(true, self.predictions, self.correct, strict=True)
        return true, [own if is_right else given for own, given, is_right in triples]

    @property
    def first_token_accuracy(self) -> float | None:
        return None if self.first_token_correct is None else fmean(self.first_token_correct)

    @property
    def confusion(self) -> pd.DataFrame | None:
        """Counts, with a row for each true label and a column for each predicted one."""
        if self.labels is None:
            return None
        from sklearn import metrics

        true, predicted = self._true_and_predicted
        names = list(dict.fromkeys([*self.labels, *true]))
        table = metrics.confusion_matrix(true, predicted, labels=names)
        return pd.DataFrame(table, pd.Index(names, name="true"), pd.Index(names, name="predicted"))

    @property
    def balanced_accuracy(self) -> float | None:
        """The mean recall of the labels that occur in the rows."""
        if self.labels is None:
            return None
        from sklearn import metrics

        true, predicted = self._true_and_predicted
        return float(metrics.recall_score(true, predicted, labels=sorted({*true}), average="macro"))

    @property
    def macro_f1(self) -> float | None:
        """The mean F1 of the labels that occur in the rows or the predictions."""
        if self.labels is None:
            return None
        from sklearn import metrics

        true, predicted = self._true_and_predicted
        occurring = sorted({*true} | ({*predicted} & {*self.labels}))
        return float(metrics.f1_score(true, predicted, labels=occurring, average="macro"))

    @property
    def collapsed(self) -> str | None:
        """The label that 95% of the rows were given, if there is one and it isn't that common."""
        ((label, count),) = Counter(self.predictions).most_common(1)
        true_count = sum(row.output == label for row in self.rows)
        is_collapsed = count >= _COLLAPSED_SHARE * self.n and (
            true_count < _COLLAPSED_SHARE * self.n or true_count < count == self.n
        )
        return label if self.labels and is_collapsed else None

    def minus(self, other: "Evaluation") -> Difference:
        """Return this ``score`` minus that of ``other``, paired by row, with a 95% interval."""
        if self.rows != other.rows:
            raise ValueError("A paired difference needs both evaluations on the same rows.")
        if self.score_name != other.score_name:
            raise ValueError(f"Can't subtract {other.score_name!r} from {self.score_name!r}.")
        return mean_difference(self._values, other._values, self._bounds, self._inputs)

    def by(self, name: str) -> "Evaluation":
        """Return the same answers with another ``score``.

        Args:
            name: ``"accuracy"``, or the name of one of the ``scores``.
        """
        return replace(self, scores={} if name == "accuracy" else {name: self.scores[name]})

    def to_dict(self) -> dict[str, Any]:
        """The metrics, as plain data."""
        names = ["accuracy", "interval", "n", "first_token_accuracy"]
        names += ["left_out"] if self.left_out else []
        names += ["balanced_accuracy", "macro_f1", "collapsed"] if self.labels else []
        names += ["score_name", "score", "score_interval"] if self.scores else []
        metrics = {
            name: getattr(self, name) for name in [*names, "prompt_tokens", "inference_seconds"]
        }
        if (table := self.confusion) is not None:
            metrics["confusion"] = table.to_dict("index")
        return metrics

    def __repr__(self) -> str:
        low, high = self.interval
        facts = [f"accuracy={self.accuracy:.3f} [{low:.3f}, {high:.3f}]"]
        if self.score_name != "accuracy":
            low, high = self.score_interval
            facts.append(f"{self.score_name}={self.score:.3f} [{low:.3f}, {high:.3f}]")
        facts += [f"n={self.n}", *[f"left_out={self.left_out}"] * bool(self.left_out)]
        return f"Evaluation({', '.join(facts)})"


def warn_of_collapse(name: str, result: Evaluation) -> None:
    if (label := result.collapsed) is not None:
        warnings.warn(
            f"{name} has collapsed onto one label: it answers {label!r} for "
            f"{result.predictions.count(label)} of {result.n} rows. Its balanced accuracy is "
            f"{result.balanced_accuracy:.1%}.",
            CollapseWarning,
            stacklevel=3,
        )
