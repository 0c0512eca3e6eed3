"""AHA against SAR: attention's heads, before and after the output projection."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from einops import einsum, reduce
from jaxtyping import Float
from torch import Tensor

import dyvec_tl as dv
from dyvec_tl.models.heads import Heads
from interp.analyses import arms
from interp.analyses.heads import head_mask
from interp.analyses.overlaps import shares_of
from interp.analyses.positions import Map, as_vector, effects_of, latents_of, plain

_FEW = 0.05  # ``concentration`` is the share of the effects in this share of the columns.


@dataclass(frozen=True, eq=False, repr=False)
class SiteComparison:
    """The result of ``compare_sites``.

    Attributes:
        vectors: The vector at each site, under ``"sar"`` and ``"aha"``.
        results: Each vector's ``Evaluation``.
        spread: What ``head_spread`` gives for the AHA vector.
        circuit: 1 for each head of the circuit, if one was given.
    """

    vectors: dict[str, dv.DyVec]
    results: dict[str, dv.Evaluation]
    spread: Float[Tensor, "layer head segment"]
    circuit: Map | None = None

    def to_frame(self) -> pd.DataFrame:
        """The two accuracies and their paired difference, each with its 95% interval.

        ``concentration`` is the share of a vector's effects above 0 that its strongest twentieth
        of the columns holds. ``in_circuit`` is the share that a circuit's heads hold, at AHA.
        """
        rows = {site: (r.accuracy, *r.interval) for site, r in self.results.items()}
        difference = self.results["sar"].minus(self.results["aha"])
        rows["sar - aha"] = (difference.value, *difference.interval)
        table = pd.DataFrame.from_dict(rows, "index", columns=["accuracy", "low", "high"])
        table["concentration"] = math.nan
        for site, shares in self.shares().items():
            strongest = shares.flatten().topk(math.ceil(_FEW * shares.numel())).values
            table.loc[site, "concentration"] = float(strongest.sum())
            if site == "aha" and self.circuit is not None and shares.shape == self.circuit.shape:
                table.loc[site, "in_circuit"] = float((shares * self.circuit).sum())
        return table

    def shares(self) -> dict[str, Map]:
        """Each column's share of the effects above 0, at each site whose vector has such."""
        each = {site: effects_of(vector) for site, vector in self.vectors.items()}
        return {site: shares_of(x) for site, x in each.items() if x is not None and x.max() > 0}

    def __repr__(self) -> str:
        return self.to_frame().round(3).to_string(na_rep="")

    def _repr_html_(self) -> str:
        return self.to_frame().round(3).to_html(na_rep="")


def compare_sites(
    model: Any,
    shots: arms.Rows,
    rows: arms.TestRows,
    *,
    circuit: Heads | None = None,
    tokenizer: Any = None,
    **options: Any,
) -> SiteComparison:
    """Fit a vector at SAR and one at AHA on the same shots, and score both on ``rows``.

    Args:
        circuit: A circuit, or any heads, to set beside the effects at AHA.
        options: Passed to ``fit``.
    """
    if "site" in options:
        raise ValueError("compare_sites fits at both 'sar' and 'aha', so it takes no site.")
    adapter = dv.adapt(model, tokenizer)
    heads = None if circuit is None else head_mask(circuit, (adapter.n_layers, adapter.n_heads))
    shots = dv.Shots(shots)
    vectors = {site: dv.fit(adapter, shots, site, **options) for site in ("sar", "aha")}
    spread = head_spread(adapter, vectors["aha"].latents, vectors["sar"].segments)
    return SiteComparison(vectors, dv.evaluate_each(adapter, vectors, rows), spread, heads)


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
        heads = latents_of(as_vector(heads, adapter).at("aha"))
    if heads.shape != (shape := (adapter.n_layers, adapter.width("aha"))):
        raise ValueError(f"heads has shape {list(heads.shape)}, but must be {list(shape)}.")
    layers = []
    for layer, z in enumerate(plain(heads)):
        weights = plain(adapter.output_weights(layer))
        written = einsum(z.view(weights.shape[:2]), weights, "head x, head x d -> head d")
        energy = reduce(written**2, "head (segment width) -> head segment", "sum", segment=segments)
        layers.append((energy / energy.sum(-1, keepdim=True)).nan_to_num())
    return torch.stack(layers)
