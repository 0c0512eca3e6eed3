"""Today's code against the last release, each in a process of its own. It needs a git clone."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

from benchmarks.timing import report, require_equal
from benchmarks.workload import Workload

RELEASE = "965762d"
ROOT = Path(__file__).parents[1]


class Worker:
    def __init__(self, process: subprocess.Popen) -> None:
        self.process = process

    def __call__(self, job: str, **options: object) -> dict:
        print(json.dumps([job, options]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


@contextmanager
def unpacked() -> Iterator[Path]:
    """A temporary folder that holds the release."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run(["git", "archive", RELEASE, "-o", folder / "a.zip"], cwd=ROOT, check=True)
        shutil.unpack_archive(folder / "a.zip", folder)
        yield folder


@contextmanager
def workers(model: str) -> Iterator[tuple[Worker, Worker]]:
    """The release's and today's."""
    with ExitStack() as stack:
        folder = stack.enter_context(unpacked())

        def start(tree: Path) -> Worker:
            command = [sys.executable, "-P", ROOT / "benchmarks" / "worker.py", model]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            settings = os.environ | {"PYTHONPATH": str(tree), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
            return Worker(stack.enter_context(subprocess.Popen(command, env=settings, **pipes)))

        pair = start(folder), start(ROOT)
        for worker in pair:  # Neither is timed while the other still loads.
            worker("wait")
        yield pair


def race(
    pair: tuple[Worker, Worker], what: str, rounds: int, job: str, task: str, **options: object
) -> tuple[list[dict], list[dict]]:
    """Run a job on both in turn, and report the ratio of their times."""
    old, new = [], []
    for number in range(max(1, rounds)):
        turns = [(old, pair[0]), (new, pair[1])]
        for runs, worker in turns[:: -1 if number % 2 else 1]:
            runs.append(worker(job, task=task, **options))
    seconds = [[run["seconds"] for run in runs] for runs in (old, new)]
    report(f"{what} ({median(seconds[1]):.3g} s), times as fast as the release", *seconds)
    return old, new


def release_fits(work: Workload) -> None:
    """Default fits, from an empty store."""
    with workers(work.model_name) as pair:
        for task in (work.task.name, "demo-past-tense"):
            runs = race(pair, f"a default fit of {task}", work.rounds // 2, "fit", task)
            old, new = ([run["peak"] for run in side] for side in runs)
            report(f"its peak memory ({median(new) / 1e6:.2g} GB) over the release's", new, old)


def release_audit(work: Workload) -> None:
    """The audit of one vector, on 50 rows."""
    with workers(work.model_name) as pair:
        race(pair, "an audit", work.rounds // 4, "audit", "demo-gerund")


def release_scorers(work: Workload) -> None:
    """Each back end, a knockout map, and Function Vector's sweep."""
    task, rounds = work.task.name, work.rounds
    with workers(work.model_name) as pair:
        for what, job, times, options in [
            ("the scorer", "scorer", rounds, {}),
            ("the cached back end", "scorer", rounds, {"backend": "cached"}),
            ("a knockout map", "knockouts", rounds // 2, {}),
            ("FV's sweep", "sweep", rounds // 2, {}),
        ]:
            old, new = race(pair, what, times, job, task, **options)
            require_equal(what, torch.tensor(new[0]["result"]), torch.tensor(old[0]["result"]))


def release_baselines(work: Workload) -> None:
    """``--against all``, with 4 shots of sst2 and 100 rows."""
    with workers(work.model_name) as pair:
        for runs in race(pair, "--against all", work.rounds // 4, "against_all", "sst2"):
            slowest = {name: round(s) for name, s in runs[0]["result"].items() if s and s > 2}
            print(f"  seconds to fit: {slowest}")
