"""The orders in which shots are shown."""

import random
from collections.abc import Sequence
from itertools import pairwise

from dyvec_tl.checks import check_count
from dyvec_tl.tasks.examples import Example

Prompt = tuple[Sequence[Example], Example]
"""Demonstrations, and the example whose input is the query."""


def in_groups(shots: Sequence[Example], size: int | None) -> list[Sequence[Example]]:
    """The shots in order, ``size`` at a time. One that is left over joins the last group."""
    if size is None:
        return [shots]
    check_count("shots_per_prompt", size, 2)
    starts = [0, *range(size, len(shots) - 1, size)]
    return [shots[start:end] for start, end in pairwise([*starts, len(shots)])]


def shuffle_outputs(examples: Sequence[Example], rng: random.Random) -> list[Example]:
    """Return the ``examples`` with their outputs shuffled among them by ``rng``."""
    outputs = rng.sample([output for _, output in examples], len(examples))
    return [Example(text, output) for (text, _), output in zip(examples, outputs, strict=True)]
