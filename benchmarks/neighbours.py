"""Fits that each undo one default, to check the reason that the docs give for it."""

from collections.abc import Callable
from functools import cache, partial

import dyvec_tl as dv
from dyvec_tl.methods.display import pooled
from dyvec_tl.search.defaults import TABLE_14, Kind, as_search

Fits = dict[str, Callable[[], dv.Method]]
"""The others are compared with the first."""

_MORE_ROWS, _BUDGET, _HEADS = 64, 0.05, 8


def dense(model: object, task: dv.Task, shots: dv.Shots, seed: int) -> Fits:
    """The default fit, and its neighbours in the settings that apply to this kind of task."""
    fit, heads = partial(dv.fit, model, shots, seed=seed), dv.adapt(model).n_heads
    config = dv.FitConfig.resolve(model, shots, seed=seed)

    def varied(**changes: object) -> Callable[[], dv.DyVec]:
        return partial(fit, config=config.replace(**changes))

    sampling = as_search("reinforce", Kind(bool(shots.labels), has_gradient=False))
    fits: Fits = {
        "default": fit,
        "cross-entropy": partial(fit, objective="ce"),
        "H-segments": varied(segments=heads),
        "six-strategies": varied(strategies=TABLE_14),
        "other-strength": varied(strategies=[(a, 3 - beta) for a, beta in config.strategies]),
        "no-warm-up": partial(fit, search=sampling),
    }
    if shots.labels:
        return fits | {
            "no-warm-up-16H": partial(fit, search=sampling, segments=config.segments),
            "no-rescue": varied(rescue=False),
        }
    return fits | {
        "kl-alone": varied(loss="kl"),
        "first-token": varied(whole_answers=False),
        "no-warm-up-bare": partial(fit, search=dv.search.Reinforce()),
        "every-rotation": varied(leave_one_out=False),
        "loss-selects": varied(selection="loss"),
        "no-queries": varied(sampled_queries=0, selection="loss"),
        "skip-copies": varied(skip_copies=True),
        "answer-latents": varied(answer_latents=not config.answer_latents),
    }


def more_rows(model: object, task: dv.Task, shots: dv.Shots, seed: int) -> Fits:
    """With labelled rows, open answers are fitted to those and not to ICL."""
    rows = task.besides(shots).sample(_MORE_ROWS, seed)
    config = dv.FitConfig.resolve(model, shots, train=rows, seed=seed)
    fit = partial(dv.fit, model, shots, train=rows)
    return {
        "default": partial(fit, config=config),
        "kl+ce": partial(fit, config=config.replace(loss="kl+ce")),
    }


def sparse(model: object, task: dv.Task, shots: dv.Shots, seed: int) -> Fits:
    """Both kinds of sparse fit, and each again with one default put back to a dense fit's.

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

    usual = dv.FitConfig.resolve(model, shots)
    undone: dict[str, dict] = {
        "": {},
        "-weak": {"strategies": usual.strategies},
        "-race": {"race": True},
        "-copies": {"skip_copies": False},
        "-held-out": {"selection": usual.selection},
    }
    return {
        kind + suffix: partial(varied, kind, **changes)
        for kind in ("budget", "heads")
        for suffix, changes in undone.items()
    }


def baselines(model: object, task: dv.Task, shots: dv.Shots, seed: int) -> Fits:
    """Each baseline that was tuned, and then the same with the settings that it started from."""
    lora = partial(dv.baselines.lora, model, shots, seed=seed)
    probe = partial(dv.baselines.probe, model, shots)
    mtv = partial(dv.baselines.multimodal_task_vector, model, shots, seed=seed)
    return {
        "lora": lora,
        "lora-ten-epochs": partial(lora, rate=0.001, epochs=10),
        "probe": probe,
        "probe-penalised": partial(probe, penalty=1),
        "mtv": mtv,
        "mtv-whole-vocabulary": partial(mtv, among_labels=False),
    }
