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


def heads(model: Weights, block: Block, x: Tensor, angles: tuple[Tensor, ...]) -> list[Tensor]:
    """The queries, keys and values. ``angles`` are the rotary cosines and sines, if any."""
    normed = block.attention_norm(x)
    parts = [projection(normed).unflatten(-1, (-1, model.d_head)) for projection in block.qkv]
    if len(parts) == 1:
        grouped = (parts[0].shape[1] - model.n_heads) // 2
        parts = parts[0].split([model.n_heads, grouped, grouped], dim=1)
    queries, keys, values = parts
    if block.head_norms:
        queries, keys = block.head_norms[0](queries), block.head_norms[1](keys)
    if angles:
        queries, keys = _rotate(queries, *angles), _rotate(keys, *angles)
    return [queries, keys, values]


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


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.addcmul(x * cos[: len(x)], torch.cat([-second, first], dim=-1), sin[: len(x)])
