"""Seeded fits on a tiny model, as plain data. ``python tests/recorded.py`` records a release."""

import json
import os
import warnings
from functools import partial

import tiny
import torch

import dyvec_tl as dv


def fits(model):
    """A call for each path through the fitting code."""
    words, reviews = dv.Shots(tiny.WORDS), dv.Shots(tiny.REVIEWS, tiny.LABELS)
    rows, opposites = (dv.load_task(name).train[:30] for name in ("demo-sentiment", "demo-antonym"))
    long = dv.Shots([(x, y + " and then a great many more words follow it here") for x, y in words])
    soft = {"site": "aha", "search": "soft"}
    fit = partial(dv.fit, model, steps=6, seed=3)

    def earlier_default(shots, **more):
        """As the changelog says to get it."""
        search = dv.search.Reinforce(warm_up=0.75)
        if not shots.labels:
            search = dv.search.Reinforce(40, 8, 0.6, per_example=True, decay=True, warm_up=0.75)
        strategies = [(alpha, beta) for alpha in (0, 1) for beta in (1, 2, 4)]
        return fit(shots, segments=model.cfg.n_heads, search=search, strategies=strategies, **more)

    return {
        "labels": partial(dv.fit, model, reviews, seed=3),
        "open answers": partial(dv.fit, model, words, seed=3),
        "long answers": partial(fit, long),
        "default, more rows": partial(fit, words, train=opposites, steps=10),
        "default, labels": partial(earlier_default, reviews),
        "default, open answers": partial(earlier_default, words),
        "paper": partial(fit, words, search="paper"),
        "gradient, budget": partial(
            fit, reviews, search="gradient", segments=8, budget=6, strategies=[(0, 2), (1, 2)]
        ),
        "soft, kl": partial(fit, words, "aha", 8, "soft", objective="kl", steer="all"),
        "best, answer latents": partial(fit, words, answer_latents=True, **soft),
        "unlabelled": partial(fit, words, unlabelled=[row.input for row in rows], **soft),
        "more rows": partial(fit, reviews, segments=4, search="soft", train=rows),
        "groups": partial(earlier_default, dv.Shots(rows[:12], tiny.LABELS), shots_per_prompt=4),
        "free vector": partial(dv.baselines.free_vector, model, reviews, steps=3),
    }


def record(make):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        made = make()
    history = getattr(made, "history", ())
    parts = {
        "strategy": [made.alpha, made.beta],
        "mask": made.mask.flatten().tolist(),
        "losses": [loss for curve in history for loss in curve.losses],
        "latents": getattr(made, "latents", torch.empty(0, 0)).norm(dim=1).tolist(),
    }
    return {name: [round(value, 5) for value in values] for name, values in parts.items()}


if __name__ == "__main__":
    os.environ["DYVEC_STORE"] = "off"
    found = {name: record(make) for name, make in fits(tiny.bridge("llama")).items()}
    print("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in found.items()) + "\n}")
