"""The figure of a study whose arms are shared maps of several sizes."""

from collections import defaultdict

import pandas as pd

from interp.plots.style import MARKERS, PALETTE, Figure
from interp.studies.definition import MAP_KEYS, Study

_APART = {"site", "budget"}


def plot_sizes(study: Study, summary: pd.DataFrame, cells: pd.DataFrame) -> Figure | None:
    """Accuracy against the number of positions, if the study has shared maps of several sizes."""
    lines = defaultdict(list)
    for row in summary.itertuples():
        arm = study.arms[row.arm]
        if arm.shared and arm.latents == "eqr":
            size = cells.loc[cells["arm"] == row.arm, "positions"].mean()
            settings = study.fit.model_dump(exclude_none=True) | arm.model_dump(exclude_none=True)
            others = [str(settings[key]) for key in MAP_KEYS if key in settings.keys() - _APART]
            name = ", ".join([settings.get("site", "aha").upper(), *others])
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
