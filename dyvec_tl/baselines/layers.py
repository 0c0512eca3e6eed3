"""Choosing the layer at which a Task Vector or a Function Vector goes in."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.answering import Prompted
from dyvec_tl.evaluation import evaluate_each
from dyvec_tl.injection import Injection
from dyvec_tl.models import Lens, Model
from dyvec_tl.prompts import Template
from dyvec_tl.scoring import MaskScorer
from dyvec_tl.tasks.examples import Pairs, Shots


@torch.no_grad()
def at_best_layer(
    lens: Lens,
    shots: Shots,
    template: Template | None,
    latents: Float[Tensor, "layer d"],
    alpha: float,
    scored_with: Float[Tensor, "*shot layer d"],
) -> Prompted:
    """Inject at the block where ``scored_with`` gives the shots the lowest cross-entropy."""
    one_layer = torch.eye(lens.n_layers)[..., None]
    losses = MaskScorer(lens, shots, scored_with, "block", template=template)(one_layer, alpha, 1)
    candidates = Injection.of("block", one_layer, latents, alpha, 1)
    method = Prompted(template or Template(), shots.labels, candidates=candidates)
    return _at_layer(method, int(losses.argmin()))


def oracle(model: Model, method: Prompted, rows: Pairs) -> Prompted:
    """The same method, at the layer that is best on ``rows``, as in the paper's Appendix C.

    Its accuracy on those rows is an upper bound, not an estimate.
    """
    if getattr(method, "candidates", None) is None:
        raise ValueError("Only a Task Vector or a Function Vector has a layer to choose.")
    layers = {layer: _at_layer(method, layer) for layer in range(len(method.candidates or ()))}
    results = evaluate_each(model, layers, rows)
    best = layers[max(results, key=lambda layer: results[layer].accuracy)]
    return replace(best, settings={**best.settings, "oracle": True})


def _at_layer(method: Prompted, layer: int) -> Prompted:
    assert method.candidates is not None
    injection = method.candidates[layer : layer + 1]
    return replace(method, injection=injection, settings={**method.settings, "layer": layer})
