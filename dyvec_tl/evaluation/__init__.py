"""Scoring any method on test rows, with intervals."""

from dyvec_tl.evaluation.results import CollapseWarning, Evaluation, evaluate, evaluate_each

__all__ = ["CollapseWarning", "Evaluation", "evaluate", "evaluate_each"]
