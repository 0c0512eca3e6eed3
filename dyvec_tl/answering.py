"""Getting a model's answers to many inputs: the one path for every method that prompts it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from dyvec_tl.injection import Injection
from dyvec_tl.models import Lens, Model, lens_of
from dyvec_tl.progress import track
from dyvec_tl.prompts import Encoder, Template, Tokens
from dyvec_tl.runners import Node, Runner, Runners, answer_nodes
from dyvec_tl.runners.memory import Batcher, cache_budget, token_budget
from dyvec_tl.tasks.examples import Example

MIN_NEW_TOKENS = 16
_PREFIX_SHARE = 3  # A prefix token isn't unembedded, so a pass can hold more of them.


class Answer(NamedTuple):
    """A method's answer to one input."""

    text: str
    first_token: int | None = None
    """The likeliest first token in the whole vocabulary, for a method that has one."""
    prompt_tokens: int = 0
    label_log_probs: tuple[float, ...] = ()


class Method(Protocol):
    """Anything that ``evaluate`` can score: a vector, a baseline, or a user's own."""

    @property
    def template(self) -> Template: ...

    @property
    def labels(self) -> tuple[str, ...] | None: ...

    def answer(self, model: Model, inputs: Sequence[str], max_new_tokens: int) -> list[Answer]: ...


@dataclass(frozen=True, eq=False)
class Prompted:
    """A method that is a prompt and, perhaps, an injection.

    Attributes:
        label_prior: Log-probabilities to subtract from the labels' before choosing one.
        settings: What the method chose on the shots, for reports.
        candidates: For a method that chose a layer, its injection at every layer.
    """

    template: Template
    labels: tuple[str, ...] | None
    demonstrations: tuple[Example, ...] = ()
    injection: Injection | None = None
    label_prior: tuple[float, ...] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    candidates: Injection | None = None

    @property
    def prompt_key(self) -> tuple[Any, ...]:
        """Methods with equal keys see the same prompts."""
        return self.template, self.labels, self.demonstrations

    def answer(self, model: Model, inputs: Sequence[str], max_new_tokens: int) -> list[Answer]:
        return answer_together(lens_of(model), [self], inputs, max_new_tokens)[0]


@torch.no_grad()
def answer_together(
    lens: Lens, methods: Sequence[Prompted], inputs: Sequence[str], max_new_tokens: int
) -> list[list[Answer]]:
    """Each method's answers, for methods with one ``prompt_key``. The prefixes run once for all."""
    if not inputs:
        return [[] for _ in methods]
    encoder, labels = lens.encoder(methods[0].template), methods[0].labels
    options = [encoder.labels(text, labels) if labels else [] for text in inputs]
    rooms = [max(map(len, tokens), default=1) - 1 for tokens in options]
    prompts = [
        encoder.prompt(text, methods[0].demonstrations, room)
        for text, room in zip(inputs, rooms, strict=True)
    ]
    room = max(rooms) if labels else max_new_tokens - 1
    runners, batcher = Runners(lens, prompts, room), Batcher()

    def work(batch: list[int], part: slice) -> list[tuple[int, list[Answer]]]:
        rows = batch[part]
        choices = [options[row] for row in rows]
        nodes = [node for n, tokens in enumerate(choices) for node in _nodes(n, tokens)]
        runner = runners.make([prompts[row] for row in rows], nodes)
        by_method = [
            _classify(runner, method, choices)
            if labels
            else _generate(runner, method, encoder, max_new_tokens)
            for method in methods
        ]
        return list(zip(rows, map(list, zip(*by_method, strict=True)), strict=True))

    found: dict[int, list[Answer]] = {}
    planned = batches(lens, prompts, len(runners.shared), len(_nodes(0, options[0])), room)
    for batch in track(list(planned), "Answering"):
        for part in batcher.map(partial(work, batch), len(batch), len(batch)):
            found.update(part)
    return [[found[row][n] for row in range(len(inputs))] for n in range(len(methods))]


def _nodes(prompt: int, labels: list[Tokens]) -> list[Node]:
    along = [node for label in labels for node in answer_nodes(prompt, label)]
    return list(dict.fromkeys([Node(prompt), *along]))


def batches(
    lens: Lens, prompts: list[Tokens], shared: int, nodes: int, room: int
) -> Iterator[list[int]]:
    """Rows of like length together, longest first, in batches that fit the memory.

    The prompts start with ``shared`` common tokens, and each has ``nodes`` places to unembed.
    """
    order = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
    tokens, cached, start = token_budget(lens), cache_budget(lens), 0
    while start < len(order):
        longest = len(prompts[order[start]])
        limits = tokens // nodes, _PREFIX_SHARE * tokens // (longest - shared)
        size = max(1, min(*limits, cached // (longest + room)))
        yield order[start : start + size]
        start += size


def _classify(runner: Runner, method: Prompted, choices: list[list[Tokens]]) -> list[Answer]:
    """Pick the label with the highest summed log-probability."""
    assert method.labels is not None
    log_probs = runner.logits(method.injection)[0].float().log_softmax(-1)
    lookups = [
        (runner.nodes[node], token)
        for row, labels in enumerate(choices)
        for label in labels
        for node, token in zip(answer_nodes(row, label), label, strict=True)
    ]
    values = iter(log_probs[tuple(torch.tensor(lookups).T)].tolist())
    firsts = log_probs.argmax(-1).tolist()
    answers = []
    for row, labels in enumerate(choices):
        scores = tuple(sum(next(values) for _ in label) for label in labels)
        best = max(range(len(scores)), key=lambda n: scores[n] - _prior(method, n))
        first = None if method.label_prior else firsts[runner.nodes[Node(row)]]
        answers.append(Answer(method.labels[best], first, len(runner.prompts[row]), scores))
    return answers


def _prior(method: Prompted, label: int) -> float:
    return method.label_prior[label] if method.label_prior else 0.0


def _generate(runner: Runner, method: Prompted, encoder: Encoder, limit: int) -> list[Answer]:
    """Decode greedily, to the end of the line."""

    def finished(row: int, tokens: Sequence[int]) -> bool:
        full = len(runner.prompts[row]) + len(tokens) > encoder.context
        return full or len(tokens) >= limit or encoder.read(tokens)[1]

    decoded = runner.decode(method.injection, finished)
    return [
        Answer(encoder.read(tokens)[0], tokens[0], len(prompt))
        for tokens, prompt in zip(decoded, runner.prompts, strict=True)
    ]
