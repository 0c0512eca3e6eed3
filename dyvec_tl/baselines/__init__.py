"""The methods that a vector is compared with.

Each function takes a model and shots, and returns a method that ``evaluate`` scores and that has
``predict``. Those that edit activations return an ``Intervention``. One that doesn't apply raises
``NotApplicableError``.
"""

from dyvec_tl.baselines.block_vectors import function_vector, indirect_effects, oracle, task_vector
from dyvec_tl.baselines.free_vector import free_vector
from dyvec_tl.baselines.lora import lora
from dyvec_tl.baselines.multimodal_task_vector import multimodal_task_vector
from dyvec_tl.baselines.names import NAMES, by_name
from dyvec_tl.baselines.probe import probe
from dyvec_tl.baselines.untrained import (
    calibrated_icl,
    icl,
    instruction,
    majority,
    random_mask,
    zero_shot,
)

__all__ = [
    "NAMES",
    "by_name",
    "calibrated_icl",
    "free_vector",
    "function_vector",
    "icl",
    "indirect_effects",
    "instruction",
    "lora",
    "majority",
    "multimodal_task_vector",
    "oracle",
    "probe",
    "random_mask",
    "task_vector",
    "zero_shot",
]
