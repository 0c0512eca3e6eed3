"""How the two fast back ends lay tokens out, so that each prefix runs only once.

A batch row holds the prefixes of one or more prompts, and then one copy of their nodes for each
sample. An attention mask keeps prompts, samples and answers out of each other's sight::

    shared | prefix 0 | prefix 1 | sample 0: node node node | sample 1: node node node | ...
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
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

    A head that doesn't read the demonstrations misses the positions from ``start`` to ``stop``.
    """

    token: int = 0
    position: int = 0
    owner: int = PADDING
    reach: int = 0
    start: int = 0
    stop: int = 0


@dataclass(frozen=True, eq=False)
class Chunk:
    """The new tokens of one pass, in padded rows.

    Attributes:
        slots: The fields of each token's ``Slot``.
        among: Which of the new tokens each one sees.
        row, column: Where the tokens that aren't padding are, in the order of the results.
        is_full: Whether each sample's tokens are known to fill its slots, row after row.
    """

    slots: Int[Tensor, "6 row slot"]
    among: Bool[Tensor, "row slot slot"]
    row: Int[Tensor, " token"]
    column: Int[Tensor, " token"]
    is_full: bool = False

    @classmethod
    def of_texts(cls, rows: Sequence[Sequence[Slot]], device: torch.device) -> Self:
        """Runs of tokens, each of which sees those before it that have the same owner."""
        slots = _padded(rows, device)
        owners = slots[2]
        among = (owners[:, :, None] == owners[:, None, :]).tril()
        row, column = (owners != PADDING).nonzero(as_tuple=True)
        return cls(slots, among, row, column)

    @classmethod
    def of_nodes(
        cls, rows: list[list[Node]], slots: dict[Node, Slot], device: torch.device
    ) -> Self:
        """Nodes, each of which sees those that lead to it. The results follow ``slots``' order."""
        places = {node: (r, c) for r, row in enumerate(rows) for c, node in enumerate(row)}
        host = torch.device("cpu")
        padded = _padded([[slots[node] for node in row] for row in rows], host)
        in_prompt = [
            [not n.path for n in row] + [False] * (padded.shape[2] - len(row)) for row in rows
        ]
        _, position, owner = padded[:3]
        among = (owner[:, :, None] == owner[:, None]) & (position[:, :, None] >= position[:, None])
        among &= torch.tensor(in_prompt, device=host)[:, None]
        among |= torch.eye(padded.shape[2], dtype=torch.bool, device=host)
        seen = [(*places[node], places[n][1]) for node in slots for n in answer_nodes(*node[:2])]
        among[tuple(torch.tensor(seen, dtype=torch.long, device=host).view(-1, 3).T)] = True
        row, column = torch.tensor([places[node] for node in slots], device=device).T
        is_full = [places[node] for node in slots] == list(product(*map(range, padded.shape[1:])))
        return cls(padded.to(device), among.to(device), row, column, is_full)

    @property
    def width(self) -> int:
        return self.slots.shape[2]

    def repeated(self, samples: int) -> "Chunk":
        """A copy for each sample, side by side. The results come sample after sample."""
        if samples == 1:
            return self
        lanes = torch.arange(samples, device=self.row.device)
        same_sample = (lanes[:, None] == lanes)[:, None, :, None]
        among = (self.among[:, None, :, None, :] & same_sample).flatten(3).flatten(1, 2)
        columns = (lanes[:, None] * self.width + self.column).flatten()
        return Chunk(
            self.slots.repeat(1, 1, samples), among, self.row.repeat(samples), columns, self.is_full
        )


@dataclass(frozen=True, eq=False)
class Cache:
    """Tokens that have been run, with the position and the prompt that each belongs to.

    Attributes:
        common: The keys and values of the first tokens, where those are kept once for all the rows.
            ``past`` then holds only the later tokens'.
    """

    past: Past
    positions: Int[Tensor, "row key"]
    owners: Int[Tensor, "row key"]
    common: Past | None = None

    @classmethod
    def empty(cls, rows: int, device: torch.device) -> Self:
        nothing = torch.empty(rows, 0, dtype=torch.long, device=device)
        return cls([], nothing, nothing)

    def spread(self, rows: int, length: int) -> "Cache":
        """The first ``length`` tokens of a cache of one row, seen from several rows."""
        if not length:
            return Cache.empty(rows, self.owners.device)
        past = [
            tuple(part[:, :, :length].expand(rows, -1, -1, -1) for part in layer)
            for layer in self.past
        ]
        positions, owners = self.positions[:, :length], self.owners[:, :length]
        return Cache(past, positions.expand(rows, -1), owners.expand(rows, -1))

    def with_common(self, length: int) -> "Cache":
        """The same cache, for rows whose first ``length`` tokens are the same."""
        common = [tuple(part[:1, :, :length].clone() for part in layer) for layer in self.past]
        own = [tuple(part[:, :, length:] for part in layer) for layer in self.past]
        return Cache(own, self.positions, self.owners, common)

    def rows(self, index: Tensor) -> "Cache":
        past = [tuple(part[index.to(part.device)] for part in layer) for layer in self.past]
        return Cache(past, self.positions[index], self.owners[index], self.common)

    def visible_to(self, chunk: Chunk) -> Bool[Tensor, "row slot key"]:
        """Which of the cached and the new tokens each new one attends to."""
        owner, reach = chunk.slots[2:4, :, :, None]
        owners, positions = self.owners[:, None], self.positions[:, None]
        is_shared = (owners == SHARED) & (positions < reach)
        return torch.cat([is_shared | (owners == owner), chunk.among], dim=-1)

    def hidden_from(self, chunk: Chunk) -> Bool[Tensor, "row slot key"]:
        """Which of those tokens are each new token's demonstrations."""
        start, stop = chunk.slots[4:, :, :, None]
        positions = torch.cat([self.positions, chunk.slots[1]], dim=1)[:, None]
        return (positions >= start) & (positions < stop)

    def extended(self, chunk: Chunk, past: Past) -> "Cache":
        positions = torch.cat([self.positions, chunk.slots[1]], dim=1)
        return Cache(past, positions, torch.cat([self.owners, chunk.slots[2]], dim=1), self.common)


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


def pack(nodes: Iterable[Node]) -> list[list[Node]]:
    """Share rows between prompts with short answers, so that few slots are spare."""
    by_prompt = defaultdict(list)
    for node in nodes:
        by_prompt[node.prompt].append(node)
    groups = sorted(by_prompt.values(), key=len, reverse=True)
    # Decoding starts from prompts with no answers, and needs each in a row of its own.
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


def _padded(rows: Sequence[Sequence[Slot]], device: torch.device) -> Int[Tensor, "6 row slot"]:
    width = max(map(len, rows))
    filled = [[*row, *[Slot()] * (width - len(row))] for row in rows]
    return torch.tensor(filled, device=device).permute(2, 0, 1).contiguous()
