"""The two searches that follow the loss's gradient."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dyvec_tl.search.base import (
    Problem,
    Step,
    allowance,
    check_positive,
    straight_through,
    survivors,
    top_positions,
)

_CUTS = {1 / 4: 2}


@dataclass(frozen=True)
class Descent:
    """The settings and the loop of a search that follows the loss's gradient.

    Attributes:
        race: Of more than two strategies, keep the best two after a quarter of the steps.
    """

    steps: int = 12
    rate: float = 0.4
    start: float = -1.0
    race: bool = True

    def __post_init__(self) -> None:
        check_positive(self, "steps", "rate")

    def _descend(
        self, problem: Problem, logits: Tensor, gate: Callable[[Tensor], Tensor]
    ) -> Iterator[Step]:
        """Adam on ``logits``, with ``gate(logits)`` as the mask and the sigmoid's gradient.

        The rate falls to zero and momentum is low. Otherwise the labels' balance swings from step
        to step, and accuracy depends on where the swing happens to end.
        """
        steps, rate = self.steps, self.rate
        runs = problem.runs
        # Adam moves all positions at one speed, but a budget should go to those that matter most.
        # A large epsilon slows the positions whose gradients are small beside the largest.
        optimiser = torch.optim.Adam(
            [logits], betas=(0.5, 0.9), eps=0.3 if problem.budget else 1e-8
        )
        cuts = _CUTS if self.race and problem.may_drop else {}
        for step in range(steps):
            allowed = allowance(problem, step, steps)
            probs, masks = logits[runs].sigmoid(), gate(logits[runs])
            if allowed is not None:
                masks = masks * top_positions(probs, allowed)
            logits.grad = torch.zeros_like(logits)
            if step + 1 < steps:
                losses, logits.grad[runs] = straight_through(problem, probs, masks, runs)
            else:
                losses = problem.loss(masks, runs).detach()
            if problem.budget:
                logits.grad /= logits.grad.abs().amax((1, 2), keepdim=True) + 1e-20
            yield Step(runs, probs, masks, losses, allowed == problem.budget)
            optimiser.param_groups[0]["lr"] = rate * (1 - step / steps)
            optimiser.step()
            runs = survivors(runs, losses, step, steps, cuts)


@dataclass(frozen=True)
class Gradient(Descent):
    """A binary mask, learned with the straight-through estimator (Bengio et al., 2013).

    A position is on while its logit is positive, and learns as if it were the logit's sigmoid.
    The logits begin at ``start`` plus logistic noise. Equal logits would cross zero together, and
    flip half the mask in one step.

    Attributes:
        steps: The number of gradient steps.
        rate: Adam's first learning rate.
        race: Of more than two strategies, keep the best two after a quarter of the steps.
    """

    def __call__(self, problem: Problem, generator: torch.Generator) -> Iterator[Step]:
        logits = self.start + problem.uniform(generator).logit(1e-3).repeat(problem.n_runs, 1, 1)
        if problem.budget:  # The logits' order decides the mask, and noise would drown it.
            logits /= 100
        return self._descend(problem, logits, lambda x: (x > 0).float())


@dataclass(frozen=True)
class Soft(Descent):
    """Soft gates, after SITE's: the mask is the sigmoid of logits that begin at ``start``.

    Attributes:
        steps: The number of gradient steps.
        rate: Adam's first learning rate.
        race: Of more than two strategies, keep the best two after a quarter of the steps.
    """

    def __call__(self, problem: Problem, generator: torch.Generator) -> Iterator[Step]:
        return self._descend(problem, problem.full(self.start), torch.sigmoid)
