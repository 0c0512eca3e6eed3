"""Ranking the heads and choosing how many to keep. Both use only training rows."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import cross_entropy

import dyvec_tl as dv
from dyvec_tl.edits.batch import EditBatch
from dyvec_tl.engine.predictions import Predictions, Teacher
from dyvec_tl.engine.scoring import RowScorer, ScoredRows
from dyvec_tl.evaluation.intervals import accuracy_interval
from dyvec_tl.progress import track
from dyvec_tl.search.base import top_positions
from interp.analyses import arms
from interp.analyses.positions import Map

DIRECTIONS = ("task", "rival")
RECOVERED = 0.9
"""The share of the gap between no heads and all of them that a circuit has to recover."""

_STEPS = 4
_GROWTH = 1.2  # Each size that may be tried is this many times the last.
_FIRST_SEARCHED = (0.05, 0.1, 0.2, 0.5)  # As shares of all the heads.
_WORTH_GROWING = 0.02  # As a share of the gap.


class Direction(NamedTuple):
    """A swap in which the chosen heads read one task's shots, and rows of that task."""

    swap: dv.MaskedICL
    rows: dv.Shots

    def asked(self, adapter: dv.Adapter) -> ScoredRows:
        return ScoredRows.asked(adapter, self.rows, self.swap.question, ["aha"], whole_answers=True)


def best_heads(scores: Map, size: int) -> Map:
    return top_positions(scores[None], size)[0]


def rank_heads(adapter: dv.Adapter, directions: Sequence[Direction]) -> Map:
    """Each head's share of the divergence from ICL that opening all the heads removes."""
    each = [_integrated_gradients(adapter, one) for one in track(directions, "Ranking the heads")]
    return torch.stack([scores / scores.sum().clamp(min=1e-6) for scores in each]).mean(0)


@torch.inference_mode(False)
@torch.enable_grad()
def _integrated_gradients(adapter: dv.Adapter, direction: Direction) -> Map:
    """The loss is the KL divergence from ICL along each answer, as all the gates rise to 1."""

    def measure(scorer: RowScorer) -> Float[Tensor, "row layer head"]:
        ones = torch.ones(1, len(scorer.answers), *direction.swap.mask.shape, device=adapter.device)
        with torch.no_grad():
            icl = Teacher(scorer.backend.predict(EditBatch.of_readers(ones)).logits[0])
        scores = torch.zeros_like(ones)
        for step in range(_STEPS):
            gates = (ones * (step + 0.5) / _STEPS).requires_grad_()
            edits = EditBatch.of_readers(gates)
            losses = scorer.losses(edits, lambda predictions, _: predictions.divergence(icl))
            scores -= torch.autograd.grad(losses.sum(), gates)[0] / _STEPS
        return scores[0]

    return _by_row(direction.asked(adapter), measure).mean(0)


@torch.no_grad()
def choose_size(
    adapter: dv.Adapter, directions: Sequence[Direction], scores: Map
) -> tuple[int, pd.DataFrame]:
    """The fewest of the best heads that recover the gap both ways, and each size that was tried.

    The gap is how much of ICL's probability for the right answer is lost with no heads. A gain on
    some rows can hide a loss on others, so the size then grows for as long as that loss shrinks.
    If even half of all the heads fall short, the aim is to come as near to them as to ICL.
    """
    total, asked = scores.numel(), [one.asked(adapter) for one in directions]
    curve: list[dict[str, float]] = []

    @cache
    def probabilities(size: int) -> list[Float[Tensor, " row"]]:
        edits = EditBatch.of_readers(best_heads(scores, size)[None].to(adapter.device))
        found = [_by_row(rows, lambda s: s.losses(edits, _loss_and_error).T) for rows in asked]
        curve.append({"size": size} | accuracy_columns(_accuracy(x[:, 1] == 0) for x in found))
        return [(-one[:, 0]).exp() for one in found]

    def lost(size: int, least: float = -1.0) -> Float[Tensor, " direction"]:
        pairs = zip(probabilities(total), probabilities(size), strict=True)
        return torch.stack([(icl - own).clamp(min=least).mean() for icl, own in pairs])

    def enough(allowed: Float[Tensor, " direction"]) -> list[int]:
        """More heads aren't always better, so the small sizes are searched first."""

        def is_enough(size: int) -> bool:
            return bool((lost(size) <= allowed).all())

        ends = [bisect_right(sizes, max(1, share * total)) for share in _FIRST_SEARCHED]
        for start, end in pairwise([0, *ends]):
            if is_enough(sizes[end - 1]):
                return sizes[bisect_left(sizes, True, start, end - 1, key=is_enough) :]
        return []

    gap, powers = lost(0).clamp(min=0), range(1 + int(math.log(max(1, total / 2), _GROWTH)))
    sizes, allowed = sorted({round(_GROWTH**power) for power in powers}), (1 - RECOVERED) * gap
    size, *larger = enough(allowed) or enough(allowed + lost(sizes[-1]).clamp(min=0)) or sizes[-1:]
    while larger and (lost(size, 0) - lost(larger[0], 0) > _WORTH_GROWING * gap).any():
        size = larger.pop(0)
    return size, pd.DataFrame(curve).sort_values("size", ignore_index=True)


def accuracy_columns(accuracies: Iterable[arms.Estimate]) -> dict[str, float]:
    """The columns for the accuracy in each direction, with its interval."""
    columns: dict[str, float] = {}
    for name, accuracy in zip(DIRECTIONS, accuracies, strict=True):
        columns |= accuracy.columns(f"{name}_accuracy", f"{name}_")
    return columns


def _accuracy(right: Bool[Tensor, " row"]) -> arms.Estimate:
    count = int(right.sum())
    return arms.Estimate(count / len(right), *accuracy_interval(count, len(right)))


def _loss_and_error(predictions: Predictions, tokens: Tensor) -> Float[Tensor, "2 token"]:
    """An answer with no error at any of its tokens is the one that greedy decoding gives."""
    (logits,) = predictions.logits
    losses = cross_entropy(logits, tokens, reduction="none")
    return torch.stack([losses, (logits.argmax(-1) != tokens).float()])


def _by_row(rows: ScoredRows, measure: Callable[[RowScorer], Tensor]) -> Float[Tensor, "row ..."]:
    def work(numbers: list[int]) -> Tensor:
        return measure(RowScorer(rows, numbers)).cpu()

    return torch.stack(rows.engine.map(work, max(map(len, rows.answers)), "Running the swap"))
