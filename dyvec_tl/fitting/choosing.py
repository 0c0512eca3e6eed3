"""From a config and the data to the mask that a fit ends on."""

from dataclasses import dataclass

from torch import Tensor

from dyvec_tl.config import FitConfig, segment_options
from dyvec_tl.engine.store import ModelStore
from dyvec_tl.fitting.more_data import MoreData, build_with_more
from dyvec_tl.fitting.selection import EarlyStop, best, cross_validate
from dyvec_tl.fitting.tracing import Choice, Runner, Trace, noise_seed
from dyvec_tl.fitting.training import TrainingSet, TrainingSetBuilder
from dyvec_tl.models import Adapter
from dyvec_tl.options import Selection
from dyvec_tl.prompts.reachability import warn_of_unreachable
from dyvec_tl.tasks.examples import Shots


@dataclass(frozen=True, eq=False)
class Outcome:
    """A finished search. ``selection`` is the one that could be used."""

    runner: Runner
    training: TrainingSet
    trace: Trace
    choice: Choice
    selection: Selection


def run_search(
    adapter: Adapter,
    config: FitConfig,
    store: ModelStore,
    shots: Shots,
    more: MoreData,
    latents: Tensor | None = None,
    start: Tensor | None = None,
) -> Outcome:
    options = segment_options(config.segments, adapter.width(config.site), adapter.n_heads)
    builder = TrainingSetBuilder(adapter, config, store)
    warn_of_unreachable(builder.encoder, shots, "shots")
    warn_of_unreachable(builder.encoder, more.train, "training rows")
    used = config.selection
    if config.has_more_data(len(shots)):
        training = build_with_more(builder, shots, more, used == "held-out", latents)
    else:
        training = builder.build(shots, used == "held-out", latents)
    is_fused = training.batches[0].scorer.backend.name == "fused"  # No other has a draft.
    noise, draft = noise_seed(config.seed, config.site, shots), config.precision == "draft"
    runner = Runner(
        config.search,
        noise,
        builder.strategies,
        adapter.n_layers,
        config.budget,
        start,
        draft and is_fused,
    )
    if used == "held-out" and training.held_out is None:  # There are too few rows or queries.
        can_fold = len(options) > 1 and latents is None and not training.is_streamed
        used = "cv" if can_fold else "loss"
    if used == "cv":
        chosen, choice = cross_validate(builder, runner, shots, options)
        trace = runner.trace(training.batches, chosen, only=choice.run, stop=choice.step + 1)
        choice = choice._replace(step=len(trace.steps) - 1)
    else:
        tried = [_search(runner, training, option) for option in options]
        trace, choice = min(tried, key=lambda outcome: outcome[1].score)
    return Outcome(runner, training, trace, choice, used)


def _search(runner: Runner, training: TrainingSet, segments: int) -> tuple[Trace, Choice]:
    held = training.held_out
    if held is not None and training.is_streamed:
        watch = EarlyStop(held.batches, getattr(runner.search, "steps", None))
        trace = runner.trace(training.batches, segments, should_stop=watch)
        return trace, best(watch.choices(trace))
    trace = runner.trace(training.batches, segments)
    if held is not None:
        return trace, best(trace.scored(held.batches, trace.checkpoints()))
    if len(training.batches) > 1:  # Then the steps' own losses are on different examples.
        return trace, best(trace.scored(training.batches, trace.candidates()[-1:]))
    return trace, best(trace.by_own_losses())
