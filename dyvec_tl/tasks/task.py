"""A task: training rows to draw shots from, and test rows that nothing is chosen on."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import xxhash

from dyvec_tl.tasks.choices import relabelled
from dyvec_tl.tasks.examples import Example, Shots, sample_shots

TEST_FRACTION = 0.3
_MAX_CLASSES = 100
_NAMES = ("apple", "bell", "cloud", "door", "fish", "horse", "lamp", "moon", "river", "table")


@dataclass(frozen=True, repr=False)
class Task:
    """A task's rows, and how they were read.

    Attributes:
        name: The task's name, or its file's.
        train: The rows to draw shots from, and to tune on.
        test: The rows to evaluate on. Nothing is chosen on them.
        labels: The classes of a classification task, or ``None`` for open answers.
        columns: The names of the input and the output column.
        dropped: How many rows were left out, for each reason.
        instruction: The task in words, if its file gives that. The instruction baseline uses it.
    """

    name: str
    train: list[Example]
    test: list[Example]
    labels: tuple[str, ...] | None = None
    columns: tuple[str, str] = ("input", "output")
    dropped: Mapping[str, int] = field(default_factory=dict)
    instruction: str = ""

    def sample(self, n: int = 8, seed: int = 0) -> Shots:
        """Draw ``n`` training rows, spread evenly over the classes (Appendix B)."""
        return sample_shots(self.train, self.labels, n, seed)

    def besides(self, rows: Iterable[tuple[str, str]]) -> Self:
        """Return the task without the training rows that have these rows' inputs."""
        used = {input_key(text) for text, _ in rows}
        return replace(self, train=[row for row in self.train if input_key(row.input) not in used])

    def renamed(self, seed: int = 0) -> Self:
        """Return the task with unrelated words for its labels, which only the shots can explain.

        The options of a multiple-choice question are listed under the new words too.
        """
        labels = Shots((), self.labels).require_labels()
        more = [f"{name} {n}" for n in range(len(labels) // len(_NAMES)) for name in _NAMES]
        names = random.Random(f"{seed} {labels}").sample([*_NAMES, *more], len(labels))
        new = dict(zip(labels, names, strict=True))
        train, test = ([relabelled(row, new) for row in rows] for rows in (self.train, self.test))
        return replace(self, train=train, test=test, labels=tuple(names))

    def __repr__(self) -> str:
        kind = f"labels={self.labels}" if self.labels else "open answers"
        return f"Task({self.name!r}, {len(self.train)} train, {len(self.test)} test, {kind})"


def input_key(text: str) -> str:
    """Inputs that differ only in case or spacing count as one."""
    return " ".join(text.casefold().split())


def input_hash(text: str) -> str:
    """Enough to know an input again, without keeping its text."""
    return xxhash.xxh3_64_hexdigest(input_key(text).encode("utf-8", "surrogatepass"))


def looks_like_classification(rows: Sequence[Example]) -> bool:
    """Whether the outputs are few, and most rows share theirs with a row of another input."""
    if not 2 <= len({row.output for row in rows}) <= _MAX_CLASSES:
        return False
    distinct = set()
    for text, output in rows:
        distinct.add((input_key(text), output))
        if len(distinct) >= 5 * _MAX_CLASSES:  # So many rows pass both tests below.
            return True
    counts = Counter(output for _, output in distinct)
    alone = sum(count == 1 for count in counts.values())
    return len(counts) <= len(distinct) / 2 and alone <= len(distinct) / 5


def split_rows(rows: Sequence[Example], seed: int) -> tuple[list[Example], list[Example]]:
    """Shuffle the rows and hold some out, with no input on both sides and each class in both.

    The order comes from a hash of each input, so sorting the file doesn't change the split.
    """
    keyed = sorted(
        (xxhash.xxh3_64_intdigest(f"{seed} {input_key(row.input)}".encode()), row) for row in rows
    )
    stratify = looks_like_classification(rows)
    strata = defaultdict(list)
    for key, row in dict(keyed).items():
        strata[row.output if stratify else ""].append(key)
    held = {key for keys in strata.values() for key in keys[: round(len(keys) * TEST_FRACTION)]}
    # The held keys are the lowest in their class, so they get a fresh order of their own.
    test = [row for _, row in sorted((key % 2**32, row) for key, row in keyed if key in held)]
    return [row for key, row in keyed if key not in held], test
