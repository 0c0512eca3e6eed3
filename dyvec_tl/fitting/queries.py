"""More queries from no more data: the model continues the shots with examples of its own."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from dyvec_tl.engine.answering import answers_to
from dyvec_tl.engine.backend import UNEDITED
from dyvec_tl.engine.core import Engine
from dyvec_tl.engine.predictions import check_finite
from dyvec_tl.models import Adapter
from dyvec_tl.prompts import Encoder
from dyvec_tl.prompts.question import Question
from dyvec_tl.tasks.examples import Example, Shots
from dyvec_tl.tasks.task import input_key

_DRAWS_PER_QUERY = 1.5  # Some draws repeat, or never end.
_FEWEST_TO_TELL, _NEARLY_ALL = 8, 0.95


@torch.no_grad()
def sample_examples(
    adapter: Adapter, encoder: Encoder, shots: Shots, n: int, generator: torch.Generator
) -> list[Example]:
    """Up to ``n`` new inputs, sampled after the shots, each with the answer that ICL gives it."""
    opening = encoder.opening(shots)
    longest = max(len(encoder.prompt(shot.input)) for shot in shots)
    input_limit = longest - len(encoder.prompt("")) + 3
    if len(opening) + longest + 3 + _answer_limit(encoder, shots) > encoder.context:
        return []

    def finished(_: int, tokens: Sequence[int]) -> bool:
        return len(tokens) >= input_limit or encoder.read(tokens, "input")[1]

    def choose(logits: Tensor) -> Tensor:
        check_finite(logits, adapter.dtype)
        return torch.multinomial(logits.softmax(-1).cpu(), 1, generator=generator)[:, 0]

    def write(batch: list[int]) -> list[list[int]]:
        return engine.prepare(batch).decode(UNEDITED, finished, choose)

    engine = Engine(adapter, [opening] * round(n * _DRAWS_PER_QUERY), input_limit)
    known, texts = {input_key(shot.input) for shot in shots}, []
    for tokens in engine.map(write, 1, "Writing queries"):
        text, has_ended = encoder.read(tokens, "input")
        is_new = text and has_ended and input_key(text) not in known
        if is_new and len(encoder.prompt(text)) <= longest + 3:
            known.add(input_key(text))
            texts.append(text)
    return answered_by_icl(adapter, encoder, shots, texts[:n])


def answered_by_icl(
    adapter: Adapter, encoder: Encoder, shots: Shots, texts: list[str]
) -> list[Example]:
    """Each input with ICL's answer, unless that is empty.

    If ICL gives nearly every input one label, each label's mean score is taken away first. That is
    Batch Calibration (Zhou et al., 2024).
    """
    icl = Question(encoder.template, shots.labels, tuple(shots))
    answers = answers_to(adapter, icl, (), texts, _answer_limit(encoder, shots))
    outputs = [answer.text for answer in answers]
    if shots.labels and _is_one_label(outputs):
        scores = torch.tensor([answer.label_log_probs for answer in answers])
        means = scores.where(scores.isfinite(), torch.nan).nanmean(0).nan_to_num()
        outputs = [shots.labels[best] for best in (scores - means).argmax(1).tolist()]
    return [Example(*row) for row in zip(texts, outputs, strict=True) if row[1]]


def is_copied(row: Example, shots: Shots) -> bool:
    """Whether a row's answer only repeats its input, in a task where most answers don't."""

    def repeats(example: Example) -> bool:
        return example.output.strip() == example.input.strip()

    return repeats(row) and sum(map(repeats, shots)) < len(shots) / 2


def _is_one_label(answers: Sequence[str]) -> bool:
    """Whether there are enough answers to tell, and nearly all are the same."""
    commonest = max(Counter(answers).values(), default=0)
    return len(answers) >= _FEWEST_TO_TELL and commonest >= _NEARLY_ALL * len(answers)


def _answer_limit(encoder: Encoder, shots: Shots) -> int:
    return max(len(encoder.answer(*shot)) for shot in shots) + 2
