"""Algorithm 1, exactly as printed, and its rule for the final mask (Eq. 8)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from dyvec_tl.search.base import (
    Circumstances,
    Masks,
    Problem,
    Step,
    Tuning,
    check_positive,
    top_positions,
)
from dyvec_tl.search.objectives import Objective


def round_probs(probs: Masks, budget: int | None = None) -> Masks:
    """Keep the ceil(sum p) highest ``probs`` (line 11 and Eq. 8), and at most ``budget``."""
    count = probs.sum((1, 2)).ceil()
    return top_positions(probs, count if budget is None else count.clamp(max=budget))


@dataclass(frozen=True)
class Paper(Tuning):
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

    def fit_defaults(self, fit: Circumstances) -> dict[str, Any]:
        return super().fit_defaults(fit) | {"objective": Objective("ce")}

    def check(self, config: Any) -> None:
        departures = {
            "with no budget": config.budget is not None,
            "on cross-entropy": config.objective != Objective("ce"),
            "on the shots of one prompt": config.has_more_data(),
        }
        if broken := [rule for rule, is_broken in departures.items() if is_broken]:
            raise ValueError(
                f"The 'paper' search stays as printed, {broken[0]}. Use another search."
            )
