"""Everything that knows a model's class. No other package imports TransformerLens."""

from typing import Any

from dyvec_tl.models.base import Host, Model, Site
from dyvec_tl.models.huggingface import HuggingFace
from dyvec_tl.models.lens import Lens

__all__ = ["Host", "Lens", "Model", "Site", "host_of", "lens_of"]


def host_of(model: Any) -> Host:
    """The adapter for ``model``. An adapter is its own, so internal calls can share one."""
    if isinstance(model, Host):
        return model
    # Classes are told by name, since even asking TransformerLens 4 for HookedTransformer raises.
    classes = {cls.__name__ for cls in type(model).__mro__}
    if "TransformerBridge" in classes:
        from dyvec_tl.models.bridge import Bridge

        return Bridge(model)
    if "HookedTransformer" in classes:
        from dyvec_tl.models.hooked import Hooked

        return Hooked(model)
    if {"PreTrainedModel", "GenerationMixin"} <= classes:
        return HuggingFace(model)
    raise ValueError(
        f"Got a {type(model).__name__} for a model. Pass a TransformerBridge or a "
        "HookedTransformer, such as dyvec_tl.load_model('gpt2')."
    )


def lens_of(model: Any) -> Lens:
    """The adapter for a model that has to be a TransformerLens one."""
    host = host_of(model)
    if not isinstance(host, Lens):
        raise ValueError(
            "A plain Hugging Face model works only with vector.apply and vector.tokens. "
            "For the rest, load it with dyvec_tl.load_model."
        )
    return host
