"""``fit``'s options: checking them, and the one set of defaults for each kind of task."""

import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

from dyvec_tl.fitting.objectives import Objective
from dyvec_tl.search import SEARCHES, Paper, Search, by_name
from dyvec_tl.search.descent import Descent
from dyvec_tl.segments import check_segments, nearest_divisor
from dyvec_tl.tasks.examples import Shots

Selection = Literal["loss", "held-out", "cv"]

STRATEGIES = ((0, 1), (0, 2), (0, 4), (1, 1), (1, 2), (1, 4))
# Gradient descent brings any strategy's training loss near zero, so the loss can't rule out the
# strengths that generalise badly: weak ones for classification, and strong ones for open answers.
_STRONG, _GENTLE = ((0, 2), (1, 2)), ((0, 1), (1, 1))
_OPEN_ANSWERS = Objective("kl+ce", leave_one_out=True, whole_answers=True, sampled_queries=40)
# A backward pass costs the same however many gates there are, while REINFORCE's noise grows.
_FINE_SEGMENTS_PER_HEAD = 64
_AUTO_SEGMENTS_PER_HEAD = (1, 8, 64)


def search(given: str | Search, budget: int | None, shots: Shots) -> Search:
    if isinstance(given, str):
        given = by_name(given, classification=bool(shots.labels))
    if not callable(given) or isinstance(given, type):
        raise ValueError(
            f"search={given!r} is unknown; choose one of {', '.join(SEARCHES)}, or pass a search "
            "object such as dyvec_tl.search.Soft(steps=20)."
        )
    if budget is not None and (not isinstance(budget, int) or budget < 1):
        raise ValueError(f"budget={budget!r} must be a whole number of positions, 1 or more.")
    if budget is not None and isinstance(given, Paper):
        raise ValueError("The 'paper' search stays as printed, with no budget. Use another search.")
    return given


def objective(given: Any, search: Search, shots: Shots) -> Objective:
    if given is None:
        given = "ce" if isinstance(search, Paper) else "centred" if shots.labels else _OPEN_ANSWERS
    if not isinstance(given, Objective):
        given = Objective(given, leave_one_out=given in ("kl", "kl+ce"))
    if isinstance(search, Paper) and given != Objective():
        raise ValueError(
            "The 'paper' search stays as printed, on cross-entropy. Use another search."
        )
    if given.loss == "centred" and getattr(search, "per_example", False):
        raise ValueError(
            "The 'centred' objective compares the shots under one mask, so it can't be used with "
            "per_example=True. Pass objective='ce'."
        )
    return given


def segments(given: int | str | None, search: Search, width: int, heads: int) -> list[int]:
    """The numbers of segments to try."""
    if given == "auto":
        return sorted({nearest_divisor(width, n * heads) for n in _AUTO_SEGMENTS_PER_HEAD})
    if given is None:
        per_head = _FINE_SEGMENTS_PER_HEAD if isinstance(search, Descent) else 1
        return [nearest_divisor(width, per_head * heads)]
    check_segments(width, given)
    return [int(given)]


def selection(given: Selection | None, objective: Objective, choosing_segments: bool) -> Selection:
    if given is None:
        return "held-out" if objective.sampled_queries else "cv" if choosing_segments else "loss"
    if given not in get_args(Selection):
        raise ValueError(f"selection={given!r} is unknown; choose 'loss', 'held-out' or 'cv'.")
    if given == "held-out" and not objective.sampled_queries:
        raise ValueError("selection='held-out' needs an objective with sampled_queries; try 'cv'.")
    return given


def strategies(
    given: Sequence[tuple[float, float]] | None, search: Search, shots: Shots
) -> list[tuple[float, float]]:
    if given is None:
        narrowed = _STRONG if shots.labels else _GENTLE
        given = narrowed if isinstance(search, Descent) else STRATEGIES
    try:
        pairs = [(float(alpha), float(beta)) for alpha, beta in given]
    except (TypeError, ValueError):
        pairs = []
    if not pairs or not all(math.isfinite(alpha + beta) for alpha, beta in pairs):
        raise ValueError(f"strategies={given!r} must list (alpha, beta) pairs, as in [(0, 1)].")
    return list(dict.fromkeys(pairs))
