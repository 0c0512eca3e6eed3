"""Controls that learn nothing from the model: one label for every input, and a shuffled mask."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from dyvec_tl.engine.answering import Answer, Predictor
from dyvec_tl.methods.steering import Steering, swap_or_itself
from dyvec_tl.models import Model
from dyvec_tl.prompts import Template
from dyvec_tl.tasks.choices import offered
from dyvec_tl.tasks.examples import Pairs, Shots

V = TypeVar("V", bound=Steering)


@dataclass(frozen=True)
class Constant(Predictor):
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


def random_mask(vector: V, *, seed: int = 0) -> V:
    """Return the vector with its gates shuffled over all the positions.

    In a sum, masks of one shape get the same shuffle, so edits that shared positions still do.
    """
    vector, edits = swap_or_itself(vector), []
    for edit in vector.edits:
        generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(edit.mask.numel(), generator=generator, device="cpu")
        edits.append(replace(edit, mask=edit.mask.flatten()[order].view_as(edit.mask)))
    return vector._copy(edits)
