"""The question that every back end answers: what comes next after these prompts, under edits?"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, Literal, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dyvec_tl.engine.predictions import Predictions
from dyvec_tl.interventions.batch import EditBatch, Editor, Places
from dyvec_tl.models import Adapter
from dyvec_tl.prompts import Tokens
from dyvec_tl.sites import Site

BackendName = Literal["fused", "cached", "plain"]

Finished = Callable[[int, Sequence[int]], bool]
"""Given a prompt's number and the tokens generated for it, whether to stop."""

Choose = Callable[[Float[Tensor, "batch vocab"]], Int[Tensor, " batch"]]

UNEDITED = EditBatch()


class Node(NamedTuple):
    """A place where a next token is predicted: after a prompt and the start of an answer."""

    prompt: int
    path: Tokens = ()


def answer_nodes(prompt: int, answer: Tokens) -> list[Node]:
    """The nodes that predict each token of ``answer``."""
    return [Node(prompt, answer[:depth]) for depth in range(len(answer))]


class Recorder:
    """Stands in for an ``EditBatch`` of one sample, and reads a site in place of editing it."""

    shared_layers, needs_gradients = None, False

    def __init__(self, site: Site | None, n_layers: int) -> None:
        self.site, self._n_layers = site, n_layers
        self._seen: list[tuple[Places, dict[int, Tensor]]] = []

    def __len__(self) -> int:
        return 1

    def editors(self, places: Places) -> dict[Site, Editor]:
        if self.site is None:
            return {}
        layers: dict[int, Tensor] = {}
        self._seen.append((places, layers))

        def record(layer: int, act: Tensor) -> Tensor:
            layers[layer] = act.to(places.prompt.device, torch.float32, copy=True)
            return act

        return {self.site: record}

    def latents(self) -> dict[int, Float[Tensor, "layer d"]]:
        """The activations at each prompt's last token."""
        found: dict[int, Tensor] = {}
        for places, layers in self._seen:
            stacked = torch.stack([layers[layer] for layer in range(self._n_layers)], dim=1)
            is_last = ~places.in_answer
            found |= dict(zip(places.prompt[is_last].tolist(), stacked[is_last], strict=True))
        return found


Edits = EditBatch | Recorder


class Backend(ABC):
    """Runs fixed prompts again and again, under different edits.

    ``nodes`` must include the start of each of its paths, as ``answer_nodes`` gives them.
    """

    name: ClassVar[BackendName]

    def __init__(self, adapter: Adapter, prompts: Sequence[Tokens], nodes: Iterable[Node]) -> None:
        self.adapter, self.prompts = adapter, list(prompts)
        self.nodes = {node: index for index, node in enumerate(dict.fromkeys(nodes))}

    @property
    @abstractmethod
    def capacity(self) -> int:
        """How many samples one call to ``predict`` should get, to bound its memory."""

    @property
    def limit(self) -> int:
        """How many samples one call to ``predict`` can get, and stay exact."""
        return sys.maxsize

    @abstractmethod
    def predict(self, edits: Edits = UNEDITED) -> Predictions:
        """The next token at every node, for each sample."""

    def draft(self, edits: EditBatch, targets: Tensor) -> Predictions:
        """``predict``, or an approximation if the back end has a quicker one."""
        return self.predict(edits)

    @abstractmethod
    def decode(self, edits: EditBatch, finished: Finished, choose: Choose) -> list[list[int]]:
        """Each prompt's continuation, under edits of one sample."""
