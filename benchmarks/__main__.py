"""Run the benchmarks. Each line is the median ratio over the rounds, with its range."""

import argparse
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch
import transformers

import dyvec_tl as dv
from benchmarks import release, size, speed
from benchmarks.workload import Workload

BENCHMARKS = {
    job.__name__: job
    for job in (
        speed.masks,
        speed.backends,
        speed.eqr,
        speed.inference,
        speed.heads,
        speed.fit,
        speed.labels,
        release.release_fits,
        release.release_audit,
        speed.contrast,
        release.release_scorers,
        release.release_baselines,
        size.scaling,
        size.more_data,
        size.memory,
        size.csv,
    )
}
_ON_EVERY_MODEL = ("masks", "backends", "labels")
_MODELS = ["gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct", "EleutherAI/pythia-410m"]


def processor() -> str:
    described = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", described.read_text() if described.exists() else "")
    return f"{[*names, platform.processor()][0]} ({torch.backends.cpu.get_cpu_capability()})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--models", nargs="+", default=_MODELS)
    parser.add_argument("--task", default="ag_news", help="a classification task")
    parser.add_argument("--short-task", default="antonym", help="a second task for 'masks'")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    try:
        task, short = dv.load_task(options.task), dv.load_task(options.short_task)
    except ValueError as error:
        parser.exit(2, f"{error}\n")
    os.environ["DYVEC_STORE"] = "off"
    transformers.logging.disable_progress_bar()
    print(
        *(f"{name} {version(name)}," for name in ("torch", "transformer-lens")),
        f"{torch.get_num_threads()} threads of {processor()}",
    )
    with torch.no_grad():
        for name in options.models:
            model = dv.load_model(name, dtype="float32")
            # The other models are there to show that the speed isn't particular to the first.
            is_first = name == options.models[0]
            chosen = [job for job in options.only if is_first or job in _ON_EVERY_MODEL]
            for which, jobs in ((task, chosen), (short, {"masks"} & set(chosen))):
                work = Workload(name, model, which, options.rounds)
                for job in jobs:
                    print(f"{job}: {name} on {work.device}, {which.name}", end=", ")
                    print(f"longest prompt {work.tokens.shape[1]} tokens")
                    BENCHMARKS[job](work)


main()
