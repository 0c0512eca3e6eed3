"""The baselines by name, each on a vector's own budget."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from dyvec_tl.baselines.block_vectors import function_vector, task_vector
from dyvec_tl.baselines.controls import majority, random_mask
from dyvec_tl.baselines.free_vector import free_vector
from dyvec_tl.baselines.lora import lora
from dyvec_tl.baselines.multimodal_task_vector import multimodal_task_vector
from dyvec_tl.baselines.probe import probe
from dyvec_tl.baselines.prompting import calibrated_icl, icl, instruction, zero_shot
from dyvec_tl.engine.store import StoreOption
from dyvec_tl.errors import NotApplicableError
from dyvec_tl.evaluation.methods import Method
from dyvec_tl.methods.steering import Steering, swap_or_itself
from dyvec_tl.models import Model, adapt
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
    vector: Steering,
    *,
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
        train: The rows whose commonest label ``majority`` answers.
        more_rows: More labelled rows for LoRA, the probe and the free vector, like ``fit``'s
            ``train``.
        unlabelled: More inputs for the free vector, as in ``fit``.
        text: The task in words, for ``"instruction"``.
    """
    check_name(name)
    vector = swap_or_itself(vector)
    seed = vector.seed
    if name == "instruction":
        return instruction(model, vector.shots, text, template=vector.template)
    if len(vector.shots) < 2 and name not in ("zero-shot", "random-mask"):
        raise NotApplicableError(
            "The intervention has no shots to fit a baseline on. Give dv.intervention shots=."
        )
    if (more_rows and name not in TRAINED) or (unlabelled and name != "free"):
        raise ValueError(f"The baseline {name!r} can't learn from those further rows.")
    if name == "random-mask":
        return random_mask(vector, seed=seed)
    if name == "majority":
        return majority(model, vector.shots, train=train)
    adapter, shots = (
        adapt(model, tokenizer),
        vector.shots if name in TRAINED else vector.prompt_shots,
    )
    more: dict[str, Any] = {
        "train": more_rows,
        "unlabelled": unlabelled,
        "shots_per_prompt": vector.shots_per_prompt,
    }
    if name in ("lora", "probe"):
        shots = Shots([*shots, *(more_rows or ())], vector.labels)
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
    return fitters[name](adapter, shots, template=vector.template)
