"""Turning shots and an objective into the loss function that a search sees."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.extraction import leave_one_out, read
from dyvec_tl.fitting.objectives import IMITATIONS, Objective, Targets, centred_ce
from dyvec_tl.fitting.queries import sample_examples
from dyvec_tl.injection import Steer
from dyvec_tl.models import Lens, Site
from dyvec_tl.prompts import Encoder, rotations
from dyvec_tl.runners import Runners, answer_nodes
from dyvec_tl.scoring import Masks, MaskScorer, TokenLoss, scored_tokens
from dyvec_tl.search import Examples
from dyvec_tl.store import Shelf
from dyvec_tl.tasks.examples import Example, Shots, as_examples

Strategies = Float[Tensor, "sample 2"]
"""An (alpha, beta) for each mask."""

_BATCH_SIZE = 8


@dataclass(frozen=True, eq=False)
class Batch:
    """A few examples, and the loss on them: cross-entropy, unless there is another."""

    scorer: MaskScorer
    loss: TokenLoss | None = None

    def __call__(self, masks: Masks, strategies: Strategies) -> Float[Tensor, " sample"]:
        return self.losses(masks, strategies).mean(-1)

    def losses(self, masks: Masks, strategies: Strategies) -> Float[Tensor, "sample example"]:
        return self.scorer.losses(masks, *strategies.T, loss=self.loss)

    def for_runs(self, strategies: Strategies) -> Examples:
        """The batch as a search sees it, which knows a strategy only by its number."""
        return Examples(
            len(self.scorer.shots), lambda masks, runs: self.losses(masks, strategies[runs])
        )


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The latents to inject, and the batches to score masks on. The first batch is the shots."""

    latents: Float[Tensor, "layer d"]
    batches: list[Batch]
    held_out: Batch | None


@dataclass(frozen=True, eq=False)
class Setup:
    """What stays the same for every set of shots that one fit trains on."""

    lens: Lens
    encoder: Encoder
    site: Site
    steer: Steer
    objective: Objective
    shelf: Shelf

    def training_set(
        self, shots: Shots, seed: int, hold_out: bool, given: Tensor | None = None
    ) -> TrainingSet:
        """Extract the shots' latents, unless they are ``given``, and prepare their batches."""
        objective, encoder = self.objective, self.encoder
        latents, logits = given, []
        if given is None or objective.needs_icl:
            answers = [
                scored_tokens(encoder, s, shots.labels, objective.whole_answers) for s in shots
            ]
            prompts = [
                encoder.prompt(query.input, shown, room=len(answer) - 1)
                for (shown, query), answer in zip(rotations(shots), answers, strict=True)
            ]
            wanted = answers if objective.needs_icl else None
            reading = read(self.lens, prompts, self.site, self.shelf, wanted)
            latents, logits = reading.latents if given is None else given, reading.logits
        assert latents is not None
        mean = latents.mean(0) if latents.ndim == 3 else latents
        is_per_shot = objective.leave_one_out and latents.shape[:-2] == (len(shots),)
        scorer = self.scorer(shots, leave_one_out(latents) if is_per_shot else mean)
        batches = [self._batch(scorer, lambda: torch.cat(logits))]
        if objective.sampled_queries:
            batches += self._sampled_batches(shots, self._sampled(shots, seed), mean)
        held_out = batches.pop() if hold_out and len(batches) > 1 else None
        return TrainingSet(mean, batches, held_out)

    def scorer(self, shots: Shots, latents: Tensor) -> MaskScorer:
        return MaskScorer(
            self.lens,
            shots,
            latents,
            self.site,
            template=self.encoder.template,
            whole_answers=self.objective.whole_answers,
            steer=self.steer,
        )

    def _sampled(self, shots: Shots, seed: int) -> list[Example]:
        count, generator = self.objective.sampled_queries, torch.Generator().manual_seed(seed)

        def as_bytes() -> Tensor:
            examples = sample_examples(self.lens, self.encoder, shots, count, generator)
            return torch.tensor(list(json.dumps(examples).encode()), dtype=torch.uint8)

        prompt = self.encoder.prompt(shots[0].input), shots, shots.labels, self.encoder.template
        stored = self.shelf.fetch(as_bytes, "sampled examples", prompt, count, seed)
        return as_examples(json.loads(bytes(stored.tolist())))

    def _sampled_batches(
        self, shots: Shots, examples: Sequence[Example], latents: Tensor
    ) -> list[Batch]:
        n_batches = round(len(examples) / _BATCH_SIZE)
        if not n_batches:
            return []
        prompts = [self.encoder.prompt(example.input, shots) for example in examples]
        scorers = [
            self.scorer(Shots(examples[n::n_batches], shots.labels), latents)
            for n in range(n_batches)
        ]
        room = max(len(answer) for scorer in scorers for answer in scorer.answers)
        runners = Runners(self.lens, prompts, room)

        def icl_logits(n: int) -> Tensor:
            answers = enumerate(scorers[n].answers)
            nodes = [node for row, answer in answers for node in answer_nodes(row, answer)]
            asked = prompts[n::n_batches]
            run = torch.no_grad()(lambda: runners.make(asked, nodes).logits(None)[0])
            return self.shelf.fetch(run, "logits", asked, nodes)

        return [self._batch(scorer, partial(icl_logits, n)) for n, scorer in enumerate(scorers)]

    def _batch(self, scorer: MaskScorer, icl_logits: Callable[[], Tensor]) -> Batch:
        loss, tokens = self.objective.loss, scorer.targets
        if loss == "ce":
            return Batch(scorer)
        if loss == "centred":
            return Batch(scorer, lambda logits: centred_ce(logits.log_softmax(-1), tokens))
        targets = Targets(tokens, icl_logits().to(tokens.device, torch.float32).log_softmax(-1))
        function = IMITATIONS[loss] if isinstance(loss, str) else loss
        return Batch(scorer, lambda logits: function(logits.log_softmax(-1), targets))
