"""Running a search, and keeping every step that it takes."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import NamedTuple

import torch
import xxhash
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.edits.segments import count_positions
from dyvec_tl.fitting.batches import Scored
from dyvec_tl.models.sites import Site
from dyvec_tl.progress import track
from dyvec_tl.search import Curve, Examples, Problem, Search, Step
from dyvec_tl.tasks.examples import Example

_CHECKPOINTS = 4


class Choice(NamedTuple):
    """A place for a search to end, and its score, which is lower for a better one."""

    score: float
    step: int
    run: int


@dataclass(frozen=True, eq=False)
class Trace:
    """Every step that a search took."""

    steps: list[Step]
    strategies: Float[Tensor, "run 2"]

    def at(self, step: int, run: int) -> tuple[Tensor, Tensor, list[float]]:
        """The mask, the probabilities and the strategy there."""
        found = self.steps[step]
        row = found.runs.tolist().index(run)
        return found.masks[row], found.probs[row], self.strategies[run].tolist()

    def curves(self) -> tuple[Curve, ...]:
        losses: dict[int, list[float]] = defaultdict(list)
        sizes: dict[int, list[float]] = defaultdict(list)
        columns = [(s.runs, s.losses, s.masks.sum((1, 2))) for s in self.steps]
        joined = [torch.cat(parts).to(self.strategies) for parts in zip(*columns, strict=True)]
        rows = iter(torch.stack(joined, dim=1).tolist())  # In one read from the device.
        for step in self.steps:
            for run, loss, size in islice(rows, len(step.runs)):
                losses[int(run)].append(loss)
                sizes[int(run)].append(size)
        return tuple(
            Curve(alpha, beta, tuple(losses[run]), tuple(sizes[run]))
            for run, (alpha, beta) in enumerate(self.strategies.tolist())
            if run in losses
        )

    def candidates(self) -> list[int]:
        """The steps that the search may end on."""
        if not (found := [n for n, step in enumerate(self.steps) if step.candidate]):
            raise ValueError("The search yielded no step that it may end on.")
        return found

    def checkpoints(self) -> list[int]:
        """A few evenly spaced candidates, from the last one back."""
        candidates = self.candidates()
        return candidates[:: -((len(candidates) - 1) // _CHECKPOINTS + 1)]

    def by_own_losses(self) -> list[Choice]:
        """Every candidate, scored by its training loss, which is the paper's rule."""
        numbers = self.candidates()
        return self._choices(numbers, torch.cat([self.steps[n].losses for n in numbers]))

    @torch.no_grad()
    def scored(self, batches: Iterable[Scored], numbers: list[int]) -> list[Choice]:
        """These steps, scored by their mean loss on ``batches``."""
        steps = [self.steps[n] for n in numbers]
        masks, runs = torch.cat([s.masks for s in steps]), torch.cat([s.runs for s in steps])
        scores = torch.stack([batch.losses(masks, runs).mean(-1) for batch in batches]).mean(0)
        return self._choices(numbers, scores)

    def _choices(self, numbers: list[int], scores: Tensor) -> list[Choice]:
        steps = [n for n in numbers for _ in range(len(self.steps[n].runs))]
        runs = torch.cat([self.steps[n].runs for n in numbers])
        return list(map(Choice, scores.tolist(), steps, runs.tolist()))


@dataclass(frozen=True, eq=False)
class Runner:
    """Runs a search on batches of any kind of gate, for ``fit`` and ``fit_map`` alike.

    Attributes:
        strategies: The (alpha, beta) of each run.
        shape: The number of layers and of segments.
    """

    search: Search
    noise_seed: int
    strategies: Float[Tensor, "run 2"]
    shape: tuple[int, int]
    budget: float | None = None

    def trace(
        self,
        batches: Sequence[Scored],
        *,
        may_drop: bool = True,
        should_stop: Callable[[Trace], bool] | None = None,
    ) -> Trace:
        """Take the batches in turn, beginning from the binary mask ``start`` if there is one."""
        # Not itertools.cycle, which would hold on to every batch.
        endless = chain.from_iterable(repeat(batches))
        turns = (Examples(batch.size, batch.losses) for batch in endless)
        problem = Problem(
            lambda masks, runs: next(turns).losses(masks, runs).mean(-1),
            self.shape,
            len(self.strategies),
            self.strategies.device,
            None if self.budget is None else count_positions(self.budget, math.prod(self.shape)),
            may_drop,
            turns,
        )
        search = self.search(problem, torch.Generator().manual_seed(self.noise_seed))
        trace = Trace([], self.strategies)
        for step in track(search, "Searching", getattr(self.search, "steps", None)):
            # A search may go on to change its tensors in place.
            parts = (part.detach().clone() for part in step[:4])
            trace.steps.append(Step._make([*parts, step.candidate]))
            if should_stop and should_stop(trace):
                break
        return trace


def noise_seed(seed: int, site: Site, rows: Iterable[Example]) -> int:
    """A search's own seed. With the user's alone, unrelated maps would share their noise."""
    return xxhash.xxh32_intdigest(json.dumps([seed, site, list(rows)]).encode())
