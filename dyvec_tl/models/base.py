"""What the engine needs from a model, whatever its class."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor, nn

Model = Any
"""A ``HookedTransformer`` or a ``TransformerBridge``. TransformerLens 4 has only the second."""

Site = Literal["sar", "aha", "block"]
"""Where a latent is read and written: attention's output, its heads, or the block's output."""

SiteHook = Callable[[int, Float[Tensor, "batch pos d"]], Float[Tensor, "batch pos d"] | None]

# These libraries keep hooks of their own on a model, which leave its outputs as they are.
_PLUMBING = ("transformer_lens.", "transformers.", "accelerate.")


class Host(ABC):
    """A model that a vector can be applied to."""

    n_layers: int
    n_heads: int
    d_head: int
    d_model: int
    context: int
    name: str
    processed: bool

    def __init__(self, model: Model) -> None:
        self.model = model

    @abstractmethod
    def hooks(self, site: Site, hook: SiteHook) -> AbstractContextManager[Any]:
        """Call ``hook`` at ``site`` in every layer, with the heads concatenated."""

    @abstractmethod
    def matrices(self) -> dict[str, list[Tensor]]:
        """The weight matrices of each part, under names that are the same for every class."""

    @property
    def tokenizer(self) -> Any:
        return self.model.tokenizer

    @property
    def roots(self) -> list[nn.Module]:
        """The objects whose ``forward`` or ``generate`` a user may call."""
        return [self.model]

    @cached_property
    def modules(self) -> list[nn.Module]:
        return list(dict.fromkeys(module for root in self.roots for module in root.modules()))

    @cached_property
    def parameters(self) -> list[Tensor]:
        found = {id(p): p for m in self.modules for p in m._parameters.values() if p is not None}
        if any(p.is_meta for p in found.values()):
            raise ValueError(
                "Some of the model's weights are offloaded, and can't be read. Use a smaller dtype "
                "or more devices, so that all its layers fit in memory."
            )
        return list(found.values())

    @property
    def device(self) -> torch.device:
        return self.parameters[0].device

    @property
    def dtype(self) -> torch.dtype:
        """The weights' coarsest floating-point type."""
        dtypes = {p.dtype for p in self.parameters if p.is_floating_point()}
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)

    def width(self, site: Site) -> int:
        if site not in ("sar", "aha", "block"):
            raise ValueError(f"site={site!r} is unknown; choose 'sar' or 'aha'.")
        return self.n_heads * self.d_head if site == "aha" else self.d_model

    def user_hooks(self) -> list[int]:
        """The ids of the forward hooks that a user or a vector has put on the model."""
        everywhere = nn.modules.module
        found = [*everywhere._global_forward_hooks, *everywhere._global_forward_pre_hooks]
        for module in self.modules:
            for key, hook in (*module._forward_hooks.items(), *module._forward_pre_hooks.items()):
                origin = getattr(getattr(hook, "func", hook), "__module__", None) or ""
                if "fwd_hooks" in vars(module) or not origin.startswith(_PLUMBING):
                    found.append(key)
        return found

    def versions(self) -> list[tuple[int, int]]:
        """A cheap value that changes when a weight is moved, or edited in a way torch tracks."""
        return [(p.data_ptr(), 0 if p.is_inference() else p._version) for p in self.parameters]

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Run without dropout, and keep the weights out of any graph built meanwhile."""
        training = [module for module in self.modules if module.training]
        learning = [p for p in self.parameters if p.requires_grad]
        try:
            for module in training:
                vars(module)["training"] = False
            for parameter in learning:
                parameter.requires_grad = False
            yield
        finally:
            for module in training:
                vars(module)["training"] = True
            for parameter in learning:
                parameter.requires_grad = True


@contextmanager
def shadowing(owner: object, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace a method on one object for the length of the block."""
    attributes = vars(owner)
    previous = attributes.get(method)
    try:
        attributes[method] = replacement
        yield
    finally:
        attributes.pop(method, None)
        if previous is not None:
            attributes[method] = previous
