"""The paper's way of scoring classification, for figures that can stand beside its own."""

from dataclasses import replace
from typing import Any

import dyvec_tl as dv


def with_papers_rows(task: dv.Task) -> list[dv.Example]:
    """The test rows. The paper's ADE is balanced, so ours takes its classes in turn."""
    if task.name != "ade" or not task.labels:
        return task.test
    by_label = [[row for row in task.test if row.output == label] for label in task.labels]
    return [row for turn in zip(*by_label, strict=False) for row in turn]


def as_in_the_paper(model: Any, method: Any, baseline: str | None, rows: list[dv.Example]) -> Any:
    """The method decoding freely, and TV or FV at the layer that is best on the test rows."""
    if baseline == "calibrated-icl":
        raise dv.NotApplicableError("It chooses among labels, and this protocol decodes freely.")
    if baseline in ("probe", "majority"):
        return method
    if not isinstance(method, dv.Intervention | dv.MaskedICL):
        return replace(method, labels=None)
    free: Any = replace(method, shots=dv.Shots(list(method.shots)))
    return dv.baselines.oracle(model, free, rows) if baseline in ("tv", "tv-eqr", "fv") else free
