"""A linear probe on the final hidden state (the paper's Appendix C)."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.engine.answering import Answer, Predictor
from dyvec_tl.engine.core import Engine
from dyvec_tl.errors import NotApplicableError
from dyvec_tl.models import Adapter, Model, adapt
from dyvec_tl.prompts import Template, Tokens
from dyvec_tl.tasks.choices import offered
from dyvec_tl.tasks.examples import Pairs, Shots


@dataclass(frozen=True, eq=False)
class Probe(Predictor):
    template: Template
    labels: tuple[str, ...]
    classifier: Any
    shots: Shots

    def answer(self, model: Model, inputs: Sequence[str], max_new_tokens: int) -> list[Answer]:
        if not inputs:
            return []
        adapter = adapt(model)
        prompts = list(map(adapter.encoder(self.template).prompt, inputs))
        found = self.classifier.predict_proba(final_states(adapter, prompts).numpy())
        known = [self.labels[number] for number in self.classifier.classes_]
        answers = []
        for text, prompt, probs in zip(inputs, prompts, found, strict=True):
            scores = defaultdict(float, zip(known, probs, strict=True))
            best = max(offered(text, self.labels), key=scores.__getitem__)
            answers.append(Answer(best, None, len(prompt)))
        return answers


def probe(
    model: Model,
    shots: Pairs,
    *,
    penalty: float = 1e-4,
    template: Template | None = None,
    tokenizer: Any = None,
) -> Probe:
    """Logistic regression on the standardised final hidden states of the zero-shot prompts.

    Args:
        penalty: The weight of the L2 penalty, which is 1 / C in scikit-learn's terms.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    if not 0 < penalty < float("inf"):
        raise ValueError(f"penalty={penalty!r} must be a positive number.")
    adapter, shots = adapt(model, tokenizer), Shots(shots)
    labels, encoder = shots.require_labels(), adapter.encoder(template)
    if len({shot.output for shot in shots}) < 2:
        raise NotApplicableError("A probe needs shots of at least two classes.")
    states = final_states(adapter, [encoder.prompt(shot.input) for shot in shots])
    classifier = make_pipeline(StandardScaler(), LogisticRegression(C=1 / penalty, max_iter=1000))
    classifier.fit(states.numpy(), [labels.index(shot.output) for shot in shots])
    return Probe(encoder.template, labels, classifier, shots)


@torch.no_grad()
def final_states(adapter: Adapter, prompts: list[Tokens]) -> Float[Tensor, "prompt d"]:
    """What enters the unembedding at each prompt's last token."""
    engine = Engine(adapter, prompts)

    def states(batch: list[int]) -> Tensor:
        return engine.prepare(batch).predict().states[0].float().cpu()

    return torch.stack(engine.map(states, 1, "Answering"))
