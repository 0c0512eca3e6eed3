"""Whether bfloat16 changes a model's back end, a fit's accuracy or a knockout map's ranking."""

import argparse
import warnings
from itertools import product

import numpy as np
import pandas as pd
import torch

import dyvec_tl as dv
import interp
from benchmarks import tasks
from interp.studies.statistics import mean_interval

_TASKS, _SEEDS, _ROWS = ("singular-plural", "trec6"), (200, 201, 202), 100


def backends(name: str) -> None:
    model, shots = dv.load_model(name, dtype=torch.bfloat16), tasks.load(_TASKS[0]).sample(4)
    latents = dv.extract_latents(model, shots, "aha", store=False).mean(0)
    print(f"{name} in bfloat16: {dv.MaskScorer(model, shots, latents, 'aha').backend}")


def accuracy(name: str) -> None:
    """``recipe="best"``, fitted and scored wholly in each dtype."""
    models = [dv.load_model(name, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    right = {}
    for task in map(tasks.load, _TASKS):
        rows, found = task.test[-_ROWS:], []
        for model, seed in product(models, _SEEDS):
            vector = dv.fit(model, task.sample(8, seed), recipe="best", seed=seed, store=False)
            found.append(dv.evaluate(model, vector, rows).correct)
        right[task.name] = full, half = 100 * np.reshape(found, (2, len(_SEEDS), -1))
        print(f"{task.name}: float32 {full.mean():.1f}, bfloat16 {half.mean():.1f}", flush=True)
    gap = mean_interval([(half - full) / 100 for full, half in right.values()])
    print("bfloat16 minus float32: {:+.1f} [{:+.1f}, {:+.1f}]".format(*100 * np.array(gap)))


def knockouts(name: str) -> None:
    """The shipped map's vector, extracted and knocked out wholly in each dtype."""
    models = [dv.load_model(name, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    shared = dv.load_map(name)
    for task in map(tasks.load, ("singular-plural", "choose_first_of_3", "english-french")):
        vectors = [shared.vector(model, task.sample(8), store=False) for model in models]
        changes = pd.DataFrame(
            interp.knockout_map(model, vector, task.test[:30])[shared.mask > 0].numpy()
            for model, vector in zip(models, vectors, strict=True)
        ).T
        ranks, error = changes.rank(ascending=False), (changes[0] - changes[1]).abs().max()
        print(
            f"{task.name}: Spearman {ranks[0].corr(ranks[1]):.3f} over {len(ranks)} heads, "
            f"{(ranks <= 5).all(axis=1).sum()} of the top 5 shared, largest error {error:.3f} nats "
            f"beside a largest effect of {changes[0].max():.3f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("job", choices=("backends", "accuracy", "knockouts"))
    parser.add_argument("models", nargs="+")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in options.models:
        globals()[options.job](name)


if __name__ == "__main__":
    main()
