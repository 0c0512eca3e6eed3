"""Several ways to edit the same prompts, one for each *sample*, applied in one pass."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from dyvec_tl.checks import check_choice
from dyvec_tl.interventions.edits import Edit
from dyvec_tl.interventions.segments import check_segments, merge, split, widen
from dyvec_tl.options import Steer
from dyvec_tl.sites import Site

Strength = float | Float[Tensor, " sample"]
Editor = Callable[[int, Float[Tensor, "token d"]], Float[Tensor, "token d"]]
"""Edits one layer's activations. It may be given only the first of the tokens it was made for."""


class Places(NamedTuple):
    """For each token, whose edit it gets, and whether it comes after its prompt's last."""

    sample: Int[Tensor, " token"]
    prompt: Int[Tensor, " token"]
    in_answer: Bool[Tensor, " token"]


class Term(NamedTuple):
    """The displacement ``scale * x + gate * latents``, at one site."""

    site: Site
    steer: Steer
    scale: Float[Tensor, "#sample #prompt layer segment"]
    gate: Float[Tensor, "#sample #prompt layer segment"]
    latents: Float[Tensor, "#sample #prompt layer d"]

    def of_samples(self, samples: slice) -> "Term":
        tensors = (part if len(part) == 1 else part[samples] for part in self[2:])
        return Term(self.site, self.steer, *tensors)


@dataclass(frozen=True, eq=False)
class EditBatch:
    """For each of ``size`` samples, the sum of the terms' displacements.

    Attributes:
        shared_layers: For each sample but the last, how many of its first layers are known to be
            edited just as the next sample's are. A back end may run those once.
    """

    terms: tuple[Term, ...] = ()
    size: int = 1
    shared_layers: tuple[int, ...] | None = None

    @classmethod
    def of_masks(
        cls,
        site: Site,
        masks: Float[Tensor, "sample *prompt layer segment"],
        latents: Float[Tensor, "*#lead layer d"],
        alpha: Strength,
        beta: Strength,
        steer: Steer = "prompt",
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
        latents = latents.float()[(None,) * (4 - latents.ndim)]
        term = Term(site, steer, masks * (alphas - 1), masks * betas, latents)
        return cls._on_device([term], len(masks), latents.device)

    @classmethod
    def of(cls, samples: Sequence[Sequence[Edit]], device: torch.device) -> Self:
        """A sample for each list of edits."""
        if len(samples) == 1:
            return cls._on_device(list(map(_term, samples[0])), 1, device)
        by_kind: dict[tuple[Site, Steer], list[tuple[int, Term]]] = defaultdict(list)
        for sample, edits in enumerate(samples):
            for edit in edits:
                by_kind[edit.site, edit.steer].append((sample, _term(edit)))
        terms = [_stacked(found, len(samples)) for found in by_kind.values()]
        return cls._on_device(terms, len(samples), device)

    @classmethod
    def _on_device(cls, terms: list[Term], size: int, device: torch.device) -> Self:
        moved = [Term(*term[:2], *(part.to(device) for part in term[2:])) for term in terms]
        return cls(tuple(moved), size, _shared_layers(terms, size))

    @property
    def sites(self) -> list[Site]:
        return list(dict.fromkeys(term.site for term in self.terms))

    @property
    def needs_gradients(self) -> bool:
        tensors = (part for term in self.terms for part in term[2:])
        return torch.is_grad_enabled() and any(part.requires_grad for part in tensors)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, samples: slice) -> Self:
        start, stop, _ = samples.indices(self.size)
        shared = self.shared_layers and self.shared_layers[start : stop - 1]
        terms = tuple(term.of_samples(samples) for term in self.terms)
        return replace(self, terms=terms, size=stop - start, shared_layers=shared)

    def editors(self, places: Places) -> dict[Site, Editor]:
        """The edit at each site, for the tokens that ``places`` describes."""
        by_site: dict[Site, list[_PlacedTerm]] = defaultdict(list)
        for term in self.terms:
            by_site[term.site].append(_PlacedTerm(term, places))
        return {site: partial(_edit, terms) for site, terms in by_site.items()}


class _PlacedTerm:
    """A term, with the row of each of its tensors that each token takes."""

    def __init__(self, term: Term, places: Places) -> None:
        sample, prompt, in_answer = (part.to(term.latents.device) for part in places)
        self._steered = (~in_answer | (term.steer == "all"))[:, None]
        self._parts = []
        for part in term[2:]:
            samples, prompts = part.shape[:2]
            rows = sample * (prompts * (samples > 1)) + prompt * (prompts > 1)
            self._parts.append((part.flatten(0, 1).unbind(1), rows))

    def at(self, layer: int, act: Tensor) -> tuple[Tensor, Tensor]:
        """The scale of each segment, ``[token, segment, 1]``, and what is added."""
        n = len(act)
        scale, gate, latents = (
            layers[layer].index_select(0, rows[:n]) if len(layers[layer]) > 1 else layers[layer]
            for layers, rows in self._parts
        )
        steered = self._steered[:n]
        added = (gate * steered)[..., None] * split(latents, gate.shape[1])
        return (scale * steered)[..., None].to(act.device), merge(added).to(act.device)


def _edit(terms: list[_PlacedTerm], layer: int, act: Tensor) -> Tensor:
    """The sum is taken in float32, and the result follows ``act``'s device and dtype."""
    total = None
    for term in terms:
        scale, added = term.at(layer, act)
        # Folding x itself into the first term makes alpha = 0 replace it with no rounding.
        factor = 1 + scale if total is None else scale
        moved = added + merge(factor * split(act, scale.shape[1]))
        total = moved if total is None else total + moved
    return act if total is None else total.to(act.dtype)


def _by_sample(strength: Strength, masks: Tensor) -> float | Float[Tensor, "#sample 1 1 1"]:
    if isinstance(strength, int | float):
        return strength
    values = torch.as_tensor(strength).to(masks).reshape(-1, 1, 1, 1)
    if len(values) not in (1, len(masks)):
        raise ValueError(
            f"alpha and beta must each be one number, or {len(masks)}: one for each mask."
        )
    return values


def _term(edit: Edit) -> Term:
    mask, latents = edit.mask.float()[None, None], edit.latents.float()[None, None]
    return Term(edit.site, edit.steer, mask * (edit.alpha - 1), mask * edit.beta, latents)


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
    return Term(first.site, first.steer, torch.cat(scales), whole, torch.cat(added))


def _shared_layers(terms: list[Term], size: int) -> tuple[int, ...] | None:
    """Left unknown if reading the tensors would wait for a device, or each needs its gradient."""
    varying = [part for term in terms for part in term[2:] if len(part) > 1]
    if size < 2 or not varying or any(not part.is_cpu or part.requires_grad for part in varying):
        return None
    differs = torch.stack([(part[1:] != part[:-1]).any(-1).any(1) for part in varying]).any(0)
    return tuple((differs.cumsum(1) == 0).sum(1).tolist())
