"""``run_study``: the records that a folder still lacks, made here or on a cluster."""

import warnings
from collections.abc import Callable
from typing import Any

from dyvec_tl.files import StrPath
from interp.studies.cells import Outcome, release_model, run_cell
from interp.studies.cluster import run_on_cluster
from interp.studies.definition import Study
from interp.studies.folder import StudyFolder
from interp.studies.planning import plan
from interp.studies.results import StudyResults

_MAX_WORKERS = 128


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
    """Run all that ``folder`` lacks of the study. What failed or is damaged is tried again.

    A result is used again only if its rows, its settings and the library's version are the same.
    Any other results stay in the folder, and open as a study under ``earlier``. So do those of
    another command that runs in the folder at the same time.

    Args:
        study: The settings, as ``load_study`` gives them.
        workers: Start a Dask cluster of this many processes on this machine.
        scheduler: Use the Dask cluster at this address.
        data_dir: A folder of named tasks, as in ``load_task``.
        device: As in ``load_model``.
        device_map: As in ``load_model``.
        on_cell: Called with each new cell's record, its number, and how many there will be.
    """
    if scheduler == "" or (workers is not None and (scheduler or not 1 <= workers <= _MAX_WORKERS)):
        raise ValueError(
            f"Give either a number of workers, from 1 to {_MAX_WORKERS}, or a scheduler's address."
        )
    todo = plan(study, folder, data_dir, {"device": device, "device_map": device_map})
    store, total, number, said = todo.folder, len(todo.to_run), 0, set[str]()
    if total:
        store.check_writable()
    in_use = {found["model"] for found in store.cells() if "arms" in found}
    if workers or scheduler:
        outcomes = run_on_cluster(todo.jobs, workers, scheduler)
    else:
        outcomes = ((job, run_cell(job)) for job in todo.jobs)
    try:
        for job, outcome in outcomes:
            _check_model(job.cell.model, outcome, store, in_use)
            if job.parts:
                todo.save({job.cell: outcome.records})
                number += 1
                if on_cell:
                    on_cell(store.results(job.cell) or {}, number, total)
            for warning in outcome.warnings:
                if str(warning) not in said:
                    said.add(str(warning))
                    warnings.warn(warning, stacklevel=2)
    finally:
        outcomes.close()
        release_model()
    todo.save({})
    return StudyResults.of(store)  # Another command may have replaced study.json by now.


def _check_model(name: str, outcome: Outcome, folder: StudyFolder, in_use: set[str]) -> None:
    """Stop if the model isn't the one that the study's results are from, or failed its checks.

    Args:
        in_use: The names that can no longer stand for another model. This one joins them.
    """
    if outcome.model is None:
        if name in in_use and not outcome.records:
            message = f"Can't check that {name!r} is still the model that ran: {outcome.error}"
            outcome.warnings.append(UserWarning(message))
        return
    if name in in_use and outcome.model != folder.models.get(name):
        raise ValueError(
            f"The model {name!r} isn't the one that ran this study's finished cells: its weights, "
            "dtype, configuration, adapters or tokenizer differ. Put that model back, on every "
            "worker, or choose another folder."
        )
    if outcome.error:
        raise ValueError(outcome.error)
    folder.models[name] = outcome.model
    in_use.add(name)
