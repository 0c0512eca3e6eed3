"""plotly figures, for exploring."""

from html import escape
from itertools import cycle

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from dyvec_tl.models.heads import Heads
from interp.analyses.positions import GATE, Map, Mapped
from interp.plots.grid import Grid
from interp.plots.maps import MARK
from interp.plots.readings import CURVES, strategies
from interp.plots.style import PALETTE, colour_scale

_CLEAR = "rgba(0, 0, 0, 0)"


def explore_map(
    values: Map | Mapped,
    label: str = "",
    title: str = "",
    *,
    within: Mapped | None = None,
    unit: str = "",
    circuit: Heads | None = None,
) -> go.Figure:
    """Draw as ``plot_map`` does, with zoom, values on hover and a button for every segment.

    Args:
        values: As in ``plot_map``.
        label: As in ``plot_map``.
        title: As in ``plot_map``.
        within: As in ``plot_map``.
        unit: As in ``plot_map``.
        circuit: As in ``plot_map``.
    """
    grid = Grid.of(values, within, unit, circuit)
    label = label or grid.label
    figure = make_subplots(1, 2, shared_yaxes=True, column_widths=[4, 1], horizontal_spacing=0.03)
    is_pooled, outside = grid.columns < grid.segments, ""
    figure.add_trace(_heat(grid, grid.values.numpy(), label).update(visible=not is_pooled), 1, 1)
    figure.add_trace(go.Bar(x=grid.totals, orientation="h", marker_color=PALETTE[0], name=""), 1, 2)
    if grid.values.isnan().any():
        outside = "; grey is not in the mask"
        corners = {"x0": 0, "x1": 1, "y0": 0, "y1": 1, "xref": "x domain", "yref": "y domain"}
        figure.add_shape(fillcolor="darkgrey", opacity=1, layer="below", line_width=0, **corners)
    if is_pooled:
        figure.add_trace(_heat(grid, grid.pooled, label), 1, 1)
        buttons = [
            _view("pooled", [False, True, True], grid.caption + outside),
            _view("every segment", [True, True, False], grid.unit + outside),
        ]
        place = {"direction": "right", "x": 1, "y": 1.02, "yanchor": "bottom"}
        figure.update_layout(updatemenus=[{"type": "buttons", "buttons": buttons, **place}])
    for layer, head in [] if grid.marked is None else grid.marked.nonzero().tolist():
        if grid.unit == "head":
            box = {"x0": head - 0.45, "x1": head + 0.45, "y0": layer - 0.45, "y1": layer + 0.45}
            figure.add_shape(line={"color": MARK, "width": 3}, opacity=1, fillcolor=_CLEAR, **box)
        else:
            figure.add_annotation(
                x=grid.segments - 0.5, y=layer, ay=0, ax=15, arrowcolor=MARK, arrowhead=2, text=""
            )
    notes = _literal("; ".join(grid.notes))
    return figure.update_layout(
        title=_literal(title or grid.title) + (notes and f"<br><sup>{notes}</sup>"),
        template="simple_white",
        xaxis_title=_literal(grid.caption + outside),
        yaxis_title="layer",
        xaxis2_title="layer's sum",
    )


def explore_curves(curves: pd.DataFrame) -> go.Figure:
    """Draw ``curves`` as ``plot_curves`` does, with strategies that can be hidden one by one."""
    figure = make_subplots(1, 2)
    for (name, run), colour in zip(strategies(curves).items(), cycle(PALETTE)):
        line = {"color": colour, "width": 4 if run["chosen"].any() else 1.5}
        marker = {"symbol": "star", "size": (16 * run["kept"]).tolist(), "opacity": 1}
        style = {"name": name, "legendgroup": name, "line": line, "marker": marker}
        for panel, column in enumerate(CURVES, 1):
            trace = go.Scatter(x=run["step"], y=run[column], mode="lines+markers", **style)
            figure.add_trace(trace.update(showlegend=panel == 1), 1, panel)
    titles = {"yaxis_title": CURVES["loss"], "yaxis2_title": CURVES["size"]}
    return figure.update_xaxes(title="step").update_layout(template="simple_white", **titles)


def _heat(grid: Grid, array: np.ndarray, label: str) -> go.Heatmap:
    colours, low, high = colour_scale(array)
    width = grid.segments / array.shape[1]
    place = _literal(grid.unit.split(" (")[0]) if width == 1 else "mean around segment"
    where = "L%{y}H%{x}" if grid.unit == "head" else f"layer %{{y}}, {place} %{{x}}"
    return go.Heatmap(
        z=array,
        x0=(width - 1) / 2,
        dx=width,
        colorscale=colours,
        zmin=low,
        zmax=high,
        colorbar={"title": _literal(label)},
        showscale=label != GATE or not np.isin(array, (0, 1)).all(),
        hoverongaps=False,
        hovertemplate=where + ": %{z:.3g}<extra></extra>",
    )


def _view(name: str, visible: list[bool], caption: str) -> dict[str, object]:
    changes = [{"visible": visible}, {"xaxis.title.text": _literal(caption)}]
    return {"label": name, "method": "update", "args": changes}


def _literal(text: str) -> str:
    """Text that plotly won't read as HTML or mathematics."""
    return escape(text, quote=False).replace("$", "&#36;")
