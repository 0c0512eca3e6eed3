"""What an intervention and a swap have in common."""

import dataclasses
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, ClassVar, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dyvec_tl.edits.edit import check_segments, widen
from dyvec_tl.engine.answering import Answer, Predictor, answers_to
from dyvec_tl.methods import display
from dyvec_tl.methods.origin import Origin
from dyvec_tl.models import Adapter, Model, adapt
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.models.heads import Heads, as_mask, head_names
from dyvec_tl.models.sites import Site
from dyvec_tl.prompts import Template, as_template
from dyvec_tl.prompts.question import Question
from dyvec_tl.tasks.examples import Example, Shots


@dataclass(frozen=True, eq=False, repr=False)
class Steering(Predictor):
    """Masked changes to one model's forward pass, with the prompts to use them on."""

    edits: tuple[Any, ...]
    template: Template
    shots: Shots
    fingerprint: Fingerprint
    settings: Mapping[str, Any] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)

    mask: ClassVar[Any]
    effects: ClassVar[Any] = None  # Only a fit measures them.

    def __post_init__(self) -> None:
        object.__setattr__(self, "edits", tuple(self.edits))
        object.__setattr__(self, "template", as_template(self.template))

    @property
    def demonstrations(self) -> tuple[Example, ...]:
        """The examples in its prompts. A vector's prompts have none."""
        return self.question.demonstrations

    @property
    def question(self) -> Question:
        """All that decides its prompts."""
        return Question(self.template, self.labels)

    @property
    def seed(self) -> int:
        """The seed of the fit that it comes from, which its baselines get too."""
        return self.origin.seed

    @property
    def labels(self) -> tuple[str, ...] | None:
        """The task's labels, or ``None`` for open answers."""
        return self.shots.labels

    @property
    def shots_per_prompt(self) -> int | None:
        """The size of the groups that its shots were read in, if they were."""
        return self.origin.shots_per_prompt

    @property
    def read_shots(self) -> Shots:
        """The shots that its latents were read from, which leaves out any that the fit held out."""
        read = [shot for n, shot in enumerate(self.shots) if n not in self.origin.unread]
        return Shots(read, self.labels)

    @property
    def prompt_shots(self) -> Shots:
        """The shots to give ICL: all of them or, with ``shots_per_prompt``, the first group."""
        return self.shots.in_groups(self.shots_per_prompt)[0]

    @property
    def segments(self) -> int:
        """How many segments each layer of the mask has."""
        return self.mask.shape[1]

    @property
    def heads(self) -> list[str]:
        """The names of the heads that it edits or lets read, such as ``"L5H1"``."""
        return head_names(display.pooled(self.at("aha").mask, self.fingerprint.n_heads))

    def answer(self, model: Model, inputs: Sequence[str], max_new_tokens: int) -> list[Answer]:
        """Like ``predict``, but also return each answer's first token and label scores.

        Args:
            inputs: The input texts, without the template.
            max_new_tokens: The longest answer to decode.
        """
        self.check(adapter := adapt(model))
        return answers_to(adapter, self.question, self.edits, inputs, max_new_tokens)

    def tokens(self, model: Model, text: str, *, tokenizer: Any = None) -> Int[Tensor, "1 pos"]:
        """The prompt for ``text``: zero-shot for a vector, and the task's own for a swap."""
        adapter = adapt(model, tokenizer)
        prompt = adapter.encoder(self.template).prompt(text, self.demonstrations)
        return torch.tensor([prompt], device=adapter.device)

    def gated(self, gates: Float[Tensor, "layer segment"] | Heads) -> Any:
        """Return a copy whose mask is multiplied by ``gates``. Gradients reach ``gates``.

        The product is taken now, so call this again after an optimiser changes ``gates``.
        """
        gates = self._as_mask(gates)
        if gates.ndim != 2 or len(gates) != self.fingerprint.n_layers:
            raise ValueError(f"The gates have shape {list(gates.shape)}, not [layer, segment].")
        edits = []
        for edit in self.edits:
            check_segments(self.fingerprint.width(edit.site), gates.shape[1])
            common = math.lcm(edit.mask.shape[1], gates.shape[1])
            mask = widen(edit.mask.to(gates.device), common) * widen(gates, common)
            edits.append(dataclasses.replace(edit, mask=mask))
        return self.with_edits(edits)

    def check(self, model: Model) -> None:
        """Raise a ``ValueError``, with the reason, unless this was made for ``model``."""
        Fingerprint.of(adapt(model)).require(self.fingerprint, chat=self.template.chat)

    def rebind(self, model: Model, *, tokenizer: Any = None) -> Self:
        """Return a copy for another model of the same shape, such as a fine-tune."""
        return self._copy(self.edits, fingerprint=Fingerprint.of(adapt(model, tokenizer)))

    def __eq__(self, other: object) -> bool:
        """The same edits, in any order, for the same model, template and labels."""
        if not isinstance(other, Steering):
            return NotImplemented
        both = self.edits + other.edits
        mine, theirs = (Counter(map(both.index, one.edits)) for one in (self, other))
        names = ("template", "fingerprint", "labels", "demonstrations", "question.masking")
        return mine == theirs and attrgetter(*names)(self) == attrgetter(*names)(other)

    def __hash__(self) -> int:
        return hash((self.template, self.labels, len(self.edits)))

    def __repr__(self) -> str:
        return display.to_text(type(self).__name__, self.summary())

    def _repr_html_(self) -> str:
        sites = dict.fromkeys(edit.site for edit in self.edits)
        pictures = [
            display.Picture.of(self.at(site).mask, self.effects, site, self.fingerprint)
            for site in sites
        ]
        return display.to_html(pictures, self.summary())

    @abstractmethod
    def at(self, site: Site) -> "Steering": ...

    @abstractmethod
    def with_edits(self, edits: Iterable[Any]) -> "Steering": ...

    @abstractmethod
    def summary(self) -> dict[str, str]: ...

    def _copy(self, edits: Iterable[Any], **changes: Any) -> Self:
        return dataclasses.replace(self, edits=tuple(edits), **changes)

    def _as_mask(self, given: Any) -> Tensor:
        site = next((edit.site for edit in self.edits if edit.site != "aha"), "aha")
        return as_mask(given, self.fingerprint.n_layers, self.fingerprint.n_heads, site)

    def _check_loosely(self, adapter: Adapter) -> None:
        """``check``, for calls on tokens, which need no tokenizer loaded for a plain model."""
        found = Fingerprint.of(adapter, with_tokenizer=hasattr(adapter.model, "tokenizer"))
        found.require(self.fingerprint, chat=self.template.chat)


def swap_or_itself(given: Any) -> Any:
    """A circuit stands for its swap wherever a method is taken."""
    return getattr(given, "swap", given)
