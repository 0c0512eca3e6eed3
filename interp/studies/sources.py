"""Latents from elsewhere than EQR, for the ablations and the controls."""

import random
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

import dyvec_tl as dv


def other_latents(
    source: str,
    model: Any,
    shots: dv.Shots,
    other_task: dv.Shots,
    site: Any,
    seed: int,
    store: bool,
    template: dv.Template | None = None,
) -> Float[Tensor, "layer d"]:
    """The mean latent from ``source``; ``docs/studies.md`` says what each one is."""
    rng = random.Random(seed)
    prompts: list[Any] | None = None

    def shuffled(items: Any) -> list[Any]:
        return rng.sample(list(items), len(items))

    if source == "other-task":
        shots = other_task
    elif source == "shuffled-labels":
        inputs, outputs = zip(*shots, strict=True)
        shots = dv.Shots(zip(inputs, shuffled(outputs), strict=True))
    elif source == "zero-shot":
        prompts = [([], shot) for shot in shots]
    elif source == "partial":
        prompts = [(shuffled([*shots[:n], *shots[n + 1 :]]), shot) for n, shot in enumerate(shots)]
    elif source != "noise":
        count = len(shots) if source == "full" else int(source.removeprefix("random-"))
        orders = [shuffled(shots) for _ in range(count)]
        prompts = [(order[:-1], order[-1]) for order in orders]
    each = dv.extract_latents(model, shots, site, prompts=prompts, template=template, store=store)
    latents = each.mean(0).cpu()
    if source != "noise":
        return latents
    noise = torch.randn(latents.shape, generator=torch.Generator().manual_seed(seed))
    return noise * latents.norm(dim=1, keepdim=True) / noise.norm(dim=1, keepdim=True)
