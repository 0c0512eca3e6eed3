"""Getting a model's answers to many inputs: the one path for every method that prompts it."""

import time
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from dyvec_tl.edits.batch import EditBatch
from dyvec_tl.edits.edit import Change, Edit
from dyvec_tl.engine.backend import Backend, Finished, Node, answer_nodes
from dyvec_tl.engine.core import Engine, check_not_applied
from dyvec_tl.engine.predictions import check_finite
from dyvec_tl.models import Adapter
from dyvec_tl.prompts import Tokens, shared_start
from dyvec_tl.prompts.question import Question
from dyvec_tl.tasks.choices import offered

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
        label_log_probs: Each label's summed log-probability, in a classification task. It is
            minus infinity for an option that a multiple-choice question lacks.
    """

    text: str
    first_token: int | None = None
    prompt_tokens: int = 0
    label_log_probs: tuple[float, ...] = ()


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
    options = [encoder.labels(text, labels) if labels else [] for text in inputs]
    right = [[answer] for answer in forcing.answers] if forcing else [[] for _ in inputs]
    paths = [own + forced for own, forced in zip(options, right, strict=True)]
    rooms = [max(map(len, own), default=1) - 1 for own in paths]
    prompts, views = question.prompts(encoder, inputs, rooms)
    room = max(*rooms, 0 if labels else max_new_tokens - 1)
    engine = Engine(adapter, prompts, room, [edit.site for edit in edits], views=views)

    def is_over(row: int, tokens: Sequence[int]) -> bool:
        text, has_ended = encoder.read(tokens)
        is_full = (
            len(prompts[row]) + engine.views[row].shift + len(tokens) > encoder.context
            or len(tokens) >= max_new_tokens
        )
        return has_ended or is_full or bool(give_up and give_up(row, text))

    def work(rows: list[int]) -> Iterable[tuple[Answer, ...]]:
        nodes = [node for n, row in enumerate(rows) for node in _nodes(n, paths[row])]
        backend, answers = engine.prepare(rows, nodes), []
        for number, method in enumerate(methods):
            start, batch_edits = time.perf_counter(), EditBatch.of([method], adapter.device)
            decoded: dict[int, Sequence[int]] = {}
            if labels or forcing:
                (logits,) = backend.predict(batch_edits).logits
                check_finite(logits, adapter.dtype)
            if forcing:
                forced = [answer_nodes(n, forcing.answers[row]) for n, row in enumerate(rows)]
                along = [logits[[backend.nodes[node] for node in path]] for path in forced]
                forcing.read(number, rows, [part.log_softmax(-1) for part in along])
            if labels:
                own = [options[row] for row in rows], [inputs[row] for row in rows]
                answers.append(_classify(backend, logits, labels, *own))
            else:
                if forcing:
                    known = _followed([forcing.answers[row] for row in rows], along)
                    decoded = _ended(rows, known, is_over)
                    going = {n: known[n] for n, row in enumerate(rows) if row not in decoded}
                    if going and give_up:  # One more token shows most of these to be wrong.
                        decoded |= _ended(rows, _extended(backend, batch_edits, going), is_over)
                if left := [row for row in rows if row not in decoded]:
                    fresh = engine.prepare(left) if forcing else backend
                    decoded |= _generate(fresh, batch_edits, left, is_over)
                texts = {row: encoder.read(tokens)[0] for row, tokens in decoded.items()}
                answers.append([Answer(texts[n], decoded[n][0], len(prompts[n])) for n in rows])
            seconds[number] += time.perf_counter() - start
        return zip(*answers, strict=True)

    found = engine.map(
        work, len(_nodes(0, max(paths, key=lambda own: sum(map(len, own))))), "Answering"
    )
    return [list(answers) for answers in zip(*found, strict=True)]


def _nodes(prompt: int, labels: list[Tokens]) -> list[Node]:
    along = [node for label in labels for node in answer_nodes(prompt, label)]
    return list(dict.fromkeys([Node(prompt), *along]))


def _classify(
    backend: Backend,
    logits: Tensor,
    labels: tuple[str, ...],
    choices: list[list[Tokens]],
    inputs: list[str],
) -> list[Answer]:
    """The label with the highest summed log-probability in each row, among those that it offers."""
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
    offers = [offered(text, labels) for text in inputs]
    scores[scores.new_tensor([[x not in own for x in labels] for own in offers]) > 0] = -torch.inf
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
    """These prompts' greedy answers with one more token each."""
    further = backend.with_nodes(n for p, own in known.items() for n in answer_nodes(p, (*own, 0)))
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
