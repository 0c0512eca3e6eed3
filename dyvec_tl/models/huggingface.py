"""A plain Hugging Face causal model, or a ``PeftModel`` around one."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dyvec_tl.errors import UnsuitedError
from dyvec_tl.models import transformers_parts as parts
from dyvec_tl.models.adapter import Adapter, Layout, Model, Past
from dyvec_tl.models.inspection import Location
from dyvec_tl.models.patching import shadowing
from dyvec_tl.models.sites import ATTENTION, SITES, Site
from dyvec_tl.models.weights import Linear, Weights
from dyvec_tl.prompts.tokens import saved_tokenizer

_FINAL_NORM = r"norm|ln_f|norm_f|final_layer_?norm"
_PROJECTIONS = {
    "q": "q_proj",
    "k": "k_proj",
    "v": "v_proj",
    "qkv": "c_attn|query_key_value|qkv_proj|Wqkv",
    "o": "o_proj|c_proj|out_proj|dense",
}


class HuggingFace(Adapter):
    def __init__(self, model: Model, tokenizer: Any = None) -> None:
        self._inner = _without_peft(model)
        if any("fwd_hooks" in vars(module) for module in model.modules()):
            raise ValueError("This model is inside a TransformerBridge; pass the bridge instead.")
        config = self._inner.config.get_text_config()
        self.name, self.processed = self._inner.config.name_or_path, False
        self.n_layers, self.n_heads = config.num_hidden_layers, _heads(config)
        self.d_model, self.d_vocab = config.hidden_size, config.vocab_size
        self.d_head = config.to_dict().get("head_dim") or self.d_model // self.n_heads
        self.context = getattr(config, "max_position_embeddings", None) or sys.maxsize
        self._decoder = self._inner.get_decoder()
        stacks = [m for m in self._decoder.modules() if isinstance(m, nn.ModuleList)]
        stacks = [stack for stack in stacks if len(stack) == self.n_layers]
        if not stacks or self._inner.config.is_encoder_decoder:
            raise ValueError(f"{type(self._inner).__name__} isn't a decoder-only transformer.")
        self.blocks = stacks[0]
        roots = [model, self._inner, self._inner.base_model, self._decoder]
        super().__init__(model, tokenizer, list(dict.fromkeys(roots)))

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            self._tokenizer = saved_tokenizer(self._inner, self.name, self.revision, self.d_vocab)
        return self._tokenizer

    @property
    def final_norm(self) -> nn.Module:
        found = _matching(self._decoder, _FINAL_NORM)
        if not found:
            raise ValueError(f"{type(self._inner).__name__} has no final norm that can be found.")
        return self._decoder.get_submodule(found[0])

    @property
    def unembedding(self) -> Tensor:
        return self._inner.get_output_embeddings().weight.detach()

    def output_weights(self, layer: int) -> Tensor:
        projection = self.blocks.get_submodule(self._locations("aha")[layer].name)
        return parts.output_weights(self, projection)

    @property
    def windows(self) -> list[int]:
        return parts.windows(self._inner.config.get_text_config(), self.n_layers)

    def _torch_attention(self) -> AbstractContextManager[Any]:
        """Flash attention takes any mask for a mask of padding, and indexes out of range by it."""
        config = self._inner.config.get_text_config()
        if not re.search("flash|flex", config._attn_implementation or ""):
            return nullcontext()
        if any(type(module).__name__.endswith("FlashAttention2") for module in self.modules):
            raise UnsuitedError(self.why_unsuited())  # These modules have no other kernel.
        # torch's fused kernel can't cap the scores, as Gemma 2 does.
        can_fuse = self._inner._supports_sdpa and not self.config.get("attn_logit_softcapping")
        return shadowing(config, "_attn_implementation_internal", "sdpa" if can_fuse else "eager")

    def settings(self) -> dict[str, Any]:
        return self._inner.config.get_text_config().to_dict()

    def matrices(self) -> dict[str, list[Tensor]]:
        found = {
            "embed": [self._inner.get_input_embeddings().weight],
            "unembed": [self.unembedding],
        }
        for layer, (_, block) in enumerate(map(_unwrapped, self.blocks)):
            for name, pattern in {"attention": ATTENTION, "mlp": "mlp"}.items():
                modules = map(block.get_submodule, _matching(block, pattern)[:1])
                weights = [weight for module in modules for weight in module.parameters()]
                found[f"{name} {layer}"] = [weight for weight in weights if weight.ndim == 2]
        return found

    def fused_weights(self) -> Weights:
        return parts.read_weights(self._inner, self.n_heads, self.d_head)

    def output_head(self) -> Linear:
        return parts.linear_of(self._inner.get_output_embeddings())

    def projections(self, layer: int) -> dict[str, tuple[nn.Module, nn.Module]]:
        (_, block), found = _unwrapped(self.blocks[layer]), {}
        for name, pattern in _PROJECTIONS.items():
            for path in _matching(block, rf"{ATTENTION}(\.\w+)*\.({pattern})"):
                found[name] = block.get_submodule(path), block.get_submodule(path)
        return found

    def candidates(self, site: Site, layer: int) -> list[Location]:
        inside, block = _unwrapped(self.blocks[layer])
        paths = _matching(block, "|".join(f"({p})" for p in SITES[site].modules))
        # The block's output is the wrapper's, with whatever the wrapper adds.
        return [
            Location(f"{layer}.{inside}{p}" if p else str(layer), may_scale=True) for p in paths
        ]

    @contextmanager
    def hooks_at(
        self, site: Site, places: Iterable[tuple[Location, Callable[[Tensor], Tensor | None]]]
    ) -> Iterator[None]:
        with ExitStack() as stack:
            for location, function in places:
                module = self.blocks.get_submodule(location.name)
                hook = partial(_edit_first, function, location.scale)
                if SITES[site].is_input:
                    handle = module.register_forward_pre_hook(hook)
                else:
                    handle = module.register_forward_hook(hook)
                stack.callback(handle.remove)
            yield

    def _final_hook(self, hook: Callable[[Tensor], Tensor]) -> AbstractContextManager[Any]:
        head = self._inner.get_output_embeddings()
        return head.register_forward_pre_hook(lambda _, args: (hook(args[0]), *args[1:]))

    def _unembedding_with(self, product: Callable[..., Tensor]) -> AbstractContextManager[Any]:
        return parts.unembedding_with(self._inner.get_output_embeddings(), product)

    def _forward(self, tokens: Tensor) -> Tensor:
        return self._logits(tokens, attention_mask=torch.ones_like(tokens), use_cache=False)

    def _resume(self, tokens: Tensor, past: Past, layout: Layout) -> tuple[Tensor, Past]:
        return parts.resume(self, self._logits, tokens, past, layout)

    def _logits(self, tokens: Tensor, **options: Any) -> Tensor:
        return self.model(input_ids=tokens, return_dict=True, **options).logits


def _edit_first(function: Any, scale: float, _: nn.Module, *values: Any) -> Any:
    """Edit a module's input or output, or the first part of it if it is a tuple."""
    value = values[-1]
    act, *rest = value if isinstance(value, tuple | list) else [value]
    batched = act if act.ndim > 2 else act[None]
    edited = function(batched if scale == 1 else batched * scale)
    if edited is None:
        return None
    edited = (edited if scale == 1 else edited / scale).view_as(act)
    return (edited, *rest) if isinstance(value, tuple | list) else edited


def _unwrapped(block: nn.Module) -> tuple[str, nn.Module]:
    """The block inside any wrappers, such as repeng's, and the start of its modules' paths."""
    inner = ((path, m) for path, m in block.named_modules() if _matching(m, ATTENTION))
    path, module = next(inner, ("", block))
    return path and f"{path}.", module


def _matching(module: nn.Module, pattern: str) -> list[str]:
    return [path for path, _ in module.named_modules() if re.fullmatch(pattern, path)]


def _heads(config: Any) -> int:
    if not isinstance(heads := getattr(config, "num_attention_heads", None), int):
        raise ValueError(f"A {config.model_type} model has no one number of attention heads.")
    return heads


def _without_peft(model: Model) -> Any:
    if not hasattr(type(model), "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise ValueError(
            "This PeftModel adds virtual tokens to each prompt, so positions can't be followed. "
            "Adapters on weights, such as LoRA, do work."
        )
    return model.get_base_model()
