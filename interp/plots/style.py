"""What the figures share: colour-blind colours, axes without pyplot, and points with intervals."""

import base64
import io
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib import font_manager, rcParams
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

Ax = Axes | Sequence[Axes] | np.ndarray | None
"""Where to draw: one axes for a figure's main panel, one for each panel, or a new figure."""

PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000")  # Okabe-Ito
MARKERS = "osD^vPX"
ACCURACY = ("accuracy", "low", "high")
VALUE = ("value", "value_low", "value_high")
_ACCURACY_RANGE = (-0.03, 1.03)
_METRICS = {
    "first-token": "first-token accuracy",
    "log-prob": "log-probability of the answer (nats)",
    "logit-difference": "logit difference (nats)",
    "kl": "KL divergence from ICL (nats)",
    "token-f1": "token F1",
    "json": "share of equal JSON",
    "preference": "log-odds of the positive completion (nats)",
}


class Figure(matplotlib.figure.Figure):
    """Shows in a notebook whatever the backend is, and is never left open in pyplot."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), layout="constrained")

    def encoded(self, dpi: int = 110) -> str:
        """The figure as a PNG in base64, to put inside a page."""
        return base64.b64encode(self._repr_png_(dpi)).decode()

    def _repr_png_(self, dpi: int = 110) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=dpi)
        return buffer.getvalue()


def colour_scale(values: np.ndarray) -> tuple[str, float, float]:
    """A colour map and its limits. White is zero and dark is more, as in a vector's own view."""
    finite = values[np.isfinite(values)]
    extent = float(np.abs(finite).max(initial=0)) or 1.0
    return ("RdBu", -extent, extent) if (finite < 0).any() else ("Blues", 0.0, extent)


def panels(ax: Ax, width: float, height: float, count: int = 1, **layout: Any) -> tuple[Any, list]:
    """The figure, and its axes: the caller's, or ``count`` new ones in a row."""
    if ax is None:
        figure = Figure(width, height)
        return figure, list(figure.subplots(1, count, squeeze=False, **layout)[0])
    given = list(np.ravel(np.array(ax, dtype=object)))
    if not 1 <= len(given) <= count or not all(isinstance(axes, Axes) for axes in given):
        raise ValueError(f"ax must be matplotlib axes, and this figure has room for {count}.")
    return given[0].figure.figure, given


def literal(text: object) -> str:
    """Text that matplotlib won't read as mathematics."""
    return str(text).replace("$", r"\$")


def drawable(text: object) -> str:
    """``literal``, with an escape for each character that the current fonts would draw as a box."""
    families = ([family] for family in rcParams["font.family"])
    paths = [
        font_manager.findfont(font_manager.FontProperties(family=family)) for family in families
    ]
    fonts = [font_manager.get_font(path) for path in paths]

    def shown(character: str) -> str:
        is_text = character.isprintable() and character != "\ufffd"
        has_glyph = is_text and any(font.get_char_index(ord(character)) for font in fonts)
        return character if has_glyph else ascii(character)[1:-1]

    return literal("".join(map(shown, str(text))))


def metric_label(table: pd.DataFrame) -> str | None:
    """The axis label of a table's ``value``, unless that only repeats its accuracy."""
    name = table["metric"].iloc[0] if "metric" in table else "accuracy"
    return None if name == "accuracy" else _METRICS.get(name, drawable(name))


def draw_accuracies(axes: Axes, table: pd.DataFrame, names: Iterable[object], kind: str) -> None:
    """A named row for each of the table's, from the top down, on the whole scale of accuracy."""
    draw_points(axes, table, ACCURACY)
    name_rows(axes, names, kind)


def draw_points(
    axes: Axes,
    table: pd.DataFrame,
    columns: Iterable[str],
    number: int = 0,
    shift: float = 0.0,
    label: str | None = None,
) -> None:
    """Each row's value and interval, in the ``number``th style."""
    value, low, high = (table[column].to_numpy(float) for column in columns)
    places, colour = np.arange(len(table)) + shift, PALETTE[number]
    axes.hlines(places, low, high, color=colour)
    axes.plot(value, places, MARKERS[number], color=colour, label=label)


def name_rows(axes: Axes, names: Iterable[object], kind: str) -> None:
    labels = list(map(drawable, names))
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlim=_ACCURACY_RANGE, xlabel="accuracy (95% interval)")
    axes.set(ylim=(len(labels) - 0.5, -0.5), ylabel=kind)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x", color="0.92")


def draw_series(
    axes: Axes, table: pd.DataFrame, x: str, columns: Iterable[str], number: int = 0, **style: Any
) -> None:
    """A point and an interval at each ``x``. The dots between them only guide the eye."""
    value, low, high = (table[column] for column in columns)
    colour, marker = PALETTE[number % len(PALETTE)], MARKERS[number % len(MARKERS)]
    axes.vlines(table[x], low, high, color=colour, alpha=0.6)
    axes.plot(table[x], value, ":", color=colour, marker=marker, markersize=5, linewidth=1, **style)


def accuracy_upwards(axes: Axes) -> None:
    axes.set(ylim=_ACCURACY_RANGE, ylabel="accuracy (95% interval)")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
