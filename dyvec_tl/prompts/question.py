"""How a method puts inputs to the model, and what each head sees of a masked prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dyvec_tl.prompts.encoder import Encoder
from dyvec_tl.prompts.template import Template
from dyvec_tl.prompts.tokens import Tokens, shared_start
from dyvec_tl.tasks.examples import Example

Role = Literal["input", "answer", "format"]

CHOSEN, OTHERS = 1, 2
"""The bits that say which heads attend to a token: those whose gate is 1, and those with 0."""
BOTH = CHOSEN | OTHERS


class Masking(NamedTuple):
    """How the heads with a gate of 0 differ from the chosen ones.

    Attributes:
        sinks: Where the demonstrations are hidden, the indices of their tokens that stay visible.
        rival: The demonstrations that the other heads attend to instead.
        roles: The tokens that a chosen head takes from its own demonstrations, if not all of them.
        is_rotary: Whether the model sees only the distances between tokens, and not their places.
    """

    sinks: tuple[int, ...] = ()
    rival: tuple[Example, ...] = ()
    roles: tuple[Role, ...] | None = None
    is_rotary: bool = False


class View(NamedTuple):
    """Where a prompt's query begins, and how the tokens before it are placed and seen.

    In a swap, the tokens are the rival's prompt, then the task's, and then the query.

    Attributes:
        stop: The index of the query's first token.
        sides: For each earlier token, which heads attend to it from the query.
        rival: How many of the first tokens are the rival's.
        positions: In a swap, the position of each token before the query.
        shift: The position minus the index, for the query and its answer.
    """

    stop: int
    sides: tuple[int, ...] = ()
    rival: int = 0
    positions: tuple[int, ...] = ()
    shift: int = 0

    def position(self, index: int) -> int:
        return self.positions[index] if index < len(self.positions) else index + self.shift

    def first_seen(self, index: int) -> int:
        """The first token that the one at ``index`` attends to. The two prompts run apart."""
        return self.rival if self.rival <= index < self.stop else 0


@dataclass(frozen=True)
class Question:
    """All that decides a method's prompts. Methods that agree on it can share their prefixes."""

    template: Template
    labels: tuple[str, ...] | None = None
    demonstrations: tuple[Example, ...] = ()
    masking: Masking | None = None
    own_opening: bool = field(init=False)  # Templates that differ only in this count as equal.

    def __post_init__(self) -> None:
        object.__setattr__(self, "own_opening", self.template.own_opening)

    def prompts(
        self, encoder: Encoder, inputs: Sequence[str], rooms: Sequence[int]
    ) -> tuple[list[Tokens], list[View] | None]:
        """Each input's prompt, which leaves room for its answer, and any masked one's view."""
        pairs = list(zip(inputs, rooms, strict=True))
        prompts = [encoder.prompt(text, self.demonstrations, room) for text, room in pairs]
        if (masking := self.masking) is None:
            return prompts, None
        start, shown = encoder.shown(self.demonstrations)
        # A query may fuse with the separator before it, and then that token is the query's.
        stops = [len(shared_start([prompt[:-1], shown])) for prompt in prompts]
        if not masking.rival:
            sides = [BOTH if n < start or n in masking.sinks else CHOSEN for n in range(len(shown))]
            return prompts, [View(stop, tuple(sides[:stop])) for stop in stops]
        for text, room in pairs:
            encoder.prompt(text, masking.rival, room)  # It refuses one that is too long.
        swaps = {stop: self._swap(encoder, masking, len(shown) - stop) for stop in set(stops)}
        both = [swaps[stop][0] + prompt for stop, prompt in zip(stops, prompts, strict=True)]
        return both, [swaps[stop][1] for stop in stops]

    def _swap(self, encoder: Encoder, masking: Masking, fused: int) -> tuple[Tokens, View]:
        """The rival's tokens and the view, for a query that takes the last ``fused`` tokens."""
        own, rival = (encoder.shown(shown)[1] for shown in (self.demonstrations, masking.rival))
        own, rival = own[: len(own) - fused], rival[: len(rival) - fused]

        def are_swapped(shown: Sequence[Example], tokens: Tokens) -> list[bool]:
            if masking.roles is None:
                return [True] * len(tokens)
            return [role in masking.roles for role, _ in encoder.roles(shown)[: len(tokens)]]

        sides = [OTHERS if is_swapped else BOTH for is_swapped in are_swapped(masking.rival, rival)]
        sides += [CHOSEN * is_swapped for is_swapped in are_swapped(self.demonstrations, own)]
        # Both prompts end at one position. Learned positions keep the task's as they are, with the
        # rival's first token at 0 and any that it has no room for at 1.
        end = max(len(own), len(rival)) if masking.is_rotary else len(own)
        positions = list(range(end - len(rival), end))
        if not masking.is_rotary:
            positions = [0, *(max(position, 1) for position in positions[1:])]
        positions += range(end - len(own), end)
        stop = len(positions)
        return rival, View(stop, tuple(sides), len(rival), tuple(positions), end - stop)
