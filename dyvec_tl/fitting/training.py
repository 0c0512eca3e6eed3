"""Turning shots and an objective into the loss function that a search sees."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.extraction import leave_one_out, read
from dyvec_tl.fitting.objectives import Objective, Targets, kl_to_icl
from dyvec_tl.fitting.queries import sample_examples
from dyvec_tl.injection import Steer
from dyvec_tl.models import Lens, Site
from dyvec_tl.prompts import Encoder, rotations
from dyvec_tl.runners import Runners, answer_nodes
from dyvec_tl.scoring import Masks, MaskScorer, scored_tokens
from dyvec_tl.store import Shelf
from dyvec_tl.tasks.examples import Example, Shots, as_examples

Batch = Callable[[Masks, Float[Tensor, "sample 2"]], Float[Tensor, " sample"]]
"""From masks and their (alpha, beta) to the mean loss on a few examples."""

_BATCH_SIZE = 8


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The latents to inject, and the batches to score masks on. The first batch is the shots."""

    latents: Float[Tensor, "layer d"]
    batches: list[Batch]
    held_out: Batch | None

    def in_turn(self) -> Batch:
        """A loss that moves on to the next batch at every call."""
        turns = cycle(self.batches)
        return lambda masks, strategies: next(turns)(masks, strategies)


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
        if given is None or objective.loss != "ce":
            answers = [
                scored_tokens(encoder, s, shots.labels, objective.whole_answers) for s in shots
            ]
            prompts = [
                encoder.prompt(query.input, shown, room=len(answer) - 1)
                for (shown, query), answer in zip(rotations(shots), answers, strict=True)
            ]
            wanted = None if objective.loss == "ce" else answers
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
        chosen = self.objective.loss
        if chosen == "ce":
            return lambda masks, strategies: scorer(masks, *strategies.T)
        icl = icl_logits().to(scorer.targets.device, torch.float32).log_softmax(-1)
        targets, loss = (
            Targets(scorer.targets, icl),
            kl_to_icl if isinstance(chosen, str) else chosen,
        )

        def token_loss(logits: Tensor) -> Tensor:
            return loss(logits.log_softmax(-1), targets)

        return lambda masks, strategies: scorer.losses(masks, *strategies.T, loss=token_loss).mean(
            -1
        )
