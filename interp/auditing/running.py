"""Running every test on one vector."""

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import pandas as pd

import dyvec_tl as dv
from dyvec_tl.checks import check_count
from dyvec_tl.files import StrPath, atomic_write
from interp.analyses import arms, sources
from interp.analyses.attribution import attribution_map
from interp.analyses.controls import controls
from interp.analyses.faithfulness import faithfulness
from interp.analyses.heads import head_scores
from interp.analyses.lens import logit_lens
from interp.analyses.necessity import necessity
from interp.analyses.portability import portability
from interp.analyses.positions import Mapped, check, mask_of, sites_of
from interp.analyses.stability import own_fit, stability
from interp.analyses.strength import strength_sweep
from interp.auditing.findings import read_findings
from interp.auditing.page import render

# Fewer than each analysis's own defaults, since an audit runs them all.
_STRENGTHS = (0, 0.5, 1, 1.5, 2)
_FORMATS = (
    "Input: {input}\nOutput: {output}",
    "{input} -> {output}",
    "When I see {input}, I write {output}.",
)


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """Every test's result for one vector.

    Attributes:
        results: What each analysis returned, under its name in ``interp``.
        skipped: Why each of the others doesn't apply.
        notes: What to bear in mind, with every warning that the tests gave.
    """

    vector: dv.Intervention
    task: dv.Task
    results: dict[str, Any]
    skipped: dict[str, str]
    notes: tuple[str, ...]

    @property
    def findings(self) -> pd.DataFrame:
        """Each ``claim``, its ``verdict`` from the intervals, and the ``evidence`` in words."""
        return pd.DataFrame(read_findings(self.vector, self.results, self.skipped))

    def to_html(self) -> str:
        """One page, which needs no other file and no network."""
        return render(self)

    def save(self, path: StrPath) -> None:
        """Write the page. If that fails, a file already at ``path`` is kept."""
        with atomic_write(path) as scratch:
            scratch.write_text(self.to_html(), encoding="utf-8", errors="backslashreplace")

    def __repr__(self) -> str:
        lines = [
            f"{r.verdict.capitalize()}: {r.claim} {r.evidence}" for r in self.findings.itertuples()
        ]
        return "\n".join([*lines, *self.notes])


def audit(
    model: Any,
    vector: Mapped,
    task: dv.Task,
    *,
    limit: int | None = None,
    others: Iterable[dv.Task] | None = None,
    refits: int | None = None,
    seed: int = 0,
    on_step: Callable[[str], object] | None = None,
    tokenizer: Any = None,
) -> Audit:
    """Run every test of a map on the task's test rows.

    Args:
        vector: Any intervention, or a shared map, which takes its latents from 8 training rows.
        limit: Use only the first so many test rows.
        others: Other tasks, for necessity and the controls. The default is the demo tasks.
        refits: How many more fits to test the map's stability on. The default is 1, or 0 if the
            vector holds no fit to repeat.
        on_step: Called with each analysis's name, before it runs.
    """
    if not isinstance(task, dv.Task):
        raise ValueError(f"task must be a dv.Task, as dv.load_task gives, not {task!r:.60}.")
    if limit is not None:
        check_count("limit", limit)
    adapter, task = dv.adapt(model, tokenizer), replace(task, test=task.test[:limit])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        if isinstance(vector, dv.SharedMap):
            vector = vector.vector(adapter, task.sample(min(8, len(task.train)), seed))
        check(vector, adapter)
        own_rows = [*vector.shots, *task.train, *arms.examples(task.test)]
        tasks = sources.other_tasks(others, own_rows, "others")
        refits = _refits(adapter, vector, refits)
        results, skipped = {}, _inapplicable(vector)
        for name, step in _steps(adapter, vector, task, tasks, refits, seed).items():
            if name in skipped:
                continue
            if on_step:
                on_step(name)
            try:
                results[name] = step()
            except dv.NotApplicableError as reason:
                skipped[name] = str(reason)
    said = [str(warning.message) for warning in caught if issubclass(warning.category, UserWarning)]
    notes = dict.fromkeys([*_notes(vector, task, tasks), *said])
    return Audit(vector, task, results, skipped, tuple(notes))


def _steps(
    adapter: dv.Adapter,
    vector: dv.Intervention,
    task: dv.Task,
    others: list[dv.Task],
    refits: int,
    seed: int,
) -> dict[str, Callable[[], Any]]:
    rows = task.test
    given = adapter, vector, rows

    def evaluate() -> dict[str, dv.Evaluation]:
        prompts = {"zero-shot": arms.zero_shot(vector)}
        prompts |= {"ICL": arms.few_shot(vector)} if vector.shots else {}
        own = dv.evaluate(*given)  # It warns of a vector that has collapsed onto one label.
        return {"vector": own} | dv.evaluate_each(adapter, prompts, rows, stop_when_wrong=True)

    return {
        "evaluate": evaluate,
        "faithfulness": lambda: faithfulness(*given, _sizes(vector), draws=4, seed=seed),
        "necessity": lambda: necessity(*given, others, seed=seed),
        "controls": lambda: controls(*given, others, seed=seed),
        "attribution_map": lambda: attribution_map(*given),
        "portability": lambda: portability(*given, _FORMATS),
        "strength_sweep": lambda: strength_sweep(*given, _STRENGTHS),
        "logit_lens": lambda: logit_lens(adapter, vector, rows=rows[:4], seed=seed),
        "head_scores": lambda: head_scores(adapter, [task], template=vector.template, seed=seed),
        "stability": lambda: stability(adapter, vector, task, refits=refits, seed=seed),
    }


def _sizes(vector: dv.Intervention) -> list[int]:
    mask = mask_of(vector)
    used = int(mask.count_nonzero())
    return [0, math.ceil(used / 4), math.ceil(used / 2), used, mask.numel()]


def _refits(adapter: dv.Adapter, vector: dv.Intervention, given: int | None) -> int:
    can_refit = own_fit(adapter, vector) is not None
    if given is None:
        return int(can_refit)
    check_count("refits", given, 0)
    if given and not can_refit:
        raise ValueError("This vector holds no fit that can be repeated, so refits must be 0.")
    return given


def _inapplicable(vector: dv.Intervention) -> dict[str, str]:
    skipped: dict[str, str] = {}
    if len(sites_of(vector)) > 1:
        reason = "The vector edits several sites, so it has no one map to rank."
        skipped |= dict.fromkeys(("faithfulness", "attribution_map"), reason)
    if not vector.shots:
        skipped["necessity"] = "The vector holds no shots to make few-shot prompts from."
    return skipped


def _notes(vector: dv.Intervention, task: dv.Task, others: list[dv.Task]) -> list[str]:
    names = ", ".join(PurePath(other.name).name for other in others)
    notes = [f"The other tasks, for necessity and the controls, are {names}."]
    if any(one.name.startswith("demo-") for one in (task, *others)):
        notes.append("The demo tasks are model-written.")
    learned_on = vector.search.get("tasks", ()) if isinstance(vector, dv.DyVec) else ()
    if seen := [name for name in learned_on if _plain_name(name) == _plain_name(task.name)]:
        notes.insert(
            0,
            f"The shared map was learned on {seen[0]}, among other tasks, so this audit doesn't "
            "show that it carries over to a new one.",
        )
    elif learned_on:
        notes.append("The shared map was learned on no task of this name.")
    return notes


def _plain_name(task: str) -> str:
    return PurePath(task).stem.removeprefix("demo-")
