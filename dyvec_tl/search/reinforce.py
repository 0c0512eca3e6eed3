"""REINFORCE (Williams, 1992) with many masks a step, and variance reduction."""

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import torch
from einops import rearrange, repeat
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.errors import NoGradientError
from dyvec_tl.search.algorithm1 import round_probs
from dyvec_tl.search.base import (
    Problem,
    Step,
    allowance,
    check_positive,
    straight_through,
    survivors,
)

_CUTS = {0.03: 3, 1 / 8: 1}
_WARM_CUTS = {1 / 5: 3, 2 / 5: 1}
_FAILED_LOSS = math.log(2)  # A search that fits its shots ends far below this, on any objective.


@dataclass(frozen=True)
class Reinforce:
    """Adam on the logits of Algorithm 1's Bernoulli distribution, from p = 0.5.

    The defaults are those of sampling alone, which needs no gradients.

    Attributes:
        steps: The number of steps, those of the warm-up included.
        samples: Masks a step for each strategy, in antithetic pairs.
        rate: Adam's learning rate.
        race: Keep the three best strategies after 3% of the steps, and the best one after an
            eighth. Otherwise every strategy gets every step.
        per_example: Draw the masks anew for each example, so that a pass of the same size tries as
            many times more masks as there are examples. It needs a loss in which the examples don't
            interact.
        decay: Lower the rate to zero over the steps.
        warm_up: How many of the steps, at the start, backpropagate through one drawn mask. A number
            below 1 is taken as a share of the steps, and becomes their count. REINFORCE goes on
            from there, and the search ends on one of its steps.
        warm_up_rate: Adam's learning rate in the warm-up.
        rescue: Rounding thousands of gates at once can overshoot, and give every input one label.
            So if the rounded mask's loss is above ln 2, offer the step's best mask.
    """

    steps: int = 28
    samples: int = 32
    rate: float = 0.5
    race: bool = True
    per_example: bool = False
    decay: bool = False
    warm_up: float = 0
    warm_up_rate: float = 1.5
    rescue: bool = False

    def __post_init__(self) -> None:
        check_positive(self, "steps", "samples", "rate", "warm_up_rate")
        if self.samples % 2:
            raise ValueError(f"samples={self.samples} must be even, since masks come in pairs.")
        if not 0 <= self.warm_up < self.steps:
            raise ValueError(f"warm_up={self.warm_up} must be 0 or more, and fewer than the steps.")
        count = self.warm_up * self.steps if self.warm_up < 1 else self.warm_up
        object.__setattr__(self, "warm_up", int(count))

    @torch.no_grad()
    def __call__(self, problem: Problem, generator: torch.Generator) -> Iterator[Step]:
        logits = problem.full(0)
        runs = yield from self._warm_up(problem, generator, logits)
        optimiser = torch.optim.Adam([logits], lr=self.rate, betas=(0.8, 0.99))
        cuts = _CUTS if self.race and problem.may_drop else {}
        for step in range(int(self.warm_up), self.steps):
            probs, mask = _within_budget(logits, runs, problem.budget)
            if step + 1 == self.steps:  # Nothing would come of further samples.
                yield Step(runs, probs, mask, problem.loss(mask, runs))
                return
            batch = problem.next_examples(self.per_example)
            noise = problem.uniform(generator, len(runs), self.samples // 2 * batch.size)
            drawn = antithetic(probs, noise)
            # The mask that the search would end on now is scored along with the samples.
            current = repeat(mask, "run l s -> run n l s", n=batch.size)
            masks = torch.cat([current, drawn], dim=1)
            # Each run's masks are dealt to the batch's examples in turn.
            dealt = rearrange(masks, "run (sample n) l s -> (run sample) n l s", n=batch.size)
            losses = batch.losses(dealt, runs.repeat_interleave(len(dealt) // len(runs)))
            losses = losses.view(len(runs), -1, batch.size)
            sampled = losses[:, -self.samples :]
            if self.rescue and batch.size == 1 and problem.budget is None:
                yield Step(runs, probs, *_rescued(masks, losses[..., 0]))
            else:
                yield Step(runs, probs, mask, losses[:, 0].mean(1))
            spread = sampled.var(1).mean(1).sqrt()[:, None, None] + 1e-8
            logits.grad = torch.zeros_like(logits)
            logits.grad[runs] = estimate_gradient(probs, drawn, sampled.flatten(1)) / spread
            optimiser.param_groups[0]["lr"] = self.rate * (1 - self.decay * step / self.steps)
            optimiser.step()
            runs = survivors(runs, sampled.mean((1, 2)), step, self.steps, cuts)

    def _warm_up(
        self, problem: Problem, generator: torch.Generator, logits: Tensor
    ) -> Generator[Step, None, Tensor]:
        """Move ``logits`` by backpropagation, and return the runs that are left.

        A budget narrows gradually, so positions are ranked while the vector still does its task.
        """
        runs, steps = problem.runs, int(self.warm_up)
        # With gradients of unit size, an epsilon of 1 slows the positions that matter little.
        optimiser = torch.optim.Adam([logits], lr=self.warm_up_rate, betas=(0.5, 0.9), eps=1)
        cuts = _WARM_CUTS if self.race and problem.may_drop else {}
        for step in range(steps):
            probs, _ = _within_budget(logits, runs, allowance(problem, step, steps))
            mask = (problem.uniform(generator, len(runs)) < probs).float()
            losses, gradient = straight_through(problem, probs, mask, runs)
            if not gradient.nan_to_num_(0, 0, 0).any() and not step:
                raise NoGradientError("The loss's gradient is zero.")
            yield Step(runs, probs, mask, losses, candidate=False)
            size = gradient.square().mean((1, 2), keepdim=True).sqrt()
            logits.grad = torch.zeros_like(logits)
            logits.grad[runs] = gradient / (size + 1e-20)
            optimiser.step()
            runs = survivors(runs, losses, step, steps, cuts)
        return runs


def antithetic(
    probs: Float[Tensor, "run layer segment"], noise: Float[Tensor, "run pair layer segment"]
) -> Float[Tensor, "run sample layer segment"]:
    """Bernoulli masks from ``noise``, and then their partners from its mirror image."""
    return (torch.cat([noise, 1 - noise], dim=1) < probs[:, None]).float()


def estimate_gradient(
    probs: Float[Tensor, "run layer segment"],
    masks: Float[Tensor, "run sample layer segment"],
    losses: Float[Tensor, "run sample"],
) -> Float[Tensor, "run layer segment"]:
    """An unbiased estimate of the expected loss's gradient in the logits, from antithetic masks.

    Each mask's baseline is its partner's loss. The two are correlated, which the last factor
    corrects for (DisARM; Dong, Mnih and Tucker, 2020).
    """
    (first, second), (first_loss, second_loss) = masks.chunk(2, 1), losses.chunk(2, 1)
    contrast = (first_loss - second_loss)[..., None, None] * (first - second) / 2
    return contrast.mean(1) * torch.maximum(probs, 1 - probs)


def _rescued(
    masks: Float[Tensor, "run sample layer segment"], losses: Float[Tensor, "run sample"]
) -> tuple[Tensor, Tensor]:
    """Each run's rounded mask, which is its first, or its best if that fails; and their losses."""
    has_failed = losses[:, 0] > _FAILED_LOSS
    chosen = torch.where(has_failed, losses.argmin(1), 0)
    runs = torch.arange(len(masks), device=masks.device)
    return masks[runs, chosen], losses[runs, chosen]


def _within_budget(logits: Tensor, runs: Tensor, budget: int | None) -> tuple[Tensor, Tensor]:
    """Lower ``logits`` in place to meet the budget, and give the runs' probabilities and masks."""
    if budget is not None:
        logits -= _excess(logits, budget)
    probs = logits[runs].sigmoid()
    return probs, round_probs(probs, budget)


def _excess(logits: Float[Tensor, "run layer segment"], budget: float) -> Float[Tensor, "run 1 1"]:
    """How far to lower the logits for the probabilities to sum to at most ``budget``."""
    low = torch.zeros_like(logits[:, :1, :1])
    high = logits.amax((1, 2), keepdim=True).clamp(min=0) + 20
    for _ in range(24):
        middle = (low + high) / 2
        over = (logits - middle).sigmoid().sum((1, 2), keepdim=True) > budget
        low, high = middle.where(over, low), high.where(over, middle)
    return high
