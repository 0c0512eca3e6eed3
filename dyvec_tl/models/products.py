"""Products of activations with weights, by whichever of torch's libraries is quicker.

torch multiplies float32 matrices with MKL, which leaves AVX-512 unused on AMD's processors. oneDNN
ships with torch too, and uses it. Without AVX-512, oneDNN gains nothing, and is half as fast on
GPT-2's transposed weights. The choice goes by the processor and not by a timing, so that a seeded
fit repeats on one machine.
"""

import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_FEWEST_ROWS, _FEWEST_WEIGHTS = 4, 2**16  # Below these, setting oneDNN up costs what it saves.
_is_precise = ContextVar("is_precise", default=False)


@cache
def prefers_onednn() -> bool:
    described = Path("/proc/cpuinfo")
    processor = described.read_text() if described.is_file() else platform.processor()
    has_both = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_both and is_wide and "AuthenticAMD" in processor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``functional.linear``, which reads the weight where it is and makes no copy of it."""
    if not suits_onednn(x, weight, bias):
        return functional.linear(x, weight, bias)
    return _OneDnnLinear.apply(x, weight, bias)


def suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """A strided slice of a weight would take a kernel that is a hundred times slower."""
    is_allowed = prefers_onednn() and torch.backends.mkldnn.enabled and not _is_precise.get()
    if not is_allowed or weight.ndim != 2:
        return False
    parts = [x, weight] if bias is None else [x, weight, bias]
    is_plain = all(type(p) in (Tensor, nn.Parameter) and p.is_cpu for p in parts)
    is_float32 = {p.dtype for p in parts} == {torch.float32}
    is_float32 &= not torch.is_autocast_enabled("cpu")
    is_frozen = not any(part.requires_grad for part in parts[1:])
    is_large = x.shape[:-1].numel() >= _FEWEST_ROWS and weight.numel() >= _FEWEST_WEIGHTS
    is_dense = weight.is_contiguous() or weight.T.is_contiguous()
    return is_plain and is_float32 and is_frozen and is_large and is_dense


def quick_products() -> AbstractContextManager[Any]:
    """Send a model's own linear layers through ``linear``, in this thread and inside the block."""
    return _QuickProducts() if prefers_onednn() else nullcontext()


@contextmanager
def precise_products() -> Iterator[None]:
    """Use torch's own product inside the block. oneDNN's rounding errors are twice as large."""
    before = _is_precise.set(True)
    try:
        yield
    finally:
        _is_precise.reset(before)


class _OneDnnLinear(torch.autograd.Function):
    """torch's call passes no gradient by itself."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        bias = None if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient, context.weight.detach().T), None, None


class _QuickProducts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and not kwargs:
            return linear(*args)
        if func is torch.addmm and not kwargs and args[0].shape == args[2].shape[1:]:
            return linear(args[1], args[2].T, args[0])  # GPT-2's layers are written this way.
        return func(*args, **kwargs or {})
