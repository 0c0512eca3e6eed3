"""Soft gates, learned by gradient descent. The idea is SITE's, for heads."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from dyvec_tl.search.base import Problem, Step, check_positive
from dyvec_tl.search.descent import descend


@dataclass(frozen=True)
class Soft:
    """The mask is the sigmoid of its logits, which begin at ``start``.

    Attributes:
        race: Keep the two best strategies after a quarter of the steps.
    """

    steps: int = 12
    rate: float = 0.4
    start: float = -1.0
    race: bool = True

    def __post_init__(self) -> None:
        check_positive(self, "steps", "rate")

    def __call__(self, problem: Problem, generator: torch.Generator) -> Iterator[Step]:
        logits = problem.full(self.start)
        return descend(problem, logits, torch.sigmoid, self.steps, self.rate, self.race)
