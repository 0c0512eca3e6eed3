"""The cached back end: the model's own forward pass, with its hooks, on kept prefixes."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import ClassVar, Self

import torch
from jaxtyping import Bool
from torch import Tensor

from dyvec_tl.edits.attention import Hidden, hiding
from dyvec_tl.edits.batch import EditBatch, Editor, Places
from dyvec_tl.edits.parts import ANSWER
from dyvec_tl.engine.backend import UNEDITED, Backend, BackendName, Choose, Edits, Finished, Node
from dyvec_tl.engine.layout import SHARED, Cache, Chunk, Slot, pack, reach_of
from dyvec_tl.engine.memory import token_budget
from dyvec_tl.engine.predictions import FromLogits, FromStates, Predictions
from dyvec_tl.models import Adapter
from dyvec_tl.models.adapter import Layout
from dyvec_tl.prompts import Tokens, shared_start
from dyvec_tl.prompts.question import BOTH, CHOSEN, OTHERS, View

_MOST_IN_A_ROW = 16
_MOST_QUERIES_IN_A_ROW = 4  # A swap runs whole queries, whose attention grows with their square.
_LONG_PREFIX = 16  # Tokens. Copying fewer costs less than finding each prompt's place in a row.


class SharedPrefix:
    """Tokens that many prompts start with. The first back end to need them runs them."""

    def __init__(self, tokens: Tokens, view: View | None = None) -> None:
        self.tokens, self.view = tokens, view or View(len(tokens))
        self.caches: dict[BackendName, Cache] = {}


class CachedBackend(Backend):
    name: ClassVar[BackendName] = "cached"

    def __init__(
        self,
        adapter: Adapter,
        prompts: Sequence[Tokens],
        nodes: Iterable[Node],
        shared: SharedPrefix,
        views: Sequence[View] | None = None,
    ) -> None:
        super().__init__(adapter, prompts, nodes, views)
        pairs = list(zip(self.prompts, self.views, strict=True))
        self._reach = [reach_of(prompt[: view.stop], shared.tokens) for prompt, view in pairs]
        self._budget, lane = token_budget(adapter), self._lane()
        # Each row gets a copy of the shared tokens, so prompts that add few to them share a row.
        own = len(lane) + sum(view.stop for view in self.views) - sum(self._reach)
        most = _MOST_QUERIES_IN_A_ROW if self.views[0].sides else _MOST_IN_A_ROW
        most = most if max(self._reach) >= _LONG_PREFIX else 1
        rows = pack(lane, min(most, 2 * sum(self._reach) // own))
        self._lay_out(lane, rows)
        self._sides = None
        if any(view.sides for view in self.views):
            width = 1 + max(view.stop for view in self.views)
            sides = [[*view.sides, *[BOTH] * (width - view.stop)] for view in self.views]
            self._sides = torch.tensor(sides, device=adapter.device)
        with torch.no_grad():
            self._cache = self._run_prefixes(rows, shared)

    def with_nodes(self, nodes: Iterable[Node]) -> Self:
        """The prefixes aren't run again."""
        other, by_row = super().with_nodes(nodes), defaultdict(list)
        for node in (lane := other._lane()):
            by_row[self._row_of[node.prompt]].append(node)
        other._lay_out(lane, [by_row[row] for row in sorted(by_row)])
        other._cache = self._cache.rows(sorted(by_row))
        return other

    def with_prefix_under(self, edits: Edits) -> Self:
        """The same rows, after the tokens that they all start with have run under ``edits``.

        The edits get those tokens in order, and gradients reach them.
        """
        pairs = zip(self.prompts, self.views, strict=True)
        tokens = shared_start([prompt[: view.stop] for prompt, view in pairs])
        shared, device = SharedPrefix(tokens, self.views[0]), self.adapter.device
        chunk = Chunk.of_texts([_prefix(tokens, shared.view, SHARED, 0)], device)
        places = Places(chunk.row, chunk.row, chunk.row)
        _, shared.caches[self.name] = self._run(Cache.empty(1, device), chunk, edits, places, 0)
        other = copy.copy(self)
        other._reach = [len(tokens)] * len(self.prompts)
        other._lay_out(other._lane(), self._rows)
        other._cache = other._run_prefixes(self._rows, shared)
        return other

    def _lane(self) -> list[Node]:
        """A sample's tokens: the nodes, and then the other tokens of a swap's queries."""
        queries = [
            Node(number, (), back)
            for number in sorted({node.prompt for node in self.nodes})
            for back in range(1, len(self.prompts[number]) - self.views[number].stop)
        ]
        return list(dict.fromkeys([*self.nodes, *queries]))

    def _lay_out(self, lane: list[Node], rows: list[list[Node]]) -> None:
        device, self._rows = self.adapter.device, rows
        self._chunk = Chunk.of_nodes(rows, {node: self._slot(node) for node in lane}, device)
        self._prompt, self._part = torch.tensor([(n.prompt, n.part) for n in lane], device=device).T
        self._row_of = {node.prompt: number for number, row in enumerate(rows) for node in row}

    @property
    def capacity(self) -> int:
        return max(1, self._budget // self._chunk.fields.token.numel())

    def predict(self, edits: Edits = UNEDITED) -> Predictions:
        samples = torch.arange(len(edits), device=self.adapter.device)
        chunk = self._chunk.repeated(len(edits))
        return self._run(self._cache, chunk, edits, self._places(samples), len(self.nodes))[0]

    def decode(self, edits: EditBatch, finished: Finished, choose: Choose) -> list[list[int]]:
        answers: list[list[int]] = [[] for _ in self.prompts]
        cache, chunk, row_of = self._cache, self._chunk, self._row_of
        going, places = [node.prompt for node in self.nodes], self._places(chunk.row.new_zeros(1))
        while True:
            predictions, cache = self._run(cache, chunk, edits, places, len(going))
            # In the prompts' own order, so that a seeded draw doesn't depend on the layout.
            order = sorted(range(len(going)), key=going.__getitem__)
            logits = predictions.logits[0]
            chosen = choose(logits if going == sorted(going) else logits[order]).tolist()
            by_row = defaultdict(list)
            for prompt, token in zip(sorted(going), chosen, strict=True):
                answers[prompt].append(token)
                if not finished(prompt, answers[prompt]):
                    by_row[row_of[prompt]].append(Node(prompt, tuple(answers[prompt])))
            if not by_row:
                return answers
            cache, rows = cache.rows(sorted(by_row)), [by_row[row] for row in sorted(by_row)]
            row_of = {node.prompt: number for number, row in enumerate(rows) for node in row}
            chunk = Chunk.of_texts([list(map(self._slot, row)) for row in rows], chunk.row.device)
            going, zeros = list(row_of), torch.zeros_like(chunk.row)
            places = Places(zeros, zeros.new_tensor(going), zeros + ANSWER)

    def _places(self, samples: Tensor) -> Places:
        """A sample's tokens, once for each of these samples."""
        n = len(samples)
        by_node = samples[:, None].expand(-1, len(self._part)).flatten()
        return Places(by_node, self._prompt.repeat(n), self._part.repeat(n))

    def _seen(self, cache: Cache, chunk: Chunk) -> tuple[Bool[Tensor, "row slot key"], ...]:
        """What each token after the prefixes attends to: in a chosen head, and in another."""
        visible = cache.visible_to(chunk)
        if self._sides is None:
            return visible, visible
        indices = cache.keys_with(chunk).index.clamp(max=self._sides.shape[1] - 1)
        owners = chunk.fields.owner[:, :, None]
        sides, is_padding = self._sides[owners.clamp(min=0), indices[:, None]], owners < 0
        return tuple(visible & ((sides & side > 0) | is_padding) for side in (CHOSEN, OTHERS))

    def _run(
        self, cache: Cache, chunk: Chunk, edits: Edits, places: Places, nodes: int
    ) -> tuple[Predictions, Cache]:
        """One pass over a chunk, which predicts after each sample's first ``nodes`` tokens."""

        def edit(editor: Editor, layer: int, act: Tensor) -> Tensor:
            where = chunk.row.to(act.device), chunk.column.to(act.device)
            return act.index_put(where, editor(layer, act[where]))

        adapter, (visible, to_others) = self.adapter, self._seen(cache, chunk)
        keep = (chunk.row * chunk.width + chunk.column).view(len(edits), -1)[:, :nodes].flatten()
        head = adapter.linear_head()
        with ExitStack() as stack:
            for site, editor in edits.editors(places).items():
                stack.enter_context(adapter.visiting(site, partial(edit, editor)))
            if edits.reading is not None:
                gates = edits.reading.new_ones(*chunk.slots.shape[1:], *edits.reading.shape[2:])
                gates = gates.index_put((chunk.row, chunk.column), places.of(edits.reading))
                hidden = Hidden(gates, visible & ~to_others, to_others & ~visible)
                stack.enter_context(hiding(adapter, hidden))
                visible = visible | to_others
            layout = Layout(cache.keys_with(chunk).position, visible)
            output, past = adapter.resume(
                chunk.fields.token, cache.past, keep, layout, head is None
            )
        states, logits = (part.to(adapter.device).unflatten(0, (len(edits), -1)) for part in output)
        predictions = FromLogits(states, logits) if head is None else FromStates(states, head)
        return predictions, cache.extended(chunk, past)

    def _fill(self, cache: Cache, chunk: Chunk) -> Cache:
        """One pass over a chunk of prefixes, of which only the keys and values are wanted."""
        layout = Layout(cache.keys_with(chunk).position, cache.visible_to(chunk))
        _, past = self.adapter.resume(chunk.fields.token, cache.past, chunk.row[:0], layout)
        return cache.extended(chunk, past)

    def _run_prefixes(self, rows: list[list[Node]], shared: SharedPrefix) -> Cache:
        device = self.adapter.device
        if self.name not in shared.caches:
            cache = Cache.empty(1, device)
            if slots := _prefix(shared.tokens, shared.view, SHARED, 0):
                cache = self._fill(cache, Chunk.of_texts([slots], device))
            shared.caches[self.name] = cache
        cache = shared.caches[self.name].spread(len(rows), max(self._reach))
        prefixes: list[list[Slot]] = [[] for _ in rows]
        for prompt, row in self._row_of.items():
            view = self.views[prompt]
            prefixes[row] += _prefix(
                self.prompts[prompt][: view.stop], view, prompt, self._reach[prompt]
            )
        return self._fill(cache, Chunk.of_texts(prefixes, device)) if any(prefixes) else cache

    def _slot(self, node: Node) -> Slot:
        prompt, view = self.prompts[node.prompt], self.views[node.prompt]
        index = len(prompt) - 1 + len(node.path) - node.back
        token = node.path[-1] if node.path else prompt[index]
        return Slot(token, view.position(index), node.prompt, index, self._reach[node.prompt])


def _prefix(tokens: Tokens, view: View, owner: int, reach: int) -> list[Slot]:
    """The slots of a prefix's tokens, after those that it shares."""
    indices = range(reach, len(tokens))
    return [Slot(tokens[n], view.position(n), owner, n, reach, view.first_seen(n)) for n in indices]
