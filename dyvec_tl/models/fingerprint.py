"""Telling models apart: loosely, for a vector, and to the last bit, for the store."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import Tensor

from dyvec_tl.models.base import Host

_remembered: WeakKeyDictionary[Any, tuple[Any, "Fingerprint"]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Fingerprint:
    """Which weights a vector was fitted on.

    A hash would change with the dtype and with the way that each class lays its weights out. So
    ``sketch`` holds two numbers for each part of the model that depend on neither: the sum of
    its weights over their norm, and the norm's logarithm.
    """

    name: str
    processed: bool
    dtype: str
    n_layers: int
    n_heads: int
    d_head: int
    d_model: int
    sketch: dict[str, tuple[float, float]]

    @classmethod
    def of(cls, host: Host) -> Self:
        # Edits through .data leave no version behind, so a sample of each weight is compared too.
        samples = (p.detach().flatten()[:: p.numel() // 251 + 1] for p in host.parameters)
        state = (host.versions(), digest(samples))
        known, fingerprint = _remembered.get(host.model, (None, None))
        if known != state or not isinstance(fingerprint, cls):
            dtype = str(host.dtype).removeprefix("torch.")
            shape = host.n_layers, host.n_heads, host.d_head, host.d_model
            fingerprint = cls(str(host.name), host.processed, dtype, *shape, _sketch(host))
            _remembered[host.model] = state, fingerprint
        return fingerprint

    def mismatch(self, other: "Fingerprint") -> str | None:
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
        return None

    @property
    def _shape(self) -> str:
        return (
            f"{self.n_layers} layers of {self.n_heads} heads of {self.d_head}, {self.d_model} wide"
        )


def digest(tensors: Iterable[Tensor], text: str = "") -> str:
    """A hash of some text, and of the tensors' shapes, types and every bit of their values."""
    state = xxhash.xxh3_128(text.encode())
    for tensor in tensors:
        state.update(f"{list(tensor.shape)}{tensor.dtype}".encode())
        flat = tensor.detach().cpu().contiguous().view(-1)
        state.update(flat.as_strided([len(flat)], [1]).view(torch.uint8).numpy().data)
    return state.hexdigest()


def _sketch(host: Host) -> dict[str, tuple[float, float]]:
    parts = host.matrices()
    # Biases and norms are stored differently by each class, so they are compared only within one.
    vectors = [
        p for p in host.parameters if p.ndim == 1 or (p.ndim == 2 and len(p) <= host.n_heads)
    ]
    parts[f"biases and norms ({type(host).__name__}, {len(vectors)})"] = vectors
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
    weight = weight.detach()
    axis = min(range(weight.ndim), key=lambda i: (weight.shape[i] == 1, weight.stride(i)))
    sums = weight.sum(axis, dtype=torch.float32)
    norms = torch.linalg.vector_norm(weight, dim=axis).float()
    return float(sums.cpu().double().sum()), float(norms.cpu().double().square().sum())
