"""A plain Hugging Face causal model, which a finished vector can be applied to."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from dyvec_tl.models.base import Host, Model, Site, SiteHook

_ATTENTION = ("self_attn", "attn", "attention", "self_attention")
_PROJECTION = ("o_proj", "c_proj", "out_proj", "dense")


class HuggingFace(Host):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        config = model.config.get_text_config()
        self.n_layers, self.n_heads = config.num_hidden_layers, config.num_attention_heads
        self.d_model = config.hidden_size
        self.d_head = getattr(config, "head_dim", None) or self.d_model // self.n_heads
        self.name, self.processed = config.name_or_path, False
        self.context = getattr(config, "max_position_embeddings", sys.maxsize)
        stacks = [m for m in self.modules if isinstance(m, nn.ModuleList)]
        self.blocks = next((stack for stack in stacks if len(stack) == self.n_layers), [model])
        if any("fwd_hooks" in vars(module) for module in self.modules):
            raise ValueError("This model is inside a TransformerBridge; pass the bridge instead.")

    @property
    def tokenizer(self) -> Any:
        try:
            return _load_tokenizer(self.name)
        except (OSError, ValueError) as error:
            raise ValueError(
                f"No tokenizer is found for {self.name!r}; pass tokenizer=."
            ) from error

    @contextmanager
    def hooks(self, site: Site, hook: SiteHook) -> Iterator[None]:
        def before(layer: int, _: nn.Module, args: tuple[Tensor, ...]) -> Any:
            edited = hook(layer, args[0])
            return None if edited is None else (edited, *args[1:])

        def after(layer: int, _: nn.Module, args: Any, output: Tensor) -> Tensor | None:
            return hook(layer, output)

        if site == "block":
            raise ValueError("Block outputs can be edited only on a TransformerLens model.")
        with ExitStack() as stack:
            for layer, block in enumerate(self.blocks):
                projection = _child(_child(block, _ATTENTION), _PROJECTION)
                if site == "aha":
                    handle = projection.register_forward_pre_hook(partial(before, layer))
                else:
                    # With a norm after each sublayer, as in Gemma-2, it is the norm's output that
                    # joins the residual stream. Elsewhere that name is the norm before the MLP.
                    sandwiched = hasattr(block, "post_feedforward_layernorm")
                    last = (
                        _child(block, ("post_attention_layernorm",)) if sandwiched else projection
                    )
                    handle = last.register_forward_hook(partial(after, layer))
                stack.callback(handle.remove)
            yield

    def matrices(self) -> dict[str, list[Tensor]]:
        parts = {
            "embed": [self.model.get_input_embeddings().weight],
            "unembed": [self.model.get_output_embeddings().weight],
        }
        for layer, block in enumerate(self.blocks):
            modules = {"attention": _child(block, _ATTENTION), "mlp": getattr(block, "mlp", None)}
            for name, module in modules.items():
                weights = module.parameters() if module is not None else []
                parts[f"{name} {layer}"] = [weight for weight in weights if weight.ndim == 2]
        return parts


@cache
def _load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def _child(module: nn.Module, names: tuple[str, ...]) -> nn.Module:
    for name in names:
        if isinstance(child := getattr(module, name, None), nn.Module):
            return child
    raise ValueError(
        f"{type(module).__name__} has none of the submodules {', '.join(names)}. "
        "Load the model with dyvec_tl.load_model instead."
    )
