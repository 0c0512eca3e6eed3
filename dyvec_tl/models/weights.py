"""A model's weights in one layout, for our own forward pass. They are views, and never copies."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional

from dyvec_tl.errors import UnsuitedError
from dyvec_tl.models.patching import ordinary
from dyvec_tl.models.products import linear

Layer = Callable[[Tensor], Tensor]
Rotation = Callable[[Int[Tensor, " token"]], tuple[Tensor, Tensor]]
"""From positions to their rotary cosines and sines, over the part of a head that turns."""

_TANH_GELU = partial(functional.gelu, approximate="tanh")
PLAIN_TENSORS = (Tensor, nn.Parameter)
_ACTIVATIONS: dict[str, Layer] = {
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "gelu": functional.gelu,
    "relu": functional.relu,
    "silu": functional.silu,
}
# How many rows of an unembedding to widen at once. On a CPU, they have to stay in its cache.
_WIDENED_ROWS, _WIDENED_CPU_ROWS = 8192, 512


@dataclass(frozen=True, eq=False)
class Linear:
    """``HookedTransformer`` keeps an axis for heads, so the outputs may be on two axes."""

    weight: Float[Tensor, "*out d_in"]
    bias: Float[Tensor, " *out"] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.flatten()
        return linear(x, self.weight.flatten(0, -2), bias)

    def in_float32(self, x: Tensor, outputs: Tensor | slice = slice(None)) -> Tensor:
        """These of the outputs, multiplied in float32 whatever the weights are in."""
        bias = None if self.bias is None else self.bias[outputs]
        return unembed_in_float32(x, self.weight[outputs], bias)


@dataclass(frozen=True, eq=False)
class Norm:
    is_centred: bool
    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self.is_centred:
            return functional.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)
        return functional.rms_norm(x, x.shape[-1:], self.weight, self.eps)


@dataclass(frozen=True, eq=False)
class Block:
    """One layer. ``qkv`` has a projection each or one for all. A gated MLP's ``up`` has two."""

    attention_norm: Norm
    qkv: tuple[Linear, ...]
    out: Linear
    mlp_norm: Norm
    up: tuple[Linear, ...]
    down: Linear
    head_norms: tuple[Norm, ...] = ()  # On the queries and on the keys.


@dataclass(frozen=True, eq=False)
class Weights:
    family: Literal["gpt2", "llama", "neox"]
    n_heads: int
    d_head: int
    activation: Layer
    embedding: Float[Tensor, "vocab d_model"]
    blocks: list[Block]
    final_norm: Norm
    unembedding: Linear
    positions: Float[Tensor, "pos d_model"] | None = None
    rotation: Rotation | None = None

    @cached_property
    def n_key_heads(self) -> int:
        width = sum(part.weight.shape[:-1].numel() for part in self.blocks[0].qkv)
        return (width // self.d_head - self.n_heads) // 2

    @property
    def head_counts(self) -> list[int]:
        """How many heads the queries, the keys and the values have."""
        return [self.n_heads, self.n_key_heads, self.n_key_heads]


def activation_named(name: Any) -> Layer:
    if name not in _ACTIVATIONS:
        raise UnsuitedError(f"its activation is {name}")
    return _ACTIVATIONS[name]


def detached(tensor: Any) -> Any:
    """A view of a weight that no gradient reaches. Anything but a plain tensor is refused."""
    if tensor is None:
        return None
    if type(tensor) not in PLAIN_TENSORS or not tensor.is_floating_point():
        raise UnsuitedError("its weights are quantised")
    return ordinary(tensor)


def unembed_in_float32(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Logits as large as gpt2's are half a unit apart in bfloat16, so labels would often tie."""
    states = states.float()
    if weight.dtype == torch.float32:
        return linear(states, weight, bias)
    logits = _WidenedProduct.apply(states, weight)
    return logits if bias is None else logits + bias.float()


class _WidenedProduct(torch.autograd.Function):
    """``x @ weight.T`` in float32, which widens only a part of the weight at a time.

    Autograd would keep every widened part, so the backward pass widens them again.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.weight = weight
        rows = _WIDENED_CPU_ROWS if weight.is_cpu else _WIDENED_ROWS
        if len(weight) >= weight.shape[1]:
            return torch.cat([linear(x, part.float()) for part in weight.split(rows)], dim=-1)
        pairs = zip(x.split(rows, -1), weight.split(rows, 1), strict=True)
        return reduce(torch.add, (linear(columns, part.float()) for columns, part in pairs))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return unembed_in_float32(gradient, context.weight.detach().T, None), None
