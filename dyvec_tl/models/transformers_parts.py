"""What a Hugging Face model and the Bridge around one share: their modules, and their cache."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from dyvec_tl.errors import UnsuitedError
from dyvec_tl.models.adapter import Adapter, Layout, Past
from dyvec_tl.models.patching import shadowing, without_user_hooks
from dyvec_tl.models.weights import Block, Linear, Norm, Weights, activation_named, detached

_LLAMA_FAMILY = ("llama", "qwen2", "qwen3", "mistral")


def unwrapped(module: Any) -> Any:
    """The module itself, if a Bridge has wrapped it."""
    return module._modules.get("_original_component", module)


def windows(config: Any, n_layers: int) -> list[int]:
    """How many positions each layer's attention spans.

    A ``config.json`` may hold keys that its architecture never reads, as when a Llama was made from
    a Mistral. So for transformers' own architectures, only the keys that they declare count.
    """
    is_known = type(config).__module__.startswith("transformers.")

    def declared(key: str) -> Any:
        return None if is_known and not hasattr(type(config), key) else getattr(config, key, None)

    size = declared("sliding_window") or declared("window_size") or sys.maxsize
    kinds = declared("layer_types") or getattr(config, "attention_layers", None)
    if not kinds:
        return [size] * n_layers
    return [size if kind in ("sliding_attention", "local") else sys.maxsize for kind in kinds]


def read_weights(model: Any, n_heads: int, d_head: int) -> Weights:
    """The weights of a model in the GPT-2, the Llama or the GPT-NeoX family."""
    try:
        return _read_weights(model, n_heads, d_head)
    except AttributeError as error:
        raise UnsuitedError("some of its modules have been replaced") from error


def _read_weights(model: Any, n_heads: int, d_head: int) -> Weights:
    kind, body = model.config.model_type, model.base_model
    if kind == "gpt2":
        if not model.config.scale_attn_weights or model.config.scale_attn_by_inverse_layer_idx:
            raise UnsuitedError("its attention scores are scaled in another way")
        return Weights(
            "gpt2",
            n_heads,
            d_head,
            activation_named(model.config.activation_function),
            _table(body.wte),
            [_gpt2_block(unwrapped(block)) for block in body.h],
            _norm(body.ln_f),
            linear_of(model.lm_head),
            positions=_table(body.wpe),
        )
    is_neox = kind == "gpt_neox" and model.config.use_parallel_residual
    if kind not in _LLAMA_FAMILY and not is_neox:
        raise UnsuitedError(f"it is a {kind} model")
    rotary = unwrapped(body.rotary_emb)
    if rotary.rope_type in ("dynamic", "longrope"):
        raise UnsuitedError("its rotary angles depend on the prompt's length")

    def rotation(positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = (positions[:, None] * rotary.inv_freq.float()).repeat(1, 2)
        return angles.cos() * rotary.attention_scaling, angles.sin() * rotary.attention_scaling

    embedding, norm = (
        (body.embed_in, body.final_layer_norm) if is_neox else (body.embed_tokens, body.norm)
    )
    return Weights(
        "neox" if is_neox else "llama",
        n_heads,
        d_head,
        activation_named(model.config.hidden_act),
        _table(embedding),
        [(_neox_block if is_neox else _llama_block)(unwrapped(block)) for block in body.layers],
        _norm(norm),
        linear_of(model.get_output_embeddings()),
        rotation=rotation,
    )


def _gpt2_block(block: Any) -> Block:
    attention, mlp = block.attn, unwrapped(block.mlp)
    if "q" in attention._modules:  # The Bridge runs the three projections apart.
        qkv, out = (attention.q, attention.k, attention.v), attention.o
        *qkv_layers, out_layer = map(linear_of, (*qkv, out))
        if _is_cut_into(whole := linear_of(attention.qkv), qkv_layers):
            qkv_layers = [whole]  # Products with slices of a matrix are half as fast.
    else:
        *qkv_layers, out_layer = map(linear_of, (attention.c_attn, attention.c_proj))
    up, down = linear_of(mlp.c_fc), linear_of(mlp.c_proj)
    return Block(_norm(block.ln_1), tuple(qkv_layers), out_layer, _norm(block.ln_2), (up,), down)


def _is_cut_into(whole: Linear, parts: list[Linear]) -> bool:
    """Whether the parts are views of the whole, as they are until the Bridge moves or is edited."""
    if not whole.weight.is_cpu or whole.bias is None:
        return False
    slices = zip(parts, whole.weight.chunk(3), whole.bias.chunk(3), strict=True)
    return all(
        part.weight.is_set_to(weight) and part.bias is not None and part.bias.is_set_to(bias)
        for part, weight, bias in slices
    )


def _llama_block(block: Any) -> Block:
    attention, mlp = unwrapped(block.self_attn), unwrapped(block.mlp)
    head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()
    return Block(
        _norm(block.input_layernorm),
        tuple(map(linear_of, (attention.q_proj, attention.k_proj, attention.v_proj))),
        linear_of(attention.o_proj),
        _norm(block.post_attention_layernorm),
        (linear_of(mlp.gate_proj), linear_of(mlp.up_proj)),
        linear_of(mlp.down_proj),
        tuple(map(_norm, head_norms)),
    )


def _neox_block(block: Any) -> Block:
    attention, mlp = block.attention, unwrapped(block.mlp)
    if "q" in attention._modules:  # The Bridge runs the three projections apart.
        *qkv, out = map(linear_of, (attention.q, attention.k, attention.v, attention.o))
    else:
        *qkv, out = map(linear_of, (attention.query_key_value, attention.dense))
    up, down = linear_of(mlp.dense_h_to_4h), linear_of(mlp.dense_4h_to_h)
    norms = _norm(block.input_layernorm), _norm(block.post_attention_layernorm)
    return Block(norms[0], tuple(qkv), out, norms[1], (up,), down)


def _of_class(module: Any, *endings: str) -> Any:
    module = unwrapped(module)
    kind = type(module)
    if not (
        kind.__module__.startswith(("torch.nn.modules.", "transformers."))
        and kind.__name__.endswith(endings)
    ):
        raise UnsuitedError(f"it has a {kind.__module__}.{kind.__name__}")
    return module


def _table(module: Any) -> Tensor:
    return detached(_of_class(module, "Embedding").weight)


def linear_of(module: Any) -> Linear:
    module = _of_class(module, "Linear", "Conv1D")
    weight = detached(module.weight)
    return Linear(weight if isinstance(module, nn.Linear) else weight.T, detached(module.bias))


def _norm(module: Any) -> Norm:
    module = _of_class(module, "LayerNorm", "RMSNorm")
    if isinstance(module, nn.LayerNorm):
        return Norm(True, module.eps, detached(module.weight), detached(module.bias))
    return Norm(False, module.variance_epsilon, detached(module.weight))


@torch.no_grad()
def output_weights(adapter: Adapter, projection: nn.Module) -> Tensor:
    """``Adapter.output_weights``, found by running the projection.

    So it doesn't matter how the weights are laid out, quantised or adapted.
    """
    width, device = adapter.n_heads * adapter.d_head, next(projection.parameters()).device
    basis = torch.eye(width + 1, width, device=device, dtype=adapter.dtype)
    with adapter.frozen(), without_user_hooks(projection.modules()):
        outputs = projection(basis[None])[0]
    return (outputs[:-1] - outputs[-1]).unflatten(0, (adapter.n_heads, adapter.d_head))


def unembedding_with(head: Any, product: Callable[..., Tensor]) -> AbstractContextManager[Any]:
    head = unwrapped(head)
    if type(head) is not nn.Linear:  # It is quantised or adapted, and has to do its own product.
        return nullcontext()
    # accelerate's own forward moves the states to the head's device, and then calls this one.
    name = "_old_forward" if "_old_forward" in vars(head) else "forward"
    return shadowing(head, name, lambda states: product(states, head.weight, head.bias))


def resume(
    adapter: Adapter, forward: Callable[..., Tensor], tokens: Tensor, past: Past, layout: Layout
) -> tuple[Tensor, Past]:
    """``Adapter.resume``, for a ``forward`` with Hugging Face's arguments."""
    from transformers.cache_utils import DynamicCache, DynamicLayer

    # Without a config the cache keeps every position, even in sliding-window layers.
    kept = DynamicCache()
    for keys, values in past:
        layer = DynamicLayer()
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
        kept.layers.append(layer)

    @cache
    def mask(window: int) -> Tensor:
        """Additive, since some architectures add a boolean mask to their scores as it is."""
        hidden, dtype = ~layout.within(window)[:, None], adapter.dtype
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)

    def within(window: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def narrowed(given: Any) -> Any:
            is_mask = isinstance(given, Tensor) and given.shape == mask(window).shape
            return mask(window).to(given.device) if is_mask else given

        return forward(*map(narrowed, args), **{k: narrowed(v) for k, v in kwargs.items()})

    length = layout.positions.shape[1]
    with ExitStack() as stack:
        for block, window in zip(adapter.blocks, adapter.windows, strict=False):
            if window < length:  # The model gives a custom mask to every layer as it is.
                stack.enter_context(
                    shadowing(block, "forward", partial(within, window, block.forward))
                )
        for module in adapter.modules:
            kind = type(module).__name__
            if kind == "GPTNeoSelfAttention":  # Its own mask counts columns, and not positions.
                everything = tokens.new_ones((), dtype=torch.bool).expand(1, 1, length, length)
                stack.enter_context(shadowing(module, "bias", everything))
            # This spells out in eight passes over memory what torch has a kernel for.
            if kind == "NewGELUActivation" and "forward" not in vars(module):
                stack.enter_context(shadowing(module, "forward", activation_named("gelu_new")))
        positions = layout.positions[:, -tokens.shape[1] :]
        options = {"attention_mask": mask(length), "position_ids": positions, "use_cache": True}
        logits = forward(tokens, past_key_values=kept, **options)
    return logits, [(layer.keys, layer.values) for layer in kept.layers]
