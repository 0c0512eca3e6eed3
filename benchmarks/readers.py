"""Learn a map of reading heads, time it, and compare its heads with others."""

import argparse
import resource
import warnings
from itertools import combinations

import torch

import dyvec_tl as dv
import interp
from benchmarks import tasks
from benchmarks.timing import interleave, report


def learn(model: dv.Adapter, options: argparse.Namespace) -> None:
    """The shipped maps' recipe."""
    given = [t.besides(t.train[-tasks.HELD_OUT :]) for t in map(tasks.load, tasks.GROUPS["seen"])]
    found = dv.fit_map(
        model,
        given,
        kind="readers",
        budget=0.2,
        folds=0,
        template=dv.Template(instruction=options.instruction),
        **{name: vars(options)[name] for name in ("rest", "seed", "steps", "draws", "rows")},
    )
    found.save(options.maps[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{found.fit_seconds / 60:.1f} minutes on {torch.get_num_threads()} threads, {peak:.1f} GB"
    )


def overlap(model: dv.Adapter, options: argparse.Namespace) -> None:
    """The Jaccard overlap of the shipped map and each of the others."""
    maps = [dv.load_map(name, kind="readers") for name in (model.name, *options.maps)]
    for pair in combinations(maps, 2):
        print(interp.overlap(pair)[["overlap", "chance_within_layers"]].round(2).to_string())


def kinds(model: dv.Adapter, options: argparse.Namespace) -> None:
    """Whether the reading heads are the vector map's heads, or induction heads."""
    table = interp.compare_heads(
        model, dv.load_map(model.name, kind="readers"), dv.load_map(model.name)
    )
    print(table.round(3).to_string())


def speed(model: dv.Adapter, options: argparse.Namespace) -> None:
    """The time to score rows, over ICL's with its demonstrations cached."""
    readers = dv.load_map(model.name, kind="readers")
    for task in map(tasks.load, ("singular-plural", "sst2")):
        shots, rows = task.sample(8), task.test[:40]
        methods = {rest: readers.masked_icl(model, shots, rest=rest) for rest in ("hidden", "mean")}
        methods["icl"] = dv.baselines.icl(model, shots)
        jobs = {
            name: lambda m=method, rows=rows: dv.evaluate(model, m, rows)
            for name, method in methods.items()
        }
        interleave(jobs, 1)  # The self-checks run once for a model.
        seconds = interleave(jobs, 3)
        for rest in ("hidden", "mean"):
            report(f"{task.name}, rest={rest}, over ICL's time", seconds[rest], seconds["icl"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.readers", description=__doc__)
    parser.add_argument("job", choices=("learn", "overlap", "kinds", "speed"))
    parser.add_argument("maps", nargs="*", help="the file to write, or the maps to compare")
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--rest", default="mean")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--instruction", default="", help="for a model that needs it as a sink")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--draws", type=int, default=4)
    parser.add_argument("--rows", type=int, default=48)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    globals()[options.job](dv.adapt(dv.load_model(options.model)), options)


if __name__ == "__main__":
    main()
