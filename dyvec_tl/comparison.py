"""A vector beside the baselines: the same shots, template and rows for all."""

import json
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from dyvec_tl import baselines
from dyvec_tl.baselines.names import check_name
from dyvec_tl.evaluation import Evaluation, evaluate_each
from dyvec_tl.evaluation.results import warn_of_collapse
from dyvec_tl.files import StrPath, atomic_write, check_writable, write_csv
from dyvec_tl.models import Model, lens_of
from dyvec_tl.store import StoreOption
from dyvec_tl.tasks.examples import Pairs, as_examples
from dyvec_tl.tasks.task import Task, warn_of_overlap
from dyvec_tl.vector import DyVec

_HAVE_A_LAYER = ("tv", "tv-eqr", "fv")


@dataclass(frozen=True, repr=False)
class Comparison:
    """The vector's result, under ``"dyvec"``, and each baseline's.

    Attributes:
        skipped: Why each baseline that couldn't run was left out.
        settings: What each method chose on the shots, such as its layer.
    """

    results: dict[str, Evaluation]
    fit_seconds: dict[str, float | None]
    settings: dict[str, Mapping[str, Any]]
    skipped: dict[str, str]

    def __getitem__(self, name: str) -> Evaluation:
        return self.results[name]

    def to_dict(self) -> dict[str, Any]:
        """Everything but the predictions, as ``dyvec eval --json`` prints it."""
        methods = {}
        for name, result in self.results.items():
            extra = {"fit_seconds": self.fit_seconds[name], "settings": dict(self.settings[name])}
            methods[name] = result.to_dict() | extra
            if name != "dyvec":
                methods[name]["dyvec_minus_this"] = self["dyvec"].minus(result)._asdict()
        return {"methods": methods, "skipped": self.skipped}

    def to_frame(self) -> pd.DataFrame:
        """A row for each method. ``difference`` is the vector's accuracy less that method's."""
        rows = {}
        for name, metrics in self.to_dict()["methods"].items():
            row = {"accuracy": metrics.pop("accuracy")}
            row["low"], row["high"] = metrics.pop("interval")
            if gap := metrics.pop("dyvec_minus_this", None):
                row["difference"], row["p_value"] = gap["value"], gap["p_value"]
                row["difference_low"], row["difference_high"] = gap["interval"]
            rows[name] = row | {k: v for k, v in metrics.items() if not isinstance(v, dict)}
        return pd.DataFrame.from_dict(rows, "index").reindex(rows).rename_axis("method")

    def predictions(self) -> pd.DataFrame:
        """Each row's input and output, and every method's answer."""
        frame = pd.DataFrame(self["dyvec"].rows, columns=["input", "output"])
        return frame.assign(**{name: result.predictions for name, result in self.results.items()})

    def save_predictions(self, path: StrPath) -> None:
        """Write ``predictions`` as ``.jsonl``, exactly, or as ``.csv``.

        In the CSV, text that a spreadsheet would run as a formula gets an apostrophe before it.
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
            gap = self["dyvec"].minus(result)
            scores[name] = {
                "accuracy [95%]": _points(result.accuracy, result.interval),
                "dyvec minus it [95%]": "" if name == "dyvec" else _points(*gap[:2], sign="+"),
                "first token": _points(result.first_token_accuracy),
            }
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
        return pd.DataFrame(scores).T, pd.DataFrame(costs).T

    def __repr__(self) -> str:
        return "\n".join([pd.concat(self.tables(), axis=1).to_string(), *self._notes()])

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{escape(note)}</p>" for note in self._notes())
        return pd.concat(self.tables(), axis=1).to_html() + notes

    def _notes(self) -> list[str]:
        return [f"Skipped {name}: {reason}" for name, reason in self.skipped.items()]


def compare(
    model: Model,
    vector: DyVec,
    rows: Task | Pairs,
    against: str | Iterable[str] = ("zero-shot", "icl"),
    *,
    oracle: bool = False,
    store: StoreOption = True,
) -> Comparison:
    """Evaluate a vector and baselines that are fitted on its shots, with its template and seed.

    Args:
        rows: Test rows, or a task, whose training rows then give ``majority`` its label.
        against: Baselines' names, or ``"all"``. One that can't run is skipped, with the reason.
        oracle: Also give TV and FV at the layer that is best on ``rows``, as ``tv-oracle`` and so
            on. That is choosing on test rows.
    """
    names, lens = baseline_names(against), lens_of(model)
    train, test = (rows.train, rows.test) if isinstance(rows, Task) else (None, as_examples(rows))
    warn_of_overlap(vector.shots, test, "the shots")
    results = evaluate_each(lens, {"dyvec": vector}, test)
    comparison = Comparison(results, {"dyvec": vector.fit_seconds}, {"dyvec": {}}, {})

    def add(name: str, fit: Callable[[], Any]) -> Any:
        try:
            start = time.perf_counter()
            method = fit()
            seconds = time.perf_counter() - start
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The rows' outputs")  # Said once, for the vector.
                results.update(evaluate_each(lens, {name: method}, test))
        except ValueError as error:
            comparison.skipped[name] = str(error)
            return None
        comparison.fit_seconds[name] = seconds
        comparison.settings[name] = getattr(method, "settings", {})
        return method

    for name in names:
        method = add(name, partial(baselines.by_name, name, lens, vector, train=train, store=store))
        if oracle and method and name in _HAVE_A_LAYER:
            add(f"{name}-oracle", partial(baselines.oracle, lens, method, test))
    for name, result in results.items():
        if name != "majority":
            warn_of_collapse(name, result)
    return comparison


def baseline_names(against: str | Iterable[str]) -> list[str]:
    asked = [name.strip() for name in against.split(",")] if isinstance(against, str) else against
    names = [name for name in dict.fromkeys(asked) if name not in ("", "none", "dyvec")]
    for name in names:
        if name != "all":
            check_name(name)
    return list(baselines.NAMES) if "all" in names else names


def check_predictions_path(path: StrPath) -> Path:
    if Path(path).suffix.lower() not in (".csv", ".jsonl"):
        raise ValueError(f"Can't tell the format of {path}; end its name with .csv or .jsonl.")
    return check_writable(path)


def _points(value: float | None, interval: tuple[float, ...] = (), sign: str = "") -> str:
    if value is None:
        return ""
    ends = ", ".join(f"{100 * end:{sign}.1f}" for end in interval)
    return f"{100 * value:{sign}.1f}" + (f" [{ends}]" if ends else "")


def _choices(settings: Mapping[str, Any]) -> str:
    shown = [f"{key} {value}" for key, value in settings.items() if type(value) in (int, str)]
    return ", ".join(shown) + (" on the test rows" if settings.get("oracle") else "")
