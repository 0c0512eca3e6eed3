"""What a vector holds, by layer and segment, and how its search went."""

from typing import Literal

import pandas as pd
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

import dyvec_tl as dv

Kind = Literal["mask", "probs", "norms"]


def position_map(vector: dv.Intervention, kind: Kind = "mask") -> Float[Tensor, "layer segment"]:
    """The mask, the search's probabilities, or the length of each segment of the latents."""
    if kind == "norms":
        pattern = "layer (segment width) -> layer segment width"
        return rearrange(vector.latents, pattern, segment=vector.segments).norm(dim=-1)
    if kind not in ("mask", "probs"):
        raise ValueError(f"kind={kind!r} is unknown; choose 'mask', 'probs' or 'norms'.")
    return getattr(vector, kind).clone()


def layer_totals(vector: dv.DyVec) -> pd.DataFrame:
    """Each map summed over its segments, with a row for each layer."""
    kinds: tuple[Kind, ...] = ("mask", "probs", "norms")
    totals = {kind: position_map(vector, kind).sum(1).tolist() for kind in kinds}
    return pd.DataFrame(totals).rename_axis("layer")


def search_curves(vector: dv.DyVec) -> pd.DataFrame:
    """The training loss and the mask's size at each step, for each strategy."""
    rows = [
        (curve.alpha, curve.beta, step, loss, size)
        for curve in vector.history
        for step, (loss, size) in enumerate(zip(curve.losses, curve.sizes, strict=True))
    ]
    return pd.DataFrame(rows, columns=["alpha", "beta", "step", "loss", "size"])
