"""The parts of a report that look behind the accuracies: masks, errors, analyses and seeds."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from interp.plots.maps import plot_map
from interp.plots.style import Figure
from interp.studies.results import StudyResults

_MOST_MAPS, _COLUMNS, _ERRORS, _LONGEST_TEXT = 9, 3, 3, 200
_KEYS = ("arm", "ranking", "size", "template", "strength")

Places = Sequence[dict[str, Any]]


def plot_masks(results: StudyResults, places: Places) -> Figure | None:
    """The mean mask of the first few arms that choose their own, at one number of segments."""
    means: dict[str, Any] = {}
    for name, arm in results.study.arms.items():
        if len(means) == _MOST_MAPS or arm.frozen or arm.transfer or arm.baseline == "free":
            continue
        masks = [v.mask for place in places for _, v in results.vectors(name, **place)]
        if masks and len({mask.shape for mask in masks}) == 1:
            means[name] = sum(masks[1:], masks[0]) / len(masks)
    if not means:
        return None
    columns, rows = min(_COLUMNS, len(means)), math.ceil(len(means) / _COLUMNS)
    figure = Figure(3.6 * columns, 2.8 * rows)
    for number, (name, mean) in enumerate(means.items(), 1):
        plot_map(mean, "mean gate", name[:30], ax=figure.add_subplot(rows, columns, number))
    return figure


def errors(results: StudyResults, places: Places) -> pd.DataFrame:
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
    found = results.undecided(against)
    needs = [
        "more test rows" if math.isnan(count) else f"{count:.0f} more seed{'s' * (count > 1)}"
        for count in found.pop("more_seeds")
    ]
    points = [f"{100 * value:+.1f}" for value in found["difference"]]
    return found.assign(difference=points, needs=needs)


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"
