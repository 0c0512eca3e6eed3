"""Hashes that change when a model's function does."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import Tensor, nn

_SCALARS = (bool, int, float, str, type(None))
_SAMPLES = 251
# These say where a model is, or what it is doing now, and not what it computes.
_INCIDENTAL = frozenset(
    [
        *vars(nn.Module()),
        *("context_level", "is_caching", "device", "n_devices", "use_cache", "name_or_path"),
        *("_name_or_path", "transformers_version", "gradient_checkpointing"),
        *("_output_capturing_hooks_installed", "_adapters_disabled"),
    ]
)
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


def state_of(
    modules: Sequence[nn.Module], parameters: Sequence[Tensor], config: Mapping[str, Any]
) -> str:
    """A cheap hash, for use within one process.

    torch counts no version for an edit through ``.data``, so a sample of each weight is hashed too.
    That is left out on other devices than the CPU, where reading it would wait for the device.
    """
    versions = [(w.data_ptr(), 0 if w.is_inference() else w._version) for w in parameters]
    samples = [_sample(weight) for weight in parameters if weight.is_cpu]
    return digest([torch.cat(samples)] if samples else [], f"{versions}{describe(modules, config)}")


def sample_digest(parameters: Sequence[Tensor]) -> str:
    """A hash of a sample of each weight, wherever it is."""
    return digest([torch.cat([_sample(weight).cpu() for weight in parameters])])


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
    """Some values, evenly spaced in memory, so that a transposed weight needn't be copied."""
    weight = weight.detach()
    if not weight.is_contiguous():
        weight = weight.permute(sorted(range(weight.ndim), key=weight.stride, reverse=True))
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
