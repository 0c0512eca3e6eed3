"""A binary mask, learned with the straight-through estimator (Bengio et al., 2013)."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from dyvec_tl.search.base import Problem, Step
from dyvec_tl.search.descent import Descent


@dataclass(frozen=True)
class Gradient(Descent):
    """A position is on while its logit is positive, and learns as if it were the logit's sigmoid.

    The logits begin at ``start`` plus logistic noise. Equal logits would cross zero together, and
    flip half the mask in one step.
    """

    def __call__(self, problem: Problem, generator: torch.Generator) -> Iterator[Step]:
        logits = problem.first_logits(self.start)
        if problem.start is None:
            logits += problem.uniform(generator).logit(1e-3)
            if problem.budget:  # The logits' order decides the mask, and noise would drown it.
                logits /= 100
        return self._descend(problem, logits, lambda x: (x > 0).float())
