"""What each position does to the loss."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

import dyvec_tl as dv


@torch.no_grad()
def knockout_map(
    model: Any,
    vector: dv.DyVec,
    rows: Sequence[Sequence[str]] | None = None,
    *,
    mode: Literal["removed", "alone"] = "removed",
) -> Float[Tensor, "layer segment"]:
    """The change in cross-entropy on ``rows``, or else the shots, that each position causes.

    ``"removed"`` takes it out of the vector, so a rise means that it is needed. ``"alone"`` injects
    only it, in full, so a fall from the zero-shot loss means that it helps by itself.
    """
    if mode not in ("removed", "alone"):
        raise ValueError(f"mode={mode!r} is unknown; choose 'removed' or 'alone'.")
    vector.check(model)
    scorer = dv.MaskScorer(
        model,
        vector.shots if rows is None else rows,
        vector.latents,
        vector.site,
        template=vector.template,
        labels=vector.labels,
        steer=vector.steer,
    )
    base = vector.mask.flatten() if mode == "removed" else torch.zeros(vector.mask.numel())
    value = float(mode == "alone")

    def losses(masks: Tensor) -> Tensor:
        return scorer(masks.view(-1, *vector.mask.shape), vector.alpha, vector.beta).cpu()

    changes, before = torch.zeros_like(base), losses(base)
    for positions in (base != value).nonzero().split(scorer.batch_size):
        masks = base.repeat(len(positions), 1).scatter(1, positions, value)
        changes[positions[:, 0]] = losses(masks) - before
    return changes.view_as(vector.mask)
