"""What ``evaluate`` can score, besides an intervention."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from dyvec_tl.edits.edit import Change
from dyvec_tl.engine.answering import Answer, Predictor, answers_to
from dyvec_tl.methods.steering import Steering, swap_or_itself
from dyvec_tl.models import Model, adapt
from dyvec_tl.prompts import Template
from dyvec_tl.prompts.question import Question
from dyvec_tl.tasks.examples import Example


class Method(Protocol):
    """Anything that ``evaluate`` can score: an intervention, a baseline, or your own method.

    A method that doesn't suit a task raises ``NotApplicableError``. If the method has ``shots``,
    test rows that are among them get a warning.
    """

    @property
    def template(self) -> Template: ...

    @property
    def labels(self) -> tuple[str, ...] | None: ...

    def answer(self, model: Model, inputs: Sequence[str], max_new_tokens: int) -> list[Answer]:
        """Return an ``Answer`` for each of the ``inputs``, of at most ``max_new_tokens`` tokens."""


@dataclass(frozen=True, eq=False)
class Prompted(Predictor):
    """A method that only writes a prompt: some demonstrations, and then each input.

    Attributes:
        demonstrations: The examples before each input. With none, this is zero-shot.
        intervention: Edits the prompt's last token, as in an ablation of ICL. Its own template and
            labels aren't used.
        label_prior: Log-probabilities to subtract from the labels' before choosing one.
        settings: What the method chose, for reports.
    """

    template: Template
    labels: tuple[str, ...] | None
    demonstrations: tuple[Example, ...] = ()
    intervention: Steering | None = None
    label_prior: tuple[float, ...] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "intervention", swap_or_itself(self.intervention))

    def answer(self, model: Model, inputs: Sequence[str], max_new_tokens: int) -> list[Answer]:
        """Return an ``Answer`` for each of the ``inputs``, of at most ``max_new_tokens`` tokens."""
        adapter = adapt(model)
        if self.intervention is not None:
            self.intervention.check(adapter)
        answers = answers_to(adapter, self.question, self.edits, inputs, max_new_tokens)
        return list(map(self.calibrated, answers))

    @property
    def question(self) -> Question:
        """All that decides its prompts."""
        demonstrations = tuple(Example(*pair) for pair in self.demonstrations)
        own = Question(self.template, self.labels and tuple(self.labels), demonstrations)
        masked = self.intervention.question if self.intervention else own
        if masked.masking and replace(masked, labels=own.labels, masking=own.masking) != own:
            raise ValueError("A swap runs only with its own template and demonstrations.")
        return replace(own, masking=masked.masking)

    @property
    def edits(self) -> tuple[Change, ...]:
        """Its intervention's edits, if it has one."""
        return () if self.intervention is None else self.intervention.edits

    def calibrated(self, answer: Answer) -> Answer:
        """Return the ``answer`` with its label chosen again under the ``label_prior``, if any."""
        if self.label_prior is None or self.labels is None:
            return answer
        pairs = zip(answer.label_log_probs, self.label_prior, strict=True)
        scores = [score - prior for score, prior in pairs]
        return answer._replace(text=self.labels[scores.index(max(scores))], first_token=None)
