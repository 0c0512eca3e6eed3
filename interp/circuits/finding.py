"""``circuit``: from a model and two prompts to the heads that decide between them."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

import dyvec_tl as dv
from dyvec_tl.models.heads import Heads, as_mask, head_name
from interp.circuits import reading, verdict
from interp.circuits.evidence import Evidence
from interp.circuits.request import Request
from interp.circuits.result import Circuit
from interp.circuits.rivals import RivalOption
from interp.circuits.search import HEADS, Sizing, rank_heads
from interp.circuits.trial import Trial
from interp.circuits.writers import Writers, find_writers, no_writers

_KEPT_ANSWERS = 2000


@torch.inference_mode(False)
def circuit(
    model: Any,
    task: dv.Task | Iterable[str],
    *,
    rival: RivalOption = None,
    rival_template: dv.Template | None = None,
    heads: Heads | Circuit | None = None,
    writers: bool = False,
    shots: int | None = None,
    limit: int = 50,
    template: dv.Template | None = None,
    seed: int = 0,
    tokenizer: Any = None,
) -> Circuit:
    """Find the few heads that decide whether the model follows one prompt or a rival one.

    The chosen heads read the task's prompt, and all the others read the rival's. They are ranked
    and counted on training rows, and then tested on test rows with fresh shots, in both directions.
    If the tests show no circuit, the result has no heads and says why.

    Args:
        task: A task, or a list of inputs. Inputs have no shots and need a template as the rival,
            and the model's own answers under each prompt are the targets.
        rival: Another ``Template``, such as one with another system message. Or else other answers
            for the demonstrations: a function of the input, another task, ``"flipped"`` for the
            next label, or the rule ``"first word"``, ``"last word"`` or ``"constant"``. The default
            is the first of those rules that differs from the task and that the model does well.
        rival_template: The template of a rival that has other answers, if that differs too.
        heads: Test these heads, with no search: names, ``(layer, head)`` pairs or a circuit.
        writers: Also find the heads and MLPs that write the task into the prompt. That takes about
            as long again.
        shots: How many demonstrations a prompt has. The default is 8, or fewer for a small task.
        limit: How many test rows to use, as a seeded sample.
    """
    how: dict[str, Any] = {"template": template, "rival_template": rival_template, "heads": heads}
    adapter = dv.adapt(model, tokenizer)
    if writers:
        adapter.width("mlp")  # It refuses a model whose MLPs can't be found.
    request = Request.checked(adapter, task, rival, shots=shots, limit=limit, seed=seed, **how)
    evidence = Evidence(request.test_trial())
    if request.splits[0].testing.shots and request.rival.rule != "template":
        evidence.add_zero_shot()
    if reason := verdict.why_no_search(evidence, request.rival.name):
        written = no_writers(adapter, "No writers were looked for, for the same reason.")
        return _described(request, evidence, _Found(reason), written if writers else None)
    trials = request.search_trials() if writers or not request.heads else []
    found = _tested_heads(request, trials, evidence)
    if not writers:
        return _described(request, evidence, found, None)
    return _described(
        request, evidence, found, find_writers(trials, evidence, found.chosen, request.origin.seed)
    )


class _Found(NamedTuple):
    """Why no circuit is claimed, if none is, and whatever was found out about the heads."""

    reason: str | None
    tested: Tensor | None = None
    scores: Tensor | None = None
    curve: pd.DataFrame | None = None

    @property
    def chosen(self) -> Tensor | None:
        return None if self.reason else self.tested


def _tested_heads(request: Request, trials: list[Trial], evidence: Evidence) -> _Found:
    """Search for the heads, unless they are given, and add their arms to the evidence."""
    scores, curve = None, None
    if request.heads:
        heads = as_mask(request.heads, *evidence.trial.swap.mask.shape)
    else:
        scores, sizing = rank_heads(trials), Sizing(trials, HEADS)
        heads = sizing.pruned(sizing.choose(scores), scores)
        curve = sizing.curve(heads)
    evidence.add_heads(heads, scores, request.origin.seed)
    reason = verdict.why_no_circuit(evidence, int(heads.sum()))
    if not reason and evidence.trial.shots[0] != evidence.trial.shots[1]:
        evidence.add_roles(heads)
    return _Found(reason, heads, scores, curve)


def _described(
    request: Request, evidence: Evidence, found: _Found, writers: Writers | None
) -> Circuit:
    trial, task = evidence.trial, request.task
    answers = reading.sample_answers(evidence, found.tested)
    prompts = reading.read_prompts(trial, list(answers["input"]), found.tested is not None)
    table = _table(request, evidence, found, prompts)
    swap, finding = trial.swap, f"No circuit is claimed. {found.reason}"
    if found.chosen is not None:
        swap = swap.replace(mask=found.chosen)
        finding = verdict.describe(request, table.loc[table["chosen"], "name"].tolist())
    return Circuit(
        swap=replace(swap, probs=found.scores, origin=request.origin),
        task=task.name,
        finding=finding,
        evidence=evidence.table(),
        curve=pd.DataFrame() if found.curve is None else found.curve,
        table=table,
        answers=answers,
        writers=writers.table if writers else None,
        writers_finding=writers.finding if writers else None,
        _rival=request.rival,
        _prompts=prompts,
        _inputs=[row.input for row in (*request.splits[0].all_rows, *task.train[:_KEPT_ANSWERS])],
    )


def _table(
    request: Request, evidence: Evidence, found: _Found, prompts: list[reading.Prompt]
) -> pd.DataFrame:
    """A row for every head: the best first or, with no search, the given ones first."""
    shape, scores, tried, chosen = (
        evidence.trial.swap.mask.shape,
        found.scores,
        found.tested,
        found.chosen,
    )
    unknown = torch.full(shape, torch.nan)
    writes: dict[tuple[int, int], list[str]] | None = {}
    alone, without = unknown, unknown
    if chosen is not None:
        alone, without = evidence.parts(chosen)
        writes = reading.written_tokens(evidence.trial, chosen, request.origin.seed)
    shares = torch.stack([prompt.shares for prompt in prompts]).mean(0)
    table = pd.DataFrame(
        {
            "name": head_name(*at),
            "layer": at[0],
            "head": at[1],
            "score": float((unknown if scores is None else scores)[at]),
            "chosen": chosen is not None and bool(chosen[at]),
            "tested": tried is not None and bool(tried[at]),
            "alone": float(alone[at]),
            "without": float(without[at]),
            "writes": None if writes is None else writes.get(at, []),
        }
        | dict(zip(reading.PLACES, shares[at].tolist(), strict=True))
        for at in dict.fromkeys([*request.heads, *product(range(shape[0]), range(shape[1]))])
    )
    table["opening"] += table["instruction"]
    return table.sort_values("score", ascending=False, kind="stable", ignore_index=True)
