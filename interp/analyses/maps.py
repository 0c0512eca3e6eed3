"""What a vector holds, by layer and segment, and how its search went."""

from operator import attrgetter
from typing import Any, Literal

import pandas as pd

import dyvec_tl as dv
from interp.analyses.positions import (
    Map,
    Mapped,
    labelled,
    latents_of,
    mask_of,
    plain,
    segment_norms,
)

Kind = Literal["mask", "probs", "norms"]


def position_map(vector: Mapped, kind: Kind = "mask") -> Map:
    """Return one number for each (layer, segment) position of a vector or a shared map.

    A sum's mask is each position's largest gate. Its latents are its edits', each times its beta.

    Args:
        kind: ``"mask"`` for the gates, ``"probs"`` for the search's probabilities, or ``"norms"``
            for the length of each segment of the latents.
    """
    if kind not in ("mask", "probs", "norms"):
        raise ValueError(f"kind={kind!r} is unknown; choose 'mask', 'probs' or 'norms'.")
    mask = mask_of(vector)
    if kind not in _kinds(vector):
        reason = "no search made it" if kind == "probs" else "it holds no latents"
        raise ValueError(f"This {type(vector).__name__} has no {kind!r} map, since {reason}.")
    if kind == "norms" and isinstance(vector, dv.Intervention):
        return labelled(segment_norms(latents_of(vector), vector.segments), "latent norm", vector)
    if kind == "probs":
        label = "score" if getattr(vector, "rest", None) == "rival" else "probability"
        return labelled(plain(attrgetter("probs")(vector)), label, vector)
    return labelled(mask, "mask", vector)


def layer_totals(vector: Mapped) -> pd.DataFrame:
    """Each map that it has, summed over each layer. ``positions`` counts the gates above 0."""
    totals = {kind: position_map(vector, kind).sum(1).tolist() for kind in _kinds(vector)}
    counts = mask_of(vector).count_nonzero(1).tolist()
    return pd.DataFrame(totals).assign(positions=counts).rename_axis("layer")


def search_curves(vector: Mapped) -> pd.DataFrame:
    """The training loss and the sum of the gates at each step, for each strategy.

    ``chosen`` marks the vector's strategy, and ``kept`` the step that its mask is from. The table
    is empty if no search made it.
    """
    rows = []
    kept_step = vector.search.get("chosen_step") if isinstance(vector, dv.DyVec) else None
    given: Any = vector
    for curve in getattr(vector, "history", ()):
        chosen = (curve.alpha, curve.beta) == (given.alpha, given.beta)
        for step, (loss, size) in enumerate(zip(curve.losses, curve.sizes, strict=True)):
            kept = chosen and step == kept_step
            rows.append((curve.alpha, curve.beta, step, loss, size, chosen, kept))
    return pd.DataFrame(rows, columns=["alpha", "beta", "step", "loss", "size", "chosen", "kept"])


def _kinds(vector: Mapped) -> tuple[Kind, ...]:
    if isinstance(vector, dv.SharedMap):
        return "mask", "probs"
    if isinstance(vector, dv.MaskedICL):
        return ("mask",) if vector.probs is None else ("mask", "probs")
    return ("mask", "probs", "norms") if isinstance(vector, dv.DyVec) else ("mask", "norms")
