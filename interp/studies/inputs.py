"""Loading a study's tasks and maps, and choosing the test rows."""

import warnings
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import dyvec_tl as dv
from dyvec_tl.evaluation.rows import LEARNED, fair_test, sampled
from dyvec_tl.files import StrPath
from dyvec_tl.tasks.named import NAMED_TASKS
from interp.analyses.sources import is_same_task
from interp.studies.definition import Study
from interp.studies.protocol import with_papers_rows


def load_tasks(study: Study, data_dir: StrPath | None) -> tuple[dict[str, dv.Task], list[dv.Task]]:
    """The tasks, with only the test rows in use, and the tasks that shared maps are learned on."""
    names = [*study.tasks, *study.map_tasks]
    if data_dir and not any(Path(data_dir, name).expanduser().is_dir() for name in names):
        if set(names) & set(NAMED_TASKS):
            raise ValueError(f"The data folder {data_dir} holds none of the study's tasks.")
        warnings.warn(f"The data folder {data_dir} has no effect on these tasks.", stacklevel=2)
    load = partial(dv.load_task, data_dir=data_dir, classification=study.classification)
    reading = {"choices_column": study.choices_column or (), "answer_form": study.answer_form}
    map_tasks = [replace(load(name), test=[]) for name in study.map_tasks]
    tasks = {name: load(name, **reading) for name in study.tasks}  # type: ignore[arg-type]
    return {name: _for_testing(study, task, map_tasks) for name, task in tasks.items()}, map_tasks


def _for_testing(study: Study, task: dv.Task, map_tasks: list[dv.Task]) -> dv.Task:
    """Any training row may be drawn by some seed, and all the cells need the same test rows."""
    for other in map_tasks:
        if other.name == task.name or is_same_task(other, [*task.train, *task.test]):
            raise ValueError(
                f"{task.name} isn't new to the map, which would learn from it as {other.name}."
            )
    in_map_tasks = set(task.test) & {row for other in map_tasks for row in other.train}
    task = fair_test(task, [dv.Prompted(dv.Template(), None, (*task.train, *in_map_tasks))])
    if left_out := task.dropped.get(LEARNED):
        message = f"left out {left_out} test rows, since they also occur in the training rows"
        warnings.warn(f"{task.name}: {message}.", stacklevel=2)
    rows = with_papers_rows(task) if study.protocol == "paper" else task.test
    rows = sampled(rows, study.limit, 0, by_label=bool(task.labels)) if study.limit else rows
    if absent := sorted(set(task.labels or ()) - {row.output for row in rows}):
        message = f"none of the {len(rows)} test rows in use has the labels {absent[:6]}"
        warnings.warn(f"{task.name}: {message}.", stacklevel=2)
    return replace(task, test=rows)


def load_maps(study: Study, model: str) -> dict[str, dv.SharedMap]:
    """By arm, the map that the arm uses or starts from on this model."""
    load, maps = cache(dv.load_map), {}
    for name, arm in study.arms.items():
        if named := arm.map or study.settings_of(arm).get("start"):
            source = named.replace("{model}", model)
            maps[name] = load(source, kind="readers" if arm.readers else None)
            seen = {Path(task).stem for task in maps[name].tasks}
            for task in (task for task in study.tasks if Path(task).stem in seen):
                message = f"The map {source} was learned on {task}, so that task isn't new to it."
                warnings.warn(message, stacklevel=2)
    return maps
