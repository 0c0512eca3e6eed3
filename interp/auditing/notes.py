"""What a reader of an audit should bear in mind, besides its verdicts."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

import dyvec_tl as dv
from dyvec_tl.evaluation.ability import shortcoming
from dyvec_tl.evaluation.rows import LEARNED, REPEATED
from dyvec_tl.files import without_folders
from interp.analyses import arms
from interp.auditing.findings import describe_gap


def ability(results: Mapping[str, dv.Evaluation]) -> tuple[bool, str]:
    """Whether the model can do the task from the shots, and the sentence that says so."""
    if (icl := results.get("ICL")) is None:
        return True, "The vector holds no shots, so ICL couldn't show whether the task can be done."
    if found := shortcoming(icl, results["zero-shot"]):
        return False, (
            f"{found.reason} The verdicts may say more about the model and the rows than about "
            f"the mask. {found.advice}"
        )
    low, high = icl.interval
    return True, (
        f"The model can do this task: ICL on the same shots gets {icl.accuracy:.0%} [{low:.0%}, "
        f"{high:.0%}] of {icl.n} rows right, against {results['zero-shot'].accuracy:.0%} for "
        "zero-shot."
    )


def on_results(results: Mapping[str, Any]) -> Iterator[str]:
    if "strength_sweep" in results:
        yield from _on_strength(results["strength_sweep"].set_index("strength"))
    for row in results["compare_heads"].itertuples() if "compare_heads" in results else ():
        yield (
            f"{row.shared} of the model's {row.heads} {row.kind} are chosen, against "
            f"{row.chance:.1f} for masks that are shuffled within layers (p = {row.p_value:.3f}). "
            f"They make up {row.share_of_map:.0%} of the chosen heads."
        )


def on_tasks(whole: dv.Task, task: dv.Task, others: list[dv.Task]) -> Iterator[str]:
    for reason in (LEARNED, REPEATED):
        if left_out := task.dropped.get(reason):
            yield f"The audit left out {left_out} {reason}."
    kept = {row.output for row in task.test}
    if task.labels and len(kept) == 1:
        yield f"All {len(task.test)} test rows in use have the same label."
    elif task.labels and (dropped := sorted({row.output for row in whole.test} - kept)):
        yield f"The limit drops every test row with the labels {dropped[:6]}."
    if others:
        names = ", ".join(without_folders(other.name) for other in others)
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
