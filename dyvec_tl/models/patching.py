"""Changes to a model that last for one block, and finding the changes that a user has made."""

import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# These libraries keep hooks of their own on a model, which leave its outputs as they are.
_LIBRARIES = ("transformer_lens.", "transformers.", "accelerate.", "peft.")
_PLUMBING = (*_LIBRARIES, "dyvec_tl.models.attention")  # The last is load_model's.
_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_HOOKS = (*_FORWARD_HOOKS, "_backward_hooks", "_backward_pre_hooks")


class OwnPass(NamedTuple):
    """What an ``apply`` block needs to know of a pass that this library makes inside it."""

    prompt_length: int | None = None
    hooks_are_off: bool = False


OWN_PASS: ContextVar[OwnPass] = ContextVar("own_pass", default=OwnPass())  # noqa: B039


@contextmanager
def own_pass(**facts: Any) -> Iterator[None]:
    token = OWN_PASS.set(OWN_PASS.get()._replace(**facts))
    try:
        yield
    finally:
        OWN_PASS.reset(token)


@contextmanager
def shadowing(owner: object, name: str, replacement: Any) -> Iterator[None]:
    """Replace an attribute or a method on one object."""
    attributes = vars(owner)
    previous = {name: attributes[name]} if name in attributes else {}
    try:
        attributes[name] = replacement
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(previous)


@contextmanager
def frozen(modules: Iterable[nn.Module], parameters: Iterable[Tensor]) -> Iterator[None]:
    """Run without dropout, and keep the weights out of any graph built meanwhile."""
    training = [module for module in modules if module.training]
    learning = [
        weight for weight in parameters if weight.requires_grad and not weight.is_inference()
    ]
    try:
        for module in training:
            vars(module)["training"] = False
        for weight in learning:
            weight.requires_grad = False
        yield
    finally:
        for module in training:
            vars(module)["training"] = True
        for weight in learning:
            weight.requires_grad = True


def inference_tensors(modules: Iterable[nn.Module]) -> list[tuple[dict[str, Any], str]]:
    """The dictionary and the key of each weight or buffer that was made in inference mode."""
    return [
        (tensors, name)
        for module in modules
        for tensors in (module._parameters, module._buffers)
        for name, tensor in tensors.items()
        if tensor is not None and tensor.is_inference()
    ]


def ordinary(tensor: Tensor) -> Tensor:
    """A detached view. Autograd can use it even if the tensor was made in inference mode."""
    if not tensor.is_inference():
        return tensor.detach()
    with torch.inference_mode(False):
        view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        memory = tensor.untyped_storage()
        return view.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


@contextmanager
def as_ordinary(places: Iterable[tuple[dict[str, Any], str]]) -> Iterator[None]:
    """Put ordinary views in the places of ``inference_tensors``, so that gradients can pass."""
    replaced = []
    try:
        for tensors, name in places:
            view = ordinary(own := tensors[name])
            replaced.append((tensors, name, own, view))
            tensors[name] = view
        yield
    finally:
        for tensors, name, own, view in replaced:
            if tensors[name] is view:  # A model may renew a buffer as it runs.
                tensors[name] = own


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled code as it was written. A compiled graph skips hooks that were added later."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def user_hooks(modules: Iterable[nn.Module]) -> list[int]:
    """An id for each hook, and each replaced ``forward``, that is a user's or a vector's."""
    found = [key for kind in _HOOKS for key in getattr(nn.modules.module, f"_global{kind}")]
    for module in modules:
        attributes = vars(module)
        for kind in _HOOKS:
            if attributes[kind]:
                found += [key for key, hook in attributes[kind].items() if _is_users(module, hook)]
        if "forward" in attributes and _is_users(module, attributes["forward"]):
            found.append(id(attributes["forward"]))
    return found


@contextmanager
def without_user_hooks(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Run the model as it is with no user's or vector's forward hook on it."""
    with ExitStack() as stack:
        for kind in _FORWARD_HOOKS:
            stack.enter_context(shadowing(nn.modules.module, f"_global{kind}", {}))
        for module in modules:
            for kind in _FORWARD_HOOKS:
                hooks = vars(module)[kind]
                kept = {key: hook for key, hook in hooks.items() if not _is_users(module, hook)}
                if len(kept) < len(hooks):
                    stack.enter_context(shadowing(module, kind, type(hooks)(kept)))
        stack.enter_context(own_pass(hooks_are_off=True))
        yield


def is_ours(error: BaseException) -> bool:
    """Whether this library raised the error, as against the model that it was running.

    Our ``__torch_function__`` handlers only pass the model's own calls on.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    homes = [f.f_globals["__name__"] for f in frames if f.f_code.co_name != "__torch_function__"]
    return next(home for home in reversed(homes) if not home.startswith("torch.")).startswith(
        "dyvec_tl"
    )


def _is_users(module: nn.Module, function: Any) -> bool:
    origin = getattr(getattr(function, "func", function), "__module__", None) or ""
    if "fwd_hooks" in vars(module):  # A Bridge joins some of its hook points by hooks of its own.
        return "_wire_symbolic_hooks" not in getattr(function, "__name__", "")
    return not origin.startswith(_PLUMBING)
