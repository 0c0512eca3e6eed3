"""Shared maps, tested on tasks that they never saw."""

import argparse
import warnings
from collections import defaultdict
from collections.abc import Callable
from itertools import combinations
from statistics import fmean

import numpy as np
import torch

import dyvec_tl as dv
from benchmarks.tasks import UNSEEN_WORDS, load
from interp.studies.statistics import mean_interval

_SEEDS = (0, 1, 2)


def words(model: dv.Adapter, rows: int) -> None:
    """The shipped map against ICL, Function Vector, and itself with another task's latents."""
    shared, tasks = dv.load_map(model.name), list(map(load, UNSEEN_WORDS))
    effects = sum(_indirect_effects(model, load(name)) for name in shared.tasks)
    top = effects.flatten().topk(int(shared.mask.sum())).indices
    heads = [divmod(index, model.n_heads) for index in top.tolist()]
    their_mask = torch.zeros(effects.numel()).index_fill(0, top, 1).view_as(effects)

    def methods(number: int, seed: int) -> dict[str, dv.Method]:
        shots = tasks[number].sample(8, seed)
        vector = shared.vector(model, shots)
        other = shared.vector(model, tasks[(number + 2 + seed) % len(tasks)].sample(8, seed))
        function_vector = dv.baselines.function_vector(model, shots, heads=heads)
        return {
            "map": vector,
            "without answer latents": vector.replace(steer="prompt"),
            "icl": dv.baselines.icl(model, shots),
            "another task's latents": vector.replace(
                latents=other.latents, answer_latents=other.answer_latents
            ),
            "fv, at the layer that the shots choose": function_vector,
            "fv's heads, added in place": vector.replace(mask=their_mask),
        }

    _report(model, tasks, methods, rows)


def stability(model: dv.Adapter, fits: int) -> None:
    """The overlap of the shipped map and fits on other seeds, shots and rows."""
    shipped = dv.load_map(model.name)
    tasks = list(map(load, shipped.tasks))
    masks = [
        shipped.mask,
        *(
            dv.fit_map(model, tasks, seed=n, folds=0, answer_latents=True).mask
            for n in range(1, fits)
        ),
    ]
    overlaps = [float(a.minimum(b).sum() / a.maximum(b).sum()) for a, b in combinations(masks, 2)]
    print(f"Jaccard overlap: {fmean(overlaps):.2f}, from pairs of {np.round(overlaps, 2)}")


def _indirect_effects(model: dv.Adapter, task: dv.Task) -> torch.Tensor:
    shots = task.sample(8, seed=0)
    means = dv.extract_latents(model, shots, "aha").mean(0)
    return dv.baselines.indirect_effects(model, shots, means).cpu()


def _report(
    model: dv.Adapter,
    tasks: list[dv.Task],
    methods: Callable[[int, int], dict[str, dv.Method]],
    rows: int,
) -> None:
    results = defaultdict(lambda: [[] for _ in tasks])
    for number, task in enumerate(tasks):
        for seed in _SEEDS:
            cell = dv.evaluate_each(
                model, methods(number, seed), task.test[:rows], stop_when_wrong=True
            )
            for name, result in cell.items():
                results[name][number].append(result)
    print("tasks:", ", ".join(task.name for task in tasks))
    for measure in ("correct",) if tasks[0].labels else ("first_token_correct", "correct"):
        print("whole answers" if measure == "correct" else "first tokens")
        scores = {
            name: [100 * np.array([getattr(r, measure) for r in seeds], float) for seeds in by_task]
            for name, by_task in results.items()
        }
        for name, by_task in scores.items():
            gaps = [
                (ours - theirs) / 100 for ours, theirs in zip(scores["map"], by_task, strict=True)
            ]
            gap, low, high = (100 * value for value in mean_interval(gaps))
            means = [task.mean() for task in by_task]
            less = (
                "" if name == "map" else f"; the map minus it {gap:+.1f} [{low:+.1f}, {high:+.1f}]"
            )
            print(f"  {name}: {fmean(means):.1f}{less}; by task {np.round(means, 1)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.maps", description=__doc__)
    parser.add_argument("test", choices=("words", "stability"))
    parser.add_argument("--model", default="gpt2", help="one that a map ships for")
    parser.add_argument("--rows", type=int, default=50, help="test rows a task")
    parser.add_argument("--fits", type=int, default=3, help="maps to compare, for stability")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    size = options.fits if options.test == "stability" else options.rows
    globals()[options.test](dv.adapt(dv.load_model(options.model)), size)


if __name__ == "__main__":
    main()
