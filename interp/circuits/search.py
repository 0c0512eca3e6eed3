"""Ranking the parts of a model, and choosing the fewest that are enough. Only training rows count.

The parts are the heads that read, or the components that write.
"""

import math
from collections.abc import Sequence
from itertools import chain, cycle
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.progress import track
from interp.circuits.evidence import Arm, best, columns
from interp.circuits.trial import SIDES, TASK, Opening, Outcome, Trial, divergence, opening_heads

Gates = Float[Tensor, "layer part"]

# The shares of the gap, and of the right answers' probability, that may stay lost in each
# direction. Most of a divergence can be closed while a wrong answer is still the likeliest.
_LOST_GAP, _LOST_PROBABILITY = 0.08, 0.06
_STEPS = 3
_GROWTH = 1.15  # A size within this factor of one that is too small counts as the smallest.
_SURELY_NEEDED = 0.1  # A head with this score is never worth trying without.


class Plan(NamedTuple):
    """How to try sets of one kind of part.

    Attributes:
        shares: The sizes to try first, as shares of all the parts. Each group runs together.
    """

    opening: Opening
    shares: Sequence[Sequence[float]]


HEADS = Plan(opening_heads, [(0.015, 0.03, 0.06), (0.12,), (0.25,), (0.5,)])


def rank_heads(trials: Sequence[Trial]) -> Gates:
    """Each head's share of the gap, by integrated gradients in both directions, on two draws."""
    ones, draws = torch.ones_like(trials[0].swap.mask), track(trials[:2], "Ranking the heads")
    return _as_shares(
        [x.attribute(opening_heads, TASK, ones, _STEPS, both_ways=True) for x in draws]
    )


def rank_writers(trials: Sequence[Trial], opening: Opening, ones: Gates) -> Gates:
    """The same for the components, whose directions need passes of their own. Each has a draw."""
    pairs = track(list(zip(cycle(trials), SIDES, strict=False)), "Ranking the writers")
    return _as_shares([trial.attribute(opening, side, ones, _STEPS) for trial, side in pairs])


def _as_shares(each: list[Gates]) -> Gates:
    scores = torch.stack(each).mean(0)
    return scores / scores.sum().clamp(min=1e-6)


class Sizing:
    """Tries sets of parts on several draws of shots, and keeps what each set did."""

    def __init__(self, trials: Sequence[Trial], plan: Plan) -> None:
        self._trials, self._opening, self._shares = trials, plan.opening, plan.shares
        self._allowed = torch.tensor([_LOST_GAP, _LOST_PROBABILITY]).expand(len(SIDES), -1)
        self._floor = torch.zeros_like(self._allowed)
        self._tried: dict[bytes, tuple[int, list[Outcome]]] = {}
        self._own = [[row for trial in trials for row in trial.own[side]] for side in SIDES]
        self._other = [[row for trial in trials for row in trial.other[side]] for side in SIDES]

    def aim_at(self, gates: Gates) -> None:
        """From now on, a set has to come as near to these gates as it had to the whole prompt."""
        self._try([gates])
        self._floor = self._lost(self._tried[_key(gates)][1], self._own, self._other).clamp(0, 1)

    def choose(self, scores: Gates) -> Gates:
        """The fewest of the best parts that are enough."""
        enough = self._smallest_enough(scores)
        if enough is None:  # Even half of all the parts fall short.
            self.aim_at(half := best(scores, max(1, scores.numel() // 2)))
            enough = self._smallest_enough(scores)
        return half if enough is None else enough

    def curve(self, chosen: Gates) -> pd.DataFrame:
        """A row for each size that was tried, with no parts and with the whole prompt."""
        sizes = {0: self._other, chosen.numel(): self._own}
        for size, outcomes in [*self._tried.values(), self._tried[_key(chosen)]]:
            sizes[size] = outcomes
        return pd.DataFrame(
            {"size": size} | columns([self._arm(side, outcomes[side]) for side in SIDES])
            for size, outcomes in sorted(sizes.items())
        )

    def _smallest_enough(self, scores: Gates) -> Gates | None:
        """More parts aren't always better, so the small sizes are tried first."""
        too_few = 0
        for shares in self._shares:
            sizes = sorted({max(1, round(share * scores.numel())) for share in shares})
            self._try([best(scores, size) for size in reversed(sizes)])
            for size in sizes:
                if self._is_enough(best(scores, size)):
                    return self._bisect(scores, too_few, size)
                too_few = size
        return None

    def _bisect(self, scores: Gates, too_few: int, enough: int) -> Gates:
        while enough > max(too_few + 1, too_few * _GROWTH):
            middle = max(too_few + 1, int(math.sqrt(too_few * enough)))
            if self._is_enough(best(scores, middle)):
                enough = middle
            else:
                too_few = middle
        return best(scores, enough)

    def pruned(self, gates: Gates, scores: Gates) -> Gates:
        """The set, less any parts that add nothing to the rest of it.

        One draw shows which parts are missed least, and all the draws decide how many can go.
        """
        doubtful = ((gates > 0) & (scores < _SURELY_NEEDED)).nonzero().tolist()
        if len(doubtful) < 2:  # The set is too small without the last of them.
            return gates
        masks = gates.repeat(len(doubtful), 1, 1)
        for mask, place in zip(masks, doubtful, strict=True):
            mask[tuple(place)] = 0
        trial, missed = self._trials[-1], torch.where(gates > 0, torch.inf, -torch.inf)
        each = [trial.measure(side, self._opening(trial, side, masks)) for side in SIDES]
        for place, outcomes in zip(doubtful, zip(*each, strict=True), strict=True):
            missed[tuple(place)] = (
                self._lost(outcomes, trial.own, trial.other) / self._allowed
            ).max()
        size = int(gates.sum())
        if size == 1 or not self._is_enough(best(missed, size - 1)):
            return gates
        return self._bisect(missed, max(0, size - len(doubtful) - 1), size - 1)

    def _is_enough(self, gates: Gates) -> bool:
        self._try([gates])
        lost = self._lost(self._tried[_key(gates)][1], self._own, self._other)
        return bool((lost <= self._floor + self._allowed * (1 - self._floor)).all())

    def _try(self, masks: Sequence[Gates]) -> None:
        if not (new := [mask for mask in masks if _key(mask) not in self._tried]):
            return
        gates = torch.stack(new)
        found = [
            [trial.measure(side, self._opening(trial, side, gates)) for trial in self._trials]
            for side in track(SIDES, "Choosing how many to keep")
        ]
        for number, mask in enumerate(new):
            outcomes = [list(chain(*(draw[number] for draw in draws))) for draws in found]
            self._tried[_key(mask)] = int(mask.sum()), outcomes

    def _lost(
        self, outcomes: Sequence[Outcome], own: Sequence[Outcome], other: Sequence[Outcome]
    ) -> Float[Tensor, "side 2"]:
        """The lost shares of the gap and of the probability, which is 0 with no right answers."""
        shares = []
        for side in SIDES:
            shown, whole, none = (_probability(one[side]) for one in (outcomes, own, other))
            is_judged = self._trials[0].is_labelled(side) and whole > none
            left = divergence(outcomes[side]) / max(divergence(other[side]), 1e-6)
            shares.append([left, (whole - shown) / (whole - none) if is_judged else 0.0])
        return torch.tensor(shares)

    def _arm(self, side: int, outcome: Outcome) -> Arm:
        rows = [row for trial in self._trials for row in trial.examples(side)]
        return Arm.of(rows, outcome, self._other[side])


def _probability(outcome: Outcome) -> float:
    return sum(math.exp(row.log_prob) for row in outcome)


def _key(gates: Gates) -> bytes:
    return bytes(gates.flatten().bool().tolist())
