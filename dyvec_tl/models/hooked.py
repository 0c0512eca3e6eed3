"""``HookedTransformer``, which exists up to TransformerLens 3.9."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

from dyvec_tl.models.base import Model, shadowing
from dyvec_tl.models.lens import Layout, Lens, Past


class Hooked(Lens):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        # model_name has lost its organisation; tokenizer_name is the whole hub id.
        self.name = model.cfg.tokenizer_name or model.cfg.model_name
        folded = str(model.cfg.normalization_type).endswith("Pre")
        weights = self.output_weights(0).float()
        centred = weights.mean(-1).norm() * self.d_model < 0.1 * weights.norm()
        self.processed = folded or bool(centred)

    @property
    def settings(self) -> dict[str, Any]:
        return vars(self.model.cfg)

    def projections(self, layer: int) -> dict[str, tuple[nn.Module, nn.Module]]:
        attention = self.model.blocks[layer].attn
        inputs = {name: (attention, getattr(attention, f"hook_{name}")) for name in "qkv"}
        return inputs | {"o": (attention.hook_z, attention)}

    def _resume(self, tokens: Tensor, past: Past, layout: Layout | None) -> tuple[Tensor, Past]:
        cache = TransformerLensKeyValueCache.init_cache(self.model.cfg, self.device, len(tokens))
        for entry, (keys, values) in zip(cache.entries, past, strict=False):
            entry.past_keys, entry.past_values = keys.transpose(1, 2), values.transpose(1, 2)
        cached = cache[0].past_keys.shape[1]
        steps = tokens.new_ones(len(tokens), cached + tokens.shape[1])
        with ExitStack() as stack:
            if layout is not None:
                # The model takes positions to be the running sum of its mask, so their
                # differences stand in for the mask, and the real one is applied to the scores.
                steps = layout[0].diff(prepend=-steps[:, :1])
                self._lay_out(stack, layout[0][:, cached:], layout[1])
            cache.previous_attention_mask = steps[:, :cached]
            logits = self.model(tokens, attention_mask=steps[:, cached:], past_kv_cache=cache)
        longer = [(entry.past_keys, entry.past_values) for entry in cache.entries]
        return logits, [(keys.transpose(1, 2), values.transpose(1, 2)) for keys, values in longer]

    def _lay_out(self, stack: ExitStack, positions: Tensor, visible: Tensor) -> None:
        kind = self.model.cfg.positional_embedding_type
        if kind not in ("standard", "rotary"):
            raise NotImplementedError(f"{kind} positions can't be shared between tokens")

        def mask(scores: Tensor, *_: Any) -> Tensor:
            return scores.masked_fill(~visible[:, None].to(scores.device), -torch.inf)

        for block in self.model.blocks:
            stack.enter_context(shadowing(block.attn, "apply_causal_mask", mask))
        if kind == "standard":
            table = self.model.W_pos
            stack.enter_context(
                shadowing(self.model.pos_embed, "forward", lambda *_: table[positions])
            )
