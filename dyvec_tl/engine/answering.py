"""Getting a model's answers to many inputs: the one path for every method that prompts it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.edits.batch import EditBatch
from dyvec_tl.edits.edit import Change
from dyvec_tl.engine.backend import Backend, Node, answer_nodes
from dyvec_tl.engine.core import Engine, check_not_applied
from dyvec_tl.engine.predictions import check_finite
from dyvec_tl.models import Adapter, Model, adapt
from dyvec_tl.prompts import Template, Tokens
from dyvec_tl.prompts.question import Question
from dyvec_tl.tasks.choices import offered
from dyvec_tl.tasks.examples import Example

T = TypeVar("T")

MIN_NEW_TOKENS = 16

GiveUp = Callable[[int, str], bool]
"""Given an input's number and the start of its answer, whether to decode no more of it."""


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


class Predictor(ABC):
    """The base of the library's own methods, which gives each its ``predict``."""

    template: Template

    @abstractmethod
    def answer(self, model: Model, inputs: Sequence[str], max_new_tokens: int) -> list[Answer]:
        """Return an ``Answer`` for each of the ``inputs``, of at most ``max_new_tokens`` tokens."""

    def predict(
        self,
        model: Model,
        inputs: Iterable[str],
        *,
        max_new_tokens: int | None = None,
        tokenizer: Any = None,
    ) -> list[str]:
        """Return the model's answer to each input.

        In classification that is the likeliest label. An open answer is decoded greedily to the end
        of its line, or of its turn under a multiline template.

        Args:
            inputs: The input texts, without the template.
            max_new_tokens: The longest answer to decode. The default is twice the shots' longest
                answer, with a small minimum.
        """
        texts = [inputs] if isinstance(inputs, str) else list(inputs)
        if wrong := [text for text in texts if not isinstance(text, str)]:
            raise ValueError(f"Inputs must be strings, but one is {wrong[0]!r:.60}.")
        adapter = adapt(model, tokenizer)
        if max_new_tokens is None:
            encoder = adapter.encoder(self.template)
            lengths = [2 * len(encoder.answer(*shot)) for shot in examples_of(self)]
            max_new_tokens = max([MIN_NEW_TOKENS, *lengths])
        return [answer.text for answer in self.answer(adapter, texts, max_new_tokens)]


def examples_of(method: Any) -> list[Example]:
    """The examples that any method holds: its shots, its demonstrations and its intervention's."""
    inner = getattr(method, "intervention", None)
    own = [*getattr(method, "shots", ()), *getattr(method, "demonstrations", ())]
    return own if inner is None else own + examples_of(inner)


@torch.no_grad()
def answers_to(
    adapter: Adapter, question: Question, edits: Sequence[Change], inputs: Sequence[str], limit: int
) -> list[Answer]:
    """Each input's answer under the ``edits``, in at most ``limit`` tokens."""
    if not inputs:
        return []
    answerer = Answerer(adapter, question, [edits], inputs, limit)
    batch = EditBatch.of([edits], adapter.device)
    return answerer.map(lambda rows: [answerer.answers(answerer.prepare(rows), rows, batch)])[0]


class Answerer:
    """Puts one question to the model for many inputs, a batch of rows at a time.

    Args:
        methods: The lists of edits that the inputs will be answered under.
        right: Each input's right answer, if that will be scored on the same prefixes.
    """

    def __init__(
        self,
        adapter: Adapter,
        question: Question,
        methods: Sequence[Sequence[Change]],
        inputs: Sequence[str],
        max_new_tokens: int,
        give_up: GiveUp | None = None,
        right: Sequence[Tokens] | None = None,
    ) -> None:
        edits = [edit for method in methods for edit in method]
        check_not_applied(adapter, edits)
        self._inputs, self._limit, self._give_up = inputs, max_new_tokens, give_up
        self._encoder, self._labels = adapter.encoder(question.template), question.labels
        self._options = [
            self._encoder.labels(text, self._labels) if self._labels else [] for text in inputs
        ]
        self._paths = [[*own, right[n]] if right else own for n, own in enumerate(self._options)]
        rooms = [max(map(len, own), default=1) - 1 for own in self._paths]
        prompts, views = question.prompts(self._encoder, inputs, rooms)
        room = max(*rooms, 0 if self._labels else max_new_tokens - 1)
        self.engine = Engine(adapter, prompts, room, [edit.site for edit in edits], views=views)

    def map(self, work: Callable[[list[int]], Iterable[Iterable[T]]]) -> list[list[T]]:
        """Each method's results on all the rows, where ``work`` gives each one's on a batch."""
        nodes = _nodes(0, max(self._paths, key=lambda own: sum(map(len, own))))
        by_row = self.engine.map(
            lambda rows: zip(*work(rows), strict=True), len(nodes), "Answering"
        )
        return [list(results) for results in zip(*by_row, strict=True)]

    def prepare(self, rows: list[int]) -> Backend:
        """Run these rows' prefixes."""
        nodes = [node for n, row in enumerate(rows) for node in _nodes(n, self._paths[row])]
        return self.engine.prepare(rows, nodes)

    def warm_up(self) -> None:
        """Do what is done only once for all the rows: the self-check, and their shared tokens."""
        lengths = list(map(len, self.engine.prompts))
        self.prepare(sorted({lengths.index(min(lengths)), lengths.index(max(lengths))}))

    def answers(
        self, backend: Backend, rows: list[int], edits: EditBatch, starts: Sequence[Tokens] = ()
    ) -> list[Answer]:
        """The answers to a prepared batch, under edits of one sample.

        Args:
            starts: The first tokens of each row's greedy answer, if they are known already.
        """
        if self._labels:
            options, inputs = [self._options[n] for n in rows], [self._inputs[n] for n in rows]
            return _classified(backend, _logits(backend, edits), self._labels, options, inputs)
        decoded = self._decoded(backend, rows, edits, starts)
        return [
            Answer(self._encoder.read(decoded[n])[0], decoded[n][0], len(prompt))
            for n, prompt in enumerate(backend.prompts)
        ]

    def _decoded(
        self, backend: Backend, rows: list[int], edits: EditBatch, starts: Sequence[Tokens]
    ) -> dict[int, Sequence[int]]:
        """Each greedy answer's tokens, by its place in the batch."""

        def greedy(logits: Tensor) -> Tensor:
            check_finite(logits, backend.adapter.dtype)
            return logits.argmax(-1)

        decoded = self._ended(rows, dict(enumerate(starts)))
        if going := {n: start for n, start in enumerate(starts) if n not in decoded}:
            # One more token shows most of these to be wrong.
            decoded |= self._ended(rows, _extended(backend, edits, going))
        if left := [Node(n) for n in range(len(rows)) if n not in decoded]:
            backend = backend if left == list(backend.nodes) else backend.with_nodes(left)
            found = backend.decode(edits, lambda n, tokens: self._is_over(rows[n], tokens), greedy)
            decoded |= {node.prompt: found[node.prompt] for node in left}
        return decoded

    def _ended(self, rows: list[int], known: dict[int, Tokens]) -> dict[int, Sequence[int]]:
        """The answers that end within their known tokens."""
        found: dict[int, Sequence[int]] = {}
        for n, tokens in known.items():
            starts = (tokens[:length] for length in range(1, len(tokens) + 1))
            if answer := next((one for one in starts if self._is_over(rows[n], one)), None):
                found[n] = answer
        return found

    def _is_over(self, row: int, tokens: Sequence[int]) -> bool:
        text, has_ended = self._encoder.read(tokens)
        length = len(self.engine.prompts[row]) + self.engine.views[row].shift + len(tokens)
        is_full = length > self._encoder.context or len(tokens) >= self._limit
        return has_ended or is_full or bool(self._give_up and self._give_up(row, text))


def _nodes(prompt: int, paths: list[Tokens]) -> list[Node]:
    along = [node for path in paths for node in answer_nodes(prompt, path)]
    return list(dict.fromkeys([Node(prompt), *along]))


def _logits(backend: Backend, edits: EditBatch) -> Float[Tensor, "node vocab"]:
    (logits,) = backend.predict(edits).logits
    check_finite(logits, backend.adapter.dtype)
    return logits


def _classified(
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


def _extended(backend: Backend, edits: EditBatch, known: dict[int, Tokens]) -> dict[int, Tokens]:
    """These prompts' greedy answers with one more token each."""
    further = backend.with_nodes(n for p, own in known.items() for n in answer_nodes(p, (*own, 0)))
    best = _logits(further, edits).argmax(-1).tolist()
    return {p: (*own, best[further.nodes[Node(p, own)]]) for p, own in known.items()}
