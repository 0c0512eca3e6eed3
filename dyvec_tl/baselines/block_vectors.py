"""Task Vector and Function Vector, which each go into one block, and the choice of that block."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.edits.edit import split
from dyvec_tl.engine.store import StoreOption
from dyvec_tl.errors import NotApplicableError
from dyvec_tl.evaluation.evaluate import score_methods
from dyvec_tl.evaluation.scorer import MaskScorer
from dyvec_tl.methods.by_hand import intervention
from dyvec_tl.methods.intervention import Intervention
from dyvec_tl.methods.latents import extract_latents, leave_one_out, mean_latents, rotations
from dyvec_tl.models import Adapter, Model, adapt
from dyvec_tl.models.heads import head_pairs
from dyvec_tl.prompts import Template
from dyvec_tl.tasks.examples import Pairs, Shots, as_examples, shuffle_outputs


def task_vector(
    model: Model,
    shots: Pairs,
    *,
    eqr: bool = False,
    template: Template | None = None,
    store: StoreOption = True,
    tokenizer: Any = None,
) -> Intervention:
    """Overwrite one block's last-token output with its value after the demonstrations.

    This is Hendel et al.'s (2023) method. The value is the mean over the last two shots as dummy
    queries or, with ``eqr``, over them all (Table 6). No shot helps to choose the layer with a
    latent for which it was the query: late layers would win by holding its answer.
    """
    adapter, shots = adapt(model, tokenizer), Shots(shots)
    prompts = rotations(shots) if eqr else rotations(shots)[-2:]
    latents = extract_latents(
        adapter, shots, "block", template=template, prompts=prompts, store=store
    )
    vector = mean_latents(latents)
    not_queries = vector.expand(len(shots) - len(latents), -1, -1)
    everywhere = intervention(
        adapter, "block", None, vector, alpha=0, template=template, shots=shots
    )
    return at_best_layer(
        adapter, everywhere, shots, torch.cat([not_queries, leave_one_out(latents)])
    )


@torch.no_grad()
def indirect_effects(
    model: Model,
    shots: Pairs,
    head_means: Float[Tensor, "layer d"],
    *,
    template: Template | None = None,
    seed: int = 0,
    tokenizer: Any = None,
) -> Float[Tensor, "layer head"]:
    """Return each head's causal indirect effect (Todd et al., 2024).

    That is the mean gain in the answer's probability when the head alone is replaced by its mean,
    on rotations whose demonstrations have shuffled outputs.

    Args:
        head_means: The heads' mean outputs, as ``extract_latents(..., "aha").mean(0)`` gives them.
    """
    adapter, shots, rng = adapt(model, tokenizer), Shots(shots), random.Random(seed)
    corrupted = [shuffle_outputs(demonstrations, rng) for demonstrations, _ in rotations(shots)]
    scorer = MaskScorer(
        adapter, shots, head_means, "aha", template=template, demonstrations=corrupted
    )
    n = adapter.n_layers * adapter.n_heads
    each_head_then_none = torch.eye(n + 1)[:, :n].reshape(-1, adapter.n_layers, adapter.n_heads)
    probs = scorer.log_probs(each_head_then_none, alpha=0, beta=1).exp().mean(-1)
    return (probs[:-1] - probs[-1]).view(adapter.n_layers, adapter.n_heads)


def function_vector(
    model: Model,
    shots: Pairs,
    *,
    heads: int | Sequence[str | tuple[int, int]] | None = None,
    template: Template | None = None,
    seed: int = 0,
    store: StoreOption = True,
    tokenizer: Any = None,
) -> Intervention:
    """Add the summed mean outputs of the most effective heads to one block's output.

    Args:
        heads: How many to choose on the shots, or the heads' names or ``(layer, head)`` pairs. The
            default is Todd et al.'s number for a model of this size. They choose one set for all
            tasks, by the mean of ``indirect_effects`` over them.
    """
    if isinstance(heads, int) and heads < 1:
        raise ValueError(f"heads={heads} must be at least 1.")
    adapter, shots = adapt(model, tokenizer), Shots(shots)
    latents = extract_latents(adapter, shots, "aha", template=template, store=store)
    if heads is not None and not isinstance(heads, int):
        if not (chosen := head_pairs(heads, adapter.n_layers, adapter.n_heads)):
            raise ValueError("heads must list at least one head.")
    else:
        effects = indirect_effects(
            adapter, shots, mean_latents(latents), template=template, seed=seed
        )
        top = (
            effects.flatten()
            .argsort(descending=True, stable=True)[: heads or authors_count(adapter)]
            .tolist()
        )
        chosen = [divmod(index, adapter.n_heads) for index in top]
    z = split(latents, adapter.n_heads)
    weights = {layer: adapter.output_weights(layer).to(z) for layer in {n for n, _ in chosen}}
    outputs = torch.stack([z[:, layer, head] @ weights[layer][head] for layer, head in chosen])
    by_prompt = outputs.sum(0)[:, None].expand(-1, adapter.n_layers, -1)
    everywhere = intervention(
        adapter, "block", None, mean_latents(by_prompt), alpha=1, template=template, shots=shots
    )
    return at_best_layer(adapter, everywhere, shots, leave_one_out(by_prompt), heads=chosen)


def authors_count(adapter: Adapter) -> int:
    """Todd et al.'s number of heads: 10 for GPT-J, then 20 at 7B, 50 at 13B, 100 at 70B."""
    total = adapter.n_layers * adapter.n_heads
    return 10 if total < 1024 else 20 if total < 1600 else 50 if total < 5120 else 100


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
