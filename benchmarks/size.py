"""The size of the library, and how time and memory grow with the size of the job.

``python -m benchmarks.size`` counts the public names and the lines, with no model. Peak memory is
read from Linux's /proc.
"""

import re
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import dyvec_tl as dv
from benchmarks import release
from benchmarks.timing import interleave, peak_gigabytes, report
from benchmarks.workload import Workload

_PACKAGES = ("dyvec_tl", "interp")


def library() -> None:
    """The source's public names and its lines of Python, beside the last release's."""
    with release.unpacked() as folder:
        for name, tree in {"the release": folder, "today": release.ROOT}.items():
            files = [path for package in _PACKAGES for path in (tree / package).rglob("*.py")]
            lines = sum(len(path.read_bytes().splitlines()) for path in files)
            stubs = "".join((tree / package / "__init__.pyi").read_text() for package in _PACKAGES)
            names = len(re.findall(r"\b(\w+) as \1\b", stubs))  # That is how a stub exports a name.
            print(f"  {name}: {names} public names, and {lines:,} lines in {len(files)} files")


def scaling(work: Workload) -> None:
    """Ten times the masks and the test rows, and sixteen times the segments."""
    model, heads = work.model, work.model.cfg.n_heads
    scorer = dv.MaskScorer(model, work.shots, work.latents)
    vector = dv.fit(model, work.shots, search=dv.search.Soft(steps=2), latents=work.latents)
    inputs = [row.input for row in work.task.test[:24]]
    jobs = {
        "10x masks": (scorer, work.masks(64), work.masks(640)),
        "16x segments": (scorer, work.masks(64), work.masks(64, 16 * heads)),
        "10x rows": (partial(vector.predict, model), inputs, 10 * inputs),
    }
    for name, (job, small, large) in jobs.items():
        peaks: dict[str, list[float]] = {"small": [], "large": []}
        sizes = {"small": small, "large": large}
        timed = {
            size: partial(_note_peak, partial(job, sizes[size]), peaks[size]) for size in sizes
        }
        seconds = interleave(timed, max(1, work.rounds // 2))
        report(f"{name}, time", seconds["large"], seconds["small"])
        report(f"{name}, peak memory", peaks["large"], peaks["small"])


def more_data(work: Workload) -> None:
    """A soft search on 100, 1,000 and 10,000 made-up rows, each in a process of its own."""
    for count in (100, 1_000, 10_000):
        code = (
            "import dyvec_tl as dv; task = dv.load_task('demo-topics'); "
            f"rows = [(f'{{n}}. {{x}}', y) for n, (x, y) in enumerate(task.train * 250)]; "
            f"rows = rows[:{count}]; "
            f"model = dv.load_model({work.model_name!r}); "
            "dv.fit(model, task.sample(8), site='aha', search='soft', train=rows)"
        )
        _in_a_process(f"{count} rows", code)


def memory(work: Workload) -> None:
    """The peak memory of a default ``dyvec fit``, in a process of its own."""
    with TemporaryDirectory() as folder:
        command = [
            "fit",
            work.task.name,
            "--model",
            work.model_name,
            "--out",
            f"{folder}/v",
            "--no-store",
        ]
        _in_a_process("dyvec fit", f"from dyvec_tl.cli import main; assert not main({command!r})")


def csv(work: Workload) -> None:
    """Loading a CSV of a million short rows, in a process of its own."""
    with TemporaryDirectory() as folder:
        rows = (f'"Review {n}, which is short",{("good", "bad")[n % 2]}\n' for n in range(10**6))
        (path := Path(folder, "million.csv")).write_text("text,label\n" + "".join(rows))
        _in_a_process("a million rows", f"import dyvec_tl; dyvec_tl.load_task({str(path)!r})")


def _in_a_process(what: str, code: str) -> None:
    start = time.perf_counter()
    script = f"{code}; print(open('/proc/self/status').read())"
    status = subprocess.run(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True
    )
    seconds, peak = time.perf_counter() - start, peak_gigabytes(status.stdout)
    print(f"  {what}: {seconds:.1f} s, peak {peak:.2f} GB")


def _note_peak(job: Callable[[], object], peaks: list[float]) -> None:
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    job()
    peaks.append(peak_gigabytes())


if __name__ == "__main__":
    library()
