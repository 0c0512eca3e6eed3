"""Colours that colour-blind readers can tell apart, and figures that need no pyplot."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib.figure
import numpy as np
from matplotlib import font_manager, rcParams
from matplotlib.axes import Axes

Ax = Axes | Sequence[Axes] | np.ndarray | None
"""Where to draw: one axes for a figure's main panel, one for each panel, or a new figure."""

PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000")  # Okabe-Ito
MARKERS = "osD^vPX"


class Figure(matplotlib.figure.Figure):
    """Shows in a notebook whatever the backend is, and is never left open in pyplot."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), layout="constrained")

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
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


def strategy_name(alpha: float, beta: float) -> str:
    return f"alpha = {alpha:g}, beta = {beta:g}"
