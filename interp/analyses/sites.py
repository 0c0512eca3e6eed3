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
from interp.analyses.positions import latents_of, plain


@dataclass(frozen=True, eq=False, repr=False)
class SiteComparison:
    """The result of ``compare_sites``.

    Attributes:
        vectors: The vector at each site, under ``"sar"`` and ``"aha"``.
        results: Each vector's ``Evaluation``.
        spread: What ``head_spread`` gives for the AHA vector.
    """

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
    model: Any,
    shots: Sequence[Sequence[str]],
    rows: Sequence[Sequence[str]],
    *,
    tokenizer: Any = None,
    **options: Any,
) -> SiteComparison:
    """Fit a vector at SAR and one at AHA on the same shots, and score both on ``rows``.

    Args:
        options: Passed to ``fit``.
    """
    if "site" in options:
        raise ValueError("compare_sites fits at both 'sar' and 'aha', so it takes no site.")
    adapter = dv.adapt(model, tokenizer)
    vectors = {site: dv.fit(adapter, shots, site, **options) for site in ("sar", "aha")}
    spread = head_spread(adapter, vectors["aha"].latents, vectors["sar"].segments)
    return SiteComparison(vectors, dv.evaluate_each(adapter, vectors, rows), spread)


@torch.no_grad()
def head_spread(
    model: Any,
    heads: Float[Tensor, "layer d"] | dv.Intervention,
    segments: int,
    *,
    tokenizer: Any = None,
) -> Float[Tensor, "layer head segment"]:
    """The share of each head's squared output that ``W_O`` puts in each SAR segment.

    Args:
        heads: Latents at the ``"aha"`` site, or an intervention that has them.
        segments: How many segments SAR is cut into.
    """
    adapter = dv.adapt(model, tokenizer)
    if segments < 1 or adapter.d_model % segments:
        raise ValueError(f"segments={segments} doesn't divide the width, {adapter.d_model}.")
    if isinstance(heads, dv.Intervention):
        heads.check(adapter)
        heads = latents_of(heads.at("aha"))
    if heads.shape != (shape := (adapter.n_layers, adapter.width("aha"))):
        raise ValueError(f"heads has shape {list(heads.shape)}, but must be {list(shape)}.")
    layers = []
    for layer, z in enumerate(plain(heads)):
        weights = plain(adapter.output_weights(layer))
        written = einsum(z.view(weights.shape[:2]), weights, "head x, head x d -> head d")
        energy = reduce(written**2, "head (segment width) -> head segment", "sum", segment=segments)
        layers.append((energy / energy.sum(-1, keepdim=True)).nan_to_num())
    return torch.stack(layers)
