"""Function Vector (Todd et al., 2024)."""

import random
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.answering import Prompted
from dyvec_tl.baselines.layers import at_best_layer
from dyvec_tl.extraction import extract_latents, leave_one_out
from dyvec_tl.models import Model, lens_of
from dyvec_tl.prompts import Template, rotations, shuffle_outputs
from dyvec_tl.scoring import MaskScorer
from dyvec_tl.segments import split
from dyvec_tl.store import StoreOption
from dyvec_tl.tasks.examples import Pairs, Shots


@torch.no_grad()
def indirect_effects(
    model: Model,
    shots: Pairs,
    head_means: Float[Tensor, "layer d"],
    *,
    template: Template | None = None,
    seed: int = 0,
) -> Float[Tensor, "layer head"]:
    """Each head's causal indirect effect.

    That is the mean gain in the answer's probability, on rotations whose demonstrations have
    shuffled outputs, when the head alone is replaced by its mean.
    """
    lens, shots, rng = lens_of(model), Shots(shots), random.Random(seed)
    corrupted = [shuffle_outputs(demonstrations, rng) for demonstrations, _ in rotations(shots)]
    scorer = MaskScorer(lens, shots, head_means, "aha", template=template, demonstrations=corrupted)
    n = lens.n_layers * lens.n_heads
    each_head_then_none = torch.eye(n + 1)[:, :n].reshape(-1, lens.n_layers, lens.n_heads)
    probs = scorer.log_probs(each_head_then_none, alpha=0, beta=1).exp().mean(-1)
    return (probs[:-1] - probs[-1]).view(lens.n_layers, lens.n_heads)


def function_vector(
    model: Model,
    shots: Pairs,
    *,
    heads: int = 10,
    template: Template | None = None,
    seed: int = 0,
    store: StoreOption = True,
) -> Prompted:
    """Add the summed mean outputs of the ``heads`` most effective heads to one block's output."""
    if heads < 1:
        raise ValueError(f"heads={heads} must be at least 1.")
    lens, shots = lens_of(model), Shots(shots)
    latents = extract_latents(lens, shots, "aha", template=template, store=store)
    effects = indirect_effects(lens, shots, latents.mean(0), template=template, seed=seed)
    top = effects.flatten().argsort(descending=True, stable=True)[:heads].tolist()
    chosen = [divmod(index, lens.n_heads) for index in top]
    z = split(latents, lens.n_heads)
    by_prompt = sum(
        z[:, layer, head] @ lens.output_weights(layer)[head].to(z) for layer, head in chosen
    )
    assert isinstance(by_prompt, Tensor)
    everywhere = by_prompt[:, None].expand(-1, lens.n_layers, -1)
    method = at_best_layer(lens, shots, template, everywhere.mean(0), 1, leave_one_out(everywhere))
    return replace(method, settings={**method.settings, "heads": chosen})
