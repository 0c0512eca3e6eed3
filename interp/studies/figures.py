"""The figures of a study's report."""

import math
from collections import defaultdict
from typing import Any

import pandas as pd
import torch

from dyvec_tl.cli.terminal import printable
from interp.plots.maps import plot_map
from interp.plots.style import MARKERS, PALETTE, Figure, literal
from interp.studies.definition import Study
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


def plot_masks(results: StudyResults, places: list[dict[str, Any]]) -> Figure | None:
    """The mean mask of the first few arms that choose their own."""
    means: dict[str, Any] = {}
    for name, arm in results.study.arms.items():
        if len(means) == _MOST_MAPS or arm.frozen or arm.transfer or arm.baseline == "free":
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


def plot_sizes(study: Study, summary: pd.DataFrame, cells: pd.DataFrame) -> Figure | None:
    """Accuracy against the number of positions, if the study has shared maps of several sizes."""
    lines = defaultdict(list)
    for row in summary.itertuples():
        arm = study.arms[row.arm]
        if arm.shared and arm.latents == "eqr":
            size = cells.loc[cells["arm"] == row.arm, "positions"].mean()
            settings = study.settings_of(arm)
            others = [str(settings[key]) for key in sorted(settings.keys() - {"site", "budget"})]
            name = _label(", ".join([settings.get("site", "aha").upper(), *others]))
            lines[name].append((size, row.accuracy, row.low, row.high))
    if max(map(len, lines.values()), default=0) < 2:
        return None
    figure = Figure(6, 3.6)
    axes = figure.subplots()
    for (name, points), colour, marker in zip(lines.items(), PALETTE, MARKERS, strict=False):
        sizes, *percentages = zip(*sorted(points), strict=True)
        accuracy, low, high = ([100 * value for value in part] for part in percentages)
        axes.plot(sizes, accuracy, marker=marker, color=colour, label=name)
        axes.fill_between(sizes, low, high, color=colour, alpha=0.15, linewidth=0)
    for row in summary.itertuples():
        if study.arms[row.arm].baseline == "icl":
            axes.axhline(100 * row.accuracy, color="grey", linestyle="--", label="ICL")
    axes.set(xlabel="positions in the shared map", ylabel="accuracy (%), with 95% intervals")
    axes.set_ylim(bottom=0)
    axes.legend()
    return figure


def _label(name: str) -> str:
    text = printable(name)
    return literal(text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…")
