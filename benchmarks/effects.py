"""Whether a vector's effects repeat and fall on the circuit's heads, and what sparse fits lose.

Each fit is one line of ``--out``, so the command resumes where it stopped. ``--seeds 0`` only
prints the report of what is done. Each seed has its own shots, so two seeds' default fits are the
fits on other shots. Only the first seed has a fit to noise.
"""

import argparse
import json
import pkgutil
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations, product
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import pandas as pd
import torch

import dyvec_tl as dv
from benchmarks import tasks
from dyvec_tl.evaluation.intervals import student
from dyvec_tl.evaluation.rows import fair_test
from dyvec_tl.models.heads import head_name
from interp.analyses.overlaps import correlation
from interp.analyses.positions import effects_of
from interp.analyses.stability import fit_to_noise

_BUDGET, _LARGEST, _SHOTS = 0.05, 6, 8
_MEASURES_EFFECTS = "dyvec_tl.fitting.fit.effects_of"

Run = dict[str, Any]


def measure(options: argparse.Namespace) -> None:
    model = dv.adapt(dv.load_model(options.model, dtype=options.dtype))
    circuits = read(options.circuits)
    done = {(run["task"], run["seed"], run["arm"]) for run in read(options.out)}
    for seed, name in product(range(options.seeds), options.tasks):
        task, heads = tasks.load(name), circuit_for(circuits, name, seed)
        arms = ["icl", "default", "budget"]
        arms += ["noise"] if seed == 0 else []
        arms += ["aha"] if heads else []
        arms += ["heads"] if heads and not task.labels else []
        missing = [arm for arm in arms if (name, seed, arm) not in done]
        for run in run_arms(model, task, seed, missing, heads, options.rows):
            cell = {"model": options.model, "rows": options.rows, "task": name, "seed": seed}
            with options.out.open("a") as file:
                print(json.dumps(cell | run), file=file)


def run_arms(
    model: dv.Adapter, task: dv.Task, seed: int, arms: list[str], heads: list[str], rows: int
) -> Iterator[Run]:
    shots, fits = task.sample(_SHOTS, seed), {}
    icl = dv.Prompted(dv.Template(), shots.labels, tuple(shots))
    test = fair_test(task, [icl], rows)
    settings: dict[str, Any] = {"default": {}, "budget": {"budget": _BUDGET}}
    settings |= {"aha": {"site": "aha"}, "heads": {"heads": heads}}
    for arm in arms:
        run: Run = {"arm": arm, "classification": bool(task.labels)}
        if arm != "icl":
            with timing_effects() as seconds:
                if arm == "noise":  # A run that resumes here has to fit its default again.
                    own = fits.get("default") or dv.fit(model, shots, seed=seed)
                    fits[arm] = fit_to_noise(model, own, seed + 1000)
                else:
                    fits[arm] = dv.fit(model, shots, seed=seed, **settings[arm])
            run |= {"fit_seconds": fits[arm].fit_seconds, "effects_seconds": seconds[-1]}
            run["positions"] = int(fits[arm].mask.count_nonzero())
            run["effects"] = effects_of(fits[arm]).double().round(decimals=6).tolist()
        if arm in ("aha", "heads"):
            run["circuit"] = heads
        (result,) = dv.evaluate_each(
            model, {arm: fits.get(arm, icl)}, test, stop_when_wrong=True
        ).values()
        correct = "".join(str(int(right)) for right in result.correct)
        yield run | {"correct": correct, "answers": result.predictions}


@contextmanager
def timing_effects() -> Iterator[list[float]]:
    seconds, original = [], pkgutil.resolve_name(_MEASURES_EFFECTS)

    def timed(*arguments: Any, **options: Any) -> Any:
        began, effects = time.perf_counter(), original(*arguments, **options)
        seconds.append(time.perf_counter() - began)
        return effects

    with mock.patch(_MEASURES_EFFECTS, timed):
        yield seconds


def circuit_for(circuits: list[Run], task: str, seed: int) -> list[str]:
    """The heads of the task's circuit at this seed, or else at the first seed that found one."""
    found = {run["seed"]: run["heads"] for run in circuits if run["task"] == task and run["heads"]}
    return found.get(seed, found[min(found)]) if found else []


def read(path: Path | None) -> list[Run]:
    return list(map(json.loads, path.read_text().splitlines())) if path and path.exists() else []


def report(runs: list[Run]) -> None:
    """Each measure by task, and its mean over the tasks with a 95% interval."""
    by_task: dict[str, dict[str, dict[int, Run]]] = defaultdict(lambda: defaultdict(dict))
    for run in runs:
        by_task[run["task"]][run["arm"]][run["seed"]] = run
    each = {task: measures(arms) for task, arms in by_task.items()}
    means = {t: {name: fmean(x) for name, x in one.items() if x} for t, one in each.items()}
    table = pd.DataFrame(means).T
    print(table.T.round(2).to_string())
    for name, column in table.items():
        mean, (low, high), _ = student(values := column.dropna().tolist())
        count = sum(len(one[name]) for one in each.values())
        print(f"{name}: {mean:.2f} [{low:.2f}, {high:.2f}] ({len(values)} tasks, {count} values)")


def measures(arms: dict[str, dict[int, Run]]) -> dict[str, list[float]]:
    """One task's values of each measure, from whichever of its runs are done."""
    default = arms["default"]

    def alike(pairs: Any) -> list[float]:
        return [correlation(*(torch.tensor(run["effects"]) for run in pair)) for pair in pairs]

    def minus_default(arm: str) -> list[float]:
        return [points(run) - points(default[seed]) for seed, run in arms[arm].items()]

    return {
        "correlation of effects between fits": alike(combinations(default.values(), 2)),
        "the same, at AHA": alike(combinations(arms["aha"].values(), 2)),
        "correlation with a fit to noise": alike(product(default.values(), arms["noise"].values())),
        "share of the six largest heads in the circuit": list(
            map(in_circuit, arms["aha"].values())
        ),
        "heads=circuit minus the default, on words (points)": minus_default("heads"),
        f"budget={_BUDGET} minus the default (points)": minus_default("budget"),
        "fit to noise minus the default (points)": minus_default("noise"),
        "default fit (%)": list(map(points, default.values())),
        "ICL (%)": list(map(points, arms["icl"].values())),
        "effects' share of a default fit's time (%)": [
            100 * run["effects_seconds"] / run["fit_seconds"] for run in default.values()
        ],
    }


def points(run: Run) -> float:
    return 100 * run["correct"].count("1") / len(run["correct"])


def in_circuit(run: Run) -> float:
    """A circuit of fewer than six heads can't score 1."""
    effects = torch.tensor(run["effects"])
    largest = effects.flatten().topk(_LARGEST).indices.tolist()
    return fmean(head_name(*divmod(n, effects.shape[1])) in run["circuit"] for n in largest)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.effects", description=__doc__)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tasks", nargs="+", default=[])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=100, help="test rows for each task")
    parser.add_argument("--circuits", type=Path, help="the JSON Lines of benchmarks.circuits find")
    parser.add_argument("--out", type=Path, required=True, help="JSON Lines, for one model")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.seeds and options.tasks:
        if {(x["model"], x["rows"]) for x in read(options.out)} - {(options.model, options.rows)}:
            parser.error(f"{options.out} holds runs with another --model or --rows.")
        if options.circuits and not options.circuits.exists():
            parser.error(f"There is no file {options.circuits}.")
        measure(options)
    report(read(options.out))


if __name__ == "__main__":
    main()
