"""The orders in which shots are shown."""

import random
from collections.abc import Sequence

from dyvec_tl.tasks.examples import Example

Prompt = tuple[Sequence[Example], Example]
"""Demonstrations, and the example whose input is the query."""


def rotations(shots: Sequence[Example]) -> list[Prompt]:
    """Prompt n asks shot n, after all the other shots in their own order (Eq. 4)."""
    if len(shots) < 2:
        raise ValueError(
            f"Got {len(shots)} shots, but at least 2 are needed: one query, one demonstration."
        )
    return [([*shots[:n], *shots[n + 1 :]], shot) for n, shot in enumerate(shots)]


def shuffle_outputs(examples: Sequence[Example], rng: random.Random) -> list[Example]:
    """The same inputs, with their outputs dealt out at random."""
    outputs = rng.sample([output for _, output in examples], len(examples))
    return [Example(text, output) for (text, _), output in zip(examples, outputs, strict=True)]
