"""What the two TransformerLens classes share: hook names, and the ways we run them."""

import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from dyvec_tl.models.base import Host, Model, Site, SiteHook
from dyvec_tl.prompts import Encoder, Template

Past = list[tuple[Float[Tensor, "batch head pos d_head"], Float[Tensor, "batch head pos d_head"]]]
"""Each layer's keys and values. Nothing writes to them, so many runs can share one."""

Layout = tuple[Int[Tensor, "batch key"], Bool[Tensor, "batch pos key"]]
"""The position of every cached and new token, and which of them each new token attends to."""

HOOK_NAMES: dict[Site, str] = {
    "sar": "blocks.{}.hook_attn_out",
    "aha": "blocks.{}.attn.hook_z",
    "block": "blocks.{}.hook_resid_post",
}
_FINAL = "unembed.hook_in"


class Lens(Host):
    """A TransformerLens model, which vectors can be fitted on as well as applied to."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        cfg = model.cfg
        self.n_layers, self.n_heads = cfg.n_layers, cfg.n_heads
        self.d_head, self.d_model = cfg.d_head, cfg.d_model
        self.context = cfg.n_ctx
        self.d_vocab: int = cfg.d_vocab
        # An adapter lasts for one public call, which warns once and doesn't repeat a self-check.
        self.warned_slow = False
        self.checked: dict[tuple[int, ...], int] = {}  # The longest prompt, for each set of hooks.

    @property
    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The configuration that the forward pass reads."""

    @abstractmethod
    def _resume(self, tokens: Tensor, past: Past, layout: Layout | None) -> tuple[Tensor, Past]:
        """One forward pass that continues ``past``."""

    @abstractmethod
    def projections(self, layer: int) -> dict[str, tuple[nn.Module, nn.Module]]:
        """For each of q, k, v and o, the modules that take its input and give its output."""

    @cached_property
    def window(self) -> int:
        """The span of the model's local attention, which is out of reach if it has none."""
        keys = ("sliding_window", "window_size", "attention_chunk_size")
        spans = [self.settings.get(key) for key in keys]
        return min((s for s in spans if isinstance(s, int) and s > 0), default=sys.maxsize)

    def encoder(self, template: Template | None) -> Encoder:
        return Encoder(self.tokenizer, template or Template(), self.context)

    def output_weights(self, layer: int) -> Float[Tensor, "head d_head d_model"]:
        return self.model.blocks[layer].attn.W_O.detach()

    def hooks(self, site: Site, hook: SiteHook) -> AbstractContextManager[Any]:
        def call(layer: int, visit: SiteHook, act: Tensor, hook: Any) -> Tensor | None:
            edited = visit(layer, act.flatten(2))
            return None if edited is None else edited.reshape(act.shape)

        names = [HOOK_NAMES[site].format(layer) for layer in range(self.n_layers)]
        return self._hooks({name: partial(call, i, hook) for i, name in enumerate(names)})

    @contextmanager
    def visiting(self, site: Site, hook: SiteHook) -> Iterator[None]:
        """``hooks`` around a whole forward pass, in which every one of them has to fire."""
        silent = set(range(self.n_layers))

        def visit(layer: int, act: Tensor) -> Tensor | None:
            silent.discard(layer)
            return hook(layer, act)

        with self.hooks(site, visit):
            yield
        if silent:
            name = HOOK_NAMES[site].format(min(silent))
            raise ValueError(f"The hook {name} never fired, so this model has no {site!r} site.")

    def final_hook(self, hook: Callable[[Tensor], Tensor | None]) -> AbstractContextManager[Any]:
        """Call ``hook`` on the normalised hidden state that enters the unembedding."""
        visit = hook
        return self._hooks({_FINAL: lambda act, hook: visit(act)})

    def run(
        self, tokens: Int[Tensor, "batch pos"], keep: Int[Tensor, " kept"]
    ) -> Float[Tensor, "kept vocab"]:
        """An ordinary pass over unpadded rows. ``keep`` indexes the flattened tokens."""
        with self._keeping(keep):
            return self.model(tokens, attention_mask=torch.ones_like(tokens))[0]

    def resume(
        self,
        tokens: Int[Tensor, "batch pos"],
        past: Past,
        keep: Int[Tensor, " kept"] | None = None,
        layout: Layout | None = None,
    ) -> tuple[Float[Tensor, "kept vocab"], Past]:
        """Continue ``past``, in reading order or as ``layout`` says, and return the longer past."""
        with self._keeping(tokens.new_empty(0) if keep is None else keep):
            logits, longer = self._resume(tokens, past, layout)
        expected = tokens.shape[1] + (past[0][0].shape[2] if past else 0)
        if [keys.shape[2] for keys, _ in longer] != [expected] * self.n_layers:
            raise RuntimeError("the model didn't fill its key-value cache")
        return logits[0], longer

    def matrices(self) -> dict[str, list[Tensor]]:
        parts = {"embed": [self.model.W_E], "unembed": [self.model.W_U]}
        for layer, block in enumerate(self.model.blocks):
            parts[f"attention {layer}"] = _weights(block, "attn", "W_Q", "W_K", "W_V", "W_O")
            parts[f"mlp {layer}"] = _weights(block, "mlp", "W_in", "W_gate", "W_out")
        return parts

    @contextmanager
    def _keeping(self, keep: Tensor) -> Iterator[None]:
        """Unembed only the kept tokens: for gpt2, the unembedding is a third of a token's cost."""
        with self.frozen(), self.final_hook(lambda x: x.flatten(0, 1)[None, keep.to(x.device)]):
            yield

    @cached_property
    def _hook_names(self) -> set[str]:
        return set(self.model.hook_dict)

    def _hooks(self, hooks: dict[str, Callable[..., Any]]) -> AbstractContextManager[Any]:
        # TransformerLens 3.9 accepts names that it doesn't have.
        if missing := [name for name in hooks if name not in self._hook_names]:
            raise ValueError(f"The model has no hook {missing[0]}; is it a causal transformer?")
        return self.model.hooks(fwd_hooks=list(hooks.items()))


def _weights(block: nn.Module, part: str, *names: str) -> list[Tensor]:
    module = getattr(block, part, None)
    # HookedTransformer's W_K and W_V repeat grouped heads; _W_K and _W_V are what it stores.
    stored = getattr(module, "_parameters", {})
    found = [stored.get(f"_{name}", getattr(module, name, None)) for name in names]
    return [weight for weight in found if isinstance(weight, Tensor)]
