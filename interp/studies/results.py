"""A study's results, as tables."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from dyvec_tl.files import StrPath
from interp.studies.definition import Study
from interp.studies.folder import StudyFolder
from interp.studies.statistics import mean_interval

_CELL = ["model", "task", "shots", "seed"]


@dataclass(frozen=True, repr=False)
class StudyResults:
    """The records of a study's cells, and how many haven't run."""

    study: Study
    records: list[dict[str, Any]]
    pending: int

    @classmethod
    def load(cls, folder: StrPath) -> Self:
        """Read a study's folder, finished or not."""
        opened = StudyFolder.open(folder)
        found = [record for cell in opened.cells if (record := opened.read(cell))]
        return cls(opened.study, found, len(opened.cells) - len(found))

    def cells(self) -> pd.DataFrame:
        """A row for each arm of each finished cell."""
        return self._scores().drop(columns=["correct", "gain"], errors="ignore")

    def problems(self) -> pd.DataFrame:
        """The cells that failed and the arms that were skipped, with the reasons."""
        rows = [
            [*(record[key] for key in _CELL), arm, reason]
            for record in self.records
            for arm, reason in record.get("skipped", {"(all)": record.get("error")}).items()
        ]
        return pd.DataFrame(rows, columns=[*_CELL, "arm", "reason"])

    def summary(self, by_task: bool = False, against: str | None = None) -> pd.DataFrame:
        """Each arm's mean over tasks and seeds, with 95% intervals.

        ``difference`` is the arm less ``against`` (or the first arm), paired by cell and row.
        """
        if against is not None and against not in self.study.arms:
            raise ValueError(
                f"There is no arm {against!r}; choose from {', '.join(self.study.arms)}."
            )
        against = next(iter(self.study.arms)) if against is None else against
        scores, rows = self._scores(against), []
        keys = ["model", "task" if by_task else "kind", "shots", "arm"]
        for key, group in scores.groupby(keys, sort=False) if len(scores) else ():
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
            means = ["balanced_accuracy", "fit_seconds", "ms_per_row", "prompt_tokens"]
            row |= group[means].astype(float).groupby(group["task"]).mean().mean().to_dict()
            row["collapsed"] = int(group["collapsed"].sum())
            row["paper"] = self.study.arms[row["arm"]].paper.get(row["shots"], "")
            row["paper"] = row["paper"] if row.get("kind") == "classification" else ""
            rows.append(row)
        return pd.DataFrame(rows)

    def __repr__(self) -> str:
        return repr(self.summary().round(3))

    def _repr_html_(self) -> str:
        return self.summary().round(3).to_html(na_rep="")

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
                rows.append(row | {"correct": right, "gain": gain})
        return pd.DataFrame(rows)


def _over_tasks(group: pd.DataFrame, column: str) -> Iterable[float]:
    return mean_interval([np.stack(list(seeds)) for _, seeds in group.groupby("task")[column]])
