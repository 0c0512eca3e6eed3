"""Algorithm 1, exactly as printed, and its rule for the final mask (Eq. 8)."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from dyvec_tl.search.base import Masks, Problem, Step, check_positive, top_positions


def round_probs(probs: Masks, budget: int | None = None) -> Masks:
    """Keep the ceil(sum p) highest ``probs`` (line 11 and Eq. 8), and at most ``budget``."""
    count = probs.sum((1, 2)).ceil()
    return top_positions(probs, count if budget is None else count.clamp(max=budget))


@dataclass(frozen=True)
class Paper:
    """One mask a step, the raw reward, and plain ascent on the probabilities.

    The paper gives no values for ``steps``, ``rate`` or ``epsilon``, so these are ours.
    """

    steps: int = 100
    rate: float = 0.002
    epsilon: float = 0.01

    def __post_init__(self) -> None:
        check_positive(self, "steps", "rate", "epsilon")

    @torch.no_grad()
    def __call__(self, problem: Problem, generator: torch.Generator) -> Iterator[Step]:
        runs, p = problem.runs, problem.full(0.5)
        for _ in range(self.steps):
            m = (problem.uniform(generator, len(runs)) < p).float()
            reward = -problem.loss(m, runs)
            yield Step(runs, p, m, -reward, candidate=False)
            p = p + self.rate * (m - p) / (p * (1 - p)) * reward[:, None, None]
            p = p.clamp(self.epsilon, 1 - self.epsilon)
        masks = round_probs(p)
        yield Step(runs, p, masks, problem.loss(masks, runs))
