"""``Scorer``: the losses of any interventions on the same rows."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.engine.core import check_not_applied
from dyvec_tl.engine.scoring import RowScorer
from dyvec_tl.interventions.batch import EditBatch
from dyvec_tl.models import Model, adapt
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.prompts import Template
from dyvec_tl.sites import SITES
from dyvec_tl.tasks.examples import Example, Pairs, Shots
from dyvec_tl.vector.intervention import Intervention


class Scorer:
    """Each row's cross-entropy under each of many interventions, with the prefixes run once.

    It is to interventions what ``MaskScorer`` is to masks, and takes the same arguments. The rows
    are asked with the scorer's template and labels, whatever each intervention's are.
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
        self._rows = RowScorer.of_rows(
            adapter,
            adapter.encoder(template),
            Shots(rows, labels),
            list(SITES),
            whole_answers=whole_answers,
            demonstrations=demonstrations,
        )

    def __call__(
        self, interventions: Sequence[Intervention | None]
    ) -> Float[Tensor, "intervention row"]:
        """The losses, with gradients for hand-made and ``gated`` ones. ``None`` is unsteered."""
        self._rows.follow_model()
        adapter, found = self._adapter, Fingerprint.of(self._adapter)
        given = [one for one in interventions if one is not None]
        for one in given:
            found.require(one.fingerprint)
        check_not_applied(adapter, (edit.latents for one in given for edit in one.edits))
        samples = [() if one is None else one.edits for one in interventions]
        # A batch holds a value for each dimension of each sample, so they are made a few at a time.
        size = 4 * self._rows.batch_size
        batches = (
            EditBatch.of(samples[n : n + size], adapter.device)
            for n in range(0, len(samples), size)
        )
        losses = list(map(self._rows.losses, batches))
        return torch.cat(losses) if losses else torch.empty(0, len(self._rows.answers))
