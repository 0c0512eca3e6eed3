"""From edits to losses: the one function that every search, sweep and knockout map calls."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dyvec_tl.edits.batch import EditBatch
from dyvec_tl.engine.backend import Backend, BackendName, answer_nodes
from dyvec_tl.engine.core import Engine
from dyvec_tl.engine.memory import Batcher
from dyvec_tl.engine.predictions import Predictions
from dyvec_tl.engine.self_check import check_gradients
from dyvec_tl.models import Adapter
from dyvec_tl.models.sites import Site
from dyvec_tl.prompts import Encoder, Tokens, shared_start
from dyvec_tl.prompts.question import Question
from dyvec_tl.tasks.examples import Example, Shots

NodeLoss = Callable[[Predictions, Int[Tensor, " token"]], Float[Tensor, "sample token"]]
"""From the predictions and the right token at each scored place, to the loss there."""


def scored_tokens(encoder: Encoder, rows: Shots, whole_answers: bool) -> list[Tokens]:
    """The tokens of each answer that a loss covers: the first, unless that says too little."""
    if rows.labels is not None:
        options = [encoder.labels(row.input, rows.labels) for row in rows]
        answers = [o[rows.labels.index(row.output)] for o, row in zip(options, rows, strict=True)]
        are_distinct = all(len({label[0] for label in o}) == len(o) for o in options)
        return [answer[:1] if are_distinct and not whole_answers else answer for answer in answers]
    answers = [encoder.answer(*row, ended=whole_answers) for row in rows]
    if whole_answers:
        return answers
    # Numbers often begin with a bare space, and prices with a sign that all of them have.
    distinct = list(set(answers))
    common = len(shared_start(distinct)) if len(distinct) > 1 else 0
    starts = Counter(answer[0] for answer in distinct)
    scored = []
    for answer in answers:
        is_told_apart = starts[answer[0]] == 1 < len(distinct)
        skipped = 0 if is_told_apart else max(common, _blank_tokens(encoder, answer))
        scored.append(answer[: skipped + 1])
    return scored


def _blank_tokens(encoder: Encoder, answer: Tokens) -> int:
    texts = (encoder.tokenizer.decode([token]) for token in answer)
    return next((n for n, text in enumerate(texts) if text.strip()), 0)


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """An engine on some prompts, and the tokens to score after each."""

    engine: Engine
    answers: list[Tokens]

    @classmethod
    def asked(
        cls,
        adapter: Adapter,
        rows: Shots,
        question: Question,
        sites: Sequence[Site],
        whole_answers: bool = False,
        *,
        contexts: Sequence[Sequence[Example]] | None = None,
        backend: BackendName | None = None,
    ) -> Self:
        """The rows as the question puts them, after ``contexts`` if it has no demonstrations."""
        encoder = adapter.encoder(question.template)
        answers = scored_tokens(encoder, rows, whole_answers)
        inputs, rooms = [row.input for row in rows], [len(answer) - 1 for answer in answers]
        if contexts and not question.demonstrations and question.masking is None:
            prompts = [encoder.prompt(*one) for one in zip(inputs, contexts, rooms, strict=True)]
            return cls(Engine(adapter, prompts, max(rooms), sites, backend), answers)
        prompts, views = question.prompts(encoder, inputs, rooms)
        return cls(Engine(adapter, prompts, max(rooms), sites, backend, views), answers)


class RowScorer:
    """Each loss of a batch of rows under a batch of edits, many samples to a forward pass.

    Args:
        numbers: Which of the rows. The default is all of them.
        batch_size: Samples in one pass. The default fits the device's memory.
        prepared: A back end that has run these rows' prefixes already.
    """

    def __init__(
        self,
        rows: ScoredRows,
        numbers: Sequence[int] | None = None,
        batch_size: int | None = None,
        prepared: Backend | None = None,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size={batch_size} must be at least 1.")
        numbers = range(len(rows.answers)) if numbers is None else numbers
        self.adapter, self.answers = rows.engine.adapter, [rows.answers[n] for n in numbers]
        nodes = [node for n, answer in enumerate(self.answers) for node in answer_nodes(n, answer)]
        self.backend = (
            prepared.with_nodes(nodes) if prepared else rows.engine.prepare(numbers, nodes)
        )
        self._batch_size, self._batcher = batch_size, Batcher()
        owners = [
            (n, k, token) for n, one in enumerate(self.answers) for k, token in enumerate(one)
        ]
        row, depth, self.targets = torch.tensor(owners, device=self.adapter.device).T
        self._depth = max(map(len, self.answers))
        self._cells = row * self._depth + depth

    @property
    def batch_size(self) -> int:
        wanted = self._batch_size or self.backend.capacity
        return min(wanted, self._batcher.limit or wanted)

    def losses(self, edits: EditBatch, loss: NodeLoss | None = None) -> Float[Tensor, "sample row"]:
        """Each row's loss, summed over its scored tokens. The default is cross-entropy."""

        def score(samples: slice) -> Tensor:
            predictions = self.backend.predict(edits[samples])
            return self.by_row((loss or Predictions.cross_entropy)(predictions, self.targets))

        if edits.needs_gradients:
            check_gradients(self.adapter)
        work: Callable[[slice], Tensor] = score
        if len(edits) > self.batch_size and edits.needs_gradients:
            # Otherwise every batch's activations would be held until the backward pass.
            work = partial(checkpoint, score, use_reentrant=False)
        batches = self._batcher.map(work, len(edits), self.batch_size)
        return torch.cat(list(batches)) if batches else torch.empty(0, len(self.answers))

    def by_row(self, losses: Float[Tensor, "sample token"]) -> Float[Tensor, "sample row"]:
        """Sum a value of each scored token over each row's tokens."""
        if self._depth == 1:
            return losses
        table = losses.new_zeros(len(losses), len(self.answers) * self._depth)
        return table.index_copy(1, self._cells, losses).unflatten(1, (-1, self._depth)).sum(-1)
