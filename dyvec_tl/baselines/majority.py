"""The floor for classification: one label for every input."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from dyvec_tl.engine.answering import Answer
from dyvec_tl.models import Model
from dyvec_tl.prompts import Template
from dyvec_tl.tasks.choices import offered
from dyvec_tl.tasks.examples import Pairs, Shots


@dataclass(frozen=True)
class Constant:
    """It answers with the first label of its ``ranking`` that a question offers."""

    ranking: tuple[str, ...]
    labels: tuple[str, ...]
    template: Template = field(default_factory=Template)

    @property
    def settings(self) -> dict[str, str]:
        return {"label": self.ranking[0]}

    def answer(self, model: Model, inputs: Sequence[str], max_new_tokens: int) -> list[Answer]:
        return [Answer(min(offered(text, self.labels), key=self.ranking.index)) for text in inputs]


def majority(model: Model, shots: Pairs, *, train: Pairs | None = None) -> Constant:
    """The commonest label of ``train``, or of the shots. Balanced shots say little about it."""
    shots = Shots(shots)
    labels = shots.require_labels()
    counts = Counter(output for _, output in (shots if train is None else train))
    return Constant(tuple(sorted(labels, key=lambda label: -counts[label])), labels)
