"""What each position does to the loss: by integrated gradients, and by knockouts."""

from dataclasses import replace
from typing import Any, Literal

import torch

import dyvec_tl as dv
from dyvec_tl.checks import check_choice
from dyvec_tl.search.effects import integrated_gradients
from interp.analyses.arms import Steered, TestRows, rows_or_shots, scorer_for
from interp.analyses.positions import Map, as_method, labelled, mask_of

_AT_ONCE = 256  # Each holds a mask, and a fine map has thousands of positions.


@torch.inference_mode(False)
def attribution_map(
    model: Any,
    vector: Steered,
    rows: TestRows | None = None,
    *,
    steps: int = 5,
    tokenizer: Any = None,
) -> Map:
    """Estimate how many nats each position takes off the cross-entropy.

    The method is integrated gradients, as all the gates rise from 0 to the vector's own (EAP-IG;
    Hanna et al., 2024). A position that helps scores above 0, as in ``knockout_map``, and one
    outside the mask scores 0. The scores add up to the whole fall in loss, more nearly with more
    ``steps``.

    Args:
        rows: The default is the vector's shots.
        steps: How many gradients to average, at midpoints on the way from no gates to all.
    """
    adapter = dv.adapt(model, tokenizer)
    vector = as_method(vector, adapter)
    ones = torch.ones_like(mask_of(vector))
    scorer = scorer_for(adapter, vector, rows_or_shots(vector, rows))
    scores = integrated_gradients(lambda gates: scorer([vector.gated(gates)]).mean(), ones, steps)
    return labelled(scores, "fall in loss (nats)", vector)


@torch.no_grad()
def knockout_map(
    model: Any,
    vector: Steered,
    rows: TestRows | None = None,
    *,
    mode: Literal["removed", "alone"] = "removed",
    tokenizer: Any = None,
) -> Map:
    """Measure the change in cross-entropy that each position causes.

    Args:
        rows: The default is the vector's shots, which the mask was fitted to.
        mode: ``"removed"`` takes the position out of the vector, so a rise in loss means that it is
            needed. A position outside the mask gets 0, and ``plot_map(changes, within=vector)``
            hatches those. ``"alone"`` injects only that position, in full, so a fall from the
            zero-shot loss means that it helps by itself.
    """
    check_choice("mode", mode, Literal["removed", "alone"])
    adapter = dv.adapt(model, tokenizer)
    vector = as_method(vector, adapter)
    mask = mask_of(vector)
    scorer = scorer_for(adapter, vector, rows_or_shots(vector, rows))

    def changed(position: int) -> Steered:
        only = torch.zeros_like(mask)
        only.view(-1)[position] = 1
        if mode == "removed":
            return vector.gated(1 - only)
        return vector.with_edits(replace(edit, mask=only) for edit in vector.edits)

    before = scorer([vector if mode == "removed" else vector.gated(0 * mask)]).mean().cpu()
    tested = mask.flatten().nonzero()[:, 0] if mode == "removed" else torch.arange(mask.numel())
    changes = torch.zeros(mask.numel())
    for positions in tested.split(_AT_ONCE):
        losses = scorer(list(map(changed, positions.tolist())))
        changes[positions] = losses.mean(1).cpu() - before
    return labelled(changes.view_as(mask), "change in loss (nats)", vector)
