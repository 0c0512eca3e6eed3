"""Running a search, and choosing the strategy, the step and the segments to end on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.fitting.training import Setup, Strategies, TrainingSet
from dyvec_tl.progress import track
from dyvec_tl.scoring import Masks, MaskScorer
from dyvec_tl.search import Curve, Problem, Search, Step
from dyvec_tl.tasks.examples import Shots

Score = Callable[[Masks, Strategies], Float[Tensor, " sample"]]

_FOLDS = 4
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

    def at(self, choice: Choice) -> tuple[Tensor, Tensor, list[float]]:
        """The mask, the probabilities and the strategy there."""
        step = self.steps[choice.step]
        row = step.runs.tolist().index(choice.run)
        return step.masks[row], step.probs[row], self.strategies[choice.run].tolist()

    def curves(self) -> tuple[Curve, ...]:
        points: list[list[tuple[float, float]]] = [[] for _ in self.strategies]
        for step in self.steps:
            sizes = step.masks.sum((1, 2)).tolist()
            for run, loss, size in zip(
                step.runs.tolist(), step.losses.tolist(), sizes, strict=True
            ):
                points[run].append((loss, size))
        return tuple(
            Curve(alpha, beta, tuple(loss for loss, _ in run), tuple(size for _, size in run))
            for (alpha, beta), run in zip(self.strategies.tolist(), points, strict=True)
        )

    def by_training_loss(self, training: TrainingSet) -> Choice:
        """The paper's rule."""
        if len(training.batches) > 1:  # Then the steps' own losses are on different examples.
            return best(self._scored(training.batches, self._candidates()[-1:]))
        return best([c for n in self._candidates() for c in self._choices(n, self.steps[n].losses)])

    def checkpoints(self, held_out: Score) -> list[Choice]:
        """A few evenly spaced steps, ending with the last, scored on examples of their own."""
        candidates = self._candidates()
        stride = -(-len(candidates) // _CHECKPOINTS)
        return self._scored([held_out], candidates[::-stride])

    def _candidates(self) -> list[int]:
        if not (found := [n for n, step in enumerate(self.steps) if step.candidate]):
            raise ValueError("The search yielded no step that it may end on.")
        return found

    @torch.no_grad()
    def _scored(self, batches: Sequence[Score], numbers: list[int]) -> list[Choice]:
        steps = [self.steps[n] for n in numbers]
        masks, runs = torch.cat([s.masks for s in steps]), torch.cat([s.runs for s in steps])
        scores = torch.stack([batch(masks, self.strategies[runs]) for batch in batches]).mean(0)
        parts = zip(numbers, scores.split([len(step.runs) for step in steps]), strict=True)
        return [choice for n, part in parts for choice in self._choices(n, part)]

    def _choices(self, n: int, scores: Tensor) -> list[Choice]:
        pairs = zip(scores.tolist(), self.steps[n].runs.tolist(), strict=True)
        return [Choice(score, n, run) for score, run in pairs]


@dataclass(frozen=True, eq=False)
class Runs:
    """A search, with the settings that every run of it in one fit shares."""

    search: Search
    budget: int | None
    seed: int

    def trace(
        self,
        training: TrainingSet,
        strategies: Float[Tensor, "run 2"],
        segments: int,
        may_drop: bool = True,
        stop: int | None = None,
    ) -> Trace:
        turns = cycle(training.batches)
        problem = Problem(
            lambda masks, runs: next(turns)(masks, strategies[runs]),
            (len(training.latents), segments),
            len(strategies),
            strategies.device,
            self.budget,
            may_drop,
            (batch.for_runs(strategies) for batch in turns),
        )
        steps = islice(self.search(problem, torch.Generator().manual_seed(self.seed)), stop)
        total = stop or getattr(self.search, "steps", None)
        # Copies, since a search may go on to change its tensors in place.
        kept = [
            Step._make([*(part.detach().clone() for part in step[:4]), step.candidate])
            for step in track(steps, "Searching", total)
        ]
        return Trace(kept, strategies)


def best(choices: Sequence[Choice]) -> Choice:
    """The lowest score. A tie goes to the later step, and then to the earlier strategy."""
    finite = [choice for choice in choices if abs(choice.score) < float("inf")]
    if not finite:
        raise ValueError("No mask had a finite loss. Try float32 or bfloat16, or a smaller beta.")
    return min(finite, key=lambda choice: (choice.score, -choice.step, choice.run))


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
    setup: Setup, runs: Runs, shots: Shots, strategies: Tensor, options: Sequence[int]
) -> tuple[int, Choice]:
    """The segments, step and strategy that leave held-out shots' answers least unlikely.

    Each fold's latents are extracted anew, since a held-out shot would otherwise be among their
    demonstrations. The score is one less the answer's probability: cross-entropy would let one
    confident mistake outweigh all the other shots.
    """
    totals: dict[int, dict[tuple[int, int], list[float]]] = {segments: {} for segments in options}
    parts = folds(shots)
    for seen, unseen in track(parts, "Cross-validating"):
        training = setup.training_set(seen, runs.seed, hold_out=False)
        scorer = setup.scorer(unseen, training.latents)

        def misses(masks: Tensor, chosen: Tensor, scorer: MaskScorer = scorer) -> Tensor:
            return (1 - scorer.log_probs(masks, *chosen.T).exp()).sum(-1) / len(shots)

        for segments in options:
            trace = runs.trace(training, strategies, segments, may_drop=False)
            for score, step, run in trace.checkpoints(misses):
                totals[segments].setdefault((step, run), []).append(score)
    winners = {
        segments: best([Choice(sum(s), *at) for at, s in scores.items() if len(s) == len(parts)])
        for segments, scores in totals.items()
    }
    return min(winners.items(), key=lambda item: item[1].score)
