"""What a vector holds, by layer and segment, and how its search went."""

from typing import Any, Literal

import pandas as pd

import dyvec_tl as dv
from dyvec_tl.checks import check_choice
from dyvec_tl.methods.steering import swap_or_itself
from interp.analyses.positions import (
    EFFECT,
    GATE,
    Map,
    Mapped,
    labelled,
    latents_of,
    mask_of,
    plain,
    segment_norms,
)

Kind = Literal["effects", "mask", "probs", "norms"]

_WHY = {
    "effects": "only a fit measures them, and an edit drops them. Use attribution_map",
    "probs": "no search made it",
    "norms": "it holds no latents",
}


def position_map(vector: Mapped, kind: Kind = "mask") -> Map:
    """Return one number for each (layer, segment) position of a vector or a circuit.

    A sum's mask is each position's largest gate. Its latents are its edits', each times its beta.

    Args:
        kind: ``"mask"`` for the gates, ``"effects"`` for the effects that its fit measured,
            ``"probs"`` for the search's probabilities or a circuit's scores, or ``"norms"`` for the
            length of each segment of the latents.
    """
    check_choice("kind", kind, Kind)
    maps = _maps(swap_or_itself(vector))
    if kind not in maps:
        raise ValueError(f"This {type(vector).__name__} has no {kind!r} map, since {_WHY[kind]}.")
    return maps[kind]


def layer_totals(vector: Mapped) -> pd.DataFrame:
    """Each map that it has, summed over each layer. ``positions`` counts the gates above 0."""
    maps = _maps(swap_or_itself(vector))
    totals = {kind: values.sum(1).tolist() for kind, values in maps.items()}
    counts = maps["mask"].count_nonzero(1).tolist()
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


def _maps(vector: Mapped) -> dict[str, Map]:
    """Each kind of map that it has."""
    maps = {"mask": labelled(mask_of(vector), GATE, vector)}
    if (probs := getattr(vector, "probs", None)) is not None:
        label = "score" if isinstance(vector, dv.MaskedICL) else "probability"
        maps["probs"] = labelled(plain(probs), label, vector)
    if isinstance(vector, dv.Intervention):
        norms = segment_norms(latents_of(vector), vector.segments)
        maps["norms"] = labelled(norms, "latent norm", vector)
        if vector.effects is not None:
            maps["effects"] = labelled(plain(vector.effects), EFFECT, vector)
    return maps
