"""Checking a fast back end against the plain one, on the user's own model."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor, nn

from dyvec_tl.edits.batch import EditBatch
from dyvec_tl.edits.edit import Edit
from dyvec_tl.engine import families
from dyvec_tl.engine.backend import Backend, Node, Recorder, answer_nodes
from dyvec_tl.engine.cached import SharedPrefix
from dyvec_tl.engine.fused import FusedBackend
from dyvec_tl.engine.plain import PlainBackend
from dyvec_tl.engine.predictions import check_finite
from dyvec_tl.errors import NotApplicableError
from dyvec_tl.models import Adapter
from dyvec_tl.models.patching import without_user_hooks
from dyvec_tl.models.sites import Site
from dyvec_tl.models.state import is_foreign
from dyvec_tl.models.weights import Weights
from dyvec_tl.prompts import Span, Tokens

_FLOAT32_LIMIT = 5e-5  # Of the largest logit.
_HALF_LIMIT = 0.2  # Of what the probe itself does to the log-probabilities.
_SINK_PROBE, _SINK_SHARE = 24, 0.2  # How many tokens to look at, and the attention of a sink.


class MismatchError(ArithmeticError):
    """A fast back end's logits aren't the plain one's."""


class NoGradientError(NotApplicableError, RuntimeError):
    """Also a ``RuntimeError``, as torch's own is, so that a search can go on without gradients."""


def check_fused(adapter: Adapter, weights: Weights) -> None:
    """Our own pass is the same at any length, so short prompts show whether it is the model's."""
    tokens = _some_tokens(adapter)
    prompts, nodes = [tokens[:6], tokens[:2] + tokens[6:8]], [Node(0), Node(1), Node(0, tokens[8:])]
    fast = FusedBackend(adapter, prompts, nodes, SharedPrefix(tokens[:3]), weights)
    # Shrinking the stream itself in every layer would magnify rounding past the limit.
    sites = [site for site in families.SITES if site != "block"]
    _compare(fast, [nodes[0], nodes[2]], sites)


def check_cached(fast: Backend, is_masked: bool) -> None:
    """A model may treat lengths differently, so the longest and shortest prompts are compared."""
    by_length = sorted(range(len(fast.prompts)), key=lambda n: len(fast.prompts[n]))
    nodes = []
    for prompt in {by_length[0], by_length[-1]}:
        deepest = max((n for n in fast.nodes if n.prompt == prompt), key=lambda n: len(n.path))
        nodes += [*answer_nodes(*deepest[:2]), deepest]
    _compare(fast, nodes, ["sar"], is_masked)


@torch.no_grad()
def check_hiding(adapter: Adapter) -> None:
    """Refuse a model in which hiding tokens from a head doesn't do just that."""
    if "hiding" in adapter.verified:
        return
    adapter.width("aha")  # It refuses a model that has no such site.
    tokens = _some_tokens(adapter)

    def heads(prompt: Tokens, gates: Tensor | None) -> Tensor:
        recorder = Recorder("aha", None if gates is None else gates[None, None].to(adapter.device))
        PlainBackend(adapter, [prompt], [Node(0)], [Span(1, 3)]).predict(recorder)
        return recorder.means(1, 1)[0, 0].cpu().view(*ones.shape, -1)

    ones = torch.ones(adapter.n_layers, adapter.n_heads, device="cpu")
    odd = ones * (torch.arange(adapter.n_heads, device="cpu") % 2)
    with without_user_hooks(adapter.modules):
        full, own = heads(tokens[:5], None), heads(tokens[:5], 0 * ones)
        pairs = {
            "the hidden tokens still reach the query, by another path than attention": (
                heads(tokens[:1] + tokens[6:8] + tokens[3:5], 0 * ones),
                own,
            ),
            "its heads aren't in the same order in its attention and in their outputs": (
                heads(tokens[:5], odd)[0],
                own[0].lerp(full[0], odd[0, :, None]),
            ),
        }
    limit = _FLOAT32_LIMIT if _is_float32(adapter) else _HALF_LIMIT / 10
    for fault, (got, wanted) in pairs.items():
        if not (got - wanted).abs().max() <= limit * wanted.abs().max():
            raise NotApplicableError(f"Masked ICL wouldn't be exact on this model: {fault}.")
    adapter.verified["hiding"] = True


@torch.no_grad()
def warn_of_hidden_sink(adapter: Adapter, prompt: Tokens, span: Span) -> None:
    """Warn if the heads rest their attention on a token that masked ICL would hide."""
    start = prompt[: span.start + _SINK_PROBE]
    # The nearest tokens get much attention in any model, and aren't sinks.
    stop = min(span.stop, len(start) - 8)
    if stop <= span.start:
        return
    with without_user_hooks(adapter.modules):
        patterns = adapter.attention_patterns(torch.tensor([start], device=adapter.device))
    shares = patterns[:, 0, :, -4:, span.start : stop].mean((0, 1, 2)).cpu()
    if (share := float(shares.max())) > _SINK_SHARE:
        token = adapter.tokenizer.decode([start[span.start + int(shares.argmax())]])
        warnings.warn(
            f"This model uses the demonstrations' token {token!r} as an attention sink: it gets "
            f"{share:.0%} of all attention. Masked ICL hides that token too, so a head may seem to "
            "read the demonstrations when it only needs its sink. Give the template an "
            "instruction, such as 'Examples:', which stays visible and can hold the sink.",
            stacklevel=4,
        )


def check_gradients(adapter: Adapter) -> None:
    """Refuse a model with a layer that passes no gradient on, as some quantised ones don't."""
    if not adapter.foreign or "gradients" in adapter.verified:
        return
    inputs: dict[nn.Module, Tensor] = {}
    with ExitStack() as stack, torch.no_grad():
        for module in adapter.modules:
            if is_foreign(module) and module._parameters and not module._modules:
                note = module.register_forward_pre_hook(lambda m, args: inputs.update({m: args[0]}))
                stack.callback(note.remove)
        tokens = torch.tensor([_some_tokens(adapter)], device=adapter.device)
        adapter.run(tokens, tokens.new_zeros(1))
    for module, given in inputs.items():
        if given.is_floating_point():
            with adapter.frozen(), torch.enable_grad():
                output = module(given.detach().clone().requires_grad_())
            if isinstance(output, Tensor) and not output.requires_grad:
                raise NoGradientError(
                    f"No gradient crosses the model's {type(module).__name__} layers, so gradients "
                    "would be wrong. Use the model unquantised, or search='reinforce'."
                )
    adapter.verified["gradients"] = True


def _is_float32(adapter: Adapter) -> bool:
    return adapter.dtype.itemsize >= torch.float32.itemsize and not adapter.autocasts


def _some_tokens(adapter: Adapter) -> Tokens:
    return tuple(n * 7919 % min(adapter.d_vocab, 2000) for n in range(1, 10))


@torch.no_grad()
def _compare(
    fast: Backend, nodes: list[Node], sites: Sequence[Site], is_masked: bool = False
) -> None:
    adapter = fast.adapter
    probe = _probe(adapter, min(fast.capacity, 2 if len(fast.nodes) <= 64 else 1), sites)
    if is_masked:
        shape = len(probe), 1, adapter.n_layers, adapter.n_heads
        gates = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")
        probe = replace(probe, reading=gates.to(adapter.device), shared_layers=None)
    plain = PlainBackend(adapter, fast.prompts, nodes, fast.spans)
    wanted = plain.predict(probe[-1:]).logits[0]
    check_finite(wanted, adapter.dtype)
    got = fast.predict(probe).logits[-1, [fast.nodes[node] for node in plain.nodes]]
    allowed = wanted.isfinite().all(0)
    if _is_float32(adapter):
        error = (got - wanted)[:, allowed].abs().max()
        limit = _FLOAT32_LIMIT * wanted[:, allowed].abs().max()
    else:
        unedited = plain.predict().logits[0]
        check_finite(unedited, adapter.dtype)
        error = (got - wanted)[:, allowed].std(-1).mean()
        limit = _HALF_LIMIT * (unedited - wanted)[:, allowed].std(-1).mean()
    if not error <= limit:
        raise MismatchError(f"its logits differ from the plain path's by {float(error):.2g}")


def _probe(adapter: Adapter, samples: int, sites: Sequence[Site]) -> EditBatch:
    """Edits that differ between samples, so that a leak from one to the next shows."""
    usable = [site for site, at in adapter.inspection.sites.items() if not isinstance(at, str)]
    sites = [site for site in sites if site in usable] or usable[:1]
    generator = torch.Generator().manual_seed(0)

    def weakening(site: Site) -> Edit:
        mask = torch.rand(adapter.n_layers, 1, generator=generator, device="cpu") / len(sites)
        return Edit(site, mask, torch.zeros(adapter.n_layers, adapter.width(site)), 0, 0)

    return EditBatch.of([list(map(weakening, sites)) for _ in range(samples)], adapter.device)
