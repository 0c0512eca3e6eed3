"""What a shared map is learned from: for each task, several draws of shots, and other rows."""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from dyvec_tl.edits.batch import EditBatch
from dyvec_tl.engine.predictions import Teacher
from dyvec_tl.engine.scoring import RowScorer, ScoredRows
from dyvec_tl.errors import NotApplicableError
from dyvec_tl.fitting.batches import Batch, BatchBuilder, Gates, Runs
from dyvec_tl.methods.latents import Extractor, mean_latents
from dyvec_tl.methods.shared_map import SharedMap
from dyvec_tl.methods.sinks import find_sinks
from dyvec_tl.progress import track
from dyvec_tl.prompts import Encoder
from dyvec_tl.prompts.question import Masking, Question
from dyvec_tl.prompts.reachability import check_reachable
from dyvec_tl.search.objectives import Objective, node_loss
from dyvec_tl.tasks.choices import parsed
from dyvec_tl.tasks.examples import Example, Shots
from dyvec_tl.tasks.task import Task, input_key

_ROWS_A_STEP = 36
# Reading heads run every token of a query, so their steps have fewer and shorter rows.
_ROWS_A_PROMPT, _PROMPTS_A_STEP, _WORDS = 6, 4, 20


@dataclass(frozen=True, eq=False)
class Draw:
    """Some shots, what the map needs of their rotations, and other rows of the same task.

    Attributes:
        originals: Each input as the task has it, before any shortening.
    """

    shots: Shots
    latents: Any
    rows: list[Example]
    masking: Masking | None
    originals: dict[str, str]

    def whole(self, rows: Sequence[Example]) -> list[Example]:
        return [Example(self.originals[text], output) for text, output in rows]


@dataclass(frozen=True, eq=False)
class MixedBatch:
    """Rows of several tasks, for the map and its folds side by side.

    Attributes:
        used: Whether each run trains on each row. A fold doesn't, on the tasks that it leaves out.
        sparsity: The weight of the mean gate in the loss.
    """

    batches: list[Batch]
    used: Bool[Tensor, "run example"]
    sparsity: float

    @property
    def size(self) -> int:
        return self.used.shape[1]

    def losses(self, gates: Gates, runs: Runs) -> Tensor:
        sizes, used = [batch.size for batch in self.batches], self.used[runs].float()
        parts = gates.split(sizes, 1) if gates.ndim == 4 else [gates] * len(sizes)
        pairs = zip(self.batches, parts, strict=True)
        errors = torch.cat([batch.losses(part, runs) for batch, part in pairs], dim=1)
        errors = errors * (used / used.mean(1, keepdim=True).clamp(min=1e-9))
        return errors + self.sparsity * gates.mean((-2, -1)).view(len(gates), -1).to(errors)


def draw_from(
    extractor: Extractor,
    task: Task,
    blank: SharedMap,
    *,
    shots: int,
    draws: int,
    rows: int,
    seed: int,
) -> list[Draw]:
    """The task's draws for a map like ``blank``, among which ``rows`` of its rows are dealt."""
    found, rng = [], random.Random(f"{seed} {task.name}")
    order = rng.sample(range(len(task.train)), len(task.train))
    for number in range(draws):
        variant = task
        if blank.kind == "readers" and task.labels:
            variant = _shortened(task.renamed(rng.getrandbits(32)) if number % 2 else task)
        originals = {
            cut.input: row.input for cut, row in zip(variant.train, task.train, strict=True)
        }
        pool = [variant.train[n] for n in order]
        chosen = variant.sample(min(shots, len(pool) // 2), rng.getrandbits(32))
        shown = {input_key(shot.input) for shot in chosen}
        # Each draw starts at another place in the pool, so that they share as few rows as they can.
        start, count = number * rows // draws % len(pool), -(-rows // draws)
        others = [row for row in pool[start:] + pool[:start] if input_key(row.input) not in shown]
        if not others:
            raise ValueError(f"{task.name} has no training input besides its shots' to learn from.")
        used = Shots([*chosen, *others[:count]], variant.labels)
        check_reachable(extractor.encoder, used, f"rows of {task.name}")
        chosen = _within_context(extractor.encoder, chosen, used)
        latents: Tensor | None
        masking = None
        if blank.kind == "vector":
            latents = mean_latents(
                extractor.rotated(chosen, blank.site, None, blank.answer_latents)
            )
        else:
            masking = Masking(find_sinks(extractor.adapter, blank.template, chosen))
            latents = (
                extractor.mean_effects(chosen, bool(masking.sinks))
                if blank.rest == "mean"
                else None
            )
        found.append(Draw(chosen, latents, others[:count], masking, originals))
    return found


def _within_context(encoder: Encoder, shots: Shots, rows: Shots) -> Shots:
    """As many of the shots as fit the model's context before each row, and at least two."""
    for count in range(len(shots), 2, -1):
        with suppress(NotApplicableError):
            for row in rows:
                encoder.prompt(row.input, shots[:count], len(encoder.answer(*row, ended=True)) - 1)
            return Shots(shots[:count], shots.labels)
    return Shots(shots[:2], shots.labels)


def vector_steps(
    builder: BatchBuilder, tasks: Sequence[list[Draw]]
) -> list[tuple[list[Batch], list[int]]]:
    """Each step's batch, with as even a share of every task as it can, and each row's task."""
    rows = [
        (number, row)
        for number, draws in enumerate(tasks)
        for draw in draws
        for row in builder.rows([draw.rows], draw.shots, draw.latents)[0]
    ]
    count = max(1, round(len(rows) / max(_ROWS_A_STEP, len(tasks))))
    dealt = (zip(*rows[first::count], strict=True) for first in range(count))
    return [([builder.batch(part)], list(numbers)) for numbers, part in dealt]


@torch.no_grad()
def reader_steps(
    extractor: Extractor, tasks: Sequence[list[Draw]], objective: Objective, seed: int
) -> list[tuple[list[Batch], list[int]]]:
    """Each step's batches, whose rows each share their demonstrations, and each row's task."""
    parts = [
        (number, draw, draw.rows[first::count])
        for number, draws in enumerate(tasks)
        for draw in draws
        for count in [max(1, round(len(draw.rows) / _ROWS_A_PROMPT))]
        for first in range(count)
    ]
    random.Random(seed).shuffle(parts)
    parts.sort(key=lambda part: bool(part[1].shots.labels))  # So each step gets both kinds.
    count = -(-len(parts) // _PROMPTS_A_STEP)
    steps: list[tuple[list[Batch], list[int]]] = [([], []) for _ in range(count)]
    for place, (number, draw, rows) in enumerate(track(parts, "Running ICL")):
        question = Question(extractor.encoder.template, None, tuple(draw.shots), draw.masking)
        labelled = Shots(rows, draw.shots.labels)
        scorer = RowScorer(ScoredRows.asked(extractor.adapter, labelled, question, ["aha"], True))
        loss = node_loss(objective, Teacher(scorer.backend.predict().logits[0]))
        batches, numbers = steps[place % count]
        batches.append(Batch(scorer, partial(_reading, draw.latents), loss))
        numbers += [number] * len(rows)
    return steps


def _reading(means: Tensor | None, gates: Gates, runs: Runs) -> EditBatch:
    return EditBatch.of_readers(gates, means)


def _shortened(task: Task) -> Task:
    """A multiple-choice question ends with its options, so it stays whole."""

    def cut(text: str) -> str:
        is_short = len(words := text.split()) <= _WORDS
        return text if is_short or parsed(text, task.labels or ())[1] else " ".join(words[:_WORDS])

    return replace(task, train=[Example(cut(text), label) for text, label in task.train])
