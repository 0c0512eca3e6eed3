"""Whether the tests show a circuit and its writers, and the sentences that say so."""

import math
from collections.abc import Sequence

import pandas as pd

from dyvec_tl.evaluation.ability import shortcoming
from dyvec_tl.files import without_folders
from interp.circuits import rivals
from interp.circuits.evidence import Arm, Evidence
from interp.circuits.request import Request
from interp.circuits.trial import DIRECTIONS, RIVAL, SIDES, TASK

_WHOSE = ("the task", "the rival")
_DIFFERING_ROWS, _TIMES_LESS_LIKELY = 0.5, 5
_MOST_NAMED = 12


def why_no_search(evidence: Evidence, rival: str) -> str | None:
    """Why the two prompts can have no circuit, if their own answers already show that."""
    own, other = evidence["ICL"], evidence["no heads"]
    if icl := own[TASK].answers:
        zero_shot = evidence["zero-shot"][TASK].answers if "zero-shot" in evidence else None
        if found := shortcoming(icl, zero_shot):
            return f"{found.reason} {found.advice}"
    for side in SIDES:
        if own[side].answers and not _is_more_accurate(own[side], other[side]):
            return (
                f"The prompt isn't shown to decide between the task and its rival, {rival}. The "
                f"model gets {_right(own[side])} of {_WHOSE[side]}'s rows right with that prompt, "
                f"and {_right(other[side])} with the other. Try another rival, or more test rows."
            )
    if own[TASK].answers is None:
        differing, rows = _differing_rows(evidence), own[RIVAL].rows
        if differing < _DIFFERING_ROWS * rows:
            return (
                f"The two prompts give much the same answers: their starts clearly differ on "
                f"{differing} of {rows} test inputs. Try prompts that the model follows, or a "
                "larger model."
            )
    return None


def why_no_circuit(evidence: Evidence, size: int) -> str | None:
    """Why the heads that were tested aren't shown to decide, if they aren't."""
    if not (fault := _fault(evidence, "chosen heads", "other heads")):
        return None
    heads = "head that was tested isn't" if size == 1 else f"{size} heads that were tested aren't"
    advice = "Try more test rows, another seed or another rival."
    if difference := _unequal_lengths(evidence):
        advice = (
            f"The prompts' lengths differ by {difference} tokens and this model has learned "
            "positions, so a head that goes by position may see its prompt out of place. Try a "
            "rival of the same length."
        )
    return f"The {heads} confirmed on test rows. {fault} {advice}"


def why_no_mean_carries(evidence: Evidence) -> str | None:
    if not (fault := _fault(evidence, "all components")):
        return None
    return (
        "No writers are claimed, since the components' mean outputs aren't shown to carry the "
        f"task even when all of them are moved. {fault}"
    )


def why_no_writers(evidence: Evidence, size: int) -> str | None:
    if not (fault := _fault(evidence, "chosen writers", "other components")):
        return None
    return f"No writers are claimed, since the best {size} aren't confirmed on test rows. {fault}"


def describe(request: Request, heads: Sequence[str]) -> str:
    adapter, rival = request.adapter, request.rival
    model, task = without_folders(adapter.name) or "the model", without_folders(request.task.name)
    if rival.rule == "template":
        task = rivals.describe(request.templates[TASK])
    return (
        f"{len(heads)} of the {adapter.n_layers * adapter.n_heads} heads "
        f"{'decides' if len(heads) == 1 else 'decide'} whether {model} follows {task} or its "
        f"rival, {rival.name}: {_listed(heads)}."
    )


def describe_writers(evidence: pd.DataFrame, names: Sequence[str], total: int) -> str:
    """The writers may close the gap long before they give the answers, so both are stated."""
    own, whole = (evidence.set_index("arm").loc[arm] for arm in ("chosen writers", "ICL"))
    found = (
        f"{len(names)} of the {total} heads and MLPs {'writes' if len(names) == 1 else 'write'} "
        f"most of the task: {_listed(names)}. Written into the rival's prompt, that closes "
        f"{own['task_recovered']:.0%} of the gap"
    )
    if not math.isnan(right := own["task_accuracy"]):
        found += f" and gets {right:.0%} of the rows right, against {whole['task_accuracy']:.0%}"
        found += " with the task's own prompt"
    found += "."
    if (are_read := heads_read_writers(evidence)) is None:
        return found
    verb = "read" if are_read else "aren't shown to be the ones that read"
    return f"{found} The circuit's heads {verb} what is written."


def heads_read_writers(evidence: pd.DataFrame) -> bool | None:
    """Whether most of the writers' effect goes through the chosen heads, if that was tested."""
    arms = evidence.set_index("arm")
    if "writers, read by the chosen heads" not in arms.index:
        return None
    through, around = (arms.loc[f"writers, read by the {x} heads"] for x in ("chosen", "other"))
    return all(
        through[f"{share}_low"] > max(0, around[f"{share}_high"])
        and through[share] > arms.loc["chosen writers", share] / 2
        for share in (f"{side}_recovered" for side in DIRECTIONS)
    )


def _fault(evidence: Evidence, name: str, control: str = "no heads") -> str | None:
    """An arm has to beat the rival's prompt and its control, and get half way, on both sides."""
    for side, whose in zip(SIDES, _WHOSE, strict=True):
        arm, whole, none = (evidence[one][side] for one in (name, "ICL", "no heads"))
        share, others = arm.recovered, evidence[control][side]
        closed = f"For {whose}, they close {share.value:.1%} of the gap"
        if not share.value >= 0.5:
            return f"{closed}, and half is needed."
        if not share.low > max(0, others.recovered.high):
            return (
                f"{closed}, which isn't clearly above {others.recovered.value:.0%} for {control}."
            )
        if not (arm.answers and whole.answers and none.answers):
            if arm.kept < 0.5:  # Half of a divergence can go before any answer changes.
                return (
                    f"{closed}, but where the two prompts' answers part, only {arm.kept:.0%} of "
                    f"the rows go {whose}'s way."
                )
            continue
        right = f"They get {_right(arm)} of {whose}'s rows right"
        half_way = (none.answers.accuracy + whole.answers.accuracy) / 2
        if arm.answers.accuracy < half_way:
            return f"{right}, which is less than half way from {_right(none)} to {_right(whole)}."
        for weaker, label in ((none, "no heads"), (others, control)):
            if not _is_more_accurate(arm, weaker):
                return f"{right}, which isn't clearly above {_right(weaker)} for {label}."
    return None


def _unequal_lengths(evidence: Evidence) -> int:
    trial = evidence.trial
    own, other = (
        len(x.prompt("a", shots)) for x, shots in zip(trial.encoders, trial.shots, strict=True)
    )
    return 0 if trial.adapter.is_rotary else abs(own - other)


def _differing_rows(evidence: Evidence) -> int:
    """Greedy answers part by chance too, so each prompt must make the other's answer unlikely."""
    trial, count = evidence.trial, 0
    rows = zip(trial.answers[RIVAL].items(), trial.own[RIVAL], trial.other[RIVAL], strict=True)
    for (text, answer), own, other in rows:
        is_unlikely = own.log_prob - other.log_prob >= math.log(_TIMES_LESS_LIKELY)
        count += is_unlikely and answer != trial.answers[TASK].get(text)
    return count


def _is_more_accurate(arm: Arm, other: Arm) -> bool:
    assert arm.answers
    assert other.answers
    return arm.answers.minus(other.answers).interval[0] > 0


def _right(arm: Arm) -> str:
    assert arm.answers
    return f"{arm.answers.accuracy:.0%}"


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return f"{', '.join(names[:_MOST_NAMED])} and {more} more" if more > 1 else ", ".join(names)
