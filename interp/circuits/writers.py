"""Writers: the heads and MLPs that put the task into the tokens that the chosen heads read.

To test one side, the model gets the *other* side's prompt. At that prompt's answer tokens, each
component's output becomes ``out - mean(out) + gate * own_mean + (1 - gate) * other_mean``. So the
two prompts need no alignment, and a component whose gate is shut is held at the other side's mean.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import NamedTuple
from weakref import WeakKeyDictionary

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

import dyvec_tl as dv
from dyvec_tl.edits.batch import Editor
from dyvec_tl.edits.edit import widen
from dyvec_tl.engine.backend import Visitor
from dyvec_tl.models.heads import head_name
from dyvec_tl.prompts import shared_start
from dyvec_tl.prompts.question import Masking, Question
from interp.circuits import verdict
from interp.circuits.evidence import Evidence, as_many_others
from interp.circuits.passes import Setting
from interp.circuits.rows import FIRST_ROWS
from interp.circuits.search import Gates, Plan, Sizing, rank_writers
from interp.circuits.trial import SIDES, Trial

SITES = {"aha": slice(-1), "mlp": slice(-1, None)}
"""Each site's columns among a layer's gates, which are its heads' and then its MLP's."""

# Each set of writers needs its own run of the prefix, so fewer draws and sizes are tried.
_DRAWS, _SHARES = 2, [(0.05,), (0.1,), (0.2,), (0.5,)]


class Writers(NamedTuple):
    """A row for each component, and the result in a sentence or two."""

    table: pd.DataFrame
    finding: str


def find_writers(
    trials: Sequence[Trial], evidence: Evidence, heads: Tensor | None, seed: int
) -> Writers:
    """Rank and size the writers on ``trials``, and add the arms that test them to ``evidence``."""
    adapter, opening = evidence.trial.adapter, Rewriting()
    ones = torch.ones(adapter.n_layers, adapter.n_heads + 1)

    def add(name: str, gates: Gates) -> None:
        evidence.add(name, [opening(evidence.trial, side, gates[None])[0] for side in SIDES])

    try:
        add("all components", ones)
        if reason := verdict.why_no_mean_carries(evidence):
            return no_writers(adapter, reason)
        scores = rank_writers(trials, opening, ones)
        (sizing := Sizing(trials[:_DRAWS], Plan(opening, _SHARES))).aim_at(ones)
        chosen = sizing.choose(scores)
    except dv.NotApplicableError as error:
        return no_writers(adapter, f"No writers are claimed. {error}")
    add("chosen writers", chosen)
    add("other components", as_many_others(chosen, seed))
    if reason := verdict.why_no_writers(evidence, int(chosen.sum())):
        return Writers(_table(scores, 0 * chosen), reason)
    for readers, mask in {} if heads is None else {"chosen": heads, "other": 1 - heads}.items():
        settings = [opening.read_by(evidence.trial, side, chosen, mask) for side in SIDES]
        evidence.add(f"writers, read by the {readers} heads", settings, FIRST_ROWS)
    table = _table(scores, chosen)
    names = table.loc[table["chosen"], "name"].tolist()
    return Writers(table, verdict.describe_writers(evidence.table(), names, len(table)))


def no_writers(adapter: dv.Adapter, reason: str) -> Writers:
    """The result when the components weren't ranked."""
    zeros = torch.zeros(adapter.n_layers, adapter.n_heads + 1)
    return Writers(_table(zeros * torch.nan, zeros), reason)


class Rewriting:
    """The ``Opening`` in which open components write one side's task into the other's prompt."""

    def __init__(self) -> None:
        self._means: WeakKeyDictionary[Trial, list[dict[str, Tensor]]] = WeakKeyDictionary()

    def __call__(self, trial: Trial, side: int, gates: Tensor) -> list[Setting]:
        question = _question(trial, 1 - side, twice=False)
        return [
            Setting(question, None, self._rewriting(trial, side, question, one)) for one in gates
        ]

    def read_by(self, trial: Trial, side: int, gates: Gates, heads: Tensor) -> Setting:
        """A swap in which only ``heads`` read the rewritten prompt, and the rest the plain one."""
        question = _question(trial, 1 - side, twice=True)
        return Setting(question, heads[None], self._rewriting(trial, side, question, gates))

    def _rewriting(self, trial: Trial, side: int, question: Question, gates: Gates) -> Visitor:
        if trial not in self._means:
            self._means[trial] = [_means(trial, one) for one in SIDES]
        own, other = (self._means[trial][one] for one in (side, 1 - side))
        tokens = _written_tokens(trial, 1 - side, question)

        def rewrite(means: Tensor, layer: int, act: Tensor) -> Tensor:
            where, written = tokens.to(act.device), _at(tokens, act)
            moved = written - written.mean(0) + means[layer].to(act.device)
            return act.index_copy(0, where, moved.to(act.dtype))

        editors: dict[str, Editor] = {}
        for site, columns in SITES.items():
            opened = widen(gates[:, columns].to(own[site]), own[site].shape[1])
            editors[site] = partial(rewrite, other[site].lerp(own[site], opened))
        return Visitor(editors)


def _question(trial: Trial, side: int, twice: bool) -> Question:
    """The side's prompt as a swap, whose queries then run apart from its prefix.

    Unless the prompt is wanted ``twice``, the swap's rival has no shots, and nothing reads it.
    """
    template, shots, masking = trial.encoders[side].template, trial.shots[side], trial.swap.masking
    return Question(
        template,
        None,
        shots,
        Masking(shots if twice else (), template, None, masking.query_follows),
    )


def _written_tokens(trial: Trial, side: int, question: Question) -> Tensor:
    """The side's answer tokens or, with no shots, its prefix from where the two prompts differ."""
    encoder, first = trial.encoders[side], trial.runner.inputs[0]
    _, views = question.prompts(encoder, [first], [0])
    assert views is not None
    if trial.shots[0] != trial.shots[1] and all(trial.shots):
        roles = encoder.roles(trial.shots[side])
        tokens = [n for n, (role, _) in enumerate(roles) if role == "answer"]
    else:
        pairs = zip(trial.encoders, trial.shots, strict=True)
        start = len(shared_start([one.prompt(first, shots) for one, shots in pairs]))
        tokens = list(range(start, views[0].stop - views[0].rival))
    if not tokens:
        raise dv.NotApplicableError("One of the prompts has no tokens of its own to write to.")
    return views[0].rival + torch.tensor(tokens)


@torch.no_grad()
def _means(trial: Trial, side: int) -> dict[str, Float[Tensor, "layer d"]]:
    """Each site's mean output at the side's written tokens."""
    question, found = _question(trial, side, twice=False), {site: [] for site in SITES}  # type: ignore[var-annotated]
    tokens = _written_tokens(trial, side, question)

    def record(site: str, _: int, act: Tensor) -> Tensor:
        found[site].append(_at(tokens, act).mean(0).to(trial.adapter.device))
        return act

    recording = Visitor({site: partial(record, site) for site in SITES})
    trial.runner.prepare(Setting(question, None, recording), trial.runner.inputs[:1])
    return {site: torch.stack(layers) for site, layers in found.items()}


def _at(tokens: Tensor, act: Float[Tensor, "token d"]) -> Float[Tensor, "written d"]:
    if tokens[-1] >= len(act):
        raise dv.NotApplicableError(
            "Some inputs join the prompt's last token, so the rows don't share one prefix. Use a "
            "template with some text before {input}."
        )
    return act[tokens.to(act.device)].float()


def _table(scores: Gates, chosen: Gates) -> pd.DataFrame:
    layers, columns = scores.shape
    table = pd.DataFrame(
        {
            "name": f"MLP{layer}" if part == columns - 1 else head_name(layer, part),
            "layer": layer,
            "score": float(scores[layer, part]),
            "chosen": bool(chosen[layer, part]),
        }
        for layer, part in product(range(layers), range(columns))
    )
    return table.sort_values("score", ascending=False, kind="stable", ignore_index=True)
