"""matplotlib figures of a search, a lens and overlaps."""

from itertools import cycle

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from interp.plots.style import MARKERS, PALETTE, Ax, Figure, drawable, panels

CURVES = {"loss": "training loss", "size": "sum of the mask's gates"}


def plot_curves(curves: pd.DataFrame, *, ax: Ax = None) -> Figure:
    """Draw the ``curves`` from ``search_curves``: the loss and the mask's size at each step.

    A dropped strategy's line ends early. The chosen strategy is drawn heavier, with a star on the
    step that was kept.
    """
    runs = strategies(curves)
    figure, all_axes = panels(ax, 10, 3.5, 2)
    for axes, (column, label) in zip(all_axes, CURVES.items(), strict=False):
        for (name, run), colour, marker in zip(runs.items(), cycle(PALETTE), cycle(MARKERS)):
            width, order = (2.5, 3) if run["chosen"].any() else (0.8, 2)
            style = {"color": colour, "marker": marker, "markersize": 3, "zorder": order}
            axes.plot(run["step"], run[column], label=name, linewidth=width, **style)
            kept = run[run["kept"]]
            axes.plot(kept["step"], kept[column], "*", color=colour, mec="black", ms=14, zorder=4)
        axes.set(xlabel="step", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if ax is None:
        figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside right center")
    else:
        all_axes[0].legend(fontsize="small")
    return figure


def strategies(curves: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Each strategy's rows, under its name in a legend."""
    if curves.empty:
        raise ValueError("There is nothing to plot: no search made this vector.")
    return {
        f"alpha = {alpha:g}, beta = {beta:g}" + (" (chosen)" if run["chosen"].any() else ""): run
        for (alpha, beta), run in curves.groupby(["alpha", "beta"])
    }


def plot_logit_lens(lens: pd.DataFrame, *, ax: Ax = None) -> Figure:
    """Draw the ``lens`` from ``logit_lens``: each layer's tokens, shaded by their logits.

    A second panel sets each layer's top logit beside that of noise. A token whose logit noise
    matched is in italics and brackets.
    """
    if lens.empty:
        raise ValueError("There is nothing to plot: the vector injects nothing.")
    logits = lens.pivot(index="layer", columns="rank", values="logit")
    layers, ranks = logits.shape
    size = 5 + 1.3 * ranks, 1.6 + 0.3 * layers
    figure, (axes, *others) = panels(ax, *size, 2, sharey=True, width_ratios=(1.3 * ranks, 2.5))
    image = axes.imshow(logits, cmap="Blues", vmin=0, aspect="auto", origin="lower")
    for row in lens.itertuples():
        colour = "white" if row.logit > 0.6 * image.get_clim()[1] else "black"
        text, slant = drawable(repr(row.token)), "normal"
        if row.logit <= row.noise_high:
            text, slant = f"[{text}]", "italic"
        place = row.rank - 1, logits.index.get_loc(row.layer)
        axes.text(*place, text, ha="center", va="center", color=colour, size=8, style=slant)
    axes.set_xticks(range(ranks), logits.columns)
    axes.set_yticks(range(layers), logits.index)
    axes.set(xlabel="rank; [bracketed] is no higher than noise", ylabel="layer")
    figure.colorbar(image, ax=axes, label="direct effect on the logit")
    best = lens[lens["rank"] == 1].sort_values("layer")
    for beside in others:
        beside.barh(range(layers), best["noise_high"], 0.6, color="lightgrey", label="noise")
        beside.plot(best["logit"], range(layers), "o", color=PALETTE[0], label="latents")
        beside.set_yticks(range(layers), logits.index)
        beside.set_xlabel("highest logit")
        beside.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    return figure


def plot_overlap(overlaps: pd.DataFrame, *, ax: Ax = None) -> Figure:
    """Draw the ``overlaps`` from ``overlap`` on the whole scale from 0 to 1, beside chance."""
    figure, (axes,) = panels(ax, 8.5, 1.4 + 0.45 * len(overlaps))
    draw_overlaps(axes, overlaps)
    return figure


def draw_overlaps(axes: Axes, overlaps: pd.DataFrame) -> None:
    rows = pd.RangeIndex(len(overlaps)).to_numpy()
    bands = [
        ("chance", "chance (95%)", "0.75", -0.17),
        ("within", "within layers", PALETTE[1], 0.17),
    ]
    for prefix, name, colour, shift in bands:
        low, high = overlaps[f"{prefix}_low"], overlaps[f"{prefix}_high"]
        axes.barh(rows + shift, high - low, 0.3, low, color=colour, edgecolor=colour, label=name)
    axes.plot(overlaps["overlap"], rows, "o", color=PALETTE[0], label="observed", clip_on=False)
    if "noise_overlap" in overlaps and overlaps["noise_overlap"].notna().any():
        axes.plot(overlaps["noise_overlap"], rows, "X", color=PALETTE[5], label="a fit to noise")
    names = [
        drawable(f"{row.first} and {row.second}") + (f"\n({row.caveat})" if row.caveat else "")
        for row in overlaps.itertuples()
    ]
    axes.set_yticks(rows, names, fontsize="small")
    compared = " or ".join(dict.fromkeys(overlaps["compared"]))
    axes.set(xlim=(0, 1), xlabel=f"Jaccard overlap of the {compared} (1 is the same)")
    axes.set(ylim=(len(rows) - 0.5, -0.5), ylabel="pair")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)
