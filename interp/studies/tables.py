"""The tables of a study's report, made ready to print."""

import math
from collections import Counter
from typing import Any

import pandas as pd

from interp.studies.results import StudyResults, with_interval

_ERRORS, _LONGEST_TEXT = 3, 200
_KEYS = ("arm", "ranking", "size", "template", "strength")


def readable(summary: pd.DataFrame, against: str) -> pd.DataFrame:
    """A summary as text, with accuracies in per cent, and without the columns that are empty."""

    def number(value: float, scale: int = 1) -> str:
        return "" if pd.isna(value) else f"{scale * value:.1f}"

    def estimate(row: dict[str, float], name: str, sign: str = "") -> str:
        value, low, high = (row.get(column, math.nan) for column in with_interval(name))
        scale, form = (1, f"{sign}z.3f") if "score" in name else (100, f"{sign}z.1f")
        ends = "" if pd.isna(low) else f" [{scale * low:{form}}, {scale * high:{form}}]"
        if (low, high) == (-1 if sign else 0, 1):
            ends = " [could be anything]"
        return "" if pd.isna(value) else f"{scale * value:{form}}{ends}"

    rows = [
        {key: str(row[key]) for key in ("model", "kind", "task", "shots", "arm") if key in row}
        | {
            "accuracy [95%]": estimate(row, "accuracy"),
            f"minus {against} [95%]": estimate(row, "difference", "+"),
            "score [95%]": estimate(row, "score"),
            f"score minus {against} [95%]": estimate(row, "score_difference", "+"),
            "balanced": number(row["balanced_accuracy"], 100),
            "collapsed": f"{row['collapsed']} of {row['cells']}",
            "fit (s)": number(row["fit_seconds"]),
            "ms a row": number(row["ms_per_row"]),
            "paper": row["paper"],
            "note": row["note"],
        }
        for row in summary.to_dict("records")
    ]
    table = pd.DataFrame(rows)
    return table.loc[:, (table != "").any()]


def errors(results: StudyResults, places: list[dict[str, Any]]) -> pd.DataFrame:
    """A few wrong answers for each arm, from the cell in which it did worst."""
    table = []
    for name in results.study.arms:
        parts = (results.predictions(name, **place) for place in places)
        cells = [cell for part in parts for _, cell in part.groupby("seed")]
        if cells:
            worst = min(cells, key=lambda cell: cell["correct"].mean())
            for row in worst[~worst["correct"]].head(_ERRORS).fillna("").itertuples():
                texts = (_cut(text) for text in (row.input, row.output, row.prediction))
                table.append([name, row.task, row.seed, *texts])
    return pd.DataFrame(table, columns=["arm", "task", "seed", "input", "wanted", "answered"])


def analysis(results: StudyResults, name: str) -> pd.DataFrame:
    """An analysis's accuracies over the cells of each kind of task, in per cent."""
    found = results.analysis(name)
    if found.empty:
        return found
    kinds = results.cells().groupby("task")["kind"].first()
    found = found.assign(kind=found["task"].map(kinds))
    keys = ["model", "kind", "shots", *(key for key in _KEYS if key in found)]
    over = found.groupby(keys, sort=False)["accuracy"]
    table = (100 * over.agg(mean="mean", lowest="min", highest="max")).round(1)
    return table.assign(cells=over.size()).reset_index()


def undecided(results: StudyResults, against: str | None) -> pd.DataFrame:
    def needs(difference: float, seeds: float) -> str:
        if round(100 * difference, 1) == 0:
            return "nothing: the arms are level"
        if math.isnan(seeds):
            return "more test rows first"
        return f"{seeds:.0f} more seed{'s' * (seeds > 1)}"

    found = results.undecided(against)
    advice = list(map(needs, found["difference"], found.pop("more_seeds")))
    points = [f"{100 * value:+z.1f}" for value in found["difference"]]
    return found.assign(difference=points, needs=advice)


def warnings(results: StudyResults) -> pd.DataFrame:
    """What the library warned of while each arm ran, and in how many cells."""
    counts = Counter(
        (arm, text)
        for record in results.records
        for arm, texts in record.get("warnings", {}).items()
        for text in dict.fromkeys(texts)
    )
    rows = [[arm, text, cells] for (arm, text), cells in counts.items()]
    return pd.DataFrame(rows, columns=["arm", "warning", "cells"])


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"
