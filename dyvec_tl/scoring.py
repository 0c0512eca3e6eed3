"""From masks to losses: the one function that every search, sweep and knockout map calls."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dyvec_tl.injection import Injection, Steer, Strength
from dyvec_tl.models import Model, Site, lens_of
from dyvec_tl.prompts import Encoder, Template, Tokens
from dyvec_tl.runners import Runners, answer_nodes
from dyvec_tl.runners.cached import CachedRunner
from dyvec_tl.runners.memory import Batcher
from dyvec_tl.tasks.examples import Example, Pairs, Shots

Masks = Float[Tensor, "sample *shot layer segment"]
"""A mask for each sample, or for each shot of each sample."""

TokenLoss = Callable[[Float[Tensor, "sample token vocab"]], Float[Tensor, "sample token"]]
"""From the logits at each scored token, shot after shot, to the loss there."""


def scored_tokens(
    encoder: Encoder, shot: Example, labels: Sequence[str] | None, whole_answers: bool
) -> Tokens:
    """The tokens that a loss covers: the answer's first, unless that can't tell labels apart."""
    if labels is None:
        answer = encoder.answer(*shot, ended=whole_answers)
        return answer if whole_answers else answer[:1]
    options = encoder.labels(shot.input, labels)
    answer = options[labels.index(shot.output)]
    distinct = len({option[0] for option in options}) == len(options)
    return answer[:1] if distinct and not whole_answers else answer


def cross_entropy(
    log_probs: Float[Tensor, "sample token vocab"], tokens: Int[Tensor, " token"]
) -> Float[Tensor, "sample token"]:
    return -log_probs.gather(-1, tokens.expand(len(log_probs), -1)[..., None])[..., 0]


class MaskScorer:
    """Scores masks on the shots' zero-shot prompts, many to a forward pass.

    A call gives each mask's mean cross-entropy, and is differentiable in the masks. The scorer
    checks itself against the plain path when it is built, and if they disagree it warns and takes
    that path. It runs the prefixes again if the model's hooks or weights change.

    Args:
        latents: ``[layer, d]``, or ``[shot, layer, d]`` to give each shot its own.
        site: ``"sar"``, ``"aha"``, or ``"block"`` for each block's output.
        labels: The task's labels, if ``shots`` don't carry them.
        whole_answers: Score every token of an answer, and an open answer's end. Otherwise only
            the first token is scored, unless two labels share theirs.
        steer: ``"all"`` edits the answer's tokens too.
        demonstrations: For each shot, the examples to put before it.
        batch_size: Masks in one forward pass. The default fits the device's memory.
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
        demonstrations: Sequence[Sequence[Example]] | None = None,
        batch_size: int | None = None,
    ) -> None:
        self._lens = lens = lens_of(model)
        self.shots, self.site, self.steer = Shots(shots, labels), site, steer
        if not self.shots:
            raise ValueError("There are no shots to score masks on.")
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size={batch_size} must be at least 1.")
        self.latents = self._checked(latents.detach())
        encoder = lens.encoder(template)
        self.answers = [
            scored_tokens(encoder, shot, self.shots.labels, whole_answers) for shot in self.shots
        ]
        contexts = demonstrations or [()] * len(self.shots)
        self._prompts = [
            encoder.prompt(shot.input, context, room=len(answer) - 1)
            for shot, context, answer in zip(self.shots, contexts, self.answers, strict=True)
        ]
        owners = [(n, token) for n, answer in enumerate(self.answers) for token in answer]
        shot_of, targets = torch.tensor(owners, device=lens.device).T
        self.targets: Int[Tensor, " token"] = targets
        self._by_shot = torch.eye(len(self.shots), device=lens.device)[shot_of]
        self._batch_size, self._batcher = batch_size, Batcher()
        self._build()

    @property
    def fast(self) -> bool:
        """Whether the cached path is in use."""
        return isinstance(self._runner, CachedRunner)

    @property
    def batch_size(self) -> int:
        """How many masks go into one forward pass."""
        wanted = self._batch_size or self._runner.capacity
        return min(wanted, self._runner.limit, self._batcher.limit or wanted)

    def __call__(
        self, masks: Masks, alpha: Strength = 1, beta: Strength = 1
    ) -> Float[Tensor, " sample"]:
        """Each mask's cross-entropy, averaged over the shots."""
        return self.losses(masks, alpha, beta).mean(-1)

    def log_probs(
        self, masks: Masks, alpha: Strength = 1, beta: Strength = 1
    ) -> Float[Tensor, "sample shot"]:
        """The log-probability of each shot's scored tokens."""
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
        """Each shot's loss, summed over its scored tokens.

        Args:
            masks: ``[sample, shot, layer, segment]`` gives each shot its own, at no more cost.
            alpha, beta: One strategy, or one for each mask.
            latents: Other latents for this call, up to ``[sample, shot, layer, d]``.
            loss: Another loss than cross-entropy.
        """
        if self._state != (self._lens.user_hooks(), self._lens.versions()):
            self._build()
        if masks.ndim == 4 and masks.shape[1] != len(self.shots):
            raise ValueError(
                f"Each sample has {masks.shape[1]} masks, but there are {len(self.shots)} shots."
            )
        chosen = self.latents if latents is None else self._checked(latents, len(masks))
        injection = Injection.of(self.site, masks, chosen, alpha, beta, self.steer)
        score = partial(self._score, injection, loss or self._cross_entropy)
        if len(masks) > self.batch_size and masks.requires_grad and torch.is_grad_enabled():
            # Otherwise every batch's activations would be held until the backward pass.
            score = partial(checkpoint, score, use_reentrant=False)
        batches = self._batcher.map(score, len(masks), self.batch_size)
        return torch.cat(list(batches)) if batches else self._by_shot[:0]

    def _score(self, injection: Injection, loss: TokenLoss, samples: slice) -> Tensor:
        logits = self._runner.logits(injection[samples]).to(self._lens.device, torch.float32)
        # On a CPU, one sample's logits fit in the cache, and a whole batch's don't.
        parts = logits.split(1) if logits.is_cpu else [logits]
        return torch.cat([loss(part) for part in parts]) @ self._by_shot

    def _cross_entropy(self, logits: Tensor) -> Tensor:
        return cross_entropy(logits.log_softmax(-1), self.targets)

    def _build(self) -> None:
        nodes = [node for n, answer in enumerate(self.answers) for node in answer_nodes(n, answer)]
        runners = Runners(self._lens, self._prompts, room=max(map(len, self.answers)) - 1)
        self._runner = runners.make(self._prompts, nodes)
        self._state = self._lens.user_hooks(), self._lens.versions()

    def _checked(self, latents: Tensor, samples: int = 1) -> Tensor:
        wanted = samples, len(self.shots), self._lens.n_layers, self._lens.width(self.site)
        lead = zip(latents.shape[-3::-1] if latents.ndim > 2 else (), wanted[1::-1], strict=False)
        fits = latents.ndim <= 4 and all(size in (1, full) for size, full in lead)
        if not fits or latents.shape[-2:] != wanted[2:]:
            raise ValueError(
                f"The latents have shape {list(latents.shape)}, but the {self.site!r} site needs "
                f"{list(wanted[2:])}, or {list(wanted[1:])} for one a shot."
            )
        return latents.to(self._lens.device, torch.float32)
