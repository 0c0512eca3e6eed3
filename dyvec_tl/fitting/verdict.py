"""What a fit measures of its new vector: its effects, and how it does against ICL."""

import warnings
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.errors import NoGradientError
from dyvec_tl.evaluation.evaluate import score_methods
from dyvec_tl.evaluation.intervals import paired_difference
from dyvec_tl.evaluation.methods import Prompted
from dyvec_tl.fitting.batches import Batch, HeldOut
from dyvec_tl.fitting.queries import is_copied
from dyvec_tl.methods.dyvec import DyVec, describe_held_out
from dyvec_tl.models import Adapter
from dyvec_tl.search.effects import integrated_gradients

_FAR = 0.1
_EFFECT_STEPS = 5


def effects_of(
    mask: Float[Tensor, "layer segment"], run: int, shots: Batch
) -> Float[Tensor, "layer segment"] | None:
    """Each position's share of the fall in the shots' loss, or ``None`` with no gradients."""
    runs = torch.full((_EFFECT_STEPS,), run, device=mask.device)

    def loss(masks: Float[Tensor, "step layer segment"]) -> Tensor:
        return shots.losses(masks, runs).mean(-1).sum()

    try:
        effects = integrated_gradients(loss, mask.float(), _EFFECT_STEPS, at_once=True)
    except (NoGradientError, RuntimeError):
        with torch.no_grad():  # An error that has nothing to do with gradients is raised here too.
            shots.losses(mask[None].float(), runs[:1])
        return None
    is_measured = effects.isfinite().all() and (effects.any() or not mask.any())
    return effects.cpu() if is_measured else None


def against_icl(adapter: Adapter, vector: DyVec, held: HeldOut) -> dict[str, Any] | None:
    """Both accuracies, as plain data. Rows that ICL answered are all right for it.

    A row to which ICL wrongly gave back the input isn't counted, since a vector that does nothing
    but copy would get it right. If every row is one of those, there is no figure.
    """
    rows = [row for row in held.rows if held.are_labelled or not is_copied(row, held.prompt)]
    if not rows:
        return None
    methods: dict[str, Any] = {"vector": vector}
    if held.are_labelled:
        methods["icl"] = Prompted(vector.template, vector.labels, tuple(held.prompt))
    results = score_methods(adapter, methods, rows, stop_when_wrong=not held.are_sampled)
    icl = results["icl"].correct if held.are_labelled else [True] * len(rows)
    gap = paired_difference(results["vector"].correct, icl)
    answers = results["vector"].predictions if held.are_sampled else []
    return {
        "rows": len(rows),
        "copied": len(held.rows) - len(rows),
        "labelled": held.are_labelled,
        "model_written": held.are_sampled,
        "accuracy": results["vector"].accuracy,
        "icl_accuracy": sum(icl) / len(icl),
        "is_far_behind": bool(gap.value <= -_FAR and gap.interval[1] < 0),
        # The user's own rows stay out of the vector's file.
        "queries": [
            {"input": row.input, "icl": row.output, "vector": answer}
            for row, answer in zip(rows, answers, strict=False)
        ],
    }


def warn_if_far_behind(vector: DyVec) -> None:
    if not (found := vector.search.get("held_out")) or not found["is_far_behind"]:
        return
    remedy = "More labelled rows may help, as train= (--train); so may more steps."
    if found["model_written"]:
        remedy = (
            "Such queries can be unlike real ones, so read them in "
            "vector.search['held_out']['queries'] (dyvec inspect), and evaluate on real rows. "
        ) + remedy
    message = f"The vector is far behind ICL: {describe_held_out(found)}. {remedy}"
    warnings.warn(message, stacklevel=4)
