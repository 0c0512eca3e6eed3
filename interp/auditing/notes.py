"""What a reader of an audit should bear in mind, besides its verdicts."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import pandas as pd

import dyvec_tl as dv
from dyvec_tl.evaluation.rows import LEARNED
from interp.analyses import arms
from interp.auditing.findings import describe_gap

_POOR = 0.25  # ICL that gets fewer of the rows right than this leaves little to explain.


def ability(results: Mapping[str, dv.Evaluation]) -> tuple[bool, str]:
    """Whether the model can do the task from the shots, and the sentence that says so."""
    if (icl := results.get("ICL")) is None:
        return True, "The vector holds no shots, so ICL couldn't show whether the task can be done."
    floor, (low, high) = max(Counter(row.output for row in icl.rows).values()) / icl.n, icl.interval
    facts = (
        f"ICL on the same shots gets {icl.accuracy:.0%} [{low:.0%}, {high:.0%}] of {icl.n} rows "
        f"right, against {results['zero-shot'].accuracy:.0%} for zero-shot and {floor:.0%} for the "
        "best constant answer."
    )
    if low > floor and icl.accuracy >= _POOR:
        return True, f"The model can do this task: {facts}"
    opening = "can barely do" if low > floor else "isn't shown to be able to do"
    return False, (
        f"The model {opening} this task in context: {facts} The verdicts may say more about the "
        "model and the rows than about the mask, so try more rows or a larger model."
    )


def on_results(results: Mapping[str, Any]) -> Iterator[str]:
    if "strength_sweep" in results:
        yield from _on_strength(results["strength_sweep"].set_index("strength"))
    for row in results["compare_heads"].itertuples() if "compare_heads" in results else ():
        yield (
            f"{row.shared} of the model's {row.heads} {row.kind} are reading heads, against "
            f"{row.chance:.1f} for masks that are shuffled within layers (p = {row.p_value:.3f}). "
            f"They make up {row.share_of_map:.0%} of the reading heads."
        )


def on_tasks(
    tasks_of_map: tuple[str, ...], whole: dv.Task, task: dv.Task, others: list[dv.Task]
) -> Iterator[str]:
    if seen := [name for name in tasks_of_map if _plain_name(name) == _plain_name(task.name)]:
        yield (
            f"The shared map was learned on {seen[0]}, among other tasks, so this audit doesn't "
            "show that it carries over to a new one."
        )
    elif tasks_of_map:
        yield "The shared map was learned on no task of this name."
    if left_out := task.dropped.get(LEARNED):
        yield f"The audit left out {left_out} {LEARNED}."
    kept = {row.output for row in task.test}
    if task.labels and len(kept) == 1:
        yield f"All {len(task.test)} test rows in use have the same label."
    elif task.labels and (dropped := sorted({row.output for row in whole.test} - kept)):
        yield f"The limit drops every test row with the labels {dropped[:6]}."
    if others:
        names = ", ".join(PurePath(other.name).name for other in others)
        yield f"The other tasks, for necessity and the controls, are {names}."
    if any(one.name.startswith("demo-") for one in (task, *others)):
        yield "The demo tasks are model-written."


def _on_strength(table: pd.DataFrame) -> Iterator[str]:
    metric, usual = table["metric"].iloc[0], table.loc[1.0]
    ends = arms.sign_of(metric) * table[["value_difference_low", "value_difference_high"]]
    is_better = (table["difference_low"] > 0) | ((ends.min(axis=1) > 0) & (table["difference"] > 0))
    if (better := table[is_better & (table.index > 0)]).empty:
        return
    best = better.loc[better["accuracy"].idxmax()]
    yield (
        f"At strength {best.name:g} the vector gets {best['accuracy']:.0%} of the rows right, "
        f"against {usual['accuracy']:.0%} at strength 1, where the verdicts are taken. Its "
        f"{metric} differs by {describe_gap(metric, best)}. These are test rows, so choose a "
        "strength on the shots or on training rows, with interp.choose_strength."
    )


def _plain_name(task: str) -> str:
    return PurePath(task).stem.removeprefix("demo-")
