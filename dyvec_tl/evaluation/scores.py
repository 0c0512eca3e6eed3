"""Scores for one row, besides an exact match: of the answer's text, or of its probability."""

import json
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import partial
from itertools import filterfalse, islice
from typing import Any

import torch

from dyvec_tl.edits.batch import EditBatch
from dyvec_tl.engine.backend import Backend, Node
from dyvec_tl.engine.core import Engine
from dyvec_tl.engine.predictions import FromLogits, Teacher, check_finite
from dyvec_tl.engine.scoring import RowScorer, ScoredRows, scored_tokens
from dyvec_tl.errors import NotApplicableError
from dyvec_tl.evaluation.methods import Prompted
from dyvec_tl.methods.latents import Extractor
from dyvec_tl.methods.steering import Steering
from dyvec_tl.models import Adapter
from dyvec_tl.prompts import Encoder, Tokens, shared_start
from dyvec_tl.tasks.examples import Example, Shots, as_examples

TextScore = Callable[[str, str], float]
Score = str | TextScore
Reading = tuple[list[dict[str, float]], list[Tokens]]
"""Each row's probability scores, and its greedy answer up to where that leaves the right one."""

# Thai, Lao, Burmese, Khmer, Japanese and Chinese have no spaces, so each character is a word.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


def token_f1(prediction: str, output: str) -> float:
    """SQuAD's F1 of the two texts' words, without their case, punctuation or English articles.

    SQuAD removes only ASCII punctuation. Beside other letters than ASCII's, all of it is removed.
    """
    is_english = all(c.isascii() for c in prediction + output if c.isalpha())

    def is_punctuation(c: str) -> bool:
        return c in string.punctuation or (not is_english and unicodedata.category(c)[0] == "P")

    def words(text: str) -> Counter[str]:
        bare = "".join(filterfalse(is_punctuation, unicodedata.normalize("NFC", text).lower()))
        return Counter(_WORD.findall(re.sub(r"\b(a|an|the)\b", " ", bare)))

    ours, theirs = words(prediction), words(output)
    if not theirs:
        return float(prediction.strip().lower() == output.strip().lower())
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def json_equality(prediction: str, output: str) -> float:
    """1 if both are the same JSON value, whatever their spacing and the order of their keys."""
    try:
        wanted = _json_value(output)
    except (ValueError, RecursionError):
        raise ValueError(f"score='json' needs JSON outputs, but one is {output[:60]!r}.") from None
    try:
        return float(_json_value(prediction) == wanted)
    except (ValueError, RecursionError):
        return 0.0


def _json_value(text: str) -> Any:
    """Numbers are tagged, since Python takes ``true`` to equal 1."""
    fenced = re.fullmatch(r"```(?:json)?(.*)```", text.strip(), re.S)

    def number(digits: str) -> tuple[Decimal]:
        return (Decimal(digits),)

    return json.loads(fenced[1] if fenced else text, parse_int=number, parse_float=number)


OF_TEXT: dict[str, TextScore] = {"token-f1": token_f1, "json": json_equality}
OF_PROBABILITIES = ("log-prob", "logit-difference", "kl")
NAMES = ("accuracy", "first-token", *OF_TEXT, *OF_PROBABILITIES)


def named_scores(given: Score | Sequence[Score] | None) -> dict[str, Score]:
    """The scores by name. A function goes by its own, with its place if that is taken."""
    scores: Any = [] if given is None else given if isinstance(given, list | tuple) else [given]
    for score in scores:
        if not callable(score) and score not in NAMES:
            raise ValueError(
                f"The score {score!r} is unknown; choose one of {', '.join(NAMES)}, or pass a "
                "function of a prediction and the right output."
            )
    named: dict[str, Score] = {}
    for one in dict.fromkeys(scores):
        name = one if isinstance(one, str) else _name_of(one)
        named[f"{name} {len(named) + 1}" if name in named else name] = one
    return named


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "<lambda>")
    return "your score" if name in ("<lambda>", *NAMES) else name


class RightAnswers:
    """Reads the probability scores along each row's right answer.

    Args:
        shots: The demonstrations of the ICL that ``"kl"`` is from, if it is wanted.
    """

    def __init__(
        self, adapter: Adapter, encoder: Encoder, rows: Shots, shots: Sequence[Example] | None
    ) -> None:
        self.tokens = scored_tokens(encoder, rows, whole_answers=True)
        self._firsts = scored_tokens(encoder, rows, whole_answers=False)
        self._rows, self._shots = rows, shots
        self._extractor = Extractor(adapter, encoder.template, store=False)

    def reader(
        self, engine: Engine, backend: Backend, rows: list[int]
    ) -> Callable[[EditBatch], Reading]:
        """A function that reads a prepared batch, under edits of one sample."""
        scorer, teacher = RowScorer(ScoredRows(engine, self.tokens), rows, prepared=backend), None
        if self._shots is not None:
            prompts = [(self._shots, self._rows[row]) for row in rows]
            icl = self._extractor.extract(prompts, None, scorer.answers)
            teacher = Teacher(torch.cat(icl.logits))
        depths = [min(len(self._firsts[row]), len(self.tokens[row])) - 1 for row in rows]
        deciding = [
            scorer.backend.nodes[Node(n, answer[:depth])]
            for n, (answer, depth) in enumerate(zip(scorer.answers, depths, strict=True))
        ]
        return partial(_read, scorer, teacher, deciding)


def _read(
    scorer: RowScorer, teacher: Teacher | None, deciding: list[int], edits: EditBatch
) -> Reading:
    """``deciding`` numbers each row's token that tells its answer from the other rows'."""
    found = scorer.backend.predict(edits)
    check_finite(logits := found.logits, scorer.adapter.dtype)
    # The greedy tokens need every logit, so the scores are read from those too.
    losses = FromLogits(found.states, logits).cross_entropy(scorer.targets)
    right = logits[0, deciding, scorer.targets[deciding]]
    best, second = logits[0, deciding].topk(2).values.T
    scores = {
        "log-prob": -scorer.by_row(losses)[0],
        "logit-difference": right - second.where(right == best, best),
    }
    if teacher is not None:
        # A token that the model rules out would otherwise add zero times infinity.
        divergences = FromLogits(found.states, logits.nan_to_num()).divergence(teacher)
        scores["kl"] = scorer.by_row(divergences)[0].clamp(min=0)
    by_row = torch.stack([*scores.values()], dim=1).tolist()
    likeliest, starts = iter(logits[0].argmax(-1).tolist()), []
    for answer in scorer.answers:
        greedy = tuple(islice(likeliest, len(answer)))
        starts.append(greedy[: 1 + len(shared_start([greedy, answer]))])
    return [dict(zip(scores, values, strict=True)) for values in by_row], starts


def of_labels(log_probs: Sequence[float], right: int) -> dict[str, float]:
    """The probability scores that a row's labels give, where ``right`` numbers the right one."""
    best_other = max(value for n, value in enumerate(log_probs) if n != right)
    return {"log-prob": log_probs[right], "logit-difference": log_probs[right] - best_other}


def icl_shots(
    methods: Mapping[Any, Any], leader: Steering | None
) -> dict[Any, tuple[Example, ...]]:
    """The shots of the ICL that each method's ``"kl"`` is from: its own, or else the others'.

    Args:
        leader: The method whose shots serve for all those that have none.
    """
    own = {name: _shots_for_icl(method) for name, method in methods.items()}
    others = {_shots_for_icl(leader)} - {None} or set(own.values()) - {None}
    if None in own.values() and len(others) != 1:
        raise NotApplicableError(
            "The 'kl' score is from ICL on a method's shots. A method that has none must be "
            "evaluated beside methods that all have the same shots."
        )
    shared = next(iter(others), None) or ()
    return {name: shared if shots is None else shots for name, shots in own.items()}


def _shots_for_icl(method: Any) -> tuple[Example, ...] | None:
    """A swap with no shots is compared with its own template's prompt, so its shots are empty."""
    shots = getattr(method, "prompt_shots", getattr(method, "demonstrations", ()))
    is_swap = isinstance(method, Steering | Prompted) and method.question.masking is not None
    return tuple(as_examples(shots)) if shots or is_swap else None
