"""Getting a model's answers to many inputs: the one path for every method that prompts it."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from dyvec_tl.edits.batch import EditBatch
from dyvec_tl.edits.edit import Change, Edit, HeadMask
from dyvec_tl.engine.backend import Backend, Finished, Node, answer_nodes
from dyvec_tl.engine.core import Engine, check_not_applied
from dyvec_tl.engine.memory import Batcher
from dyvec_tl.engine.predictions import check_finite
from dyvec_tl.models import Adapter
from dyvec_tl.progress import track
from dyvec_tl.prompts import Template, Tokens, shared_start
from dyvec_tl.tasks.examples import Example

MIN_NEW_TOKENS = 16

GiveUp = Callable[[int, str], bool]
"""Given an input's number and the start of its answer, whether to decode no more of it."""


class Forcing(NamedTuple):
    """Also run each input's right answer, and show ``read`` the model's predictions along it.

    Attributes:
        answers: Each right answer's tokens, with the tokens that end an open one.
        read: Gets a method's number, some inputs' numbers, and each one's ``[token, vocab]``
            log-probabilities.
    """

    answers: Sequence[Tokens]
    read: Callable[[int, list[int], list[Tensor]], None]


class Answer(NamedTuple):
    """A method's answer to one input.

    Attributes:
        text: The predicted label, or the decoded answer.
        first_token: The likeliest first token in the whole vocabulary, for a method that has one.
        prompt_tokens: The prompt's length in tokens.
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
    forcing: Forcing | None = None,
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
        forced = forcing.answers[len(prompts) - 1 : len(prompts)] if forcing else ()
        needed = max(map(len, [*options[-1], *forced]), default=1) - 1
        if len(prompts[-1]) + needed > encoder.context:
            encoder.prompt(text, question.demonstrations, needed)  # It refuses, and says why.
        room = max(room, needed)
    is_masked = any(isinstance(edit, HeadMask) for edit in edits)
    spans = encoder.spans(prompts, question.demonstrations) if is_masked else None
    engine = Engine(adapter, prompts, room, [edit.site for edit in edits], spans=spans)
    batcher = Batcher()

    def prepare(rows: list[int], paths: list[list[Tokens]]) -> Backend:
        return engine.prepare(rows, (n for r, c in enumerate(paths) for n in _nodes(r, c)))

    def is_over(row: int, tokens: Sequence[int]) -> bool:
        text, has_ended = encoder.read(tokens)
        is_full = len(prompts[row]) + len(tokens) > encoder.context or len(tokens) >= max_new_tokens
        return has_ended or is_full or bool(give_up and give_up(row, text))

    def work(batch: list[int], part: slice) -> dict[int, tuple[Answer, ...]]:
        rows, answers = batch[part], []
        forced = [[forcing.answers[row]] if forcing else [] for row in rows]
        backend = prepare(rows, [options[row] + own for row, own in zip(rows, forced, strict=True)])
        for number, method in enumerate(methods):
            start, batch_edits = time.perf_counter(), EditBatch.of([method], adapter.device)
            decoded: dict[int, Sequence[int]] = {}
            if labels or forcing:
                (logits,) = backend.predict(batch_edits).logits
                check_finite(logits, adapter.dtype)
            if forcing:
                paths = [answer_nodes(n, own) for n, (own,) in enumerate(forced)]
                along = [logits[[backend.nodes[node] for node in path]] for path in paths]
                forcing.read(number, rows, [part.log_softmax(-1) for part in along])
            if labels:
                answers.append(_classify(backend, logits, labels, [options[row] for row in rows]))
            else:
                if forcing:
                    known = _followed([forcing.answers[row] for row in rows], along)
                    decoded = _ended(rows, known, is_over)
                    going = {n: known[n] for n, row in enumerate(rows) if row not in decoded}
                    if going and give_up:  # One more token shows most of these to be wrong.
                        decoded |= _ended(rows, _extended(backend, batch_edits, going), is_over)
                if left := [row for row in rows if row not in decoded]:
                    fresh = prepare(left, [[]] * len(left)) if forcing else backend
                    decoded |= _generate(fresh, batch_edits, left, is_over)
                texts = {row: encoder.read(tokens)[0] for row, tokens in decoded.items()}
                answers.append([Answer(texts[n], decoded[n][0], len(prompts[n])) for n in rows])
            seconds[number] += time.perf_counter() - start
        return dict(zip(rows, zip(*answers, strict=True), strict=True))

    found: dict[int, tuple[Answer, ...]] = {}
    nodes = len(_nodes(0, options[0] + ([max(forcing.answers, key=len)] if forcing else [])))
    for batch in track(list(engine.batches(nodes)), "Answering"):
        for part in batcher.map(partial(work, batch), len(batch), len(batch)):
            found |= part
    return [[found[row][n] for row in range(len(inputs))] for n in range(len(methods))]


def _nodes(prompt: int, labels: list[Tokens]) -> list[Node]:
    along = [node for label in labels for node in answer_nodes(prompt, label)]
    return list(dict.fromkeys([Node(prompt), *along]))


def _classify(
    backend: Backend, logits: Tensor, labels: tuple[str, ...], choices: list[list[Tokens]]
) -> list[Answer]:
    """The label with the highest summed log-probability in each row."""
    lookups = [
        (row * len(labels) + number, backend.nodes[node], token)
        for row, options in enumerate(choices)
        for number, label in enumerate(options)
        for node, token in zip(answer_nodes(row, label), label, strict=True)
    ]
    sums, nodes, tokens = torch.tensor(lookups, device=logits.device).T
    log_probs = (logits[nodes, tokens] - logits.logsumexp(-1)[nodes]).cpu().double()
    scores = log_probs.new_zeros(len(choices) * len(labels))
    scores = scores.index_add(0, sums.cpu(), log_probs).view(len(choices), -1)
    texts = [labels[best] for best in scores.argmax(1).tolist()]
    firsts = logits[[backend.nodes[Node(row)] for row in range(len(choices))]].argmax(-1).tolist()
    return list(map(Answer, texts, firsts, map(len, backend.prompts), map(tuple, scores.tolist())))


def _followed(answers: Sequence[Tokens], logits: list[Tensor]) -> dict[int, Tokens]:
    """Each prompt's greedy answer, up to the token at which it leaves the right answer's path."""
    found, likeliest = {}, iter(torch.cat(logits).argmax(-1).tolist())
    for prompt, answer in enumerate(answers):
        greedy = tuple(islice(likeliest, len(answer)))
        found[prompt] = greedy[: 1 + len(shared_start([greedy, answer]))]
    return found


def _extended(backend: Backend, edits: EditBatch, known: dict[int, Tokens]) -> dict[int, Tokens]:
    """These prompts' greedy answers with one more token each, if the model's window has room."""
    further = backend.with_nodes(n for p, own in known.items() for n in answer_nodes(p, (*own, 0)))
    if further.limit < 1:
        return {}
    check_finite(logits := further.predict(edits).logits[0], backend.adapter.dtype)
    best = logits.argmax(-1).tolist()
    return {p: (*own, best[further.nodes[Node(p, own)]]) for p, own in known.items()}


def _ended(
    rows: list[int], known: dict[int, Tokens], is_over: Finished
) -> dict[int, Sequence[int]]:
    """The answers that end within their known tokens, by their inputs' numbers."""
    found: dict[int, Sequence[int]] = {}
    for prompt, tokens in known.items():
        starts = (tokens[:n] for n in range(1, len(tokens) + 1))
        if answer := next((start for start in starts if is_over(rows[prompt], start)), None):
            found[rows[prompt]] = answer
    return found


def _generate(
    backend: Backend, edits: EditBatch, rows: list[int], is_over: Finished
) -> dict[int, Sequence[int]]:
    def greedy(logits: Tensor) -> Tensor:
        check_finite(logits, backend.adapter.dtype)
        return logits.argmax(-1)

    decoded = backend.decode(edits, lambda n, tokens: is_over(rows[n], tokens), greedy)
    return dict(zip(rows, decoded, strict=True))
