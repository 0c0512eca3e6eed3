"""AHA against SAR: attention's heads, before and after the output projection."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from einops import einsum, reduce
from jaxtyping import Float
from torch import Tensor

import dyvec_tl as dv


@dataclass(frozen=True, eq=False, repr=False)
class SiteComparison:
    """A vector and its result at each site, under ``"sar"`` and ``"aha"``, and ``head_spread``."""

    vectors: dict[str, dv.DyVec]
    results: dict[str, dv.Evaluation]
    spread: Float[Tensor, "layer head segment"]

    def to_frame(self) -> pd.DataFrame:
        """The two accuracies and their paired difference, each with its 95% interval."""
        rows = {site: (r.accuracy, *r.interval) for site, r in self.results.items()}
        difference = self.results["sar"].minus(self.results["aha"])
        rows["sar - aha"] = (difference.value, *difference.interval)
        return pd.DataFrame.from_dict(rows, "index", columns=["accuracy", "low", "high"])

    def __repr__(self) -> str:
        return repr(self.to_frame().round(3))

    def _repr_html_(self) -> str:
        return self.to_frame().round(3).to_html()


def compare_sites(
    model: Any, shots: Sequence[Sequence[str]], rows: Sequence[Sequence[str]], **options: Any
) -> SiteComparison:
    """Fit at both sites on the same shots, with ``fit``'s options, and score both on ``rows``."""
    vectors = {
        "sar": dv.fit(model, shots, "sar", **options),
        "aha": dv.fit(model, shots, "aha", **options),
    }
    spread = head_spread(model, vectors["aha"].latents, vectors["sar"].segments)
    return SiteComparison(vectors, dv.evaluate_each(model, vectors, rows), spread)


@torch.no_grad()
def head_spread(
    model: Any, heads: Float[Tensor, "layer d"], segments: int
) -> Float[Tensor, "layer head segment"]:
    """The share of each head's squared output that ``W_O`` puts in each SAR segment."""
    if segments < 1 or model.cfg.d_model % segments:
        raise ValueError(f"segments={segments} doesn't divide the width, {model.cfg.d_model}.")
    layers = []
    for block, z in zip(model.blocks, heads, strict=True):
        weights = block.attn.W_O.float().cpu()
        written = einsum(z.cpu().view(weights.shape[:2]), weights, "head x, head x d -> head d")
        energy = reduce(written**2, "head (segment width) -> head segment", "sum", segment=segments)
        layers.append((energy / energy.sum(-1, keepdim=True)).nan_to_num())
    return torch.stack(layers)
