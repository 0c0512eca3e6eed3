"""``Scorer``: the losses of any interventions on the same rows."""

from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.edits.batch import EditBatch
from dyvec_tl.edits.edit import Edit
from dyvec_tl.engine.core import check_not_applied
from dyvec_tl.engine.scoring import RowScorer
from dyvec_tl.methods.steering import Steering
from dyvec_tl.models import Model, adapt
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.models.sites import SITES
from dyvec_tl.prompts import Template
from dyvec_tl.tasks.examples import Example, Pairs, Shots


class Scorer:
    """Each row's cross-entropy under each of many interventions, with the prefixes run once.

    The rows are asked with the scorer's template and labels, whatever each intervention's are.
    Masked ICL brings its own demonstrations.

    Args:
        labels: The task's labels, if ``rows`` don't carry them.
        whole_answers: Score every token of an answer and an open answer's end, not only the first.
        demonstrations: For each row, the examples to put before it.
    """

    def __init__(
        self,
        model: Model,
        rows: Pairs,
        *,
        template: Template | None = None,
        labels: Sequence[str] | None = None,
        whole_answers: bool = False,
        demonstrations: Sequence[Sequence[Example]] | None = None,
        tokenizer: Any = None,
    ) -> None:
        self._adapter = adapter = adapt(model, tokenizer)
        encoder, self._rows = adapter.encoder(template), Shots(rows, labels)

        @cache
        def scorer(shown: tuple[Example, ...]) -> RowScorer:
            return RowScorer.of_rows(
                adapter,
                encoder,
                self._rows,
                list(SITES),
                whole_answers=whole_answers,
                demonstrations=[shown] * len(self._rows) if shown else demonstrations,
                masked=bool(shown),
            )

        self._scorer = scorer
        scorer(())

    def __call__(
        self, interventions: Sequence[Steering | None]
    ) -> Float[Tensor, "intervention row"]:
        """The losses, with gradients for hand-made and ``gated`` ones. ``None`` is unsteered."""
        adapter, found = self._adapter, Fingerprint.of(self._adapter)
        given = [one for one in interventions if one is not None]
        for one in given:
            found.require(one.fingerprint)
        check_not_applied(
            adapter, (e.latents for one in given for e in one.edits if isinstance(e, Edit))
        )
        losses = []
        for shown, group in groupby(interventions, lambda one: one.demonstrations if one else ()):
            scorer, samples = self._scorer(shown), [one.edits if one else () for one in group]
            scorer.follow_model()
            # A batch holds a value for each dimension of each sample, so few are made at a time.
            size = 4 * scorer.batch_size
            for start in range(0, len(samples), size):
                losses.append(
                    scorer.losses(EditBatch.of(samples[start : start + size], adapter.device))
                )
        return torch.cat(losses) if losses else torch.empty(0, len(self._rows))
