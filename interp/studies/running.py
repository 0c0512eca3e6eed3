"""``run_study``: the cells that a folder still lacks, here or on a cluster."""

import uuid
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import dyvec_tl as dv
from dyvec_tl.files import StrPath
from interp.studies.cells import Cell, Job, release_model, run_cell
from interp.studies.checks import map_faults, missing_classes, overridden_defaults, unused_settings
from interp.studies.cluster import run_on_cluster
from interp.studies.definition import Study
from interp.studies.folder import StudyFolder, has_cells, protect_inputs
from interp.studies.limits import MAX_WORKERS, excesses
from interp.studies.records import fingerprint
from interp.studies.results import StudyResults


def run_study(
    study: Study,
    folder: StrPath,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    data_dir: StrPath | None = None,
    device: str | None = None,
    device_map: str | None = None,
    on_cell: Callable[[dict[str, Any], int, int], None] | None = None,
) -> StudyResults:
    """Run every cell that isn't finished in ``folder``. Failed and damaged cells are tried again.

    Args:
        workers: Start a Dask cluster of this many processes on this machine.
        scheduler: Use the Dask cluster at this address.
        on_cell: Called with each new record, its number, and how many there will be.
    """
    if scheduler == "" or (workers is not None and (scheduler or not 1 <= workers <= MAX_WORKERS)):
        raise ValueError(
            f"Give either a number of workers, from 1 to {MAX_WORKERS}, or a scheduler's address."
        )
    _check_settings(study, resuming=has_cells(folder))
    protect_inputs(folder, [*study.tasks, *study.map_tasks])
    tasks, notes = _load_tasks(study, data_dir)
    hashes = {
        f"rows of {name}": fingerprint([t.train, t.test, t.labels]) for name, t in tasks.items()
    }
    store = StudyFolder.claim(folder, study, {"version": version("dyvec-tl")} | hashes, notes)

    stored = store.records({name: len(task.test) for name, task in tasks.items()})
    finished = {cell: record for cell, record in stored.items() if "arms" in record}
    digests = {c.model: r["model_digest"] for c, r in finished.items() if "model_digest" in r}
    jobs = _jobs(store, tasks, finished, {"device": device, "device_map": device_map})
    to_run = [job.cell for job in jobs if not job.identify_only]
    unidentified = {cell.model for cell, record in finished.items() if "model_digest" not in record}
    for model in sorted(unidentified & {cell.model for cell in to_run}):
        _warn(
            f"Some finished cells don't record which model {model!r} was, so a change to it can't "
            "be noticed. If it has changed, start again in another folder."
        )

    if jobs and (workers or scheduler):
        records = run_on_cluster(jobs, workers, scheduler)
    else:
        records = ((job, run_cell(job)) for job in jobs)
    try:
        number = 0
        for job, record in records:
            _check_model(job, record, digests)
            if job.identify_only:
                continue
            store.write(job.cell, record)
            number += 1
            if on_cell:
                on_cell(record, number, len(to_run))
    finally:
        records.close()
        release_model()
    return StudyResults.load(folder)


def _check_settings(study: Study, resuming: bool) -> None:
    for name, arm in study.arms.items():
        if arm.baseline and arm.baseline not in dv.baselines.NAMES:
            raise ValueError(
                f"The arm {name!r} needs one of the baselines {', '.join(dv.baselines.NAMES)}."
            )
    for fault in (*excesses(study), *unused_settings(study), *map_faults(study)):
        if not resuming:  # The first release started such studies, and those may finish.
            raise ValueError(fault)
        _warn(fault)
    # Not refused: leaving arms out of a sound study can bring this about.
    for key in overridden_defaults(study):
        _warn(f"fit.{key} has no effect, since every arm that is fitted gives its own {key}.")


def _load_tasks(study: Study, data_dir: StrPath | None) -> tuple[dict[str, dv.Task], list[str]]:
    """All the tasks, with only the test rows in use, and the warnings that those rows gave."""
    load = partial(dv.load_task, data_dir=data_dir, classification=study.classification)
    loaded = {name: load(name) for name in study.tasks}
    if data_dir and not any(Path(data_dir, name).expanduser().is_dir() for name in study.tasks):
        _warn(f"The data folder {data_dir} has no effect, since it holds none of the tasks.")
    notes = [note for task in loaded.values() for note in missing_classes(task, study.limit)]
    for note in notes:
        _warn(note)
    tasks = {name: replace(task, test=task.test[: study.limit]) for name, task in loaded.items()}
    return tasks | {name: replace(load(name), test=[]) for name in study.map_tasks}, notes


def _jobs(
    store: StudyFolder,
    tasks: Mapping[str, dv.Task],
    finished: Mapping[Cell, dict[str, Any]],
    placement: dict[str, Any],
) -> list[Job]:
    """Model by model: a check that it is the one that ran before, and then its unfinished cells."""
    # A control task of the other kind, so that it shares no labels with the cell's own.
    controls = {True: dv.load_task("demo-antonym"), False: dv.load_task("demo-sentiment")}
    run, map_tasks = uuid.uuid4().hex, tuple(tasks[name] for name in store.study.map_tasks)

    def job(cell: Cell, identify_only: bool) -> Job:
        task = tasks[cell.task]
        control = controls[bool(task.labels)]
        return Job(store.study, cell, task, control, placement, run, identify_only, map_tasks)

    identified = {cell.model: cell for cell, record in finished.items() if "model_digest" in record}
    checks = [job(cell, True) for cell in identified.values()]
    unfinished = [job(cell, False) for cell in store.cells if cell not in finished]
    return sorted(checks + unfinished, key=lambda job: store.study.models.index(job.cell.model))


def _check_model(job: Job, record: dict[str, Any], digests: dict[str, str]) -> None:
    """Refuse a record from another model than that of the cells so far, which ``digests`` keeps."""
    model = job.cell.model
    if "error" in record:
        if job.identify_only:
            _warn(f"Can't check that {model!r} is still the model that ran: {record['error']}")
    elif digests.setdefault(model, record["model_digest"]) != record["model_digest"]:
        raise ValueError(
            f"The model {model!r} isn't the one that ran this study's finished cells: its weights, "
            "dtype, configuration, adapters or tokenizer differ. Put that model back, on every "
            "worker, or choose another folder."
        )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
