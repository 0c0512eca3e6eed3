"""Training batches: some rows, what a search's gates mean on them, and the loss."""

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
from dyvec_tl.methods.latents import Extractor
from dyvec_tl.models.sites import Site
from dyvec_tl.prompts import Tokens
from dyvec_tl.search.objectives import Objective, node_loss
from dyvec_tl.tasks.examples import Example, Shots

Gates = Float[Tensor, "sample *example layer segment"]
Runs = Int[Tensor, " sample"]
"""For each sample, the number of the run that it belongs to."""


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
