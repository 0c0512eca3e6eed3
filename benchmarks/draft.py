"""What draft scoring costs in accuracy, on rows held out of ``train``. It resumes from its file."""

import argparse
import json
import warnings
from pathlib import Path

import pandas as pd
from scipy import stats

import dyvec_tl as dv

_TASKS = ["sst2", "trec6", "present-past", "sarcasm", "nhsd", "capitalize"]
_FIRST_SEED = 100  # The studies use seeds from 0.


def run_cell(model: object, name: str, seed: int, rows: int) -> dict[str, object]:
    task = dv.load_task(name)
    shots = task.sample(8, seed)
    held_out = [row for row in reversed(task.train) if row not in shots][:rows]
    vectors = {p: dv.fit(model, shots, seed=seed, precision=p) for p in ("exact", "draft")}
    results = dv.evaluate_each(model, vectors, held_out, stop_when_wrong=True)
    kind = "classification" if task.labels else "words"
    return {"task": name, "seed": seed, "kind": kind} | {p: r.accuracy for p, r in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.draft", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a JSON Lines file")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tasks", nargs="+", default=_TASKS)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--rows", type=int, default=100)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    options.out.touch()
    cells = list(map(json.loads, options.out.read_text().splitlines()))
    done, model = {(cell["task"], cell["seed"]) for cell in cells}, dv.load_model(options.model)
    for seed in range(_FIRST_SEED, _FIRST_SEED + options.seeds):
        for name in (name for name in options.tasks if (name, seed) not in done):
            cells.append(run_cell(model, name, seed, options.rows))
            with options.out.open("a") as file:
                print(json.dumps(cells[-1]), file=file)
    table = pd.DataFrame(cells)
    for kind, group in [*table.groupby("kind"), ("all", table)]:
        gain = 100 * (group["draft"] - group["exact"])
        low, high = stats.ttest_1samp(gain, 0).confidence_interval()
        print(
            f"{kind}, {len(group)} cells: exact {100 * group['exact'].mean():.1f}, "
            f"draft less exact {gain.mean():+.1f} [{low:+.1f}, {high:+.1f}]"
        )


if __name__ == "__main__":
    main()
