"""The question that every back end answers: what comes next after these prompts, under edits?"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, Literal, NamedTuple, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dyvec_tl.edits.batch import EditBatch, Editor, Places
from dyvec_tl.edits.parts import ANSWER, LAST, QUERY
from dyvec_tl.engine.predictions import Predictions
from dyvec_tl.models import Adapter
from dyvec_tl.models.sites import Site
from dyvec_tl.prompts import Tokens
from dyvec_tl.prompts.question import View

BackendName = Literal["fused", "cached", "plain"]

Finished = Callable[[int, Sequence[int]], bool]
"""Given a prompt's number and the tokens generated for it, whether to stop."""

Choose = Callable[[Float[Tensor, "batch vocab"]], Int[Tensor, " batch"]]

UNEDITED = EditBatch()


class Node(NamedTuple):
    """A place where a next token is predicted: after a prompt and the start of an answer.

    Attributes:
        back: For a token of a swap's query, how far it is before the prompt's last token.
    """

    prompt: int
    path: Tokens = ()
    back: int = 0

    @property
    def part(self) -> int:
        return ANSWER if self.path else QUERY if self.back else LAST


def answer_nodes(prompt: int, answer: Tokens) -> list[Node]:
    """The nodes that predict each token of ``answer``."""
    return [Node(prompt, answer[:depth]) for depth in range(len(answer))]


def views_or_plain(prompts: Sequence[Tokens], views: Sequence[View] | None) -> list[View]:
    """The views or, outside a swap, those in which only each prompt's last token runs again."""
    return list(views or (View(len(prompt) - 1) for prompt in prompts))


class Visitor:
    """Stands in for an ``EditBatch`` of one sample, with any function as a site's editor.

    Args:
        reading: The heads' gates, as in an ``EditBatch``.
    """

    shared_layers, needs_gradients = None, False

    def __init__(self, editors: dict[Site, Editor], reading: Tensor | None = None) -> None:
        self._editors, self.reading = editors, reading

    def __len__(self) -> int:
        return 1

    def editors(self, places: Places) -> dict[Site, Editor]:
        return self._editors


class Recorder(Visitor):
    """Reads a site in place of editing it."""

    def __init__(self, site: Site | None, reading: Tensor | None = None) -> None:
        super().__init__({}, reading)
        self.site = site
        self._seen: list[tuple[Places, dict[int, Tensor]]] = []

    def editors(self, places: Places) -> dict[Site, Editor]:
        if self.site is None:
            return {}
        layers: dict[int, Tensor] = {}
        self._seen.append((places, layers))

        def record(layer: int, act: Tensor) -> Tensor:
            layers[layer] = act.to(places.prompt.device, torch.float32, copy=True)
            return act

        return {self.site: record}

    def means(self, prompts: int, parts: int) -> Float[Tensor, "prompt part layer d"]:
        """Each prompt's mean activation in each of the first ``PARTS``; zeros for an empty part."""
        keys = torch.cat([torch.stack(places[1:]) for places, _ in self._seen], dim=1)
        values = torch.cat([torch.stack([*layers.values()], dim=1) for _, layers in self._seen])
        wanted = torch.cartesian_prod(*(torch.arange(n).to(keys) for n in (prompts, parts)))
        members = (wanted[:, :, None] == keys).all(1).float()
        means = members @ values.flatten(1) / members.sum(1, keepdim=True).clamp(min=1)
        return means.view(prompts, parts, *values.shape[1:])


Edits = EditBatch | Visitor


def _numbered(nodes: Iterable[Node]) -> dict[Node, int]:
    return {node: index for index, node in enumerate(dict.fromkeys(nodes))}


class Backend(ABC):
    """Runs fixed prompts again and again, under different edits.

    ``nodes`` must include the start of each of its paths, as ``answer_nodes`` gives them.

    Args:
        views: In a swap, what the heads see of each prompt. Every token of its query is then
            run again for each sample.
    """

    name: ClassVar[BackendName]

    def __init__(
        self,
        adapter: Adapter,
        prompts: Sequence[Tokens],
        nodes: Iterable[Node],
        views: Sequence[View] | None = None,
    ) -> None:
        self.views = views_or_plain(prompts, views)
        self.adapter, self.prompts, self.nodes = adapter, list(prompts), _numbered(nodes)

    def with_nodes(self, nodes: Iterable[Node]) -> Self:
        """The same prompts, or some of them, with other places to predict at."""
        other = copy.copy(self)
        other.nodes = _numbered(nodes)
        return other

    @property
    @abstractmethod
    def capacity(self) -> int:
        """How many samples one call to ``predict`` should get, to bound its memory."""

    @abstractmethod
    def predict(self, edits: Edits = UNEDITED) -> Predictions:
        """The next token at every node, for each sample."""

    @abstractmethod
    def decode(self, edits: EditBatch, finished: Finished, choose: Choose) -> list[list[int]]:
        """Each prompt's continuation under edits of one sample. The nodes must be last tokens."""
