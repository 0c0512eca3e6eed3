"""Running the same inputs in many ways, with each prefix run once."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

from jaxtyping import Float
from torch import Tensor

import dyvec_tl as dv
from dyvec_tl.edits.batch import EditBatch
from dyvec_tl.engine.backend import UNEDITED, Backend, Edits, Node, Visitor, answer_nodes
from dyvec_tl.engine.cached import CachedBackend
from dyvec_tl.engine.core import Engine
from dyvec_tl.engine.fused import FusedBackend
from dyvec_tl.engine.predictions import check_finite
from dyvec_tl.prompts import Tokens
from dyvec_tl.prompts.question import BOTH, Question, View

T = TypeVar("T")

IsOver = Callable[[str, Sequence[int]], bool]
"""Given an input and the tokens that were generated for it, whether to stop."""


class Setting(NamedTuple):
    """One way to run the inputs.

    Attributes:
        gates: A swap's masks, which all run together.
        rewriting: Edits the tokens before the queries.
        is_reversed: With roles, whether it is the rival's tokens that only some heads read.
    """

    question: Question
    gates: Float[Tensor, "sample layer head"] | None = None
    rewriting: Visitor | None = None
    is_reversed: bool = False


class Batch(NamedTuple):
    """Some inputs that are ready to run in one setting."""

    inputs: list[str]
    backend: Backend
    edits: EditBatch

    def parts(self) -> list["Batch"]:
        """The same inputs, with as many of the masks at a time as one pass holds."""
        size = self.backend.capacity
        starts = range(0, len(self.edits), size)
        return [self._replace(edits=self.edits[start : start + size]) for start in starts]

    def run(self, edits: Edits | None = None) -> "Pass":
        logits = self.backend.predict(self.edits if edits is None else edits).logits
        check_finite(logits, self.backend.adapter.dtype)
        return Pass(self, logits.log_softmax(-1))

    def decode(self, texts: Sequence[str], is_over: IsOver, sample: int = 0) -> dict[str, Tokens]:
        """The greedy answers to these of the inputs, under one of the masks."""
        context, numbers = self.backend.adapter.context, list(map(self.inputs.index, texts))

        def is_finished(number: int, tokens: Sequence[int]) -> bool:
            length = len(self.backend.prompts[number]) + self.backend.views[number].shift
            return length + len(tokens) > context or is_over(self.inputs[number], tokens)

        backend, edits = (
            self.backend.with_nodes(map(Node, numbers)),
            self.edits[sample : sample + 1],
        )
        answers = backend.decode(edits, is_finished, lambda logits: logits.argmax(-1))
        return {text: tuple(answers[n]) for text, n in zip(texts, numbers, strict=True)}


class Pass(NamedTuple):
    """What the model predicts for a batch, under each of its masks."""

    batch: Batch
    log_probs: Float[Tensor, "sample node vocab"]

    def along(self, answers: Mapping[str, Tokens]) -> Float[Tensor, "sample token vocab"]:
        """The predictions for each token of these inputs' answers, one answer after another."""
        inputs, nodes = self.batch.inputs, self.batch.backend.nodes
        paths = (answer_nodes(inputs.index(text), answer) for text, answer in answers.items())
        return self.log_probs[:, [nodes[node] for path in paths for node in path]]

    def followed(self, texts: Iterable[str], is_over: IsOver) -> list[dict[str, Tokens]]:
        """Each mask's greedy answers, until they end or leave the paths that were run."""
        inputs, nodes = self.batch.inputs, self.batch.backend.nodes

        def follow(text: str, likeliest: list[int]) -> Tokens:
            node = Node(inputs.index(text))
            while node in nodes and not (node.path and is_over(text, node.path)):
                node = node._replace(path=(*node.path, likeliest[nodes[node]]))
            return node.path

        each = self.log_probs.argmax(-1).tolist()
        return [{text: follow(text, likeliest) for text in texts} for likeliest in each]


class Runner:
    """Runs some inputs in any setting. Settings with the same prefixes share them.

    Args:
        room: The most tokens that an answer to any input is run along.
    """

    def __init__(self, adapter: dv.Adapter, inputs: Iterable[str], room: int) -> None:
        self.adapter, self.inputs, self._room = adapter, list(dict.fromkeys(inputs)), room
        self._engines: dict[tuple[Question, bool], Engine] = {}
        self._streams: dict[Any, Tensor] = {}

    def map(
        self, setting: Setting, texts: Sequence[str], work: Callable[[list[str]], Iterable[T]]
    ) -> list[T]:
        """Call ``work`` on batches of these inputs, and return its result for each input."""
        found, wanted = dict[str, T](), set(texts)

        def run(numbers: list[int]) -> list[int]:
            if batch := [self.inputs[n] for n in numbers if self.inputs[n] in wanted]:
                found.update(zip(batch, work(batch), strict=True))
            return numbers

        self._engine(setting).map(run, self._room, "Running rows")
        return [found[text] for text in texts]

    def prepare(self, setting: Setting, texts: list[str], *answers: Mapping[str, Tokens]) -> Batch:
        """A batch that predicts after each input, and along any of its ``answers``."""
        nodes = [Node(number) for number in range(len(texts))]
        for own in answers:
            nodes += [x for n, text in enumerate(texts) for x in answer_nodes(n, own.get(text, ()))]
        backend = self._engine(setting).prepare(map(self.inputs.index, texts), nodes)
        if setting.rewriting is not None:
            if not isinstance(backend, CachedBackend):
                raise dv.NotApplicableError(
                    "Writers need a fast back end, which this model, its hooks or an open apply "
                    "block rules out."
                )
            backend = backend.with_prefix_under(setting.rewriting)
        elif isinstance(backend, FusedBackend):
            backend.streams = self._streams
        if setting.gates is None:
            return Batch(texts, backend, UNEDITED)
        return Batch(texts, backend, EditBatch.of_readers(setting.gates.to(self.adapter.device)))

    def _engine(self, setting: Setting) -> Engine:
        if (key := (setting.question, setting.is_reversed)) in self._engines:
            return self._engines[key]
        encoder, rooms = self.adapter.encoder(setting.question.template), [0] * len(self.inputs)
        prompts, views = setting.question.prompts(encoder, self.inputs, rooms)
        if views and setting.is_reversed:
            views = list(map(cache(_reversed), views))
        # Swaps that differ only in their roles, or in where the query stands, have one prefix.
        same = [engine for engine in self._engines.values() if engine.prompts == prompts]
        if same and views:
            self._engines[key] = same[0].seen_as(views)
        else:
            self._engines[key] = Engine(self.adapter, prompts, self._room, ["aha"], views=views)
        return self._engines[key]


def _reversed(view: View) -> View:
    """The tokens outside the swapped roles come from the task's prefix, and not the rival's."""
    exchanged = {0: BOTH, BOTH: 0}
    return view._replace(sides=tuple(exchanged.get(side, side) for side in view.sides))
