"""Which of a source's files, sheets, lists or splits are for training, and which are held out."""

import re
import warnings
from collections.abc import Iterable, Sequence

from dyvec_tl.tasks.tables import plain_name

TRAINING = ("train", "training")
HELD_OUT = (
    *("test", "validation", "dev", "testing", "valid", "val", "development", "devel"),
    *("eval", "evaluation", "heldout", "holdout"),
)
"""In order of preference."""

_SPELLINGS = [
    split + suffix for suffix in ("", "set", "data", "split") for split in TRAINING + HELD_OUT
]


def split_of(name: object) -> str | None:
    """The split that a name such as ``Test set`` stands for."""
    plain = plain_name(name)
    return re.sub("(set|data|split)$", "", plain) if plain in _SPELLINGS else None


def mentions_split(name: str) -> bool:
    return any(map(split_of, re.split(r"[\W\d_]+", name)))


def in_order(names: Iterable[str]) -> list[str]:
    """The training part's name, then the held-out parts', best first. Empty without the former."""
    ranked = sorted(filter(split_of, names), key=lambda name: _SPELLINGS.index(plain_name(name)))
    training = [name for name in ranked if split_of(name) in TRAINING]
    held_out = [name for name in ranked if split_of(name) in HELD_OUT]
    return training[:1] + held_out if training else []


def warn_of_unread(source: object, names: Iterable[str], read: Sequence[str]) -> None:
    if unread := [name for name in names if name not in read]:
        warnings.warn(
            f"{source}: didn't read {unread[:8]}. A task takes its rows from one part called "
            "train, and one called test or validation.",
            stacklevel=3,
        )
