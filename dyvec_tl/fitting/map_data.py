"""What a shared map is learned from: for each task, several draws of shots, and other rows."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from dyvec_tl.engine.extraction import Reader
from dyvec_tl.engine.scoring import RowScorer, scored_tokens
from dyvec_tl.fitting.batch import Batch, Gates, Runs, injecting
from dyvec_tl.prompts import Tokens
from dyvec_tl.sites import Site
from dyvec_tl.tasks.examples import Example, Shots
from dyvec_tl.tasks.task import Task, input_key

_ROWS_A_STEP = 36


@dataclass(frozen=True, eq=False)
class Draw:
    """Some shots, their mean latents, and rows of the same task that aren't among them."""

    shots: Shots
    latents: Float[Tensor, "layer d"]
    rows: list[Example]


@dataclass(frozen=True, eq=False)
class MixedBatch:
    """Rows of several tasks, for the map and its folds side by side.

    Attributes:
        used: Whether each run trains on each row. A fold doesn't, on the tasks that it leaves out.
        sparsity: The weight of the mean gate in the loss.
    """

    batch: Batch
    used: Bool[Tensor, "run example"]
    sparsity: float

    @property
    def size(self) -> int:
        return self.batch.size

    def losses(self, gates: Gates, runs: Runs, draft: bool = False) -> Tensor:
        used = self.used[runs].float()
        errors = self.batch.losses(gates, runs) * (
            used / used.mean(1, keepdim=True).clamp(min=1e-9)
        )
        return errors + self.sparsity * gates.mean((-2, -1)).view(len(gates), -1)


def draw_from(
    reader: Reader,
    task: Task,
    site: Site,
    *,
    shots: int,
    draws: int,
    rows: int,
    seed: int,
) -> list[Draw]:
    """The task's draws, among which ``rows`` of its training rows are dealt."""
    found, rng = [], random.Random(f"{seed} {task.name}")
    pool = rng.sample(task.train, len(task.train))
    for number in range(draws):
        chosen = task.sample(min(shots, len(task.train) // 2), rng.getrandbits(32))
        shown = {input_key(shot.input) for shot in chosen}
        # Each draw starts at another place in the pool, so that they share as few rows as they can.
        start, count = number * rows // draws % len(pool), -(-rows // draws)
        others = [row for row in pool[start:] + pool[:start] if input_key(row.input) not in shown]
        if not others:
            raise ValueError(f"{task.name} has no training input besides its shots' to learn from.")
        latents = reader.rotations(chosen, site).mean(0)
        found.append(Draw(chosen, latents, others[:count]))
    return found


class _Row(NamedTuple):
    task: int
    prompt: Tokens
    answer: Tokens
    latents: Tensor


def mixed_batches(
    reader: Reader,
    tasks: Sequence[list[Draw]],
    site: Site,
    whole_answers: bool,
    strategies: Float[Tensor, "run 2"],
    left_out: Bool[Tensor, "run task"],
    sparsity: float,
) -> list[MixedBatch]:
    """Batches that each hold as even a share of every task and draw as they can."""
    adapter, encoder, rows = reader.adapter, reader.encoder, []
    for number, draws in enumerate(tasks):
        for draw in draws:
            answers = scored_tokens(encoder, Shots(draw.rows, draw.shots.labels), whole_answers)
            for row, answer in zip(draw.rows, answers, strict=True):
                prompt = encoder.prompt(row.input, room=len(answer) - 1)
                rows.append(_Row(number, prompt, answer, draw.latents))
    count, batches = max(1, round(len(rows) / max(_ROWS_A_STEP, len(tasks)))), []
    for first in range(count):
        numbers, prompts, answers_of, latents = zip(*rows[first::count], strict=True)
        scorer = RowScorer(adapter, prompts, answers_of, [site])
        batch = Batch(scorer, injecting(site, "prompt", torch.stack(latents), strategies))
        batches.append(MixedBatch(batch, ~left_out[:, list(numbers)].to(adapter.device), sparsity))
    return batches
