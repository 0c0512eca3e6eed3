"""How small, faithful and stable circuits and their writers are.

``find`` resumes from its file, and with ``--seeds 0`` it only reports. Its tasks are named tasks,
``TASK@RIVAL``, or the pairs of system messages in ``PAIRS``. ``time`` needs an idle machine.
"""

import argparse
import json
import random
import time
import warnings
from itertools import combinations, product
from pathlib import Path
from statistics import fmean, median

import pandas as pd

import dyvec_tl as dv
import interp
from benchmarks import release, tasks
from benchmarks.timing import peak_gigabytes
from dyvec_tl.evaluation.intervals import student

_INTO = "Translate the user's {} into {}."
PAIRS = {
    "pirate-lawyer": ("demo-sentiment", "You are a pirate.", "You are a lawyer."),
    "french-german": (
        "demo-sentiment",
        *(_INTO.format("message", x) for x in ("French", "German")),
    ),
    "apology-question": ("demo-sentiment", "Reply with an apology.", "Reply with a question."),
    "poem-python": (
        "demo-sentiment",
        "You are a poet. Reply with a poem.",
        "You are a programmer. Reply with Python code.",
    ),
    "currency-capital": (
        "country-capital",
        "Give the currency of the country that the user names.",
        "Give the capital of the country that the user names.",
    ),
    "opposite-german": (
        "present-past",
        "Give the opposite of the user's word.",
        _INTO.format("word", "German"),
    ),
}
"""Model-written system messages, and the task whose last test inputs they are asked about."""

_INPUTS, _SIDES = 36, ("task", "rival")
_HEAD_ARMS = ("chosen heads", "next heads", "other heads", "answer tokens only")
_WRITER_ARMS = ("chosen writers", "other components")
_WRITER_ARMS += tuple(f"writers, read by the {whose} heads" for whose in ("chosen", "other"))


def find(options: argparse.Namespace) -> None:
    options.out.touch()
    runs = list(map(json.loads, options.out.read_text().splitlines()))
    done = {(run["task"], run["seed"]) for run in runs}
    wanted = [(x, n) for n, x in product(range(options.seeds), options.tasks) if (x, n) not in done]
    model = dv.adapt(dv.load_model(options.model, dtype=options.dtype)) if wanted else None
    for name, seed in wanted:
        began = time.perf_counter()
        found = _circuit(model, name, seed=seed, writers=seed < options.writer_seeds)
        run = {"task": name, "seed": seed, "heads": found.heads, "finding": found.finding}
        run |= {"seconds": time.perf_counter() - began, "gigabytes": peak_gigabytes()}
        run["all heads"] = len(found.table)
        run["evidence"] = found.evidence.set_index("arm").to_dict("index")
        if found.writers is not None:
            run["writers"] = found.writers.loc[found.writers["chosen"], "name"].tolist()
            run |= {"all components": len(found.writers), "writers finding": found.writers_finding}
        runs.append(run)
        with options.out.open("a") as file:
            print(json.dumps(run), file=file)
    report(runs)


def _circuit(model: dv.Adapter, name: str, **how: object) -> interp.Circuit:
    if name in PAIRS:
        source, *messages = PAIRS[name]
        own, rival = map(dv.Template.turns, messages)
        inputs = [row.input for row in tasks.load(source).test[-_INPUTS:]]
        return interp.circuit(model, inputs, template=own, rival=rival, **how)
    task, _, rival = name.partition("@")
    return interp.circuit(model, tasks.load(task), rival=rival or None, **how)


def report(runs: list[dict]) -> None:
    for run in runs:
        for text in [*[run["finding"]] * (not run["heads"]), run.get("writers finding")]:
            if text:
                print(f"{run['task']}, seed {run['seed']}: {text}")
    table = pd.DataFrame(map(_measures, runs), [run["task"] for run in runs])
    by_task = table.groupby(level=0, sort=False).mean()
    for task in by_task.index:
        sets = [set(run["heads"]) for run in runs if run["task"] == task and run["heads"]]
        overlaps = [len(a & b) / len(a | b) for a, b in combinations(sets, 2)]
        by_task.loc[task, "Jaccard overlap between seeds"] = fmean(overlaps or [float("nan")])
    print(by_task.T.round(2).to_string())
    for name, values in by_task.items():
        if values := values.dropna().tolist():
            mean, (low, high), _ = student(values)
            print(f"Over {len(values)} tasks, {name}: {mean:.2f} [{low:.2f}, {high:.2f}]")
    counts = pd.Series([head for run in runs for head in run["heads"]]).value_counts()
    print(f"{sum(bool(run['heads']) for run in runs)} circuits in {len(runs)} runs")
    print("The commonest heads:", counts[:8].to_dict())


def _measures(run: dict) -> dict[str, float]:
    """Writers count wherever every gate together does the task, confirmed or not."""
    arms, found = run["evidence"], {cost: run[cost] for cost in ("seconds", "gigabytes")}

    def accuracy(arm: str, side: str = "task") -> float:
        return 100 * arms[arm][f"{side}_accuracy"]

    def shares(names: tuple[str, ...]) -> dict[str, float]:
        pairs = product((name for name in names if name in arms), _SIDES)
        return {f"gap closed, {arm}, {side}": arms[arm][f"{side}_recovered"] for arm, side in pairs}

    if run["heads"]:
        found["per cent of the heads"] = 100 * len(run["heads"]) / run["all heads"]
        found["ICL"] = accuracy("ICL")
        for side in _SIDES:
            found[f"minus ICL, {side}"] = accuracy("chosen heads", side) - accuracy("ICL", side)
        found |= shares(_HEAD_ARMS)
    if run.get("writers"):
        found["per cent of the components"] = 100 * len(run["writers"]) / run["all components"]
    if "chosen writers" in arms:
        found["writers minus ICL, task"] = accuracy("chosen writers") - accuracy("ICL")
    return found | shares(_WRITER_ARMS)


def timing(options: argparse.Namespace) -> None:
    """The whole call with its page, today and in the last release."""
    with release.workers(options.model) as pair:
        for task in options.tasks:
            _, new = release.race(pair, f"a circuit for {task}", options.rounds, "circuit", task)
            print(f"  peak memory: {median(run['peak'] for run in new) / 1e6:.2g} GB")


def flips(options: argparse.Namespace) -> None:
    """How often the one demonstration with a wrong label has the lowest mean effect on 8 rows."""
    model = dv.load_model(options.model)
    for task in map(tasks.load, options.tasks):
        ranks = []
        for seed in range(options.seeds):
            rng, shots = random.Random(seed), list(task.sample(8, seed))
            rows, flipped = task.besides(shots).sample(8, seed), rng.randrange(len(shots))
            text, label = shots[flipped]
            shots[flipped] = text, rng.choice([x for x in task.labels if x != label])
            table = interp.influence(model, dv.Shots(shots, task.labels), rows)
            ranks.append(table.groupby("demonstration")["effect"].mean().rank()[flipped])
        lowest = f"the lowest effect in {ranks.count(1)} of {len(ranks)} prompts"
        print(f"{task.name}: {lowest}, and a mean rank of {fmean(ranks):.1f} of 8")


def main() -> None:
    jobs = {"find": find, "time": timing, "flips": flips}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.circuits", description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--dtype", default="float32", help="for find")
    parser.add_argument("--tasks", nargs="+", default=list(PAIRS), help="default: all the pairs")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--writer-seeds", type=int, default=0, help="how many seeds find writers")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--out", type=Path, help="JSON Lines, for find on one model")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    jobs[options.job](options)


if __name__ == "__main__":
    main()
