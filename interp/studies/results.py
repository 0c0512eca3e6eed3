"""A study's results, as tables."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

import dyvec_tl as dv
from dyvec_tl.cli.terminal import printable
from dyvec_tl.evaluation.intervals import BOUNDS, UNBOUNDED
from dyvec_tl.files import StrPath
from dyvec_tl.methods.display import pooled
from dyvec_tl.models.heads import head_name
from dyvec_tl.tasks.task import input_hash
from interp.analyses.positions import unit_of
from interp.studies.definition import Cell, Outline
from interp.studies.folder import StudyFolder
from interp.studies.migrations import open_folder
from interp.studies.statistics import by_input, mean_interval, seeds_needed

_CELL = list(Cell._fields)


@dataclass(frozen=True, repr=False)
class StudyResults:
    """The records of a study's cells, and how many haven't run.

    Attributes:
        study: The study's settings. This is a ``Study``, unless it used an option that no longer
            exists. It then holds the same settings as plain data, and can't run.
        records: For each cell, its ``model``, ``task``, ``shots`` and ``seed``, and the results of
            its ``arms`` and ``analyses``. A cell in which no arm has a result has an ``error``.
        pending: The cells that haven't run, that lack some arms, or whose files are damaged.
        notes: What a reader of the numbers has to know, such as that test rows were left out.
    """

    study: Outline
    records: list[dict[str, Any]]
    pending: int
    notes: tuple[str, ...] = ()
    _folder: StudyFolder | None = field(default=None, compare=False)

    @classmethod
    def load(cls, folder: StrPath) -> Self:
        """Read a study's ``folder``, finished or not."""
        return cls.of(open_folder(folder))

    @classmethod
    def of(cls, opened: StudyFolder) -> Self:
        """Gather the results of a folder that is already ``opened``."""
        study, records = opened.study, opened.cells()
        short = sum(_lacks_parts(study, record) for record in records if "arms" in record)
        notes = (*opened.notes, *_notes_on_cells(study, records, short))
        return cls(study, records, study.cell_count - len(records) + short, notes, opened)

    def cells(self) -> pd.DataFrame:
        """A row for each arm of each finished cell."""
        by_row = ["correct", "gain", "predictions", "scores", "score_gain", "heads"]
        return self._scores().drop(columns=by_row, errors="ignore")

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
                yield Cell.of(record), vector

    def masks(
        self, arm: str | None = None, **cell: Any
    ) -> Iterator[tuple[Cell, Float[torch.Tensor, "layer segment"], str]]:
        """Each cell's mask for an arm, and whether its columns are ``"head"`` or ``"segment"``.

        Args:
            arm: The arm's name.
            cell: Only cells with this ``model``, ``task``, ``shots`` or ``seed``.
        """
        for record in self._matching(cell):
            if heads := record["arms"].get(self._arm(arm), {}).get("heads"):
                yield Cell.of(record), torch.tensor(heads), "head"
        for place, vector in self.vectors(arm, **cell):
            yield place, vector.mask, unit_of(vector)

    def heads(self, arm: str | None = None) -> pd.DataFrame:
        """Return a row for each cell and each head that ``arm`` chose, named as in ``L5H1``.

        The arm is a circuit, a vector with ``heads``, or a vector at AHA with a segment for each
        head. In the last, a head with a soft gate counts if the gate is over a half.
        """
        vectors, table = dict(self.vectors(arm)), []
        for cell, mask, unit in self.masks(arm):
            if getattr(getattr(vectors.get(cell), "config", None), "heads", None):
                mask = pooled(mask, vectors[cell].fingerprint.n_heads).gt(0).float()
            elif unit != "head":
                raise ValueError(f"The arm {self._arm(arm)!r} chooses segments, and not heads.")
            chosen = (mask > 0.5).nonzero().tolist()
            table += [[*cell, head_name(layer, head), layer, head] for layer, head in chosen]
        return pd.DataFrame(table, columns=[*_CELL, "name", "layer", "head"])

    def predictions(self, arm: str | None = None, **cell: Any) -> pd.DataFrame:
        """Return each test row with an arm's answer. A wrong open answer ends where it went wrong.

        Args:
            arm: The arm's name.
            cell: Keep only cells with this ``model``, ``task``, ``shots`` or ``seed``.
        """
        name, table = self._arm(arm), []
        for record in self._matching(cell):
            if "predictions" in (score := record["arms"].get(name, {})):
                rows: Any = self._test_rows.get(record["task"]) or [(None, None)] * len(
                    score["correct"]
                )
                answers = zip(rows, score["predictions"], score["correct"], strict=True)
                place = Cell.of(record)
                table += [[*place, *row, text, right == "1"] for row, text, right in answers]
        return pd.DataFrame(table, columns=[*_CELL, "input", "output", "prediction", "correct"])

    def analysis(self, name: str) -> pd.DataFrame:
        """Return every cell's table for the analysis called ``name``, one under another."""
        if name not in self.study.analyses:
            raise ValueError(f"The study has no analysis {name!r}; it has {self.study.analyses}.")
        return pd.DataFrame(
            Cell.of(record)._asdict() | row
            for record in self.records
            for row in record.get("analyses", {}).get(name, ())
        )

    def undecided(self, against: str | None = None) -> pd.DataFrame:
        """List the differences from the arm ``against`` whose interval holds zero.

        ``more_seeds`` is how many more seeds would decide each, if its mean and spread stayed as
        they are. It is NaN where no number would: the arms are level, or more test rows are needed.
        """
        against, keys, rows = self._arm(against), ["model", "kind", "shots", "arm"], []
        scores = self._scores(against)
        groups = scores.dropna(subset="gain").groupby(keys, sort=False) if len(scores) else ()
        for key, group in groups:
            tasks = self._by_task(group, "gain")
            mean, low, high = mean_interval(tasks)
            if key[-1] != against and low <= 0 <= high:
                rows.append([*key, mean, (seeds_needed(tasks) or np.nan) - min(map(len, tasks))])
        return pd.DataFrame(rows, columns=[*keys, "difference", "more_seeds"])

    def problems(self) -> pd.DataFrame:
        """The cells, arms and analyses that failed or were skipped, with the reasons."""
        rows = []
        for record in self.records:
            reasons = record.get("failed", {}) | record.get("skipped", {})
            reasons = {"(all)": record["error"]} if "error" in record else reasons
            rows += [[*Cell.of(record), arm, reason] for arm, reason in reasons.items()]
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
            paired = group.dropna(subset="gain")
            row |= self._estimates(group, paired[paired["arm"] != against])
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

    def _estimates(self, group: pd.DataFrame, paired: pd.DataFrame) -> dict[str, float]:
        """One row's means and differences, each with an interval that stays within its bounds."""
        wanted: list[Any] = [("accuracy", group, "correct", (0, 1))]
        wanted += [("difference", paired, "gain", (-1, 1))]
        if self.study.score:
            least, most = BOUNDS.get(self.study.score, UNBOUNDED)
            wanted += [("score", group, "scores", (least, most))]
            wanted += [("score_difference", paired, "score_gain", (least - most, most - least))]
        found: dict[str, float] = {}
        for name, cells, column, bounds in wanted:
            tasks = self._by_task(cells, column)
            values = mean_interval(tasks, bounds) if tasks else [np.nan] * 3
            found |= zip(with_interval(name), values, strict=True)
        return found

    @cached_property
    def _test_rows(self) -> dict[str, list[list[str]] | None]:
        folder = self._folder
        return {task: folder.test_rows(task) for task in self.study.tasks} if folder else {}

    def _by_task(self, cells: pd.DataFrame, column: str) -> list[Float[np.ndarray, "seed input"]]:
        """Each task's values in a column, with any test rows that share an input joined.

        Only a folder from an earlier release can have such rows.
        """
        tasks = []
        for task, of_task in cells.groupby("task"):
            values, rows = np.stack(list(of_task[column])), self._test_rows.get(task)
            tasks.append(by_input(values, [input_hash(row[0]) for row in rows]) if rows else values)
        return tasks

    def _arm(self, name: str | None) -> str:
        if name is not None and name not in self.study.arms:
            raise ValueError(f"There is no arm {name!r}; choose from {', '.join(self.study.arms)}.")
        return self.study.first if name is None else name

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
                row = Cell.of(record)._asdict()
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


def with_interval(name: str) -> list[str]:
    """A summary's columns for an estimate, and for the two ends of its interval."""
    return [name, "low", "high"] if name == "accuracy" else [name, f"{name}_low", f"{name}_high"]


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


def _lacks_parts(study: Outline, record: dict[str, Any]) -> bool:
    done = len(record["arms"]) + len(record["skipped"]) + len(record.get("analyses", ()))
    return done < len(study.arms) + len(study.analyses)


def _notes_on_cells(study: Outline, records: list[dict[str, Any]], short: int) -> Iterator[str]:
    finished, total = [record for record in records if "arms" in record], study.cell_count
    if pending := total - len(records):
        yield f"{pending} of {total} cells haven't run, or are damaged. Repeat the study's command."
    if failed := len(records) - len(finished):
        yield f"{failed} of {total} cells failed."
    if short:
        yield f"{short} cells lack some arms or analyses. Repeat the study's command."
    for name in study.arms:
        if skipped := sum(name in record["skipped"] for record in finished):
            yield f"The arm {name!r} was skipped in {skipped} of {total} cells."
    if study.score:
        yield f"The score is {study.score}."
    if study.protocol == "paper":
        yield "Answers are decoded freely, and TV's and FV's layer is chosen on the test rows."
