"""``TransformerBridge``, and the hooks and names that ``HookedTransformer`` shares with it."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from dyvec_tl.models import transformers_parts as parts
from dyvec_tl.models.adapter import Adapter, Layout, Model, Past
from dyvec_tl.models.inspection import Location
from dyvec_tl.models.sites import SITES, Site
from dyvec_tl.models.weights import Linear, Weights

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
        found = {"embed": [self.model.W_E], "unembed": [self.model.W_U]}
        for layer, block in enumerate(self.blocks):
            found[f"attention {layer}"] = _weights(block, "attn", "W_Q", "W_K", "W_V", "W_O")
            found[f"mlp {layer}"] = _weights(block, "mlp", "W_in", "W_gate", "W_out")
        return found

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


class Bridge(TransformerLensAdapter):
    def __init__(self, model: Model, tokenizer: Any = None) -> None:
        self.name = model.cfg.model_name
        # compatibility_mode won't do: it is also on under no_processing=True.
        self.processed = bool(getattr(model, "_weights_processed", False))
        super().__init__(model, tokenizer, [model, model.original_model])

    def settings(self) -> dict[str, Any]:
        return vars(self.model.cfg) | self.model.original_model.config.get_text_config().to_dict()

    @property
    def windows(self) -> list[int]:
        return parts.windows(self.model.original_model.config.get_text_config(), self.n_layers)

    def output_weights(self, layer: int) -> Tensor:
        projection = parts.unwrapped(self.blocks[layer].attn.o)
        return parts.output_weights(self, projection)

    def fused_weights(self) -> Weights:
        return parts.read_weights(self.model.original_model, self.n_heads, self.d_head)

    def output_head(self) -> Linear:
        return parts.linear_of(self.model.unembed)

    def projections(self, layer: int) -> dict[str, tuple[nn.Module, nn.Module]]:
        attention = self.blocks[layer].attn
        found = {name: getattr(attention, name, None) for name in "qkvo"}
        return {name: (p.hook_in, p.hook_out) for name, p in found.items() if p is not None}

    def _unembedding_with(self, product: Callable[..., Tensor]) -> AbstractContextManager[Any]:
        return parts.unembedding_with(self.model.unembed, product)

    def _resume(self, tokens: Tensor, past: Past, layout: Layout) -> tuple[Tensor, Past]:
        return parts.resume(self, self.model, tokens, past, layout)


def _weights(block: nn.Module, part: str, *names: str) -> list[Tensor]:
    module = getattr(block, part, None)
    # HookedTransformer's W_K and W_V repeat grouped heads; _W_K and _W_V are what it stores.
    stored = getattr(module, "_parameters", {})
    try:
        found = [stored.get(f"_{name}", getattr(module, name, None)) for name in names]
    except (ValueError, RuntimeError, NotImplementedError):
        return []  # The Bridge can't cut them into heads. The fingerprint's logits still see them.
    return [weight for weight in found if isinstance(weight, Tensor)]
