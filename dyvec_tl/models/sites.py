"""The places in a block where a latent is read and written. Each is one row of ``SITES``."""

from typing import NamedTuple

Site = str
"""A key of ``SITES``."""


class SiteSpec(NamedTuple):
    """How to find a site in each model class.

    Attributes:
        hook_name: TransformerLens's name for it, within a block.
        modules: Patterns for the modules of a Hugging Face block that may hold it.
        is_input: Whether it is that module's input, and not its output.
        is_heads: Whether it is as wide as the heads together, and not as the residual stream.
        joins_stream: Whether the block adds it to the residual stream. That is verified on each
            model, and decides among ``modules``.
    """

    meaning: str
    hook_name: str
    modules: tuple[str, ...]
    is_input: bool = False
    is_heads: bool = False
    joins_stream: bool = False


ATTENTION = r"(self_attn|self_attention|attn\.attention|attn|attention)"
"""The attention module of a Hugging Face block."""

_PROJECTION = rf"{ATTENTION}(\.\w+)*\.(o_proj|c_proj|out_proj|dense)"
_MLP = r"mlp|feed_forward|block_sparse_moe|shared_mlp|ffn|fc2"

SITES: dict[Site, SiteSpec] = {
    # Eq. 5: the heads' outputs side by side, times the output projection.
    "sar": SiteSpec(
        "what attention adds to the residual stream",
        "hook_attn_out",
        (_PROJECTION, r"post_(attention|self_attn)_layernorm"),
        joins_stream=True,
    ),
    # Eq. 2: each head's attention weights times its values.
    "aha": SiteSpec(
        "the heads' outputs, concatenated",
        "attn.hook_z",
        (_PROJECTION,),
        is_input=True,
        is_heads=True,
    ),
    "mlp": SiteSpec(
        "what the MLP adds to the residual stream",
        "hook_mlp_out",
        (_MLP, r"mlp\.(dense_4h_to_h|down_proj)", r"post_(feedforward|mlp)_layernorm"),
        joins_stream=True,
    ),
    "block": SiteSpec("the block's output", "hook_resid_post", ("",)),
}


def check_site(site: object) -> Site:
    if not isinstance(site, str) or site not in SITES:
        raise ValueError(f"site={site!r} is unknown; choose one of {', '.join(SITES)}.")
    return site


def site_width(site: Site, n_heads: int, d_head: int, d_model: int) -> int:
    return n_heads * d_head if SITES[check_site(site)].is_heads else d_model
