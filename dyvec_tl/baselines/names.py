"""The baselines by name, each on a vector's own budget."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from dyvec_tl.baselines.block_vectors import function_vector, task_vector
from dyvec_tl.baselines.free_vector import free_vector
from dyvec_tl.baselines.lora import lora
from dyvec_tl.baselines.multimodal_task_vector import multimodal_task_vector
from dyvec_tl.baselines.probe import probe
from dyvec_tl.baselines.untrained import (
    calibrated_icl,
    icl,
    instruction,
    majority,
    random_mask,
    zero_shot,
)
from dyvec_tl.engine.store import StoreOption
from dyvec_tl.errors import NotApplicableError
from dyvec_tl.evaluation.methods import Method
from dyvec_tl.methods.steering import Steering, swap_or_itself
from dyvec_tl.models import Model, adapt
from dyvec_tl.prompts import Template
from dyvec_tl.tasks.examples import Pairs, Shots

NAMES = (
    "zero-shot",
    "icl",
    "calibrated-icl",
    "tv",
    "tv-eqr",
    "fv",
    "mtv",
    "lora",
    "probe",
    "random-mask",
    "majority",
    "free",
)
"""What ``compare`` and ``dyvec eval --against`` call them."""
TRAINED = ("lora", "probe", "free")
"""Those that can learn from more rows than a prompt holds."""


def check_name(name: str) -> None:
    if name not in (*NAMES, "instruction"):
        raise ValueError(
            f"{name!r} isn't a baseline; choose from {', '.join(NAMES)} and instruction."
        )


def by_name(
    name: str,
    model: Model,
    vector: Steering | Pairs,
    *,
    template: Template | None = None,
    seed: int = 0,
    shots_per_prompt: int | None = None,
    train: Pairs | None = None,
    more_rows: Pairs | None = None,
    unlabelled: Iterable[str] | None = None,
    text: str = "",
    store: StoreOption = True,
    tokenizer: Any = None,
) -> Method:
    """Fit a baseline on the vector's shots, with its template and seed.

    Args:
        name: One of ``NAMES``, or ``"instruction"``.
        vector: A vector, or only shots, which then go with ``template`` and ``seed``.
        shots_per_prompt: As in ``fit``, for shots without a vector.
        train: The rows whose commonest label ``majority`` answers.
        more_rows: More labelled rows for LoRA, the probe and the free vector, like ``fit``'s
            ``train``.
        unlabelled: More inputs for the free vector, as in ``fit``.
        text: The task in words, for ``"instruction"``.
    """
    check_name(name)
    shots = vector = swap_or_itself(vector)
    if isinstance(vector, Steering):
        shots, template = vector.shots, vector.template
        seed, shots_per_prompt = vector.seed, vector.shots_per_prompt
    shots = Shots(shots)
    if name == "instruction":
        return instruction(model, shots, text, template=template)
    if len(shots) < 2 and name not in ("zero-shot", "random-mask"):
        raise NotApplicableError(
            "The intervention has no shots to fit a baseline on. Give dv.intervention shots=."
        )
    if (more_rows and name not in TRAINED) or (unlabelled and name != "free"):
        raise ValueError(f"The baseline {name!r} can't learn from those further rows.")
    if name == "random-mask":
        if not isinstance(vector, Steering):
            raise NotApplicableError("A random mask needs a vector, and not only its shots.")
        return random_mask(vector, seed=seed)
    if name == "majority":
        return majority(model, shots, train=train)
    if name in ("lora", "probe"):
        shots = Shots([*shots, *(more_rows or ())], shots.labels)
    elif name != "free":
        shots = shots.in_groups(shots_per_prompt)[0]
    more: Any = {"train": more_rows, "unlabelled": unlabelled, "shots_per_prompt": shots_per_prompt}
    fitters: dict[str, Callable[..., Method]] = {
        "zero-shot": zero_shot,
        "icl": icl,
        "calibrated-icl": calibrated_icl,
        "tv": partial(task_vector, store=store),
        "tv-eqr": partial(task_vector, eqr=True, store=store),
        "fv": partial(function_vector, seed=seed, store=store),
        "mtv": partial(multimodal_task_vector, seed=seed, store=store),
        "lora": partial(lora, seed=seed),
        "probe": probe,
        "free": partial(free_vector, seed=seed, store=store, **more),
    }
    return fitters[name](adapt(model, tokenizer), shots, template=template)
