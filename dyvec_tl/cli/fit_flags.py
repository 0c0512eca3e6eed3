"""A flag for each of ``FitOptions``' fields."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from typing import Any

from dyvec_tl.cli.options import positive
from dyvec_tl.options import FitOptions


def add_fit_options(
    parser: ArgumentParser, names: Iterable[str] = FitOptions.model_fields, **helps: str
) -> None:
    add = parser.add_argument_group("the search").add_argument
    parsing: dict[str, dict[str, Any]] = {
        "segments": {"metavar": "S", "type": _segments},
        "steps": {"metavar": "N", "type": positive},
        "shots_per_prompt": {"metavar": "N", "type": positive},
        "strategies": {"metavar": "ALPHA,BETA", "type": _strategy, "action": "append"},
        "budget": {"metavar": "N", "type": _budget},
    }
    for name in names:
        flag = "--strategy" if name == "strategies" else f"--{name.replace('_', '-')}"
        meaning = helps.get(name, FitOptions.model_fields[name].description)
        add(
            flag,
            dest=name,
            help=meaning,
            **parsing.get(name, {"choices": FitOptions.choices(name)}),
        )


def fit_options_from(options: Namespace) -> dict[str, Any]:
    """The options that were given, as arguments for ``fit``."""
    given = {name: getattr(options, name, None) for name in FitOptions.model_fields}
    return {name: value for name, value in given.items() if value is not None}


def _budget(text: str) -> float:
    try:
        return FitOptions(budget=int(text) if text.isdecimal() else float(text)).budget or 0
    except ValueError:
        raise ArgumentTypeError(
            f"{text!r} must be a whole number, 1 or more, or a fraction between 0 and 1"
        ) from None


def _segments(text: str) -> int | str:
    try:
        return text if text == "auto" else int(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} must be a whole number, or auto") from None


def _strategy(text: str) -> tuple[float, float]:
    try:
        alpha, beta = map(float, text.split(","))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} must be two numbers, as in 0,1") from None
    return alpha, beta
