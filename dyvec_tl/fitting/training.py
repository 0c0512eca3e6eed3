"""What a fit trains on: its shots, and the queries that the model writes for itself."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.fitting.batches import Batch, BatchBuilder, Row
from dyvec_tl.fitting.queries import is_copied, sample_examples
from dyvec_tl.methods.latents import Extractor, leave_one_out, mean_latents, rotations
from dyvec_tl.search.config import FitConfig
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
        true_answers: The shots, scored by the cross-entropy of their true answers.
        is_streamed: Whether batches are made on demand, so that none should be held on to.
        unread: The numbers of the shots that are held out, and so gave no latents.
    """

    latents: Float[Tensor, "part layer d"]
    batches: Sequence[Batch]
    true_answers: Batch
    held_out: HeldOut | None = None
    is_streamed: bool = False
    unread: tuple[int, ...] = ()


def from_shots(
    builder: BatchBuilder, config: FitConfig, shots: Shots, given: Tensor | None, hold_out: bool
) -> TrainingSet:
    """Extract the shots' latents, unless they are ``given``, and prepare the batches."""
    objective, answers = config.objective, builder.answers(shots)
    latents = given
    logits: Sequence[Tensor | None] = [None] * len(shots)
    lacks_answer_latents = given is not None and given.shape[-3] == 1 and config.answer_latents
    if given is None or lacks_answer_latents or objective.needs_icl:
        scored = answers if objective.needs_icl else None
        own = builder.extractor.extract(
            rotations(shots), config.site, scored, config.answer_latents
        )
        latents, logits = own.latents if given is None else given, own.logits or logits
        if lacks_answer_latents:
            latents = torch.cat([latents, mean_latents(own.latents[:, 1:]).expand_as(latents)], -3)
    assert latents is not None
    mean = mean_latents(latents) if latents.ndim == 4 else latents
    is_per_shot = objective.leave_one_out and latents.shape[:-3] == (len(shots),)
    each = leave_one_out(latents) if is_per_shot else [mean] * len(shots)
    first = list(map(Row, [shot.input for shot in shots], answers, each, logits))

    queries = _sampled(builder.extractor, shots, objective.sampled_queries, config.seed)
    if objective.skip_copies:
        queries = [query for query in queries if not is_copied(query, shots)]
    count = round(len(queries) / _BATCH_SIZE)
    groups = [queries[n::count] for n in range(count)]
    batches = list(map(builder.batch, [first, *builder.rows(groups, shots, mean)]))
    true_answers = builder.on_true_answers(batches[0], shots, mean)
    if not (hold_out and groups):
        return TrainingSet(mean, batches, true_answers)
    held_out = HeldOut(batches[-1:], groups[-1], shots, are_sampled=True)
    return TrainingSet(mean, batches[:-1], true_answers, held_out)


def _sampled(extractor: Extractor, shots: Shots, count: int, seed: int) -> list[Example]:
    """Up to ``count`` queries that the model writes and answers, from the store if it has them."""
    if not count:
        return []
    adapter, encoder = extractor.adapter, extractor.encoder

    def as_bytes() -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        examples = sample_examples(adapter, encoder, shots, count, generator)
        return torch.tensor(list(json.dumps(examples).encode()), dtype=torch.uint8)

    prompt = encoder.prompt(shots[0].input), shots, shots.labels, encoder.template
    stored = extractor.store.fetch(as_bytes, "sampled examples", prompt, count, seed)
    return as_examples(json.loads(bytes(stored.tolist())))
