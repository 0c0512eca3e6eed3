"""The arms that test a circuit on test rows, and the share of the gap that each one closes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple, Self, get_args

import pandas as pd
import torch
from torch import Tensor

import dyvec_tl as dv
from dyvec_tl.evaluation.ability import leniently
from dyvec_tl.evaluation.intervals import student
from dyvec_tl.progress import track
from dyvec_tl.prompts.question import Question, Role
from dyvec_tl.search.base import top_positions
from interp.circuits.passes import Setting
from interp.circuits.rows import FIRST_ROWS
from interp.circuits.trial import DIRECTIONS, SIDES, TASK, Outcome, Trial, opening_heads


class Share(NamedTuple):
    """A share of the gap, with its 95% interval."""

    value: float
    low: float
    high: float


class Arm(NamedTuple):
    """How one arm did on one side's rows.

    Attributes:
        answers: ``None`` if the rows have no right ones.
        kept: Of the rows on which the two prompts part, the share that go this side's way there.
    """

    recovered: Share
    answers: dv.Evaluation | None
    rows: int
    kept: float

    @classmethod
    def of(cls, rows: Sequence[dv.Example], outcome: Outcome, gap: Outcome) -> Self:
        """The outcome may be on only the first of the rows."""
        rows, answers = list(rows[: len(outcome)]), None
        if all(row.output for row in rows):
            answers = dv.Evaluation(rows, [row.prediction for row in outcome], None)
        left, whole = ([sum(row.divergences) for row in one[: len(rows)]] for one in (outcome, gap))
        kept = [row.keeps_to_target for row in outcome if row.keeps_to_target is not None]
        return cls(recovered(left, whole), answers, len(rows), fmean(kept or [False]))


def recovered(left: Sequence[float], whole: Sequence[float]) -> Share:
    """One minus the ratio of two mean divergences on the same rows.

    The interval is Student's for the ratio's logarithm, by the delta method, so it stays below 1.
    """
    if not fmean(whole) > 0:
        return Share(math.nan, math.nan, math.nan)
    if not (ratio := fmean(left) / fmean(whole)) or left == whole:
        return Share(1 - ratio, 1 - ratio, 1 - ratio)
    means = fmean(left), fmean(whole)
    pairs = zip(left, whole, strict=True)
    low, high = student([a / means[0] - b / means[1] for a, b in pairs]).interval
    return Share(1 - ratio, 1 - ratio * math.exp(high), 1 - ratio * math.exp(low))


def columns(arms: Sequence[Arm]) -> dict[str, float]:
    """An arm's accuracy and its share of the gap, in each direction and with their intervals."""
    accuracies, shares = dict[str, float](), dict[str, float]()
    for name, (share, answers, *_) in zip(DIRECTIONS, arms, strict=True):
        accuracy = (answers.accuracy, *answers.interval) if answers else (math.nan,) * 3
        accuracies |= zip(
            [f"{name}_accuracy", f"{name}_low", f"{name}_high"], accuracy, strict=True
        )
        shares |= zip(
            [f"{name}_recovered{end}" for end in ("", "_low", "_high")], share, strict=True
        )
    return accuracies | shares


class Evidence(dict[str, list[Arm]]):
    """Each arm's result on the task's side and on the rival's, by the arm's name."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self._keep("ICL", trial.own)
        self._keep("no heads", trial.other)

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"arm": name} | columns(arms) | {"rows": arms[TASK].rows} for name, arms in self.items()
        )

    def add(self, name: str, settings: Sequence[Setting], first: int | None = None) -> None:
        """Run an arm, which has a setting for each side."""
        found = [self.trial.measure(side, [settings[side]], first, decodes=True) for side in SIDES]
        self._keep(name, [outcome for (outcome,) in found])

    def add_zero_shot(self) -> None:
        self.add("zero-shot", [Setting(Question(one.template)) for one in self.trial.encoders])

    def add_heads(self, chosen: Tensor, scores: Tensor | None, seed: int) -> None:
        """The chosen heads, and as many others: the next best, and some at random."""
        masks = {"chosen heads": chosen}
        if scores is not None:
            masks["next heads"] = as_many_others(chosen, scores)
        masks["other heads"] = as_many_others(chosen, seed)
        for name, mask in track(masks.items(), "Testing the heads"):
            settings = [opening_heads(self.trial, side, mask[None])[0] for side in SIDES]
            self.add(name, settings, FIRST_ROWS if name == "next heads" else None)

    def add_roles(self, chosen: Tensor) -> None:
        """The chosen heads take only one role's tokens from the side's own demonstrations.

        Where an answer ends may be another role's business, so only its start counts here.
        """
        trial = self.trial
        for role in track(get_args(Role), "Testing each role's tokens"):
            arms = self[f"{role} tokens only"] = []
            for side in SIDES:
                (whole,) = opening_heads(trial, side, chosen[None])
                assert whole.question.masking
                masking = whole.question.masking._replace(roles=(role,))
                question = replace(whole.question, masking=masking)
                setting = Setting(question, whole.gates, is_reversed=side != TASK)
                (outcome,) = trial.measure(side, [setting], FIRST_ROWS, decodes=True)
                arm = Arm.of(
                    trial.examples(side), *map(_without_ends, (outcome, trial.other[side]))
                )
                arms.append(arm._replace(answers=arm.answers and leniently(arm.answers)))

    def parts(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The share of the task's gap with each chosen head alone, and with all but it."""
        places, trial = chosen.nonzero(as_tuple=True), self.trial
        alone = torch.zeros(len(places[0]), *chosen.shape)
        alone[(torch.arange(len(alone)), *places)] = 1
        found = torch.full((2, *chosen.shape), torch.nan)
        for shares, masks in zip(
            found, track([alone, chosen - alone], "Testing each head"), strict=True
        ):
            outcomes = trial.measure(TASK, opening_heads(trial, TASK, masks), FIRST_ROWS)
            arms = [Arm.of(trial.examples(TASK), one, trial.other[TASK]) for one in outcomes]
            shares[places] = torch.tensor([arm.recovered.value for arm in arms])
        return found[0], found[1]

    def _keep(self, name: str, outcomes: Sequence[Outcome]) -> None:
        trial = self.trial
        self[name] = [Arm.of(trial.examples(s), outcomes[s], trial.other[s]) for s in SIDES]


def best(scores: Tensor, size: int) -> Tensor:
    """A mask of the ``size`` parts with the highest scores."""
    return top_positions(scores[None], size)[0]


def as_many_others(chosen: Tensor, by: Tensor | int) -> Tensor:
    """As many parts again, if there are that many: the best by some scores, or a seeded draw."""
    if isinstance(by, int):
        by = torch.rand(chosen.shape, generator=torch.Generator().manual_seed(by))
    return best(by.masked_fill(chosen > 0, -torch.inf), int(chosen.sum())) * (1 - chosen)


def _without_ends(outcome: Outcome) -> Outcome:
    return [row._replace(divergences=row.divergences[:-1] or row.divergences) for row in outcome]
