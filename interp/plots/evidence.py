"""matplotlib figures of the tests of a mask."""

import math
import textwrap

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from interp.analyses.stability import Stability
from interp.circuits.result import Circuit
from interp.plots.grid import Grid
from interp.plots.intervals import (
    ACCURACY,
    VALUE,
    accuracy_upwards,
    draw_accuracies,
    draw_band,
    draw_points,
    metric_label,
    name_rows,
)
from interp.plots.maps import draw_grid, outline
from interp.plots.readings import draw_overlaps
from interp.plots.style import Ax, Figure, drawable, panels

_NAMES = {
    "own": "the vector",
    "norms": "longest latents",
    "random": "random positions",
    "intact": "nothing ablated",
    "chosen": "the mask's positions",
    "shuffled": "others in the nearest layers",
    "all": "every position",
    "no-demonstrations": "no demonstrations",
    "other-layers": "other layers",
    "reread": "the shots' mean latents",
    "other-task": "other tasks' latents",
    "zero-shot": "zero-shot latents",
    "shuffled-labels": "latents from shuffled labels",
    "unsteered": "no vector",
    "other-shots": "other shots, same gates",
}
_LEVELS = {"zero_shot": ("zero-shot", ":"), "icl": ("ICL", "--")}


def plot_circuit(found: Circuit, *, ax: Ax = None) -> Figure:
    """Draw what ``circuit`` ``found``: each head's score, and accuracy by the number of heads."""
    if found.probs is None:
        raise ValueError(f"No heads were ranked, so there is nothing to draw. {found}")
    figure, (grid, *others) = panels(ax, 10, 4, 2)
    figure.colorbar(draw_grid(grid, Grid(found.probs, "head")), ax=grid, label="score")
    outline(grid, found.mask)
    names = ", ".join(found.heads[:8]) + ", ..." * (len(found.heads) > 8)
    grid.set_title(textwrap.fill(f"Outlined: {names}" if names else "No circuit is claimed", 45))
    for axes in others:
        curves = {
            f"on the {name}": found.curve.rename(columns=lambda c, n=name: c.removeprefix(f"{n}_"))
            for name in ("task", "rival")
        }
        _draw_by_size(axes, found.curve, curves, ACCURACY)
        if names:
            axes.axvline(math.log1p(len(found.heads)), color="0.3", linewidth=1, label="chosen")
        accuracy_upwards(axes)
        axes.set(xlabel="the best heads", title="Training rows that chose the size")
        axes.legend(fontsize="small", loc="lower right")
    return figure


def plot_faithfulness(table: pd.DataFrame, *, ax: Ax = None) -> Figure:
    """Draw the ``table`` from ``faithfulness``: accuracy, and the metric or the loss, by size."""
    figure, (accuracy, *losses) = panels(ax, 10, 4, 2)
    _draw_rankings(accuracy, table, ACCURACY)
    accuracy_upwards(accuracy)
    for axes in losses:
        label = metric_label(table)
        _draw_rankings(axes, table, VALUE if label else ("loss", "loss_low", "loss_high"))
        axes.set_ylabel(label or "cross-entropy (nats)")
    if ax is None:
        figure.legend(*accuracy.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    else:
        accuracy.legend(fontsize="small")
    return figure


def plot_necessity(table: pd.DataFrame, *, ax: Ax = None) -> Figure:
    """Draw the ``table`` from ``necessity``: few-shot accuracy under each ablation."""
    return _plot_arms(table, "ablated in ICL", ax)


def plot_placement(table: pd.DataFrame) -> Figure:
    names = {"own": "the mask's positions", "elsewhere": "other positions"}
    return _plot_arms(table.assign(arm=table["arm"].map(names)), "gates on", None)


def plot_controls(table: pd.DataFrame, *, ax: Ax = None) -> Figure:
    """Draw the ``table`` from ``controls``: the accuracy with each kind of latents."""
    return _plot_arms(table, "injected", ax)


def plot_portability(table: pd.DataFrame, *, ax: Ax = None) -> Figure:
    """Draw the ``table`` from ``portability``: the vector, ICL and zero-shot, by template."""
    figure, (axes,) = panels(ax, 8.5, 1.3 + 0.5 * len(table))
    draw_points(axes, table, ACCURACY, 0, -0.22, "vector")
    for number, (prefix, name) in enumerate({"icl": "ICL", "zero_shot": "zero-shot"}.items(), 1):
        columns = [f"{prefix}_{column}" for column in ACCURACY]
        if table[columns[0]].notna().any():
            draw_points(axes, table, columns, number, 0.22 * (number - 1), name)
    names = table["template"] + table["own"].map({True: " (fitted with)", False: ""})
    name_rows(axes, names, "template")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    return figure


def plot_strength(table: pd.DataFrame, *, ax: Ax = None) -> Figure:
    """Draw the ``table`` from ``strength_sweep``: accuracy, and the harm to ordinary text."""
    label = metric_label(table)
    figure, all_axes = panels(ax, 12 if label else 9, 3.6, 3 if label else 2)
    table = table.sort_values("strength")
    draw_band(all_axes[0], table, "strength", ACCURACY)
    accuracy_upwards(all_axes[0])
    if label and len(all_axes) == 3:
        draw_band(all_axes[1], table, "strength", VALUE)
        all_axes[1].set_ylabel(label)
    for axes in all_axes[1:][-1:]:
        draw_band(axes, table, "strength", ("harm", "harm_low", "harm_high"), 5)
        axes.set_ylabel("rise in loss on ordinary text (nats)")
    for axes in all_axes:
        axes.axvline(1, color="0.7", linewidth=1, zorder=0)
        axes.set_xlabel("strength (1 is the vector)")
    return figure


def plot_stability(result: Stability, *, ax: Ax = None) -> Figure:
    """Draw the ``result`` of ``stability``: each run's accuracy, and how far any refits agree."""
    table = result.accuracies
    if result.share is None or result.pairs is None:
        return _plot_arms(table, "run", ax)
    if ax is None:
        figure = Figure(10, 5 + 0.3 * len(result.pairs))
        layout = figure.subplot_mosaic("ab;cc", height_ratios=(3, 0.6 + 0.3 * len(result.pairs)))
        ax = list(layout.values())
    figure, all_axes = panels(ax, 0, 0, 3)
    draw_accuracies(all_axes[0], table, [_NAMES.get(arm, arm) for arm in table["arm"]], "run")
    for axes in all_axes[1:2]:
        image = draw_grid(axes, Grid.of(result.share, unit=result.unit))
        figure.colorbar(image, ax=axes, label="share of the masks")
    for axes in all_axes[2:]:
        draw_overlaps(axes, result.pairs)
    return figure


def _plot_arms(table: pd.DataFrame, kind: str, ax: Ax) -> Figure:
    label, height = metric_label(table), 1.1 + 0.35 * len(table)
    count = 3 if ax is not None else 2 if label else 1
    figure, (axes, *others) = panels(ax, 10 if label else 7, height, count, sharey=True)
    pairs = zip((_NAMES.get(arm, arm) for arm in table["arm"]), table["draws"], strict=True)
    names = [arm if draws == 1 else f"{arm} (mean of {draws})" for arm, draws in pairs]
    draw_accuracies(axes, table, names, kind)
    for beside in others[:1] if label else ():
        draw_points(beside, table, VALUE, 1)
        beside.set(xlabel=label, ylim=axes.get_ylim())
        beside.grid(axis="x", color="0.92")
    return figure


def _draw_rankings(axes: Axes, table: pd.DataFrame, columns: tuple[str, str, str]) -> None:
    names = _NAMES | {"own": "the mask's ranking"}
    groups = table.groupby("ranking", sort=False)
    _draw_by_size(axes, table, {names.get(name, name): curve for name, curve in groups}, columns)
    axes.set_xlabel("positions kept")


def _draw_by_size(
    axes: Axes, table: pd.DataFrame, curves: dict[str, pd.DataFrame], columns: tuple[str, str, str]
) -> None:
    """The axis is log(1 + size), over which ``faithfulness`` takes its areas."""
    for number, (name, curve) in enumerate(curves.items()):
        placed = curve.assign(place=curve["size"].map(math.log1p))
        draw_band(axes, placed, "place", columns, number, label=drawable(name))
    for prefix, (name, dashes) in _LEVELS.items():
        if not math.isnan(level := table.iloc[0].get(f"{prefix}_{columns[0]}", math.nan)):
            axes.axhline(level, color="0.3", linestyle=dashes, linewidth=1, label=name)
    sizes, ticks = sorted(set(table["size"]), reverse=True), list[int]()
    for size in sizes:  # Labels that would touch are left out.
        if not ticks or math.log1p(ticks[-1]) - math.log1p(size) > math.log1p(sizes[0]) / 14:
            ticks.append(size)
    axes.set_xticks(list(map(math.log1p, ticks)), list(map(str, ticks)), fontsize="small")
    axes.xaxis.set_minor_locator(NullLocator())
