"""How the two fast back ends lay tokens out, so that each prefix runs only once.

A batch row holds the prefixes of one or more prompts, and then one copy of their nodes for each
sample. An attention mask keeps prompts, samples and answers out of each other's sight::

    shared | prefix 0 | prefix 1 | sample 0: node node node | sample 1: node node node | ...
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, product
from typing import NamedTuple, Self

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from dyvec_tl.engine.backend import Node, answer_nodes
from dyvec_tl.models.adapter import Past
from dyvec_tl.prompts import Tokens, shared_start

SHARED, PADDING = -1, -2
_WORTH_A_PASS = 48  # Tokens. Reading the weights once costs about as much as running this many.


class Slot(NamedTuple):
    """A token to run. It sees the first ``reach`` shared tokens, and its own prompt's others.

    Attributes:
        index: Its place in its prompt, which differs from its ``position`` only in a swap.
        first: The index of the first token that it sees.
    """

    token: int = 0
    position: int = 0
    owner: int = PADDING
    index: int = 0  # type: ignore[assignment]
    reach: int = 0
    first: int = 0


class Slots(NamedTuple):
    """The fields of many ``Slot``s. They are kept stacked, so that one operation moves them all."""

    token: Tensor
    position: Tensor
    owner: Tensor
    index: Tensor  # type: ignore[assignment]
    reach: Tensor
    first: Tensor


@dataclass(frozen=True, eq=False)
class Chunk:
    """The new tokens of one pass, in padded rows.

    Attributes:
        slots: The fields of each token's ``Slot``.
        among: Which of the new tokens each one sees.
        row, column: Where the tokens that aren't padding are, in the order of the results.
        is_full: Whether each sample's tokens are known to fill its slots, row after row.
        twins: The row and column of each slot that only repeats a token, and that token's number.
    """

    slots: Int[Tensor, "6 row slot"]
    among: Bool[Tensor, "row slot slot"]
    row: Int[Tensor, " token"]
    column: Int[Tensor, " token"]
    is_full: bool = False
    twins: Int[Tensor, "3 twin"] | None = None

    @classmethod
    def of_texts(cls, rows: Sequence[Sequence[Slot]], device: torch.device) -> Self:
        """Runs of tokens, each of which sees those before it that have the same owner."""
        padded = _padded(rows)
        seeing, seen = Slots(*padded[:, :, :, None]), Slots(*padded[:, :, None])
        among = (seeing.owner == seen.owner).tril() & (seen.index >= seeing.first)
        row, column = (Slots(*padded).owner != PADDING).nonzero().to(device).T
        return cls(padded.to(device), among.to(device), row, column)

    @classmethod
    def of_nodes(
        cls, rows: list[list[Node]], slots: dict[Node, Slot], device: torch.device
    ) -> Self:
        """Nodes, each of which sees those that lead to it. The results follow ``slots``' order."""
        places = {node: (r, c) for r, row in enumerate(rows) for c, node in enumerate(row)}
        padded = _padded([[slots[node] for node in row] for row in rows])
        seeing, seen = Slots(*padded[:, :, :, None]), Slots(*padded[:, :, None])
        width = padded.shape[2]
        in_prompt = [[not node.path for node in row] + [False] * (width - len(row)) for row in rows]
        among = (seeing.owner == seen.owner) & (seeing.index >= seen.index)
        among &= among.new_tensor(in_prompt)[:, None]
        among.diagonal(dim1=1, dim2=2).fill_(True)
        paths = [(*places[node], places[n][1]) for node in slots for n in answer_nodes(*node[:2])]
        among[tuple(padded.new_tensor(paths).view(-1, 3).T)] = True
        row, column = torch.tensor([places[node] for node in slots], device=device).T
        is_full = [places[node] for node in slots] == list(product(range(len(rows)), range(width)))
        return cls(padded.to(device), among.to(device), row, column, is_full)

    @cached_property
    def fields(self) -> Slots:
        return Slots(*self.slots)

    @property
    def width(self) -> int:
        return self.slots.shape[2]

    @property
    def sources(self) -> Int[Tensor, "row slot"]:
        """Which token fills each slot. Padding takes the first, and only other padding sees it."""
        numbers = torch.arange(len(self.row), device=self.row.device)
        found = torch.zeros_like(self.fields.token).index_put_((self.row, self.column), numbers)
        return found if self.twins is None else found.index_put_((*self.twins[:2],), self.twins[2])

    def without_twins(self, keys: Sequence[Hashable]) -> tuple["Chunk", list[int]]:
        """The chunk that runs only the first of the tokens with each key, and those tokens."""
        numbers: dict[Hashable, int] = {}
        kept: list[int] = []
        twins = []
        for token, key in enumerate(keys):
            if key in numbers:
                twins.append((token, numbers[key]))
            else:
                numbers[key] = len(kept)
                kept.append(token)
        if not twins:
            return self, kept
        index, (copies, originals) = self.row.new_tensor(kept), self.row.new_tensor(twins).T
        where = torch.stack([self.row[copies], self.column[copies], originals])
        return Chunk(self.slots, self.among, self.row[index], self.column[index], twins=where), kept

    def repeated(self, samples: int) -> "Chunk":
        """A copy for each sample, side by side. The results come sample after sample."""
        if samples == 1:
            return self
        lanes = torch.arange(samples, device=self.row.device)
        same_sample = (lanes[:, None] == lanes)[:, None, :, None]
        among = (self.among[:, None, :, None, :] & same_sample).flatten(3).flatten(1, 2)
        columns = (lanes[:, None] * self.width + self.column).flatten()
        twins = self.twins
        if twins is not None:
            steps = torch.stack([0 * lanes, self.width * lanes, len(self.row) * lanes])
            twins = (steps[:, :, None] + twins[:, None]).flatten(1)
        slots, rows = self.slots.repeat(1, 1, samples), self.row.repeat(samples)
        return Chunk(slots, among, rows, columns, self.is_full, twins)


@dataclass(frozen=True, eq=False)
class Cache:
    """Tokens that have been run: their keys and values, and the fields of their ``Slot``s."""

    past: Past
    slots: Int[Tensor, "6 row key"]

    @classmethod
    def empty(cls, rows: int, device: torch.device) -> Self:
        return cls([], torch.empty(len(Slot._fields), rows, 0, dtype=torch.long, device=device))

    def spread(self, rows: int, length: int) -> "Cache":
        """The first ``length`` tokens of a cache of one row, seen from several rows."""
        past = [
            tuple(part[:, :, :length].expand(rows, -1, -1, -1) for part in layer)
            for layer in self.past
        ]
        return Cache(past if length else [], self.slots[:, :, :length].expand(-1, rows, -1))

    def rows(self, numbers: list[int]) -> "Cache":
        if numbers == list(range(self.slots.shape[1])):
            return self
        index = self.slots.new_tensor(numbers)
        past = [tuple(part[index.to(part.device)] for part in layer) for layer in self.past]
        return Cache(past, self.slots[:, index])

    def visible_to(self, chunk: Chunk) -> Bool[Tensor, "row slot key"]:
        """Which of the cached and the new tokens each new one attends to."""
        new, kept = Slots(*chunk.slots[..., None]), Slots(*self.slots[:, :, None])
        is_shared = (kept.owner == SHARED) & (kept.index < new.reach)
        is_seen = (is_shared | (kept.owner == new.owner)) & (kept.index >= new.first)
        return torch.cat([is_seen, chunk.among], -1)

    def keys_with(self, chunk: Chunk) -> Slots:
        """The cached tokens, and then the new ones."""
        return Slots(*torch.cat([self.slots, chunk.slots], dim=2))

    def extended(self, chunk: Chunk, past: Past) -> "Cache":
        return Cache(past, torch.cat([self.slots, chunk.slots], dim=2))


def choose_shared(prefixes: Sequence[Tokens]) -> Tokens:
    """The tokens to run once, of which each prompt then uses as many as it starts with.

    They follow the most prompts at each fork. For ICL that gives the demonstrations, and for the
    rotations it gives the shots in order, which each rotation leaves at its own place.
    """
    following, saved, length = list(prefixes), 0, 0
    while len(following) > 1:
        common = len(shared_start(following))
        saved, length = saved + (common - length) * (len(following) - 1), common
        forks = Counter(prefix[length] for prefix in following if len(prefix) > length)
        if not forks or forks.most_common(1)[0][1] < 2:
            break
        token = forks.most_common(1)[0][0]
        following = [prefix for prefix in following if prefix[length : length + 1] == (token,)]
    return following[0][:length] if saved >= _WORTH_A_PASS else ()


def reach_of(prefix: Tokens, shared: Tokens) -> int:
    """How many of the shared tokens the prefix starts with."""
    return len(shared_start([prefix, shared]))


def pack(nodes: Iterable[Node], together: int) -> list[list[Node]]:
    """Put prompts ``together`` in rows or, failing that, those with short answers."""
    by_prompt = defaultdict(list)
    for node in nodes:
        by_prompt[node.prompt].append(node)
    groups = sorted(by_prompt.values(), key=len, reverse=True)
    if together > 1:
        count = -(-len(groups) // together)
        return [list(chain(*groups[first::count])) for first in range(count)]
    if len(groups[0]) == len(groups[-1]) or not any(n.path for group in groups for n in group):
        return groups

    def first_fit(width: int) -> list[list[Node]]:
        rows: list[list[Node]] = []
        for group in groups:
            row = next((row for row in rows if len(row) + len(group) <= width), None)
            if row is None:
                rows.append(list(group))
            else:
                row += group
        return rows

    widths = range(len(groups[0]), 2 * len(groups[0]), 1 + len(groups[0]) // 16)
    return min(map(first_fit, widths), key=lambda rows: len(rows) * max(map(len, rows)))


def _padded(rows: Sequence[Sequence[Slot]]) -> Int[Tensor, "6 row slot"]:
    width = max(map(len, rows))
    filled = [[*row, *[Slot()] * (width - len(row))] for row in rows]
    return torch.tensor(filled, device="cpu").permute(2, 0, 1).contiguous()
