"""From any model to its adapter."""

from typing import Any

from dyvec_tl.models.adapter import Adapter, Model
from dyvec_tl.models.huggingface import HuggingFace
from dyvec_tl.models.transformer_lens import Bridge


def adapt(model: Model, tokenizer: Any = None) -> Adapter:
    """One interface to a model of any class. Every function that takes a model takes it too.

    Args:
        model: A ``TransformerBridge``, a ``HookedTransformer``, a Hugging Face causal model or a
            ``PeftModel``, compiled or not.
        tokenizer: For a Hugging Face model whose tokenizer can't be found by its name.
    """
    if isinstance(model, Adapter):
        if tokenizer is None:
            return model
        model = model.model
    # Classes are told by name, since even asking TransformerLens 4 for HookedTransformer raises.
    classes = {cls.__name__ for cls in type(model).__mro__}
    if "OptimizedModule" in classes:
        return adapt(model._orig_mod, tokenizer)
    if "TransformerBridge" in classes:
        return Bridge(model, tokenizer)
    if "HookedTransformer" in classes:
        from dyvec_tl.models.hooked import Hooked

        return Hooked(model, tokenizer)
    if "PeftModel" in classes or {"PreTrainedModel", "GenerationMixin"} <= classes:
        return HuggingFace(model, tokenizer)
    raise ValueError(
        f"Got a {type(model).__name__} for a model. Pass a TransformerBridge, a HookedTransformer "
        "or a Hugging Face causal model, such as dyvec_tl.load_model('gpt2')."
    )
