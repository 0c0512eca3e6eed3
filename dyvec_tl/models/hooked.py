"""``HookedTransformer``, which exists up to TransformerLens 3.9."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

from dyvec_tl.errors import UnsuitedError
from dyvec_tl.models.adapter import Layout, Model, Past
from dyvec_tl.models.patching import shadowing
from dyvec_tl.models.transformer_lens import TransformerLensAdapter
from dyvec_tl.models.weights import Block, Linear, Norm, Weights, activation_named, detached

_FUSED = (
    None,
    "GPT2LMHeadModel",
    *(f"{n}ForCausalLM" for n in ("Llama", "Qwen2", "Qwen3", "Mistral")),
)
_UNKNOWN_FLAGS = (
    *("scale_attn_by_inverse_layer_idx", "parallel_attn_mlp", "rotary_adjacent_pairs"),
    *("post_embedding_ln", "use_normalization_before_and_after", "num_experts"),
)
_FAMILIES: dict[tuple[str, bool], Any] = {("standard", False): "gpt2", ("rotary", True): "llama"}


class Hooked(TransformerLensAdapter):
    def __init__(self, model: Model, tokenizer: Any = None) -> None:
        super().__init__(model, tokenizer, [model])
        # model_name has lost its organisation; tokenizer_name is the whole hub id.
        self.name = model.cfg.tokenizer_name or model.cfg.model_name
        folded = str(model.cfg.normalization_type).endswith("Pre")
        weights = self.output_weights(0).float()
        centred = weights.mean(-1).norm() * self.d_model < 0.1 * weights.norm()
        self.processed = folded or bool(centred)

    def settings(self) -> dict[str, Any]:
        return vars(self.model.cfg)

    @property
    def windows(self) -> list[int]:
        size = self.model.cfg.window_size
        return [size if block.attn.attn_type == "local" else sys.maxsize for block in self.blocks]

    def output_weights(self, layer: int) -> Tensor:
        return self.blocks[layer].attn.W_O.detach()

    def fused_weights(self) -> Weights:
        model, cfg = self.model, self.model.cfg
        kind = cfg.positional_embedding_type, bool(cfg.gated_mlp)
        is_capped = cfg.attn_scores_soft_cap > 0 or cfg.output_logits_soft_cap > 0
        is_known = cfg.original_architecture in _FUSED and cfg.normalization_type is not None
        if not is_known or is_capped or cfg.attn_only or kind not in _FAMILIES:
            raise UnsuitedError(f"it is a {cfg.original_architecture}")
        if flag := next((name for name in _UNKNOWN_FLAGS if getattr(cfg, name, False)), None):
            raise UnsuitedError(f"it has {flag}")
        if not cfg.use_attn_scale or abs(cfg.attn_scale**2 - cfg.d_head) > 1e-3:
            raise UnsuitedError("its attention scores are scaled in another way")
        if cfg.gated_mlp and cfg.rotary_dim != cfg.d_head:
            raise UnsuitedError("it rotates only a part of each head")
        first = self.blocks[0].attn

        def rotation(positions: Tensor) -> tuple[Tensor, Tensor]:
            return first.rotary_cos[positions], first.rotary_sin[positions]

        return Weights(
            _FAMILIES[kind],
            self.n_heads,
            self.d_head,
            activation_named(cfg.act_fn),
            detached(model.W_E),
            list(map(_block, self.blocks)),
            _norm(model.ln_final),
            self.output_head(),
            positions=None if cfg.gated_mlp else detached(model.W_pos),
            rotation=rotation if cfg.gated_mlp else None,
        )

    def output_head(self) -> Linear:
        return _linear(self.model.unembed, "U")

    def projections(self, layer: int) -> dict[str, tuple[nn.Module, nn.Module]]:
        attention = self.blocks[layer].attn
        inputs = {name: (attention, getattr(attention, f"hook_{name}")) for name in "qkv"}
        return inputs | {"o": (attention.hook_z, attention)}

    def _unembedding_with(self, product: Callable[..., Tensor]) -> AbstractContextManager[Any]:
        head = self.model.unembed

        def forward(states: Tensor) -> Tensor:
            return head.hook_out(product(head.hook_in(states), head.W_U.T, head.b_U))

        return shadowing(head, "forward", forward)

    def _resume(self, tokens: Tensor, past: Past, layout: Layout) -> tuple[Tensor, Past]:
        cache = TransformerLensKeyValueCache.init_cache(self.model.cfg, self.device, len(tokens))
        for entry, (keys, values) in zip(cache.entries, past, strict=False):
            entry.past_keys, entry.past_values = keys.transpose(1, 2), values.transpose(1, 2)
        cached = cache[0].past_keys.shape[1]
        # The model takes positions to be the running sum of its mask, so their differences stand
        # in for the mask, and the real one is applied to the scores.
        steps = layout.positions.diff(prepend=-tokens.new_ones(len(tokens), 1))
        with ExitStack() as stack:
            self._lay_out(stack, layout.positions[:, cached:], layout)
            cache.previous_attention_mask = steps[:, :cached]
            logits = self.model(tokens, attention_mask=steps[:, cached:], past_kv_cache=cache)
        longer = [(entry.past_keys, entry.past_values) for entry in cache.entries]
        return logits, [(keys.transpose(1, 2), values.transpose(1, 2)) for keys, values in longer]

    def _lay_out(self, stack: ExitStack, positions: Tensor, layout: Layout) -> None:
        kind = self.model.cfg.positional_embedding_type
        if kind not in ("standard", "rotary"):
            raise UnsuitedError(
                f"the model's {kind} positions can't share prefixes; short prompts run quickest"
            )

        def mask(window: int, scores: Tensor, *_: Any) -> Tensor:
            return scores.masked_fill(~layout.within(window)[:, None].to(scores.device), -torch.inf)

        for block, window in zip(self.blocks, self.windows, strict=False):
            stack.enter_context(shadowing(block.attn, "apply_causal_mask", partial(mask, window)))
        if kind == "standard":
            table = self.model.W_pos
            stack.enter_context(
                shadowing(self.model.pos_embed, "forward", lambda *_: table[positions])
            )


def _block(block: Any) -> Block:
    attention, mlp = block.attn, block.mlp
    head_norms = (attention.q_norm, attention.k_norm) if block.cfg.use_qk_norm else ()
    return Block(
        _norm(block.ln1),
        tuple(_linear(attention, name) for name in "QKV"),
        Linear(detached(attention.W_O).flatten(0, 1).T, detached(attention.b_O)),
        _norm(block.ln2),
        tuple(_linear(mlp, name) for name in ("gate", "in") if hasattr(mlp, f"W_{name}")),
        _linear(mlp, "out"),
        tuple(map(_norm, head_norms)),
    )


def _linear(module: Any, name: str) -> Linear:
    stored = module._parameters
    weight, bias = (stored.get(f"_{p}_{name}", stored.get(f"{p}_{name}")) for p in "Wb")
    if weight is None:
        raise UnsuitedError(f"it has no W_{name}")
    return Linear(detached(weight).transpose(-1, -2), detached(bias))


def _norm(module: Any) -> Norm:
    kind = type(module).__name__
    if not kind.startswith(("LayerNorm", "RMSNorm")):
        raise UnsuitedError(f"it has a {kind}")
    weight, bias = (detached(getattr(module, name, None)) for name in "wb")
    return Norm(kind.startswith("LayerNorm"), module.eps, weight, bias)
