"""What the two TransformerLens classes share: their hooks, and their names for weights."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from dyvec_tl.models.adapter import Adapter, Model
from dyvec_tl.models.inspection import Location
from dyvec_tl.models.sites import SITES, Site

_FINAL = "unembed.hook_in"


class TransformerLensAdapter(Adapter):
    def __init__(self, model: Model, tokenizer: Any, roots: list[nn.Module]) -> None:
        cfg = model.cfg
        self.n_layers, self.n_heads = cfg.n_layers, cfg.n_heads
        self.d_head, self.d_model, self.d_vocab = cfg.d_head, cfg.d_model, cfg.d_vocab
        self.context = cfg.n_ctx
        # TransformerLens 3.9 accepts hook names that it doesn't have, so they are checked here.
        self._hook_names = set(model.hook_dict)
        if _FINAL not in self._hook_names or not hasattr(model, "blocks"):
            raise ValueError(f"The model has no hook {_FINAL}; is it a causal transformer?")
        self.blocks = model.blocks
        super().__init__(model, tokenizer, roots)
        if (step := getattr(cfg, "checkpoint_value", None)) is not None:
            family = str(cfg.tokenizer_name or cfg.model_name)
            if "pythia" in family or "stanford" in family:  # These keep each step on a branch.
                self.revision = f"step{step}" if "pythia" in family else f"checkpoint-{step}"

    @property
    def tokenizer(self) -> Any:
        return self.model.tokenizer if self._tokenizer is None else self._tokenizer

    @property
    def final_norm(self) -> nn.Module:
        return self.model.ln_final

    @property
    def unembedding(self) -> Tensor:
        return self.model.W_U.detach().T

    def matrices(self) -> dict[str, list[Tensor]]:
        parts = {"embed": [self.model.W_E], "unembed": [self.model.W_U]}
        for layer, block in enumerate(self.blocks):
            parts[f"attention {layer}"] = _weights(block, "attn", "W_Q", "W_K", "W_V", "W_O")
            parts[f"mlp {layer}"] = _weights(block, "mlp", "W_in", "W_gate", "W_out")
        return parts

    def candidates(self, site: Site, layer: int) -> list[Location]:
        name = f"blocks.{layer}.{SITES[site].hook_name}"
        return [Location(name)] if name in self._hook_names else []

    def hooks_at(
        self, site: Site, places: Iterable[tuple[Location, Callable[[Tensor], Tensor | None]]]
    ) -> AbstractContextManager[Any]:
        def flattening(function: Callable[[Tensor], Tensor | None]) -> Any:
            def call(act: Tensor) -> Tensor | None:
                edited = function(act.flatten(2) if act.ndim > 2 else act[None])
                return None if edited is None else edited.reshape(act.shape)

            return call

        return self._named_hooks([(at.name, flattening(function)) for at, function in places])

    def _final_hook(self, hook: Callable[[Tensor], Tensor]) -> AbstractContextManager[Any]:
        return self._named_hooks([(_FINAL, hook)])

    def _forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, attention_mask=torch.ones_like(tokens))

    def _named_hooks(self, hooks: list[tuple[str, Any]]) -> AbstractContextManager[Any]:
        def as_hook(function: Any) -> Any:
            return lambda act, hook: function(act)

        return self.model.hooks(fwd_hooks=[(name, as_hook(function)) for name, function in hooks])


def _weights(block: nn.Module, part: str, *names: str) -> list[Tensor]:
    module = getattr(block, part, None)
    # HookedTransformer's W_K and W_V repeat grouped heads; _W_K and _W_V are what it stores.
    stored = getattr(module, "_parameters", {})
    try:
        found = [stored.get(f"_{name}", getattr(module, name, None)) for name in names]
    except (ValueError, RuntimeError, NotImplementedError):
        return []  # The Bridge can't cut them into heads. The fingerprint's logits still see them.
    return [weight for weight in found if isinstance(weight, Tensor)]
