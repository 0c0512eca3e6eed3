"""The cached back end: the model's own forward pass, with its hooks, on kept prefixes."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from dyvec_tl.engine.backend import UNEDITED, Backend, BackendName, Choose, Edits, Finished, Node
from dyvec_tl.engine.layout import SHARED, Cache, Chunk, Slot, pack, reach_of
from dyvec_tl.engine.memory import token_budget
from dyvec_tl.engine.predictions import FromLogits, Predictions
from dyvec_tl.interventions.batch import EditBatch, Editor, Places
from dyvec_tl.models import Adapter
from dyvec_tl.prompts import Tokens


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
    ) -> None:
        super().__init__(adapter, prompts, nodes)
        self._reach = [reach_of(prompt, shared.tokens) for prompt in self.prompts]
        rows, device = pack(self.nodes), adapter.device
        self._chunk = Chunk.of_nodes(rows, {node: self._slot(node) for node in self.nodes}, device)
        self._prompt = torch.tensor([node.prompt for node in self.nodes], device=device)
        self._in_answer = torch.tensor([bool(node.path) for node in self.nodes], device=device)
        self._budget = token_budget(adapter)
        with torch.no_grad():
            self._cache = self._run_prefixes(rows, shared)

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
        return self._run(self._cache, chunk, edits, self._places(samples))[0]

    def decode(self, edits: EditBatch, finished: Finished, choose: Choose) -> list[list[int]]:
        assert self._chunk.width == 1, "decoding starts from one node a prompt"
        answers: list[list[int]] = [[] for _ in self.prompts]
        cache, slots, in_answer = self._cache, self._chunk.slots, False
        while True:
            rows, prompts = torch.arange(slots.shape[1], device=slots.device), slots[2, :, 0]
            chunk = Chunk(slots, self._chunk.among[: len(rows)], rows, torch.zeros_like(rows))
            answering = torch.full_like(rows, in_answer, dtype=torch.bool)
            places = Places(torch.zeros_like(rows), prompts, answering)
            predictions, cache = self._run(cache, chunk, edits, places)
            chosen, going = choose(predictions.logits[0]).to(rows.device), []
            for row, (prompt, token) in enumerate(
                zip(prompts.tolist(), chosen.tolist(), strict=True)
            ):
                answers[prompt].append(token)
                if not finished(prompt, answers[prompt]):
                    going.append(row)
            if not going:
                return answers
            slots = torch.stack([chosen[:, None], slots[1] + 1, *slots[2:]])[:, going]
            in_answer = True
            if len(going) < len(rows):
                cache = cache.rows(rows[going])

    def _places(self, samples: Tensor) -> Places:
        """The nodes, once for each of these samples."""
        n = len(samples)
        by_node = samples[:, None].expand(-1, len(self.nodes)).flatten()
        return Places(by_node, self._prompt.repeat(n), self._in_answer.repeat(n))

    def _run(
        self, cache: Cache, chunk: Chunk, edits: Edits, places: Places
    ) -> tuple[Predictions, Cache]:
        """One pass over a chunk of nodes."""

        def edit(editor: Editor, layer: int, act: Tensor) -> Tensor:
            where = chunk.row.to(act.device), chunk.column.to(act.device)
            return act.index_put(where, editor(layer, act[where]))

        with ExitStack() as stack:
            for site, editor in edits.editors(places).items():
                stack.enter_context(self.adapter.visiting(site, partial(edit, editor)))
            keep = chunk.row * chunk.width + chunk.column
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
            [slot for node in row if not node.path for slot in self._own_prefix(node.prompt)]
            for row in rows
        ]
        return self._fill(cache, Chunk.of_texts(prefixes, device)) if any(prefixes) else cache

    def _own_prefix(self, prompt: int) -> list[Slot]:
        tokens, reach = self.prompts[prompt], self._reach[prompt]
        return [Slot(tokens[n], n, prompt, reach) for n in range(reach, len(tokens) - 1)]

    def _slot(self, node: Node) -> Slot:
        prompt = self.prompts[node.prompt]
        position = len(prompt) - 1 + len(node.path)
        return Slot((node.path or prompt)[-1], position, node.prompt, self._reach[node.prompt])


def _layout(cache: Cache, chunk: Chunk) -> tuple[Tensor, Tensor]:
    return torch.cat([cache.positions, chunk.slots[1]], dim=1), cache.visible_to(chunk)
