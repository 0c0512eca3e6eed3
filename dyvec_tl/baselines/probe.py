"""A linear probe on the final hidden state (the paper's Appendix C)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.answering import Answer, batches
from dyvec_tl.models import Lens, Model, lens_of
from dyvec_tl.progress import track
from dyvec_tl.prompts import Template, Tokens
from dyvec_tl.runners import Node, Runners
from dyvec_tl.tasks.examples import Pairs, Shots


@dataclass(frozen=True, eq=False)
class Probe:
    template: Template
    labels: tuple[str, ...]
    classifier: Any

    def answer(self, model: Model, inputs: Sequence[str], max_new_tokens: int) -> list[Answer]:
        lens = lens_of(model)
        prompts = list(map(lens.encoder(self.template).prompt, inputs))
        chosen = self.classifier.predict(final_states(lens, prompts).numpy())
        pairs = zip(chosen, prompts, strict=True)
        return [Answer(self.labels[label], None, len(prompt)) for label, prompt in pairs]


def probe(model: Model, shots: Pairs, *, template: Template | None = None) -> Probe:
    """Logistic regression on the standardised final hidden states of the zero-shot prompts."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    lens, shots = lens_of(model), Shots(shots)
    labels, encoder = shots.require_labels(), lens.encoder(template)
    if len({shot.output for shot in shots}) < 2:
        raise ValueError("A probe needs shots of at least two classes.")
    states = final_states(lens, [encoder.prompt(shot.input) for shot in shots])
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    classifier.fit(states.numpy(), [labels.index(shot.output) for shot in shots])
    return Probe(encoder.template, labels, classifier)


@torch.no_grad()
def final_states(lens: Lens, prompts: list[Tokens]) -> Float[Tensor, "prompt d"]:
    """What enters the unembedding at each prompt's last token."""
    runners, states = Runners(lens, prompts, room=0), torch.empty(len(prompts), lens.d_model)
    for batch in track(list(batches(lens, prompts, len(runners.shared), 1, 0)), "Answering"):
        runner = runners.make([prompts[row] for row in batch], map(Node, range(len(batch))))
        seen: list[Tensor] = []
        # With one node a prompt, both runners take the prompts in order and end each row on it.
        with lens.final_hook(lambda x, seen=seen: seen.append(x[:, -1].float().cpu())):  # type: ignore[misc]
            runner.logits(None)
        states[batch] = torch.cat(seen)
    return states
