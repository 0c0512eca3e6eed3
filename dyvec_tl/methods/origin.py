"""What a vector was trained on, which everything that is derived from it remembers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from dyvec_tl.tasks.examples import Example
from dyvec_tl.tasks.task import input_hash, warn_of_known


@dataclass(frozen=True)
class Origin:
    """Enough to notice that a test isn't new to a vector.

    Attributes:
        inputs: A hash of each input that it was fitted on.
        tasks: The names of the tasks that its shared map was learned on.
    """

    inputs: tuple[str, ...] = ()
    tasks: tuple[str, ...] = ()

    @classmethod
    def of(cls, texts: Iterable[str], tasks: Iterable[str] = ()) -> Self:
        return cls(tuple(sorted(set(map(input_hash, texts)))), tuple(tasks))

    def warn_of_known(self, rows: Sequence[Example]) -> None:
        """Warn if any of these test rows was trained on."""
        warn_of_known(set(self.inputs), rows, "the vector's training rows")

    def __or__(self, other: "Origin") -> "Origin":
        inputs = tuple(sorted({*self.inputs, *other.inputs}))
        return Origin(inputs, tuple(dict.fromkeys(self.tasks + other.tasks)))
