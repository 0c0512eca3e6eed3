"""An intervention's positions: reading, ranking and shuffling them."""

import math
from itertools import product

import torch
from jaxtyping import Float, Int
from torch import Tensor

import dyvec_tl as dv
from dyvec_tl.edits.edit import split
from dyvec_tl.edits.segments import widen
from dyvec_tl.methods.display import unit_name

Mapped = dv.Intervention | dv.MaskedICL | dv.SharedMap
Map = Float[Tensor, "layer segment"]


def sites_of(vector: Mapped) -> list[str]:
    if isinstance(vector, dv.SharedMap | dv.MaskedICL):
        return [vector.site]
    if not isinstance(vector, dv.Intervention):
        raise ValueError(f"Got a {type(vector).__name__}, where an intervention is needed.")
    return list(dict.fromkeys(edit.site for edit in vector.edits))


def site_of(vector: Mapped) -> str:
    """Its one site. A mask of several would add up places that have nothing in common."""
    first, *others = sites_of(vector)
    if others:
        raise ValueError(
            f"This sum edits {' and '.join([first, *others])}, so it has no one mask. Take one "
            f"site's with .at({first!r})."
        )
    return first


def mask_of(vector: Mapped) -> Map:
    site_of(vector)
    return plain(vector.mask)


def latents_of(vector: dv.Intervention) -> Float[Tensor, "layer d"]:
    """Its latents. A sum's are its edits', each times its beta."""
    if len(vector.edits) == 1:
        return plain(vector.latents)
    return torch.stack([plain(edit.beta * edit.latents) for edit in vector.edits]).sum(0)


def check(vector: Mapped, adapter: dv.Adapter, *, takes_readers: bool = False) -> None:
    """Refuse what isn't an intervention for this model or, if it ``takes_readers``, masked ICL."""
    if isinstance(vector, dv.SharedMap):
        make = "vector" if vector.kind == "vector" else "masked_icl"
        raise ValueError(f"A shared map has no shots. Pass shared.{make}(model, shots) instead.")
    if isinstance(vector, dv.MaskedICL) and not takes_readers:
        raise dv.NotApplicableError("This analysis is for vectors, and masked ICL has no latents.")
    if hasattr(vector, "finding") and not vector.mask.any():  # A circuit that wasn't shown.
        raise dv.NotApplicableError(str(vector))
    sites_of(vector)
    vector.check(adapter)


def labelled(values: Map, label: str, vector: Mapped) -> Map:
    """Note on a result what its values and its columns are, for a figure of it to say."""
    vars(values)["legend"] = label, unit_of(vector)
    return values


def unit_of(vector: Mapped) -> str:
    """What a column of its mask is."""
    return unit_name(site_of(vector), vector.segments, vector.fingerprint)


def plain(tensor: Tensor) -> Tensor:
    """A float32 copy on the CPU, outside autograd."""
    return tensor.detach().to("cpu", torch.float32, copy=True)


def common_columns(*masks: Map) -> int:
    return math.lcm(*(mask.shape[1] for mask in masks))


def segment_norms(latents: Float[Tensor, "layer d"], segments: int) -> Map:
    return split(plain(latents), segments).norm(dim=-1)


def noise_like(
    latents: Float[Tensor, "layer d"], segments: int, generator: torch.Generator
) -> Float[Tensor, "layer d"]:
    """Gaussian latents, in which each position is as long as it is in these."""
    noise = torch.randn(latents.shape, generator=generator)
    scale = segment_norms(latents, segments) / segment_norms(noise, segments)
    return noise * widen(scale, noise.shape[1])


def ranked(scores: list[Map], generator: torch.Generator) -> Int[Tensor, " position"]:
    """Flat positions, highest first. Each score breaks the ties of those before it.

    Ties that remain fall at random, since an order by index would favour the first layers.
    """
    order = torch.randperm(scores[0].numel(), generator=generator)
    for score in reversed(scores):
        order = order[score.flatten()[order].argsort(descending=True, stable=True)]
    return order


def own_order(vector: Mapped, generator: torch.Generator) -> Int[Tensor, " position"]:
    """Its positions by their gates, and then by its search's probabilities."""
    probs = getattr(vector, "probs", None)
    return ranked([mask_of(vector), *([] if probs is None else [probs])], generator)


def shuffled_within_layers(mask: Map, generator: torch.Generator) -> Map:
    return mask.gather(1, torch.rand(mask.shape, generator=generator).argsort())


def moved_to_unused(mask: Map, generator: torch.Generator) -> Map:
    """The mask's gates, on positions that it doesn't use, in the nearest layers that have room.

    If the mask uses more than half of all positions, some gates have to stay among its own.
    """
    orders = torch.rand(mask.shape, generator=generator).argsort()
    shuffled = list(zip(orders, mask.gather(1, orders) > 0, strict=True))
    waiting = [order[is_used].tolist() for order, is_used in shuffled]
    free = [order[~is_used].tolist() for order, is_used in shuffled]
    moved, pairs = torch.zeros_like(mask), product(range(len(mask)), repeat=2)
    for layer, target in sorted(pairs, key=lambda pair: abs(pair[0] - pair[1])):
        while waiting[layer] and free[target]:
            moved[target, free[target].pop()] = mask[layer, waiting[layer].pop()]
    for layer, sources in enumerate(waiting):
        moved[layer, sorted(sources)] = mask[layer, sources]
    return moved


def is_whole_layers(mask: Map) -> bool:
    """Whether shuffling within layers would leave it as it is."""
    return bool((mask == mask[:, :1]).all())
