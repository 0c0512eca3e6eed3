"""A value for each position, as a vector holds it or as a model gives it, and how a search went."""

from dataclasses import replace
from typing import Any, Literal

import pandas as pd
import torch

import dyvec_tl as dv
from dyvec_tl.checks import check_choice
from dyvec_tl.methods.steering import swap_or_itself
from dyvec_tl.search.effects import integrated_gradients
from interp.analyses.arms import Steered, TestRows, rows_or_shots, scorer_for
from interp.analyses.positions import (
    EFFECT,
    GATE,
    Map,
    Mapped,
    as_method,
    labelled,
    latents_of,
    mask_of,
    plain,
    segment_norms,
)

Kind = Literal["effects", "mask", "probs", "norms"]

_AT_ONCE = 256  # Knockouts. Each holds a mask, and a fine map has thousands of positions.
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
