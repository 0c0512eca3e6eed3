"""Running a search, and choosing the strategy and the step that a fit ends on."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, repeat
from typing import NamedTuple

import torch
import xxhash
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.edits.edit import count_positions
from dyvec_tl.fitting.batches import Batch, BatchBuilder, Gates, Runs, TrainingSet, from_shots
from dyvec_tl.fitting.more_data import MoreData, with_more_data
from dyvec_tl.methods.latents import Extractor
from dyvec_tl.models.heads import head_pairs
from dyvec_tl.progress import track
from dyvec_tl.prompts import check_reachable
from dyvec_tl.search import Curve, Examples, Problem, Step
from dyvec_tl.search.config import FitConfig
from dyvec_tl.tasks.examples import Shots

_CHECKPOINTS = 4
_CHECKS, _PATIENCE = 8, 3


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
    def scored(self, batches: Iterable[Batch], numbers: list[int]) -> list[Choice]:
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
class Outcome:
    """A finished search, and the place that was chosen to end it on."""

    trace: Trace
    choice: Choice
    noise_seed: int


def training_set(
    extractor: Extractor, config: FitConfig, shots: Shots, more: MoreData, latents: Tensor | None
) -> TrainingSet:
    check_reachable(extractor.encoder, shots, "shots")
    check_reachable(extractor.encoder, more.train, "training rows")
    strategies = torch.tensor(config.strategies, device=extractor.adapter.device)
    builder = BatchBuilder(extractor, config.site, config.steer, config.objective, strategies)
    if config.has_more_data(len(shots)):
        return with_more_data(builder, config, shots, more, latents)
    return from_shots(builder, config, shots, latents, config.selection != "loss")


def run_search(config: FitConfig, shots: Shots, training: TrainingSet) -> Outcome:
    """Search, and choose as the config says. With no rows to hold out, the training loss does."""
    strategies = torch.tensor(config.strategies, device=training.latents.device)
    # With the user's seed alone, unrelated fits would share their noise.
    noise_seed = xxhash.xxh32_intdigest(json.dumps([config.seed, config.site, [*shots]]).encode())
    held, batches = training.held_out, training.batches
    length = getattr(config.search, "steps", None)
    watch = EarlyStop(held.batches, length) if held and training.is_streamed else None
    trace = Trace([], strategies)
    for step in track(_steps(config, training, len(strategies), noise_seed), "Searching", length):
        trace.steps.append(step)
        if watch and watch(trace):
            break
    if config.selection == "shots":
        choices = trace.scored([training.true_answers], trace.candidates()[-1:])
    elif watch is not None:
        choices = watch.choices(trace)
    elif held is not None:
        choices = trace.scored(held.batches, trace.checkpoints())
    elif len(batches) > 1:  # Then the steps' own losses are on different examples.
        choices = trace.scored(batches, trace.candidates()[-1:])
    else:
        choices = trace.by_own_losses()
    return Outcome(trace, _best(choices), noise_seed)


def _steps(
    config: FitConfig, training: TrainingSet, n_runs: int, noise_seed: int
) -> Iterator[Step]:
    """The search's steps, as it takes the batches in turn, with masks of the whole model."""
    assert config.segments is not None
    adapter = training.true_answers.scorer.adapter
    layers, n_heads, device = adapter.n_layers, adapter.n_heads, training.latents.device
    heads = head_pairs(config.heads or (), layers, n_heads)
    shape = (len(heads), config.segments // n_heads) if heads else (layers, config.segments)
    places = torch.tensor([layer * n_heads + head for layer, head in heads], device=device)

    def whole(gates: Tensor) -> Tensor:
        """With ``heads``, the search sees only their gates, and all the others are 0."""
        if not heads:
            return gates
        shut = gates.new_zeros(*gates.shape[:-2], layers * n_heads, shape[1])
        every = shut.index_copy(-2, places, gates)
        return rearrange(every, "... (layer head) part -> ... layer (head part)", layer=layers)

    def losses(batch: Batch, gates: Gates, runs: Runs) -> Tensor:
        return batch.losses(whole(gates), runs)

    endless = chain.from_iterable(repeat(training.batches))  # cycle() would keep every batch.
    turns = (Examples(batch.size, partial(losses, batch)) for batch in endless)
    budget = count_positions(config.budget, layers * config.segments) if config.budget else None
    problem = Problem(
        loss=lambda masks, runs: next(turns).losses(masks, runs).mean(-1),
        shape=shape,
        n_runs=n_runs,
        device=device,
        budget=budget,
        may_drop=True,
        batches=turns,
    )
    for step in config.search(problem, torch.Generator().manual_seed(noise_seed)):
        # A search may go on to change its tensors in place.
        runs, probs, masks, step_losses = (part.detach().clone() for part in step[:4])
        yield Step(runs, whole(probs), whole(masks), step_losses, step.candidate)


def _best(choices: Sequence[Choice]) -> Choice:
    """The lowest score. A tie goes to the later step, and then to the earlier strategy."""
    finite = [choice for choice in choices if math.isfinite(choice.score)]
    if not finite:
        raise ValueError("No mask had a finite loss. Try float32 or bfloat16, or a smaller beta.")
    return min(finite, key=lambda choice: (choice.score, -choice.step, choice.run))


class EarlyStop:
    """Scores a search on held-out batches at each eighth of its steps, until it stops gaining."""

    def __init__(self, batches: list[Batch], steps: int | None) -> None:
        self._batches, self._every = batches, max(1, (steps or 64) // _CHECKS)
        self._checks: dict[int, list[Choice]] = {}

    def __call__(self, trace: Trace) -> bool:
        number = len(trace.steps) - 1
        is_due = (number + 1) % self._every == 0
        if not is_due or not trace.steps[number].candidate:
            return False
        self._checks[number] = trace.scored(self._batches, [number])
        lowest = [min(choices).score for choices in self._checks.values()]
        return len(lowest) - lowest.index(min(lowest)) > _PATIENCE

    def choices(self, trace: Trace) -> list[Choice]:
        """Those that were checked, and the last step."""
        if (last := trace.candidates()[-1]) not in self._checks:
            self._checks[last] = trace.scored(self._batches, [last])
        return [choice for choices in self._checks.values() for choice in choices]
