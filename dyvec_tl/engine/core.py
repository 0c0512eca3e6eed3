"""The engine: for any prompts, the fastest back end that proves exact on this model."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import torch

from dyvec_tl.checks import check_choice
from dyvec_tl.edits.applying import applied_edits
from dyvec_tl.edits.edit import Change
from dyvec_tl.engine import families
from dyvec_tl.engine.backend import Backend, BackendName, Node, views_or_plain
from dyvec_tl.engine.cached import CachedBackend, SharedPrefix
from dyvec_tl.engine.fused import FusedBackend
from dyvec_tl.engine.layout import choose_shared, reach_of
from dyvec_tl.engine.memory import Batcher, cache_budget, token_budget
from dyvec_tl.engine.plain import PlainBackend
from dyvec_tl.engine.predictions import check_finite
from dyvec_tl.engine.self_check import (
    check_cached,
    check_can_mask,
    check_fused,
    check_long_swap,
    on_trial,
)
from dyvec_tl.errors import NotApplicableError, SlowPathWarning, UnsuitedError
from dyvec_tl.models import Adapter
from dyvec_tl.models.sites import Site
from dyvec_tl.models.weights import Weights
from dyvec_tl.progress import track
from dyvec_tl.prompts import Tokens
from dyvec_tl.prompts.question import View

T = TypeVar("T")

_PREFIX_SHARE = 3  # A prefix token isn't unembedded, so a pass can hold more of them.


class Engine:
    """Makes back ends for batches of ``prompts``, and runs what they share only once.

    Args:
        room: How many tokens may follow a prompt.
        sites: Where the prompts will be edited or read.
        backend: Use this one, or refuse. The default is the fastest that holds.
        views: In a swap, what the heads see of each prompt.
    """

    def __init__(
        self,
        adapter: Adapter,
        prompts: Sequence[Tokens],
        room: int = 0,
        sites: Iterable[Site] = (),
        backend: BackendName | None = None,
        views: Sequence[View] | None = None,
    ) -> None:
        if backend is not None:
            check_choice("backend", backend, BackendName)
        self.adapter, self.prompts, self._room = adapter, list(prompts), room
        self.state = adapter.refresh()
        self._sites, self._wanted, self._batcher = set(sites), backend, Batcher()
        self.views, self._is_swap = views_or_plain(prompts, views), views is not None
        pairs = list(zip(self.prompts, self.views, strict=True))
        self._prefixes = [prompt[: view.stop] for prompt, view in pairs]
        shared = choose_shared(self._prefixes)
        view = next(view for prompt, view in pairs if prompt[: len(shared)] == shared)
        self._shared = SharedPrefix(shared, view)
        if self._is_swap:
            check_can_mask(adapter)
            self._check_steady()
        # An apply block knows where a prompt ends only in a whole pass.
        self._is_plain = backend == "plain" or (backend is None and bool(applied_edits(adapter)))

    def map(
        self, work: Callable[[list[int]], Iterable[T]], nodes: int, description: str
    ) -> list[T]:
        """Call ``work`` on batches of the prompts' numbers, and return each prompt's result.

        A batch that runs out of memory is halved.

        Args:
            nodes: How many places each prompt has to unembed.
        """
        found: dict[int, T] = {}

        def run(batch: list[int], part: slice) -> None:
            found.update(zip(batch[part], work(batch[part]), strict=True))

        for batch in track(list(self._batches(nodes)), description):
            self._batcher.map(partial(run, batch), len(batch), len(batch))
        return [found[number] for number in range(len(self.prompts))]

    def _batches(self, nodes: int) -> Iterator[list[int]]:
        """Prompts of like lengths go together, in batches that fit the memory."""
        pairs = zip(self.prompts, self._prefixes, strict=True)
        own = [len(prompt) - reach_of(prefix, self._shared.tokens) for prompt, prefix in pairs]
        order = sorted(range(len(own)), key=lambda n: -own[n])
        tokens, cached, start = token_budget(self.adapter), cache_budget(self.adapter), 0
        while start < len(order):
            longest = own[order[start]]
            row = len(self._shared.tokens) + longest + self._room
            lane = nodes + len(self.prompts[order[start]]) - 1 - self.views[order[start]].stop
            size = max(1, min(tokens // lane, _PREFIX_SHARE * tokens // longest, cached // row))
            yield order[start : start + size]
            start += size

    def prepare(self, batch: Iterable[int], nodes: Iterable[Node] | None = None) -> Backend:
        """A back end for these of the prompts, which ``nodes`` number from 0.

        The default nodes are the prompts' last tokens.
        """
        batch = list(batch)
        nodes = list(map(Node, range(len(batch))) if nodes is None else nodes)
        prompts, views = [self.prompts[n] for n in batch], [self.views[n] for n in batch]
        length = self._room + max(len(p) + v.shift for p, v in zip(prompts, views, strict=True))
        if not self._is_plain and self._wanted != "cached":
            weights = self._fused(length)
            if isinstance(weights, Weights):
                return FusedBackend(self.adapter, prompts, nodes, self._shared, weights, views)
            if self._wanted == "fused":
                raise ValueError(f"The fused back end doesn't suit this model: {weights}.")
        if self._is_swap:
            check_long_swap(self.adapter, *self._longest())
        if not self._is_plain:
            try:
                with on_trial(self.adapter):
                    return self._cached(prompts, nodes, views, length)
            except UnsuitedError as reason:
                self._give_up_caching(prompts[0][views[0].rival :], reason)
        return PlainBackend(self.adapter, prompts, nodes, views)

    def seen_as(self, views: Sequence[View]) -> "Engine":
        """The same swap with other sides, or its query elsewhere. The prefixes aren't run again."""
        other = copy.copy(self)
        other.views = list(views)
        return other

    def _longest(self) -> tuple[Tokens, View]:
        """The prompt that ends at the last position, with any tokens in the room for its answer."""
        pairs = zip(self.prompts, self.views, strict=True)
        prompt, view = max(pairs, key=lambda pair: pair[1].position(len(pair[0])))
        room = min(self._room, self.adapter.context - view.position(len(prompt)))
        return prompt + prompt[-1:] * room, view

    def _check_steady(self) -> None:
        """Refuse a swap in which one prompt's length would change how the other is read."""
        steady, (prompt, view) = self.adapter.steady_length, self._longest()
        pairs = zip(self.prompts, self.views, strict=True)
        shortest = min(len(p) - max(v.rival, v.stop - v.rival) for p, v in pairs)
        if shortest <= steady < view.position(len(prompt)):
            raise NotApplicableError(
                f"This model's attention changes past {steady} tokens, and the swap's prompts lie "
                "on both sides of that, so it wouldn't be exact. Use fewer or shorter shots."
            )

    def _fused(self, length: int) -> Weights | str:
        """The weights for the fused back end, or why it can't be used on prompts this long."""
        adapter = self.adapter
        if self.state[1]:
            return "it would skip a hook that is on the model"
        if adapter.foreign:
            return f"it has a {adapter.foreign[0]}, whose code we don't know"
        if adapter.autocasts:
            return "it runs under torch.autocast"
        if unknown := self._sites - set(families.SITES):
            return f"it has no site {min(unknown)!r}"
        if length > min(adapter.steady_length, *adapter.windows):
            return "the prompts outrun its sliding window or its rotary range"
        if len({weight.device for weight in adapter.parameters}) > 1:
            return "its layers are on several devices"
        if adapter.config.get("model_type") == "gpt_neox" and not self._is_swap:
            # Pythia magnifies rounding, so our pass would change seeded fits, for little gain.
            return "it is a gpt_neox model, which takes our own pass only in a swap"
        if "fused" not in adapter.verified:
            try:
                check_fused(adapter, weights := adapter.fused_weights())
                adapter.verified["fused"] = weights
            except UnsuitedError as reason:
                adapter.verified["fused"] = str(reason)
        return adapter.verified["fused"]

    def _cached(
        self, prompts: list[Tokens], nodes: list[Node], views: list[View], length: int
    ) -> Backend:
        adapter = self.adapter
        if length > adapter.steady_length:
            raise UnsuitedError(
                f"its attention changes past {adapter.steady_length} tokens, so a row would depend "
                "on its batch; shorter prompts or fewer shots run fast"
            )
        backend = CachedBackend(adapter, prompts, nodes, self._shared, views)
        kind = self.state[1], self._is_swap
        shortest, longest = min(map(len, prompts)), max(map(len, prompts))
        low, high = adapter.verified.get(kind, (shortest + 1, 0))
        if shortest < low or longest > high:
            check_cached(backend)
            adapter.verified[kind] = min(low, shortest), max(high, longest)
        return backend

    def _give_up_caching(self, prompt: Tokens, reason: UnsuitedError) -> None:
        # If the plain path fails too, its error is the one to show.
        with torch.no_grad():
            logits = PlainBackend(self.adapter, [prompt], [Node(0)]).predict().logits
        check_finite(logits, self.adapter.dtype)
        if self._wanted == "cached":
            raise ValueError(f"The cached back end doesn't suit this model: {reason}.") from reason
        self._is_plain = True
        if not self.adapter.warned_slow:
            self.adapter.warned_slow = True
            message = f"Using a slower path, whose results are exact, because {reason}."
            warnings.warn(message, SlowPathWarning, stacklevel=6)


def check_not_applied(adapter: Adapter, edits: Iterable[Change]) -> None:
    """Refuse an edit that an open ``apply`` block makes already.

    Two edits are the same only if their sites, masks, latents, strengths and steered tokens all
    are. ``edits`` is read only inside such a block, so a generator costs nothing outside one.
    """
    applied = applied_edits(adapter)
    if applied and any(edit in applied for edit in edits):
        raise ValueError(
            "This vector is already applied to the model, and would be injected twice. "
            "Call this outside vector.apply."
        )
