"""Counting a latent's segments, and moving gates between coarser and finer cuts."""

from numbers import Integral
from typing import Any

from jaxtyping import Float
from torch import Tensor

from dyvec_tl.checks import check_budget


def divisors(d: int) -> list[int]:
    """Every number of segments that a latent of width ``d`` can be cut into."""
    return [n for n in range(1, d + 1) if d % n == 0]


def nearest_divisor(d: int, wanted: float) -> int:
    """The divisor of ``d`` closest to ``wanted``; a tie goes to the finer cut."""
    return min(divisors(d), key=lambda n: (abs(n - wanted), -n))


def check_segments(d: int, n_segments: Any) -> None:
    """Refuse a number of segments that doesn't divide ``d``."""
    if not isinstance(n_segments, Integral) or int(n_segments) < 1 or d % int(n_segments):
        raise ValueError(
            f"segments={n_segments!r} doesn't divide the site's width, {d}. "
            f"Choose one of its divisors: {', '.join(map(str, divisors(d)))}."
        )


def widen(gates: Float[Tensor, "*lead segment"], n: int) -> Float[Tensor, "*lead n"]:
    """The same gates on a finer cut, into ``n`` segments."""
    return gates[..., None].expand(*gates.shape, n // gates.shape[-1]).flatten(-2)


def count_positions(budget: float, n_positions: int) -> int:
    """A budget as a number of positions. One below 1 is a fraction of them all, rounded down."""
    budget = check_budget(budget)
    return int(budget) if budget >= 1 else max(1, int(budget * n_positions + 1e-9))
