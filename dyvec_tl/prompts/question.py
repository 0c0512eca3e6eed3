"""How a method puts inputs to the model, and what each head sees of a swap's two prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, NamedTuple

from dyvec_tl.errors import NotApplicableError
from dyvec_tl.prompts.encoder import Encoder
from dyvec_tl.prompts.template import Template, as_template
from dyvec_tl.prompts.tokens import Tokens, shared_start
from dyvec_tl.tasks.examples import Example

Role = Literal["input", "answer", "format"]

CHOSEN, OTHERS = 1, 2
"""The bits that say which heads attend to a token: those whose gate is 1, and those with 0."""
BOTH = CHOSEN | OTHERS


class Masking(NamedTuple):
    """The prompt that the heads with a gate of 0 read, and where it stands.

    Attributes:
        rival: The rival's demonstrations.
        template: The rival's template.
        roles: The tokens that a chosen head takes from its own demonstrations, if not all of them.
        query_follows: With rotary positions both prefixes can end where the query begins. With
            learned ones each keeps its own positions, and the query follows one of them.
    """

    rival: tuple[Example, ...]
    template: Template
    roles: tuple[Role, ...] | None = None
    query_follows: Literal["both", "task", "rival"] = "both"


class View(NamedTuple):
    """Where a prompt's query begins, and how the tokens before it are placed and seen.

    In a swap, the tokens are the rival's prefix, then the task's, and then the query.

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
        """The first token that the one at ``index`` attends to. The two prefixes run apart."""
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
        object.__setattr__(self, "own_opening", as_template(self.template).own_opening)

    def prompts(
        self, encoder: Encoder, inputs: Sequence[str], rooms: Sequence[int]
    ) -> tuple[list[Tokens], list[View] | None]:
        """Each input's prompt, which leaves room for its answer, and in a swap its view."""
        pairs = list(zip(inputs, rooms, strict=True))
        if (masking := self.masking) is None:
            return [encoder.prompt(text, self.demonstrations, room) for text, room in pairs], None
        own = _Side(encoder, self.demonstrations, masking.roles)
        rivals_encoder = Encoder(encoder.tokenizer, masking.template, encoder.context)
        rival = _Side(rivals_encoder, masking.rival, masking.roles)

        @cache
        def view(own_length: int, rivals_length: int) -> View:
            swapped = own.are_swapped[:own_length], rival.are_swapped[:rivals_length]
            return _view(*swapped, masking.query_follows)

        prompts, views = [], []
        for text, room in pairs:
            whole, rivals = own.prompt(text, room), rival.prompt(text, room)
            query = _query_length([own, rival], [whole, rivals])
            prompts.append(rivals[:-query] + whole)
            views.append(view(len(whole) - query, len(rivals) - query))
        return prompts, views


class _Side:
    """One of a swap's two prompts.

    Attributes:
        shown: The tokens up to the end of its demonstrations, or else of its instruction.
        opening: The tokens up to the query's input.
        are_swapped: For each token of the opening, whether the chosen heads take it from the task.
    """

    def __init__(
        self, encoder: Encoder, demonstrations: Sequence[Example], roles: Sequence[Role] | None
    ) -> None:
        self._encoder, self._demonstrations = encoder, demonstrations
        self.shown, self.opening = encoder.shown(demonstrations)[1], encoder.opening(demonstrations)
        length = max(len(self.shown), len(self.opening))
        if roles is None:
            self.are_swapped = [True] * length
        else:
            own = [role for role, _ in encoder.roles(demonstrations)]
            self.are_swapped = [role in roles for role in own + ["format"] * (length - len(own))]

    def prompt(self, text: str, room: int) -> Tokens:
        return self._encoder.prompt(text, self._demonstrations, room)


def _query_length(sides: Sequence[_Side], prompts: Sequence[Tokens]) -> int:
    """How many last tokens the two prompts share, after their demonstrations and instructions.

    An input may fuse with the separator before it, and then that token is the query's.
    """

    def after(prefix: Tokens, prompt: Tokens) -> int:
        return len(prompt) - len(shared_start([prompt[:-1], prefix]))

    pairs = list(zip(sides, prompts, strict=True))
    common = len(shared_start([prompt[::-1] for prompt in prompts]))
    longest = max(after(side.shown, prompt) for side, prompt in pairs)
    length = min(common, longest, *(len(prompt) - 1 for prompt in prompts))
    needed = (min(after(side.opening, one), after(side.shown, one)) for side, one in pairs)
    if length < max(needed):
        raise NotApplicableError(
            "A swap's two prompts may differ only before the input, but these templates give the "
            "input, or what follows it, different tokens. Put what differs in the instruction."
        )
    return length


def _view(own: list[bool], rival: list[bool], query_follows: str) -> View:
    """The view of two prefixes, given which of each one's tokens are swapped."""
    sides = [OTHERS if is_swapped else BOTH for is_swapped in rival]
    sides += [CHOSEN if is_swapped else 0 for is_swapped in own]
    if query_follows == "both":
        end = max(len(own), len(rival))
        positions = [*range(end - len(rival), end), *range(end - len(own), end)]
    else:
        end = len(own if query_follows == "task" else rival)
        positions = [*range(len(rival)), *range(len(own))]
    return View(len(sides), tuple(sides), len(rival), tuple(positions), end - len(sides))
