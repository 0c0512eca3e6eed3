"""Accuracy of a few fits side by side. It resumes from its file.

``methods`` and ``chat`` score the last test rows. The others choose defaults, so they score rows
held out of ``train``. All use other seeds than the studies.
"""

import argparse
import json
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

import dyvec_tl as dv
from benchmarks import tasks as named
from benchmarks.timing import peak_gigabytes
from dyvec_tl.methods.display import pooled
from interp.studies.statistics import mean_interval

Fits = dict[str, Callable[[], dv.Method]]
"""The others are compared with the first."""

# For demo-json, this was the best of four wordings on training rows.
_INSTRUCTIONS = {
    "demo-json": "Convert the sentence to JSON with the keys name, age, job and city.",
    "demo-quiz": "Answer the question with only the letter of the right option.",
}
_MORE_ROWS, _BUDGET, _HEADS = 256, 0.05, 8
_TABLE_14 = [(alpha, beta) for alpha in (0, 1) for beta in (1, 2, 4)]
_FOR_CLASSES = ("calibrated-icl", "random-mask")


def defaults(model: object, task: dv.Task, shots: dv.Shots, seed: int) -> Fits:
    """The default fit, and its neighbours in each setting that was tuned."""
    config, heads = dv.FitConfig.resolve(model, shots, seed=seed), dv.adapt(model).n_heads
    fit = partial(dv.fit, model, shots, seed=seed)

    def varied(**changes: object) -> Callable[[], dv.DyVec]:
        return partial(fit, config=config.replace(**changes))

    return {
        "default": fit,
        "icl": partial(dv.baselines.icl, model, shots),
        "soft": partial(fit, site="aha", search="soft"),
        "cross-entropy": partial(fit, objective="ce"),
        "six-strategies": partial(fit, strategies=_TABLE_14),
        **{f"segments-{n}H": varied(segments=n * heads) for n in (1, 8, 64)},
        **{f"rate-{rate}": varied(warm_up_rate=rate) for rate in (0.5, 1.5)},
        "twice-the-steps": varied(steps=2 * config.search.steps),
        "twice-the-queries": varied(sampled_queries=2 * config.objective.sampled_queries),
        "answer-latents": partial(fit, answer_latents=not config.answer_latents),
        "free": partial(dv.baselines.free_vector, model, shots, seed=seed),
    }


def sparse(model: object, task: dv.Task, shots: dv.Shots, seed: int) -> Fits:
    """Sparse fits, and each again with one of their defaults put back to a dense fit's.

    The heads of largest effect in a dense fit at AHA stand in for the task's circuit.
    """
    fit, n_heads = partial(dv.fit, model, shots, seed=seed), dv.adapt(model).n_heads

    @cache
    def largest() -> list[tuple[int, int]]:
        effects = pooled(fit(site="aha").effects, n_heads, "sum").flatten()
        return [divmod(number, n_heads) for number in effects.topk(_HEADS).indices.tolist()]

    def varied(kind: str, **changes: object) -> dv.DyVec:
        given = {"heads": largest()} if kind == "heads" else {"budget": _BUDGET}
        config = dv.FitConfig.resolve(model, shots, seed=seed, **given)
        return fit(config=config.replace(**changes))

    dense = dv.FitConfig.resolve(model, shots)
    neighbours: dict[str, dict] = {
        "": {},
        "-weak": {"strategies": dense.strategies},
        "-copies": {"skip_copies": False},
        "-held-out": {"selection": dense.selection},
    }
    fits: Fits = {"default": fit, "nine-whole-heads": partial(fit, site="aha", budget=9)}
    for kind, (suffix, changes) in product(("budget", "heads"), neighbours.items()):
        fits[kind + suffix] = partial(varied, kind, **changes)
    return fits


def baselines(model: object, task: dv.Task, shots: dv.Shots, seed: int) -> Fits:
    lora = partial(dv.baselines.lora, model, shots, seed=seed)
    probe = partial(dv.baselines.probe, model, shots)
    mtv = partial(dv.baselines.multimodal_task_vector, model, shots, steps=150, seed=seed)
    return {
        **{f"lora-{rate}": partial(lora, rate=rate, epochs=10) for rate in (0.001, 0.003, 0.01)},
        **{f"lora-{r}-30": partial(lora, rate=r, epochs=30) for r in (0.0001, 0.0003, 0.001)},
        **{f"probe-{p}": partial(probe, penalty=p) for p in (1, 0.0001, 0.01, 100)},
        "mtv": partial(mtv, among_labels=False),
        "mtv-among-labels": mtv,
    }


def methods(model: object, task: dv.Task, shots: dv.Shots, seed: int) -> Fits:
    """The default fit against the baselines, from the shots alone and with more rows."""
    fit = partial(dv.fit, model, shots, seed=seed)
    default, others = cache(fit), task.besides(shots)
    rows = others.sample(min(_MORE_ROWS, len(others.train)), seed)
    return {
        "icl": partial(dv.baselines.icl, model, shots),
        "default": default,
        "tv": partial(dv.baselines.task_vector, model, shots),
        "fv": partial(dv.baselines.function_vector, model, shots, seed=seed),
        "free": partial(dv.baselines.free_vector, model, shots, seed=seed),
        "default-256": partial(fit, train=rows),
        "free-256": partial(dv.baselines.free_vector, model, shots, train=rows, seed=seed),
        "lora-256": partial(
            dv.baselines.lora, model, dv.Shots([*shots, *rows], task.labels), epochs=2, seed=seed
        ),
        "calibrated-icl": partial(dv.baselines.calibrated_icl, model, shots),
        "random-mask": lambda: dv.baselines.random_mask(default(), seed=seed),
    }


def chat(model: object, task: dv.Task, shots: dv.Shots, seed: int) -> Fits:
    """The default fit in a chat, against ICL and the instruction in either of its places."""
    template, words = dv.Template.turns(multiline=True), _INSTRUCTIONS[task.name]
    in_turn = replace(template, format=words + "\n\n{input}{output}")
    fit = partial(dv.fit, model, shots, template=template, seed=seed)
    return {
        "icl": partial(dv.baselines.icl, model, shots, template=template),
        "default": fit,
        "instruction": partial(dv.baselines.instruction, model, shots, words, template=template),
        "instruction-in-turn": partial(dv.baselines.zero_shot, model, shots, template=in_turn),
    }


# Each one's fits, its first seed, and whether it may see test rows.
_EXPERIMENTS = {
    "defaults": (defaults, 100, False),
    "baselines": (baselines, 100, False),
    "sparse": (sparse, 100, False),
    "methods": (methods, 200, True),
    "chat": (chat, 200, True),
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
            wanted = [a for a in wanted if task.labels or a not in _FOR_CLASSES]
            made = {}
            for arm in wanted:
                try:
                    made[arm] = fits[arm]()
                except dv.NotApplicableError as error:
                    print(f"{task.name}, seed {seed}, {arm}: {error}")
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
    for kind, chosen in (kinds | {"all": cells["arm"].notna()}).items():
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
