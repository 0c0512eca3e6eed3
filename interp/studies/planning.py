"""Checking a study, loading its inputs, and finding what its folder lacks. It writes nothing."""

import uuid
import warnings
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import dyvec_tl as dv
from dyvec_tl.files import StrPath
from interp.analyses.sources import is_same_task
from interp.studies.checks import (
    check_arms,
    map_faults,
    missing_classes,
    overridden_defaults,
    surprises,
    unused_settings,
)
from interp.studies.definition import Study
from interp.studies.folder import MIXED, StudyFolder, has_cells, protect_inputs
from interp.studies.jobs import Cell, Job
from interp.studies.limits import excesses
from interp.studies.protocol import with_papers_rows
from interp.studies.records import fingerprint, lacking

_MORE_BASELINES = ("instruction", "contrast")


@dataclass(frozen=True)
class Plan:
    """What a run has to do.

    Attributes:
        old, folder: The folder as it is, and as it is to be.
        jobs: Model by model, a check that it is the one that ran before, and then its cells.
    """

    old: StudyFolder | None
    folder: StudyFolder
    tasks: dict[str, dv.Task]
    finished: dict[Cell, dict[str, Any]]
    jobs: list[Job]

    @property
    def to_run(self) -> list[Job]:
        return [job for job in self.jobs if not job.identify_only]


def plan(
    study: Study, folder: StrPath, data_dir: StrPath | None, placement: dict[str, Any]
) -> Plan:
    _check_settings(study, folder)
    protect_inputs(folder, [*study.tasks, *study.map_tasks])
    (tasks, notes), maps = _load_tasks(study, data_dir), _load_maps(study)
    for name in study.tasks:
        for found in maps.values():
            check_arms(study, tasks[name], found)
        own = [*tasks[name].train, *tasks[name].test]
        for other in study.map_tasks:
            if other != name and is_same_task(tasks[other], own):
                _refuse(
                    f"{name} has the rows of the map task {other}, so it isn't new to the map.",
                    study,
                    folder,
                )
    inputs = {"version": version("dyvec-tl")}
    inputs |= {f"rows of {n}": _rows_digest(task) for n, task in tasks.items()}
    for model, found in maps.items():
        for name, one in found.items():
            template = vars(one.template).copy()
            # Settings that released folders lack count only where they are on.
            del template["own_opening"]
            later = [template.pop("multiline"), one.answer_latents]
            parts = [
                one.mask.tolist(),
                one.site,
                one.alpha,
                one.beta,
                template,
                *later * any(later),
            ]
            inputs[f"map {name} for {model}"] = fingerprint(parts)
            source = name.replace("{model}", model)
            notes += [
                f"The map {source} was learned on {task.name}, so that task isn't new to it."
                for task in tasks.values()
                if task.test and Path(task.name).stem in {Path(seen).stem for seen in one.tasks}
            ]
    old, new = StudyFolder.planned(folder, study, inputs, list(dict.fromkeys(notes)))
    stored = old.records({name: len(task.test) for name, task in tasks.items()}) if old else {}
    finished = {cell: record for cell, record in stored.items() if "arms" in record}

    # A control task of the other kind, so that it shares no labels with the cell's own.
    controls = {True: dv.load_task("demo-antonym"), False: dv.load_task("demo-sentiment")}
    run, map_tasks = uuid.uuid4().hex, tuple(tasks[name] for name in study.map_tasks)

    def job(cell: Cell, arms: tuple[str, ...], analyses: tuple[str, ...]) -> Job:
        task, first = tasks[cell.task], None
        if cell in finished and (arms or analyses):
            first = _first_vector(new, cell, finished[cell])
        given = task, controls[bool(task.labels)], placement, run, map_tasks, maps[cell.model]
        return Job(new.study, cell, *given, arms, analyses, first)

    identified = {cell.model: cell for cell, record in finished.items() if "model_digest" in record}
    wanted = {cell: lacking(finished.get(cell, {}), new.study) for cell in new.cells}
    jobs = [job(cell, (), ()) for cell in identified.values()]
    jobs += [job(cell, *parts) for cell, parts in wanted.items() if any(parts)]
    jobs.sort(key=lambda job: new.study.models.index(job.cell.model))
    if (first := new.inputs["version"]) != inputs["version"] and any(map(any, wanted.values())):
        note = (
            f"{MIXED} {first} and carried on with {inputs['version']}, whose methods may differ. "
            "If that matters, run it again in another folder."
        )
        warn(note)
        new = replace(new, notes=list(dict.fromkeys([*new.notes, note])))
    return Plan(old, new, tasks, finished, jobs)


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _rows_digest(task: dv.Task) -> str:
    more = [
        vars(row.output) for row in (*task.train, *task.test) if isinstance(row.output, dv.Output)
    ]
    later = [more, task.instruction]
    return fingerprint([task.train, task.test, task.labels, *later * any(later)])


def _first_vector(folder: StudyFolder, cell: Cell, record: dict[str, Any]) -> dv.DyVec:
    vector = folder.vector(record, next(iter(folder.study.arms)))
    if not isinstance(vector, dv.DyVec):
        raise ValueError(
            f"More arms or analyses need each cell's vector, and that of {cell.task}, seed "
            f"{cell.seed} is missing or damaged; format version 1 kept none. Add only seeds or "
            "tasks, or choose another folder."
        )
    return vector


def _load_maps(study: Study) -> dict[str, dict[str, dv.SharedMap]]:
    """For each model, the maps that the study names."""
    arms = study.arms.values()
    names = [study.fit.start, *(arm.start for arm in arms), *(arm.map for arm in arms)]
    return {
        model: {name: dv.load_map(name.replace("{model}", model)) for name in names if name}
        for model in study.models
    }


def _check_settings(study: Study, folder: StrPath) -> None:
    for name, arm in study.arms.items():
        if arm.baseline and arm.baseline not in (names := [*dv.baselines.NAMES, *_MORE_BASELINES]):
            raise ValueError(f"The arm {name!r} needs one of the baselines {', '.join(names)}.")
    for fault in (*excesses(study), *unused_settings(study), *map_faults(study)):
        _refuse(fault, study, folder)
    for surprise in surprises(study):
        warn(surprise)
    # Not refused: leaving arms out of a sound study can bring this about.
    for key in overridden_defaults(study):
        warn(f"fit.{key} has no effect, since every arm that is fitted gives its own {key}.")


def _refuse(fault: str, study: Study, folder: StrPath) -> None:
    """An earlier release started such studies, and those may finish, but not grow."""
    if not (has_cells(folder) and StudyFolder.open(folder).study == study):
        raise ValueError(fault)
    warn(fault)


def _load_tasks(study: Study, data_dir: StrPath | None) -> tuple[dict[str, dv.Task], list[str]]:
    """All the tasks, with only the test rows in use, and the warnings that those rows gave."""
    load = partial(dv.load_task, data_dir=data_dir, classification=study.classification)
    loaded = {
        name: load(name, choices_column=study.choices_column or (), answer_form=study.answer_form)
        for name in study.tasks
    }
    if study.protocol == "paper":
        loaded = {name: with_papers_rows(task) for name, task in loaded.items()}
    if data_dir and not any(Path(data_dir, name).expanduser().is_dir() for name in study.tasks):
        warn(f"The data folder {data_dir} has no effect, since it holds none of the tasks.")
    notes = [note for task in loaded.values() for note in missing_classes(task, study.limit)]
    for note in notes:
        warn(note)
    tasks = {name: replace(task, test=task.test[: study.limit]) for name, task in loaded.items()}
    return tasks | {name: replace(load(name), test=[]) for name in study.map_tasks}, notes
