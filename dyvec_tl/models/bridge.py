"""``TransformerBridge``, in TransformerLens 3.9 and 4."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from dyvec_tl.models import transformers_parts as parts
from dyvec_tl.models.adapter import Layout, Model, Past
from dyvec_tl.models.patching import without_user_hooks
from dyvec_tl.models.transformer_lens import TransformerLensAdapter
from dyvec_tl.models.weights import Linear, Weights


class Bridge(TransformerLensAdapter):
    def __init__(self, model: Model, tokenizer: Any = None) -> None:
        self.name = model.cfg.model_name
        # compatibility_mode won't do: it is also on under no_processing=True.
        self.processed = bool(getattr(model, "_weights_processed", False))
        super().__init__(model, tokenizer, [model, model.original_model])

    def settings(self) -> dict[str, Any]:
        return vars(self.model.cfg) | self.model.original_model.config.get_text_config().to_dict()

    def output_weights(self, layer: int) -> Tensor:
        projection = parts.unwrapped(self.blocks[layer].attn.o)
        like = next(projection.parameters()).new_empty(0, dtype=self.dtype)
        with self.frozen(), without_user_hooks(projection.modules()):
            matrix = parts.matrix_of(projection, self.n_heads * self.d_head, like)
        return matrix.unflatten(0, (self.n_heads, self.d_head))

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
