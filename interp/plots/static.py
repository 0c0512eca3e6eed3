"""matplotlib figures, for papers."""

from itertools import cycle
from typing import Any

import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from interp.plots.style import MARKERS, PALETTE, Figure, colour_scale, literal, strategy_name
from interp.sites import SiteComparison


def plot_map(
    values: Float[Tensor, "layer segment"], label: str = "mask", title: str = ""
) -> Figure:
    """A (layer, segment) map, with each layer's total beside it."""
    figure = Figure(7, 4)
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=(4, 1))
    figure.colorbar(_heat(left, values, "segment", "layer"), ax=right, label=literal(label))
    right.barh(range(len(values)), values.detach().sum(1).tolist(), color=PALETTE[0])
    right.set_xlabel("layer total")
    left.set_title(literal(title))
    return figure


def plot_curves(curves: pd.DataFrame) -> Figure:
    """``search_curves``: the loss and the mask's size by step. A dropped strategy's line ends."""
    figure = Figure(9, 3.5)
    loss, size = figure.subplots(1, 2)
    styles = cycle(zip(PALETTE, MARKERS, strict=True))
    for (strategy, run), (colour, marker) in zip(
        curves.groupby(["alpha", "beta"]), styles, strict=False
    ):
        style = {"color": colour, "marker": marker, "markersize": 3}
        loss.plot(run["step"], run["loss"], label=strategy_name(*strategy), **style)
        size.plot(run["step"], run["size"], **style)
    loss.set(xlabel="step", ylabel="training loss")
    size.set(xlabel="step", ylabel="positions in the mask")
    figure.legend(loc="outside right center")
    return figure


def plot_logit_lens(lens: pd.DataFrame) -> Figure:
    """``logit_lens``: each layer's tokens, shaded by how much they are promoted."""
    if lens.empty:
        raise ValueError("There is nothing to plot: the vector's mask is empty.")
    logits = lens.pivot(index="layer", columns="rank", values="logit")
    figure = Figure(2 + 1.4 * logits.shape[1], 1 + 0.3 * len(logits))
    axes = figure.subplots()
    image = axes.imshow(logits, cmap="cividis", aspect="auto", origin="lower")
    for row in lens.itertuples():
        colour = "black" if row.logit > sum(image.get_clim()) / 2 else "white"
        place = row.rank - 1, logits.index.get_loc(row.layer)
        axes.text(*place, literal(repr(row.token)), ha="center", va="center", color=colour, size=8)
    axes.set_xticks(range(logits.shape[1]), logits.columns)
    axes.set_yticks(range(len(logits)), logits.index)
    axes.set(xlabel="rank", ylabel="layer")
    figure.colorbar(image, label="logit above the mean")
    return figure


def plot_overlap(overlaps: pd.DataFrame) -> Figure:
    """``overlap``, on the whole scale from 0 to 1, so that a chance-level map looks like one."""
    figure = Figure(7, 1.6 + 0.35 * len(overlaps))
    axes, rows = figure.subplots(), range(len(overlaps))
    low, high = overlaps["chance_low"], overlaps["chance_high"]
    axes.barh(rows, high - low, 0.6, low, color="lightgrey", label="chance (95%)")
    within = overlaps["chance_within_layers"]
    axes.plot(within, rows, "|", color=PALETTE[5], markersize=14, label="chance within layers")
    axes.plot(overlaps["overlap"], rows, "o", color=PALETTE[0], label="observed", clip_on=False)
    pairs = zip(overlaps["first"], overlaps["second"], strict=True)
    axes.set_yticks(rows, [literal(f"{first} and {second}") for first, second in pairs])
    axes.set(xlim=(0, 1), xlabel="Jaccard overlap (1 is the same map)", ylabel="pair")
    figure.legend(loc="outside upper center", ncols=3)
    return figure


def plot_sites(comparison: SiteComparison, layer: int | None = None) -> Figure:
    """The two masks, and the heads' spread in one layer: by default the one AHA uses most."""
    figure = Figure(12, 3.8)
    *maps, spread = figure.subplots(1, 3)
    for axes, (site, vector) in zip(maps, comparison.vectors.items(), strict=True):
        figure.colorbar(_heat(axes, vector.mask, "segment", "layer"), label="mask")
        axes.set_title(f"{site.upper()}: {comparison.results[site].accuracy:.1%}")
    if layer is None:
        layer = int(comparison.vectors["aha"].mask.sum(1).argmax())
    image = _heat(spread, comparison.spread[layer], "SAR segment", "head")
    figure.colorbar(image, label="share of the head's output")
    spread.set_title(f"Through W_O, layer {layer}")
    return figure


def _heat(axes: Axes, values: Tensor, x: str, y: str) -> Any:
    array = values.detach().float().cpu().numpy()
    colours, low, high = colour_scale(array)
    axes.set(xlabel=x, ylabel=y)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return axes.imshow(
        array, colours, vmin=low, vmax=high, aspect="auto", origin="lower", interpolation="nearest"
    )
