"""One short pass that shows where a model's sites are, and what the model computes.

Architectures differ in what they do between a sublayer and the residual stream: a norm, a scale,
or nothing. So no list of them is kept. A site is where the stream is seen to change by it.
"""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor, nn

from dyvec_tl.errors import UnsuitedError
from dyvec_tl.models.patching import without_user_hooks
from dyvec_tl.models.sites import SITES, Site, site_width
from dyvec_tl.models.weights import Linear

# Stored fingerprints depend on these three, and on how the tokens are chosen.
_TOKENS, _PLACES, _COLUMNS = 16, 4, 16
_COMPARED = 3  # The last tokens. The first has a huge residual stream, which hides what joins it.

_remembered: WeakKeyDictionary[Any, tuple[Any, "Inspection"]] = WeakKeyDictionary()


class Location(NamedTuple):
    """A hook's name or a module's path. The site is the activation there, times ``scale``."""

    name: str
    scale: float = 1.0
    may_scale: bool = False


@dataclass(frozen=True)
class Inspection:
    """What the pass showed.

    Attributes:
        sites: Each site's location in every layer, or why it has none.
        behaviour: A few of the model's logits.
        head: The unembedding, if the logits are nothing but its product with the final states.
    """

    sites: dict[Site, list[Location] | str]
    behaviour: tuple[float, ...]
    head: Linear | None


Inspected = Any
"""An ``Adapter``, of which only the parts that need no inspection are used."""


def inspect(adapter: Inspected, state: Any) -> Inspection:
    """The model's inspection, which is made again only when its ``state`` changes."""
    known, inspection = _remembered.get(adapter.model, (None, None))
    if inspection is None or known != (state, tuple(SITES)):
        inspection = _inspect(adapter)
        _remembered[adapter.model] = (state, tuple(SITES)), inspection
    return inspection


@torch.no_grad()
def _inspect(adapter: Inspected) -> Inspection:
    layers, length = range(adapter.n_layers), min(_TOKENS, adapter.context)
    candidates = {site: [adapter.candidates(site, layer) for layer in layers] for site in SITES}
    activations: dict[tuple[Site, Location], Tensor] = {}
    blocks = [_BlockRecord((1, length, adapter.d_model)) for _ in layers]

    def note(site: Site, location: Location, act: Tensor) -> None:
        activations[site, location] = _last_tokens(act)

    # Low ids are ordinary text in every tokenizer, where high ones may stand for images.
    ordinary = min(adapter.d_vocab // 2, 2000)
    tokens = (torch.arange(1, length + 1, device=adapter.device) * 7919) % ordinary
    with ExitStack() as stack:
        stack.enter_context(without_user_hooks(adapter.modules))
        if adapter.autocasts:  # Its rounding would hide the sites, and change the fingerprint.
            stack.enter_context(torch.autocast(adapter.device.type, enabled=False))
        for site, by_layer in candidates.items():
            places = [(at, partial(note, site, at)) for options in by_layer for at in options]
            stack.enter_context(adapter.hooks_at(site, places))
        for record, block in zip(blocks, adapter.blocks, strict=True):
            record.watch(block, stack)
        states, logits = adapter.run(tokens[None], torch.arange(length)[-_PLACES:])

    sites: dict[Site, list[Location] | str] = {}
    for site, by_layer in candidates.items():
        seen = [{at: activations.get((site, at)) for at in options} for options in by_layer]
        found = [_locate(adapter, site, n, seen[n], blocks[n]) for n in layers]
        problems = [outcome for outcome in found if isinstance(outcome, str)]
        sites[site] = problems[0] if problems else [at for at in found if isinstance(at, Location)]
    logits = logits.float()
    some = logits[:, (torch.arange(_COLUMNS) * 7907) % ordinary]
    behaviour = tuple((some - some.mean(-1, keepdim=True)).flatten().tolist())
    return Inspection(sites, behaviour, _linear_head(adapter, states, logits))


def _linear_head(adapter: Inspected, states: Tensor, logits: Tensor) -> Linear | None:
    with suppress(UnsuitedError):
        if (head := adapter.output_head()).weight.device == states.device == adapter.device:
            own = head.in_float32(states).float()
            return head if torch.allclose(own, logits.float(), 1e-5, 1e-4) else None
    return None


class _BlockRecord:
    """Everything as wide as the residual stream that enters or leaves a module of one block."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.seen: list[Tensor] = []

    def watch(self, block: nn.Module, stack: ExitStack) -> None:
        def before(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            self._note(args[0] if args else kwargs.get("hidden_states"))

        def after(_: nn.Module, args: Any, output: Any) -> None:
            self._note(output[0] if isinstance(output, tuple | list) and output else output)

        for module in block.modules():
            stack.callback(module.register_forward_pre_hook(before, with_kwargs=True).remove)
            stack.callback(module.register_forward_hook(after).remove)

    def changes(self, without: Tensor) -> Float[Tensor, "change value"]:
        """The differences that may be what a sublayer added, found with no copy of ``without``."""
        distinct = {tensor.numpy().tobytes(): tensor for tensor in self.seen if tensor.any()}
        distinct.pop(without.numpy().tobytes(), None)
        if not distinct:
            return torch.zeros_like(without)[None]
        seen = torch.stack(list(distinct.values()))
        one_after_another = (seen[:, None] - seen).flatten(0, 1)
        side_by_side = self.seen[-1] - self.seen[0] - seen
        return torch.cat([one_after_another, side_by_side])

    def _note(self, value: Any) -> None:
        # Some models flatten the batch and the positions on their way into the MLP.
        if isinstance(value, Tensor) and value.shape in (self.shape, self.shape[1:]):
            self.seen.append(_last_tokens(value))


def _last_tokens(act: Tensor) -> Tensor:
    return act.flatten(0, -2)[-_COMPARED:].to("cpu", torch.float32, copy=True).flatten()


def _locate(
    adapter: Inspected,
    site: Site,
    layer: int,
    candidates: dict[Location, Tensor | None],
    block: _BlockRecord,
) -> Location | str:
    """Where the site is in one layer, or why it is nowhere."""
    spec = SITES[site]
    fired = {at: act for at, act in candidates.items() if act is not None}
    if not candidates:
        return f"layer {layer} has no place for {spec.meaning}, as in a layer of another kind"
    if not fired:
        return f"in layer {layer}, the hook {next(iter(candidates)).name} never fired"
    width = site_width(site, adapter.n_heads, adapter.d_head, adapter.d_model)
    compared = min(_COMPARED, adapter.context)
    fitting = {at: act for at, act in fired.items() if len(act) == compared * width}
    if not fitting:
        found = len(next(iter(fired.values()))) // compared
        return f"layer {layer} is {found} wide there, and a vector needs every layer to be {width}"
    if not spec.joins_stream:
        return next(iter(fitting))
    if not all(act.isfinite().all() for act in fitting.values()):
        return f"layer {layer} isn't finite in {adapter.dtype}; try bfloat16 or float32"
    errors: dict[Location, float] = {}
    for at, act in fitting.items():
        scale, error = _best_match(block.changes(without=act), act, at.may_scale)
        errors[at._replace(scale=scale)] = error
    best = min(errors, key=errors.__getitem__)
    # The stream is rounded as it is summed, and may be many times larger than what joins it.
    if errors[best] > (0.3 if adapter.dtype.itemsize < 4 else 0.01):
        return f"in layer {layer}, {best.name} isn't {spec.meaning}"
    return best


def _best_match(changes: Tensor, act: Tensor, may_scale: bool) -> tuple[float, float]:
    """The multiple of ``act`` that is nearest to one of the ``changes``, and its relative error."""
    if not act.any():
        return 1.0, 0.0
    scales = changes @ act / act.square().sum() if may_scale else torch.ones_like(changes[:, 0])
    errors = (changes - scales[:, None] * act).norm(dim=1) / (scales.abs() * act.norm())
    error, best = errors.nan_to_num(nan=torch.inf).min(0)
    # A change and its opposite are both there. Rounding alone moves a scale of 1 a little.
    scale = abs(float(scales[best]))
    is_one = abs(scale - 1) < 1e-4 + float(error)
    return 1.0 if is_one else scale, float(error)
