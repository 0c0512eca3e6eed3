"""Multimodal Task Vector (Huang et al., 2024), on text."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.edits.batch import EditBatch
from dyvec_tl.edits.edit import Edit
from dyvec_tl.engine.predictions import Predictions
from dyvec_tl.engine.scoring import RowScorer, ScoredRows
from dyvec_tl.engine.store import StoreOption
from dyvec_tl.methods.intervention import Intervention
from dyvec_tl.methods.latents import extract_latents, mean_latents
from dyvec_tl.models import Model, adapt
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.progress import track
from dyvec_tl.prompts import Template
from dyvec_tl.prompts.question import Question
from dyvec_tl.tasks.examples import Pairs, Shots

_INITIAL_LOGIT, _RATE, _CLAMP, _FINALISTS = -1.0, 0.1, 1e-3, 10


def multimodal_task_vector(
    model: Model,
    shots: Pairs,
    *,
    steps: int = 600,
    samples: int = 32,
    among_labels: bool = True,
    template: Template | None = None,
    seed: int = 0,
    store: StoreOption = True,
    tokenizer: Any = None,
) -> Intervention:
    """Replace the heads that REINFORCE picks by their means, learning from one shot a step.

    Args:
        steps: The number of REINFORCE steps.
        samples: How many masks each step draws.
        among_labels: On classification, count only the tokens that begin a label, so that a head
            gains nothing by making all the labels likely. ``False`` is the authors' loss.
    """
    if steps < 1 or samples < 2:
        raise ValueError(f"MTV needs at least 1 step and 2 samples, not {steps} and {samples}.")
    adapter, shots = adapt(model, tokenizer), Shots(shots)
    means = mean_latents(extract_latents(adapter, shots, "aha", template=template, store=store))
    encoder = adapter.encoder(template)
    rows = ScoredRows.asked(adapter, shots, Question(encoder.template), ["aha"])
    scorers = [RowScorer(rows, [number]) for number in range(len(shots))]

    def loss(masks: Tensor, shot: int) -> Tensor:
        edits = EditBatch.of_masks("aha", masks, means, alpha=0, beta=1)
        node_loss = None
        if among_labels and shots.labels:
            starts = {label[0] for label in encoder.labels(shots[shot].input, shots.labels)}
            node_loss = partial(_among, sorted(starts))
        return scorers[shot].losses(edits, node_loss)[:, 0].cpu()

    shape, generator = (adapter.n_layers, adapter.n_heads), torch.Generator().manual_seed(seed)
    mask = choose_heads(loss, shape, len(shots), steps, samples, generator)
    edit, settings = Edit("aha", mask, means.cpu(), 0, 1), {"heads": int(mask.sum())}
    return Intervention((edit,), encoder.template, shots, Fingerprint.of(adapter), settings)


def _among(
    starts: list[int], predictions: Predictions, answer: Tensor
) -> Float[Tensor, "sample token"]:
    """One answer's cross-entropy, given that its first token is one of ``starts``."""
    logits = predictions.logits_of(torch.cat([answer[:1], answer.new_tensor(starts)]))[:, 0]
    first = logits[:, 1:].logsumexp(-1, keepdim=True) - logits[:, :1]
    if len(answer) == 1:  # Then the rest of the vocabulary needn't be unembedded.
        return first
    return torch.cat([first, predictions.cross_entropy(answer)[:, 1:]], dim=1)


@torch.no_grad()
def choose_heads(
    loss: Callable[[Float[Tensor, "sample layer head"], int], Float[Tensor, " sample"]],
    shape: tuple[int, int],
    n_shots: int,
    steps: int,
    samples: int,
    generator: torch.Generator,
) -> Float[Tensor, "layer head"]:
    logits = torch.full(shape, _INITIAL_LOGIT, device="cpu")
    optimiser = torch.optim.Adam([logits], lr=_RATE)

    def draw(n: int) -> tuple[Tensor, Tensor]:
        probs = logits.sigmoid().clamp(_CLAMP, 1 - _CLAMP)
        return (torch.rand(n, *shape, generator=generator, device="cpu") < probs).float(), probs

    for step in track(range(steps), "MTV"):
        masks, probs = draw(samples)
        losses = loss(masks, step % n_shots)
        standardised = (losses - losses.mean()) / (losses.std() + 1e-8)
        unclamped = probs == logits.sigmoid()
        logits.grad = (standardised[:, None, None] * (masks - probs)).sum(0) * unclamped
        optimiser.step()
    finalists, _ = draw(_FINALISTS)
    totals = torch.stack([loss(finalists, n) for n in range(n_shots)]).sum(0)
    if not (totals.isfinite().all() and logits.isfinite().all()):
        raise ValueError("MTV's losses aren't finite. Try bfloat16 or float32.")
    return finalists[totals.argmin()]
