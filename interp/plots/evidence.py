"""matplotlib figures of the tests of a mask."""

import math
import textwrap
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator, PercentFormatter

from interp.analyses.stability import Stability
from interp.circuits.result import Circuit
from interp.plots.grid import Grid
from interp.plots.maps import draw_grid, head_grid, outline
from interp.plots.readings import draw_overlaps
from interp.plots.style import (
    ACCURACY,
    MARKERS,
    PALETTE,
    VALUE,
    Ax,
    Figure,
    accuracy_upwards,
    draw_accuracies,
    draw_points,
    draw_series,
    drawable,
    metric_label,
    name_rows,
    panels,
)

_NAMES = {
    "own": "the vector",
    "norms": "longest latents",
    "random": "random positions",
    "intact": "nothing ablated",
    "chosen": "the chosen positions",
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
    "elsewhere": "other places",
}
_GAIN = ("value_difference", "value_difference_low", "value_difference_high")
_LEVELS = {"zero_shot": ("zero-shot", ":"), "icl": ("ICL", "--"), "no_heads": ("no heads", ":")}


def plot_circuit(found: Circuit, *, ax: Ax = None) -> Figure:
    """Draw what ``circuit`` ``found``: each head's score, and what the best few heads recover.

    Only what was measured is drawn. Heads that were given have no scores and no curve.
    """
    scores = head_grid(found.table, "score")
    is_ranked = not scores.values.isnan().all()
    if not (is_ranked or found.heads):
        raise ValueError(f"No heads were ranked, so there is nothing to draw. {found.finding}")
    count = 1 if ax is None and found.curve.empty else 2
    figure, (grid, *others) = panels(ax, 5 * count, 4, count)
    if is_ranked:
        figure.colorbar(draw_grid(grid, scores), ax=grid, label="score")
    else:
        draw_grid(grid, Grid(0 * found.mask, "head"))
    outline(grid, found.mask)
    names = ", ".join(found.heads[:8]) + ", ..." * (len(found.heads) > 8)
    grid.set_title(textwrap.fill(f"Outlined: {names}" if names else "No circuit is claimed", 45))
    for axes in others:
        if found.curve.empty:
            axes.set_axis_off()
        else:
            _draw_recovery(axes, found.curve, len(found.heads))
    return figure


def _draw_recovery(axes: Axes, curve: pd.DataFrame, chosen: int) -> None:
    """No line joins the points, since the sizes between them weren't tried."""
    places = curve["size"].map(math.log1p)
    for side, marker, colour in zip(("task", "rival"), MARKERS, PALETTE, strict=False):
        style: Any = {"color": colour, "fillstyle": "none", "label": f"towards the {side}"}
        axes.plot(places, curve[f"{side}_recovered"], marker, **style)
    if chosen:
        axes.axvline(math.log1p(chosen), color="0.3", linewidth=1, label="chosen")
    _mark_sizes(axes, curve["size"])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="the best heads", ylabel="share of the gap recovered")
    axes.set_title("Training rows that chose the size")
    axes.legend(fontsize="small", loc="lower right")


def plot_faithfulness(table: pd.DataFrame, *, ax: Ax = None) -> Figure:
    """Draw the ``table`` from ``faithfulness``: accuracy, and the metric or the loss, by size."""
    figure, (accuracy, *losses) = panels(ax, 10, 4, 2)
    _draw_rankings(accuracy, table, ACCURACY)
    accuracy_upwards(accuracy)
    for axes in losses:
        label = metric_label(table)
        columns = VALUE if label else ("loss", "loss_low", "loss_high")
        _draw_rankings(axes, table, columns)
        # The interval of a few random draws can be so long that it would flatten the curves.
        least, most = table[columns[0]].min(), table[columns[0]].max()
        bottom, top = axes.get_ylim()
        if math.isfinite(span := most - least) and span > 0:
            lines = [line.get_ydata()[0] for line in axes.lines]
            axes.set_ylim(
                max(bottom, min(least, *lines) - span), min(top, max(most, *lines) + span)
            )
        axes.set_ylabel(label or "cross-entropy (nats)")
    if ax is None:
        figure.legend(*accuracy.get_legend_handles_labels(), loc="outside upper center", ncols=6)
    else:
        accuracy.legend(fontsize="small")
    return figure


def plot_necessity(table: pd.DataFrame, *, ax: Ax = None) -> Figure:
    """Draw the ``table`` from ``necessity``: few-shot accuracy under each ablation."""
    return _plot_arms(table, "ablated in ICL", ax)


def plot_gain(table: pd.DataFrame) -> Figure:
    """The method beside zero-shot and ICL. Its arms have their own names."""
    return _plot_arms(table, "method", None, {})


def plot_placement(table: pd.DataFrame) -> Figure:
    """Only the arms that were measured are drawn."""
    names = _NAMES | {"own": "its own places", "unsteered": "zero-shot"}
    return _plot_arms(table[table["arm"] != "floored"], "gates on", None, names)


def plot_controls(table: pd.DataFrame, *, ax: Ax = None) -> Figure:
    """Draw the ``table`` from ``controls``: the accuracy with each kind of latents."""
    return _plot_arms(table, "injected", ax)


def plot_portability(table: pd.DataFrame, *, ax: Ax = None) -> Figure:
    """Draw the ``table`` from ``portability``: the vector, ICL and zero-shot, by template.

    If the table has another metric than accuracy, a second panel shows the vector's gain in that.
    """
    label, height = metric_label(table), 1.3 + 0.5 * len(table)
    count = 2 if label or ax is not None else 1
    figure, (axes, *others) = panels(ax, 11 if label else 8.5, height, count, sharey=True)
    draw_points(axes, table, ACCURACY, 0, -0.22, "vector")
    for number, (prefix, name) in enumerate({"icl": "ICL", "zero_shot": "zero-shot"}.items(), 1):
        columns = [f"{prefix}_{column}" for column in ACCURACY]
        if table[columns[0]].notna().any():
            draw_points(axes, table, columns, number, 0.22 * (number - 1), name)
    names = table["template"] + table["own"].map({True: " (fitted with)", False: ""})
    name_rows(axes, names, "template")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    for beside in others if label else ():
        draw_points(beside, table, _GAIN)
        beside.axvline(0, color="0.3", linewidth=1)
        beside.set(xlabel=f"vector minus zero-shot:\n{label}", ylim=axes.get_ylim())
    return figure


def plot_strength(table: pd.DataFrame, *, ax: Ax = None) -> Figure:
    """Draw the ``table`` from ``strength_sweep``: accuracy, and the harm to ordinary text."""
    label = metric_label(table)
    figure, all_axes = panels(ax, 12 if label else 9, 3.6, 3 if label else 2)
    table = table.sort_values("strength")
    draw_series(all_axes[0], table, "strength", ACCURACY)
    accuracy_upwards(all_axes[0])
    if label and len(all_axes) == 3:
        draw_series(all_axes[1], table, "strength", VALUE)
        all_axes[1].set_ylabel(label)
    for axes in all_axes[1:][-1:]:
        draw_series(axes, table, "strength", ("harm", "harm_low", "harm_high"), 5)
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
        pairs, runs = 0.6 + 0.3 * len(result.pairs), 0.6 + 0.3 * len(table)
        rows = ["ad" if metric_label(table) else "aa", "bb", "cc"]
        figure = Figure(10, 4.5 + runs + pairs)
        layout = figure.subplot_mosaic(";".join(rows), height_ratios=(runs, 2.5, pairs))
        ax = [layout[name] for name in sorted(layout)]
    figure, all_axes = panels(ax, 0, 0, 4)
    _plot_arms(table, "run", [all_axes[0], *all_axes[3:]])
    for axes in all_axes[1:2]:
        grid = Grid.of(result.share)
        figure.colorbar(draw_grid(axes, grid), ax=axes, label=grid.label)
    for axes in all_axes[2:3]:
        draw_overlaps(axes, result.pairs)
    return figure


def _plot_arms(table: pd.DataFrame, kind: str, ax: Ax, names: dict[str, str] = _NAMES) -> Figure:
    label, height = metric_label(table), 1.1 + 0.35 * len(table)
    count = 3 if ax is not None else 2 if label else 1
    figure, (axes, *others) = panels(ax, 10 if label else 7, height, count, sharey=True)
    pairs = zip((names.get(arm, arm) for arm in table["arm"]), table["draws"], strict=True)
    rows = [arm if draws == 1 else f"{arm} (mean of {draws})" for arm, draws in pairs]
    draw_accuracies(axes, table, rows, kind)
    for beside in others[:1] if label else ():
        draw_points(beside, table, VALUE, 1)
        beside.set(xlabel=label, ylim=axes.get_ylim())
        beside.tick_params(left=False, labelleft=False)
        beside.grid(axis="x", color="0.92")
    return figure


def _draw_rankings(axes: Axes, table: pd.DataFrame, columns: tuple[str, str, str]) -> None:
    names = _NAMES | {"own": "the mask's ranking", "effects": "largest effects"}
    for number, (name, curve) in enumerate(table.groupby("ranking", sort=False)):
        # Each ranking stands a little to the side, so that the intervals don't hide each other.
        placed = curve.assign(place=curve["size"].map(math.log1p) + 0.04 * number)
        draw_series(axes, placed, "place", columns, number, label=drawable(names.get(name, name)))
    for prefix, (name, dashes) in _LEVELS.items():
        if not math.isnan(level := table.iloc[0].get(f"{prefix}_{columns[0]}", math.nan)):
            axes.axhline(level, color="0.3", linestyle=dashes, linewidth=1, label=name)
    _mark_sizes(axes, table["size"])
    axes.set_xlabel("positions kept")


def _mark_sizes(axes: Axes, measured: pd.Series) -> None:
    """The axis is log(1 + size), over which ``faithfulness`` takes its areas."""
    sizes, ticks = sorted(set(measured), reverse=True), list[int]()
    for size in sizes:  # Labels that would touch are left out.
        if not ticks or math.log1p(ticks[-1]) - math.log1p(size) > math.log1p(sizes[0]) / 14:
            ticks.append(size)
    axes.set_xticks(list(map(math.log1p, ticks)), list(map(str, ticks)), fontsize="small")
    axes.xaxis.set_minor_locator(NullLocator())
