"""Noisy gates under a budget that shrinks, which ranks positions with no penalty to tune."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from dyvec_tl.search.base import (
    Masks,
    Problem,
    Step,
    Tuning,
    check_positive,
    excess,
    straight_through,
    top_positions,
)

_NOISE, _TEMPERATURE = 0.5, 0.7
_SHRINKING = 0.6  # The share of the steps over which the budget falls.
_LIMIT = 8.0  # A logit beyond this would have no gradient to bring it back.


@dataclass(frozen=True)
class Annealed(Tuning):
    """Adam on the logits of relaxed Bernoulli gates (Maddison, Mnih and Teh, 2017).

    At each step the logits are shifted so that the probabilities sum to a budget. That falls
    geometrically from half of all positions to the problem's budget, which the search needs.

    Attributes:
        steps: The number of gradient steps.
        rate: Adam's learning rate.
        nested: Once the budget is reached, take every other step at half of it. The top half of the
            ranking then works by itself too.
    """

    steps: int = 48
    rate: float = 0.4
    nested: bool = False

    def __post_init__(self) -> None:
        check_positive(self, "steps", "rate")

    def __call__(self, problem: Problem, generator: torch.Generator) -> Iterator[Step]:
        if (budget := problem.budget) is None:
            raise ValueError("The 'annealed' search needs a budget, such as budget=0.1.")
        logits, runs = problem.first_logits(0), problem.runs
        widest = max(budget, logits[0].numel() / 2) if problem.start is None else budget
        optimiser = torch.optim.Adam([logits], betas=(0.8, 0.95))
        for step in range(self.steps):
            progress = step / (_SHRINKING * self.steps)
            size = widest * (budget / widest) ** min(1, progress)
            logits.copy_(_summing_to(logits, size).clamp(-_LIMIT, _LIMIT))
            is_halved = self.nested and progress >= 1 and step % 2
            shifted = _summing_to(logits, size / 2) if is_halved else logits
            noise = _NOISE * problem.uniform(generator).logit(1e-6)
            probs, gates = shifted.sigmoid(), ((shifted + noise) / _TEMPERATURE).sigmoid()
            losses, slopes = straight_through(problem, gates, gates, runs)
            yield Step(runs, probs, gates, losses, candidate=False)
            # The next shift takes back whatever would raise all the gates together.
            give = probs * (1 - probs)
            share = slopes.sum((1, 2), keepdim=True) / give.sum((1, 2), keepdim=True).clamp(
                min=1e-9
            )
            logits.grad = slopes - share * give
            left = (1 - step / self.steps) / (1 - _SHRINKING)
            optimiser.param_groups[0]["lr"] = self.rate * min(1, left)
            optimiser.step()
        masks = top_positions(logits, budget)
        with torch.no_grad():
            losses = problem.loss(masks, runs)
        yield Step(runs, _summing_to(logits, budget).sigmoid(), masks, losses)


def _summing_to(logits: Masks, size: float) -> Masks:
    """The logits, shifted so that each run's probabilities sum to ``size``."""
    raised = logits + 2 * _LIMIT
    return raised - excess(raised, size)
