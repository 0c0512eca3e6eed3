"""The figures of a study's report."""

import math
from typing import Any

import pandas as pd
import torch

from dyvec_tl.cli.terminal import printable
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
    labels = [mark + _label(arm) for mark, arm in zip(marks, summary["arm"], strict=True)]
    accuracy.set_yticks(rows, labels)
    if any(marks):
        figure.supxlabel("* Lacks some cells, so isn't comparable with the others.", size="medium")
    accuracy.set(xlabel="accuracy (%)", ylabel="arm", ylim=(len(summary) - 0.5, -0.5))
    difference.set_xlabel(f"minus {_label(against)} (points)")
    cost.set_xlabel("fitting time (s)")
    return figure


def plot_maps(results: StudyResults, places: list[dict[str, Any]]) -> Figure | None:
    """The mean mask of the first few arms that choose their own."""
    means: dict[str, Any] = {}
    for name, arm in results.study.arms.items():
        given = dict(arm)
        if len(means) == _MOST_MAPS or given.get("frozen") or given.get("transfer"):
            continue
        found = [(mask, unit) for place in places for _, mask, unit in results.masks(name, **place)]
        if len({(mask.shape, unit) for mask, unit in found}) == 1:
            means[name] = torch.stack([mask for mask, _ in found]).mean(0), found[0][1]
    if not means:
        return None
    columns, rows = min(_COLUMNS, len(means)), math.ceil(len(means) / _COLUMNS)
    figure = Figure(3.6 * columns, 2.8 * rows)
    for number, (name, (mean, unit)) in enumerate(means.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        plot_map(mean, "mean gate", name[:30], unit=unit, ax=axes)
    return figure


def _label(name: str) -> str:
    text = printable(name)
    return literal(text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…")
