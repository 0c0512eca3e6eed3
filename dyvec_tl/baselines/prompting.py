"""The baselines that are only a prompt."""

from dataclasses import replace
from typing import Any

import torch

from dyvec_tl.errors import NotApplicableError
from dyvec_tl.evaluation.methods import Prompted
from dyvec_tl.models import Model, adapt
from dyvec_tl.prompts import Template, as_template
from dyvec_tl.tasks.examples import Pairs, Shots

CONTENT_FREE = ("N/A", "", "[MASK]")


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
