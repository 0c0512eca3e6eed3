"""From a config and the data to the strategy and the step that a fit ends on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dyvec_tl.fitting.batches import Batch, BatchBuilder
from dyvec_tl.fitting.more_data import MoreData, with_more_data
from dyvec_tl.fitting.tracing import Choice, Runner, Trace, noise_seed
from dyvec_tl.fitting.training import TrainingSet, from_shots
from dyvec_tl.methods.latents import Extractor
from dyvec_tl.prompts.reachability import check_reachable
from dyvec_tl.search.config import FitConfig
from dyvec_tl.tasks.examples import Shots

_CHECKS, _PATIENCE = 8, 3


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
    return from_shots(builder, config, shots, latents, config.selection == "held-out")


def run_search(config: FitConfig, shots: Shots, training: TrainingSet) -> Outcome:
    """Search, and choose on held-out rows if there are any, or else by the training loss."""
    assert config.segments is not None
    strategies = torch.tensor(config.strategies, device=training.latents.device)
    noise, shape = noise_seed(config.seed, config.site, shots), training.latents.shape
    runner = Runner(config.search, noise, strategies, (shape[1], config.segments), config.budget)
    held, batches = training.held_out, training.batches
    watch = None
    if held is not None and training.is_streamed:
        watch = EarlyStop(held.batches, getattr(config.search, "steps", None))
    trace = runner.trace(batches, should_stop=watch)
    if watch is not None:
        choices = watch.choices(trace)
    elif held is not None:
        choices = trace.scored(held.batches, trace.checkpoints())
    elif len(batches) > 1:  # Then the steps' own losses are on different examples.
        choices = trace.scored(batches, trace.candidates()[-1:])
    else:
        choices = trace.by_own_losses()
    return Outcome(trace, best(choices), noise)


def best(choices: Sequence[Choice]) -> Choice:
    """The lowest score. A tie goes to the later step, and then to the earlier strategy."""
    finite = [choice for choice in choices if abs(choice.score) < float("inf")]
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
