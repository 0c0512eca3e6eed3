"""Whether a vector works in prompts of other forms (Todd et al., 2024)."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pandas as pd

import dyvec_tl as dv
from interp.analyses import arms
from interp.analyses.positions import as_vector

_FORMATS = (
    "Q: {input}\nA: {output}",
    "Input: {input}\nOutput: {output}",
    "text: {input} | answer: {output}",
    "{input} -> {output}",
    "{input}\n= {output}",
    "When I see {input}, I write {output}.",
)


def portability(
    model: Any,
    vector: dv.Intervention,
    rows: arms.TestRows,
    templates: Iterable[dv.Template | str] | None = None,
    *,
    metric: arms.Metric = "accuracy",
    tokenizer: Any = None,
) -> pd.DataFrame:
    """The same edits under other templates, beside ICL and zero-shot under each.

    ``own`` marks the vector's template, which comes first. ``gain`` is the accuracy minus
    zero-shot's, and ``value_difference`` is the same for the metric.
    ICL is NaN for an intervention that holds no shots.

    Args:
        templates: A format alone keeps the vector's separator, instruction and chat setting. The
            default is six model-written formats, one of them a sentence.
        metric: What the ``value`` columns measure: any ``score`` of ``dv.evaluate``.
    """
    adapter = dv.adapt(model, tokenizer)
    vector = as_vector(vector, adapter)
    rows = arms.examples(rows, vector)
    table = []
    for template in _templates(vector.template, _FORMATS if templates is None else templates):
        moved = vector.replace(template=template)
        methods: dict[str, list[Any]] = {"vector": [moved], "zero-shot": [arms.zero_shot(moved)]}
        if vector.shots:
            methods["icl"] = [arms.few_shot(moved)]
        results = arms.score(adapter, methods, rows, metric)
        icl = arms.accuracy(results["icl"]) if vector.shots else arms.UNKNOWN
        table.append(
            {"template": template.format, "own": template == vector.template}
            | arms.accuracy(results["vector"]).columns("accuracy", "")
            | icl.columns("icl_accuracy", "icl_")
            | arms.accuracy(results["zero-shot"]).columns("zero_shot_accuracy", "zero_shot_")
            | arms.difference(results["vector"], results["zero-shot"][0]).columns("gain")
            | arms.values(results["vector"], results["zero-shot"][0])
        )
    return pd.DataFrame(table)


def _templates(own: dv.Template, given: Iterable[dv.Template | str]) -> list[dv.Template]:
    listed = [given] if isinstance(given, dv.Template | str) else list(given)
    if not all(isinstance(one, dv.Template | str) for one in listed):
        raise ValueError(f"templates={given!r:.60} must list templates or their formats.")
    others: list[Any] = [replace(own, format=t) if isinstance(t, str) else t for t in listed]
    return list(dict.fromkeys([own, *others]))
