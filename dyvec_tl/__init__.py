"""DyVec on TransformerLens: from a few examples to a vector that stands in for them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dyvec_tl import baselines, files, search, terminal
    from dyvec_tl.comparison import Comparison, compare
    from dyvec_tl.evaluation import CollapseWarning, Evaluation, evaluate, evaluate_each
    from dyvec_tl.extraction import extract_latents
    from dyvec_tl.fitting import fit
    from dyvec_tl.fitting.objectives import Objective
    from dyvec_tl.models.loading import load_model
    from dyvec_tl.progress import show_progress
    from dyvec_tl.prompts import Template
    from dyvec_tl.runners import SlowPathWarning
    from dyvec_tl.scoring import MaskScorer
    from dyvec_tl.store import ActivationStore
    from dyvec_tl.tasks.examples import Example, Shots
    from dyvec_tl.tasks.loading import load_task
    from dyvec_tl.tasks.task import Task
    from dyvec_tl.vector import DyVec, load_vector

__all__ = [
    "ActivationStore",
    "CollapseWarning",
    "Comparison",
    "DyVec",
    "Evaluation",
    "Example",
    "MaskScorer",
    "Objective",
    "Shots",
    "SlowPathWarning",
    "Task",
    "Template",
    "baselines",
    "compare",
    "evaluate",
    "evaluate_each",
    "extract_latents",
    "files",
    "fit",
    "load_model",
    "load_task",
    "load_vector",
    "search",
    "show_progress",
    "terminal",
]

# Names are imported on first use, so that reading a task or asking for help doesn't load torch.
_HOMES = {
    "ActivationStore": "store",
    "CollapseWarning": "evaluation",
    "Comparison": "comparison",
    "DyVec": "vector",
    "Evaluation": "evaluation",
    "Example": "tasks.examples",
    "MaskScorer": "scoring",
    "Objective": "fitting.objectives",
    "Shots": "tasks.examples",
    "SlowPathWarning": "runners",
    "Task": "tasks.task",
    "Template": "prompts",
    "compare": "comparison",
    "evaluate": "evaluation",
    "evaluate_each": "evaluation",
    "extract_latents": "extraction",
    "fit": "fitting",
    "load_model": "models.loading",
    "load_task": "tasks.loading",
    "load_vector": "vector",
    "show_progress": "progress",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
