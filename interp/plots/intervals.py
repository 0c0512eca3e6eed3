"""Drawing numbers with their intervals."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from interp.plots.style import MARKERS, PALETTE, drawable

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
