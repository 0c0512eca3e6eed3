"""``run_study``: the cells that a folder still lacks, here or on a cluster."""

from collections.abc import Callable
from typing import Any

from dyvec_tl.files import StrPath
from interp.studies.cells import release_model, run_cell, trial_seconds
from interp.studies.cluster import run_on_cluster
from interp.studies.definition import Study
from interp.studies.jobs import Job
from interp.studies.limits import MAX_WORKERS
from interp.studies.planning import Plan, plan, warn
from interp.studies.records import merged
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

    The study may have more models, tasks, shots, seeds, arms or analyses than the folder's.

    Args:
        study: The settings, as ``load_study`` gives them.
        workers: Start a Dask cluster of this many processes on this machine.
        scheduler: Use the Dask cluster at this address.
        data_dir: A folder of named tasks, as in ``load_task``.
        device: As in ``load_model``.
        device_map: As in ``load_model``.
        on_cell: Called with each new record, its number, and how many there will be.
    """
    if scheduler == "" or (workers is not None and (scheduler or not 1 <= workers <= MAX_WORKERS)):
        raise ValueError(
            f"Give either a number of workers, from 1 to {MAX_WORKERS}, or a scheduler's address."
        )
    todo = plan(study, folder, data_dir, {"device": device, "device_map": device_map})
    store, finished, jobs, to_run = todo.folder, todo.finished, todo.jobs, todo.to_run
    store.begin(todo.old)
    for name in study.tasks:
        store.write_rows(name, todo.tasks[name].test)
    digests = {c.model: r["model_digest"] for c, r in finished.items() if "model_digest" in r}
    prompts = {c.model: r["prompt_digest"] for c, r in finished.items() if "prompt_digest" in r}
    unidentified = {cell.model for cell, record in finished.items() if "model_digest" not in record}
    for model in sorted(unidentified & {job.cell.model for job in to_run}):
        warn(
            f"Some finished cells don't record which model {model!r} was, so a change to it can't "
            "be noticed. They are from the first release, which chose TV's and FV's layer "
            "otherwise. If either matters, start again in another folder."
        )

    if jobs and (workers or scheduler):
        records = run_on_cluster(jobs, workers, scheduler)
    else:
        records = ((job, run_cell(job)) for job in jobs)
    try:
        number = 0
        for job, record in records:
            _check_model(job, record, digests, prompts)
            if job.identify_only:
                continue
            if job.cell not in finished:
                record = store.write(job.cell, record)
            elif "error" in record:
                warn(f"{job.cell} keeps its results, but couldn't add to them: {record['error']}")
            else:
                record = store.write(job.cell, merged(finished[job.cell], record))
            number += 1
            if on_cell:
                on_cell(record, number, len(to_run))
    finally:
        records.close()
        release_model()
    return StudyResults.load(folder)


def estimated_seconds(todo: Plan) -> float:
    """For one process. It tries one cell for each model and kind of task, and scales that up."""
    kinds: dict[Any, list[Job]] = {}
    for job in todo.to_run:
        kinds.setdefault((job.cell.model, bool(job.task.labels), job.arms), []).append(job)
    try:
        return sum(len(jobs) * trial_seconds(jobs[0]) for jobs in kinds.values())
    finally:
        release_model()


def _check_model(
    job: Job, record: dict[str, Any], digests: dict[str, str], prompts: dict[str, str]
) -> None:
    """Refuse a record from another model than that of the cells so far, which ``digests`` keeps."""
    model = job.cell.model
    if "error" in record:
        if job.identify_only:
            warn(f"Can't check that {model!r} is still the model that ran: {record['error']}")
    elif any(
        seen.setdefault(model, record[key]) != record[key]
        for key, seen in {"model_digest": digests, "prompt_digest": prompts}.items()
    ):
        raise ValueError(
            f"The model {model!r} isn't the one that ran this study's finished cells: its weights, "
            "dtype, configuration, adapters or tokenizer differ. Put that model back, on every "
            "worker, or choose another folder."
        )
