"""``evaluate``: from methods and rows to their results."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from statistics import fmean
from typing import Any

import numpy as np
import torch

from dyvec_tl.edits.batch import EditBatch
from dyvec_tl.engine.answering import MIN_NEW_TOKENS, Answer, Answerer, Predictor
from dyvec_tl.errors import NotApplicableError
from dyvec_tl.evaluation import scores
from dyvec_tl.evaluation.ability import could_be_right
from dyvec_tl.evaluation.intervals import are_verdicts
from dyvec_tl.evaluation.methods import Method, Prompted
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
            from, or that repeat an input, are left out and counted in the result's ``left_out``.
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
            gives the same accuracy, but wrong predictions are cut short and the times mean little.
            A score of the text needs whole answers, and turns this off.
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
            together = _Group(adapter, [*group.values()], rows, wanted)
            scored = together.evaluate(stop_when_wrong, teachers.get(next(iter(group))))
            results |= zip(group, scored, strict=True)
        except NotApplicableError as error:
            if skipped is None or not results:
                raise
            skipped |= dict.fromkeys(group, str(error))
    return {name: results[name] for name in methods if name in results}


_Outcome = tuple[Answer, dict[str, float]]
"""A method's answer to one row, and the row's probability scores."""


class _Group:
    """Prompted methods that ask the same question, or one method of another kind."""

    def __init__(
        self, adapter: Adapter, methods: list[Any], rows: list[Example], asked: Mapping[str, Score]
    ) -> None:
        self.adapter, self.methods, self.rows, self.asked = adapter, methods, rows, asked
        self.labels, self.encoder = methods[0].labels, adapter.encoder(methods[0].template)
        self.accepted = [
            [self.encoder.answer(text, one) for one in accepted(output)] for text, output in rows
        ]
        self.probabilities = set(asked) & set(scores.OF_PROBABILITIES)
        self.seconds = np.zeros(len(methods))

    def evaluate(self, stop_when_wrong: bool, shots: Sequence[Example] | None) -> list[Evaluation]:
        """Each method's result. ``shots`` are those of the ICL that ``"kl"`` is from."""
        first, inputs = self.methods[0], [row.input for row in self.rows]
        judges_text = any(callable(one) or one in scores.OF_TEXT for one in self.asked.values())
        # The limit is only there to stop rambling, so every right answer fits within it.
        longest = max(len(tokens) for each in self.accepted for tokens in each)
        limit = max(MIN_NEW_TOKENS, 2 * longest if judges_text else longest + 2)
        is_prompted = isinstance(first, Prompted)
        if self.probabilities and not (is_prompted and first.label_prior is None):
            raise NotApplicableError(
                f"The method has no probabilities for a {min(self.probabilities)!r} score."
            )
        if is_prompted:
            outcomes = self._prompted(inputs, limit, stop_when_wrong and not judges_text, shots)
        else:
            # Our own methods are given the adapter, so that they have its tokenizer.
            model = self.adapter if isinstance(first, Predictor) else self.adapter.model
            with self._timing():
                answers = first.answer(model, inputs, limit)
            outcomes = [[(answer, {}) for answer in answers]] * len(self.methods)
        return list(map(self._evaluation, outcomes, self.seconds.tolist()))

    @torch.no_grad()
    def _prompted(
        self, inputs: list[str], limit: int, stop_when_wrong: bool, shots: Sequence[Example] | None
    ) -> list[list[_Outcome]]:
        """Each batch's prefixes run once, for every method's answers and probabilities."""
        right = None
        if self.probabilities:
            rows = Shots(self.rows, self.labels)
            # In classification, the labels' own log-probabilities give every score but the KL.
            if not self.labels or shots is not None:
                right = scores.RightAnswers(self.adapter, self.encoder, rows, shots)
        question, edits = self.methods[0].question, [method.edits for method in self.methods]
        give_up = self._is_wrong if stop_when_wrong else None
        tokens = right.tokens if right else None
        answerer = Answerer(self.adapter, question, edits, inputs, limit, give_up, tokens)
        if not stop_when_wrong:  # Otherwise the first method's time would hold the self-check.
            answerer.warm_up()

        def work(rows: list[int]) -> Iterator[Iterable[_Outcome]]:
            with self._timing():
                backend = answerer.prepare(rows)
            read = right.reader(answerer.engine, backend, rows) if right else None
            for number, method in enumerate(self.methods):
                batch = EditBatch.of([method.edits], self.adapter.device)
                values, starts = read(batch) if read else ([{}] * len(rows), [])
                with self._timing(number):
                    answers = answerer.answers(backend, rows, batch, starts if give_up else ())
                yield zip(map(method.calibrated, answers), values, strict=True)

        return answerer.map(work)

    @contextmanager
    def _timing(self, method: int | slice = slice(None)) -> Iterator[None]:
        """Charge the block's time to one method. Shared work is charged to each in full."""
        start = time.perf_counter()
        yield
        self.seconds[method] += time.perf_counter() - start

    def _is_wrong(self, row: int, start: str) -> bool:
        return not could_be_right(start, self.rows[row].output)

    def _evaluation(self, outcomes: list[_Outcome], seconds: float) -> Evaluation:
        answers = [answer for answer, _ in outcomes]
        log_probs = [answer.label_log_probs for answer in answers]
        result = Evaluation(
            self.rows,
            [answer.text for answer in answers],
            self.labels,
            _first_tokens_right(self.encoder, answers, self.rows, self.accepted),
            fmean(answer.prompt_tokens for answer in answers),
            seconds,
            label_log_probs=log_probs if log_probs[0] else None,
        )
        measured = [own for _, own in outcomes]
        if self.labels and self.probabilities:
            measured = [
                own | scores.of_labels(of_labels, self.labels.index(row.output))
                for own, of_labels, row in zip(measured, log_probs, self.rows, strict=True)
            ]
        values = {
            name: [own[name] for own in measured]
            if name in self.probabilities
            else _of_answers(score, result)
            for name, score in self.asked.items()
        }
        return replace(
            result,
            scores={name: list(map(float, own)) for name, own in values.items()},
            proportions=frozenset(name for name, own in values.items() if are_verdicts(own)),
        )


def _of_answers(score: Score, result: Evaluation) -> Sequence[float]:
    if score in ("accuracy", "first-token"):
        right = result.correct if score == "accuracy" else result.first_token_correct
        if right is None:
            raise NotApplicableError(
                "There is no 'first-token' score, since the method predicts no tokens or all the "
                "answers begin with the same one."
            )
        return right
    judge = scores.OF_TEXT[score] if isinstance(score, str) else score
    pairs = zip(result.predictions, result.rows, strict=True)
    values = [
        max((judge(text, one) for one in accepted(row.output)), key=float) for text, row in pairs
    ]
    if not all(math.isfinite(float(value)) for value in values):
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
