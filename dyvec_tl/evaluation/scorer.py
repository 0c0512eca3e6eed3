"""``Scorer``: the losses of any interventions on the same rows, and ``MaskScorer`` on top of it."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain, groupby, repeat
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dyvec_tl.edits.batch import EditBatch, Strength
from dyvec_tl.edits.edit import Edit
from dyvec_tl.edits.parts import Steer
from dyvec_tl.engine.backend import BackendName
from dyvec_tl.engine.core import check_not_applied
from dyvec_tl.engine.predictions import Predictions
from dyvec_tl.engine.scoring import RowScorer, ScoredRows
from dyvec_tl.methods.steering import Steering, swap_or_itself
from dyvec_tl.models import Model, adapt
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.models.sites import SITES, Site
from dyvec_tl.prompts import Template
from dyvec_tl.prompts.question import Question
from dyvec_tl.tasks.examples import Example, Pairs, Shots

Masks = Float[Tensor, "sample *shot layer segment"]
"""A mask for each sample, or for each shot of each sample."""

TokenLoss = Callable[[Float[Tensor, "sample token vocab"]], Float[Tensor, "sample token"]]
"""From the logits at each scored token, shot after shot, to the loss there."""

_KEPT_BATCHES = 4  # How many batches of rows keep their prefixes between calls.
_AT_ONCE = 256  # Interventions. A batch of them holds a value for each dimension of each.


class Scorer:
    """Each row's cross-entropy under each of many interventions, with the prefixes run once.

    The scorer takes the fastest back end that matches the plain one on this model. It runs the
    prefixes again if the model's hooks or weights change. A swap brings its own prompts.

    Args:
        template: The default is each intervention's own.
        labels: The task's labels, if ``rows`` don't carry them.
        whole_answers: Score every token of an answer, and an open answer's end. Otherwise only
            the first token is scored, unless that can't tell the answers apart.
        demonstrations: For each row, the examples to put before it.
        batch_size: Interventions in one forward pass. The default fits the device's memory.
        backend: ``"fused"``, ``"cached"`` or ``"plain"``. One that doesn't hold is refused.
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
        batch_size: int | None = None,
        backend: BackendName | None = None,
        tokenizer: Any = None,
    ) -> None:
        self.adapter, self._template = adapt(model, tokenizer), template
        self.rows, self._state = Shots(rows, labels), self.adapter.refresh()
        if not self.rows:
            raise ValueError("There are no shots or rows to score on.")
        options: dict[str, Any] = {"whole_answers": whole_answers, "backend": backend}
        asked = partial(
            ScoredRows.asked, self.adapter, self.rows, contexts=demonstrations, **options
        )
        self._asked = lru_cache(_KEPT_BATCHES)(asked)
        self._batch = lru_cache(_KEPT_BATCHES)(partial(RowScorer, batch_size=batch_size))

    def __call__(
        self, interventions: Sequence[Steering | None]
    ) -> Float[Tensor, "intervention row"]:
        """The losses, with gradients for hand-made and ``gated`` ones. ``None`` is unsteered."""
        adapter, found = self.adapter, Fingerprint.of(self.adapter)
        interventions = list(map(swap_or_itself, interventions))
        given = [one for one in interventions if one is not None]
        for one in given:
            found.require(one.fingerprint)
        check_not_applied(adapter, (edit for one in given for edit in one.edits))
        self._follow_model()
        losses = [torch.empty(0, len(self.rows), device=adapter.device)]
        for question, group in groupby(interventions, partial(self._question, given)):
            samples = [one.edits if one else () for one in group]
            losses.append(self._losses(self._asked(question, tuple(SITES)), samples))
        return torch.cat(losses)

    def in_one_batch(self, site: Site) -> RowScorer:
        """Return the engine's scorer of all the rows together, for edits at one ``site``."""
        self._follow_model()
        return self._batch(self._asked(self._question([], None), (site,)))

    def _question(self, given: list[Steering], one: Steering | None) -> Question:
        """The unsteered model is asked in the first intervention's template."""
        template = self._template or next((x.template for x in (one, *given) if x), Template())
        if one is None or one.question.masking is None:
            return Question(template)
        if template != one.template:
            raise ValueError("The swap was made for another template. Leave the scorer's out.")
        return one.question

    def _losses(self, rows: ScoredRows, samples: list[Any]) -> Float[Tensor, "sample row"]:
        def score(numbers: list[int]) -> Tensor:
            scorer, parts = self._batch(rows, tuple(numbers)), []
            for start in range(0, len(samples), _AT_ONCE):
                edits = EditBatch.of(samples[start : start + _AT_ONCE], self.adapter.device)
                if edits.needs_gradients and len(numbers) < len(self.rows):
                    # Otherwise every batch's activations would be held until the backward pass.
                    parts.append(checkpoint(scorer.losses, edits, use_reentrant=False))
                else:
                    parts.append(scorer.losses(edits))
            return torch.cat(parts).T

        return torch.stack(rows.engine.map(score, max(map(len, rows.answers)), "Scoring"), dim=1)

    def _follow_model(self) -> None:
        """Forget the prefixes if the model's hooks, weights or settings have changed."""
        if (state := self.adapter.refresh()) != self._state:
            self._asked.cache_clear()
            self._batch.cache_clear()
            self._state = state


class MaskScorer:
    """Scores masks on one set of latents and a few shots, many masks to a forward pass.

    A call gives each mask's mean cross-entropy, and is differentiable in the masks.

    Args:
        latents: ``[layer, d]``, or ``[shot, layer, d]`` to give each shot its own.
        steer: ``"all"`` edits the answer's tokens too.
        answer_latents: What to inject at the answer's tokens, with ``steer="all"``.
        options: Any of ``Scorer``'s arguments.
    """

    def __init__(
        self,
        model: Model,
        shots: Pairs,
        latents: Float[Tensor, "*shot layer d"],
        site: Site = "sar",
        *,
        steer: Steer = "prompt",
        answer_latents: Float[Tensor, "*shot layer d"] | None = None,
        **options: Any,
    ) -> None:
        self._scorer = Scorer(model, shots, **options)
        self._adapter, self.shots = self._scorer.adapter, self._scorer.rows
        self.site, self.steer, self.latents = site, steer, self._checked(site, latents.detach())
        self._answer = None if answer_latents is None else self._checked(site, answer_latents)
        batch = self._batch()
        self.answers = batch.answers
        self.targets: Int[Tensor, " token"] = batch.targets

    @property
    def backend(self) -> BackendName:
        """``"fused"``, ``"cached"`` or ``"plain"``."""
        return self._batch().backend.name

    @property
    def batch_size(self) -> int:
        """How many masks go into one forward pass."""
        return self._batch().batch_size

    def __call__(
        self, masks: Masks, alpha: Strength = 1, beta: Strength = 1
    ) -> Float[Tensor, " sample"]:
        """Each mask's cross-entropy, averaged over the shots."""
        return self.losses(masks, alpha, beta).mean(-1)

    def log_probs(
        self, masks: Masks, alpha: Strength = 1, beta: Strength = 1
    ) -> Float[Tensor, "sample shot"]:
        """Return minus the ``losses`` of these ``masks``, ``alpha`` and ``beta``."""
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
        if masks.ndim == 4 and masks.shape[1] != len(self.shots):
            raise ValueError(
                f"Each sample has {masks.shape[1]} masks, but there are {len(self.shots)} shots."
            )
        chosen = self.latents if latents is None else self._checked(self.site, latents, len(masks))
        edits = EditBatch.of_masks(self.site, masks, chosen, alpha, beta, self.steer, self._answer)
        check_not_applied(self._adapter, self._each_edit(masks, chosen, alpha, beta))

        def on_logits(predictions: Predictions, _: Tensor) -> Tensor:
            assert loss is not None
            return loss(predictions.logits)

        return self._batch().losses(edits, loss and on_logits)

    def _each_edit(
        self, masks: Masks, latents: Tensor, alpha: Strength, beta: Strength
    ) -> Iterator[Edit]:
        """The edit that each sample makes to each shot."""

        def each(values: Tensor) -> Iterator[Tensor]:
            return chain(*values.expand(len(masks), len(self.shots), -1, -1))

        strengths = (torch.as_tensor(x, dtype=torch.float64, device="cpu") for x in (alpha, beta))
        alphas, betas = (each(values.reshape(-1, 1, 1, 1)) for values in strengths)
        answers = repeat(None) if self._answer is None else each(self._answer)
        gates = each(masks[:, None] if masks.ndim == 3 else masks)
        for mask, own, a, b, answer in zip(
            gates, each(latents), alphas, betas, answers, strict=False
        ):
            yield Edit(self.site, mask.float(), own, a.item(), b.item(), self.steer, answer)

    def _batch(self) -> RowScorer:
        """All the shots run together, since a user's loss may compare them."""
        return self._scorer.in_one_batch(self.site)

    def _checked(self, site: Site, latents: Tensor, samples: int = 1) -> Tensor:
        wanted = samples, len(self.shots), self._adapter.n_layers, self._adapter.width(site)
        padded = (1,) * (4 - latents.ndim) + tuple(latents.shape)
        spreads = padded[0] in (1, wanted[0]) and padded[1] in (1, wanted[1])
        if latents.ndim not in (2, 3, 4) or not spreads or padded[2:] != wanted[2:]:
            raise ValueError(
                f"The latents have shape {list(latents.shape)}, but the {site!r} site needs "
                f"{list(wanted[2:])}, or {list(wanted[1:])} for one a shot."
            )
        return latents.to(self._adapter.device, torch.float32)
