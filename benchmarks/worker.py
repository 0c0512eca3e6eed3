"""Runs jobs on request, on whichever dyvec_tl is first on the path. It uses only released names."""

import json
import re
import sys
import time
import warnings
from functools import cache
from pathlib import Path

import torch

import dyvec_tl as dv
import interp

_MASKS, _ROWS = 128, 100
_BASELINES = "zero-shot,icl,calibrated-icl,tv,tv-eqr,fv,mtv,lora,probe,random-mask,majority"


@cache
def shots_of(task: str, n: int = 8) -> dv.Shots:
    return dv.load_task(task).sample(n, seed=0)


@cache
def quick_vector(task: str, n: int = 8) -> dv.DyVec:
    """Real latents, under a mask that is the same in every release."""
    how = {"search": dv.search.Reinforce(steps=1, samples=2), "segments": model.cfg.n_heads}
    vector = dv.fit(model, shots_of(task, n), strategies=[(1, 2)], **how)
    return vector.replace(mask=masks()[0])


@cache
def fitted_vector(task: str) -> dv.DyVec:
    return dv.fit(model, shots_of(task))


def masks() -> torch.Tensor:
    shape = _MASKS, model.cfg.n_layers, model.cfg.n_heads
    return (torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.5).float()


def wait():
    return lambda: None


def fit(task):
    return lambda: dv.fit(model, shots_of(task)).search["score"]


def audit(task):
    vector, rows = fitted_vector(task), dv.load_task(task)
    return lambda: len(interp.audit(model, vector, rows, limit=50).notes)


def circuit(task):
    return lambda: len(interp.circuit(model, dv.load_task(task)).to_html())


def scorer(task, **options):
    score = dv.MaskScorer(model, shots_of(task), quick_vector(task).latents, **options)
    score(masks()[:16], 1, 2)
    return lambda: score(masks(), 1, 2).tolist()


def knockouts(task):
    vector = quick_vector(task)
    return lambda: interp.knockout_map(model, vector).tolist()


def sweep(task):
    means = dv.extract_latents(model, shots_of(task), "aha").mean(0)
    return lambda: dv.baselines.indirect_effects(model, shots_of(task), means).tolist()


def against_all(task):
    vector, rows = quick_vector(task, 4), dv.load_task(task).test[:_ROWS]
    return lambda: dv.compare(model, vector, rows, _BASELINES).fit_seconds


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    model = dv.load_model(sys.argv[1], dtype="float32")
    for line in sys.stdin:
        name, options = json.loads(line)
        job = globals()[name](**options)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        start = time.perf_counter()
        result = job()
        seconds = time.perf_counter() - start
        peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        print(json.dumps({"seconds": seconds, "peak": peak, "result": result}), flush=True)
