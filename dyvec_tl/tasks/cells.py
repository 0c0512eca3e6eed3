"""What a single cell holds: text, a number, a list or a chat."""

import ast
import json
import re
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import Any

from dyvec_tl.tasks.names import plain_name

MAX_CELL_LENGTH = 1_000_000

_NUMBER = re.compile(r"[+-]?(\d{1,30}(\.\d*)?|\.\d+)([eE][+-]?\d{1,2})?", re.ASCII)
_PLACEHOLDER = re.compile(
    r"-1|-100|[-?_]+|n/?a|nan|-?inf(inity)?|null|none|unk(nown)?|hidden|unlabell?ed|tbd|todo", re.I
)
_OPENING = re.compile(r"""\s*([\[{]|\(['"])""")
_PRINTED = re.compile(
    r"""(?P<item>'(\\.|[^'\\])*'?|"(\\.|[^"\\])*"?|-?\d[\w.+-]*|\}(?=\s+\{))\s*(?P<end>[,:]?)"""
    r"|array(?=\()|,\s*dtype=[^)]*"
)


def cell_text(cell: Any) -> str:
    """A cell as text, without the space around it, and with accents stored one way."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell).strip()
    if isinstance(cell, bytes | list | tuple | set | dict) or getattr(cell, "ndim", None):
        raise ValueError(
            f"holds {cell!r:.40}, which is not text. Name other columns with --input-column and "
            "--output-column, or save a flat table with a row for each example"
        )
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, bool):
        return str(cell).lower()
    # A column of integers with a gap in it is stored as floats.
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", None) == 1


def is_filled(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(cell.strip())
    return len(cell) > 0 if is_list(cell) else cell is not None


def is_chat(cell: Any) -> bool:
    """Whether a cell is a list of turns, each of which names its speaker."""
    if not is_list(cell) or not all(isinstance(turn, dict) for turn in cell):
        return False
    return any(plain_name(key) in ("role", "from") for turn in cell[:1] for key in turn)


def unpacked(cell: Any) -> Any:
    """The list or object that a CSV's cell spells out. Any other cell is returned as it is."""
    if isinstance(cell, str) and len(cell) <= MAX_CELL_LENGTH and _OPENING.match(cell):
        with suppress(ValueError, RecursionError):
            return json.loads(cell, parse_int=str, parse_float=str)
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(_PRINTED.sub(_as_python, cell.strip()))
    return cell


def _as_python(found: re.Match[str]) -> str:
    """NumPy prints ``array(..., dtype=...)`` and no commas. Numbers are quoted to stay as typed."""
    if (item := found["item"]) is None:
        return ""
    return (item if item[0] in "'\"}" else repr(item)) + (found["end"] or ",")


def number_of(text: str) -> Decimal | None:
    return Decimal(text) if _NUMBER.fullmatch(text) else None


def whole_number(text: str) -> str:
    """``1`` for ``1.0`` or ``1e0``, as programs write a whole float. Other text stays as it is."""
    number = None if text.lstrip("+-").isdecimal() else number_of(text)
    return str(int(number)) if number is not None and number == int(number) else text


def is_placeholder(output: str) -> bool:
    """Whether data sets write this where a label is withheld."""
    return bool(_PLACEHOLDER.fullmatch(whole_number(output)))
