"""Running a search, and keeping every step that it takes."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import NamedTuple

import torch
import xxhash
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.config import FitConfig
from dyvec_tl.fitting.training import Batch, Strategies, TrainingSet
from dyvec_tl.interventions.segments import count_positions, widen
from dyvec_tl.progress import track
from dyvec_tl.search import Curve, Examples, Problem, Step
from dyvec_tl.search.base import Masks
from dyvec_tl.sites import Site
from dyvec_tl.tasks.examples import Example

Score = Callable[[Masks, Strategies], Float[Tensor, " sample"]]

_CHECKPOINTS = 4
_START_DOUBT = 0.15


class Choice(NamedTuple):
    """A place for a search to end, and its score, which is lower for a better one."""

    score: float
    step: int
    run: int


@dataclass(frozen=True, eq=False)
class Trace:
    """Every step that a search took.

    Attributes:
        is_refining: Whether the first step is a map that is worth keeping.
    """

    steps: list[Step]
    strategies: Float[Tensor, "run 2"]
    is_refining: bool = False

    def at(self, step: int, run: int) -> tuple[Tensor, Tensor, list[float]]:
        """The mask, the probabilities and the strategy there."""
        found = self.steps[step]
        row = found.runs.tolist().index(run)
        return found.masks[row], found.probs[row], self.strategies[run].tolist()

    def curves(self) -> tuple[Curve, ...]:
        losses: dict[int, list[float]] = defaultdict(list)
        sizes: dict[int, list[float]] = defaultdict(list)
        for step in self.steps:
            for run, loss, mask in zip(step.runs.tolist(), step.losses, step.masks, strict=True):
                losses[run].append(float(loss))
                sizes[run].append(float(mask.sum()))
        return tuple(
            Curve(alpha, beta, tuple(losses[run]), tuple(sizes[run]))
            for run, (alpha, beta) in enumerate(self.strategies.tolist())
        )

    def candidates(self) -> list[int]:
        """The steps that the search may end on."""
        if not (found := [n for n, step in enumerate(self.steps) if step.candidate]):
            raise ValueError("The search yielded no step that it may end on.")
        return found

    def checkpoints(self) -> list[int]:
        """A few evenly spaced candidates, from the last one back."""
        candidates = self.candidates()
        spaced = candidates[:: -((len(candidates) - 1) // _CHECKPOINTS + 1)]
        return list(dict.fromkeys(spaced + candidates[:1])) if self.is_refining else spaced

    def by_own_losses(self) -> list[Choice]:
        """Every candidate, scored by its training loss, which is the paper's rule."""
        return [c for n in self.candidates() for c in self._choices(n, self.steps[n].losses)]

    @torch.no_grad()
    def scored(self, batches: Iterable[Score], numbers: list[int]) -> list[Choice]:
        """These steps, scored by their mean loss on ``batches``."""
        steps = [self.steps[n] for n in numbers]
        masks, runs = torch.cat([s.masks for s in steps]), torch.cat([s.runs for s in steps])
        scores = torch.stack([batch(masks, self.strategies[runs]) for batch in batches]).mean(0)
        parts = zip(numbers, scores.split([len(step.runs) for step in steps]), strict=True)
        return [choice for n, part in parts for choice in self._choices(n, part)]

    def _choices(self, n: int, scores: Tensor) -> list[Choice]:
        pairs = zip(scores.tolist(), self.steps[n].runs.tolist(), strict=True)
        return [Choice(score, n, run) for score, run in pairs]


@dataclass(frozen=True, eq=False)
class SearchRunner:
    """A fit's search, the seed of its generator, and the binary mask that it starts from."""

    config: FitConfig
    noise_seed: int
    start: Float[Tensor, "layer segment"] | None = None

    def drafts(self, training: TrainingSet) -> bool:
        """Only the fused back end has a draft."""
        is_fused = training.batches[0].scorer.backend.name == "fused"
        return self.config.precision == "draft" and is_fused

    def trace(
        self,
        training: TrainingSet,
        strategies: Float[Tensor, "run 2"],
        segments: int,
        may_drop: bool = True,
        stop: int | None = None,
        should_stop: Callable[[Trace], bool] | None = None,
    ) -> Trace:
        config, draft, used = self.config, self.drafts(training), [training.batches[0]]

        def in_turn() -> Iterator[Examples]:
            # Not itertools.cycle, which would hold on to every batch.
            for batch in chain.from_iterable(repeat(training.batches)):
                used[0] = batch
                yield batch.as_examples(strategies, draft)

        turns, shape = in_turn(), (len(training.latents), segments)
        problem = Problem(
            lambda masks, runs: next(turns).losses(masks, runs).mean(-1),
            shape,
            len(strategies),
            strategies.device,
            config.budget and count_positions(config.budget, shape[0] * shape[1]),  # type: ignore[arg-type]
            may_drop,
            turns,
            None if self.start is None else start_probs(widen(self.start, segments)),
            draft,
        )
        search = config.search(problem, torch.Generator().manual_seed(self.noise_seed))
        trace, batches = Trace([], strategies, self.start is not None), []
        total = stop or getattr(config.search, "steps", None)
        for step in track(islice(search, stop), "Searching", total):
            trace.steps.append(copy_of(step))
            if draft and training.is_streamed:
                trace.steps[-1:] = _with_exact_losses(trace.steps[-1:], used, strategies)
            elif draft:
                batches.append(used[0])
            if should_stop and should_stop(trace):
                break
        trace.steps[:] = _with_exact_losses(trace.steps, batches, strategies)
        return trace


def noise_seed(seed: int, site: Site, rows: Iterable[Example]) -> int:
    """A search's own seed. With the user's alone, unrelated maps would share their noise."""
    return xxhash.xxh32_intdigest(json.dumps([seed, site, list(rows)]).encode())


def copy_of(step: Step) -> Step:
    """A search may go on to change its tensors in place."""
    return Step._make([*(part.detach().clone() for part in step[:4]), step.candidate])


def start_probs(mask: Float[Tensor, "layer segment"]) -> Float[Tensor, "layer segment"]:
    """Probabilities that round to the mask, and leave a search room to move."""
    on = mask.sum()
    elsewhere = (0.999 * _START_DOUBT * on / (mask.numel() - on)).clamp(1e-4, _START_DOUBT)
    return torch.where(mask > 0, 1 - _START_DOUBT, elsewhere)


@torch.no_grad()
def _with_exact_losses(steps: list[Step], batches: list[Batch], strategies: Tensor) -> list[Step]:
    """The steps, with each mask scored exactly on its step's batch. A repeat is scored once."""
    exact = list(steps)
    for batch in dict.fromkeys(batches):
        numbers = [n for n, used in enumerate(batches) if used is batch]
        masks = torch.cat([steps[n].masks for n in numbers])
        runs = torch.cat([steps[n].runs for n in numbers])
        keys = torch.cat([runs[:, None], masks.flatten(1)], dim=1)
        distinct, back = keys.unique(dim=0, return_inverse=True)
        distinct_masks = distinct[:, 1:].unflatten(1, masks.shape[1:])
        losses = batch(distinct_masks, strategies[distinct[:, 0].long()])[back]
        for n, part in zip(
            numbers, losses.split([len(steps[n].runs) for n in numbers]), strict=True
        ):
            exact[n] = steps[n]._replace(losses=part)
    return exact
