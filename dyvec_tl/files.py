"""Writing files so that a reader never sees half of one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

StrPath = str | os.PathLike[str]


def check_writable(path: StrPath) -> Path:
    """Refuse an output path that can't be written, before any work is spent on it."""
    target = Path(path).expanduser()
    if target.is_dir():
        raise ValueError(f"Can't write {target}: it is a folder. Name a file.")
    if not target.parent.is_dir():
        raise ValueError(f"Can't write {target}: the folder {target.parent} doesn't exist.")
    if not os.access(target.parent, os.W_OK):
        raise ValueError(f"Can't write {target}: the folder {target.parent} is read-only.")
    return target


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
