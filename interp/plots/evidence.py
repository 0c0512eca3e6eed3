"""matplotlib figures of the tests of a map."""

import math

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from interp.analyses.stability import Stability
from interp.plots.grid import Grid
from interp.plots.intervals import (
    ACCURACY,
    accuracy_upwards,
    draw_accuracies,
    draw_band,
    draw_points,
    name_rows,
)
from interp.plots.maps import draw_grid
from interp.plots.readings import draw_overlaps
from interp.plots.style import Ax, Figure, drawable, panels

_LEVELS = {"zero_shot": ("zero-shot", ":"), "icl": ("ICL", "--")}


def plot_faithfulness(table: pd.DataFrame, *, ax: Ax = None) -> Figure:
    """``faithfulness``: accuracy and loss by size, with each ranking's area in the legend."""
    figure, (accuracy, *losses) = panels(ax, 10, 4, 2)
    _draw_rankings(accuracy, table, ACCURACY)
    accuracy_upwards(accuracy)
    for axes in losses:
        _draw_rankings(axes, table, ("loss", "loss_low", "loss_high"))
        axes.set_ylabel("cross-entropy (95% interval)")
    if ax is None:
        figure.legend(*accuracy.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    else:
        accuracy.legend(fontsize="small")
    return figure


def plot_necessity(table: pd.DataFrame, *, ax: Ax = None) -> Figure:
    """``necessity``: few-shot accuracy under each ablation."""
    return _plot_arms(table, "ablation of ICL", ax)


def plot_controls(table: pd.DataFrame, *, ax: Ax = None) -> Figure:
    """``controls``: accuracy with each kind of latents."""
    return _plot_arms(table, "latents", ax)


def plot_portability(table: pd.DataFrame, *, ax: Ax = None) -> Figure:
    """``portability``: the vector, ICL and zero-shot under each template."""
    figure, (axes,) = panels(ax, 8.5, 1.3 + 0.5 * len(table))
    draw_points(axes, table, ACCURACY, 0, -0.22, "vector")
    for number, (prefix, name) in enumerate({"icl": "ICL", "zero_shot": "zero-shot"}.items(), 1):
        columns = [f"{prefix}_{column}" for column in ACCURACY]
        if table[columns[0]].notna().any():
            draw_points(axes, table, columns, number, 0.22 * (number - 1), name)
    names = table["template"] + table["own"].map({True: " (own)", False: ""})
    name_rows(axes, names, "template")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    return figure


def plot_strength(table: pd.DataFrame, *, ax: Ax = None) -> Figure:
    """``strength_sweep``: accuracy on the task, and harm to ordinary text."""
    figure, all_axes = panels(ax, 9, 3.4, 2)
    table = table.sort_values("strength")
    draw_band(all_axes[0], table, "strength", ACCURACY)
    accuracy_upwards(all_axes[0])
    for axes in all_axes[1:]:
        draw_band(axes, table, "strength", ("harm", "harm_low", "harm_high"), 5)
        axes.set_ylabel("rise in loss on ordinary text (nats)")
    for axes in all_axes:
        axes.axvline(1, color="0.7", linewidth=1, zorder=0)
        axes.set_xlabel("strength (1 is the vector)")
    return figure


def plot_stability(result: Stability, *, ax: Ax = None) -> Figure:
    """``stability``: each run's accuracy, and with refits how far their maps agree."""
    table = result.accuracies
    if result.share is None or result.pairs is None:
        return _plot_arms(table, "run", ax)
    if ax is None:
        figure = Figure(10, 5 + 0.3 * len(result.pairs))
        layout = figure.subplot_mosaic("ab;cc", height_ratios=(3, 0.6 + 0.3 * len(result.pairs)))
        ax = list(layout.values())
    figure, all_axes = panels(ax, 0, 0, 3)
    draw_accuracies(all_axes[0], table, table["arm"], "run")
    for axes in all_axes[1:2]:
        image = draw_grid(axes, Grid.of(result.share, unit=result.unit))
        figure.colorbar(image, ax=axes, label="share of the maps")
    for axes in all_axes[2:]:
        draw_overlaps(axes, result.pairs)
    return figure


def _plot_arms(table: pd.DataFrame, kind: str, ax: Ax) -> Figure:
    figure, (axes, *_) = panels(ax, 6.5, 1 + 0.35 * len(table))
    pairs = zip(table["arm"], table["draws"], strict=True)
    names = [arm if draws == 1 else f"{arm} (mean of {draws})" for arm, draws in pairs]
    draw_accuracies(axes, table, names, kind)
    return figure


def _draw_rankings(axes: Axes, table: pd.DataFrame, columns: tuple[str, str, str]) -> None:
    # The areas are over log(1 + size), so the axis is too.
    placed = table.assign(place=table["size"].map(math.log1p))
    for number, (ranking, curve) in enumerate(placed.groupby("ranking", sort=False)):
        area = curve["area"].iloc[0]
        label = drawable(ranking) + ("" if math.isnan(area) else f" (area {area:.0%})")
        draw_band(axes, curve, "place", columns, number, label=label)
    for prefix, (name, dashes) in _LEVELS.items():
        if not math.isnan(level := table[f"{prefix}_{columns[0]}"].iloc[0]):
            axes.axhline(level, color="0.3", linestyle=dashes, linewidth=1, label=name)
    sizes = placed.drop_duplicates("size")
    axes.set_xticks(sizes["place"], sizes["size"], fontsize="small")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("positions kept")
