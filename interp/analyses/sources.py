"""Latents from other prompts and other tasks, to put in place of a vector's own."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxtyping import Float
from torch import Tensor

import dyvec_tl as dv
from interp.analyses.positions import plain, sites_of, widen

Latents = Mapping[str, Float[Tensor, "layer d"]]
"""For each site."""

_DEMO_TASKS = ("demo-antonym", "demo-capitalize", "demo-present-past", "demo-sentiment")
_SAME_TASK = 0.8  # The share of their common inputs on which two tasks give the same output.
_SAME_LATENTS = 0.05  # A relative error that half precision stays within.


def as_tasks(tasks: Iterable[dv.Task], name: str) -> list[dv.Task]:
    found = [tasks] if isinstance(tasks, dv.Task | str) else list(tasks)
    if not found or not all(isinstance(task, dv.Task) for task in found):
        raise ValueError(f"{name} must list one or more tasks, as dv.load_task gives them.")
    return found  # type: ignore[return-value]


def other_tasks(
    given: Iterable[dv.Task] | None, own: Sequence[dv.Example], name: str
) -> list[dv.Task]:
    """The tasks, or else the demo tasks, less any that answers as the ``own`` rows do."""
    tasks = list(map(dv.load_task, _DEMO_TASKS)) if given is None else as_tasks(given, name)
    same = [task for task in tasks if _is_same_task(task, own)]
    if given is None:  # Another data set of the same labels shares no inputs, but is no control.
        outputs = {row.output.casefold() for row in own}
        same += [task for task in tasks if task.labels and outputs <= set(task.labels)]
    if all(task in same for task in tasks):
        raise ValueError(f"{name} holds only the vector's own task. It needs other tasks.")
    if same and given is not None:
        message = f"{same[0].name!r} is the vector's own task, so it is left out of {name}."
        warnings.warn(message, stacklevel=3)
    return [task for task in tasks if task not in same]


def shots_like(vector: dv.Intervention, task: dv.Task, seed: int) -> dv.Shots:
    """As many of the task's rows as the vector has shots, or 8 if it has none."""
    return task.sample(min(max(len(vector.shots) or 8, 2), len(task.train)), seed)


def read(
    adapter: dv.Adapter, vector: dv.Intervention, shots: Sequence[dv.Example], prompts: Any = None
) -> Latents:
    """The mean latents of the shots' rotations, or of ``prompts``, at the vector's sites."""
    options = {"template": vector.template, "prompts": prompts}
    options["shots_per_prompt"] = vector.shots_per_prompt
    return {
        site: plain(dv.extract_latents(adapter, shots, site, **options).mean(0))
        for site in sites_of(vector)
    }


def with_latents(vector: dv.Intervention, latents: Latents) -> dv.Intervention:
    return vector.with_edits(replace(edit, latents=latents[edit.site]) for edit in vector.edits)


def reread(adapter: dv.Adapter, vector: dv.Intervention) -> dict[str, list[dv.Intervention]]:
    """The arm with its shots' mean latents, if those aren't what the vector injects.

    A Function Vector's latents, say, are of another kind and size than ``read`` gives. Other
    prompts' latents would lose to them for that reason alone, so they are compared with this arm.
    """
    if len(vector.shots) < 2:
        return {}
    latents = read(adapter, vector, vector.shots)
    for edit in vector.edits:
        gates, own = widen(plain(edit.mask), edit.latents.shape[1]), plain(edit.latents)
        if (gates * (latents[edit.site] - own)).norm() > _SAME_LATENTS * (gates * own).norm():
            return {"reread": [with_latents(vector, latents)]}
    return {}


def _is_same_task(task: dv.Task, own: Sequence[dv.Example]) -> bool:
    rows = {*task.train, *task.test}
    inputs = {row.input for row in rows}
    common = {row for row in own if row.input in inputs}
    return len(common) > 1 and len(common & rows) > _SAME_TASK * len(common)
