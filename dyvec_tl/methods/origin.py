"""What a vector was made from, which everything that is derived from it remembers."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from dyvec_tl.tasks.task import input_hash


@dataclass(frozen=True)
class Origin:
    """Enough to keep a test fair, and to give a baseline the same data, without the rows' text.

    Attributes:
        inputs: A hash of each other input that shaped the vector, such as a summand's shots.
        tasks: The names of the tasks that its shared map was learned on.
        train: A hash of each input in the fit's ``train``, in order.
        unlabelled: The same for the fit's ``unlabelled``.
        seed: The fit's seed.
        shots_per_prompt: The size of the groups that its shots were read in, if they were.
        unread: The numbers of the shots that the fit held out, and read no latents from.
    """

    inputs: tuple[str, ...] = ()
    tasks: tuple[str, ...] = ()
    train: tuple[str, ...] = ()
    unlabelled: tuple[str, ...] = ()
    seed: int = 0
    shots_per_prompt: int | None = None
    unread: tuple[int, ...] = ()

    @property
    def hashes(self) -> set[str]:
        """The hash of every input that the vector learned from, besides its own shots."""
        return {*self.inputs, *self.train, *self.unlabelled}

    def having_seen(self, texts: Iterable[str], other: "Origin | None" = None) -> "Origin":
        """This origin, with these inputs too, and with all that another vector learned from."""
        other = other or Origin()
        inputs = sorted({*self.inputs, *map(input_hash, texts), *other.hashes})
        tasks = dict.fromkeys(self.tasks + other.tasks)
        return replace(self, inputs=tuple(inputs), tasks=tuple(tasks))
