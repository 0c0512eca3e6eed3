"""The baselines that train nothing: prompts, one label for every input, and a shuffled mask."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from dyvec_tl.engine.answering import Answer, Predictor
from dyvec_tl.errors import NotApplicableError
from dyvec_tl.evaluation.methods import Prompted
from dyvec_tl.methods.steering import Steering, swap_or_itself
from dyvec_tl.models import Model, adapt
from dyvec_tl.prompts import Template, as_template
from dyvec_tl.tasks.choices import offered
from dyvec_tl.tasks.examples import Pairs, Shots

CONTENT_FREE = ("N/A", "", "[MASK]")
V = TypeVar("V", bound=Steering)


def zero_shot(model: Model, shots: Pairs, *, template: Template | None = None) -> Prompted:
    """No demonstrations. The shots give only the labels."""
    return Prompted(as_template(template), Shots(shots).labels)


def icl(model: Model, shots: Pairs, *, template: Template | None = None) -> Prompted:
    """In-context learning (Brown et al., 2020). The shots run once for all the rows."""
    shots = Shots(shots)
    return Prompted(as_template(template), shots.labels, demonstrations=tuple(shots))


def calibrated_icl(
    model: Model, shots: Pairs, *, template: Template | None = None, tokenizer: Any = None
) -> Prompted:
    """ICL, with each label divided by its probability on empty queries (Zhao et al., 2021)."""
    shots = Shots(shots)
    shots.require_labels()
    method = icl(model, shots, template=template)
    answers = method.answer(adapt(model, tokenizer), CONTENT_FREE, max_new_tokens=1)
    prior = torch.tensor([answer.label_log_probs for answer in answers]).logsumexp(0)
    return replace(method, label_prior=tuple(prior.log_softmax(0).tolist()))


def instruction(
    model: Model, shots: Pairs, text: str, *, template: Template | None = None
) -> Prompted:
    """Prompt with the task in words, and no demonstrations. The shots give only the labels.

    Args:
        text: The instruction. It comes after any that the template has, and in a chat it is the
            system message.
    """
    if not isinstance(text, str) or not text.strip():
        raise NotApplicableError(
            "The instruction baseline needs the task in words (--instruction)."
        )
    template = as_template(template)
    words = "\n".join(dict.fromkeys(filter(None, [template.instruction, text])))
    return Prompted(replace(template, instruction=words), Shots(shots).labels)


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
