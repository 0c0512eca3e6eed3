"""matplotlib figures of (layer, segment) maps."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from interp.analyses.heads import chosen_heads
from interp.analyses.positions import Map, Mapped
from interp.analyses.sites import SiteComparison
from interp.plots.grid import Grid
from interp.plots.intervals import draw_accuracies
from interp.plots.style import PALETTE, Ax, Figure, colour_scale, drawable, panels

_SCORES = {"induction": "induction score", "indirect_effect": "indirect effect"}


def plot_map(
    values: Map | Mapped,
    label: str = "",
    title: str = "",
    *,
    within: Mapped | None = None,
    unit: str = "",
    ax: Ax = None,
) -> Figure:
    """Draw a value for each (layer, segment) position, with each layer's total beside it.

    Dark is in the mask. More than 48 segments are pooled, and the axis says so.

    Args:
        values: A vector, masked ICL, a shared map, or a ``[layer, segment]`` tensor.
        label: What the values are, for the colour bar. An analysis's own result says that itself.
        title: The figure's title.
        within: The vector that the values are about. Positions outside its mask are hatched.
        unit: What to call a column. The default is ``"head"`` for a vector whose columns are heads.
    """
    grid = Grid.of(values, within, unit)
    figure, (main, *totals) = panels(ax, 7, 4, 2, sharey=True, width_ratios=(4, 1))
    _draw_key(draw_grid(main, grid), [*totals, main][0], label or grid.label)
    main.set_title(drawable(title))
    for axes in totals:
        axes.barh(range(len(grid.totals)), grid.totals, color=PALETTE[0])
        axes.set_xlabel("layer's sum")
    return figure


def plot_sites(comparison: SiteComparison, layer: int | None = None, *, ax: Ax = None) -> Figure:
    """Draw the two accuracies, the two masks, and the heads' spread in one layer.

    Args:
        comparison: The result of ``compare_sites``.
        layer: The default is the layer that the AHA vector uses most.
    """
    layers = len(comparison.spread)
    if layer is None:
        layer = int(comparison.vectors["aha"].mask.sum(1).argmax())
    if not -layers <= layer < layers:
        raise ValueError(f"layer={layer} is out of range, since the model has {layers}.")
    figure, (scores, *maps) = panels(ax, 14, 3.6, 4, width_ratios=(2, 3, 3, 3))
    table = comparison.to_frame()
    draw_accuracies(scores, table.loc[["sar", "aha"]], ["SAR", "AHA"], "site")
    gap, low, high = 100 * table.loc["sar - aha"]
    scores.set_title(f"SAR - AHA: {gap:+.0f} [{low:+.0f}, {high:+.0f}]")
    for axes, (site, vector) in zip(maps, comparison.vectors.items(), strict=False):
        _draw_key(draw_grid(axes, Grid.of(vector)), axes, "mask")
        axes.set_title(site.upper())
    for axes in maps[2:]:
        image = draw_grid(axes, Grid(comparison.spread[layer], "SAR segment"))
        figure.colorbar(image, ax=axes, label="share of the head's output")
        axes.set(title=f"Through W_O, layer {layer}", ylabel="head")
    return figure


def plot_heads(scores: pd.DataFrame, vector: Mapped | None = None, *, ax: Ax = None) -> Figure:
    """Draw the ``scores`` from ``head_scores``, and outline the heads that ``vector`` chose."""
    shape = scores["layer"].nunique(), scores["head"].nunique()
    chosen = torch.zeros(shape) if vector is None else chosen_heads(vector)
    if chosen is None:
        raise ValueError("The vector chooses no heads, as one at 'aha' does. Leave it out.")
    if chosen.shape != shape:
        raise ValueError(f"The scores are for {shape} heads, but the vector {tuple(chosen.shape)}.")
    figure, all_axes = panels(ax, 10, 4, 2)
    for axes, (column, name) in zip(all_axes, _SCORES.items(), strict=False):
        values = scores.pivot(index="layer", columns="head", values=column).to_numpy()
        figure.colorbar(draw_grid(axes, Grid(torch.tensor(values), "head")), ax=axes, label=name)
        outline(axes, chosen)
        axes.set_title(
            name.capitalize() + ("" if vector is None else "; the mask's heads are outlined")
        )
    return figure


def outline(axes: Axes, chosen: Map) -> None:
    style: Any = {"fill": False, "edgecolor": PALETTE[5], "linewidth": 2, "clip_on": False}
    for layer, head in chosen.nonzero().tolist():
        corner, weight = (head - 0.45, layer - 0.45), float(chosen[layer, head])
        axes.add_patch(Rectangle(corner, 0.9, 0.9, alpha=weight, **style))


def _draw_key(image: Any, axes: Axes, label: str) -> None:
    """A colour bar, or two swatches for a binary mask."""
    if not np.isin(image.get_array().compressed(), (0, 1)).all() or label != "mask":
        axes.figure.colorbar(image, ax=axes, label=drawable(label))
        return
    image.set_cmap(image.get_cmap().resampled(2))
    key = axes.figure.colorbar(image, ax=axes, shrink=0.2, aspect=2, drawedges=True)
    key.set_ticks([0.25, 0.75], labels=["not in the mask", "in the mask"])
    key.ax.tick_params(length=0)


def draw_grid(axes: Axes, grid: Grid) -> Any:
    """The heat map. Its axis counts the real segments, however they are pooled."""
    array, caption = grid.pooled, drawable(grid.caption)
    colours, low, high = colour_scale(array)
    extent = -0.5, grid.segments - 0.5, -0.5, len(array) - 0.5
    if np.isnan(array).any():
        # The image is clear where it has no value, and this shows through.
        hatching: Any = {"hatch": "////", "facecolor": "0.85", "edgecolor": "0.6", "linewidth": 0}
        axes.add_patch(Rectangle((-0.5, -0.5), grid.segments, len(array), zorder=-1, **hatching))
        caption += "; hatched is not in the mask"
    axes.set(xlabel=caption, ylabel="layer")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    placing: Any = {"aspect": "auto", "origin": "lower", "interpolation": "nearest"}
    return axes.imshow(array, colours, vmin=low, vmax=high, extent=extent, **placing)
