"""How a new vector does against ICL, on the rows that its search held out."""

import warnings
from typing import Any

from dyvec_tl.evaluation.evaluate import score_methods
from dyvec_tl.evaluation.intervals import paired_difference
from dyvec_tl.evaluation.methods import Prompted
from dyvec_tl.fitting.queries import is_one_label
from dyvec_tl.fitting.training import HeldOut, sampled
from dyvec_tl.methods.dyvec import DyVec, describe_held_out
from dyvec_tl.methods.latents import Extractor
from dyvec_tl.models import Adapter

_FAR, _QUERIES = 0.1, 24


def against_icl(adapter: Adapter, vector: DyVec, held: HeldOut) -> dict[str, Any]:
    """Both accuracies, as plain data. Rows that ICL answered are all right for it."""
    methods: dict[str, Any] = {"vector": vector}
    if held.are_labelled:
        methods["icl"] = Prompted(vector.template, vector.labels, tuple(held.prompt))
    results = score_methods(adapter, methods, held.rows, stop_when_wrong=not held.are_sampled)
    icl = results["icl"].correct if held.are_labelled else [True] * len(held.rows)
    gap = paired_difference(results["vector"].correct, icl)
    answers = results["vector"].predictions if held.are_sampled else []
    return {
        "rows": len(held.rows),
        "labelled": held.are_labelled,
        "model_written": held.are_sampled,
        "accuracy": results["vector"].accuracy,
        "icl_accuracy": sum(icl) / len(icl),
        "is_far_behind": bool(gap.value <= -_FAR and gap.interval[1] < 0),
        # The user's own rows stay out of the vector's file.
        "queries": [
            {"input": row.input, "icl": row.output, "vector": answer}
            for row, answer in zip(held.rows, answers, strict=False)
        ],
    }


def shortfall(extractor: Extractor, vector: DyVec) -> str | None:
    """How a vector fails at its task on queries that it wasn't trained on, if it does."""
    if (found := vector.search.get("held_out")) and found["is_far_behind"]:
        return describe_held_out(found)
    if vector.labels:
        queries = sampled(extractor, vector.prompt_shots, _QUERIES, vector.seed)
        answers = vector.predict(extractor.adapter, [query.input for query in queries])
        if is_one_label(answers) and not is_one_label([query.output for query in queries]):
            return f"the vector gives one label to nearly all of {len(queries)} new queries"
    return None


def warn_if_far_behind(vector: DyVec) -> None:
    if not (found := vector.search.get("held_out")) or not found["is_far_behind"]:
        return
    remedy = "More labelled rows may help, as train= (--train); so may more steps."
    if found["model_written"]:
        remedy = (
            "Such queries can be unlike real ones, so read them in "
            "vector.search['held_out']['queries'] (dyvec inspect), and evaluate on real rows. "
        ) + remedy
    message = f"The vector is far behind ICL: {describe_held_out(found)}. {remedy}"
    warnings.warn(message, stacklevel=4)
