"""An intervention's positions: reading, ranking and shuffling them."""

import math
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils._pytree import tree_map_only

import dyvec_tl as dv
from dyvec_tl.edits.edit import split, widen
from dyvec_tl.methods.display import pooled, unit_name
from dyvec_tl.methods.steering import swap_or_itself
from dyvec_tl.search.base import top_positions

Mapped = dv.Intervention | dv.MaskedICL | dv.SharedMap
Map = Float[Tensor, "layer segment"]

EFFECT, GATE = "effect (nats)", "gate"
_DENSE = 0.25  # A mask that uses a larger share of all positions is mostly gates that do little.
_STRONGEST = 0.1  # The share of a dense vector's columns that stand for where it acts.


class LabelledMap(Tensor):
    """A map that knows what its values and its columns are, so that a figure of it can say.

    It computes, prints and is saved as a plain tensor. A result of the same shape, such as
    ``2 * values``, keeps the ``unit`` of the columns, and its ``label`` says what it came from.
    """

    label: str
    unit: str

    @classmethod
    def of(cls, values: Map, label: str, unit: str) -> "LabelledMap":
        made = values.as_subclass(cls)
        made.label, made.unit = label, unit
        return made

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        source = next((one for one in args if isinstance(one, cls)), None)
        args, kwargs = tree_map_only(cls, lambda one: one.as_subclass(Tensor), (args, kwargs or {}))
        result = func(*args, **kwargs)
        is_a_map = isinstance(result, Tensor) and result.is_floating_point()
        if source is None or not is_a_map or result.shape != source.shape:
            return result
        return cls.of(result, f"from {source.label.removeprefix('from ')}", source.unit)


def sites_of(vector: Mapped) -> list[str]:
    if isinstance(vector, dv.Intervention):
        return list(dict.fromkeys(edit.site for edit in vector.edits))
    if not isinstance(vector, Mapped):
        raise ValueError(f"Got a {type(vector).__name__}, where an intervention is needed.")
    return [vector.site]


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


def as_method(given: Any, adapter: dv.Adapter) -> dv.Intervention | dv.MaskedICL:
    """An intervention or a swap for this model. A circuit stands for its swap."""
    method = swap_or_itself(given)
    if method is not given and not given.heads:
        raise dv.NotApplicableError(given.finding)
    if isinstance(method, dv.SharedMap):
        raise ValueError(
            "A stored map has no shots. Pass its .vector(model, shots), or give its .heads to "
            "dv.masked_icl."
        )
    sites_of(method)
    method.check(adapter)
    return method


def as_vector(given: Any, adapter: dv.Adapter) -> dv.Intervention:
    """An intervention for this model, for an analysis that needs latents."""
    if not isinstance(vector := as_method(given, adapter), dv.Intervention):
        raise dv.NotApplicableError("This analysis is for vectors, and a swap has no latents.")
    return vector


def labelled(values: Map, label: str, vector: Mapped) -> Map:
    unit = unit_name(site_of(vector), values.shape[1], vector.fingerprint)
    return LabelledMap.of(values, label, unit)


def summed_by_head(values: Map, vector: Mapped) -> Map:
    """The values, summed into as many columns as the model has heads, unless they have fewer."""
    return pooled(plain(values), min(values.shape[1], vector.fingerprint.n_heads), "sum")


def effects_of(vector: Mapped) -> Map | None:
    """Any effects that its fit measured, ``summed_by_head``."""
    effects = getattr(vector, "effects", None)
    return None if effects is None else summed_by_head(effects, vector)


def are_judged_by_effects(given: Iterable[Any]) -> bool:
    """Whether some of these are dense vectors, and all of those have effects.

    A dense mask's gates say little, since most of them do little and differ from fit to fit.
    """
    dense = [one for one in given if isinstance(one, Mapped) and share_in_use(one) > _DENSE]
    return bool(dense) and all(effects_of(one) is not None for one in dense)


def share_in_use(vector: Mapped) -> float:
    return float((mask_of(vector) > 0).float().mean())


def where_it_acts(vector: Mapped) -> Map:
    """A dense vector's effects above 0, and anything else's gates."""
    effects = effects_of(vector) if are_judged_by_effects([vector]) else None
    return mask_of(vector) if effects is None else effects.clamp(min=0)


def strongest_columns(vector: Mapped) -> Map | None:
    """A mask of the tenth of its columns with the largest effects, if it is judged by those."""
    if len(sites_of(vector)) > 1 or not are_judged_by_effects([vector]):
        return None
    effects = where_it_acts(vector)
    return top_positions(effects[None], math.ceil(_STRONGEST * effects.numel()))[0] * (effects > 0)


def unit_of(vector: Mapped) -> str:
    """What a column of its mask is."""
    return unit_name(site_of(vector), vector.segments, vector.fingerprint)


def plain(tensor: Tensor) -> Tensor:
    """A float32 copy on the CPU, outside autograd."""
    return tensor.as_subclass(Tensor).detach().to("cpu", torch.float32, copy=True)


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
