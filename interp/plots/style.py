"""Colours that colour-blind readers can tell apart, and figures that need no pyplot."""

import io

import matplotlib.figure
import numpy as np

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
    """A colour map and its limits: centred on zero if the values have both signs."""
    extent = float(np.abs(values).max()) or 1.0
    return ("RdBu_r", -extent, extent) if values.min() < 0 else ("cividis", 0.0, extent)


def literal(text: object) -> str:
    """Text that matplotlib won't read as mathematics."""
    return str(text).replace("$", r"\$")


def strategy_name(alpha: float, beta: float) -> str:
    return f"alpha = {alpha:g}, beta = {beta:g}"
