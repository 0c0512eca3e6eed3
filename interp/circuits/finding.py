"""``circuit``: from a model and two prompts to the heads that decide between them."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from typing import Any

import pandas as pd
import torch
from torch import Tensor

import dyvec_tl as dv
from dyvec_tl.checks import check_count
from dyvec_tl.files import without_folders
from dyvec_tl.methods.origin import Origin
from dyvec_tl.models.heads import Heads, as_mask, head_name, head_pairs
from dyvec_tl.progress import track
from dyvec_tl.prompts import check_reachable
from dyvec_tl.prompts.template import as_template
from interp.circuits import reading, rivals, rows, verdict
from interp.circuits.evidence import Evidence
from interp.circuits.result import Circuit
from interp.circuits.rivals import Rival, RivalOption
from interp.circuits.rows import Draw, Split
from interp.circuits.search import HEADS, Sizing, rank_heads
from interp.circuits.trial import Trial
from interp.circuits.writers import find_writers, no_writers

_SHOTS, _KEPT_ANSWERS = 8, 2000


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
    seed, limit = check_count("seed", seed, -math.inf), check_count("limit", limit)
    adapter = dv.adapt(model, tokenizer)
    template = as_template(template)
    if not isinstance(task, dv.Task):
        task = _task_of_inputs(task, template, rival, shots, seed)
        shots = 0
    given = None if heads is None else _given_heads(adapter, heads)
    if writers:
        adapter.width("mlp")  # It refuses a model whose MLPs can't be found.
    count = _count_shots(
        task, shots, has_template=isinstance(rival, dv.Template) or bool(rival_template)
    )
    own = rows.split(task, count, seed)
    if rival is None:
        against = rivals.choose_rival(adapter, *own.searching[0], rival_template or template)
    else:
        against = rivals.given_rival(rival, task)
    learned = [heads] if isinstance(heads, Circuit) else []
    own, other = _sides(own, task, against, rival, learned, limit, seed)
    if isinstance(rival, dv.Template) and rival_template is None:
        rival_template = rival
    elif isinstance(rival, dv.Template):
        raise ValueError("The rival is a template already, so leave rival_template= out.")
    _check_rows(adapter, (own, other), (template, rival_template or template), against)

    def trial(draw: Draw, rivals_draw: Draw, decodes: bool = False) -> Trial:
        how: dict[str, Any] = {"rival": rivals_draw.shots, "rival_template": rival_template}
        swap = dv.masked_icl(adapter, draw.shots, [], template=template, **how)
        return Trial(adapter, swap, [dict(draw.rows), dict(rivals_draw.rows)], decodes)

    evidence = Evidence(tested := trial(own.testing, other.testing, decodes=True))
    if count and against.rule != "template":
        evidence.add_zero_shot()
    scores, curve, tried, written = None, pd.DataFrame(), None, None
    if not (reason := verdict.why_no_search(evidence, against.name)):
        pairs = list(zip(own.searching, other.searching, strict=True))
        pairs = pairs if given is None or writers else []
        trials = [trial(*pair) for pair in track(pairs, "Running the two prompts")]
        if given is None:
            scores, sizing = rank_heads(trials), Sizing(trials, HEADS)
            tried = sizing.pruned(sizing.choose(scores), scores)
            curve = sizing.curve(tried)
        else:
            tried = as_mask(given, adapter.n_layers, adapter.n_heads)
        evidence.add_heads(tried, scores, seed)
        reason = verdict.why_no_circuit(evidence, int(tried.sum()))
        if not reason and tested.shots[0] != tested.shots[1]:
            evidence.add_roles(tried)
        if writers:
            written = find_writers(trials, evidence, None if reason else tried, seed)
    elif writers:
        written = no_writers(adapter, "No writers were looked for, for the same reason.")

    chosen = None if reason else tried
    answers = reading.sample_answers(evidence, tried)
    prompts = [] if tried is None else reading.read_prompts(tested, answers["input"].tolist())
    table = _table(evidence, scores, given or [], tried, chosen, prompts, seed)
    name, finding = without_folders(task.name), f"No circuit is claimed. {reason}"
    if chosen is not None:
        names, model_name = (
            table.loc[table["chosen"], "name"].tolist(),
            without_folders(adapter.name) or "the model",
        )
        whose = rivals.describe(template) if against.rule == "template" else name
        finding = verdict.describe(whose, against.name, model_name, names, len(table))
    origin = Origin(seed=seed).having_seen(
        (row.input for row in own.training_rows + other.training_rows),
        getattr(heads, "origin", None),
    )
    swap = tested.swap if chosen is None else tested.swap.replace(mask=chosen)
    return Circuit(
        swap=replace(swap, probs=scores, origin=origin),
        task=task.name,
        finding=finding,
        evidence=evidence.table(),
        curve=curve,
        table=table,
        answers=answers,
        writers=written and written.table,
        writers_finding=written and written.finding,
        _rival=against,
        _prompts=prompts,
        _inputs=[row.input for row in (*own.all_rows, *task.train[:_KEPT_ANSWERS])],
    )


def _task_of_inputs(
    inputs: Any, template: dv.Template, rival: RivalOption, shots: int | None, seed: int
) -> dv.Task:
    task = rows.task_of_inputs(inputs, rivals.describe(template), seed)
    if shots or not isinstance(rival, dv.Template):
        raise ValueError(
            "Plain inputs have no answers to demonstrate. Leave shots= out and give a dv.Template "
            "as the rival, such as one with another instruction, or else pass a dv.Task."
        )
    return task


def _given_heads(adapter: dv.Adapter, heads: Any) -> list[tuple[int, int]]:
    if hasattr(heads, "check"):
        heads.check(adapter)
    if isinstance(heads, Tensor):
        if (
            heads.shape != (adapter.n_layers, adapter.n_heads)
            or (heads * (1 - heads.float())).any()
        ):
            raise ValueError(
                "heads= takes names, pairs, or a [layer, head] mask of zeros and ones."
            )
        heads = heads.nonzero().tolist()
    if not (pairs := head_pairs(heads, adapter.n_layers, adapter.n_heads)):
        raise ValueError("heads= lists no heads. Leave it out to search for them.")
    return pairs


def _count_shots(task: dv.Task, shots: int | None, has_template: bool) -> int:
    count = max(2, min(_SHOTS, len(task.train) // 3)) if shots is None else shots
    if check_count("shots", count, 0) == 1 or not (count or has_template):
        raise ValueError(
            f"shots={shots} must be 2 or more. It may be 0 if the rival has a template of its own."
        )
    return count


def _sides(
    drawn: Split,
    task: dv.Task,
    rival: Rival,
    given: RivalOption,
    learned: list[Any],
    limit: int,
    seed: int,
) -> tuple[Split, Split]:
    """Each side's shots and rows. Neither side is tested on an input that either has seen."""

    def tested(split: Split, source: dv.Task, *others: Split) -> Split:
        seen = tuple(row for one in (split, *others) for row in one.training_rows)
        methods = [dv.Prompted(dv.Template(), None, seen), *learned]
        return rows.with_test_rows(split, source, methods, limit, seed)

    own = tested(drawn, task)
    if not isinstance(given, dv.Task) or rival.answers_all(own.all_rows):
        return own, _answered_by(rival, own)
    other = rows.split(given, len(drawn.testing.shots), seed)
    return tested(drawn, task, other), tested(other, given, drawn)


def _answered_by(rival: Rival, own: Split) -> Split:
    """The task's shots and rows, with the rival's answers. A template has no right answers."""

    def answered(draw: Draw) -> Draw:
        if rival.rule == "template":
            return Draw(draw.shots, [dv.Example(row.input, "") for row in draw.rows])
        return Draw(rival.of(draw.shots), rival.of(draw.rows))

    return Split(list(map(answered, own.searching)), answered(own.testing))


def _check_rows(
    adapter: dv.Adapter, sides: Iterable[Split], templates: Iterable[dv.Template], rival: Rival
) -> None:
    """Refuse a rival that is the task, and answers that could never be scored right."""
    (own, other), (template, rivals_template) = sides, templates
    labelled = [dv.Shots(row for row in one.all_rows if row.output) for one in (own, other)]
    check_reachable(adapter.encoder(template), labelled[0], "rows")
    check_reachable(adapter.encoder(rivals_template), labelled[1], "of the rival's rows")
    if rival.rule == "template" and template == rivals_template:
        raise ValueError("The rival is the task's own template. It has to be another prompt.")
    if rival.rule != "template" and not rival.differs(own.all_rows):
        raise ValueError("The rival gives the task's own answers. It has to be another task.")


def _table(
    evidence: Evidence,
    scores: Tensor | None,
    given: list[tuple[int, int]],
    tried: Tensor | None,
    chosen: Tensor | None,
    prompts: list[reading.Prompt],
    seed: int,
) -> pd.DataFrame:
    """A row for every head: the best first or, with no search, the given ones first."""
    shape = evidence.trial.swap.mask.shape
    unknown = torch.full(shape, torch.nan)
    writes: dict[tuple[int, int], list[str]] | None = {}
    alone, without, shares = (
        unknown,
        unknown,
        unknown[..., None].expand(-1, -1, len(reading.PLACES)),
    )
    if chosen is not None:
        alone, without = evidence.parts(chosen)
        writes = reading.written_tokens(evidence.trial, chosen, seed)
    if prompts:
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
        for at in dict.fromkeys([*given, *product(range(shape[0]), range(shape[1]))])
    )
    return table.sort_values("score", ascending=False, kind="stable", ignore_index=True)
