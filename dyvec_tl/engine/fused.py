"""The fused back end: our own forward pass, on the model's own weights.

It multiplies no padding, stops a prefix at its last keys and values, runs once the layers that
samples share, and leaves the unembedding to whoever reads the predictions. A call reads nothing
back from the device and copies nothing to it, as capturing a CUDA graph requires.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, partial
from itertools import compress

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from dyvec_tl.edits.batch import EditBatch, Places
from dyvec_tl.engine import families
from dyvec_tl.engine.backend import UNEDITED, Edits, Node
from dyvec_tl.engine.cached import CachedBackend, SharedPrefix
from dyvec_tl.engine.layout import Cache, Chunk
from dyvec_tl.engine.memory import cache_budget
from dyvec_tl.engine.predictions import FromStates, Predictions
from dyvec_tl.models import Adapter
from dyvec_tl.models.adapter import Past
from dyvec_tl.models.weights import Weights
from dyvec_tl.prompts import Tokens
from dyvec_tl.prompts.question import CHOSEN, OTHERS, View


class FusedBackend(CachedBackend):
    """It lays tokens out as the cached back end does, and differs only in how a pass is run.

    Attributes:
        streams: A place for a swap's back ends to keep each token's input to each layer, under a
            mask of zeros or of ones. A later mask then begins at the first layer where it differs.
    """

    name = "fused"
    streams: dict[Hashable, Float[Tensor, "layer d"]] | None = None

    def __init__(
        self,
        adapter: Adapter,
        prompts: Sequence[Tokens],
        nodes: Iterable[Node],
        shared: SharedPrefix,
        weights: Weights,
        views: Sequence[View] | None = None,
    ) -> None:
        self._weights = weights
        super().__init__(adapter, prompts, nodes, shared, views)

    @property
    def capacity(self) -> int:
        return max(1, self._budget // len(self._part))

    def predict(self, edits: Edits = UNEDITED) -> Predictions:
        return FromStates(self._states(edits), self._weights.unembedding)

    def _states(self, edits: Edits) -> Tensor:
        """Samples share computation up to the first layer where their edits differ."""
        weights = self._weights
        n, layers = len(edits), len(weights.blocks)
        shared = edits.shared_layers or [0] * (n - 1)
        # The last sample runs from the first layer. Each other one forks from it at the first layer
        # in which any two neighbours between them differ.
        forks = [min(*shared[i:], layers - 1) for i in range(n - 1)]
        lanes = [1 + sum(fork <= layer for fork in forks) for layer in range(layers)]
        order = torch.arange(n, device=self.adapter.device).roll(1)
        chunk = self._chunk.repeated(n)
        forward = _Pass(weights, self._cache, chunk, self._seen(self._cache, chunk), n)
        run = partial(forward.run, edits, self._places(order), lanes)
        states = run() if self.streams is None else self._with_streams(forward, run, edits)
        return states.unflatten(0, (n, -1))[:, : len(self.nodes)].roll(-1, 0)

    def _with_streams(self, forward: "_Pass", run: Callable[..., Tensor], edits: Edits) -> Tensor:
        """Keep the streams of a mask of zeros or of ones, and begin any other mask from them."""
        assert self.streams is not None
        layers, (gate, even_layers) = len(self._weights.blocks), _even_layers(edits)
        keys = self._stream_keys(gate) if even_layers else []
        if even_layers == layers and len(edits) == 1:
            if len(self.streams) + len(keys) > cache_budget(self.adapter) // 2:
                return run()
            forward.streams = []
            states = run()
            self.streams.update(zip(keys, torch.stack(forward.streams, dim=1), strict=True))
            return states
        if not keys or any(key not in self.streams for key in keys):
            return run()
        first = min(even_layers, layers - 1)
        return run((first, torch.stack([self.streams[key][first] for key in keys])))

    def _lay_out(self, lane: list[Node], rows: list[list[Node]]) -> None:
        """A swap's queries mostly begin with the same few tokens, which then run once."""
        super()._lay_out(lane, rows)
        if self.views[0].sides:
            keys = [node if node in self.nodes else self._history(node) for node in lane]
            self._chunk, kept = self._chunk.without_twins(keys)
            self._prompt, self._part = self._prompt[kept], self._part[kept]
            self._tokens = [lane[number] for number in kept]

    def _history(self, node: Node) -> tuple[View, Tokens]:
        prompt = self.prompts[node.prompt]
        return self.views[node.prompt], prompt[: len(prompt) - node.back] + node.path

    def _stream_keys(self, gate: int) -> list[Hashable]:
        """All that a token's stream depends on, while every head has this gate."""

        @cache
        def seen_in(view: View) -> Hashable:
            return view.shift, bytes(side & (CHOSEN if gate else OTHERS) for side in view.sides)

        return [(seen_in(view), tokens) for view, tokens in map(self._history, self._tokens)]

    def _run(
        self, cache: Cache, chunk: Chunk, edits: Edits, places: Places, nodes: int
    ) -> tuple[Predictions, Cache]:
        forward = _Pass(self._weights, cache, chunk, self._seen(cache, chunk), keeps_past=True)
        states = forward.run(edits, places)[None, :nodes]
        return FromStates(states, self._weights.unembedding), cache.extended(chunk, forward.past)

    def _fill(self, cache: Cache, chunk: Chunk) -> Cache:
        forward = _Pass(self._weights, cache, chunk, [cache.visible_to(chunk)], keeps_past=True)
        forward.run(UNEDITED, None)
        return cache.extended(chunk, forward.past)


class _Pass:
    """One pass over a chunk that holds ``lanes`` copies of the same tokens.

    Args:
        seen: What each token attends to: in a chosen head and, if any are masked, in another.
    """

    def __init__(
        self,
        weights: Weights,
        cache: Cache,
        chunk: Chunk,
        seen: Sequence[Tensor],
        lanes: int = 1,
        keeps_past: bool = False,
    ) -> None:
        self.weights, self.cache, self.chunk, self.keeps_past = weights, cache, chunk, keeps_past
        self.lane_tokens, self.lane_width = len(chunk.row) // lanes, chunk.width // lanes
        self.past: Past = []
        self._slots: dict[int, Tensor] = {}
        self.seen, self.mask = seen, self._additive(seen[0])
        self.source = chunk.sources
        self.streams: list[Tensor] | None = None

    def run(
        self,
        edits: Edits,
        places: Places | None,
        lanes: list[int] | None = None,
        start: tuple[int, Tensor] | None = None,
    ) -> Tensor:
        """The final states. With no ``places``, the pass stops at its last keys and values.

        Args:
            lanes: How many lanes each layer runs. New ones copy the first.
            start: A layer to begin at, with the first lane's input to it.
        """
        weights, chunk = self.weights, self.chunk
        tokens, positions = map(self._by_slot, chunk.slots[:2, chunk.row, chunk.column])
        places = places and Places(*map(self._by_slot, places))
        editors = edits.editors(places) if places else {}
        gates: Sequence[Tensor] = ()
        masks = [self.mask]
        if places and edits.reading is not None:
            gates = places.of(edits.reading).to(self.mask.dtype)[..., None].unbind(1)
            masks.append(self._additive(self.seen[1]))
        needed = _needed_masks(edits.reading if gates else None, masks, len(weights.blocks))
        if start is None:
            first, x = 0, weights.embedding[tokens[: self.lane_tokens]]
            if weights.positions is not None:
                x = x + weights.positions[positions[: self.lane_tokens]]
        else:
            first, x = start[0], self._by_slot(start[1])
        angles = families.spread_angles(weights, positions)
        for layer, block in enumerate(weights.blocks[first:], first):
            if self.streams is not None:
                self.streams.append(self._by_row(x))
            # A lane that joins here has the first lane's input, and so its heads' outputs too.
            heads = self._in_rows(families.heads(weights, block, x, angles))
            queries, new = heads.split([weights.n_heads, 2 * weights.n_key_heads], dim=1)
            keys, values = self._with_past(layer, new).chunk(2, dim=1)
            if places is None and layer + 1 == len(weights.blocks):
                return x
            outputs = [self._attend(queries, keys, values, mask, len(x)) for mask in needed[layer]]
            if joining := (lanes[layer] if lanes else 1) - len(x) // self.lane_tokens:
                x, *outputs = (self._with_lanes(part, joining) for part in (x, *outputs))
            z = outputs[0]
            if len(outputs) > 1:
                z = outputs[1].lerp(z, gates[layer][: len(z)])
            visits = {site: partial(editor, layer) for site, editor in editors.items()}
            x = families.BLOCKS[weights.family](weights, block, x, z.flatten(1), visits)
        return self._by_row(weights.final_norm(x))

    def _with_lanes(self, tokens: Tensor, count: int) -> Tensor:
        return torch.cat([tokens, *[tokens[: self.lane_tokens]] * count])

    def _additive(self, visible: Tensor) -> Tensor:
        return torch.where(visible[:, None], 0, -torch.inf).to(self.weights.embedding.dtype)

    def _by_slot(self, tokens: Tensor) -> Tensor:
        """Full lanes run slot after slot, so that attention's rows are views and not copies."""
        return self._reordered(tokens, "(lane row slot) ... -> (lane slot row) ...")

    def _by_row(self, tokens: Tensor) -> Tensor:
        return self._reordered(tokens, "(lane slot row) ... -> (lane row slot) ...")

    def _reordered(self, tokens: Tensor, pattern: str) -> Tensor:
        if not self.chunk.is_full:
            return tokens
        return rearrange(tokens, pattern, row=len(self.source), slot=self.lane_width)

    def _in_rows(self, heads: Tensor) -> Tensor:
        """From ``[token, head, d_head]`` to ``[row, head, slot, d_head]``."""
        if self.chunk.is_full:
            return heads.unflatten(0, (-1, len(self.source))).permute(1, 2, 0, 3)
        source = self.source[:, : len(heads) // self.lane_tokens * self.lane_width]
        return heads.index_select(0, source.flatten()).unflatten(0, source.shape).transpose(1, 2)

    def _with_past(self, layer: int, new: Tensor) -> Tensor:
        """This back end keeps a layer's keys and values as one tensor."""
        if self.cache.past or self.keeps_past:  # A kept view would keep the queries alive too.
            new = torch.cat([*(self.cache.past[layer] if self.cache.past else ()), new], dim=2)
        if self.keeps_past:
            self.past.append((new,))
        return new

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, n: int
    ) -> Tensor:
        """The heads' outputs at the first ``n`` tokens, as ``[token, head, d_head]``."""
        mask = mask[:, :, : queries.shape[2], : keys.shape[2]]
        groups = queries.shape[1] // keys.shape[1]
        is_grouped = groups > 1 and queries.is_cpu
        if groups > 1 and not is_grouped:  # On a GPU, enable_gqa with a mask is slow, or aborts.
            keys, values = (part.repeat_interleave(groups, dim=1) for part in (keys, values))
        z = scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=is_grouped)
        if self.chunk.is_full:
            return z.permute(2, 0, 1, 3).flatten(0, 1)
        if n not in self._slots:
            self._slots[n] = self.chunk.row[:n] * z.shape[2] + self.chunk.column[:n]
        return z.transpose(1, 2).flatten(0, 1).index_select(0, self._slots[n])


def _even_layers(edits: Edits) -> tuple[int, int]:
    """A swap's first gate, and for how many layers every mask has only that 0 or 1."""
    gates = edits.reading
    has_edits = isinstance(edits, EditBatch) and edits.terms
    if gates is None or has_edits or not gates.is_cpu or gates.requires_grad:
        return 0, 0
    gate = round(float(gates.flatten()[0]))
    return gate, int((gates.movedim(2, 0).flatten(1) == gate).all(1).cumprod(0).sum())


def _needed_masks(gates: Tensor | None, masks: list[Tensor], layers: int) -> list[list[Tensor]]:
    """For each layer, the chosen heads' attention mask and the others', or the one that all use.

    On a GPU, looking at the gates would force a synchronisation, so both are used.
    """
    if gates is None or not gates.is_cpu or gates.requires_grad:
        return [masks] * layers
    by_layer = gates.movedim(2, 0).flatten(1)
    pairs = zip((by_layer != 0).any(1).tolist(), (by_layer != 1).any(1).tolist(), strict=True)
    return [list(compress(masks, are_read)) for are_read in pairs]
