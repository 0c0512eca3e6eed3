"""Hiding some keys from some heads, inside a model's own forward pass.

Models share no hook on their attention scores, and the plain Hugging Face ones have none. They all
call torch's softmax or its fused attention, though, so those calls are caught inside each block.
``engine.self_check`` shows on each model that this is exact.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dyvec_tl.errors import NotApplicableError
from dyvec_tl.models import Adapter
from dyvec_tl.models.patching import shadowing

_SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)
_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class Hidden(NamedTuple):
    """For each token of a pass, the keys to hide, and how far each head sees them all the same."""

    keys: Bool[Tensor, "#batch pos key"]
    gates: Float[Tensor, "#batch #pos layer head"]


@contextmanager
def hiding(adapter: Adapter, plan: Callable[[Tensor], Hidden | None]) -> Iterator[None]:
    """Blend each head's attention as ``plan(a block's input)`` says."""

    def wrapped(layer: int, forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if (hidden := plan(args[0] if args else kwargs["hidden_states"])) is None:
                return forward(*args, **kwargs)
            with (blending := _Blending(hidden.keys, hidden.gates[:, :, layer])):
                output = forward(*args, **kwargs)
            if not blending.has_attended:
                raise NotApplicableError(
                    f"Masked ICL can't reach the attention of layer {layer}, which calls neither "
                    "torch's softmax nor its fused attention on all the heads at once. Load the "
                    "model with attn_implementation='eager' or 'sdpa', if that layer has attention."
                )
            return output

        return call

    with ExitStack() as stack:
        for layer, block in enumerate(adapter.blocks):
            stack.enter_context(shadowing(block, "forward", wrapped(layer, block.forward)))
        yield


class _Blending(TorchFunctionMode):
    def __init__(self, keys: Tensor, gates: Float[Tensor, "#batch #pos head"]) -> None:
        super().__init__()
        self.keys, self.gates = keys[:, None], gates.transpose(1, 2)[..., None]
        self.has_attended = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        full, is_fused = func(*args, **kwargs), func is functional.scaled_dot_product_attention
        by_head = self.gates.shape[1], self.keys.shape[2]
        if not (is_fused or func in _SOFTMAXES) or full.ndim != 4:
            return full
        # For a single token, transformers may lay a group's heads along the tokens' axis.
        is_folded = is_fused and by_head[1] == 1 and full.shape[1:3].numel() == by_head[0]
        if full.shape[1:3] != by_head and not is_folded:
            return full
        if is_fused:
            own = func(**self._masked(dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | kwargs))
        else:
            scores = args[0].masked_fill(self._hidden(full.shape[-1], full.device), -torch.inf)
            own = func(scores, *args[1:], **kwargs)
        self.has_attended = True
        # Padding may attend to nothing, and its NaNs must stay out of the gates' gradient.
        is_masked = self.keys.any(-1, keepdim=True).to(full.device)
        own, heads = (part.reshape(len(full), *by_head, -1) for part in (own, full))
        blend = own.where(is_masked, 0).lerp(heads.where(is_masked, 0), self.gates.to(full))
        return blend.where(is_masked, heads).reshape(full.shape)

    def _hidden(self, length: int, device: torch.device) -> Tensor:
        """A sliding cache has dropped its first keys, and a static one has room for later keys."""
        spare = length - self.keys.shape[-1]
        return functional.pad(self.keys, (0, spare) if spare > 0 else (spare, 0)).to(device)

    def _masked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        keys, mask = arguments["key"], arguments.get("attn_mask")
        hidden = self._hidden(keys.shape[-2], keys.device)
        if mask is None:
            mask = torch.ones_like(hidden)
            mask = mask.tril() if arguments.get("is_causal") else mask
        mask = mask & ~hidden if mask.dtype == torch.bool else mask.where(~hidden, -torch.inf)
        return arguments | {"attn_mask": mask, "is_causal": False}
