"""``MaskScorer``: the losses of many masks on one set of latents."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dyvec_tl.checks import check_choice
from dyvec_tl.edits.batch import EditBatch, Strength
from dyvec_tl.engine.backend import BackendName
from dyvec_tl.engine.core import check_not_applied
from dyvec_tl.engine.predictions import Predictions
from dyvec_tl.engine.scoring import RowScorer
from dyvec_tl.models import Model, adapt
from dyvec_tl.models.sites import Site
from dyvec_tl.prompts import Template
from dyvec_tl.search.options import Precision, Steer
from dyvec_tl.tasks.examples import Example, Pairs, Shots

Masks = Float[Tensor, "sample *shot layer segment"]
"""A mask for each sample, or for each shot of each sample."""

TokenLoss = Callable[[Float[Tensor, "sample token vocab"]], Float[Tensor, "sample token"]]
"""From the logits at each scored token, shot after shot, to the loss there."""


class MaskScorer:
    """Scores masks on the shots' zero-shot prompts, many to a forward pass.

    A call gives each mask's mean cross-entropy, and is differentiable in the masks. The scorer
    takes the fastest back end that matches the plain one on this model. It runs the prefixes again
    if the model's hooks or weights change.

    Args:
        latents: ``[layer, d]``, or ``[shot, layer, d]`` to give each shot its own.
        site: ``"sar"``, ``"aha"``, ``"mlp"`` or ``"block"``.
        labels: The task's labels, if ``shots`` don't carry them.
        whole_answers: Score every token of an answer, and an open answer's end. Otherwise only
            the first token is scored, unless that can't tell the answers apart.
        steer: ``"all"`` edits the answer's tokens too.
        answer_latents: What to inject at the answer's tokens, with ``steer="all"``.
        demonstrations: For each shot, the examples to put before it.
        batch_size: Masks in one forward pass. The default fits the device's memory.
        backend: ``"fused"``, ``"cached"`` or ``"plain"``. One that doesn't hold is refused.
        precision: ``"draft"`` gives quicker, approximate losses on the fused back end.
    """

    def __init__(
        self,
        model: Model,
        shots: Pairs,
        latents: Float[Tensor, "*shot layer d"],
        site: Site = "sar",
        *,
        template: Template | None = None,
        labels: Sequence[str] | None = None,
        whole_answers: bool = False,
        steer: Steer = "prompt",
        answer_latents: Float[Tensor, "*shot layer d"] | None = None,
        demonstrations: Sequence[Sequence[Example]] | None = None,
        batch_size: int | None = None,
        backend: BackendName | None = None,
        precision: Precision = "exact",
        tokenizer: Any = None,
    ) -> None:
        check_choice("precision", precision, Precision)
        self._adapter = adapter = adapt(model, tokenizer)
        self.shots, self.site, self.steer = Shots(shots, labels), site, steer
        self.precision, self._width = precision, adapter.width(site)
        self.latents = self._checked(latents.detach())
        self._answer = None if answer_latents is None else self._checked(answer_latents.detach())
        self._rows = RowScorer.of_rows(
            adapter,
            adapter.encoder(template),
            self.shots,
            [site],
            whole_answers=whole_answers,
            demonstrations=demonstrations,
            backend=backend,
            batch_size=batch_size,
        )
        self.answers = self._rows.answers
        self.targets: Int[Tensor, " token"] = self._rows.targets

    @property
    def backend(self) -> BackendName:
        """``"fused"``, ``"cached"`` or ``"plain"``."""
        self._rows.follow_model()
        return self._rows.backend.name

    @property
    def fast(self) -> bool:
        """Whether the prefixes are kept, as they are by all but the plain back end."""
        return self.backend != "plain"

    @property
    def batch_size(self) -> int:
        """How many masks go into one forward pass."""
        return self._rows.batch_size

    def __call__(
        self, masks: Masks, alpha: Strength = 1, beta: Strength = 1
    ) -> Float[Tensor, " sample"]:
        """Each mask's cross-entropy, averaged over the shots."""
        return self.losses(masks, alpha, beta).mean(-1)

    def log_probs(
        self, masks: Masks, alpha: Strength = 1, beta: Strength = 1
    ) -> Float[Tensor, "sample shot"]:
        """Return minus ``losses``: the log-probability of each shot's scored tokens.

        Args:
            masks: The gates, as in ``losses``.
            alpha: As in ``losses``.
            beta: As in ``losses``.
        """
        return -self.losses(masks, alpha, beta)

    def losses(
        self,
        masks: Masks,
        alpha: Strength = 1,
        beta: Strength = 1,
        *,
        latents: Float[Tensor, "*#lead layer d"] | None = None,
        loss: TokenLoss | None = None,
    ) -> Float[Tensor, "sample shot"]:
        """Return each shot's loss under each mask, summed over the shot's scored tokens.

        Neighbouring masks that agree in their first layers share the work there, so give a sweep
        in the order of its layers.

        Args:
            masks: The gates. A ``[sample, shot, layer, segment]`` tensor gives each shot a mask of
                its own, at no extra cost.
            alpha: The weight of the original activation: one number, or one for each mask.
            beta: The weight of the latents: one number, or one for each mask.
            latents: Other latents for this call, up to ``[sample, shot, layer, d]``.
            loss: A function from logits to each token's loss, in place of cross-entropy.
        """
        self._rows.follow_model()
        if masks.ndim == 4 and masks.shape[1] != len(self.shots):
            raise ValueError(
                f"Each sample has {masks.shape[1]} masks, but there are {len(self.shots)} shots."
            )
        chosen = self.latents if latents is None else self._checked(latents, len(masks))
        check_not_applied(self._adapter, [chosen])
        edits = EditBatch.of_masks(self.site, masks, chosen, alpha, beta, self.steer, self._answer)

        def on_logits(predictions: Predictions, _: Tensor) -> Tensor:
            assert loss is not None
            return loss(predictions.logits)

        return self._rows.losses(edits, loss and on_logits, draft=self.precision == "draft")

    def _checked(self, latents: Tensor, samples: int = 1) -> Tensor:
        wanted = samples, len(self.shots), self._adapter.n_layers, self._width
        padded = (1,) * (4 - latents.ndim) + tuple(latents.shape)
        spreads = padded[0] in (1, wanted[0]) and padded[1] in (1, wanted[1])
        if latents.ndim not in (2, 3, 4) or not spreads or padded[2:] != wanted[2:]:
            raise ValueError(
                f"The latents have shape {list(latents.shape)}, but the {self.site!r} site needs "
                f"{list(wanted[2:])}, or {list(wanted[1:])} for one a shot."
            )
        return latents.to(self._adapter.device, torch.float32)
