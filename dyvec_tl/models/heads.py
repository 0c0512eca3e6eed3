"""Attention heads by name: ``L5H1`` is head 1 of layer 5, and both count from 0."""

import re
from collections.abc import Iterable
from numbers import Integral
from typing import Any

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
        named = (
            re.fullmatch(r"L(\d+)H(\d+)", head.strip().upper()) if isinstance(head, str) else None
        )
        pair: Any = tuple(map(int, named.groups())) if named else head
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        is_pair = is_pair and all(isinstance(n, Integral) for n in pair)
        if not (is_pair and 0 <= pair[0] < n_layers and 0 <= pair[1] < n_heads):
            raise ValueError(
                f"{head!r:.40} isn't one of this model's heads, which run from 'L0H0' to "
                f"{head_name(n_layers - 1, n_heads - 1)!r}. Give names or (layer, head) pairs."
            )
        pairs.append((int(pair[0]), int(pair[1])))
    return list(dict.fromkeys(pairs))


def as_mask(given: Any, n_layers: int, n_heads: int, site: str = "aha") -> Tensor:
    """Gates as they are given, or gates of 1 for listed heads. A list of lists holds gates."""
    is_rows = isinstance(given, list) and len(given) == n_layers and isinstance(given[0], list)
    if is_rows or hasattr(given, "__array__"):
        return torch.as_tensor(given)
    if site != "aha":
        raise ValueError(f"Only the 'aha' site has heads, so a mask at {site!r} must be a tensor.")
    mask = torch.zeros(n_layers, n_heads)
    for pair in head_pairs(given, n_layers, n_heads):
        mask[pair] = 1
    return mask
