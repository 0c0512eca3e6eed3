"""What a fit trains on: batches of its shots and of the model's own queries, with their loss."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dyvec_tl.edits.batch import EditBatch
from dyvec_tl.edits.parts import Steer
from dyvec_tl.engine.core import Engine
from dyvec_tl.engine.predictions import Predictions, Teacher
from dyvec_tl.engine.scoring import NodeLoss, RowScorer, ScoredRows, scored_tokens
from dyvec_tl.fitting.queries import is_copied, sample_examples
from dyvec_tl.methods.latents import Extractor, leave_one_out, mean_latents, rotations
from dyvec_tl.models.sites import Site
from dyvec_tl.prompts import Tokens
from dyvec_tl.search.config import FitConfig
from dyvec_tl.search.objectives import Objective, node_loss
from dyvec_tl.tasks.examples import Example, Shots, as_examples

Gates = Float[Tensor, "sample *example layer segment"]
Runs = Int[Tensor, " sample"]
"""For each sample, the number of the run that it belongs to."""
_BATCH_SIZE = 8


@dataclass(frozen=True, eq=False)
class Batch:
    """A few rows, and the loss on them.

    Attributes:
        gating: The edits that a search's gates stand for.
    """

    scorer: RowScorer
    gating: Callable[[Gates, Runs], EditBatch]
    loss: NodeLoss

    @property
    def size(self) -> int:
        return len(self.scorer.answers)

    def losses(self, gates: Gates, runs: Runs) -> Float[Tensor, "sample example"]:
        return self.scorer.losses(self.gating(gates, runs), self.loss)


class Row(NamedTuple):
    """A row to train on: its scored tokens, the latents to inject, and what ICL predicts.

    A second part of the latents, if there is one, holds the answer latents.
    """

    input: str
    answer: Tokens
    latents: Float[Tensor, "part layer d"]
    icl_logits: Float[Tensor, "token vocab"] | None


@dataclass(frozen=True, eq=False)
class BatchBuilder:
    """Makes the batches whose gates inject latents.

    Attributes:
        strategies: The (alpha, beta) of each run.
    """

    extractor: Extractor
    site: Site
    steer: Steer
    objective: Objective
    strategies: Float[Tensor, "run 2"]

    def answers(self, rows: Shots) -> list[Tokens]:
        return scored_tokens(self.extractor.encoder, rows, self.objective.whole_answers)

    def rows(
        self, groups: Sequence[Sequence[Example]], shown: Shots, latents: Tensor
    ) -> list[list[Row]]:
        """Each group's rows. If the loss reads ICL's predictions, those follow ``shown``."""
        examples = [row for group in groups for row in group]
        answers = [one for group in groups for one in self.answers(Shots(group, shown.labels))]
        logits: Sequence[Tensor | None] = [None] * len(examples)
        if self.objective.needs_icl and examples:
            logits = self.extractor.extract([(shown, x) for x in examples], None, answers).logits
        found = zip(examples, answers, logits, strict=True)
        rows = (Row(example.input, answer, latents, icl) for example, answer, icl in found)
        return [list(islice(rows, len(group))) for group in groups]

    def batch(self, rows: Sequence[Row]) -> Batch:
        inputs, answers, each, logits = zip(*rows, strict=True)
        pairs = zip(inputs, answers, strict=True)
        prompts = [self.extractor.encoder.prompt(text, room=len(one) - 1) for text, one in pairs]
        engine = Engine(self.extractor.adapter, prompts, max(map(len, answers)) - 1, [self.site])
        latents = each[0] if all(one is each[0] for one in each) else torch.stack(each)
        teacher = Teacher(torch.cat(logits)) if self.objective.needs_icl else None
        scorer = RowScorer(ScoredRows(engine, list(answers)))
        return Batch(scorer, partial(self._injecting, latents), node_loss(self.objective, teacher))

    def on_true_answers(self, batch: Batch, rows: Shots, latents: Tensor) -> Batch:
        """The ``batch`` of these ``rows`` as a ``Scorer`` would score it, whatever the objective.

        That is by cross-entropy on the answers' first tokens, with the vector's own ``latents``.
        The rows' prefixes aren't run again.
        """
        firsts = scored_tokens(self.extractor.encoder, rows, whole_answers=False)
        pairs = zip(firsts, batch.scorer.answers, strict=True)
        counted = [place < len(first) for first, whole in pairs for place in range(len(whole))]

        def loss(predictions: Predictions, tokens: Tensor) -> Tensor:
            return predictions.cross_entropy(tokens) * tokens.new_tensor(counted)

        return Batch(batch.scorer, partial(self._injecting, latents), loss)

    def _injecting(self, latents: Tensor, gates: Gates, runs: Runs) -> EditBatch:
        last, *answer_latents = latents.unbind(-3)
        alpha, beta = self.strategies[runs].T
        return EditBatch.of_masks(self.site, gates, last, alpha, beta, self.steer, *answer_latents)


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
