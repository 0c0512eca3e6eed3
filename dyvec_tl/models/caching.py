"""Keeping every activation of a pass, under TransformerLens's hook names."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from dyvec_tl.models.adapter import Adapter
from dyvec_tl.models.sites import SITES, Site
from dyvec_tl.models.transformer_lens import TransformerLensAdapter

# A model refuses these hooks unless its configuration switches them on.
_SWITCHES = {
    "hook_result": "use_attn_result",
    "hook_mlp_in": "use_hook_mlp_in",
    "hook_attn_in": "use_attn_in",
    **{f"hook_{part}_input": "use_split_qkv_input" for part in "qkv"},
}


@contextmanager
def caching(adapter: Adapter) -> Iterator[Any]:
    """Yield a cache, which the pass inside the block fills.

    A TransformerLens model gives an ``ActivationCache`` of all its hooks. A plain Hugging Face
    model has no hooks, and gives a dictionary of its sites.
    """
    found: dict[str, Tensor] = {}

    def keep(name: str, act: Any, hook: Any = None) -> None:
        if isinstance(act, Tensor):
            found[name] = act.detach().clone()

    def keep_site(site: Site, layer: int, act: Tensor) -> None:
        by_head = act.unflatten(-1, (adapter.n_heads, -1)) if SITES[site].is_heads else act
        keep(f"blocks.{layer}.{SITES[site].hook_name}", by_head)

    if isinstance(adapter, TransformerLensAdapter):
        from transformer_lens import ActivationCache

        model = adapter.model
        off = tuple(end for end, flag in _SWITCHES.items() if not getattr(model.cfg, flag, False))
        names = [name for name in model.hook_dict if not name.endswith(off)]
        with model.hooks(fwd_hooks=[(name, partial(keep, name)) for name in names]):
            yield ActivationCache(found, model)
        return
    with ExitStack() as stack:
        for site, places in adapter.inspection.sites.items():
            if not isinstance(places, str):
                stack.enter_context(adapter.hooks(site, partial(keep_site, site)))
        yield found
