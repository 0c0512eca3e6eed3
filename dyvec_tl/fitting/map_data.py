"""What a shared map is learned from: for each task, several draws of shots, and other rows."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from dyvec_tl.engine.predictions import Teacher
from dyvec_tl.engine.scoring import RowScorer, scored_tokens
from dyvec_tl.fitting.batch import Batch, Gates, Runs, injecting, reading
from dyvec_tl.methods.latents import Reader
from dyvec_tl.methods.shared_map import SharedMap
from dyvec_tl.progress import track
from dyvec_tl.prompts import Tokens
from dyvec_tl.search.objectives import Objective, node_loss
from dyvec_tl.tasks.examples import Example, Shots
from dyvec_tl.tasks.task import Task, input_key

_ROWS_A_STEP = 36
# Reading heads run every token of a query, so their steps have fewer and shorter rows.
_ROWS_A_PROMPT, _PROMPTS_A_STEP, _WORDS = 6, 4, 20


@dataclass(frozen=True, eq=False)
class Draw:
    """Some shots, what the map needs of their rotations, and other rows of the same task."""

    shots: Shots
    latents: Float[Tensor, "part layer d"] | None
    rows: list[Example]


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

    def losses(self, gates: Gates, runs: Runs, draft: bool = False) -> Tensor:
        sizes, used = [batch.size for batch in self.batches], self.used[runs].float()
        parts = gates.split(sizes, 1) if gates.ndim == 4 else [gates] * len(sizes)
        pairs = zip(self.batches, parts, strict=True)
        errors = torch.cat([batch.losses(part, runs) for batch, part in pairs], dim=1)
        errors = errors * (used / used.mean(1, keepdim=True).clamp(min=1e-9))
        return errors + self.sparsity * gates.mean((-2, -1)).view(len(gates), -1).to(errors)


def draw_from(
    reader: Reader, task: Task, blank: SharedMap, *, shots: int, draws: int, rows: int, seed: int
) -> list[Draw]:
    """The task's draws for a map like ``blank``, among which ``rows`` of its rows are dealt."""
    found, rng = [], random.Random(f"{seed} {task.name}")
    order = rng.sample(range(len(task.train)), len(task.train))
    for number in range(draws):
        variant = task
        if blank.kind == "readers" and task.labels:
            variant = _shortened(task.renamed(rng.getrandbits(32)) if number % 2 else task)
        pool = [variant.train[n] for n in order]
        chosen = variant.sample(min(shots, len(pool) // 2), rng.getrandbits(32))
        shown = {input_key(shot.input) for shot in chosen}
        # Each draw starts at another place in the pool, so that they share as few rows as they can.
        start, count = number * rows // draws % len(pool), -(-rows // draws)
        others = [row for row in pool[start:] + pool[:start] if input_key(row.input) not in shown]
        if not others:
            raise ValueError(f"{task.name} has no training input besides its shots' to learn from.")
        latents = reader.mean_effects(chosen) if blank.rest == "mean" else None
        if blank.kind == "vector":
            latents = reader.rotations(chosen, blank.site, answers=blank.answer_latents).mean(0)
        found.append(Draw(chosen, latents, others[:count]))
    return found


class _Row(NamedTuple):
    task: int
    prompt: Tokens
    answer: Tokens
    latents: Any
    icl_logits: Any


def vector_steps(
    reader: Reader,
    tasks: Sequence[list[Draw]],
    blank: SharedMap,
    objective: Objective,
    strategies: Float[Tensor, "run 2"],
) -> list[tuple[list[Batch], list[int]]]:
    """Each step's batch, with as even a share of every task as it can, and each row's task."""
    adapter, encoder, rows = reader.adapter, reader.encoder, []
    for number, draws in enumerate(tasks):
        for draw in draws:
            labelled = Shots(draw.rows, draw.shots.labels)
            answers = scored_tokens(encoder, labelled, objective.whole_answers)
            logits: Sequence[Tensor | None] = [None] * len(answers)
            if objective.needs_icl:
                logits = reader.read([(draw.shots, row) for row in labelled], None, answers).logits
            for row, answer, icl in zip(draw.rows, answers, logits, strict=True):
                prompt = encoder.prompt(row.input, room=len(answer) - 1)
                rows.append(_Row(number, prompt, answer, draw.latents, icl))
    count, steps = max(1, round(len(rows) / max(_ROWS_A_STEP, len(tasks)))), []
    for first in range(count):
        numbers, prompts, answers_of, latents, icls = zip(*rows[first::count], strict=True)
        scorer = RowScorer(adapter, prompts, answers_of, [blank.site])
        gating = injecting(blank.site, blank.steer, torch.stack(latents), strategies)
        loss = node_loss(objective, Teacher(torch.cat(icls)) if objective.needs_icl else None)
        steps.append(([Batch(scorer, gating, loss)], list(numbers)))
    return steps


@torch.no_grad()
def reader_steps(
    reader: Reader, tasks: Sequence[list[Draw]], objective: Objective, seed: int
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
        scorer = RowScorer.of_rows(
            reader.adapter,
            reader.encoder,
            Shots(rows, draw.shots.labels),
            ["aha"],
            whole_answers=True,
            demonstrations=[draw.shots] * len(rows),
            masked=True,
        )
        loss = node_loss(objective, Teacher(scorer.backend.predict().logits[0]))
        batches, numbers = steps[place % count]
        batches.append(Batch(scorer, reading(draw.latents), loss))
        numbers += [number] * len(rows)
    return steps


def _shortened(task: Task) -> Task:
    def cut(text: str) -> str:
        return text if len(words := text.split()) <= _WORDS else " ".join(words[:_WORDS])

    return replace(task, train=[Example(cut(text), label) for text, label in task.train])
