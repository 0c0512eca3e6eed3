"""The fast runner: every prefix runs once, and each sample is one more copy of the last token.

A batch row holds the cached prefixes of one or more prompts, followed by one copy of their nodes
for each sample. An attention mask keeps prompts, samples and answers out of each other's sight::

    stem | prefix 0 | prefix 1 | sample 0: node node node | sample 1: node node node | ...
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from einops import repeat
from jaxtyping import Bool, Int
from torch import Tensor

from dyvec_tl.injection import Injection
from dyvec_tl.models import Lens
from dyvec_tl.models.lens import Past
from dyvec_tl.prompts import Tokens
from dyvec_tl.runners.base import Choose, Finished, Node, Runner, answer_nodes, greedy
from dyvec_tl.runners.memory import token_budget

_SHARED, _PADDING = -1, -2


@dataclass(frozen=True, eq=False)
class Cache:
    """Tokens that have been run, with the position and the prompt that each belongs to."""

    past: Past
    positions: Int[Tensor, "row key"]
    owners: Int[Tensor, "row key"]

    def rows(self, index: Tensor) -> "Cache":
        def pick(x: Tensor) -> Tensor:
            return x.expand(len(index), *x.shape[1:]) if len(x) == 1 else x[index.to(x.device)]

        past = [(pick(keys), pick(values)) for keys, values in self.past]
        return Cache(past, pick(self.positions), pick(self.owners))

    def extend(
        self,
        lens: Lens,
        new: Int[Tensor, "3 row pos"],
        among: Bool[Tensor, "row pos pos"],
        keep: Tensor | None = None,
    ) -> tuple[Tensor, "Cache"]:
        """Run ``new`` (tokens, positions, owners), which see each other as ``among`` says."""
        tokens, positions, owners = new
        cached = self.owners[:, None, :]
        visible = torch.cat([(cached == _SHARED) | (cached == owners[..., None]), among], dim=-1)
        positions = torch.cat([self.positions, positions], dim=1)
        logits, past = lens.resume(tokens, self.past, keep, (positions, visible))
        return logits, Cache(past, positions, torch.cat([self.owners, owners], dim=1))


@dataclass(frozen=True, eq=False)
class Stem:
    """The start that prompts share, such as ICL's demonstrations. It runs once for all."""

    tokens: Tokens
    cache: Cache

    @classmethod
    def of(cls, lens: Lens, tokens: Tokens) -> Self:
        positions = torch.arange(len(tokens), device=lens.device)[None]
        past: Past = []
        if tokens:
            with torch.no_grad():
                _, past = lens.resume(torch.tensor([tokens], device=lens.device), past)
        return cls(tokens, Cache(past, positions, torch.full_like(positions, _SHARED)))


class CachedRunner(Runner):
    def __init__(
        self, lens: Lens, prompts: Sequence[Tokens], nodes: Iterable[Node], stem: Stem
    ) -> None:
        super().__init__(lens, prompts, nodes)
        rows = _pack(self.nodes)
        self._cache = self._run_prefixes(rows, stem)
        # A spare slot repeats the row's first node, and its logits are never read.
        width = max(map(len, rows))
        slots = [row + row[:1] * (width - len(row)) for row in rows]
        self._new = self._tensor([[self._token(node) for node in row] for row in slots])
        self._depth = self._tensor([[(len(node.path),) for node in row] for row in slots])[0]
        self._among = torch.tensor(list(map(_ancestry, slots)), device=lens.device)
        places = {node: (r, s) for r, row in enumerate(rows) for s, node in enumerate(row)}
        self._places = torch.tensor([places[node] for node in self.nodes], device=lens.device).T
        self._budget = token_budget(lens)

    @property
    def span(self) -> int:
        """The length of a batch row with one sample."""
        return self._cache.owners.shape[1] + self._depth.shape[1]

    @property
    def capacity(self) -> int:
        return max(1, min(self._budget // self._depth.numel(), self.limit))

    @property
    def limit(self) -> int:
        # Some models count their window in columns, whatever the positions say.
        return 1 + (self.lens.window - self.span) // self._depth.shape[1]

    def logits(self, injection: Injection | None) -> Tensor:
        samples, width = len(injection) if injection else 1, self._depth.shape[1]
        lanes = torch.arange(samples, device=self.lens.device)
        new = repeat(self._new, "part row slot -> part row (sample slot)", sample=samples)
        same_sample = (lanes[:, None] == lanes)[:, None, :, None]
        among = (self._among[:, None, :, None, :] & same_sample).flatten(3).flatten(1, 2)
        row, slot = self._places
        keep = (row * samples + lanes[:, None]) * width + slot
        with self._editing(injection, self._new[2], self._depth):
            logits, _ = self._cache.extend(self.lens, new, among, keep.flatten())
        return logits.view(samples, len(self.nodes), -1)

    def decode(
        self, injection: Injection | None, finished: Finished, choose: Choose = greedy
    ) -> list[list[int]]:
        assert self._depth.shape[1] == 1, "decoding starts from one node a prompt"
        answers: list[list[int]] = [[] for _ in self.prompts]
        cache, new, depth = self._cache, self._new, self._depth
        while True:
            rows = torch.arange(len(depth), device=self.lens.device)
            with self._editing(injection, new[2], depth):
                logits, cache = cache.extend(self.lens, new, self._among[: len(rows)], rows)
            chosen, going = choose(logits)[:, None].to(rows.device), []
            for row, (prompt, token) in enumerate(torch.cat([new[2], chosen], 1).tolist()):
                answers[prompt].append(token)
                if not finished(prompt, answers[prompt]):
                    going.append(row)
            if not going:
                return answers
            new, depth = torch.stack([chosen, new[1] + 1, new[2]])[:, going], depth[going] + 1
            if len(going) < len(rows):
                cache = cache.rows(rows[going])

    def _editing(
        self, injection: Injection | None, prompt: Tensor, depth: Tensor
    ) -> AbstractContextManager[Any]:
        if injection is None:
            return nullcontext()
        return self.lens.visiting(injection.site, injection.hook(prompt, depth))

    def _run_prefixes(self, rows: list[list[Node]], stem: Stem) -> Cache:
        cache = stem.cache.rows(torch.arange(len(rows)))
        bodies = [
            [
                (self.prompts[node.prompt][position], position, node.prompt)
                for node in row
                if not node.path
                for position in range(len(stem.tokens), len(self.prompts[node.prompt]) - 1)
            ]
            for row in rows
        ]
        width = max(map(len, bodies))
        if not width:
            return cache
        new = self._tensor([body + [(0, 0, _PADDING)] * (width - len(body)) for body in bodies])
        among = (new[2, :, :, None] == new[2, :, None, :]).tril()
        with torch.no_grad():
            return cache.extend(self.lens, new, among)[1]

    def _token(self, node: Node) -> tuple[int, int, int]:
        """The token that is run at ``node``, its position, and its prompt."""
        prompt = self.prompts[node.prompt]
        return (node.path or prompt)[-1], len(prompt) - 1 + len(node.path), node.prompt

    def _tensor(self, rows: Sequence[Sequence[tuple[int, ...]]]) -> Int[Tensor, "part row slot"]:
        return torch.tensor(rows, device=self.lens.device).permute(2, 0, 1).contiguous()


def _pack(nodes: Iterable[Node]) -> list[list[Node]]:
    """Share rows between prompts with short answers, so that few slots are spare."""
    by_prompt = defaultdict(list)
    for node in nodes:
        by_prompt[node.prompt].append(node)
    groups = sorted(by_prompt.values(), key=len, reverse=True)

    def first_fit(width: int) -> list[list[Node]]:
        rows: list[list[Node]] = []
        for group in groups:
            row = next((row for row in rows if len(row) + len(group) <= width), None)
            if row is None:
                rows.append(list(group))
            else:
                row += group
        return rows

    widths = range(len(groups[0]), 2 * len(groups[0]))
    return min(map(first_fit, widths), key=lambda rows: len(rows) * max(map(len, rows)))


def _ancestry(slots: list[Node]) -> list[list[bool]]:
    """Each slot sees itself, and the nodes that lead to it."""
    sees = []
    for slot, node in enumerate(slots):
        seen = {slot, *map(slots.index, answer_nodes(*node))}
        sees.append([other in seen for other in range(len(slots))])
    return sees
