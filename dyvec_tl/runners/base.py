"""The question that both runners answer: what comes next after these prompts, under an edit?"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jaxtyping import Float, Int
from torch import Tensor

from dyvec_tl.injection import Injection
from dyvec_tl.models import Lens
from dyvec_tl.prompts import Tokens

Finished = Callable[[int, Sequence[int]], bool]
"""Given a prompt's number and the tokens generated for it, whether to stop."""

Choose = Callable[[Float[Tensor, "batch vocab"]], Int[Tensor, " batch"]]


def greedy(logits: Float[Tensor, "batch vocab"]) -> Int[Tensor, " batch"]:
    return logits.argmax(-1)


class Node(NamedTuple):
    """A place where a next token is predicted: after a prompt and the start of an answer."""

    prompt: int
    path: Tokens = ()


def answer_nodes(prompt: int, answer: Tokens) -> list[Node]:
    """The nodes that predict each token of ``answer``."""
    return [Node(prompt, answer[:depth]) for depth in range(len(answer))]


class Runner(ABC):
    """Runs fixed prompts again and again, under different injections.

    ``nodes`` must include the start of each of its paths, as ``answer_nodes`` gives them.
    """

    def __init__(self, lens: Lens, prompts: Sequence[Tokens], nodes: Iterable[Node]) -> None:
        self.lens, self.prompts = lens, list(prompts)
        self.nodes = {node: index for index, node in enumerate(dict.fromkeys(nodes))}

    @property
    @abstractmethod
    def capacity(self) -> int:
        """How many samples one call to ``logits`` should get, to bound its memory."""

    @property
    def limit(self) -> int:
        """How many samples one call to ``logits`` can get, and stay exact."""
        return sys.maxsize

    @abstractmethod
    def logits(self, injection: Injection | None) -> Float[Tensor, "sample node vocab"]:
        """The next-token logits at every node, for each sample; one sample for no injection."""

    @abstractmethod
    def decode(
        self, injection: Injection | None, finished: Finished, choose: Choose = greedy
    ) -> list[list[int]]:
        """Each prompt's continuation, under an injection of one sample."""
