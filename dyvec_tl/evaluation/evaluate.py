"""``evaluate``: from methods and rows to their results."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from statistics import fmean
from typing import Any

from dyvec_tl.engine.answering import MIN_NEW_TOKENS, Answer, answer_each
from dyvec_tl.errors import NotApplicableError
from dyvec_tl.evaluation import scores
from dyvec_tl.evaluation.methods import Method, Prompted, model_for
from dyvec_tl.evaluation.results import Evaluation, warn_of_collapse
from dyvec_tl.evaluation.rows import rows_to_score
from dyvec_tl.evaluation.scores import Score
from dyvec_tl.methods.steering import Steering, swap_or_itself
from dyvec_tl.models import Adapter, Model, adapt
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.prompts import Encoder, Tokens
from dyvec_tl.tasks.examples import Example, Pairs, Shots, accepted
from dyvec_tl.tasks.task import Task


def evaluate(
    model: Model,
    method: Method,
    rows: Task | Pairs,
    *,
    score: Score | Sequence[Score] | None = None,
    tokenizer: Any = None,
) -> Evaluation:
    """Score an intervention or a baseline on ``(input, output)`` rows.

    Classification picks the label with the highest summed log-probability. An open answer is
    decoded greedily to the end of its line, and has to match exactly.

    Args:
        method: An intervention, a swap, a circuit, a baseline, or any other ``Method``.
        rows: Rows to score as they are given, or a task. A task's test rows that the method learned
            from are left out, and counted in the result's ``left_out``.
        score: A score to report beside accuracy, or a list of them. ``"token-f1"``, ``"json"`` and
            a function ``score(prediction, output)`` judge the answer's text. ``"log-prob"``,
            ``"logit-difference"``, ``"kl"`` and ``"first-token"`` judge the model's probabilities.
    """
    (result,) = evaluate_each(model, {"": method}, rows, score=score, tokenizer=tokenizer).values()
    warn_of_collapse("The method", result)
    return result


def evaluate_each(
    model: Model,
    methods: Mapping[Any, Method],
    rows: Task | Pairs,
    *,
    stop_when_wrong: bool = False,
    score: Score | Sequence[Score] | None = None,
    tokenizer: Any = None,
) -> dict[Any, Evaluation]:
    """Evaluate several methods on the same rows.

    Methods with the same prompts share the work on them, so each further vector is nearly free.

    Args:
        methods: The methods, by name. The results have the same names.
        stop_when_wrong: Stop decoding an open answer once it can't be right. That is quicker and
            gives the same accuracy, but wrong predictions are cut short. A score of the text needs
            whole answers, and turns this off.
        score: As in ``evaluate``.
    """
    adapter = adapt(model, tokenizer)
    methods = {name: swap_or_itself(method) for name, method in methods.items()}
    examples, left_out = rows_to_score(adapter, rows, methods.values())
    results = score_methods(adapter, methods, examples, stop_when_wrong, score)
    return {name: replace(result, left_out=left_out) for name, result in results.items()}


def score_methods(
    adapter: Adapter,
    methods: Mapping[Any, Method],
    rows: list[Example],
    stop_when_wrong: bool = False,
    score: Score | Sequence[Score] | None = None,
    *,
    leader: Steering | None = None,
    skipped: dict[Any, str] | None = None,
) -> dict[Any, Evaluation]:
    """Each method's result. Methods that put the same prompts to the model run together.

    Args:
        leader: For ``"kl"``, the method whose shots serve for those that have none.
        skipped: Collects why a method doesn't apply, unless that is the first method.
    """
    wanted = scores.named_scores(score)
    stop_when_wrong &= not any(callable(s) or s in scores.OF_TEXT for s in wanted.values())
    teachers = scores.icl_shots(methods, leader) if "kl" in wanted else {}
    groups: dict[Any, dict[Any, Any]] = defaultdict(dict)
    fingerprint = cache(partial(Fingerprint.of, adapter))
    for name, method in methods.items():
        if isinstance(method, Steering):
            method = Prompted(method.template, method.labels, method.demonstrations, method)
        key: Any = id(method)
        if isinstance(method, Prompted):
            if method.intervention is not None:
                fingerprint().require(method.intervention.fingerprint, chat=method.template.chat)
            # A calibrated method has no probabilities, and that mustn't stop the others.
            key = method.question, teachers.get(name), bool(wanted and method.label_prior)
        groups[key][name] = method
    results: dict[Any, Evaluation] = {}
    for group in groups.values():
        try:
            how = stop_when_wrong, wanted, teachers.get(next(iter(group)))
            scored = _evaluate_group(adapter, [*group.values()], rows, *how)
            results |= zip(group, scored, strict=True)
        except NotApplicableError as error:
            if skipped is None or not results:
                raise
            skipped |= dict.fromkeys(group, str(error))
    return {name: results[name] for name in methods if name in results}


def _evaluate_group(
    adapter: Adapter,
    methods: Sequence[Any],
    rows: list[Example],
    stop_when_wrong: bool,
    asked: Mapping[str, Score],
    shots: Sequence[Example] | None,
) -> list[Evaluation]:
    labels, encoder = methods[0].labels, adapter.encoder(methods[0].template)
    wanted = [[encoder.answer(text, one) for one in accepted(output)] for text, output in rows]
    # The limit is only there to stop rambling, so every right answer fits within it.
    longest = max(len(tokens) for each in wanted for tokens in each)
    is_exact = not any(callable(score) or score in scores.OF_TEXT for score in asked.values())
    limit, probabilities = max(MIN_NEW_TOKENS, longest + 2 if is_exact else 2 * longest), None
    if needed := set(asked) & set(scores.OF_PROBABILITIES):
        if not all(isinstance(m, Prompted) and m.label_prior is None for m in methods):
            raise NotApplicableError(
                f"The method has no probabilities for a {min(needed)!r} score."
            )
        probabilities = scores.Probabilities(adapter, encoder, Shots(rows, labels), shots)

    def is_wrong(row: int, start: str) -> bool:
        # A character that isn't whole yet decodes as U+FFFD, and so may its bytes before it.
        return "\ufffd" not in start and not any(
            one.startswith(start) for one in accepted(rows[row].output)
        )

    inputs, start = [row.input for row in rows], time.perf_counter()
    own_seconds = [0.0] * len(methods)
    if isinstance(methods[0], Prompted):
        edits, give_up = [m._edits for m in methods], is_wrong if stop_when_wrong else None
        forcing = probabilities.forcing if probabilities else None
        raw = answer_each(
            adapter, methods[0].question, edits, inputs, limit, give_up, own_seconds, forcing
        )
        answered = [list(map(m._calibrated, each)) for m, each in zip(methods, raw, strict=True)]
    else:  # They are all one object.
        answered = [methods[0].answer(model_for(methods[0], adapter), inputs, limit)] * len(methods)
    shared_seconds = time.perf_counter() - start - sum(own_seconds)
    results = []
    for number, (answers, seconds) in enumerate(zip(answered, own_seconds, strict=True)):
        result = Evaluation(
            rows,
            [answer.text for answer in answers],
            labels,
            _first_tokens_right(encoder, answers, rows, wanted),
            fmean(answer.prompt_tokens for answer in answers),
            shared_seconds + seconds,
            label_log_probs=[a.label_log_probs for a in answers]
            if answers[0].label_log_probs
            else None,
        )
        values = {
            name: probabilities.of(name, number, answers)
            if probabilities and name in needed
            else _of_answers(score, result)
            for name, score in asked.items()
        }
        results.append(replace(result, scores=values))
    return results


def _of_answers(score: Score, result: Evaluation) -> list[float]:
    if score in ("accuracy", "first-token"):
        right = result.correct if score == "accuracy" else result.first_token_correct
        if right is None:
            raise NotApplicableError(
                "There is no 'first-token' score, since the method predicts no tokens or all the "
                "answers begin with the same one."
            )
        return list(map(float, right))
    judge = scores.OF_TEXT[score] if isinstance(score, str) else score
    pairs = zip(result.predictions, result.rows, strict=True)
    values = [max(float(judge(text, one)) for one in accepted(row.output)) for text, row in pairs]
    if not all(map(math.isfinite, values)):
        raise ValueError("The score function must give a finite number for every row.")
    return values


def _first_tokens_right(
    encoder: Encoder, answers: list[Answer], rows: list[Example], wanted: list[list[Tokens]]
) -> list[bool] | None:
    """A first token that is only a space says nothing, so there the first character counts too."""
    firsts = [each[0] for each in wanted]
    if answers[0].first_token is None or len({t[0] for t in firsts}) == 1 < len(set(firsts)):
        return None

    def is_right(answer: Answer, output: str, tokens: Tokens) -> bool:
        is_blank = not encoder.tokenizer.decode([tokens[0]]).strip()
        return answer.first_token == tokens[0] and (not is_blank or answer.text[:1] == output[:1])

    return [
        any(map(partial(is_right, answer), accepted(row.output), each))
        for answer, row, each in zip(answers, rows, wanted, strict=True)
    ]
