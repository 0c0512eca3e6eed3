"""Rows, and the one function that turns a search's gates into what the engine runs on them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from jaxtyping import Float, Int
from torch import Tensor

from dyvec_tl.edits.batch import EditBatch
from dyvec_tl.engine.scoring import NodeLoss, RowScorer
from dyvec_tl.models.sites import Site
from dyvec_tl.search.options import Steer

Gates = Float[Tensor, "sample *example layer segment"]
Runs = Int[Tensor, " sample"]
"""For each sample, the number of the run that it belongs to."""

Gating = Callable[[Gates, Runs], EditBatch]
"""What the gates mean. A new kind of gate needs one such function, and nothing else."""


class Scored(Protocol):
    """What the runner needs of a batch."""

    @property
    def size(self) -> int: ...

    def losses(
        self, gates: Gates, runs: Runs, draft: bool = False
    ) -> Float[Tensor, "sample example"]: ...


@dataclass(frozen=True, eq=False)
class Batch:
    """A few examples, and the loss on them: by default, cross-entropy."""

    scorer: RowScorer
    gating: Gating
    loss: NodeLoss | None = None

    @property
    def size(self) -> int:
        return len(self.scorer.answers)

    def losses(
        self, gates: Gates, runs: Runs, draft: bool = False
    ) -> Float[Tensor, "sample example"]:
        return self.scorer.losses(self.gating(gates, runs), self.loss, draft=draft)


def injecting(
    site: Site,
    steer: Steer,
    latents: Float[Tensor, "*example part layer d"],
    strategies: Float[Tensor, "run 2"],
) -> Gating:
    """Gates that inject ``latents``, with each run's own (alpha, beta).

    A second part, if there is one, holds the answer latents.
    """
    last, *answer = latents.unbind(-3)

    def edits(gates: Gates, runs: Runs) -> EditBatch:
        alphas, betas = strategies[runs].T
        return EditBatch.of_masks(site, gates, last, alphas, betas, steer, *answer)

    return edits


def reading(means: Float[Tensor, "3 layer d"] | None) -> Gating:
    """Gates that let heads read the demonstrations."""
    return lambda gates, _: EditBatch.of_readers(gates, means)
