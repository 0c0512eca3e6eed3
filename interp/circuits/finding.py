"""``circuit``: from a model and a task to the heads that decide it."""

import random
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple, get_args

import pandas as pd
import torch

import dyvec_tl as dv
from dyvec_tl.checks import check_count
from dyvec_tl.evaluation.rows import fair_test
from dyvec_tl.methods.origin import Origin
from dyvec_tl.progress import track
from dyvec_tl.prompts.question import Role
from dyvec_tl.prompts.reachability import check_reachable
from interp.analyses import arms
from interp.analyses.positions import Map
from interp.circuits import verdict
from interp.circuits.reading import read_prompts
from interp.circuits.result import Circuit
from interp.circuits.rivals import Rival, RivalOption, choose_rival, given_rival
from interp.circuits.search import Direction, accuracy_columns, best_heads, choose_size, rank_heads

_SHOTS, _RIVAL_ROWS, _RANKING_ROWS, _SIZING_ROWS = 8, 12, 24, 32
_LONG_INPUT = 40  # In characters. Such inputs get half as many rows, since each costs more.


class Split(NamedTuple):
    """The shots and the rows for each step: ranking the heads, choosing a size, and testing."""

    shots: dv.Shots
    ranking: dv.Shots
    sizing_shots: dv.Shots
    sizing: dv.Shots
    fresh: dv.Shots
    test: dv.Shots


def circuit(
    model: Any,
    task: dv.Task,
    *,
    rival: RivalOption = None,
    shots: int | None = None,
    limit: int = 50,
    template: dv.Template | None = None,
    seed: int = 0,
    tokenizer: Any = None,
) -> Circuit:
    """Find the few heads that decide whether the model does this task or a rival one.

    The chosen heads read the task's demonstrations, and all the others read the rival's. They are
    ranked and counted on training rows, and then tested on test rows with fresh shots, in both
    directions. If the tests show no circuit, the result has no heads and says why.

    Args:
        rival: A function from an input to its rival answer, another task, ``"flipped"`` for the
            next label, or the rule ``"first word"``, ``"last word"`` or ``"constant"``. The default
            is the first of those rules that differs from the task and that the model does well.
        shots: How many demonstrations a prompt has. The default is 8, or fewer for a small task.
        limit: How many test rows to use, as a seeded sample.
    """
    if not isinstance(task, dv.Task):
        raise ValueError(f"task must be a dv.Task, as dv.load_task gives, not {task!r:.60}.")
    adapter, template = dv.adapt(model, tokenizer), template or dv.Template()
    count = min(_SHOTS, len(task.train) // 3) if shots is None else check_count("shots", shots, 2)
    own = _split(task, count, limit, seed)
    check_reachable(adapter.encoder(template), dv.Shots(sum(own, ())), "rows")
    if rival is None:
        against = choose_rival(adapter, own.shots, own.ranking[:_RIVAL_ROWS], template)
    else:
        against = given_rival(rival, task)
    if not against.differs(sum(own, ())):
        raise ValueError("The rival gives the task's own answers. It has to be another task.")
    sides = own, _rival_split(against, own, count, limit, seed)
    pairs = [sides, sides[::-1]]

    def swap(shown: dv.Shots, other: dv.Shots, **options: Any) -> dv.MaskedICL:
        return dv.masked_icl(adapter, shown, [], rival=other, template=template, **options)

    def baselines(side: Split) -> dict[str, list[dv.Evaluation]]:
        prompts = {"ICL": tuple(side.fresh), "zero-shot": ()}
        methods = {arm: [dv.Prompted(template, None, shown)] for arm, shown in prompts.items()}
        return arms.score(adapter, methods, side.test)

    method, tested = swap(own.fresh, sides[1].fresh), list(map(baselines, sides))
    scores, curve, shown = None, pd.DataFrame(), tested[0]["ICL"][0]
    if not (reason := verdict.why_no_search(tested[0])):
        ranking = [Direction(swap(a.shots, b.shots), a.ranking) for a, b in pairs]
        scores = rank_heads(adapter, ranking)
        sizing = [Direction(swap(a.sizing_shots, b.sizing_shots), a.sizing) for a, b in pairs]
        size, curve = choose_size(adapter, sizing, scores)
        mask = best_heads(scores, size)
        for results, (side, other) in zip(tested, track(pairs, "Testing the heads"), strict=True):
            methods = _arms(swap(side.fresh, other.fresh), mask, seed)
            for role in get_args(Role):
                only = swap(side.fresh, other.fresh, roles=[role])
                methods[f"{role} tokens only"] = [only.replace(mask=mask)]
            results |= arms.score(adapter, methods, side.test)
        if not (reason := verdict.why_no_circuit(tested, against.name, size)):
            method = method.replace(mask=mask)

    evidence = [
        {"arm": arm} | accuracy_columns(arms.accuracy(one[arm]) for one in tested)
        for arm in tested[0]
    ]
    origin = Origin(seed=seed).having_seen(text for part in own[:4] for text, _ in part)
    found = Circuit(
        **vars(replace(method, probs=scores, origin=origin)),
        task=task.name,
        evidence=pd.DataFrame(evidence),
        curve=curve,
        finding=f"No circuit is claimed. {reason}",
        _rival=against,
        _reading=read_prompts(adapter, own.fresh, shown, template),
    )
    if reason:
        return found
    total = found.mask.numel()
    return replace(found, finding=verdict.describe(tested, against.name, found.heads, total))


def _split(task: dv.Task, shots: int, limit: int, seed: int) -> Split:
    """Answers are decoded freely, so the rows leave their labels behind."""
    if shots < 2 or len(task.train) < 3 * shots:
        raise ValueError(
            f"{task.name} has {len(task.train)} training rows, but a circuit with {max(shots, 2)} "
            f"shots needs {3 * max(shots, 2)}: two sets of shots, and rows to choose the heads on."
        )
    first = task.sample(shots, seed)
    others = task.besides(first)
    fresh = others.sample(shots, seed)
    # The fresh shots come last, so they serve as the search's queries only if rows are scarce.
    rows = others.besides(fresh).train
    rows = [*random.Random(seed).sample(rows, len(rows)), *fresh]
    share = 2 if fmean(len(row.input) for row in rows) > _LONG_INPUT else 1
    ranking = rows[: min(max(shots, _RANKING_ROWS // share), len(rows) // 2)]
    sizing = rows[len(ranking) :][: _SIZING_ROWS // share]
    second = replace(task, train=ranking).sample(min(shots, len(ranking)), seed)
    learned = dv.Prompted(dv.Template(), None, (*first, *ranking, *sizing, *fresh))
    test = fair_test(task, [learned], limit, seed).test
    return Split(*(dv.Shots(list(part)) for part in (first, ranking, second, sizing, fresh, test)))


def _rival_split(rival: Rival, own: Split, shots: int, limit: int, seed: int) -> Split:
    if rival.task and not rival.answers_all(sum(own, ())):
        return _split(rival.task, shots, limit, seed)
    return Split(*map(rival.of, own))


def _arms(swap: dv.MaskedICL, mask: Map, seed: int) -> dict[str, Sequence[dv.MaskedICL]]:
    """The control is drawn from the heads that weren't chosen."""
    noise = torch.rand(mask.shape, generator=torch.Generator().manual_seed(seed))
    others = best_heads(noise - mask, int(mask.sum()))
    masks = {"no heads": 0 * mask, "chosen heads": mask, "other heads": others}
    return {arm: [swap.replace(mask=one)] for arm, one in masks.items()}
