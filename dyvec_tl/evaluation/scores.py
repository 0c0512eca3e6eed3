"""Scores for one row, besides an exact match: of the answer's text, or of its probability."""

import json
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import filterfalse
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.engine.answering import Answer, Forcing
from dyvec_tl.engine.scoring import scored_tokens
from dyvec_tl.errors import NotApplicableError
from dyvec_tl.evaluation.methods import Prompted
from dyvec_tl.methods.latents import Extractor
from dyvec_tl.methods.steering import Steering
from dyvec_tl.models import Adapter
from dyvec_tl.prompts import Encoder
from dyvec_tl.tasks.examples import Example, Shots, as_examples

TextScore = Callable[[str, str], float]
Score = str | TextScore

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


class Probabilities:
    """Collects each method's probability scores while its rows are answered.

    Args:
        shots: The demonstrations of the ICL that ``"kl"`` is from, if it is wanted.
    """

    def __init__(
        self, adapter: Adapter, encoder: Encoder, rows: Shots, shots: Sequence[Example] | None
    ) -> None:
        self._rows, self._shots = rows, shots
        self.forcing = Forcing(scored_tokens(encoder, rows, whole_answers=True), self._read)
        self._first = list(map(len, scored_tokens(encoder, rows, whole_answers=False)))
        self._found: dict[tuple[int, int], list[float]] = {}
        if shots is not None:
            extractor = Extractor(adapter, encoder.template, store=False)

            @lru_cache(maxsize=1)
            def icl(numbers: tuple[int, ...]) -> list[Tensor]:
                answers = [self.forcing.answers[n] for n in numbers]
                found = extractor.extract([(shots, rows[n]) for n in numbers], None, answers)
                return [logits.log_softmax(-1) for logits in found.logits]

            self._icl = icl

    def of(self, name: str, method: int, answers: Sequence[Answer]) -> list[float]:
        """One of ``OF_PROBABILITIES``, for each row."""
        if name == "logit-difference" and (labels := self._rows.labels):
            scores = [dict(zip(labels, a.label_log_probs, strict=True)) for a in answers]
            pairs = zip(scores, self._rows, strict=True)
            return [own.pop(row.output) - max(own.values()) for own, row in pairs]
        return [self._found[method, n][OF_PROBABILITIES.index(name)] for n in range(len(answers))]

    def _read(
        self, method: int, rows: list[int], found: list[Float[Tensor, "token vocab"]]
    ) -> None:
        teachers, measures = self._icl(tuple(rows)) if self._shots is not None else found, []
        for row, log_probs, icl in zip(rows, found, teachers, strict=True):
            tokens, first = self.forcing.answers[row], self._first[row]
            right = log_probs.gather(1, torch.tensor(tokens, device=log_probs.device)[:, None])[
                :, 0
            ]
            at = min(first, len(tokens)) - 1
            best, second = log_probs[at].topk(2).values
            margin = right[at] - second.where(right[at] == best, best)
            kl = (
                (icl.exp() * (icl - log_probs).nan_to_num()).sum()
                if icl is not log_probs
                else 0 * margin
            )
            measures.append(torch.stack([right.sum(), margin, kl]))
        self._found |= zip(
            [(method, row) for row in rows], torch.stack(measures).tolist(), strict=True
        )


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
