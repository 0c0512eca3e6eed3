"""What a vector adds to an activation, as a term of its own in a decomposition."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

import dyvec_tl as dv
from interp.analyses.positions import check, site_of, sites_of


@torch.no_grad()
def own_term(
    model: Any,
    vector: dv.Intervention,
    tokens: Int[Tensor, "batch pos"],
    *,
    site: str | None = None,
    tokenizer: Any = None,
) -> Float[Tensor, "layer batch pos d"]:
    """The displacement at the vector's site, in a run on unpadded ``tokens`` under ``apply``.

    A SAR vector edits attention's output after the heads are summed. So the heads' results, as
    TransformerLens's ``stack_head_results`` gives them, add up to ``attn_out`` only with this term
    and the bias.

    Args:
        site: Which of a sum's sites. All its edits are applied either way.
    """
    adapter = dv.adapt(model, tokenizer)
    check(vector, adapter)
    site = site_of(vector) if site is None else site
    if site not in sites_of(vector):
        raise ValueError(f"The intervention has no edit at {site!r}.")
    if not isinstance(tokens, Tensor) or tokens.ndim != 2:
        raise ValueError("tokens must be a [batch, pos] tensor, as vector.tokens gives.")
    # Hooks run in the order in which they are added.
    with (
        recording(adapter, site) as before,
        vector.apply(adapter),
        recording(adapter, site) as after,
    ):
        run(adapter, tokens)
    return torch.stack(after) - torch.stack(before)


@contextmanager
def recording(adapter: dv.Adapter, site: str) -> Iterator[list[Float[Tensor, "batch pos d"]]]:
    """Collect each layer's activation in one pass."""
    seen: list[Tensor] = []

    def keep(_: int, act: Tensor) -> None:
        seen.append(act.to(adapter.device, torch.float32, copy=True))

    with adapter.hooks(site, keep):
        yield seen


def run(adapter: dv.Adapter, tokens: Int[Tensor, "batch pos"]) -> None:
    """A pass for its hooks alone, which unembeds only one token."""
    adapter.run(tokens.to(adapter.device), torch.tensor([0]))
