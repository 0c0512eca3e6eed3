"""What each position does to the loss."""

from dataclasses import replace
from typing import Any, Literal

import torch

import dyvec_tl as dv
from interp.analyses.arms import Rows, Steered, rows_or_shots, scorer_for
from interp.analyses.positions import Map, check, labelled, mask_of

_AT_ONCE = 256  # Each holds a mask, and a fine map has thousands of positions.


@torch.no_grad()
def knockout_map(
    model: Any,
    vector: Steered,
    rows: Rows | None = None,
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
    if mode not in ("removed", "alone"):
        raise ValueError(f"mode={mode!r} is unknown; choose 'removed' or 'alone'.")
    adapter = dv.adapt(model, tokenizer)
    check(vector, adapter, takes_readers=True)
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
