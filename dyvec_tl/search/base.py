"""The protocol between ``fit`` and a search. A search sees losses, and never a model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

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
        shape: The number of layers and of segments.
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


class Circumstances(NamedTuple):
    """What a search's defaults may depend on.

    Attributes:
        rows: How many rows the fit has besides the shots of one prompt.
        has_gradient: Whether the loss's gradient can be relied on. That of a user's own loss may
            be the gradient of only a part of it.
    """

    classification: bool
    rows: int = 0
    has_gradient: bool = True
    has_budget: bool = False


class Tuning:
    """What a search asks of a fit. Each built-in search overrides the parts that differ for it.

    A search of your own gets these defaults, which are the paper's.
    """

    rows_per_step: ClassVar[int] = 8
    """How many rows a step trains on, when a fit has more rows than its shots."""

    @classmethod
    def named(cls, fit: Circumstances) -> Self:
        """The search that its name stands for."""
        return cls()

    @classmethod
    def steps_for(cls, rows: int) -> int:
        """With more rows, a search makes one pass over them, within limits."""
        return min(max(rows // cls.rows_per_step, 64), 128)

    def fit_defaults(self, fit: Circumstances) -> dict[str, Any]:
        """The fit's settings that suit this search. These are S = H and Table 14's strategies."""
        strategies = [(alpha, beta) for alpha in (0, 1) for beta in (1, 2, 4)]
        return {"segments_per_head": 1, "strategies": strategies}

    def check(self, config: Any) -> None:
        """Refuse a ``FitConfig`` that this search can't run."""


def fine_gates(segments_per_head: int, fit: Circumstances) -> dict[str, Any]:
    """With fine gates any strategy can fit the shots. So their loss can't rule out a strength that
    generalises badly, which is a weak one for classification or a strong one for open answers.
    """
    beta = 2 if fit.classification else 1
    return {"segments_per_head": segments_per_head, "strategies": [(0, beta), (1, beta)]}


def tuning_of(search: Search) -> Tuning:
    return search if isinstance(search, Tuning) else Tuning()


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


def excess(logits: Float[Tensor, "run layer segment"], budget: float) -> Float[Tensor, "run 1 1"]:
    """How far to lower the logits for the probabilities to sum to at most ``budget``."""
    low = torch.zeros_like(logits[:, :1, :1])
    high = logits.amax((1, 2), keepdim=True).clamp(min=0) + 20
    for _ in range(24):
        middle = (low + high) / 2
        over = (logits - middle).sigmoid().sum((1, 2), keepdim=True) > budget
        low, high = middle.where(over, low), high.where(over, middle)
    return high


def straight_through(
    problem: Problem, probs: Masks, masks: Masks, runs: Int[Tensor, " run"]
) -> tuple[Float[Tensor, " run"], Masks]:
    """Each mask's loss, and its gradient in the logits as if the mask were ``probs``.

    For a binary mask the estimate is biased, but one backward pass sees every position.
    """
    masks = masks.detach().requires_grad_()
    with torch.enable_grad():
        losses = problem.loss(masks, runs)
        (slopes,) = torch.autograd.grad(losses.sum(), masks)
    return losses.detach(), slopes * probs * (1 - probs)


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
