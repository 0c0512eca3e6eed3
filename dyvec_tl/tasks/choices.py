"""Multiple choice: options become lettered lines of the input, and the answer becomes a letter."""

import ast
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from dyvec_tl.tasks.labels import whole_number
from dyvec_tl.tasks.tables import MAX_CELL_LENGTH, cell_text, is_list

Options = dict[str, str]
"""Each option's text, under the label that its file gives it, or else under its letter."""

_LETTER = re.compile(r"\(?([A-Za-z])[).:]?")


def options_in(cells: Sequence[Any]) -> Options:
    """The options in several columns, or in one that lists them."""
    cell = cells[0] if len(cells) == 1 else list(cells)
    if isinstance(cell, str) and len(cell) <= MAX_CELL_LENGTH:  # A CSV spells its lists out.
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            cell = ast.literal_eval(cell)
    if isinstance(cell, dict) and {"text", "label"} <= cell.keys():
        cell = dict(zip(cell["label"], cell["text"], strict=True))
    if is_list(cell):
        if len(cell) > len(ascii_uppercase):
            raise ValueError(f"has {len(cell)} options, and there are only 26 letters for them")
        cell = dict(zip(ascii_uppercase, cell, strict=False))
    if not isinstance(cell, dict) or len(cell) > len(ascii_uppercase):
        raise ValueError(
            f"holds {cell!r:.40}, which isn't a list of up to 26 options. If each option has a "
            "column of its own, repeat --choices-column for each"
        )
    options = {cell_text(label): cell_text(text) for label, text in cell.items()}
    while options and not options[last := next(reversed(options))]:
        del options[last]
    return options


def lettered(question: str, options: Sequence[str]) -> str:
    lines = [f"{letter}. {text}" for letter, text in zip(ascii_uppercase, options, strict=False)]
    return "\n".join([question, *lines]).strip()


def _by_letter(answer: str, options: Options) -> int:
    found = _LETTER.fullmatch(answer)
    return list(options).index(found[1].upper() if found and answer not in options else answer)


def _by_index(first: int) -> Callable[[str, Options], int]:
    return lambda answer, options: range(first, first + len(options)).index(
        int(whole_number(answer))
    )


FORMS: dict[str, Callable[[str, Options], int]] = {
    "letter": _by_letter,
    "text": lambda answer, options: list(options.values()).index(answer),
    "index-0": _by_index(0),
    "index-1": _by_index(1),
}
"""How an answer may name its option. Each raises a ``ValueError`` for one that names none."""


def letters(source: str, rows: Sequence[tuple[str, Options]], form: str | None) -> list[str]:
    """Each answer's letter, by the one form that reads them all. A hidden answer stays blank."""
    if form is not None and form not in FORMS:
        raise ValueError(f"answer_form={form!r} is unknown; choose one of {', '.join(FORMS)}.")
    readings: dict[str, list[str]] = {}
    for name in [form] if form else FORMS:
        found = readings[name] = []
        with suppress(ValueError):
            for answer, options in rows:
                is_hidden = not answer or (answer == "-1" and answer not in options.values())
                found.append("" if is_hidden else ascii_uppercase[FORMS[name](answer, options)])
    whole = {name: found for name, found in readings.items() if len(found) == len(rows)}
    if not whole:
        name = max(readings, key=lambda name: len(readings[name]))
        answer, options = rows[len(readings[name])]
        raise ValueError(
            f"{source}: the answer {answer[:40]!r} names none of its options, "
            f"{list(options.values())!r:.120}. The answers must all be letters, all be indexes, or "
            "all be the options' texts."
        )
    if len(set(map(tuple, whole.values()))) > 1:
        raise ValueError(
            f"{source}: the answers could be read as {' or '.join(whole)}, which pick different "
            "options. Choose with --answer-form; index-0 counts the options from 0."
        )
    return next(iter(whole.values()))
