"""``run_study``: the cells that a folder still lacks, here or on a cluster."""

from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import dyvec_tl as dv
from dyvec_tl.files import StrPath
from interp.studies.cells import Job, release_model, run_cell
from interp.studies.cluster import run_on_cluster
from interp.studies.definition import Study
from interp.studies.folder import StudyFolder, fingerprint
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
    """Run every cell that isn't finished in ``folder``. Cells that failed are tried again.

    Args:
        workers: Start a Dask cluster of this many processes on this machine.
        scheduler: Use the Dask cluster at this address.
        on_cell: Called with each new record, its number, and how many there will be.
    """
    if workers is not None and (scheduler or workers < 1):
        raise ValueError("Give either a number of workers, 1 or more, or a scheduler's address.")
    for name, arm in study.arms.items():
        if arm.baseline and arm.baseline not in dv.baselines.NAMES:
            raise ValueError(
                f"The arm {name!r} needs one of the baselines {', '.join(dv.baselines.NAMES)}."
            )
    loaded = {name: dv.load_task(name, data_dir=data_dir) for name in study.tasks}
    tasks = {name: replace(task, test=task.test[: study.limit]) for name, task in loaded.items()}
    hashes = {
        f"rows of {name}": fingerprint([t.train, t.test, t.labels]) for name, t in tasks.items()
    }
    store = StudyFolder.claim(folder, study, {"version": version("dyvec-tl")} | hashes)

    # A control task of the other kind, so that it shares no labels with the cell's own.
    controls = {True: dv.load_task("demo-antonym"), False: dv.load_task("demo-sentiment")}
    placement: dict[str, Any] = {"device": device, "device_map": device_map}
    jobs = [
        Job(study, cell, tasks[cell.task], controls[bool(tasks[cell.task].labels)], placement)
        for cell in store.cells
        if "arms" not in (store.read(cell) or {})
    ]
    if jobs and (workers or scheduler):
        records = run_on_cluster(jobs, workers, scheduler)
    else:
        records = ((job.cell, run_cell(job)) for job in jobs)
    try:
        for number, (cell, record) in enumerate(records, 1):
            store.write(cell, record)
            if on_cell:
                on_cell(record, number, len(jobs))
    finally:
        records.close()
        release_model()
    return StudyResults.load(folder)
