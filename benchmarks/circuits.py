"""How small, faithful and stable circuits are.

``find`` resumes from its file. ``TASK@RIVAL`` names a rival. ``time`` needs an idle machine.
"""

import argparse
import json
import random
import resource
import shutil
import time
import warnings
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from statistics import fmean
from unittest import mock

import pandas as pd

import dyvec_tl as dv
import interp
from benchmarks import tasks
from dyvec_tl.evaluation.intervals import student
from interp.circuits import finding

_ROLES = ("input", "answer", "format")


def find(model: dv.Adapter, options: argparse.Namespace) -> None:
    options.out.touch()
    runs = list(map(json.loads, options.out.read_text().splitlines()))
    vectors = None
    with suppress(ValueError):  # Only some models have a map for vectors.
        vectors = dv.load_map(model.name).heads
    for seed in range(options.seeds):
        for name in options.tasks:
            if any((run["task"], run["seed"]) == (name, seed) for run in runs):
                continue
            task, _, rival = name.partition("@")
            found = interp.circuit(model, tasks.load(task), rival=rival or None, seed=seed)
            run = {"task": name, "seed": seed, "heads": found.heads, "finding": found.finding}
            run["evidence"] = found.evidence.set_index("arm").to_dict("index")
            if found.heads:
                kinds = interp.compare_heads(model, found, vectors).set_index("kind")
                run["kinds"] = kinds[["shared", "chance"]].to_dict("index")
            runs.append(run)
            with options.out.open("a") as file:
                print(json.dumps(run), file=file)
    report(runs, model.n_layers * model.n_heads)


def report(runs: list[dict], total: int) -> None:
    for run in (run for run in runs if not run["heads"]):
        print(f"{run['task']}, seed {run['seed']}: {run['finding']}")
    found = [run for run in runs if run["heads"]]
    table = pd.DataFrame(_measures(run, total) for run in found)
    table["task"] = [run["task"] for run in found]
    by_task = table.groupby("task").mean()
    for task in by_task.index:
        sets = [set(run["heads"]) for run in found if run["task"] == task]
        overlaps = [len(a & b) / len(a | b) for a, b in combinations(sets, 2)]
        by_task.loc[task, ["circuits", "Jaccard"]] = len(sets), fmean(overlaps or [float("nan")])
    print(by_task.T.round(2).to_string(), f"{len(found)} circuits in {len(runs)} runs", sep="\n")
    for name, values in by_task.items():
        if len(values := values.dropna().tolist()):
            mean, (low, high), _ = student(values)
            print(f"Over {len(values)} tasks, {name}: {mean:.2f} [{low:.2f}, {high:.2f}]")
    counts = pd.Series([head for run in found for head in run["heads"]]).value_counts()
    print("The commonest heads:", counts[:8].to_dict())


def _measures(run: dict, total: int) -> dict[str, float]:
    """The gap runs from no heads to ICL, and is summed over both directions."""

    def score(arm: str, sides: tuple[str, ...] = ("task", "rival")) -> float:
        return 100 * sum(run["evidence"][arm][f"{side}_accuracy"] for side in sides)

    size, gap = len(run["heads"]), score("ICL") - score("no heads")
    measures = {"per cent of the heads": 100 * size / total, "ICL": score("ICL", ("task",))}
    for side in ("task", "rival"):
        measures[f"minus ICL, {side}"] = score("chosen heads", (side,)) - score("ICL", (side,))
    for arm in ("chosen heads", "other heads", *(f"{role} tokens only" for role in _ROLES)):
        measures[f"share of the gap, {arm}"] = (score(arm) - score("no heads")) / gap
    for kind, counts in run["kinds"].items():
        measures |= {f"{kind}, {name}": count / size for name, count in counts.items()}
    return measures


def timing(model: dv.Adapter, options: argparse.Namespace) -> None:
    rank_heads = finding.rank_heads

    def timed(*arguments: object) -> object:
        began, scores = time.perf_counter(), rank_heads(*arguments)
        print(f"  ranking: {time.perf_counter() - began:.0f} s")
        return scores

    for task in map(tasks.load, options.tasks):
        print(task.name)
        with mock.patch.object(finding, "rank_heads", timed):
            start = time.perf_counter()
            interp.circuit(model, task).to_html()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"  the whole call: {time.perf_counter() - start:.0f} s, {peak:.1f} GB")


def flips(model: dv.Adapter, options: argparse.Namespace) -> None:
    """How often the one demonstration with a wrong label has the lowest mean effect on 8 rows."""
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


def picture(model: dv.Adapter, options: argparse.Namespace) -> None:
    """The page for the first task, as the README shows it. It needs Chromium."""
    from playwright.sync_api import sync_playwright

    found = interp.circuit(model, tasks.load(options.tasks[0]))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1180, "height": 630})
        page.set_content(found.to_html())
        page.screenshot(path=options.out)


def main() -> None:
    jobs = {"find": find, "time": timing, "flips": flips, "picture": picture}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.circuits", description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--tasks", nargs="+", required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, help="JSON Lines for find on one model, or a PNG")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    jobs[options.job](dv.adapt(dv.load_model(options.model)), options)


if __name__ == "__main__":
    main()
