"""Multimodal Task Vector (Huang et al., 2024), on text."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.answering import Prompted
from dyvec_tl.extraction import extract_latents
from dyvec_tl.injection import Injection
from dyvec_tl.models import Model, lens_of
from dyvec_tl.progress import track
from dyvec_tl.prompts import Template
from dyvec_tl.scoring import MaskScorer
from dyvec_tl.store import StoreOption
from dyvec_tl.tasks.examples import Pairs, Shots

_INITIAL_LOGIT, _RATE, _CLAMP, _FINALISTS = -1.0, 0.1, 1e-3, 10


def multimodal_task_vector(
    model: Model,
    shots: Pairs,
    *,
    steps: int = 600,
    samples: int = 32,
    template: Template | None = None,
    seed: int = 0,
    store: StoreOption = True,
) -> Prompted:
    """Replace the heads that REINFORCE picks by their means, learning from one shot a step."""
    if steps < 1 or samples < 2:
        raise ValueError(f"MTV needs at least 1 step and 2 samples, not {steps} and {samples}.")
    lens, shots = lens_of(model), Shots(shots)
    means = extract_latents(lens, shots, "aha", template=template, store=store).mean(0)
    scorers = [
        MaskScorer(lens, shots[n : n + 1], means, "aha", template=template)
        for n in range(len(shots))
    ]
    mask = choose_heads(
        lambda masks, shot: scorers[shot](masks, alpha=0, beta=1).cpu(),
        (lens.n_layers, lens.n_heads),
        len(shots),
        steps,
        samples,
        torch.Generator().manual_seed(seed),
    )
    injection = Injection.of("aha", mask[None], means, alpha=0, beta=1)
    settings = {"heads": int(mask.sum())}
    return Prompted(template or Template(), shots.labels, injection=injection, settings=settings)


@torch.no_grad()
def choose_heads(
    loss: Callable[[Float[Tensor, "sample layer head"], int], Float[Tensor, " sample"]],
    shape: tuple[int, int],
    n_shots: int,
    steps: int,
    samples: int,
    generator: torch.Generator,
) -> Float[Tensor, "layer head"]:
    logits = torch.full(shape, _INITIAL_LOGIT)
    optimiser = torch.optim.Adam([logits], lr=_RATE)

    def draw(n: int) -> tuple[Tensor, Tensor]:
        probs = logits.sigmoid().clamp(_CLAMP, 1 - _CLAMP)
        return (torch.rand(n, *shape, generator=generator) < probs).float(), probs

    for step in track(range(steps), "MTV"):
        masks, probs = draw(samples)
        losses = loss(masks, step % n_shots)
        standardised = (losses - losses.mean()) / (losses.std() + 1e-8)
        unclamped = probs == logits.sigmoid()
        logits.grad = (standardised[:, None, None] * (masks - probs)).sum(0) * unclamped
        optimiser.step()
    finalists, _ = draw(_FINALISTS)
    return finalists[torch.stack([loss(finalists, n) for n in range(n_shots)]).sum(0).argmin()]
