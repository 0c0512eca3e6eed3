"""Reading and steadying attention, by catching torch's own calls inside a model's forward pass.

Models share no hook on their attention, and plain Hugging Face ones have none. They all call
torch's fused attention, though, or else a softmax between two products.
"""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)
UNREACHABLE_ATTENTION = (
    "Some layer's attention can't be reached, since it calls neither torch's softmax nor its fused "
    "attention on all the heads at once. Load the model with attn_implementation='eager' or 'sdpa'."
)
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm)
_FUSED_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def fused_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call to torch's fused attention, all by name."""
    return dict(zip(_FUSED_ARGUMENTS, args, strict=False)) | kwargs


class PatternReader(TorchFunctionMode):
    """Keeps the weights that attention gives to the values, which is after any hook on them.

    Args:
        shape: The pass's rows, heads and tokens.
        last: How many of the last queries to keep.
    """

    def __init__(self, shape: tuple[int, int, int], last: int) -> None:
        super().__init__()
        self._shape, self._last = shape, last
        self._pattern: Tensor | None = None
        self.patterns: list[Float[Tensor, "batch head query key"]] = []

    def end_block(self, *_: Any) -> None:
        if self._pattern is not None:
            self.patterns.append(self._pattern)
        self._pattern = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        if func is functional.scaled_dot_product_attention:
            self._pattern = self._of_fused(**fused_arguments(args, kwargs or {}))
        elif func in SOFTMAXES:
            self._keep(output)
        elif func in _PRODUCTS and args and self._pattern is not None:
            self._keep(args[0])
        return output

    def _keep(self, weights: Tensor) -> None:
        """BLOOM lays rows and heads along one axis. gpt-oss adds a last column that is no key."""
        batch, heads, length = self._shape
        is_by_head = weights.shape[:-1] in (self._shape, (batch * heads, length))
        if is_by_head and weights.shape[-1] - length in (0, 1):
            kept = weights.reshape(*self._shape, -1)[:, :, -self._last :, :length]
            self._pattern = kept.to(torch.float32, copy=True)

    def _of_fused(self, query: Tensor, key: Tensor, **options: Any) -> Tensor:
        """The kernel doesn't return its weights. It finds them in float32, and so does this."""
        # For a single token, transformers may lay a group's heads along the tokens' axis.
        query = query.reshape(*self._shape, -1)[:, :, -self._last :].float()
        key = key.float().repeat_interleave(query.shape[1] // key.shape[1], dim=1)
        scores = query @ key.mT * (options.get("scale") or query.shape[-1] ** -0.5)
        mask = options.get("attn_mask")
        if options.get("is_causal"):
            mask = scores.new_ones(self._shape[2], key.shape[2], dtype=torch.bool).tril()
        if mask is None:
            return scores.softmax(-1)
        mask = mask[..., -query.shape[2] :, :]
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        return scores.softmax(-1)


def with_float32_scores(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call an attention module's ``forward``, with its scores in float32 as in a fused kernel.

    Qwen2's scores are in the thousands, where bfloat16's values are 16 or more apart.
    """
    states = args[0] if args else kwargs.get("hidden_states")
    if isinstance(states, Tensor) and states.dtype.itemsize >= torch.float32.itemsize:
        return forward(*args, **kwargs)
    with _Float32Scores():
        return forward(*args, **kwargs)


class _Float32Scores(TorchFunctionMode):
    """Widens the product of queries and keys, and narrows the weights again after the softmax."""

    def __init__(self) -> None:
        super().__init__()
        self._narrow: torch.dtype | None = None
        self._has_weights = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in SOFTMAXES:
            self._has_weights = True
            if self._narrow is not None:
                return func(*args, **kwargs | {"dtype": torch.float32}).to(self._narrow)
        elif func in _PRODUCTS and not self._has_weights and _are_narrow_heads(args):
            self._narrow, args = args[0].dtype, [part.float() for part in args]
        return func(*args, **kwargs)


def _are_narrow_heads(factors: tuple[Tensor, ...]) -> bool:
    """Whether both factors are ``[batch, head, ...]`` matrices in half precision."""
    return [(factor.ndim, factor.dtype.itemsize) for factor in factors] == [(4, 2), (4, 2)]
