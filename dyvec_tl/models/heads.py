"""Attention heads by name: ``L5H1`` is head 1 of layer 5, and both count from 0."""

import re
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

Heads = Float[Tensor, "layer head"] | Iterable[str | tuple[int, int]]
"""A gate for each head, or some heads as names or as ``(layer, head)`` pairs."""


def head_name(layer: int, head: int) -> str:
    return f"L{layer}H{head}"


def head_names(gates: Float[Tensor, "layer head"]) -> list[str]:
    """The heads whose gates aren't 0, in the model's order."""
    return [head_name(*pair) for pair in gates.nonzero().tolist()]


def head_pairs(heads: Any, n_layers: int, n_heads: int) -> list[tuple[int, int]]:
    """Each listed head's ``(layer, head)``, in order and once each. A circuit lists its own."""
    pairs, heads = [], getattr(heads, "heads", heads)
    for head in [heads] if isinstance(heads, str) else heads:
        pair = _pair(head)
        if not (pair and 0 <= pair[0] < n_layers and 0 <= pair[1] < n_heads):
            raise ValueError(
                f"{head!r:.40} isn't one of this model's heads, which run from 'L0H0' to "
                f"{head_name(n_layers - 1, n_heads - 1)!r}. Give names or (layer, head) pairs."
            )
        pairs.append(pair)
    return list(dict.fromkeys(pairs))


def as_mask(given: Any, n_layers: int, n_heads: int, site: str = "aha") -> Tensor:
    """Gates as they are given, or gates of 1 for listed heads."""
    if _holds_gates(given, n_layers):
        return torch.as_tensor(given)
    if site != "aha":
        raise ValueError(f"Only the 'aha' site has heads, so a mask at {site!r} must be a tensor.")
    mask = torch.zeros(n_layers, n_heads)
    for pair in head_pairs(given, n_layers, n_heads):
        mask[pair] = 1
    return mask


def _holds_gates(given: Any, n_layers: int) -> bool:
    """An array of numbers holds gates. So does a list for each layer, unless all are pairs."""
    if hasattr(given, "__array__"):
        return isinstance(given, Tensor) or np.asarray(given).dtype.kind in "biuf"
    is_rows = isinstance(given, list) and all(isinstance(row, list) for row in given)
    return is_rows and len(given) == n_layers and not all(map(_pair, given))


def _pair(head: Any) -> tuple[int, int] | None:
    """The layer and the head that a name or two whole numbers stand for."""
    if isinstance(head, str):
        named = re.fullmatch(r"L(\d+)H(\d+)", head.strip().upper())
        return (int(named[1]), int(named[2])) if named else None
    head = head.tolist() if hasattr(head, "tolist") else head
    if not isinstance(head, tuple | list) or len(head) != 2:
        return None
    is_whole = all(isinstance(n, Integral) and not isinstance(n, bool) for n in head)
    return (int(head[0]), int(head[1])) if is_whole else None
