"""Attribution by integrated gradients over the gates (EAP-IG; Hanna et al., 2024)."""

from typing import Any

import torch

import dyvec_tl as dv
from dyvec_tl.checks import check_count
from interp.analyses.arms import Rows, Steered, rows_or_shots, scorer_for
from interp.analyses.positions import Map, check, labelled, mask_of


@torch.inference_mode(False)
@torch.enable_grad()
def attribution_map(
    model: Any,
    vector: Steered,
    rows: Rows | None = None,
    *,
    steps: int = 5,
    tokenizer: Any = None,
) -> Map:
    """Estimate how many nats each position takes off the cross-entropy.

    The method is integrated gradients, as all the gates rise from 0 to the vector's own. A position
    that helps scores above 0, as in ``knockout_map``, and one outside the mask scores 0. The scores
    add up to the whole fall in loss, more nearly with more ``steps``.

    Args:
        rows: The default is the vector's shots.
        steps: How many gradients to average, at midpoints on the way from no gates to all.
    """
    check_count("steps", steps)
    adapter = dv.adapt(model, tokenizer)
    check(vector, adapter, takes_readers=True)
    mask = mask_of(vector)
    scorer = scorer_for(adapter, vector, rows_or_shots(vector, rows))
    scores = torch.zeros_like(mask)
    for step in range(steps):
        gates = torch.full_like(mask, (step + 0.5) / steps, requires_grad=True)
        (gradient,) = torch.autograd.grad(scorer([vector.gated(gates)]).mean(), gates)
        scores -= gradient / steps
    return labelled(scores, "fall in loss (nats)", vector)
