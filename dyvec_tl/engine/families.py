"""Our own forward pass through one block, for each family of models.

Each takes the tokens as one list, ``[token, d_model]``, with no padding. ``heads`` comes before
attention, and a family's function after it, from the heads' outputs ``z`` to the block's.
"""

from collections.abc import Callable, Mapping

import torch
from einops import rearrange
from torch import Tensor

from dyvec_tl.models.products import suits_onednn
from dyvec_tl.models.sites import Site
from dyvec_tl.models.weights import Block, Layer, Linear, Weights

Visits = Mapping[Site, Callable[[Tensor], Tensor]]

SITES = ("aha", "sar", "mlp", "block")
"""The sites that the blocks visit. Any other is served by the cached back end."""


def heads(model: Weights, block: Block, x: Tensor, angles: tuple[Tensor, ...]) -> Tensor:
    """The queries, keys and values, side by side, as ``[token, head, d_head]``."""
    normed = block.attention_norm(x)
    parts = [projection(normed).unflatten(-1, (-1, model.d_head)) for projection in block.qkv]
    together = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
    if model.family == "neox" and len(parts) == 1:
        together = rearrange(together, "token (head qkv) d -> token (qkv head) d", qkv=3)
    if block.head_norms:
        *matched, values = together.split(model.head_counts, dim=1)
        pairs = zip(block.head_norms, matched, strict=True)
        together = torch.cat([*(norm(part) for norm, part in pairs), values], dim=1)
    if not angles:
        return together
    cos, sin = (part[: len(x)] for part in angles)
    if (width := cos.shape[-1]) == model.d_head:
        return _turned(together, cos, sin)
    return torch.cat([_turned(together[..., :width], cos, sin), together[..., width:]], dim=-1)


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


def spread_angles(model: Weights, positions: Tensor) -> tuple[Tensor, ...]:
    """Any rotary cosines and sines, for ``heads``. The values' heads are turned by nothing."""
    if model.rotation is None:
        return ()
    cos, sin = (part[:, None].to(model.embedding.dtype) for part in model.rotation(positions))
    low, high = sin.chunk(2, dim=-1)
    heads = torch.arange(model.n_heads + 2 * model.n_key_heads, device=cos.device)
    turns = (heads < model.n_heads + model.n_key_heads)[:, None]
    return cos.where(turns, 1), torch.cat([-low, high], dim=-1).where(turns, 0)


def gpt2(model: Weights, block: Block, x: Tensor, z: Tensor, visits: Visits) -> Tensor:
    x = _join(x, block.out, _visit(visits, "aha", z), visits.get("sar"))
    hidden = model.activation(block.up[0](block.mlp_norm(x)))
    return _visit(visits, "block", _join(x, block.down, hidden, visits.get("mlp")))


def llama(model: Weights, block: Block, x: Tensor, z: Tensor, visits: Visits) -> Tensor:
    x = _join(x, block.out, _visit(visits, "aha", z), visits.get("sar"))
    normed = block.mlp_norm(x)
    gate, up = (projection(normed) for projection in block.up)
    hidden = model.activation(gate) * up
    return _visit(visits, "block", _join(x, block.down, hidden, visits.get("mlp")))


def neox(model: Weights, block: Block, x: Tensor, z: Tensor, visits: Visits) -> Tensor:
    """Attention and the MLP both read the block's input."""
    hidden = model.activation(block.up[0](block.mlp_norm(x)))
    x = _join(x, block.out, _visit(visits, "aha", z), visits.get("sar"))
    return _visit(visits, "block", _join(x, block.down, hidden, visits.get("mlp")))


def _visit(visits: Visits, site: Site, act: Tensor) -> Tensor:
    return visits[site](act) if site in visits else act


def _join(x: Tensor, projection: Linear, inner: Tensor, visit: Layer | None) -> Tensor:
    """Add a sublayer's output to the stream, in one operation if nothing comes between."""
    if visit is None and projection.bias is None and not suits_onednn(inner, projection.weight):
        return torch.addmm(x, inner, projection.weight.T)
    return x + (visit(projection(inner)) if visit else projection(inner))


BLOCKS = {"gpt2": gpt2, "llama": llama, "neox": neox}
