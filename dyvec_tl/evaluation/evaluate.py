"""``evaluate``: from methods and rows to their results."""

import time
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any

from dyvec_tl.engine.answering import MIN_NEW_TOKENS, Answer, answer_each
from dyvec_tl.evaluation.methods import Method, Prompted, model_for
from dyvec_tl.evaluation.results import Evaluation, warn_of_collapse
from dyvec_tl.models import Adapter, Model, adapt
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.prompts import Encoder, Tokens
from dyvec_tl.prompts.reachability import warn_of_unreachable
from dyvec_tl.tasks.examples import Example, Pairs, Shots, as_examples
from dyvec_tl.tasks.task import warn_of_known, warn_of_overlap
from dyvec_tl.vector.dyvec import DyVec
from dyvec_tl.vector.steering import Steering


def evaluate(model: Model, method: Method, rows: Pairs, *, tokenizer: Any = None) -> Evaluation:
    """Score an intervention or a baseline on ``(input, output)`` rows.

    Classification picks the label with the highest summed log-probability. An open answer is
    decoded greedily to the end of its line, and has to match exactly.
    """
    (result,) = evaluate_each(model, {"": method}, rows, tokenizer=tokenizer).values()
    warn_of_collapse("The method", result)
    return result


def evaluate_each(
    model: Model,
    methods: Mapping[Any, Method],
    rows: Pairs,
    *,
    stop_when_wrong: bool = False,
    tokenizer: Any = None,
) -> dict[Any, Evaluation]:
    """``evaluate`` several methods. Those with the same prompts run the prefixes once.

    That makes each further vector nearly free.

    Args:
        stop_when_wrong: Decode no more of an open answer once it can't be right. Accuracy is the
            same, and comes sooner, but wrong predictions are cut short.
    """
    adapter, examples = adapt(model, tokenizer), as_examples(rows)
    if not examples:
        raise ValueError("There are no rows to evaluate on.")
    warn_of_leaks(methods.values(), examples)
    return score_methods(adapter, methods, examples, stop_when_wrong)


def warn_of_leaks(methods: Collection[Any], rows: Sequence[Example]) -> None:
    names = ("shots", "demonstrations")
    seen = [row for method in methods for name in names for row in getattr(method, name, ())]
    warn_of_overlap(as_examples(seen), rows, "the shots")
    records = [method.search for method in methods if isinstance(method, DyVec)]
    if hashes := {one for record in records for one in record.get("input_hashes", "").split()}:
        warn_of_known(hashes, rows, "the vector's training rows")


def score_methods(
    adapter: Adapter,
    methods: Mapping[Any, Method],
    rows: list[Example],
    stop_when_wrong: bool = False,
) -> dict[Any, Evaluation]:
    groups: dict[Any, dict[Any, Any]] = defaultdict(dict)
    found: Fingerprint | None = None
    for name, method in methods.items():
        if isinstance(method, Steering):
            method = Prompted(method.template, method.labels, method.demonstrations, method)
        if isinstance(method, Prompted) and method.intervention is not None:
            found = found or Fingerprint.of(adapter)
            found.require(method.intervention.fingerprint, chat=method.template.chat)
        groups[method._question if isinstance(method, Prompted) else id(method)][name] = method
    results: dict[Any, Evaluation] = {}
    for group in groups.values():
        scored = _evaluate_group(adapter, [*group.values()], rows, stop_when_wrong)
        results |= zip(group, scored, strict=True)
    return {name: results[name] for name in methods}


def _evaluate_group(
    adapter: Adapter, methods: Sequence[Any], rows: list[Example], stop_when_wrong: bool
) -> list[Evaluation]:
    labels, encoder = methods[0].labels, adapter.encoder(methods[0].template)
    _check_rows(encoder, labels, rows)
    wanted = [encoder.answer(*row) for row in rows]
    # The limit is only there to stop rambling, so every right answer fits within it.
    limit = max(MIN_NEW_TOKENS, *(len(tokens) + 2 for tokens in wanted))

    def is_wrong(row: int, start: str) -> bool:
        # A character that isn't whole yet decodes as U+FFFD, and so may its bytes before it.
        return "\ufffd" not in start and not rows[row].output.strip().startswith(start)

    inputs, start = [row.input for row in rows], time.perf_counter()
    own_seconds = [0.0] * len(methods)
    if isinstance(methods[0], Prompted):
        edits, give_up = [m._edits for m in methods], is_wrong if stop_when_wrong else None
        raw = answer_each(adapter, methods[0]._question, edits, inputs, limit, give_up, own_seconds)
        answered = [list(map(m._calibrated, each)) for m, each in zip(methods, raw, strict=True)]
    else:  # They are all one object.
        answered = [methods[0].answer(model_for(methods[0], adapter), inputs, limit)] * len(methods)
    shared_seconds = time.perf_counter() - start - sum(own_seconds)
    return [
        Evaluation(
            rows,
            [answer.text for answer in answers],
            labels,
            _first_tokens_right(encoder, answers, rows, wanted),
            fmean(answer.prompt_tokens for answer in answers),
            shared_seconds + seconds,
        )
        for answers, seconds in zip(answered, own_seconds, strict=True)
    ]


def _check_rows(encoder: Encoder, labels: tuple[str, ...] | None, rows: list[Example]) -> None:
    if labels is None:
        warn_of_unreachable(encoder, Shots(rows), "rows")
    elif unknown := sorted({row.output for row in rows} - set(labels)):
        message = f"The rows' outputs {unknown[:6]} aren't among the labels {list(labels)}"
        if not any(row.output in labels for row in rows):
            raise ValueError(f"{message}. Is this the right task, with the same label map?")
        warnings.warn(f"{message}, so those rows count as wrong.", stacklevel=5)


def _first_tokens_right(
    encoder: Encoder, answers: list[Answer], rows: list[Example], wanted: list[Tokens]
) -> list[bool] | None:
    """A first token that is only a space says nothing, so there the first character counts too."""
    tells_nothing = len({tokens[0] for tokens in wanted}) == 1 < len(set(wanted))
    if answers[0].first_token is None or tells_nothing:
        return None
    right = []
    for answer, row, (first, *_) in zip(answers, rows, wanted, strict=True):
        is_blank = not encoder.tokenizer.decode([first]).strip()
        starts_well = not is_blank or answer.text[:1] == row.output.strip()[:1]
        right.append(answer.first_token == first and starts_well)
    return right
