"""Searches for the mask, and the protocol for writing another."""

from collections.abc import Callable

from dyvec_tl.search.base import Curve, Problem, Search, Step, round_probs
from dyvec_tl.search.gradient import Gradient
from dyvec_tl.search.paper import Paper
from dyvec_tl.search.reinforce import Reinforce
from dyvec_tl.search.soft import Soft

__all__ = [
    "SEARCHES",
    "Curve",
    "Gradient",
    "Paper",
    "Problem",
    "Reinforce",
    "Search",
    "Soft",
    "Step",
    "round_probs",
]

SEARCHES: dict[str, Callable[..., Search]] = {
    "reinforce": Reinforce,
    "paper": Paper,
    "gradient": Gradient,
    "soft": Soft,
}
