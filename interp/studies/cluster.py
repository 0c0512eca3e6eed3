"""Running cells on a Dask cluster."""

import logging
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import Any

from interp.studies.cells import Job, Outcome, release_model, run_cell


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
