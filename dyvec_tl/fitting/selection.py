"""From a config and the data to the strategy, the step and the segments that a fit ends on."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from dyvec_tl.engine.store import ModelStore
from dyvec_tl.fitting.batch import Batch, Gates, Runs
from dyvec_tl.fitting.more_data import MoreData, build_with_more
from dyvec_tl.fitting.tracing import Choice, Runner, Trace, noise_seed
from dyvec_tl.fitting.training import TrainingSet, TrainingSetBuilder
from dyvec_tl.models import Adapter
from dyvec_tl.progress import track
from dyvec_tl.prompts.reachability import warn_of_unreachable
from dyvec_tl.search.config import FitConfig, segment_options
from dyvec_tl.search.options import Selection
from dyvec_tl.tasks.examples import Shots

_FOLDS = 4
_CHECKS, _PATIENCE = 8, 3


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
        is_due = (number + 1) % self._every == 0 or (trace.is_refining and not number)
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


def folds(shots: Shots) -> list[tuple[Shots, Shots]]:
    """Training and held-out shots for each fold, with the classes spread over the folds."""
    if len(shots) < 3:
        raise ValueError(f"Cross-validation needs at least 3 shots, not {len(shots)}.")
    order = sorted(range(len(shots)), key=lambda n: shots[n].output if shots.labels else "")
    count = min(_FOLDS, len(shots))

    def part(fold: int, held: bool) -> Shots:
        chosen = [shot for n, shot in enumerate(shots) if (n in order[fold::count]) == held]
        return Shots(chosen, shots.labels)

    return [(part(fold, False), part(fold, True)) for fold in range(count)]


def cross_validate(
    builder: TrainingSetBuilder, runner: Runner, shots: Shots, options: Sequence[int]
) -> tuple[int, Choice]:
    """The segments, step and strategy that leave held-out shots' answers least unlikely.

    Each fold's latents are extracted anew, since a held-out shot would otherwise be among their
    demonstrations. The score is one minus the answer's probability: cross-entropy would let one
    confident mistake outweigh all the other shots.
    """
    by_fold: dict[tuple[int, int, int], list[float]] = defaultdict(list)
    parts = folds(shots)
    for seen, unseen in track(parts, "Cross-validating"):
        training = builder.build(seen, hold_out=False)
        misses = _Misses(**vars(builder.plain_batch(unseen, training.latents)))
        for segments in options:
            trace = runner.trace(training.batches, segments, may_drop=False)
            for score, step, run in trace.scored([misses], trace.checkpoints()):
                by_fold[segments, step, run].append(score * len(unseen) / len(shots))
    choices: dict[int, list[Choice]] = {segments: [] for segments in options}
    for (segments, step, run), scores in by_fold.items():
        if len(scores) == len(parts):
            choices[segments].append(Choice(sum(scores), step, run))
    winners = [(segments, best(found)) for segments, found in choices.items()]
    return min(winners, key=lambda winner: winner[1].score)


class _Misses(Batch):
    def losses(self, gates: Gates, runs: Runs, draft: bool = False) -> Tensor:
        return 1 - (-super().losses(gates, runs)).exp()
