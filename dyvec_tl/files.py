"""Writing files: atomically, so that a reader never sees half of one."""

import csv
import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

StrPath = str | os.PathLike[str]

HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
"""A name that may be on the Hugging Face hub, if it isn't a local path."""

_PATH_START = re.compile(r"(\.{0,2}|~[\w.-]*|\$\w+|\w+:)[/\\]")
_FILE_END = re.compile(
    r"\.(csv|tsv|txt|jsonl?|ndjson|parquet|arrow|xlsx?|ya?ml|safetensors|gz|zip)$", re.IGNORECASE
)
_PROBE_BYTES = 2**12


def without_folders(name: str) -> str:
    """A model's or a task's name, without the part that would show where a user keeps it.

    A name that isn't a path stays whole, such as a hub id or ``singular/plural``.
    """
    parts = [part for part in re.split(r"[/\\]", name) if part] or [name]
    # A path that was moved, or that comes from another machine, is known by its form alone.
    has_a_paths_form = _PATH_START.match(name) or _FILE_END.search(name)
    # A folder may have the name of a hub's organisation by chance.
    place = name if HUB_ID.fullmatch(name) else parts[0]
    return parts[-1] if has_a_paths_form or os.path.exists(place) else name


def check_writable(path: StrPath) -> Path:
    """Refuse an output ``path`` that can't be written, before any work is spent on it."""
    target = _in_a_writable_folder(path)
    try:
        with tempfile.TemporaryFile(dir=target.parent, buffering=0) as probe:
            probe.write(bytes(_PROBE_BYTES))
            probe.write(b"0")  # A write that only partly fits fails at the next one.
    except OSError as error:
        raise ValueError(f"Can't write {target}: {error.strerror}.") from error
    return target


def _in_a_writable_folder(path: StrPath) -> Path:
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
    """Yield a scratch path that replaces ``path`` if the block ends well, and is gone if not.

    A file that is replaced keeps its permissions, so a private one stays private.
    """
    target = _in_a_writable_folder(path).resolve()
    scratch = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        scratch.touch(stat.S_IMODE(target.stat().st_mode) | 0o600 if target.exists() else 0o666)
        yield scratch
        if target.exists():
            shutil.copymode(target, scratch)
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
