"""``run_study``: the records that a folder still lacks, made here or on a Dask cluster."""

import logging
import os
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import Any

from dyvec_tl.files import StrPath
from interp.studies.cells import Job, Outcome, release_model, run_cell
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


def run_on_cluster(
    jobs: Sequence[Job], workers: int | None, scheduler: str | None
) -> Generator[tuple[Job, Outcome], None, None]:
    """Each job's outcome as it ends. Dask runs a dead worker's cell again elsewhere."""
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise ValueError("Workers need Dask, which the 'cluster' extra installs.") from None
    with ExitStack() as stack:
        address = scheduler or stack.enter_context(local_cluster(min(workers or 1, len(jobs))))
        client = stack.enter_context(Client(address, timeout=15, set_as_default=False))
        # One model at a time, so that no worker has to load a model twice, and its checks first.
        for _, group in groupby(jobs, key=lambda job: (job.cell.model, bool(job.parts))):
            waiting = {client.submit(run_cell, job, pure=False): job for job in group}
            for future in as_completed(waiting, loop=client.loop):
                job = waiting.pop(future)
                try:
                    outcome = future.result()
                except Exception as error:  # The cell killed every worker that tried it.
                    outcome = Outcome.failure(job, error)
                # While a future is held, Dask computes it again if the worker that has it dies.
                future.release()
                yield job, outcome
        if scheduler:  # Its workers outlive the study.
            client.run(release_model, on_error="ignore")


@contextmanager
def local_cluster(workers: int) -> Iterator[Any]:
    """Worker processes on loopback, with no dashboard, that share this machine's cores."""
    import dask
    import dask.system
    from distributed import LocalCluster

    threads = str(max(1, dask.system.cpu_count() // workers))
    # Dask's own settings give each worker one thread, and have the allocator return memory to the
    # system at once, which slows every forward pass.
    environment = {
        "OMP_NUM_THREADS": threads,
        "MKL_NUM_THREADS": threads,
        "MALLOC_TRIM_THRESHOLD_": str(2**30),
        "MALLOC_MMAP_THRESHOLD_": str(2**25),
    }
    settings = {
        "distributed.nanny.pre-spawn-environ": environment,
        "distributed.scheduler.http.routes": [],
        "distributed.worker.http.routes": [],
        "distributed.worker.profile.enabled": False,
    }
    with (
        _environment_restored(),
        dask.config.set(settings),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            memory_limit=0,
            silence_logs=logging.ERROR,
        ) as cluster,
    ):
        yield cluster


@contextmanager
def _environment_restored() -> Iterator[None]:
    """Dask sets the workers' environment in this process, and has no option to put it back."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before:
            del os.environ[name]
        os.environ.update(before)
