"""matplotlib figures of (layer, segment) maps."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, PercentFormatter

from dyvec_tl.models.heads import Heads
from interp.analyses.heads import head_mask
from interp.analyses.positions import GATE, Map, Mapped, where_it_acts
from interp.analyses.sites import SiteComparison
from interp.plots.grid import Grid
from interp.plots.style import PALETTE, Ax, Figure, colour_scale, draw_accuracies, drawable, panels

_SCORES = {"induction": "induction score", "indirect_effect": "indirect effect"}
MARK = PALETTE[1]  # Orange shows on both the blue and the red of a map.


def plot_map(
    values: Map | Mapped,
    label: str = "",
    title: str = "",
    *,
    within: Mapped | None = None,
    unit: str = "",
    circuit: Heads | None = None,
    ax: Ax = None,
) -> Figure:
    """Draw a value for each (layer, segment) position, with each layer's total beside it.

    A fitted vector is drawn by its effects, summed into as many columns as the model has heads.
    Pass ``vector.mask`` for its gates. Anything without effects is drawn by its gates, and the
    figure says which it shows. More than 48 columns are pooled, and the axis says so.

    Args:
        values: A vector, a circuit, a swap, a stored map, or a ``[layer, segment]`` tensor.
        label: What the values are, for the colour bar. An analysis's own result says that itself.
        title: The figure's title.
        within: The vector that the values are about. Positions outside its mask are hatched.
        unit: What to call a column. The default is ``"head"`` for a vector whose columns are heads.
        circuit: A circuit, or any heads, to outline. If the columns aren't heads, as at SAR, only
            those heads' layers are marked.
    """
    grid = Grid.of(values, within, unit, circuit)
    figure, (main, *totals) = panels(ax, 7, 4.4, 2, sharey=True, width_ratios=(4, 1))
    _draw_key(draw_grid(main, grid, title), [*totals, main][0], label or grid.label)
    for axes in totals:
        axes.barh(range(len(grid.totals)), grid.totals, color=PALETTE[0])
        axes.set_xlabel("layer's sum")
    return figure


def plot_sites(
    comparison: SiteComparison,
    layer: int | None = None,
    *,
    circuit: Heads | None = None,
    ax: Ax = None,
) -> Figure:
    """Draw the effects at SAR and at AHA on one scale, with what tells the two sites apart.

    The panels are the accuracies, the two maps, the heads' spread over SAR in one layer, and how
    few columns hold the effects.

    Args:
        comparison: The result of ``compare_sites``.
        layer: The default is the layer in which the AHA vector does most.
        circuit: A circuit, or any heads, to mark. The default is the one in the comparison.
    """
    layers, vectors = len(comparison.spread), comparison.vectors
    layer = int(where_it_acts(vectors["aha"]).sum(1).argmax()) if layer is None else layer
    if not -layers <= layer < layers:
        raise ValueError(f"layer={layer} is out of range, since the model has {layers}.")
    if ax is None:
        upper, lower = Figure(11, 7.5).subfigures(2, squeeze=False, height_ratios=(3, 2)).flat
        (sar, aha), (scores, concentration, spread) = upper.subplots(1, 2), lower.subplots(1, 3)
        ax = [scores, sar, aha, spread, concentration]
    figure, (scores, *others) = panels(ax, 0, 0, 5)
    table = comparison.to_frame()
    draw_accuracies(scores, table.loc[["sar", "aha"]], ["SAR", "AHA"], "site")
    gap, low, high = 100 * table.loc["sar - aha", ["accuracy", "low", "high"]]
    scores.set_title(f"SAR minus AHA:\n{gap:+.0f} points [{low:+.0f}, {high:+.0f}]")

    circuit = comparison.circuit if circuit is None else circuit
    grids = [Grid.of(vector, circuit=circuit) for vector in vectors.values()]
    both = np.concatenate([grid.pooled.flatten() for grid in grids])
    for axes, grid in zip(others, grids, strict=False):
        _draw_key(draw_grid(axes, grid, scale=both), axes, grid.label)
    for axes in others[2:3]:
        title = f"Each head's output in layer {layer},\nspread over SAR by W_O"
        image = draw_grid(axes, Grid(comparison.spread[layer], "SAR segment"))
        figure.colorbar(image, ax=axes, label="share of the head's output")
        axes.set(title=title, ylabel="head")
    for axes in others[3:]:
        _draw_concentration(axes, comparison.shares(), table["concentration"])
    return figure


def _draw_concentration(axes: Axes, shares: dict[str, Map], concentration: pd.Series) -> None:
    for (site, values), colour in zip(shares.items(), PALETTE, strict=False):
        held = values.flatten().sort(descending=True).values.cumsum(0).tolist()
        label = f"{site.upper()}: {concentration[site]:.0%} in the top twentieth"
        axes.plot(np.linspace(0, 1, len(held) + 1), [0, *held], color=colour, label=label)
    axes.set(xlabel="columns, largest effect first", ylabel="share of the effects above 0")
    axes.set_title("How concentrated\nthe effects are" if shares else "No effects were measured")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    if shares:
        axes.legend(fontsize="x-small", loc="lower right")


def plot_heads(
    scores: pd.DataFrame, vector: Mapped | Heads | None = None, *, ax: Ax = None
) -> Figure:
    """Draw the ``scores`` from ``head_scores``, and outline the heads that ``vector`` chose."""
    shape = scores["layer"].nunique(), scores["head"].nunique()
    chosen = torch.zeros(shape) if vector is None else head_mask(vector, shape)
    figure, all_axes = panels(ax, 10, 4, 2)
    for axes, (column, name) in zip(all_axes, _SCORES.items(), strict=False):
        figure.colorbar(draw_grid(axes, head_grid(scores, column)), ax=axes, label=name)
        outline(axes, chosen)
        axes.set_title(name.capitalize() + ("; its heads are outlined" if chosen.any() else ""))
    return figure


def head_grid(table: pd.DataFrame, column: str) -> Grid:
    """One column of a table that has a row for each head."""
    values = table.pivot(index="layer", columns="head", values=column).to_numpy(float)
    return Grid(torch.tensor(values), "head", column)


def outline(axes: Axes, chosen: Map) -> None:
    style: Any = {"fill": False, "edgecolor": MARK, "linewidth": 2, "clip_on": False}
    for layer, head in chosen.nonzero().tolist():
        axes.add_patch(Rectangle((head - 0.45, layer - 0.45), 0.9, 0.9, **style))


def _draw_key(image: Any, axes: Axes, label: str) -> None:
    """A colour bar, or two swatches for a binary mask."""
    if not np.isin(image.get_array().compressed(), (0, 1)).all() or label != GATE:
        axes.figure.colorbar(image, ax=axes, label=drawable(label))
        return
    image.set_cmap(image.get_cmap().resampled(2))
    key = axes.figure.colorbar(image, ax=axes, shrink=0.2, aspect=2, drawedges=True)
    key.set_ticks([0.25, 0.75], labels=["gate shut", "gate open"])
    key.ax.tick_params(length=0)


def draw_grid(axes: Axes, grid: Grid, title: str = "", scale: np.ndarray | None = None) -> Any:
    """The heat map, in colours that span ``scale`` or its own values.

    Its axis counts the real segments, however they are pooled.
    """
    array, caption = grid.pooled, drawable(grid.caption)
    colours, low, high = colour_scale(array if scale is None else scale)
    extent = -0.5, grid.segments - 0.5, -0.5, len(array) - 0.5
    if np.isnan(array).any():
        # The image is clear where it has no value, and this shows through.
        hatching: Any = {"hatch": "////", "facecolor": "0.85", "edgecolor": "0.6", "linewidth": 0}
        axes.add_patch(Rectangle((-0.5, -0.5), grid.segments, len(array), zorder=-1, **hatching))
        caption += "; hatched is not in the mask"
    axes.set(xlabel=caption, ylabel="layer")
    lines = [drawable(title or grid.title), *grid.notes]
    axes.set_title("\n".join(filter(None, lines)), fontsize="medium")
    if grid.marked is not None and grid.unit == "head":
        outline(axes, grid.marked)
    elif grid.marked is not None:
        rows = grid.marked.any(1).nonzero()[:, 0].tolist()
        axes.plot([extent[1]] * len(rows), rows, "<", color=MARK, ms=9, clip_on=False, scalex=False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    placing: Any = {"aspect": "auto", "origin": "lower", "interpolation": "nearest"}
    return axes.imshow(array, colours, vmin=low, vmax=high, extent=extent, **placing)
