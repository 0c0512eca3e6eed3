"""The built-in searches, by name."""

from collections.abc import Callable
from typing import Any

from dyvec_tl.search.algorithm1 import Paper
from dyvec_tl.search.annealed import Annealed
from dyvec_tl.search.base import Search
from dyvec_tl.search.descent import Gradient, Soft
from dyvec_tl.search.reinforce import Reinforce

SEARCHES: dict[str, Callable[..., Search]] = {
    "reinforce": Reinforce,
    "paper": Paper,
    "gradient": Gradient,
    "soft": Soft,
    "annealed": Annealed,
}

_CLASSIFICATION: dict[str, dict[str, Any]] = {
    "reinforce": {"warm_up": 0.75},
    "gradient": {"start": 0.0},
    "soft": {"start": 0.0},
}
_OPEN_ANSWERS: dict[str, dict[str, Any]] = {
    "reinforce": {
        "steps": 40,
        "samples": 8,
        "rate": 0.6,
        "per_example": True,
        "decay": True,
        "warm_up": 0.75,
    },
    "gradient": {"steps": 20},
    "soft": {"steps": 20},
}


def by_name(name: str, *, classification: bool, **changes: Any) -> Search:
    """The search that ``fit`` means by ``name`` on that kind of task, with any ``changes``.

    Args:
        classification: Whether the task is classification, which decides the search's settings.
    """
    if name not in SEARCHES:
        raise ValueError(f"search={name!r} is unknown; choose one of {', '.join(SEARCHES)}.")
    settings = (_CLASSIFICATION if classification else _OPEN_ANSWERS).get(name, {})
    return SEARCHES[name](**settings | changes)
