"""Getting a model's answers to many inputs: the one path for every method that prompts it."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dyvec_tl.engine.backend import Backend, Node, answer_nodes
from dyvec_tl.engine.core import Engine, check_not_applied
from dyvec_tl.engine.memory import Batcher
from dyvec_tl.engine.predictions import check_finite
from dyvec_tl.interventions.batch import EditBatch
from dyvec_tl.interventions.edits import Change, Edit, HeadMask
from dyvec_tl.models import Adapter
from dyvec_tl.progress import track
from dyvec_tl.prompts import Encoder, Template, Tokens
from dyvec_tl.tasks.examples import Example

MIN_NEW_TOKENS = 16

GiveUp = Callable[[int, str], bool]
"""Given an input's number and the start of its answer, whether to decode no more of it."""


class Answer(NamedTuple):
    """A method's answer to one input.

    Attributes:
        first_token: The likeliest first token in the whole vocabulary, for a method that has one.
        label_log_probs: Each label's summed log-probability, in a classification task.
    """

    text: str
    first_token: int | None = None
    prompt_tokens: int = 0
    label_log_probs: tuple[float, ...] = ()


class Question(NamedTuple):
    """How inputs are put to the model. Methods that agree on it can share their prefixes."""

    template: Template
    labels: tuple[str, ...] | None
    demonstrations: tuple[Example, ...] = ()


@torch.no_grad()
def answer_each(
    adapter: Adapter,
    question: Question,
    methods: Sequence[Sequence[Change]],
    inputs: Sequence[str],
    max_new_tokens: int,
    give_up: GiveUp | None = None,
    own_seconds: list[float] | None = None,
) -> list[list[Answer]]:
    """The answers under each list of edits. The prefixes run once for all of them.

    Args:
        own_seconds: To each method's entry is added the time that wasn't spent on shared work.
    """
    seconds = [0.0] * len(methods) if own_seconds is None else own_seconds
    if not inputs:
        return [[] for _ in methods]
    edits = [edit for method in methods for edit in method]
    check_not_applied(adapter, (edit.latents for edit in edits if isinstance(edit, Edit)))
    encoder, labels = adapter.encoder(question.template), question.labels
    options, prompts, room = [], [], 0 if labels else max_new_tokens - 1
    for text in inputs:
        prompts.append(encoder.prompt(text, question.demonstrations))
        options.append(encoder.labels(text, labels) if labels else [])
        needed = max(map(len, options[-1]), default=1) - 1
        if len(prompts[-1]) + needed > encoder.context:
            encoder.prompt(text, question.demonstrations, needed)  # It refuses, and says why.
        room = max(room, needed)
    is_masked = any(isinstance(edit, HeadMask) for edit in edits)
    spans = encoder.spans(prompts, question.demonstrations) if is_masked else None
    engine = Engine(adapter, prompts, room, [edit.site for edit in edits], spans=spans)
    batcher = Batcher()

    def work(batch: list[int], part: slice) -> dict[int, tuple[Answer, ...]]:
        rows = batch[part]
        choices = [options[row] for row in rows]
        backend = engine.prepare(rows, (n for r, c in enumerate(choices) for n in _nodes(r, c)))
        if labels:
            each = _classify(backend, methods, labels, choices)
        else:
            stop = give_up and (lambda row, text: give_up(rows[row], text))
            each = (_generate(backend, m, encoder, max_new_tokens, stop) for m in methods)
        answers = []
        for number in range(len(methods)):
            start = time.perf_counter()
            answers.append(next(each))
            seconds[number] += time.perf_counter() - start
        return dict(zip(rows, zip(*answers, strict=True), strict=True))

    found: dict[int, tuple[Answer, ...]] = {}
    for batch in track(list(engine.batches(len(_nodes(0, options[0])))), "Answering"):
        for part in batcher.map(partial(work, batch), len(batch), len(batch)):
            found |= part
    return [[found[row][n] for row in range(len(inputs))] for n in range(len(methods))]


def _nodes(prompt: int, labels: list[Tokens]) -> list[Node]:
    along = [node for label in labels for node in answer_nodes(prompt, label)]
    return list(dict.fromkeys([Node(prompt), *along]))


def _classify(
    backend: Backend,
    methods: Sequence[Sequence[Change]],
    labels: tuple[str, ...],
    choices: list[list[Tokens]],
) -> Iterator[list[Answer]]:
    """For each method, the label with the highest summed log-probability in each row."""
    lookups = [
        (row * len(labels) + number, backend.nodes[node], token)
        for row, options in enumerate(choices)
        for number, label in enumerate(options)
        for node, token in zip(answer_nodes(row, label), label, strict=True)
    ]
    device = backend.adapter.device
    sums, nodes, tokens = torch.tensor(lookups, device=device).T
    ends = [backend.nodes[Node(row)] for row in range(len(choices))]
    lengths = list(map(len, backend.prompts))
    for edits in methods:
        (logits,) = backend.predict(EditBatch.of([edits], device)).logits
        check_finite(logits, backend.adapter.dtype)
        log_probs = (logits[nodes, tokens] - logits.logsumexp(-1)[nodes]).cpu().double()
        scores = log_probs.new_zeros(len(choices) * len(labels))
        scores = scores.index_add(0, sums.cpu(), log_probs).view(len(choices), -1)
        texts = [labels[best] for best in scores.argmax(1).tolist()]
        firsts = logits[ends].argmax(-1).tolist()
        yield list(map(Answer, texts, firsts, lengths, map(tuple, scores.tolist())))


def _generate(
    backend: Backend, edits: Sequence[Change], encoder: Encoder, limit: int, give_up: GiveUp | None
) -> list[Answer]:
    """Decode greedily, to the end of the line."""

    def finished(row: int, tokens: Sequence[int]) -> bool:
        text, has_ended = encoder.read(tokens)
        is_full = len(backend.prompts[row]) + len(tokens) > encoder.context or len(tokens) >= limit
        return has_ended or is_full or bool(give_up and give_up(row, text))

    def greedy(logits: Tensor) -> Tensor:
        check_finite(logits, backend.adapter.dtype)
        return logits.argmax(-1)

    decoded = backend.decode(EditBatch.of([edits], backend.adapter.device), finished, greedy)
    return [
        Answer(encoder.read(tokens)[0], tokens[0], len(prompt))
        for tokens, prompt in zip(decoded, backend.prompts, strict=True)
    ]
