"""A swap inside a model's own forward pass, where each head sees one prefix and not the other.

It catches torch's softmax and its fused attention, as ``models.attention`` does.
``engine.self_check`` shows on each model that this is exact.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dyvec_tl.errors import NotApplicableError
from dyvec_tl.models import Adapter
from dyvec_tl.models.attention import SOFTMAXES, UNREACHABLE_ATTENTION, fused_arguments
from dyvec_tl.models.patching import shadowing


class Hidden(NamedTuple):
    """For each token of a pass, each head's gate, and the keys that a gate of 0 or of 1 hides."""

    gates: Float[Tensor, "#batch #pos layer head"]
    from_others: Bool[Tensor, "#batch pos key"]
    from_chosen: Bool[Tensor, "#batch pos key"]


@contextmanager
def hiding(adapter: Adapter, hidden: Hidden) -> Iterator[None]:
    """Blend each head's attention as ``hidden`` says, inside the block."""

    def wrapped(layer: int, block: nn.Module) -> Callable[..., Any]:
        forward = block.forward

        def call(*args: Any, **kwargs: Any) -> Any:
            with (blending := _Blending(hidden, layer)):
                output = forward(*args, **kwargs)
            if not blending.has_attended:
                raise NotApplicableError(UNREACHABLE_ATTENTION)
            return output

        return call

    with ExitStack() as stack:
        for layer, block in enumerate(adapter.blocks):
            stack.enter_context(shadowing(block, "forward", wrapped(layer, block)))
        yield


class _Blending(TorchFunctionMode):
    def __init__(self, hidden: Hidden, layer: int) -> None:
        super().__init__()
        self.hidden, self.gates = hidden, hidden.gates[:, :, layer].transpose(1, 2)[..., None]
        self.has_attended = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, is_fused = kwargs or {}, func is functional.scaled_dot_product_attention
        if not (is_fused or func in SOFTMAXES):
            return func(*args, **kwargs)
        first = args[0] if args else kwargs.get("query", kwargs.get("input"))
        by_head = self.gates.shape[1], self.hidden.from_others.shape[1]
        # For a single token, transformers may lay a group's heads along the tokens' axis.
        is_folded = is_fused and by_head[1] == 1 and first.shape[1:3].numel() == by_head[0]
        if first.ndim != 4 or (first.shape[1:3] != by_head and not is_folded):
            return func(*args, **kwargs)

        def without(keys: Tensor) -> Tensor:
            if is_fused:
                return func(**_masked(fused_arguments(args, kwargs), keys))
            scores = first.masked_fill(_aligned(keys, first), -torch.inf)
            return func(scores, *args[1:], **kwargs)

        self.has_attended = True
        full, other = without(self.hidden.from_chosen), without(self.hidden.from_others)
        # Padding may attend to nothing, and its NaNs must stay out of the gates' gradient.
        is_masked = (self.hidden.from_others | self.hidden.from_chosen).any(-1)
        is_masked = is_masked[:, None, :, None].to(full.device)
        other, heads = (part.reshape(len(full), *by_head, -1) for part in (other, full))
        blend = other.where(is_masked, 0).lerp(heads.where(is_masked, 0), self.gates.to(full))
        return blend.where(is_masked, heads).reshape(full.shape)


def _aligned(keys: Tensor, scores: Tensor) -> Tensor:
    """The hidden keys, shaped like the scores. gpt-oss has a last column that is no key."""
    return functional.pad(keys, (0, scores.shape[-1] - keys.shape[-1]))[:, None].to(scores.device)


def _masked(arguments: dict[str, Any], keys: Tensor) -> dict[str, Any]:
    """The arguments of torch's fused attention, with these keys hidden too."""
    mask, hidden = arguments.get("attn_mask"), _aligned(keys, arguments["key"].mT)
    if mask is None:
        mask = torch.ones_like(hidden)
        mask = mask.tril() if arguments.get("is_causal") else mask
    mask = mask & ~hidden if mask.dtype == torch.bool else mask.where(~hidden, -torch.inf)
    if arguments.pop("enable_gqa", False):  # With a mask, that takes a GPU's slowest kernel.
        groups = arguments["query"].shape[1] // arguments["key"].shape[1]
        for part in ("key", "value"):
            arguments[part] = arguments[part].repeat_interleave(groups, 1)
    return arguments | {"attn_mask": mask, "is_causal": False}
