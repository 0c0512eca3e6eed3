"""From edits to losses: the one function that every search, sweep and knockout map calls."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dyvec_tl.edits.batch import EditBatch
from dyvec_tl.engine.backend import BackendName, answer_nodes
from dyvec_tl.engine.core import Engine
from dyvec_tl.engine.memory import Batcher
from dyvec_tl.engine.predictions import Predictions
from dyvec_tl.engine.self_check import check_gradients
from dyvec_tl.models import Adapter
from dyvec_tl.models.sites import Site
from dyvec_tl.prompts import Encoder, Span, Tokens, shared_start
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


class RowScorer:
    """Each row's loss under a batch of edits, many samples to a forward pass.

    Args:
        answers: For each prompt, the tokens to score.
        batch_size: Samples in one pass. The default fits the device's memory.
        spans: For masked ICL, where each prompt's demonstrations are.
    """

    def __init__(
        self,
        adapter: Adapter,
        prompts: Sequence[Tokens],
        answers: Sequence[Tokens],
        sites: Sequence[Site],
        *,
        backend: BackendName | None = None,
        batch_size: int | None = None,
        spans: Sequence[Span] | None = None,
    ) -> None:
        if not prompts:
            raise ValueError("There are no shots or rows to score on.")
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size={batch_size} must be at least 1.")
        self.adapter, self.answers = adapter, list(answers)
        room = max(map(len, answers)) - 1
        self._make_engine = partial(Engine, adapter, prompts, room, sites, backend, spans)
        owners = [(row, token) for row, answer in enumerate(answers) for token in answer]
        row_of, self.targets = torch.tensor(owners, device=adapter.device).T
        self._by_row = torch.eye(len(answers), device=adapter.device)[row_of]
        self._batch_size, self._batcher = batch_size, Batcher()
        self._run_prefixes()

    @classmethod
    def of_rows(
        cls,
        adapter: Adapter,
        encoder: Encoder,
        rows: Shots,
        sites: Sequence[Site],
        *,
        whole_answers: bool = False,
        demonstrations: Sequence[Sequence[Example]] | None = None,
        backend: BackendName | None = None,
        batch_size: int | None = None,
        masked: bool = False,
    ) -> "RowScorer":
        answers = scored_tokens(encoder, rows, whole_answers)
        contexts = demonstrations or [()] * len(rows)
        prompts = [
            encoder.prompt(row.input, context, room=len(answer) - 1)
            for row, context, answer in zip(rows, contexts, answers, strict=True)
        ]
        spans = encoder.spans(prompts, contexts[0]) if masked else None
        return cls(
            adapter, prompts, answers, sites, backend=backend, batch_size=batch_size, spans=spans
        )

    @property
    def batch_size(self) -> int:
        wanted = self._batch_size or self.backend.capacity
        return min(wanted, self.backend.limit, self._batcher.limit or wanted)

    def follow_model(self) -> None:
        """Run the prefixes again if the model's hooks, weights or settings have changed."""
        if self.adapter.refresh() != self._state:
            self._run_prefixes()

    def losses(
        self, edits: EditBatch, loss: NodeLoss | None = None, *, draft: bool = False
    ) -> Float[Tensor, "sample row"]:
        """Each row's loss, summed over its scored tokens. The default is cross-entropy."""

        def score(samples: slice) -> Tensor:
            if draft:
                predictions = self.backend.draft(edits[samples], self.targets)
            else:
                predictions = self.backend.predict(edits[samples])
            return (loss or Predictions.cross_entropy)(predictions, self.targets) @ self._by_row

        if edits.needs_gradients:
            check_gradients(self.adapter)
        work: Callable[[slice], Tensor] = score
        if len(edits) > self.batch_size and edits.needs_gradients:
            # Otherwise every batch's activations would be held until the backward pass.
            work = partial(checkpoint, score, use_reentrant=False)
        batches = self._batcher.map(work, len(edits), self.batch_size)
        return torch.cat(list(batches)) if batches else self._by_row[:0]

    def _run_prefixes(self) -> None:
        engine = self._make_engine()
        nodes = [node for n, answer in enumerate(self.answers) for node in answer_nodes(n, answer)]
        self.backend = engine.prepare(range(len(self.answers)), nodes)
        self._state = engine.state
