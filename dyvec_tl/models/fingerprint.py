"""Telling models apart: loosely, for a vector, and to the last bit, for the store."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dyvec_tl.files import without_folders
from dyvec_tl.models import Adapter, Model, adapt
from dyvec_tl.models.sites import Site, site_width
from dyvec_tl.models.state import content_digest, describe, digest, sample_digest, tokenizer_digest

_remembered: WeakKeyDictionary[Any, tuple[Any, "Fingerprint"]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Fingerprint:
    """Which model a vector was fitted on.

    A hash would change with the dtype and with the way that each class lays its weights out. So
    ``sketch`` holds two numbers for each part of the model that depend on neither: the sum of
    its weights over their norm, and the norm's logarithm. ``behaviour`` holds a few logits on
    fixed tokens, which show what the weights don't: the configuration, and adapters.

    The last four fields are ``None`` where they aren't known, and then aren't compared.
    ``revision`` is the hub's branch, tag or commit that the model was loaded from. Like ``name``,
    it only says where to find the model, and is never compared.
    """

    name: str
    processed: bool
    dtype: str
    n_layers: int
    n_heads: int
    d_head: int
    d_model: int
    sketch: dict[str, tuple[float, float]]
    behaviour: tuple[float, ...] | None = None
    tokenizer: str | None = None
    chat_template: str | None = None
    revision: str | None = None

    @staticmethod
    def of(adapter: Adapter, *, with_tokenizer: bool = True) -> "Fingerprint":
        state = adapter.refresh()[0], sample_digest(adapter.parameters)
        known, found = _remembered.get(adapter.model, (None, None))
        if found is None or known != state:
            behaviour = adapter.inspection.behaviour
            found = Fingerprint(
                _marked_if_local(str(adapter.name)),
                adapter.processed,
                str(adapter.dtype).removeprefix("torch."),
                adapter.n_layers,
                adapter.n_heads,
                adapter.d_head,
                adapter.d_model,
                _sketch(adapter),
                behaviour if math.isfinite(sum(behaviour)) else None,
                revision=adapter.revision,
            )
            _remembered[adapter.model] = state, found
        tokenizer = adapter.known_tokenizer() if with_tokenizer else None
        if tokenizer is None:
            return found
        chat_template = digest([], repr(tokenizer.chat_template))
        return replace(found, tokenizer=tokenizer_digest(tokenizer), chat_template=chat_template)

    @property
    def full_name(self) -> str:
        """The name, with the revision if there is one."""
        return f"{self.name} at {self.revision}" if self.revision else self.name

    @property
    def public(self) -> "Fingerprint":
        """The same, without the folders that would show where a user keeps the model."""
        return replace(self, name=without_folders(self.name))

    def width(self, site: Site) -> int:
        return site_width(site, self.n_heads, self.d_head, self.d_model)

    def require(self, wanted: "Fingerprint", *, chat: bool = False, what: str = "vector") -> None:
        """Raise, with the reason, unless this is the model that a vector or a map was made for."""
        if reason := wanted.mismatch(self, chat=chat):
            flag = " or pass --rebind" if what == "vector" else ""
            raise ValueError(
                f"The {what} was fitted on another model ({wanted.full_name}) than this one "
                f"({self.full_name}): {reason}. To use it all the same, call its "
                f"rebind(model){flag}."
            )

    def mismatch(self, other: "Fingerprint", *, chat: bool = False) -> str | None:
        """Why a vector fitted on this model doesn't belong on ``other``, if it doesn't."""
        if self._shape != other._shape:
            return f"it has {other._shape}, not {self._shape}"
        if self.processed != other.processed:
            states = ("unprocessed", "processed")
            return (
                f"its weights are {states[other.processed]} and the vector's were "
                f"{states[self.processed]}, and weight processing shifts the latents (fit the "
                f"vector again, or use load_model with process_weights={self.processed})"
            )
        # Rounding to half precision moves the numbers by about 0.002, and centring weights that
        # are already rounded by about 0.05. Unrelated weights differ by about 1.
        half = {self.dtype, other.dtype} & {"bfloat16", "float16"}
        tolerance = (0.3 if self.processed else 0.02) if half else 1e-4
        for part, ours in self.sketch.items():
            for mine, theirs in zip(ours, other.sketch.get(part, ours), strict=True):
                if not abs(mine - theirs) <= tolerance * max(1, abs(mine) / 10):
                    return f"its weights differ (first in: {part})"
        if _differ(self.tokenizer, other.tokenizer):
            return "its tokenizer differs"
        if chat and _differ(self.chat_template, other.chat_template):
            return "its chat template differs"
        if self.behaviour and other.behaviour:
            gap = math.dist(self.behaviour, other.behaviour)
            if gap > (0.25 if half else 0.01) * math.hypot(*self.behaviour):
                return "it computes other logits, as with another configuration or an adapter"
        return None

    @property
    def _shape(self) -> str:
        return (
            f"{self.n_layers} layers of {self.n_heads} heads of {self.d_head}, {self.d_model} wide"
        )


def model_digest(model: Model, *, tokenizer: Any = None) -> str:
    """A hash of all that decides a model's answers: weights, configuration, adapters, tokenizer.

    Unlike a vector's fingerprint, it changes with a single bit, with the dtype and with the class.
    """
    adapter = adapt(model, tokenizer)
    probe, tensors, text = _contents(adapter)
    # Rounding moves the probe from one machine to the next, so it counts only where it must.
    return digest(tensors, text + probe * bool(adapter.foreign))


def store_digest(adapter: Adapter) -> str:
    """``model_digest`` for a cache, which can afford to miss, and mustn't copy a GPU's weights."""
    probe, tensors, text = _contents(adapter)
    return digest([], text + probe + content_digest(tensors))


def _contents(adapter: Adapter) -> tuple[str, list[Tensor], str]:
    # The probe goes first, since it resets whatever a longer prompt left in the model's buffers.
    probe = adapter.probe()
    adapter.refresh()
    buffers = [b for module in adapter.modules for b in module._buffers.values() if b is not None]
    text = describe(adapter.modules, adapter.config)
    if (found := adapter.known_tokenizer()) is not None:
        text += f"{tokenizer_digest(found)}{found.chat_template!r}{sorted(found.get_added_vocab())}"
    return probe, [*adapter.parameters, *buffers], text


def _marked_if_local(name: str) -> str:
    """A relative path gets a leading ``./``, since from elsewhere it might pass for a hub id."""
    is_local = "/" in name and Path(name, "config.json").is_file()
    return f"./{name}" if is_local and not name.startswith((".", "/")) else name


def _differ(ours: str | None, theirs: str | None) -> bool:
    return None not in (ours, theirs) and ours != theirs


def _sketch(adapter: Adapter) -> dict[str, tuple[float, float]]:
    parts = adapter.matrices()
    # Biases and norms are stored differently by each class, so they are compared only within one.
    vectors = [
        p for p in adapter.parameters if p.ndim == 1 or (p.ndim == 2 and len(p) <= adapter.n_heads)
    ]
    parts[f"biases and norms ({type(adapter).__name__}, {len(vectors)})"] = vectors
    sketch = {}
    for part, weights in parts.items():
        total, square = map(sum, zip(*map(_moments, weights), (0.0, 1e-30), strict=True))
        # HookedTransformer folds Gemma's embedding scale into the weights.
        size = 0.0 if part == "embed" else math.log(square) / 2
        if weights:
            sketch[part] = (total / math.sqrt(square), size)
    return sketch


def _moments(weight: Tensor) -> tuple[float, float]:
    """The sum and the sum of squares, by rows, since one long float32 sum drifts."""
    weight = weight.detach() if weight.is_floating_point() else weight.float()
    axis = min(range(weight.ndim), key=lambda i: (weight.shape[i] == 1, weight.stride(i)))
    sums = weight.sum(axis, dtype=torch.float32)
    norms = torch.linalg.vector_norm(weight, dim=axis).float()
    sums, norms = torch.stack([sums, norms]).cpu().double()
    return float(sums.sum()), float(norms.square().sum())
