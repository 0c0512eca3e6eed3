"""In-context learning (Brown et al., 2020)."""

from dyvec_tl.evaluation.methods import Prompted
from dyvec_tl.models import Model
from dyvec_tl.prompts import Template
from dyvec_tl.tasks.examples import Pairs, Shots


def icl(model: Model, shots: Pairs, *, template: Template | None = None) -> Prompted:
    """All the shots in the prompt. They run once, and every row reuses their cache."""
    shots = Shots(shots)
    return Prompted(template or Template(), shots.labels, demonstrations=tuple(shots))
