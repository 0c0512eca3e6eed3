"""Choosing the layer at which a Task Vector or a Function Vector goes in."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.errors import NotApplicableError
from dyvec_tl.evaluation.evaluate import score_methods
from dyvec_tl.evaluation.scorer import MaskScorer
from dyvec_tl.methods.intervention import Intervention
from dyvec_tl.models import Adapter, Model, adapt
from dyvec_tl.tasks.examples import Pairs, Shots, as_examples


@torch.no_grad()
def at_best_layer(
    adapter: Adapter,
    vector: Intervention,
    shots: Shots,
    scored_with: Float[Tensor, "shot layer d"],
    **settings: Any,
) -> Intervention:
    """The vector at the one block where ``scored_with`` gives the shots the lowest loss.

    On classification that is the cross-entropy among the labels. Over the whole vocabulary the
    last layer would win, by copying one label and so making all the labels likely.
    """
    layers = torch.eye(adapter.n_layers)[..., None]
    score = partial(MaskScorer, adapter, site="block", template=vector.template)
    if labels := shots.labels:
        rows = Shots([(shot.input, label) for shot in shots for label in labels], labels)
        latents = scored_with.repeat_interleave(len(labels), 0)
        scores = score(rows, latents).log_probs(layers, vector.alpha, 1).cpu()
        among = scores.unflatten(1, (len(shots), -1)).log_softmax(-1)
        losses = -among[:, range(len(shots)), [labels.index(s.output) for s in shots]].mean(1)
    else:
        losses = score(shots, scored_with)(layers, vector.alpha, 1)
    if not losses.isfinite().any():
        raise ValueError(f"No layer's loss is finite in {adapter.dtype}. Try bfloat16 or float32.")
    return _at_layer(vector, int(losses.nan_to_num(torch.inf).argmin()), **settings)


def oracle(
    model: Model, method: Intervention, rows: Pairs, *, tokenizer: Any = None
) -> Intervention:
    """The same method, at the layer that is best on ``rows``, as in the paper's Appendix C.

    Its accuracy on those rows is an upper bound, not an estimate.

    Args:
        method: A Task Vector or a Function Vector.
    """
    if not isinstance(method, Intervention) or "layer" not in method.settings:
        raise NotApplicableError("Only a Task Vector or a Function Vector has a layer to choose.")
    layers = {layer: _at_layer(method, layer, oracle=True) for layer in range(len(method.mask))}
    results = score_methods(
        adapt(model, tokenizer), layers, as_examples(rows), stop_when_wrong=True
    )
    return layers[max(results, key=lambda layer: results[layer].accuracy)]


def _at_layer(vector: Intervention, layer: int, **settings: Any) -> Intervention:
    """It keeps every layer's latent, and its mask picks one."""
    (edit,) = vector.edits
    mask = torch.eye(len(edit.mask))[layer, :, None]
    edits = [replace(edit, mask=mask, latents=edit.latents.cpu())]
    settings = {**vector.settings, "layer": layer, **settings}
    return vector._copy(edits, settings=settings)
