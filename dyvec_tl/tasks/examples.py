"""Examples, and the few of them that a vector is fitted on."""

import random
import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple, Self

from dyvec_tl.checks import check_count
from dyvec_tl.errors import NotApplicableError

Pairs = Iterable[Sequence[str]]


class Example(NamedTuple):
    """An ``input`` and the ``output`` that the task wants for it."""

    input: str
    output: str


Prompt = tuple[Sequence[Example], Example]
"""Demonstrations, and the example whose input is the query."""
Splits = list[list[Example]]
"""One list of rows that is still to be split, or the training rows and the test rows."""


class Output(str):
    """An output's ``text``, which is a string, with alternatives to it.

    Attributes:
        others: Other answers that also count as right.
        negative: The completion that ``contrast`` sets against this one.
    """

    others: tuple[str, ...]
    negative: str | None

    def __new__(cls, text: str, others: Iterable[str] = (), negative: str | None = None) -> Self:
        output = super().__new__(cls, text)
        output.others, output.negative = tuple(others), negative
        return output


def accepted(output: str) -> list[str]:
    """Every answer that counts as right."""
    return [text.strip() for text in (output, *getattr(output, "others", ()))]


def texts_of(output: str) -> tuple[str, ...]:
    """An output's own text, its other answers and its negative."""
    if not isinstance(output, Output):
        return (output,)
    return (output, *output.others, *filter(None, [output.negative]))


def reworded(output: str, words: Mapping[str, str]) -> str:
    """An output with ``words`` in place of its texts, its other answers and negative included."""
    if not isinstance(output, Output):
        return words.get(output, output)
    others = filter(None, (words.get(text, text) for text in output.others))
    negative = output.negative and words.get(output.negative, output.negative)
    return Output(words.get(output, output), others, negative or None)


class Shots(tuple[Example, ...]):
    """A tuple of ``examples`` with their task's labels, which are ``None`` for open answers."""

    labels: tuple[str, ...] | None

    def __new__(cls, examples: Pairs = (), labels: Iterable[str] | None = None) -> Self:
        shots = super().__new__(cls, as_examples(examples))
        if labels is None:
            labels = getattr(examples, "labels", None)
        shots.labels = None if labels is None else _check_labels(labels, shots)
        return shots

    def require_labels(self) -> tuple[str, ...]:
        """The labels, for a method that can only classify."""
        if self.labels is None:
            raise NotApplicableError(
                "The method is for classification only, and this task has open answers."
            )
        return self.labels

    def in_groups(self, size: int | None) -> list["Shots"]:
        """Return the shots ``size`` at a time. One that is left over joins the last group."""
        if size is None:
            return [self]
        check_count("shots_per_prompt", size, 2)
        starts = [0, *range(size, len(self) - 1, size)]
        return [self[start:end] for start, end in pairwise([*starts, len(self)])]

    def __getitem__(self, index):  # type: ignore[no-untyped-def]
        chosen = super().__getitem__(index)
        return Shots(chosen, self.labels) if isinstance(index, slice) else chosen


def as_examples(pairs: Pairs) -> list[Example]:
    """Check that every row is a pair of texts with an answer. An output may list several."""
    examples = []
    for number, pair in enumerate(pairs, 1):
        is_pair = isinstance(pair, Sequence) and not isinstance(pair, str) and len(pair) == 2
        if is_pair and isinstance(pair[1], list | tuple) and pair[1]:
            is_pair = all(isinstance(text, str) for text in pair[1])
            pair = (pair[0], Output(pair[1][0], pair[1][1:])) if is_pair else pair
        if not is_pair or not all(isinstance(text, str) for text in pair):
            raise ValueError(
                f"Example {number} is {pair!r:.80}; it must be an (input, output) pair of strings."
            )
        if not pair[1].strip():
            raise ValueError(f"Example {number} ({pair[0]!r:.60}) has an empty output.")
        examples.append(Example(*pair))
    return examples


def as_triples(pairs: Pairs) -> list[tuple[str, str, str]]:
    """Each prompt with its positive and its negative completion."""
    triples: list[Any] = []
    for number, row in enumerate(pairs, 1):
        parts: list[Any] = (
            list(row) if isinstance(row, Sequence) and not isinstance(row, str) else []
        )
        parts += [getattr(parts[1], "negative", None)] if len(parts) == 2 else []
        if len(parts) != 3 or not all(isinstance(text, str) for text in parts):
            raise ValueError(
                f"Pair {number} is {row!r:.80}; it must be three strings: a prompt, "
                "its positive completion and its negative one."
            )
        triples.append(tuple(parts))
    if not triples:
        raise ValueError("There are no pairs to contrast.")
    return triples


def _check_labels(labels: Iterable[str], shots: Sequence[Example]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(labels))
    is_text = all(isinstance(name, str) and name.strip() for name in names)
    if isinstance(labels, str) or len(names) < 2 or not is_text:
        raise ValueError(f"labels={labels!r:.80} must list at least two different words.")
    if unknown := sorted({shot.output for shot in shots} - set(names)):
        raise ValueError(f"The outputs {unknown} aren't among the labels {list(names)}; add them.")
    return names


def shuffle_outputs(examples: Sequence[Example], rng: random.Random) -> list[Example]:
    """Return the ``examples`` with their outputs shuffled among them by ``rng``."""
    outputs = rng.sample([output for _, output in examples], len(examples))
    return [Example(text, output) for (text, _), output in zip(examples, outputs, strict=True)]


def sample_shots(rows: Sequence[Example], labels: Sequence[str] | None, n: int, seed: int) -> Shots:
    """Draw ``n`` rows in random order, spread evenly over the classes (Appendix B)."""
    if n < 2:
        raise ValueError(f"Got {n} shots, but at least 2 are needed: one query, one demonstration.")
    if n > len(rows):
        raise ValueError(f"Asked for {n} shots, but the task has only {len(rows)} training rows.")
    rng = random.Random(seed)
    if labels is None:
        return Shots(rng.sample(rows, n))
    classes: dict[str, list[Example]] = {label: [] for label in rng.sample(labels, len(labels))}
    for row in rows:
        classes[row.output].append(row)
    if n < (shown := sum(map(bool, classes.values()))):
        warnings.warn(
            f"{n} shots can't cover {shown} classes; the vector won't see the others.",
            stacklevel=3,
        )
    draws = [rng.sample(members, min(n, len(members))) for members in classes.values()]
    dealt = [row for turn in zip_longest(*draws) for row in turn if row is not None]
    return Shots(rng.sample(dealt[:n], n), labels)
