"""Our own forward pass through one block, for each family of models.

Each takes the tokens as one list, ``[token, d_model]``, with no padding. ``heads`` comes before
attention, and a family's function after it, from the heads' outputs ``z`` to the block's.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from dyvec_tl.models.weights import Block, Weights
from dyvec_tl.sites import Site

Visit = Callable[[Site, Tensor], Tensor]

SITES = ("aha", "sar", "mlp", "block")
"""The sites that the blocks visit. Any other is served by the cached back end."""


def heads(model: Weights, block: Block, x: Tensor, angles: tuple[Tensor, ...]) -> Tensor:
    """The queries, keys and values, side by side, as ``[token, head, d_head]``.

    Args:
        angles: Any rotary cosines and sines. The first half of the sines are negated.
    """
    normed = block.attention_norm(x)
    parts = [projection(normed).unflatten(-1, (-1, model.d_head)) for projection in block.qkv]
    together = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
    grouped = (together.shape[1] - model.n_heads) // 2
    matched, values = together.split([model.n_heads + grouped, grouped], dim=1)
    if block.head_norms:
        pairs = zip(block.head_norms, matched.split([model.n_heads, grouped], dim=1), strict=True)
        matched = torch.cat([norm(part) for norm, part in pairs], dim=1)
    if angles:
        cos, sin = (part[: len(x)] for part in angles)
        matched = torch.addcmul(matched * cos, matched.roll(model.d_head // 2, -1), sin)
    return torch.cat([matched, values], dim=1) if angles or block.head_norms else together


def gpt2(model: Weights, block: Block, x: Tensor, z: Tensor, visit: Visit) -> Tensor:
    x = x + visit("sar", block.out(visit("aha", z)))
    hidden = model.activation(block.up[0](block.mlp_norm(x)))
    return visit("block", x + visit("mlp", block.down(hidden)))


def llama(model: Weights, block: Block, x: Tensor, z: Tensor, visit: Visit) -> Tensor:
    x = x + visit("sar", block.out(visit("aha", z)))
    normed = block.mlp_norm(x)
    parts = [projection(normed) for projection in block.up]
    gate, up = parts[0].chunk(2, dim=-1) if len(parts) == 1 else parts
    hidden = model.activation(gate) * up
    return visit("block", x + visit("mlp", block.down(hidden)))


BLOCKS = {"gpt2": gpt2, "llama": llama}
