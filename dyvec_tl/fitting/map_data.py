"""What a shared map is learned from: for each task, several draws of shots, and other rows."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dyvec_tl.engine.extraction import read
from dyvec_tl.engine.scoring import RowScorer, scored_tokens
from dyvec_tl.engine.store import ModelStore
from dyvec_tl.fitting.training import Batch
from dyvec_tl.models import Adapter
from dyvec_tl.prompts import Encoder, Tokens, rotations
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


class MixedBatch(NamedTuple):
    """Rows of several tasks, each with its own latents."""

    batch: Batch
    tasks: Int[Tensor, " row"]


def draw_from(
    adapter: Adapter,
    encoder: Encoder,
    store: ModelStore,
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
        prompts = [encoder.prompt(query.input, before) for before, query in rotations(chosen)]
        latents = read(adapter, prompts, site, store).latents.mean(0)
        found.append(Draw(chosen, latents, others[:count]))
    return found


class _Row(NamedTuple):
    task: int
    prompt: Tokens
    answer: Tokens
    latents: Tensor


def mixed_batches(
    adapter: Adapter,
    encoder: Encoder,
    tasks: Sequence[list[Draw]],
    site: Site,
    whole_answers: bool,
) -> list[MixedBatch]:
    """Batches that each hold as even a share of every task and draw as they can."""
    rows = []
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
        batch = Batch(scorer, site, "prompt", torch.stack(latents))
        batches.append(MixedBatch(batch, torch.tensor(numbers, device=adapter.device)))
    return batches
