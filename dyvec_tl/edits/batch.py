"""Several ways to edit the same prompts, one for each *sample*, applied in one pass."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dyvec_tl.checks import check_choice
from dyvec_tl.edits.edit import Change, HeadMask, check_segments, split, widen
from dyvec_tl.edits.parts import STEERED, Steer
from dyvec_tl.models.sites import Site

Strength = float | Float[Tensor, " sample"]
Editor = Callable[[int, Float[Tensor, "token d"]], Float[Tensor, "token d"]]
"""Edits one layer's activations. It may be given only the first of the tokens it was made for."""


class Places(NamedTuple):
    """For each token, whose edit it gets, and which of the ``PARTS`` it is in."""

    sample: Int[Tensor, " token"]
    prompt: Int[Tensor, " token"]
    part: Int[Tensor, " token"]

    def of(self, values: Float[Tensor, "#sample #prompt *rest"]) -> Float[Tensor, "#token *rest"]:
        """Each token's own values."""
        samples, prompts = values.shape[:2]
        if samples == prompts == 1:
            return values[0]
        # An axis of one stands for all the samples, or for all the prompts.
        sample = self.sample.to(values.device) if samples > 1 else 0
        prompt = self.prompt.to(values.device) if prompts > 1 else 0
        return values[sample, prompt]


class Term(NamedTuple):
    """The displacement ``scale * x + gate * latents``, at one site and in some of the ``PARTS``."""

    site: Site
    parts: tuple[int, ...]
    scale: Float[Tensor, "#sample #prompt layer segment"]
    gate: Float[Tensor, "#sample #prompt layer segment"]
    latents: Float[Tensor, "#sample #prompt layer d"]

    def of_samples(self, samples: slice) -> "Term":
        tensors = (part if len(part) == 1 else part[samples] for part in self[2:])
        return Term(self.site, self.parts, *tensors)


@dataclass(frozen=True, eq=False)
class EditBatch:
    """For each of ``size`` samples, the sum of the terms' displacements.

    Attributes:
        shared_layers: For each sample but the last, how many of its first layers are known to be
            edited just as the next sample's are. A back end may run those once.
        reading: In a swap, how far each head attends to the task's prefix.
    """

    terms: tuple[Term, ...] = ()
    size: int = 1
    shared_layers: tuple[int, ...] | None = None
    reading: Float[Tensor, "sample 1 layer head"] | None = None

    @classmethod
    def of_masks(
        cls,
        site: Site,
        masks: Float[Tensor, "sample *prompt layer segment"],
        latents: Float[Tensor, "*#lead layer d"],
        alpha: Strength,
        beta: Strength,
        steer: Steer = "prompt",
        answer_latents: Float[Tensor, "*#lead layer d"] | None = None,
    ) -> Self:
        """Check the shapes, and spread shared latents and strengths over the samples."""
        check_choice("steer", steer, Steer)
        if masks.ndim not in (3, 4) or masks.shape[-2] != latents.shape[-2]:
            raise ValueError(
                f"The masks have shape {list(masks.shape)}, but must be "
                f"[sample, {latents.shape[-2]} layers, segment]."
            )
        check_segments(latents.shape[-1], masks.shape[-1])
        masks = (masks[:, None] if masks.ndim == 3 else masks).float()
        alphas, betas = (_by_sample(strength, masks) for strength in (alpha, beta))
        gates = masks * (alphas - 1), masks * betas
        terms = _injecting(site, steer, gates, latents, answer_latents)
        return cls._on_device(terms, len(masks), latents.device)

    @classmethod
    def of_readers(cls, masks: Float[Tensor, "sample layer head"]) -> Self:
        """A swap's masks of heads, as in ``HeadMask``."""
        return cls._on_device([], len(masks), masks.device, masks[:, None].float())

    @classmethod
    def of(cls, samples: Sequence[Sequence[Change]], device: torch.device) -> Self:
        """A sample for each list of changes."""
        reading = _reading(samples, device)
        if len(samples) == 1:
            terms = [term for change in samples[0] for term in _terms(change)]
            return cls._on_device(terms, 1, device, reading)
        by_kind: dict[tuple[object, ...], list[tuple[int, Term]]] = defaultdict(list)
        for sample, changes in enumerate(samples):
            for term in (term for change in changes for term in _terms(change)):
                by_kind[term[:2]].append((sample, term))
        terms = [_stacked(found, len(samples)) for found in by_kind.values()]
        return cls._on_device(terms, len(samples), device, reading)

    @classmethod
    def _on_device(
        cls, terms: list[Term], size: int, device: torch.device, reading: Tensor | None = None
    ) -> Self:
        moved = [Term(*term[:2], *(part.to(device) for part in term[2:])) for term in terms]
        tensors = [part for term in terms for part in term[2:]]
        shared = _shared_layers(tensors if reading is None else [*tensors, reading], size)
        return cls(tuple(moved), size, shared, reading)

    @property
    def needs_gradients(self) -> bool:
        tensors = [self.reading, *(part for term in self.terms for part in term[2:])]
        return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, samples: slice) -> Self:
        start, stop, _ = samples.indices(self.size)
        return replace(
            self,
            terms=tuple(term.of_samples(samples) for term in self.terms),
            size=stop - start,
            shared_layers=self.shared_layers and self.shared_layers[start : stop - 1],
            reading=None if self.reading is None else self.reading[samples],
        )

    def editors(self, places: Places, index: Tensor | None = None) -> dict[Site, Editor]:
        """The edit at each site, for the tokens at ``places``.

        Args:
            index: Each token's place, where many tokens have the same one.
        """
        by_site: dict[Site, list[Term]] = defaultdict(list)
        for term in self.terms:
            by_site[term.site].append(term)
        return {site: _editor(terms, places, index) for site, terms in by_site.items()}


def _editor(terms: list[Term], places: Places, index: Tensor | None) -> Editor:
    """All the layers are worked out at once, which leaves each layer a single operation."""
    segments, scales, shifts = math.lcm(*(term.scale.shape[-1] for term in terms)), [], []
    for term in terms:
        is_on = reduce(torch.logical_or, [places.part == part for part in term.parts])
        is_on = is_on[:, None, None].to(term.latents.device)
        scale, gate, latents = map(places.of, term[2:])
        scales.append(widen(scale * is_on, segments))
        shifts.append(((gate * is_on)[..., None] * split(latents, gate.shape[-1])).flatten(-2))
    # Folding x itself into the factor makes alpha = 0 replace it with no rounding.
    factors = widen(1 + reduce(torch.add, scales), shifts[0].shape[-1]).unbind(1)
    added = reduce(torch.add, shifts).unbind(1)

    def edit(layer: int, act: Tensor) -> Tensor:
        parts = added[layer], factors[layer]
        if index is not None:
            parts = parts[0][index], parts[1][index]
        elif len(act) < len(parts[0]):
            parts = parts[0][: len(act)], parts[1][: len(act)]
        return torch.addcmul(parts[0].to(act.device), parts[1].to(act.device), act).to(act.dtype)

    return edit


def _by_sample(strength: Strength, masks: Tensor) -> float | Float[Tensor, "#sample 1 1 1"]:
    if isinstance(strength, int | float):
        return strength
    values = torch.as_tensor(strength).to(masks).reshape(-1, 1, 1, 1)
    if len(values) not in (1, len(masks)):
        raise ValueError(
            f"alpha and beta must each be one number, or {len(masks)}: one for each mask."
        )
    return values


def _terms(change: Change) -> list[Term]:
    if isinstance(change, HeadMask):
        return []
    mask = change.mask.float()[None, None]
    gates = mask * (change.alpha - 1), mask * change.beta
    return _injecting(change.site, change.steer, gates, change.latents, change.answer_latents)


def _injecting(
    site: Site, steer: Steer, gates: tuple[Tensor, Tensor], latents: Tensor, answer: Tensor | None
) -> list[Term]:
    by_parts: dict[tuple[int, ...], Tensor] = {STEERED[steer]: latents}
    if answer is not None:
        by_parts = {(part,): (latents, answer)[part] for part in STEERED[steer]}
    return [
        Term(site, parts, *gates, values.float()[(None,) * (4 - values.ndim)])
        for parts, values in by_parts.items()
    ]


def _reading(samples: Sequence[Sequence[Change]], device: torch.device) -> Tensor | None:
    masks = [next((c.mask for c in sample if isinstance(c, HeadMask)), None) for sample in samples]
    if (some := next((mask for mask in masks if mask is not None), None)) is None:
        return None
    filled = [torch.ones_like(some) if mask is None else mask for mask in masks]
    return torch.stack([mask.to(device, torch.float32) for mask in filled])[:, None]


def _stacked(found: list[tuple[int, Term]], size: int) -> Term:
    """One term for edits of any segments and latents, with a value for each dimension."""
    first = found[0][1]
    zeros, width = torch.zeros_like(first.latents), first.latents.shape[-1]
    scales, added = [zeros] * size, [zeros] * size
    for sample, term in found:
        scale, gate, latents = (part.to(zeros.device) for part in term[2:])
        scales[sample] = scales[sample] + widen(scale, width)
        added[sample] = added[sample] + widen(gate, width) * latents
    whole = torch.ones_like(zeros[..., :1])
    return Term(first.site, first.parts, torch.cat(scales), whole, torch.cat(added))


def _shared_layers(tensors: list[Tensor], size: int) -> tuple[int, ...] | None:
    """``None`` with gradients, or on a GPU, where comparing would force a synchronisation."""
    varying = [part for part in tensors if len(part) > 1]
    if size < 2 or not varying or any(not part.is_cpu or part.requires_grad for part in varying):
        return None
    differs = torch.stack([(part[1:] != part[:-1]).any(-1).any(1) for part in varying]).any(0)
    return tuple((differs.cumsum(1) == 0).sum(1).tolist())
