"""Ranking the heads and choosing how many to keep. Both use only training rows."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from statistics import fmean
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

import dyvec_tl as dv
from dyvec_tl.edits.batch import EditBatch
from dyvec_tl.engine.predictions import Teacher
from dyvec_tl.engine.scoring import RowScorer, ScoredRows
from dyvec_tl.progress import track
from dyvec_tl.search.base import top_positions
from interp.analyses import arms
from interp.analyses.positions import Map

DIRECTIONS = ("task", "rival")
RECOVERED = 0.9
"""The share of the gap between no heads and all of them that a circuit has to recover."""

_STEPS = 4
_GROWTH = 1.2  # Each size that may be tried is this many times the last.


class Direction(NamedTuple):
    """A swap in which the chosen heads read one task's shots, and rows of that task."""

    swap: dv.MaskedICL
    rows: dv.Shots


def best_heads(scores: Map, size: int) -> Map:
    return top_positions(scores[None], size)[0]


def rank_heads(adapter: dv.Adapter, directions: Sequence[Direction]) -> Map:
    """Each head's share of the divergence from ICL that opening all the heads removes."""
    each = [_integrated_gradients(adapter, *one) for one in track(directions, "Ranking the heads")]
    return torch.stack([scores / scores.sum().clamp(min=1e-6) for scores in each]).mean(0)


@torch.inference_mode(False)
@torch.enable_grad()
def _integrated_gradients(adapter: dv.Adapter, swap: dv.MaskedICL, rows: dv.Shots) -> Map:
    """The loss is the KL divergence from ICL along each answer, as all the gates rise to 1."""
    asked = ScoredRows.asked(adapter, rows, swap.question, ["aha"], whole_answers=True)

    def work(numbers: list[int]) -> Float[Tensor, "row layer head"]:
        scorer, shape = RowScorer(asked, numbers), (1, len(numbers), *swap.mask.shape)
        ones = torch.ones(shape, device=adapter.device)
        with torch.no_grad():
            icl = Teacher(scorer.backend.predict(EditBatch.of_readers(ones, None)).logits[0])
        scores = torch.zeros_like(ones)
        for step in range(_STEPS):
            gates = (ones * (step + 0.5) / _STEPS).requires_grad_()
            edits = EditBatch.of_readers(gates, None)
            losses = scorer.losses(edits, lambda predictions, _: predictions.divergence(icl))
            scores -= torch.autograd.grad(losses.sum(), gates)[0] / _STEPS
        return scores[0].cpu()

    by_row = asked.engine.map(work, max(map(len, asked.answers)), "Taking gradients")
    return torch.stack(by_row).mean(0)


def choose_size(
    adapter: dv.Adapter, directions: Sequence[Direction], scores: Map
) -> tuple[int, pd.DataFrame]:
    """The fewest of the best heads that recover the gap both ways, and each size that was tried.

    The gap is taken both in accuracy and in the right answer's mean probability.
    """
    total, tried = scores.numel(), dict[int, list[dv.Evaluation]]()

    @cache
    def measure(size: int) -> Float[Tensor, "direction 2"]:
        tried[size] = [
            arms.score(
                adapter, {"": [swap.replace(mask=best_heads(scores, size))]}, rows, "log-prob"
            )[""][0]
            for swap, rows in directions
        ]
        return torch.tensor(
            [[one.accuracy, fmean(map(math.exp, one.scores["log-prob"]))] for one in tried[size]]
        )

    def is_enough(size: int) -> bool:
        gap = (measure(total) - measure(0)).clamp(min=0)
        return bool((measure(total) - measure(size) <= (1 - RECOVERED) * gap + 1e-6).all())

    powers = range(math.ceil(math.log(total, _GROWTH)))
    sizes = sorted({round(_GROWTH**power) for power in powers} | {total})
    size = sizes[bisect_left(sizes, True, hi=len(sizes) - 1, key=is_enough)]
    measure(size)
    curve = [{"size": n} | accuracies([[one] for one in tried[n]]) for n in sorted(tried)]
    return size, pd.DataFrame(curve)


def accuracies(results: Sequence[arms.Results]) -> dict[str, float]:
    """The columns for the accuracy in each direction, with its interval."""
    columns: dict[str, float] = {}
    for name, draws in zip(DIRECTIONS, results, strict=False):
        columns |= arms.accuracy(draws).columns(f"{name}_accuracy", f"{name}_")
    return columns
