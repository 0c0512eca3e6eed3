"""A flag for each of ``FitOptions``' fields, whose values pydantic checks."""

import json
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic import ValidationError

from dyvec_tl.search.options import FitOptions


def add_fit_options(
    parser: ArgumentParser, names: Iterable[str] = FitOptions.model_fields, **helps: str
) -> None:
    add = parser.add_argument_group("the search").add_argument
    for name in names:
        flag, how = f"--{name.replace('_', '-')}", dict[str, Any](metavar="N")
        if name == "strategies":
            flag, how = "--strategy", {"metavar": "ALPHA,BETA", "action": "extend"}
        choices = FitOptions.choices(name) if name != "segments" else None
        how = {"choices": choices} if choices else how | {"type": partial(_parsed, name)}
        how = {"action": BooleanOptionalAction} if name == "answer_latents" else how
        add(flag, dest=name, help=helps.get(name, FitOptions.model_fields[name].description), **how)


def fit_options_from(options: Namespace) -> dict[str, Any]:
    """The options that were given, as arguments for ``fit``."""
    given = {name: getattr(options, name, None) for name in FitOptions.model_fields}
    return {name: value for name, value in given.items() if value is not None}


def _parsed(name: str, text: str) -> Any:
    value: Any = [text.split(",")] if name == "strategies" else text
    if name == "budget":  # 1 is a count, and 1.0 is a fraction that is too large.
        with suppress(ValueError):
            value = json.loads(text)
    try:
        return getattr(FitOptions(**{name: value}), name)
    except ValidationError:
        wanted = FitOptions.model_fields[name].title
        raise ArgumentTypeError(f"{text!r} must be {wanted}") from None
