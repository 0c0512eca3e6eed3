"""``TransformerBridge``, in TransformerLens 3.9 and 4."""

from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.activations import NewGELUActivation
from transformers.cache_utils import DynamicLayer

from dyvec_tl.models.base import Model, shadowing
from dyvec_tl.models.lens import Layout, Lens, Past

_FUSED_GELU = partial(nn.functional.gelu, approximate="tanh")


class Bridge(Lens):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.name = model.cfg.model_name
        # compatibility_mode won't do: it is also on under no_processing=True.
        self.processed = bool(getattr(model, "_weights_processed", False))

    @property
    def roots(self) -> list[nn.Module]:
        return [self.model, self.model.original_model]

    @property
    def settings(self) -> dict[str, Any]:
        return vars(self.model.cfg) | self.model.original_model.config.get_text_config().to_dict()

    def projections(self, layer: int) -> dict[str, tuple[nn.Module, nn.Module]]:
        attention = self.model.blocks[layer].attn
        parts = {name: getattr(attention, name) for name in "qkvo"}
        return {name: (part.hook_in, part.hook_out) for name, part in parts.items()}

    @cached_property
    def _unfused_gelus(self) -> list[nn.Module]:
        """They spell out in eight passes over memory the function that torch has a kernel for."""
        return [module for module in self.modules if type(module) is NewGELUActivation]

    def _resume(self, tokens: Tensor, past: Past, layout: Layout | None) -> tuple[Tensor, Past]:
        # Without a config the cache keeps every position, even in sliding-window layers.
        cache = DynamicCache()
        for keys, values in past:
            layer = DynamicLayer()
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
            cache.layers.append(layer)
        if layout is None:
            total = cache.get_seq_length() + tokens.shape[1]
            options = {"attention_mask": tokens.new_ones(len(tokens), total)}
        else:
            positions, visible = layout
            # Additive, since some architectures add a boolean mask to their scores as it is.
            mask = torch.zeros_like(visible, dtype=self.dtype)
            mask.masked_fill_(~visible, torch.finfo(mask.dtype).min)
            new = positions[:, -tokens.shape[1] :]
            options = {"attention_mask": mask[:, None], "position_ids": new}
        with ExitStack() as stack:
            for module in self._unfused_gelus:
                stack.enter_context(shadowing(module, "forward", _FUSED_GELU))
            logits = self.model(tokens, past_key_values=cache, use_cache=True, **options)
        return logits, [(layer.keys, layer.values) for layer in cache.layers]
