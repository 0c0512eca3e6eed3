"""The query alone."""

from dyvec_tl.evaluation.methods import Prompted
from dyvec_tl.models import Model
from dyvec_tl.prompts import Template
from dyvec_tl.tasks.examples import Pairs, Shots


def zero_shot(model: Model, shots: Pairs, *, template: Template | None = None) -> Prompted:
    """No demonstrations. The shots give only the labels."""
    return Prompted(template or Template(), Shots(shots).labels)
