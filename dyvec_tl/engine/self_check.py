"""Checking a fast back end against the plain one, on the user's own model."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

from dyvec_tl.edits.batch import EditBatch
from dyvec_tl.edits.edit import Edit
from dyvec_tl.engine import families
from dyvec_tl.engine.backend import Backend, Node, Recorder
from dyvec_tl.engine.cached import SharedPrefix
from dyvec_tl.engine.fused import FusedBackend
from dyvec_tl.engine.plain import PlainBackend
from dyvec_tl.engine.predictions import check_finite
from dyvec_tl.errors import NoGradientError, NotApplicableError, UnsuitedError
from dyvec_tl.models import Adapter
from dyvec_tl.models.adapter import is_out_of_memory
from dyvec_tl.models.patching import is_ours, without_user_hooks
from dyvec_tl.models.sites import Site
from dyvec_tl.models.state import is_foreign
from dyvec_tl.models.weights import Weights
from dyvec_tl.prompts import Tokens
from dyvec_tl.prompts.question import CHOSEN, OTHERS, View

_NEGLIGIBLE = 2e-5  # Of the spread of the values. An error below this needs no further pass.
_TIMES_ROUNDING, _ROUNDING_DRAWS = 6, 3


@contextmanager
def on_trial(adapter: Adapter) -> Iterator[None]:
    """Inside the block, an error in the model's own code means that it can't take our layout."""
    try:
        yield
    except Exception as error:  # An architecture that we haven't met can fail in any way.
        if is_out_of_memory(error) or is_ours(error):
            raise
        raise UnsuitedError(adapter.why_unsuited()) from error


def check_fused(adapter: Adapter, weights: Weights) -> None:
    """Our own pass is the same at any length, so short prompts show whether it is the model's."""
    tokens = _some_tokens(adapter)
    prompts, nodes = [tokens[:6], tokens[:2] + tokens[6:8]], [Node(0), Node(1), Node(0, tokens[8:])]
    fast = FusedBackend(adapter, prompts, nodes, SharedPrefix(tokens[:3]), weights)
    # Shrinking the stream itself in every layer would only magnify rounding.
    _compare(fast, [nodes[0], nodes[2]], [site for site in families.SITES if site != "block"])


def check_cached(fast: Backend) -> None:
    """A model may treat lengths differently, so the longest and shortest prompts are compared."""
    by_length = sorted(range(len(fast.prompts)), key=lambda n: len(fast.prompts[n]))
    nodes = []
    for prompt in {by_length[0], by_length[-1]}:
        own = [node for node in fast.nodes if node.prompt == prompt]
        nodes += [Node(prompt), max(own, key=lambda node: len(node.path))]
    _compare(fast, nodes, ["sar"])


@torch.no_grad()
def check_can_mask(adapter: Adapter) -> None:
    """Refuse a model in which swapping a head's prefix doesn't do just that."""
    if "swaps" in adapter.verified:
        return
    adapter.width("aha")  # It refuses a model that has no such site.
    tokens = _some_tokens(adapter)
    prompt = tokens[:1] + tokens[6:8] + tokens[:5]
    view = View(6, (OTHERS,) * 3 + (CHOSEN,) * 3, 3, (0, 1, 2) * 2, -3)
    ones = torch.ones(adapter.n_layers, adapter.n_heads, device=adapter.device)
    odd = torch.arange(adapter.n_heads, device=adapter.device) % 2 * ones

    def first_heads(gates: Tensor) -> Float[Tensor, "head d_head"]:
        recorder = Recorder("aha", gates[None, None])
        PlainBackend(adapter, [prompt], [Node(0)], [view]).predict(recorder)
        return recorder.means(1, 1)[0, 0, 0].view(adapter.n_heads, -1)

    _check_ends(adapter, prompt, view)
    with without_user_hooks(adapter.modules):
        # All three passes are masked, so they use one kernel and round alike.
        wanted = first_heads(0 * ones).lerp(first_heads(ones), odd[0, :, None]).flatten()
        if not _is_rounding(adapter, first_heads(odd).flatten(), lambda: wanted):
            raise _inexact("its heads aren't in the same order in its attention and its outputs")
    adapter.verified["swaps"] = True


def check_long_swap(adapter: Adapter, prompt: Tokens, view: View) -> None:
    """A short swap shows nothing of a window, so one that may outrun a window is checked too."""
    length = view.position(len(prompt))
    settings = [value for key, value in adapter.config.items() if re.search("window|chunk", key)]
    may_outrun = any(isinstance(span, int) and 1 < span < length for span in settings)
    if (may_outrun or adapter.foreign) and length > adapter.verified.get("longest swap", 0):
        _check_ends(adapter, prompt, view)
        adapter.verified["longest swap"] = length


@torch.no_grad()
def _check_ends(adapter: Adapter, prompt: Tokens, view: View) -> None:
    """With every gate at 0 or at 1, a swap must give what the model itself gives on that prompt.

    The model's own pass has no mask, position or cache of ours. An end whose tokens the swap has
    moved is left out, since other rotary angles round in another way.
    """
    prefixes = range(view.rival), range(view.rival, view.stop)
    sides = (OTHERS,) * len(prefixes[0]) + (CHOSEN,) * len(prefixes[1])
    swap = PlainBackend(adapter, [prompt], [Node(0)], [view._replace(sides=sides)])

    def own_logits(indices: list[int]) -> Tensor:
        tokens = torch.tensor([[prompt[n] for n in indices]], device=adapter.device)
        check_finite(logits := adapter.run(tokens, tokens.new_tensor([-1])).logits, adapter.dtype)
        return logits.to(adapter.device, torch.float32)

    for gate, prefix in enumerate(prefixes):
        indices = [*prefix, *range(view.stop, len(prompt))]
        if [view.position(n) for n in indices] != list(range(len(indices))):
            continue
        gates = torch.full((1, 1, adapter.n_layers, adapter.n_heads), float(gate))
        with without_user_hooks(adapter.modules):
            try:
                with on_trial(adapter):
                    got = swap.predict(Recorder(None, gates.to(adapter.device))).logits[0]
            except UnsuitedError as reason:
                raise NotApplicableError(f"A swap can't run on this model: {reason}.") from reason
            if not _is_rounding(adapter, got, partial(own_logits, indices)):
                raise _inexact(
                    "a prompt's logits change when it stands beside another, so tokens reach the "
                    "query by another path than attention, or by a rule that we don't know"
                )


def _inexact(fault: str) -> NotApplicableError:
    return NotApplicableError(f"A swap wouldn't be exact on this model: {fault}.")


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


def _some_tokens(adapter: Adapter) -> Tokens:
    return tuple(n * 7919 % min(adapter.d_vocab, 2000) for n in range(1, 10))


@torch.no_grad()
def _compare(fast: Backend, nodes: list[Node], sites: Sequence[Site]) -> None:
    adapter = fast.adapter
    probe = _probe(adapter, min(fast.capacity, 2 if len(fast.nodes) <= 64 else 1), sites)
    if any(view.sides for view in fast.views):
        shape = len(probe), 1, adapter.n_layers, adapter.n_heads
        gates = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")
        probe = replace(probe, reading=gates.to(adapter.device), shared_layers=None)
    plain = PlainBackend(adapter, fast.prompts, nodes, fast.views)

    def wanted() -> Tensor:
        check_finite(logits := plain.predict(probe[-1:]).logits[0], adapter.dtype)
        return logits

    got = fast.predict(probe).logits_at([fast.nodes[node] for node in plain.nodes])[-1]
    if not _is_rounding(adapter, got, wanted):
        hooked = "a hook on the model depends on where tokens stand in a pass; remove it for speed"
        cause = hooked if adapter.user_hooks() else adapter.why_unsuited()
        raise UnsuitedError(f"the fast path's logits differ by more than rounding: {cause}")


def _is_rounding(adapter: Adapter, got: Tensor, run: Callable[[], Tensor]) -> bool:
    """Whether ``got`` differs from what ``run`` gives by no more than this model's own rounding.

    Models differ a thousandfold in how much they magnify rounding, and half precision and TF32 add
    to it. So the rounding is measured, by running again with the last bit of every block's output
    changed at random.
    """
    wanted, generator = run(), torch.Generator().manual_seed(0)

    def spread(values: Tensor) -> Tensor:
        """A model may rule tokens out with minus infinity, and those are left out."""
        return values.where(wanted.isfinite(), 0).std(-1).mean()

    def jitter(_: int, act: Tensor) -> Tensor:
        noise = torch.randn(act.shape, generator=generator, device="cpu").to(act.device)
        return (act * (1 + torch.finfo(act.dtype).eps / 2 * noise)).to(act.dtype)

    if (error := spread(got - wanted)) <= _NEGLIGIBLE * spread(wanted):
        return True
    with adapter.hooks("block", jitter):
        noises = (spread(run() - wanted) for _ in range(_ROUNDING_DRAWS))
        return any(error <= _TIMES_ROUNDING * noise for noise in noises)


def _probe(adapter: Adapter, samples: int, sites: Sequence[Site]) -> EditBatch:
    """Edits that differ between samples, so that a leak from one to the next shows."""
    usable = [site for site, at in adapter.inspection.sites.items() if not isinstance(at, str)]
    sites = [site for site in sites if site in usable] or usable[:1]
    generator = torch.Generator().manual_seed(0)

    def weakening(site: Site) -> Edit:
        mask = torch.rand(adapter.n_layers, 1, generator=generator, device="cpu") / len(sites)
        return Edit(site, mask, torch.zeros(adapter.n_layers, adapter.width(site)), 0, 0)

    return EditBatch.of([list(map(weakening, sites)) for _ in range(samples)], adapter.device)
