"""Accuracy of a few fits side by side. It resumes from its file.

``methods`` scores the last test rows. The others are about defaults, so they score rows held out of
``train``. All use other seeds than the studies.
"""

import argparse
import json
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import dyvec_tl as dv
from benchmarks import neighbours
from benchmarks import tasks as named
from benchmarks.neighbours import Fits
from benchmarks.timing import peak_gigabytes
from interp.studies.statistics import mean_interval


def methods(model: object, task: dv.Task, shots: dv.Shots, seed: int) -> Fits:
    """The default fit against ICL."""
    fits: Fits = {
        "icl": partial(dv.baselines.icl, model, shots),
        "default": partial(dv.fit, model, shots, seed=seed),
    }
    if task.labels:
        fits["calibrated-icl"] = partial(dv.baselines.calibrated_icl, model, shots)
    return fits


# Each one's fits, its first seed, and whether it may see test rows.
_EXPERIMENTS = {
    "defaults": (neighbours.dense, 100, False),
    "more-rows": (neighbours.more_rows, 100, False),
    "sparse": (neighbours.sparse, 100, False),
    "baselines": (neighbours.baselines, 100, False),
    "methods": (methods, 200, True),
}


def run(options: argparse.Namespace, done: set[tuple[str, int, str]]) -> None:
    fits_of, first_seed, is_test = _EXPERIMENTS[options.experiment]
    model = dv.load_model(options.model, dtype=options.dtype)
    names = [name for given in options.tasks for name in named.GROUPS.get(given, [given])]
    for seed in range(first_seed, first_seed + options.seeds):
        for task in map(named.load, names):
            # The same rows for every seed, which the interval over rows relies on.
            rows = (task.test if is_test else task.train[len(task.train) // 2 :])[-options.rows :]
            seen = task.besides(rows)
            fits = fits_of(model, seen, seen.sample(8, seed), seed)
            wanted = [a for a in options.arms or fits if (task.name, seed, a) not in done]
            made = {arm: fits[arm]() for arm in wanted if arm in fits}
            score = "json" if task.name == "demo-json" else "accuracy"
            results = dv.evaluate_each(model, made, rows, stop_when_wrong=True, score=score)
            cell = {"task": task.name, "seed": seed, "classification": bool(task.labels)}
            with options.out.open("a") as file:
                for arm, result in results.items():
                    correct = "".join(str(int(right)) for right in result.scores[score])
                    record = {"arm": arm, "correct": correct, "answers": result.predictions}
                    record |= {"balanced": result.balanced_accuracy, "collapsed": result.collapsed}
                    record |= _facts(made[arm])
                    print(json.dumps(cell | record), file=file, flush=True)


def _facts(method: dv.Method) -> dict:
    if not isinstance(method, dv.DyVec):
        return {}
    strategy, size = [method.alpha, method.beta], float(method.mask.sum())
    found = {"loss": method.search.get("score"), "seconds": method.fit_seconds}
    return found | {"strategy": strategy, "size": size, "gigabytes": peak_gigabytes()}


def report(cells: pd.DataFrame, against: str) -> None:
    """Each arm beside ``against``, on the cells that both have."""
    base = cells.loc[cells["arm"] == against, ["task", "seed", "correct"]]
    cells = cells.merge(base, on=["task", "seed"], suffixes=("", "_against"))
    kinds = {"classification": cells["classification"], "words": ~cells["classification"]}
    for kind, chosen in kinds.items():
        for arm, group in cells[chosen].groupby("arm", sort=False):
            tasks = dict(list(group.groupby("task")))
            own = {task: _digits(part["correct"]) for task, part in tasks.items()}
            gaps = [own[task] - _digits(part["correct_against"]) for task, part in tasks.items()]
            gap, low, high = (100 * value for value in mean_interval(gaps))
            means = {task: 100 * float(scores.mean()) for task, scores in own.items()}
            parts = [
                f"{kind}, {arm}, {len(group)} cells: {np.mean([*means.values()]):.1f}",
                f"minus {against} {gap:+.1f} [{low:+.1f}, {high:+.1f}]",
                ", ".join(f"{task} {mean:.1f}" for task, mean in means.items()),
            ]
            if kind == "classification" and "balanced" in group:
                balanced = 100 * group.groupby("task")["balanced"].mean().mean()
                parts.append(f"balanced {balanced:.1f}, {group['collapsed'].count()} collapsed")
            if "seconds" in group and group["seconds"].notna().all():
                parts.append(f"{group['seconds'].mean():.0f} s a fit")
                parts.append(f"at most {group['gigabytes'].max():.1f} GB")
            print("; ".join(parts))


def _digits(texts: list[str]) -> np.ndarray:
    return np.array([list(map(int, text)) for text in texts], float)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("experiment", choices=_EXPERIMENTS)
    parser.add_argument("--out", type=Path, required=True, help="JSON Lines, for one model")
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tasks", nargs="+", required=True, help="or groups, as in tasks.py")
    parser.add_argument("--arms", nargs="+", help="default: all")
    parser.add_argument("--against", nargs="+", help="default: the first arm")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=100)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.touch()

    def read() -> list[dict]:
        return list(map(json.loads, options.out.read_text().splitlines()))

    run(options, {(cell["task"], cell["seed"], cell["arm"]) for cell in read()})
    cells = pd.DataFrame(read())
    for against in options.against or cells["arm"][:1]:
        report(cells, against)


if __name__ == "__main__":
    main()
