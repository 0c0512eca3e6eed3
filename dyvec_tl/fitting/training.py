"""Turning shots and an objective into the loss function that a search sees."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.engine.predictions import Teacher
from dyvec_tl.engine.scoring import RowScorer, scored_tokens
from dyvec_tl.engine.store import ModelStore
from dyvec_tl.fitting.batch import Batch, injecting
from dyvec_tl.fitting.queries import sample_examples
from dyvec_tl.methods.latents import Reader, leave_one_out
from dyvec_tl.models import Adapter
from dyvec_tl.prompts import rotations
from dyvec_tl.search.config import FitConfig
from dyvec_tl.search.objectives import node_loss
from dyvec_tl.tasks.examples import Example, Shots, as_examples

_BATCH_SIZE = 8


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Rows that a search never trains on.

    Attributes:
        prompt: The shots that ICL is given.
        are_labelled: Whether their outputs are the user's, and not ICL's.
        are_sampled: Whether the model wrote their inputs.
    """

    batches: list[Batch]
    rows: list[Example]
    prompt: Shots
    are_labelled: bool = False
    are_sampled: bool = False


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The latents to inject, and the batches to score masks on. The first batch is the shots.

    Attributes:
        is_streamed: Whether batches are made on demand, so that none should be held on to.
        unread: The numbers of the shots that are held out, and so gave no latents.
    """

    latents: Float[Tensor, "part layer d"]
    batches: Sequence[Batch]
    held_out: HeldOut | None
    is_streamed: bool = False
    unread: tuple[int, ...] = ()


class TrainingSetBuilder:
    """Holds what stays the same for every set of shots that one fit trains on."""

    def __init__(self, adapter: Adapter, config: FitConfig, store: ModelStore) -> None:
        self.adapter, self.config, self.store = adapter, config, store
        self.reader = Reader(adapter, config.template, store)
        self.encoder, self.objective = self.reader.encoder, config.objective
        self.strategies = torch.tensor(config.strategies, device=adapter.device)

    def build(self, shots: Shots, hold_out: bool, given: Tensor | None = None) -> TrainingSet:
        """Extract the shots' latents, unless they are ``given``, and prepare their batches."""
        latents, teacher = self._read(shots, given)
        mean = latents.mean(0) if latents.ndim == 4 else latents
        is_per_shot = self.objective.leave_one_out and latents.shape[:-3] == (len(shots),)
        first = self.plain_batch(shots, leave_one_out(latents) if is_per_shot else mean)
        batches = [replace(first, loss=node_loss(self.objective, teacher))]
        groups: list[list[Example]] = []
        if self.objective.sampled_queries:
            examples = self._sampled(shots)
            count = round(len(examples) / _BATCH_SIZE)
            groups = [examples[n::count] for n in range(count)]
            batches += self._batches(groups, shots, mean, self.reader)
        held_out = None
        if hold_out and groups:
            held_out = HeldOut([batches.pop()], groups[-1], shots, are_sampled=True)
        return TrainingSet(mean, batches, held_out)

    def batch_of(self, rows: list[Example], prompt: Shots, latents: Tensor) -> Batch:
        """The rows, scored by the objective. ICL's logits are too large to store for so many."""
        reader = Reader(self.adapter, self.config.template, ModelStore(False, self.adapter))
        return self._batches([rows], prompt, latents, reader)[0]

    def plain_batch(self, rows: Shots, latents: Tensor) -> Batch:
        """The rows, scored by cross-entropy."""
        site, whole = self.config.site, self.objective.whole_answers
        scorer = RowScorer.of_rows(self.adapter, self.encoder, rows, [site], whole_answers=whole)
        return Batch(scorer, injecting(site, self.config.steer, latents, self.strategies))

    def _read(self, shots: Shots, given: Tensor | None) -> tuple[Tensor, Teacher | None]:
        """The rotations' latents and, if the objective reads them, their predictions."""
        needs_icl, parts = self.objective.needs_icl, 1 + self.config.answer_latents
        if given is not None and given.shape[-3] == parts and not needs_icl:
            return given, None
        answers = scored_tokens(self.encoder, shots, self.objective.whole_answers)
        reading = self.reader.read(
            rotations(shots), self.config.site, answers if needs_icl else None, parts == 2
        )
        teacher = Teacher(torch.cat(reading.logits)) if needs_icl else None
        if given is None:
            return reading.latents, teacher
        if given.shape[-3] < parts:
            given = torch.cat([given, reading.latents[:, 1:].mean(0).expand_as(given)], -3)
        return given, teacher

    def _sampled(self, shots: Shots) -> list[Example]:
        count, seed = self.objective.sampled_queries, self.config.seed

        def as_bytes() -> Tensor:
            generator = torch.Generator().manual_seed(seed)
            examples = sample_examples(self.adapter, self.encoder, shots, count, generator)
            return torch.tensor(list(json.dumps(examples).encode()), dtype=torch.uint8)

        prompt = self.encoder.prompt(shots[0].input), shots, shots.labels, self.config.template
        stored = self.store.fetch(as_bytes, "sampled examples", prompt, count, seed)
        return as_examples(json.loads(bytes(stored.tolist())))

    def _batches(
        self, groups: list[list[Example]], prompt: Shots, latents: Tensor, reader: Reader
    ) -> list[Batch]:
        batches = [self.plain_batch(Shots(group, prompt.labels), latents) for group in groups]
        if not self.objective.needs_icl or not batches:
            return [replace(batch, loss=node_loss(self.objective, None)) for batch in batches]
        prompts = [(prompt, row) for group in groups for row in group]
        answers = [answer for batch in batches for answer in batch.scorer.answers]
        logits = torch.cat(reader.read(prompts, None, answers).logits)
        teachers = map(Teacher, logits.split([len(batch.scorer.targets) for batch in batches]))
        return [
            replace(batch, loss=node_loss(self.objective, teacher))
            for batch, teacher in zip(batches, teachers, strict=True)
        ]
