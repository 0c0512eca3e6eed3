"""A study's results, as tables."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from html import escape
from typing import Any, Self

import numpy as np
import pandas as pd

import dyvec_tl as dv
from dyvec_tl.cli.terminal import printable
from dyvec_tl.files import StrPath
from interp.studies.checks import surprises, unused_settings
from interp.studies.definition import Study
from interp.studies.folder import StudyFolder
from interp.studies.jobs import Cell
from interp.studies.records import lacking
from interp.studies.statistics import mean_interval, seeds_needed

_CELL = list(Cell._fields)


@dataclass(frozen=True, repr=False)
class StudyResults:
    """The records of a study's cells, and how many haven't run.

    Attributes:
        study: The study's settings.
        records: Each cell's record, as its file holds it.
        pending: The cells that haven't run, that lack some arms, or whose files are damaged.
        notes: What a reader of the numbers has to know, such as that a limit dropped a class.
    """

    study: Study
    records: list[dict[str, Any]]
    pending: int
    notes: tuple[str, ...] = ()
    _folder: StudyFolder | None = field(default=None, compare=False)

    @classmethod
    def load(cls, folder: StrPath) -> Self:
        """Read a study's ``folder``, finished or not."""
        opened = StudyFolder.open(folder)
        study, records = opened.study, list(opened.records().values())
        short = sum(any(lacking(record, study)) for record in records if "arms" in record)
        pending = study.cell_count - len(records) + short
        notes = (
            *opened.notes,
            *unused_settings(study),
            *surprises(study),
            *_notes_on_cells(study, records),
        )
        if short:
            notes += (f"{short} cells lack some arms or analyses. Repeat the study's command.",)
        return cls(study, records, pending, notes, opened)

    def cells(self) -> pd.DataFrame:
        """A row for each arm of each finished cell."""
        return self._scores().drop(
            columns=["correct", "gain", "predictions", "scores", "score_gain"], errors="ignore"
        )

    def vectors(
        self, arm: str | None = None, **cell: Any
    ) -> Iterator[tuple[Cell, dv.Intervention]]:
        """Each cell's vector for the arm, or for the first arm. Missing files are left out.

        Args:
            arm: The arm's name.
            cell: Only cells with this ``model``, ``task``, ``shots`` or ``seed``.
        """
        name = self._arm(arm)
        for record in self._matching(cell):
            if self._folder and (vector := self._folder.vector(record, name)):
                yield Cell(*(record[key] for key in _CELL)), vector

    def predictions(self, arm: str | None = None, **cell: Any) -> pd.DataFrame:
        """Return each test row with an arm's answer. A wrong open answer ends where it went wrong.

        Args:
            arm: The arm's name.
            cell: Keep only cells with this ``model``, ``task``, ``shots`` or ``seed``.
        """
        name, table = self._arm(arm), []
        rows_of = cache(lambda task: self._folder and self._folder.rows(task))
        for record in self._matching(cell):
            if "predictions" in (score := record["arms"].get(name, {})):
                rows: Any = rows_of(record["task"]) or [(None, None)] * len(score["correct"])
                answers = zip(rows, score["predictions"], score["correct"], strict=True)
                place = [record[key] for key in _CELL]
                table += [[*place, *row, text, right == "1"] for row, text, right in answers]
        return pd.DataFrame(table, columns=[*_CELL, "input", "output", "prediction", "correct"])

    def analysis(self, name: str) -> pd.DataFrame:
        """Return every cell's table for the analysis called ``name``, one under another."""
        if name not in self.study.analyses:
            raise ValueError(f"The study has no analysis {name!r}; it has {self.study.analyses}.")
        return pd.DataFrame(
            {key: record[key] for key in _CELL} | row
            for record in self.records
            for row in record.get("analyses", {}).get(name, ())
        )

    def undecided(self, against: str | None = None) -> pd.DataFrame:
        """List the differences from the arm ``against`` whose interval holds zero.

        ``more_seeds`` is how many more seeds would decide each, if its mean and spread stayed as
        they are. It is NaN where more test rows are needed first.
        """
        against, keys, rows = self._arm(against), ["model", "kind", "shots", "arm"], []
        scores = self._scores(against)
        groups = scores.dropna(subset="gain").groupby(keys, sort=False) if len(scores) else ()
        for key, group in groups:
            tasks = _by_task(group, "gain")
            mean, low, high = mean_interval(tasks)
            if key[-1] != against and low <= 0 <= high:
                rows.append([*key, mean, (seeds_needed(tasks) or np.nan) - min(map(len, tasks))])
        return pd.DataFrame(rows, columns=[*keys, "difference", "more_seeds"])

    def problems(self) -> pd.DataFrame:
        """The cells that failed and the arms that were skipped, with the reasons."""
        rows = [
            [*(record[key] for key in _CELL), arm, reason]
            for record in self.records
            for arm, reason in record.get("skipped", {"(all)": record.get("error")}).items()
        ]
        return pd.DataFrame(rows, columns=[*_CELL, "arm", "reason"])

    def summary(self, by_task: bool = False, against: str | None = None) -> pd.DataFrame:
        """Return each arm's mean over tasks and seeds, with 95% intervals.

        ``note`` is empty unless the row lacks cells, and so isn't comparable with the others.

        Args:
            by_task: Give each task a row of its own.
            against: ``difference`` is each arm minus this one, paired by cell and row. The default
                is the first arm.
        """
        against = self._arm(against)
        scores, rows = self._scores(against), []
        if scores.empty:
            return pd.DataFrame()
        tasks_of_kind = scores.groupby("kind")["task"].nunique()
        # A task's kind is known only from its cells, so one with none may belong in any row.
        unseen = len(self.study.tasks) - scores["task"].nunique()
        absent = [f"no results for {unseen} of the study's tasks"] if unseen else []
        keys = ["model", "task" if by_task else "kind", "shots", "arm"]
        for key, group in scores.groupby(keys, sort=False):
            row: dict[str, Any] = dict(zip(keys, key, strict=True)) | {"cells": len(group)}
            mean, low, high = _over_tasks(group, "correct")
            row |= {"accuracy": mean, "low": max(low, 0), "high": min(high, 1)}
            paired = group.dropna(subset="gain")
            gain = (
                _over_tasks(paired, "gain")
                if row["arm"] != against and len(paired)
                else [np.nan] * 3
            )
            row |= dict(zip(("difference", "difference_low", "difference_high"), gain, strict=True))
            if "scores" in group:
                names = ("score", "score_low", "score_high")
                row |= dict(zip(names, _over_tasks(group, "scores"), strict=True))
                gain = [np.nan] * 3
                if row["arm"] != against and len(paired):
                    gain = _over_tasks(paired, "score_gain")
                names = ("score_difference", "score_difference_low", "score_difference_high")
                row |= dict(zip(names, gain, strict=True))
            means = ["balanced_accuracy", "fit_seconds", "ms_per_row", "prompt_tokens"]
            row |= group[means].astype(float).groupby(group["task"]).mean().mean().to_dict()
            row["collapsed"] = int(group["collapsed"].sum())
            row["paper"] = self.study.arms[row["arm"]].paper.get(row["shots"], "")
            row["paper"] = row["paper"] if row.get("kind") == "classification" else ""
            tasks = 1 if by_task else tasks_of_kind[row["kind"]]
            gaps = _gaps(group, len(paired), tasks, self.study.seeds)
            row["note"] = "; ".join([*gaps, *([] if by_task else absent)])
            rows.append(row)
        return pd.DataFrame(rows)

    def __repr__(self) -> str:
        table = as_text(self.summary().round(3)).to_string()
        return "\n".join([table, *map(printable, self.notes)])

    def _repr_html_(self) -> str:
        table = as_text(self.summary().round(3)).to_html(na_rep="")
        notes = "".join(f"<p>{escape(printable(note))}</p>" for note in self.notes)
        # The classes keep a notebook from reading dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{notes}</div>'

    def _arm(self, name: str | None) -> str:
        if name is not None and name not in self.study.arms:
            raise ValueError(f"There is no arm {name!r}; choose from {', '.join(self.study.arms)}.")
        return next(iter(self.study.arms)) if name is None else name

    def _matching(self, cell: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if unknown := cell.keys() - _CELL:
            raise ValueError(f"A cell has no {min(unknown)!r}; choose from {', '.join(_CELL)}.")
        finished = (record for record in self.records if "arms" in record)
        return (r for r in finished if all(r[key] == value for key, value in cell.items()))

    def _scores(self, against: str | None = None) -> pd.DataFrame:
        rows = []
        for record in self.records:
            arms = record.get("arms", {})
            correct = {name: np.array([*map(float, arm["correct"])]) for name, arm in arms.items()}
            for name in filter(arms.__contains__, self.study.arms):
                right = correct[name]
                row = {key: record[key] for key in _CELL}
                row["kind"] = "classification" if record["classification"] else "open answers"
                row |= {"arm": name, "n": len(right), "accuracy": right.mean()} | arms[name]
                row["ms_per_row"] = 1000 * (row.pop("inference_seconds") or np.nan) / len(right)
                gain = right - correct[against] if against in correct else None
                if "scores" in row:
                    row |= {"scores": np.array(row["scores"]), "score": np.mean(row["scores"])}
                    if gain is not None:
                        row["score_gain"] = row["scores"] - arms[against]["scores"]
                rows.append(row | {"correct": right, "gain": gain})
        return pd.DataFrame(rows)


def as_text(table: pd.DataFrame) -> pd.DataFrame:
    """The table with the control characters in its text spelled out."""
    spelled = table.map(lambda cell: printable(cell) if isinstance(cell, str) else cell)
    return spelled.rename(columns=printable)


def _gaps(group: pd.DataFrame, paired: int, tasks: int, seeds: int) -> Iterator[str]:
    """How the cells behind one row of a summary fall short of the whole grid."""
    if len(group) < tasks * seeds:
        yield f"only {len(group)} of {tasks * seeds} cells"
    if (covered := group["task"].nunique()) < tasks:
        yield f"only {covered} of {tasks} tasks"
    if paired < len(group):
        yield f"difference on {paired} of its {len(group)} cells"


def _notes_on_cells(study: Study, records: list[dict[str, Any]]) -> Iterator[str]:
    finished = [record for record in records if "arms" in record]
    total = study.cell_count
    if pending := total - len(records):
        yield f"{pending} of {total} cells haven't run, or are damaged. Repeat the study's command."
    if failed := len(records) - len(finished):
        yield f"{failed} of {total} cells failed."
    for name in study.arms:
        if skipped := sum(name in record["skipped"] for record in finished):
            yield f"The arm {name!r} was skipped in {skipped} of {total} cells."
    for model in study.models:
        if len({r.get("model_digest") for r in finished if r["model"] == model}) > 1:
            yield f"Some cells don't record which model {model!r} was, so it may have changed."
    if study.score:
        yield f"The score is {study.score}."
    if study.protocol == "paper":
        yield "Answers are decoded freely, and TV's and FV's layer is chosen on the test rows."


def _over_tasks(group: pd.DataFrame, column: str) -> Iterable[float]:
    return mean_interval(_by_task(group, column))


def _by_task(group: pd.DataFrame, column: str) -> list[np.ndarray]:
    return [np.stack(list(seeds)) for _, seeds in group.groupby("task")[column]]
