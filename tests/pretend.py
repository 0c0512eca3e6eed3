"""Two pretend accelerators, which compute on the CPU and are as strict as real ones.

They refuse tensors from different devices, the CPU's random generators and, as a Mac does, float64.
torch lets a process register them only once, so tests use them through ``--device pretend``.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

from dyvec_tl.models import weights

backend_registration._setup_privateuseone_for_python_backend("pretend")
torch.pretend.get_amp_supported_dtype = lambda: [torch.float16]  # Checkpointing asks for it.
DEVICES = "pretend:0", "pretend:1"
COPIED = []
"""The size in bytes of each read from a device."""


class Remote(torch.Tensor):
    """A tensor that says it is on ``device``, and keeps its values in ``held``."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held, device):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        made = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=device, **layout
        )
        made.held = held
        return made

    def __repr__(self):
        return f"Remote({self.held}, {self.device})"

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _compute(func, args, kwargs or {})


def _home(func, args, kwargs):
    """The device of an operation's result. Indexes and single numbers may come from the CPU."""
    name, leaves = func.overloadpacket.__name__, pytree.tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if name == "copy_":
        return args[0].device
    if name.strip("_") in ("index", "index_put", "index_put_impl"):
        indexes = {id(index) for index in args[1] if index is not None and index.is_cpu}
        tensors = [tensor for tensor in tensors if id(tensor) not in indexes]
    devices = {tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu}
    if len(devices) > 1:
        raise RuntimeError(f"{name} got tensors on {sorted(map(str, devices))}")
    home = kwargs.get("device") or next(iter(devices), torch.device("cpu"))
    return torch.device("pretend", home.index or 0) if home.type == "pretend" else home


def _compute(func, args, kwargs):
    remote = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Remote)]
    if not remote and getattr(kwargs.get("device"), "type", None) != "pretend":
        return func(*args, **kwargs)
    home = _home(func, args, kwargs)
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{func} got the CPU's generator")
    plain_args, plain_kwargs = pytree.tree_map_only(Remote, lambda t: t.held, (args, kwargs))
    result = func(*plain_args, **plain_kwargs | dict.fromkeys(kwargs.keys() & {"device"}, "cpu"))
    if home.type == "cpu" or isinstance(result, int | float):
        COPIED.append(getattr(result, "nbytes", 8))
        return result

    def send(held):
        if held.dtype == torch.float64:
            raise TypeError("This device has no float64.")
        changed = [tensor for tensor in remote if tensor.held is held and func._schema.is_mutable]
        return changed[0] if changed else Remote(held, home)

    return pytree.tree_map_only(torch.Tensor, send, result)


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _compute(func, args, kwargs or {})


class _Literals(TorchFunctionMode):
    """torch turns Python's lists into tensors where no dispatch mode sees it."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device"):
            return func(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        if func is torch.Tensor.new_tensor and isinstance(args[0], Remote):
            return args[0].held.new_tensor(*args[1:], **kwargs).to(args[0].device)
        if func is torch.Tensor.__getitem__ and isinstance(args[0], Remote):
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            listed = (
                torch.tensor(p, dtype=torch.long, device="cpu") if isinstance(p, list) else p
                for p in parts
            )
            return func(args[0], tuple(listed))
        return func(*args, **kwargs)


@contextmanager
def running():
    with (
        _Operations(),
        _Literals(),
        torch.autograd.set_multithreading_enabled(False),
        # Or the fused back end would take these weights for quantised ones, and never be tested.
        mock.patch.object(weights, "PLAIN_TENSORS", (*weights.PLAIN_TENSORS, Remote)),
    ):
        yield
