"""Hashes that change when a model's function does."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import Tensor, nn

_SCALARS = (bool, int, float, str, type(None))
_SAMPLES = 251
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# These say where a model is, or what it is doing now, and not what it computes.
_INCIDENTAL = frozenset(
    [
        *vars(nn.Module()),
        *("context_level", "is_caching", "device", "n_devices", "use_cache", "name_or_path"),
        *("_name_or_path", "revision", "transformers_version", "gradient_checkpointing"),
        *("_output_capturing_hooks_installed", "_adapters_disabled"),
    ]
)
_KNOWN = ("torch.", "transformers.", "transformer_lens.", "peft.", "accelerate.")
_PROBE_TEXT = "Q: The naïve  fox's 12,345 Übungen, 好\nA: unbelievably\tso.\n\n"

_tokenizers: WeakKeyDictionary[Any, tuple[int, str]] = WeakKeyDictionary()


def digest(tensors: Iterable[Tensor], text: str = "") -> str:
    """A hash of some text, and of the tensors' shapes, types and every bit of their values."""
    state = xxhash.xxh3_128(text.encode())
    for tensor in tensors:
        state.update(f"{list(tensor.shape)}{tensor.dtype}".encode())
        flat = tensor.detach().cpu().contiguous().view(-1)
        state.update(flat.as_strided([len(flat)], [1]).view(torch.uint8).numpy().data)
    return state.hexdigest()


def describe(modules: Sequence[nn.Module], config: Mapping[str, Any]) -> str:
    """All that isn't a tensor: the configuration, and each module's class and plain attributes.

    Those hold, for instance, a norm's epsilon, and whether an adapter is on and at what scale.
    """
    parts = []
    for module in modules:
        if "fwd_hooks" in vars(module):
            continue
        items = _plain_items(vars(module))
        if type(module).__module__.startswith("transformer_lens."):
            # Its private attributes are notes on the last pass.
            items = [(name, value) for name, value in items if not name.startswith("_")]
        parts.append((type(module).__name__, items))
    return repr((sorted(_plain_items(config), key=lambda item: item[0]), parts))


def is_foreign(module: nn.Module) -> bool:
    """Whether a module runs code that we don't know, whose attributes may not show what it does."""
    kind: Any = type(module)
    return _is_foreign(kind, kind.forward)


@cache
def _is_foreign(*code: Any) -> bool:
    # A function's globals name its real home, which functools.wraps would hide.
    homes = (getattr(part, "__globals__", {}).get("__name__", part.__module__) for part in code)
    return not all(home.startswith(_KNOWN) for home in homes)


def has_foreign_attention(roots: Sequence[nn.Module]) -> bool:
    """Whether the model's attention function is one that a user registered."""
    from transformers import AttentionInterface

    names = {getattr(vars(root).get("config"), "_attn_implementation", None) for root in roots}
    return any(_is_foreign(AttentionInterface()[n]) for n in names if n in AttentionInterface())


def state_of(
    modules: Sequence[nn.Module], parameters: Sequence[Tensor], config: Mapping[str, Any]
) -> str:
    """A cheap hash, for use within one process.

    torch counts no version for an edit through ``.data``, so a sample of each weight is hashed too.
    That is left out on other devices than the CPU, where reading it would wait for the device.
    """
    buffers = [b for module in modules for b in module._buffers.values() if b is not None]
    versions = [(w.data_ptr(), 0 if w.is_inference() else w._version) for w in parameters]
    versions += [(0, 0 if b.is_inference() else b._version) for b in buffers]
    samples = [_sample(weight) for weight in parameters if weight.is_cpu]
    return digest([torch.cat(samples)] if samples else [], f"{versions}{describe(modules, config)}")


def sample_digest(parameters: Sequence[Tensor]) -> str:
    """A hash of a sample of each weight, wherever it is."""
    return digest(_gathered(map(_sample, parameters)))


def content_digest(tensors: Sequence[Tensor]) -> str:
    """A hash that changes with any one bit. Tensors on a GPU are summed there, and not copied."""

    def summed(tensor: Tensor) -> Tensor:
        bits = _in_memory_order(tensor).flatten().view(_INTEGERS[tensor.element_size()])
        return torch.stack([part.sum() for part in bits.split(2**24)])

    elsewhere = [tensor for tensor in tensors if not tensor.is_cpu and tensor.numel()]
    sums = [*_gathered(map(summed, elsewhere)), *_gathered(map(_sample, elsewhere))]
    return digest([*(_in_memory_order(t) for t in tensors if t.is_cpu), *sums])


def _gathered(parts: Iterable[Tensor]) -> list[Tensor]:
    """The parts of each device as one tensor, so that reading them waits for it only once."""
    by_device = defaultdict(list)
    for part in parts:
        by_device[part.device].append(part)
    return [torch.cat(found) for found in by_device.values()]


def _in_memory_order(weight: Tensor) -> Tensor:
    """A view in which a transposed weight is contiguous, and so needn't be copied."""
    weight = weight.detach()
    if weight.is_contiguous():
        return weight
    return weight.permute(sorted(range(weight.ndim), key=weight.stride, reverse=True))


def tokenizer_digest(tokenizer: Any) -> str:
    """A hash of the vocabulary, and of how some text is split.

    Added tokens are left out, since TransformerLens adds one for padding.
    """
    size, vocabulary = _tokenizers.get(tokenizer, (None, ""))
    if size != len(tokenizer):
        added = tokenizer.added_tokens_decoder
        entries = [(n, token) for token, n in tokenizer.get_vocab().items() if n not in added]
        vocabulary = repr(sorted(entries))
        _tokenizers[tokenizer] = len(tokenizer), (vocabulary := digest([], vocabulary))
    split = tokenizer(_PROBE_TEXT, add_special_tokens=False)["input_ids"]
    return digest([], f"{vocabulary}{split}")


def _sample(weight: Tensor) -> Tensor:
    """Some values, evenly spaced in memory."""
    weight = _in_memory_order(weight)
    if not weight.is_contiguous():
        weight = weight[:: len(weight) // 16 + 1]
    return weight.flatten()[:: weight.numel() // _SAMPLES + 1].float()


def _plain_items(attributes: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [
        (name, value)
        for name, value in attributes.items()
        if name not in _INCIDENTAL and value is not None and _is_plain(value)
    ]


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, _SCALARS)
