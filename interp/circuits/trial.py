"""Measuring how far a swap's predictions are from those of each of its two prompts.

A *side* is the task or its rival. Each side has a target answer for each of its rows. Its *gap* is
the KL divergence from its own prompt to the other side's, along those answers.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, groupby, islice, product
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

import dyvec_tl as dv
from dyvec_tl.engine.answering import MIN_NEW_TOKENS
from dyvec_tl.engine.backend import Recorder
from dyvec_tl.engine.self_check import check_gradients
from dyvec_tl.evaluation.ability import could_be_right
from dyvec_tl.prompts import Tokens, shared_start
from dyvec_tl.search.effects import integrated_gradients
from interp.circuits.passes import Batch, Pass, Runner, Setting

DIRECTIONS = ("task", "rival")
SIDES = TASK, RIVAL = range(2)

Rows = Mapping[str, str]
"""Each input's right answer. Where that is empty, the model's own answer is the target."""

_OWN_TOKENS = 6  # Once an answer has begun, its own start says more than either prompt does.
_MOST_OWN_TOKENS = 20  # Two answers that open alike are followed this far, to see where they part.
_FOLLOWED_TOKENS = 3  # Of the other side's answer, which most wrong answers begin with.


class Scored(NamedTuple):
    """How one setting did on one row.

    Attributes:
        divergences: The divergence from the side's own prompt, at each token of the target.
        log_prob: The target's log-probability.
        prediction: The greedy answer, as far as it could be right.
        keeps_to_target: At the first token where the other side's prompt leaves the target, whether
            the target's token is the likelier of the two. ``None`` if that prompt never leaves it.
    """

    divergences: list[float]
    log_prob: float
    prediction: str
    keeps_to_target: bool | None


Outcome = list[Scored]

Opening = Callable[["Trial", int, Float[Tensor, "sample layer part"]], list[Setting]]
"""Given a side and some gates, the settings in which only the open parts carry that side's task."""


def opening_heads(trial: "Trial", side: int, gates: Tensor) -> list[Setting]:
    """For the rival's side the open heads read the rival's prefix, so the mask is turned over."""
    masks = gates if side == TASK else 1 - gates
    by_question = groupby(masks, lambda mask: trial.swap.replace(mask=mask.detach()).question)
    return [Setting(question, torch.stack(list(group))) for question, group in by_question]


def divergence(outcome: Outcome) -> float:
    return sum(sum(row.divergences) for row in outcome)


class Trial:
    """Each side's rows, under the two prompts of one swap.

    Args:
        decodes: As in ``measure``, for ``own`` and ``other``.

    Attributes:
        ends: The setting in which every head reads each side's own prompt.
        answers: Each side's right answers, or else the start of the model's own.
        own: Each side's outcome under its own prompt.
        other: Each side's outcome under the other's prompt, whose divergence is the gap.
        head_outputs: Under each side's prompt, the heads' mean outputs at the last token.
    """

    @torch.no_grad()
    def __init__(
        self, adapter: dv.Adapter, swap: dv.MaskedICL, rows: Sequence[Rows], decodes: bool = False
    ) -> None:
        self.adapter, self.swap, self.rows = adapter, swap, rows
        self.encoders = [adapter.encoder(one) for one in (swap.template, swap.masking.template)]
        self.shots = [tuple(swap.shots), swap.masking.rival]
        self._targets = [self._right_answers(side) for side in SIDES]
        lengths = [len(tokens) for own in self._targets for tokens in own.values()]
        is_labelled = all(map(self.is_labelled, SIDES))
        self.runner = Runner(
            adapter, chain(*rows), max(lengths + [_OWN_TOKENS] * (not is_labelled))
        )
        self.ends = [
            opening_heads(self, side, torch.ones(1, *swap.mask.shape))[0] for side in SIDES
        ]
        self._take_own_answers([side for side in SIDES if not self.is_labelled(side)])
        self.answers = [
            {text: right or encoder.read(targets[text])[0] for text, right in own.items()}
            for encoder, own, targets in zip(self.encoders, rows, self._targets, strict=True)
        ]
        self._partings: list[dict[str, tuple[int, int]]] = [{}, {}]
        self._teachers: list[dict[str, Float[Tensor, "token vocab"]]] = [{}, {}]
        self._run_ends(decodes)

    def is_labelled(self, side: int) -> bool:
        return all(self.rows[side].values())

    def examples(self, side: int) -> list[dv.Example]:
        return [dv.Example(*row) for row in self.rows[side].items()]

    @torch.no_grad()
    def measure(
        self,
        side: int,
        settings: Iterable[Setting],
        first: int | None = None,
        decodes: bool = False,
    ) -> list[Outcome]:
        """An outcome for each mask of each setting, on the side's ``first`` rows or on all.

        Args:
            decodes: Whether to decode an answer that leaves the target but could still be right.
                Otherwise it counts as wrong, which is quicker and is enough for choosing heads.
        """
        paths = [self._targets[side]]
        if decodes and self.is_labelled(side):
            others = self._targets[1 - side].items()
            paths.append({text: tokens[:_FOLLOWED_TOKENS] for text, tokens in others})

        def outcomes(setting: Setting) -> Iterable[Outcome]:
            def work(texts: list[str]) -> Iterable[Sequence[Scored]]:
                parts = self.runner.prepare(setting, texts, *paths).parts()
                return zip(
                    *chain(*(self._score(side, part.run(), decodes) for part in parts)), strict=True
                )

            by_row = self.runner.map(setting, list(self.rows[side])[:first], work)
            return map(list, zip(*by_row, strict=True))

        return [outcome for setting in settings for outcome in outcomes(setting)]

    def attribute(
        self, opening: Opening, side: int, gates: Tensor, steps: int, both_ways: bool = False
    ) -> Tensor:
        """Each gate's share of the side's gap, by integrated gradients from 0 to ``gates``.

        Args:
            both_ways: Give the mean of the two sides' shares. Opening every head for one side
                shuts it for the other, so that needs no further pass.
        """
        check_gradients(self.adapter)
        signs = {side: 0.5, 1 - side: -0.5} if both_ways else {side: 1.0}
        weights = {
            one: sign / max(divergence(self.other[one]), 1e-6) for one, sign in signs.items()
        }
        targets = [self._targets[one] for one in weights]

        def work(texts: list[str]) -> list[Tensor]:
            def loss(partway: Tensor) -> Tensor:
                (setting,) = opening(self, side, partway[None])
                run = self.runner.prepare(setting, texts, *targets).run()
                sums = [w * self._divergences(one, run)[0].sum() for one, w in weights.items()]
                return torch.stack(sums).sum()

            shares = integrated_gradients(loss, gates.to(self.adapter.device), steps)
            return [shares.cpu() / len(texts)] * len(texts)

        inputs = list(dict.fromkeys(chain(*targets)))
        return torch.stack(self.runner.map(self.ends[side], inputs, work)).sum(0)

    @torch.no_grad()
    def generate(self, side: int, setting: Setting, texts: list[str], limit: int) -> list[Tokens]:
        """The greedy answers to these inputs, of at most ``limit`` tokens."""

        def is_over(_: str, tokens: Sequence[int]) -> bool:
            return len(tokens) >= limit or self.encoders[side].read(tokens)[1]

        def work(some: list[str]) -> Iterable[Tokens]:
            return self.runner.prepare(setting, some).decode(some, is_over).values()

        return self.runner.map(setting, texts, work)

    def _right_answers(self, side: int) -> dict[str, Tokens]:
        """Each one's tokens, with its end. A row that outruns the context is refused."""
        encoder, rows = self.encoders[side], self.rows[side].items()
        answers = {text: encoder.answer(text, right, ended=True) for text, right in rows if right}
        for text, (each, shots) in product(
            self.rows[side], zip(self.encoders, self.shots, strict=True)
        ):
            each.prompt(
                text, shots, len(answers[text]) - 1 if text in answers else _MOST_OWN_TOKENS
            )
        return answers

    def _take_own_answers(self, sides: list[int]) -> None:
        """Rows with no right answers take the start of the model's own, under the side's prompt."""

        def take(texts: list[str], limit: int) -> None:
            for side in sides:
                answers = self.generate(side, self.ends[side], texts, limit)
                self._targets[side].update(zip(texts, answers, strict=True))

        take(self.runner.inputs, _OWN_TOKENS)
        own, rivals = self._targets
        unfinished = [x for x in own if not self.encoders[TASK].read(own[x])[1]]
        alike = [text for text in unfinished if own[text] == rivals.get(text)]
        if alike and len(sides) == len(SIDES):
            take(alike, _MOST_OWN_TOKENS)
            for text in alike:
                common = (
                    0 if own[text] == rivals[text] else len(shared_start([own[text], rivals[text]]))
                )
                own[text], rivals[text] = (
                    one[text][: common + _OWN_TOKENS] for one in (own, rivals)
                )

    def _run_ends(self, decodes: bool) -> None:
        """One pass under each prompt gives its own side's predictions, and the other side's gap."""
        found: dict[tuple[int, int, str], Scored] = {}

        def recorded(batch: Batch) -> tuple[Pass, Tensor]:
            run = batch.run(recorder := Recorder("aha", batch.edits.reading))
            return run, recorder.means(len(batch.inputs), 1)[:, 0].cpu()

        def work(texts: list[str]) -> Iterable[Tensor]:
            batches = (self.runner.prepare(setting, texts, *self._targets) for setting in self.ends)
            runs, outputs = zip(*map(recorded, batches), strict=True)
            for side in SIDES:
                targets = self._targets_in(side, runs[side])
                teachers = runs[side].along(targets)[0].split(list(map(len, targets.values())))
                self._teachers[side].update(zip(targets, teachers, strict=True))
                likeliest = iter(runs[1 - side].along(targets)[0].argmax(-1).tolist())
                for text, target in targets.items():
                    others = tuple(islice(likeliest, len(target)))
                    if others != target:
                        index = len(shared_start([others, target]))
                        self._partings[side][text] = index, others[index]
                for prompt, run in enumerate(runs):
                    keys = ((side, prompt, text) for text in targets)
                    found.update(zip(keys, self._score(side, run, decodes)[0], strict=True))
            return torch.stack(outputs, dim=1)

        outputs = self.runner.map(self.ends[TASK], self.runner.inputs, work)
        self.head_outputs: Float[Tensor, "side layer d"] = torch.stack(outputs).mean(0)
        self.own = [[found[side, side, text] for text in self.rows[side]] for side in SIDES]
        self.other = [[found[side, 1 - side, text] for text in self.rows[side]] for side in SIDES]

    def _targets_in(self, side: int, run: Pass) -> dict[str, Tokens]:
        targets = self._targets[side]
        return {text: targets[text] for text in run.batch.inputs if text in targets}

    def _divergences(
        self, side: int, run: Pass
    ) -> tuple[Float[Tensor, "sample token"], Float[Tensor, "sample token vocab"]]:
        """The divergences along the side's targets, and the predictions that they are for."""
        found = run.along(targets := self._targets_in(side, run))
        teacher = torch.cat([found[0, :0].detach(), *(self._teachers[side][x] for x in targets)])
        # A model may rule a token out under both prompts, and that adds nothing.
        return (teacher - found).nan_to_num_().mul_(teacher.exp_()).sum(-1), found

    def _score(self, side: int, run: Pass, decodes: bool) -> list[Outcome]:
        """For each mask of the pass, the outcome on those of its inputs that the side has."""
        targets = self._targets_in(side, run)
        lengths = list(map(len, targets.values()))
        divergences, found = self._divergences(side, run)
        parts = (one.split(lengths, dim=1) for one in (found, divergences.clamp(min=0).cpu()))
        predictions, by_row = self._predictions(side, run, decodes), []
        for (text, target), log_probs, own in zip(targets.items(), *parts, strict=True):
            totals = log_probs[:, [*range(len(target))], [*target]].sum(1).tolist()
            keeps: Sequence[bool | None] = [None] * len(totals)
            if text in self._partings[side]:
                index, token = self._partings[side][text]
                keeps = (log_probs[:, index, target[index]] > log_probs[:, index, token]).tolist()
            answers = (one[text] for one in predictions)
            by_row.append(list(map(Scored, own.tolist(), totals, answers, keeps)))
        return [[row[sample] for row in by_row] for sample in range(len(predictions))]

    def _predictions(self, side: int, run: Pass, decodes: bool) -> list[dict[str, str]]:
        read, targets = self.encoders[side].read, self._targets_in(side, run)

        def is_over(text: str, tokens: Sequence[int]) -> bool:
            (start, has_ended), right = read(tokens), self.rows[side][text]
            is_long = len(tokens) >= max(MIN_NEW_TOKENS, len(targets[text]) + 2)
            return has_ended or is_long or not right or not could_be_right(start, right)

        found = run.followed(targets, is_over)
        for sample, answers in enumerate(found if decodes else ()):
            if undecided := [text for text, own in answers.items() if not is_over(text, own)]:
                answers |= run.batch.decode(undecided, is_over, sample)
        return [{text: read(own)[0] for text, own in answers.items()} for answers in found]
