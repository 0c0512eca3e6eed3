"""Writing files: atomically, so that a reader never sees half of one."""

import csv
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

StrPath = str | os.PathLike[str]

HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
"""A name that may be on the Hugging Face hub, if it isn't a local path."""


def check_writable(path: StrPath) -> Path:
    """Refuse an output ``path`` that can't be written, before any work is spent on it."""
    target = Path(path).expanduser()
    if target.is_dir():
        raise ValueError(f"Can't write {target}: it is a folder. Name a file.")
    if not target.parent.is_dir():
        raise ValueError(f"Can't write {target}: the folder {target.parent} doesn't exist.")
    if not os.access(target.parent, os.W_OK):
        raise ValueError(f"Can't write {target}: the folder {target.parent} is read-only.")
    return target


def check_distinct(output: StrPath, *inputs: StrPath | None) -> None:
    """Refuse an ``output`` path that is one of the ``inputs``, under any name or link.

    Inputs that are ``None`` or don't exist are skipped.
    """
    # Resolved as ``atomic_write`` resolves it, so that "missing/../input" is caught too.
    target = os.path.realpath(os.path.expanduser(output))
    if not os.path.exists(target):
        return
    for given in inputs:
        if given is None or not os.path.exists(path := os.path.expanduser(given)):
            continue
        if os.path.samefile(target, path):
            raise ValueError(
                f"Can't write {output}: that would overwrite the input {given}. Name another file."
            )


@contextmanager
def atomic_write(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path that replaces ``path`` if the block ends well, and is gone if not."""
    target = check_writable(path).resolve()
    scratch = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def write_csv(path: StrPath, rows: Iterable[Iterable[object]]) -> None:
    """Write a CSV to ``path`` that spreadsheets open as UTF-8, with no text as a formula."""

    def inert(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula else cell

    with atomic_write(path) as scratch, scratch.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(inert, row) for row in rows)
