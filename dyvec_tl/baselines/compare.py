"""A vector beside the baselines: the same shots, template and rows for all."""

import json
import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from dyvec_tl import baselines
from dyvec_tl.baselines.names import TRAINED, check_name
from dyvec_tl.engine.store import StoreOption
from dyvec_tl.errors import NotApplicableError
from dyvec_tl.evaluation.evaluate import score_methods
from dyvec_tl.evaluation.intervals import BOUNDS
from dyvec_tl.evaluation.methods import Method
from dyvec_tl.evaluation.results import Evaluation, warn_of_collapse
from dyvec_tl.evaluation.rows import LEARNED, rows_to_score
from dyvec_tl.evaluation.scores import Score, named_scores
from dyvec_tl.files import StrPath, atomic_write, check_writable, write_csv
from dyvec_tl.methods.steering import Steering, swap_or_itself
from dyvec_tl.models import Model, adapt
from dyvec_tl.tasks.examples import Example, Pairs
from dyvec_tl.tasks.task import Task, input_hash

Against = str | Method | Iterable[str | Method] | Mapping[str, str | Method]


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of a vector, or of a swap, beside each baseline's.

    Attributes:
        results: Each method's ``Evaluation``, by name. ``comparison["icl"]`` gives one, and
            ``comparison["dyvec"]`` always gives that of the method under test.
        fit_seconds: The time that each method took to fit.
        settings: What each method chose on the shots, such as its layer.
        skipped: Why each baseline that couldn't run was left out.
    """

    results: dict[str, Evaluation]
    fit_seconds: dict[str, float | None]
    settings: dict[str, Mapping[str, Any]]
    skipped: dict[str, str]

    def __getitem__(self, name: str) -> Evaluation:
        return self._own if name == "dyvec" else self.results[name]

    @property
    def name(self) -> str:
        """The name of the method under test: ``"dyvec"`` for a vector, or ``"masked-icl"``."""
        return next(iter(self.results))

    @property
    def _own(self) -> Evaluation:
        return self.results[self.name]

    def to_dict(self) -> dict[str, Any]:
        """Everything but the predictions, as ``dyvec eval --json`` prints it.

        An interval's end that is infinite or unknown is ``None``, since JSON has no such numbers.
        """
        methods = {}
        for name, result in self.results.items():
            extra = {"fit_seconds": self.fit_seconds[name], "settings": dict(self.settings[name])}
            methods[name] = result.to_dict() | extra
            if name != self.name:
                methods[name]["dyvec_minus_this"] = self._accuracy_gap(result)._asdict()
                if result.scores:
                    methods[name]["dyvec_score_minus_this"] = self._own.minus(result)._asdict()
        return {"methods": _finite(methods), "skipped": self.skipped}

    def to_frame(self) -> pd.DataFrame:
        """A row for each method. ``difference`` is the vector's accuracy minus that method's."""
        rows = {}
        for name, metrics in self.to_dict()["methods"].items():
            row = {"accuracy": metrics.pop("accuracy")}
            row["low"], row["high"] = metrics.pop("interval")
            if gap := metrics.pop("dyvec_minus_this", None):
                row["difference"], row["p_value"] = gap["value"], gap["p_value"]
                row["difference_low"], row["difference_high"] = gap["interval"]
            if gap := metrics.pop("dyvec_score_minus_this", None):
                row["score_difference"] = gap["value"]
                row["score_difference_low"], row["score_difference_high"] = gap["interval"]
            if interval := metrics.pop("score_interval", None):
                row["score_low"], row["score_high"] = interval
            rows[name] = row | {k: v for k, v in metrics.items() if not isinstance(v, dict)}
        return pd.DataFrame.from_dict(rows, "index").reindex(rows).rename_axis("method")

    def predictions(self) -> pd.DataFrame:
        """Each row's input and output, and every method's answer."""
        frame = pd.DataFrame(self._own.rows, columns=["input", "output"])
        return frame.assign(**{name: result.predictions for name, result in self.results.items()})

    def save_predictions(self, path: StrPath) -> None:
        """Write ``predictions`` as ``.jsonl``, exactly, or as ``.csv``.

        In the CSV, text that a spreadsheet would run as a formula gets an apostrophe before it.

        Args:
            path: The file to write, whose suffix chooses the format.
        """
        frame, target = self.predictions(), check_predictions_path(path)
        if target.suffix.lower() == ".csv":
            write_csv(target, [frame.columns, *frame.itertuples(index=False)])
            return
        with atomic_write(target) as scratch:
            scratch.write_text("".join(json.dumps(row) + "\n" for row in frame.to_dict("records")))

    def tables(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The accuracies, in per cent, and the costs, as text for display."""
        scores, costs = {}, {}
        for name, result in self.results.items():
            gap = self._accuracy_gap(result)
            scores[name] = {
                "accuracy [95%]": _points(result.accuracy, result.interval),
                f"{self.name} minus method [95%]": ""
                if name == self.name
                else _points(gap.value, gap.interval, "+"),
                "first token": _points(result.first_token_accuracy),
            }
            if (kind := result.score_name) != "accuracy":
                gap, scale = self._own.minus(result), 100 if BOUNDS.get(kind) == (0, 1) else 1
                scores[name][f"{kind} [95%]"] = _points(
                    result.score, result.score_interval, "", scale
                )
                shown = "" if name == self.name else _points(gap.value, gap.interval, "+", scale)
                scores[name][f"{self.name} minus method, {kind} [95%]"] = shown
            if result.labels:
                scores[name]["balanced"] = _points(result.balanced_accuracy)
                scores[name]["macro F1"] = _points(result.macro_f1)
            fitting = self.fit_seconds[name]
            costs[name] = {
                "rows": str(result.n),
                "fit (s)": "" if fitting is None else f"{fitting:.1f}",
                "ms a row": f"{1000 * result.inference_seconds / result.n:.1f}",
                "prompt tokens": f"{result.prompt_tokens:.1f}",
                "chose": _choices(self.settings[name]),
            }
        return _table(scores), _table(costs)

    def __repr__(self) -> str:
        return "\n".join([pd.concat(self.tables(), axis=1).to_string(), *self.notes()])

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.notes())
        return pd.concat(self.tables(), axis=1).to_html() + notes

    def _accuracy_gap(self, other: Evaluation) -> Any:
        return self._own.by("accuracy").minus(other.by("accuracy"))

    def notes(self) -> list[str]:
        """Sentences on the times, on each skipped baseline, and on test rows that were left out."""
        notes = [
            "Tokens that all prompts share, such as ICL's shots, run once and add no time to a row."
        ]
        notes += [f"Skipped {name}: {reason}" for name, reason in self.skipped.items()]
        if left_out := self._own.left_out:
            notes.append(f"Left out {left_out} {LEARNED}, or that repeat an input.")
        return notes


def compare(
    model: Model,
    vector: Steering,
    rows: Task | Pairs,
    against: Against = ("zero-shot", "icl"),
    *,
    score: Score | None = None,
    oracle: bool = False,
    store: StoreOption = True,
    tokenizer: Any = None,
) -> Comparison:
    """Evaluate a vector beside baselines that get the same shots, template, seed and rows.

    Args:
        rows: Test rows, or a whole task. A task's test rows that a method learned from, or that
            repeat an input, are left out. A task also gives the baselines any training rows that
            the vector had, and its instruction.
        against: Baselines' names, ``"all"``, or other interventions and methods. Pass a mapping to
            name them. A baseline that doesn't apply is skipped, with the reason.
        score: Another score to compare the methods by, as in ``evaluate``.
        oracle: Also report Task Vector and Function Vector at the layer that is best on ``rows``,
            as ``tv-oracle`` and so on. This chooses on test rows, so it is an upper bound.
    """
    others, adapter = named_methods(against), adapt(model, tokenizer)
    vector = swap_or_itself(vector)
    given_methods = [other for other in others.values() if not isinstance(other, str)]
    test, left_out = rows_to_score(adapter, rows, [vector, *given_methods])
    named_scores(score)
    vector.check(adapter)
    own = "dyvec" if vector.question.masking is None else "masked-icl"
    if own in others:
        raise ValueError(f"The name {own!r} is that of the method under test; choose another.")
    train, text = (rows.train, rows.instruction) if isinstance(rows, Task) else (None, "")
    methods: dict[str, Any] = {own: vector}
    seconds = {own: getattr(vector, "fit_seconds", None)}
    skipped: dict[str, str] = {}

    def add(name: str, fit: Callable[[], Method]) -> None:
        start = time.perf_counter()
        try:
            methods[name] = fit()
        except NotApplicableError as error:
            skipped[name] = str(error)
        seconds[name] = time.perf_counter() - start

    def baseline(name: str) -> Method:
        more = _further_rows(name, vector, train or [])
        return baselines.by_name(name, adapter, vector, train=train, text=text, store=store, **more)

    for name, other in others.items():
        if isinstance(other, str):
            add(name, partial(baseline, other))
        else:
            methods[name], seconds[name] = other, getattr(other, "fit_seconds", None)
        if oracle and "layer" in getattr(methods.get(name), "settings", {}):
            add(f"{name}-oracle", partial(baselines.oracle, adapter, methods[name], test))

    results = score_methods(adapter, methods, test, score=score, leader=vector, skipped=skipped)
    for name, result in results.items():
        if others.get(name) != "majority":
            warn_of_collapse(name, result)
    settings = {name: getattr(methods[name], "settings", {}) for name in results}
    results = {name: replace(result, left_out=left_out) for name, result in results.items()}
    return Comparison(results, {name: seconds[name] for name in results}, settings, skipped)


def _further_rows(name: str, vector: Steering, train: list[Example]) -> dict[str, Any]:
    """The rows besides its shots that the vector was fitted on, for a baseline that learns."""
    if name not in TRAINED:
        return {}
    labelled, unlabelled = vector.origin.train, vector.origin.unlabelled if name == "free" else ()
    known = {input_hash(row.input): row for row in train}
    if not known.keys() >= {*labelled, *unlabelled}:
        raise NotApplicableError(
            "The vector had more data than its shots, which isn't among the task's training rows. "
            "Fit this baseline on the same rows, and pass it in against=."
        )
    rows, inputs = [known[one] for one in labelled], [known[one].input for one in unlabelled]
    return {"more_rows": rows or None, "unlabelled": inputs or None}


def named_methods(against: Against) -> dict[str, str | Method]:
    """Each baseline's name, and each method, under the name that it is reported by."""
    if isinstance(against, Mapping):
        if "dyvec" in against:
            raise ValueError("The name 'dyvec' is the vector's own; give the other another.")
        others = dict(against)
    else:
        if isinstance(against, str):
            against = [name.strip() for name in against.split(",")]
        asked = list(against) if isinstance(against, Iterable) else [against]
        names = [n for n in asked if isinstance(n, str) and n not in ("", "none", "dyvec", "all")]
        everything = baselines.NAMES if "all" in asked else ()
        given = [other for other in asked if not isinstance(other, str)]
        others = {name: name for name in [*everything, *names]}
        others |= {"other" if len(given) == 1 else f"other-{n}": m for n, m in enumerate(given, 1)}
    others = {name: swap_or_itself(other) for name, other in others.items()}
    for other in others.values():
        if isinstance(other, str):
            check_name(other)
        elif not hasattr(other, "answer"):
            raise ValueError(f"{other!r:.60} is neither a baseline's name nor a method.")
    return others


def check_predictions_path(path: StrPath) -> Path:
    if Path(path).suffix.lower() not in (".csv", ".jsonl"):
        raise ValueError(f"Can't tell the format of {path}; end its name with .csv or .jsonl.")
    return check_writable(path)


def _finite(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, tuple):
        return tuple(map(_finite, data))
    return None if isinstance(data, float) and not math.isfinite(data) else data


def _table(rows: dict[str, dict[str, str]]) -> pd.DataFrame:
    """The rows, without any column that is empty in them all."""
    table = pd.DataFrame(rows).T.fillna("")
    return table.loc[:, (table != "").any()]


def _points(
    value: float | None, interval: tuple[float, ...] = (), sign: str = "", scale: int = 100
) -> str:
    if value is None:
        return ""
    first, *ends = (f"{scale * x:{sign}.{1 if scale > 1 else 2}f}" for x in (value, *interval))
    return first + (f" [{', '.join(ends)}]" if ends else "")


def _choices(settings: Mapping[str, Any]) -> str:
    shown = [f"{key} {value}" for key, value in settings.items() if type(value) in (int, str)]
    return ", ".join(shown) + (" on the test rows" if settings.get("oracle") else "")
