"""How a method puts inputs to the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dyvec_tl.prompts.encoder import Encoder
from dyvec_tl.prompts.template import Template
from dyvec_tl.prompts.tokens import Span, Tokens
from dyvec_tl.tasks.examples import Example


@dataclass(frozen=True)
class Question:
    """All that decides a method's prompts. Methods that agree on it can share their prefixes.

    Attributes:
        masking: Whether only some heads attend to the demonstrations.
    """

    template: Template
    labels: tuple[str, ...] | None = None
    demonstrations: tuple[Example, ...] = ()
    masking: bool = False
    own_opening: bool = field(init=False)  # Templates that differ only in this count as equal.

    def __post_init__(self) -> None:
        object.__setattr__(self, "own_opening", self.template.own_opening)

    def prompts(
        self, encoder: Encoder, inputs: Sequence[str], rooms: Sequence[int]
    ) -> tuple[list[Tokens], list[Span] | None]:
        """Each input's prompt, which leaves its room for an answer, and any masked spans."""
        pairs = zip(inputs, rooms, strict=True)
        prompts = [encoder.prompt(text, self.demonstrations, room) for text, room in pairs]
        return prompts, encoder.spans(prompts, self.demonstrations) if self.masking else None
