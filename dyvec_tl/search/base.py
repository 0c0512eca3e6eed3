"""The protocol between ``fit`` and a search. A search sees losses, and never a model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dyvec_tl.errors import NoGradientError

Masks = Float[Tensor, "sample layer segment"]


class Examples(NamedTuple):
    """A batch of ``size`` examples, on which ``losses(masks, runs)`` gives each its own mask."""

    size: int
    losses: Callable[
        [Float[Tensor, "sample example layer segment"], Int[Tensor, " sample"]],
        Float[Tensor, "sample example"],
    ]


@dataclass(frozen=True)
class Problem:
    """Independent searches to run side by side: one *run* for each (alpha, beta) strategy.

    Attributes:
        loss: ``loss(masks, runs)`` is the loss of each mask in the run named beside it. It is
            differentiable. All the masks of one call are scored on the same examples.
        shape: The number of layers and of segments. In a fit with ``heads``, it is the number of
            those heads and of the segments in each.
        n_runs: The number of runs.
        device: Where the masks must be.
        budget: The most positions that a final mask may use.
        may_drop: Whether runs that fall behind may be abandoned.
        batches: The batches that ``loss`` is the mean over, if it has any; see ``next_examples``.
    """

    loss: Callable[[Masks, Int[Tensor, " sample"]], Float[Tensor, " sample"]]
    shape: tuple[int, int]
    n_runs: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    budget: int | None = None
    may_drop: bool = False
    batches: Iterator[Examples] | None = None

    def next_examples(self, apart: bool = True) -> Examples:
        """The batch that ``loss`` would use next. Unless ``apart``, it counts as one example."""
        if apart and self.batches is not None:
            return next(self.batches)
        return Examples(1, lambda masks, runs: self.loss(masks[:, 0], runs)[:, None])

    @property
    def runs(self) -> Int[Tensor, " run"]:
        return torch.arange(self.n_runs, device=self.device)

    def full(self, value: float) -> Float[Tensor, "run layer segment"]:
        """Return masks that hold ``value`` at each position of each run."""
        return torch.full((self.n_runs, *self.shape), float(value), device=self.device)

    def uniform(
        self, generator: torch.Generator, *lead: int
    ) -> Float[Tensor, "*lead layer segment"]:
        """Return noise in [0, 1) for each position.

        Args:
            generator: The search's generator. It draws on the CPU, so a seed means the same on
                every device.
            lead: The sizes of any axes before the layer's.
        """
        return torch.rand(*lead, *self.shape, generator=generator, device="cpu").to(self.device)


class Step(NamedTuple):
    """One step of a search: the mask of each run that is still going, and that mask's loss.

    Attributes:
        runs: The numbers of those runs.
        probs: Each run's probability for each position.
        masks: Each run's mask.
        losses: Each mask's loss.
        candidate: Whether the search may end here. The last step must be one.
    """

    runs: Int[Tensor, " run"]
    probs: Float[Tensor, "run layer segment"]
    masks: Float[Tensor, "run layer segment"]
    losses: Float[Tensor, " run"]
    candidate: bool = True


class Search(Protocol):
    """A generator of steps. ``fit`` keeps the history, and picks the run and the step to end on."""

    def __call__(self, problem: Problem, generator: torch.Generator) -> Iterator[Step]: ...


@dataclass(frozen=True)
class Curve:
    """One strategy's training loss and mask size at each step, until it ended or was dropped.

    Attributes:
        alpha: The strategy's weight of the original activation.
        beta: The strategy's weight of the latents.
        losses: The training loss at each step.
        sizes: The sum of the gates at each step.
    """

    alpha: float
    beta: float
    losses: tuple[float, ...]
    sizes: tuple[float, ...]


def top_positions(probs: Masks, count: Tensor | int) -> Masks:
    """A mask of the ``count`` highest positions of each sample. Ties go to the earliest."""
    order = probs.flatten(1).argsort(descending=True, stable=True)
    count = count[:, None] if isinstance(count, Tensor) else count
    return (order.argsort() < count).view_as(probs).float()


def straight_through(
    problem: Problem, probs: Masks, masks: Masks, runs: Int[Tensor, " run"]
) -> tuple[Float[Tensor, " run"], Masks]:
    """Each mask's loss, and its gradient in the logits as if the mask were ``probs``.

    For a binary mask the estimate is biased, but one backward pass sees every position.
    """
    masks = masks.detach().requires_grad_()
    try:
        with torch.enable_grad():
            losses = problem.loss(masks, runs)
            (slopes,) = torch.autograd.grad(losses.sum(), masks)
    except RuntimeError as error:
        with torch.no_grad():  # An error that has nothing to do with gradients is raised here too.
            problem.loss(masks.detach(), runs)
        reason = str(error).partition("\n")[0]
        raise NoGradientError(f"No gradient could be computed: {reason}") from error
    return losses.detach(), slopes * probs * (1 - probs)


def allowance(problem: Problem, step: int, steps: int) -> int | None:
    """How many positions may be open: all at first, narrowing to the budget by half way."""
    if problem.budget is None:
        return None
    ratio = max(1, problem.shape[0] * problem.shape[1] / problem.budget)
    return round(problem.budget * ratio ** max(0, 1 - 2 * (step + 1) / steps))


def survivors(
    runs: Tensor, losses: Tensor, step: int, steps: int, cuts: dict[float, int]
) -> Tensor:
    """The runs to go on with. ``cuts`` says how many remain after each fraction of the steps."""
    keep = min([len(runs), *(n for at, n in cuts.items() if step + 1 >= at * steps)])
    return runs if keep == len(runs) else runs[losses.argsort(stable=True)[:keep].sort().values]


def check_positive(search: object, *fields: str) -> None:
    for name in fields:
        if not (value := getattr(search, name)) > 0:
            raise ValueError(f"{type(search).__name__}'s {name}={value!r} must be above 0.")
