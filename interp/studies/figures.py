"""The figures of a study's report."""

import math
from typing import Any

import pandas as pd
import torch

from dyvec_tl.cli.terminal import printable
from interp.analyses.positions import GATE, LabelledMap
from interp.plots.grid import Grid
from interp.plots.maps import plot_map
from interp.plots.style import PALETTE, Figure, literal
from interp.studies.results import StudyResults, with_interval

_MOST_MAPS, _COLUMNS, _LONGEST_LABEL = 9, 3, 40


def plot_summary(summary: pd.DataFrame, against: str) -> Figure:
    """Rows of ``StudyResults.summary``: each arm's accuracy, difference and fitting time."""
    figure, rows = Figure(10, 1 + 0.32 * len(summary)), range(len(summary))
    accuracy, difference, cost = figure.subplots(1, 3, sharey=True, width_ratios=(3, 3, 2))
    for axes, name, span in (accuracy, "accuracy", 100), (difference, "difference", 200):
        value, low, high = 100 * summary[with_interval(name)].to_numpy(float).T
        styles: Any = ["dotted" if width == span else "solid" for width in high - low]
        axes.hlines(rows, low, high, color=PALETTE[0], linestyles=styles)
        axes.plot(value, rows, "o", color=PALETTE[0])
    difference.axvline(0, color="grey", linewidth=1)
    cost.barh(rows, summary["fit_seconds"].fillna(0), 0.6, color=PALETTE[1])
    marks = ["* " if note else "" for note in summary["note"]]
    labels = [mark + literal(_short(arm)) for mark, arm in zip(marks, summary["arm"], strict=True)]
    accuracy.set_yticks(rows, labels)
    if any(marks):
        figure.supxlabel("* Lacks some cells, so isn't comparable with the others.", size="medium")
    accuracy.set(xlabel="accuracy (%)", ylabel="arm", ylim=(len(summary) - 0.5, -0.5))
    difference.set_xlabel(f"minus {literal(_short(against))} (points)")
    cost.set_xlabel("fitting time (s)")
    return figure


def plot_maps(results: StudyResults, places: list[dict[str, Any]]) -> Figure | None:
    """The mean map of each of the first few arms that choose their own positions."""
    means: dict[str, LabelledMap] = {}
    for name, arm in results.study.arms.items():
        given = dict(arm)
        if given.get("frozen") or given.get("transfer") or given.get("baseline") == "free":
            continue
        if len(means) < _MOST_MAPS and (mean := _mean_map(results, name, places)) is not None:
            means[name] = mean
    if not means:
        return None
    columns, rows = min(_COLUMNS, len(means)), math.ceil(len(means) / _COLUMNS)
    figure = Figure(4.4 * columns, 3.2 * rows)
    for number, (name, mean) in enumerate(means.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        plot_map(mean, f"mean {mean.label}", _short(name), ax=axes)
    return figure


def _mean_map(results: StudyResults, arm: str, places: list[dict[str, Any]]) -> LabelledMap | None:
    """The arm's mean effects or, unless all its cells have effects, its mean gates."""
    vectors = [vector for place in places for _, vector in results.vectors(arm, **place)]
    if vectors and all(vector.effects is not None for vector in vectors):
        grids = list(map(Grid.of, vectors))
    else:
        masks = (found for place in places for found in results.masks(arm, **place))
        grids = [Grid(mask, unit, GATE) for _, mask, unit in masks]
    if len({(grid.values.shape, grid.unit) for grid in grids}) != 1:
        return None
    mean = torch.stack([grid.values for grid in grids]).mean(0)
    return LabelledMap.of(mean, grids[0].label, grids[0].unit)


def _short(name: str) -> str:
    text = printable(name)
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"
