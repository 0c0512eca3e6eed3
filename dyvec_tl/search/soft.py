"""Soft gates, learned by gradient descent. The idea is SITE's, for heads."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from dyvec_tl.search.base import Problem, Step
from dyvec_tl.search.descent import Descent


@dataclass(frozen=True)
class Soft(Descent):
    """The mask is the sigmoid of its logits, which begin at ``start``."""

    def __call__(self, problem: Problem, generator: torch.Generator) -> Iterator[Step]:
        logits = problem.first_logits(self.start)
        return self._descend(problem, logits, torch.sigmoid)
