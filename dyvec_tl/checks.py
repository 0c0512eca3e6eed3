"""Checks of arguments. Each raises a ``ValueError`` with the cause."""

import math
from numbers import Integral
from typing import Any, get_args


def check_choice(name: str, value: Any, kind: Any) -> Any:
    """Return the argument ``name``'s ``value``, if the ``Literal`` type ``kind`` has it."""
    if value not in get_args(kind):
        raise ValueError(f"{name}={value!r} is unknown; choose one of {', '.join(get_args(kind))}.")
    return value


def check_count(name: str, value: Any, least: float = 1) -> int:
    """Return the argument ``name``'s ``value`` as an ``int``, if it is ``least`` or more."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        bound = f", {least} or more" if math.isfinite(least) else ""
        raise ValueError(f"{name}={value!r} must be a whole number{bound}.")
    return int(value)


def check_budget(budget: Any) -> float:
    """Return a budget as an ``int`` if it counts positions, or a ``float`` if it is a fraction."""
    if isinstance(budget, float) and 0 < budget < 1:
        return float(budget)
    try:
        return check_count("budget", budget)
    except ValueError as error:
        raise ValueError(f"{str(error)[:-1]}, or a fraction between 0 and 1.") from None
