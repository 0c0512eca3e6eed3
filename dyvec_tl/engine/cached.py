"""The cached back end: the model's own forward pass, with its hooks, on kept prefixes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor

from dyvec_tl.edits.attention import Hidden, hiding
from dyvec_tl.edits.batch import EditBatch, Editor, Places
from dyvec_tl.edits.parts import ANSWER
from dyvec_tl.engine.backend import UNEDITED, Backend, BackendName, Choose, Edits, Finished, Node
from dyvec_tl.engine.layout import SHARED, Cache, Chunk, Slot, pack, reach_of
from dyvec_tl.engine.memory import token_budget
from dyvec_tl.engine.predictions import FromLogits, Predictions
from dyvec_tl.models import Adapter
from dyvec_tl.prompts import Span, Tokens


class SharedPrefix:
    """Tokens that many prompts start with. The first back end to need them runs them."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens
        self.caches: dict[BackendName, Cache] = {}


class CachedBackend(Backend):
    name: ClassVar[BackendName] = "cached"

    def __init__(
        self,
        adapter: Adapter,
        prompts: Sequence[Tokens],
        nodes: Iterable[Node],
        shared: SharedPrefix,
        spans: Sequence[Span] | None = None,
    ) -> None:
        super().__init__(adapter, prompts, nodes, spans)
        pairs = list(zip(self.prompts, self.spans, strict=True))
        self._reach = [reach_of(prompt[: span.stop], shared.tokens) for prompt, span in pairs]
        self._budget, lane = token_budget(adapter), self._lane()
        self._lay_out(lane, rows := pack(lane))
        with torch.no_grad():
            self._cache = self._run_prefixes(rows, shared)

    def with_nodes(self, nodes: Iterable[Node]) -> Self:
        """The prefixes aren't run again."""
        other, by_row = super().with_nodes(nodes), defaultdict(list)
        for node in (lane := other._lane()):
            by_row[self._row_of[node.prompt]].append(node)
        other._lay_out(lane, list(by_row.values()))
        other._cache = self._cache.rows(torch.tensor(list(by_row), device=self.adapter.device))
        return other

    def _lane(self) -> list[Node]:
        """A sample's tokens: the nodes, and then the earlier tokens of any masked queries."""
        return list(self.nodes) + [
            Node(number, (), back)
            for number in sorted({node.prompt for node in self.nodes})
            for back in range(1, len(self.prompts[number]) - self.spans[number].stop)
        ]

    def _lay_out(self, lane: list[Node], rows: list[list[Node]]) -> None:
        device = self.adapter.device
        self._chunk = Chunk.of_nodes(rows, {node: self._slot(node) for node in lane}, device)
        self._prompt, self._part = torch.tensor([(n.prompt, n.part) for n in lane], device=device).T
        self._row_of = {node.prompt: number for number, row in enumerate(rows) for node in row}

    @property
    def span(self) -> int:
        """The length of a batch row with one sample."""
        return self._cache.owners.shape[1] + self._chunk.width

    @property
    def capacity(self) -> int:
        return max(1, min(self._budget // self._chunk.slots[0].numel(), self.limit))

    @property
    def limit(self) -> int:
        # Some models count their window in columns, whatever the positions say.
        return 1 + (self.adapter.window - self.span) // self._chunk.width

    def predict(self, edits: Edits = UNEDITED) -> Predictions:
        samples = torch.arange(len(edits), device=self.adapter.device)
        chunk = self._chunk.repeated(len(edits))
        return self._run(self._cache, chunk, edits, self._places(samples), len(self.nodes))[0]

    def decode(self, edits: EditBatch, finished: Finished, choose: Choose) -> list[list[int]]:
        """It needs one node for each prompt, in order."""
        answers: list[list[int]] = [[] for _ in self.prompts]
        cache, chunk, going = self._cache, self._chunk, list(range(len(self.prompts)))
        places = self._places(chunk.row.new_zeros(1))
        while True:
            predictions, cache = self._run(cache, chunk, edits, places, len(going))
            chosen = choose(predictions.logits[0]).to(chunk.row.device)
            for prompt, token in zip(going, chosen.tolist(), strict=True):
                answers[prompt].append(token)
            kept = [n for n, prompt in enumerate(going) if not finished(prompt, answers[prompt])]
            if not kept:
                return answers
            rows = chunk.row[kept]
            if chunk is self._chunk:
                cache = self._for_decoding(cache).rows(rows)
            elif len(kept) < len(going):
                cache = cache.rows(rows)
            last = chunk.slots[:, rows, chunk.column[kept]]
            slots = torch.stack([chosen[kept], last[1] + 1, *last[2:]])[..., None]
            going, zeros = [going[n] for n in kept], torch.zeros_like(rows)
            among = torch.ones_like(zeros, dtype=torch.bool)[:, None, None]
            chunk = Chunk(slots, among, torch.arange(len(kept), device=rows.device), zeros)
            places = Places(zeros, last[2], zeros + ANSWER)

    def _for_decoding(self, cache: Cache) -> Cache:
        return cache

    def _places(self, samples: Tensor) -> Places:
        """A sample's tokens, once for each of these samples."""
        n = len(samples)
        by_node = samples[:, None].expand(-1, len(self._part)).flatten()
        return Places(by_node, self._prompt.repeat(n), self._part.repeat(n))

    def _run(
        self, cache: Cache, chunk: Chunk, edits: Edits, places: Places, nodes: int
    ) -> tuple[Predictions, Cache]:
        """One pass over a chunk, which predicts after each sample's first ``nodes`` tokens."""

        def edit(editor: Editor, layer: int, act: Tensor) -> Tensor:
            where = chunk.row.to(act.device), chunk.column.to(act.device)
            return act.index_put(where, editor(layer, act[where]))

        with ExitStack() as stack:
            for site, editor in edits.editors(places).items():
                stack.enter_context(self.adapter.visiting(site, partial(edit, editor)))
            if edits.reading is not None:
                gates = edits.reading.new_ones(*chunk.slots.shape[1:], *edits.reading.shape[2:])
                gates = gates.index_put((chunk.row, chunk.column), places.of(edits.reading))
                hidden = Hidden(cache.hidden_from(chunk), gates)
                stack.enter_context(hiding(self.adapter, lambda _: hidden))
            keep = (
                (chunk.row * chunk.width + chunk.column).view(len(edits), -1)[:, :nodes].flatten()
            )
            output, past = self.adapter.resume(
                chunk.slots[0], cache.past, keep, _layout(cache, chunk)
            )
        parts = (part.to(self.adapter.device).unflatten(0, (len(edits), -1)) for part in output)
        return FromLogits(*parts), cache.extended(chunk, past)

    def _fill(self, cache: Cache, chunk: Chunk) -> Cache:
        """One pass over a chunk of prefixes, of which only the keys and values are wanted."""
        _, past = self.adapter.resume(chunk.slots[0], cache.past, None, _layout(cache, chunk))
        return cache.extended(chunk, past)

    def _run_prefixes(self, rows: list[list[Node]], shared: SharedPrefix) -> Cache:
        device = self.adapter.device
        if self.name not in shared.caches:
            cache = Cache.empty(1, device)
            if slots := [Slot(token, n, SHARED) for n, token in enumerate(shared.tokens)]:
                cache = self._fill(cache, Chunk.of_texts([slots], device))
            shared.caches[self.name] = cache
        cache = shared.caches[self.name].spread(len(rows), max(self._reach))
        prefixes = [
            [
                slot
                for node in row
                if node == Node(node.prompt)
                for slot in self._own_prefix(node.prompt)
            ]
            for row in rows
        ]
        return self._fill(cache, Chunk.of_texts(prefixes, device)) if any(prefixes) else cache

    def _own_prefix(self, prompt: int) -> list[Slot]:
        tokens, reach = self.prompts[prompt], self._reach[prompt]
        return [Slot(tokens[n], n, prompt, reach) for n in range(reach, self.spans[prompt].stop)]

    def _slot(self, node: Node) -> Slot:
        prompt = self.prompts[node.prompt]
        position = len(prompt) - 1 + len(node.path) - node.back
        token = node.path[-1] if node.path else prompt[position]
        return Slot(
            token, position, node.prompt, self._reach[node.prompt], *self.spans[node.prompt]
        )


def _layout(cache: Cache, chunk: Chunk) -> tuple[Tensor, Tensor]:
    return torch.cat([cache.positions, chunk.slots[1]], dim=1), cache.visible_to(chunk)
