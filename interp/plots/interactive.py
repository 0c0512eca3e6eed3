"""plotly figures, for exploring."""

from html import escape
from itertools import cycle

import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float
from plotly.subplots import make_subplots
from torch import Tensor

from interp.plots.style import PALETTE, colour_scale, strategy_name


def explore_map(
    values: Float[Tensor, "layer segment"], label: str = "mask", title: str = ""
) -> go.Figure:
    """``plot_map``, with zoom and each position's value on hover."""
    array = values.detach().float().cpu().numpy()
    colours, low, high = colour_scale(array)
    figure = make_subplots(1, 2, shared_yaxes=True, column_widths=[4, 1], horizontal_spacing=0.02)
    hover = "layer %{y}, segment %{x}: %{z:.3g}<extra></extra>"
    bar = {"title": _literal(label)}
    heat = go.Heatmap(
        z=array, colorscale=colours, zmin=low, zmax=high, colorbar=bar, hovertemplate=hover
    )
    figure.add_trace(heat, 1, 1)
    figure.add_trace(
        go.Bar(x=array.sum(1), orientation="h", marker_color=PALETTE[0], name="total"), 1, 2
    )
    titles = {"xaxis_title": "segment", "yaxis_title": "layer", "xaxis2_title": "layer total"}
    return figure.update_layout(title=_literal(title), template="simple_white", **titles)


def explore_curves(curves: pd.DataFrame) -> go.Figure:
    """``plot_curves``, with strategies that can be hidden one by one."""
    figure = make_subplots(1, 2)
    for (strategy, run), colour in zip(
        curves.groupby(["alpha", "beta"]), cycle(PALETTE), strict=False
    ):
        name = strategy_name(*strategy)
        style = {"name": name, "legendgroup": name, "line_color": colour}
        figure.add_trace(go.Scatter(x=run["step"], y=run["loss"], **style), 1, 1)
        figure.add_trace(go.Scatter(x=run["step"], y=run["size"], showlegend=False, **style), 1, 2)
    titles = {"yaxis_title": "training loss", "yaxis2_title": "positions in the mask"}
    return figure.update_xaxes(title="step").update_layout(template="simple_white", **titles)


def _literal(text: str) -> str:
    """Text that plotly won't read as HTML or mathematics."""
    return escape(text, quote=False).replace("$", "&#36;")
