"""What the engine needs from a model, whatever its class."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from dyvec_tl.errors import NotApplicableError, UnsuitedError
from dyvec_tl.models import patching
from dyvec_tl.models.attention import UNREACHABLE_ATTENTION, PatternReader
from dyvec_tl.models.inspection import Inspection, Location, inspect
from dyvec_tl.models.products import quick_products
from dyvec_tl.models.sites import SITES, Site, check_site, site_width
from dyvec_tl.models.state import digest, has_foreign_attention, is_foreign, state_of
from dyvec_tl.models.weights import Linear, Weights, unembed_in_float32
from dyvec_tl.prompts import Encoder, Template, as_template

Model = Any
"""Anything that ``adapt`` takes."""

SiteHook = Callable[[int, Float[Tensor, "batch pos d"]], Float[Tensor, "batch pos d"] | None]
"""Given a layer and its activation, the activation to go on with, or ``None`` to keep it."""

Past = list[tuple[Float[Tensor, "batch head pos d_head"], ...]]
"""Each layer's keys and values. Nothing writes to them, so many runs can share one."""


class Layout(NamedTuple):
    """The position of every cached and new token, and which of them each new token attends to."""

    positions: Int[Tensor, "batch key"]
    visible: Bool[Tensor, "batch pos key"]

    def within(self, window: int) -> Bool[Tensor, "batch pos key"]:
        """What is visible in a layer whose attention spans ``window`` positions."""
        if window >= self.positions.shape[1]:
            return self.visible
        new = self.positions[:, -self.visible.shape[1] :]
        return self.visible & (new[:, :, None] - self.positions[:, None] < window)


class Output(NamedTuple):
    """What enters the unembedding at the kept tokens, and the model's logits there."""

    states: Float[Tensor, "kept d_model"]
    logits: Float[Tensor, "kept vocab"]


class Adapter(ABC):
    """One interface to a model of any class, as ``adapt`` gives it.

    Only the members that ``__public__`` lists are public. The others may change.
    """

    __public__ = (
        *("model", "name", "tokenizer", "device", "context", "encoder", "width"),
        *("n_layers", "n_heads", "d_head", "d_model", "d_vocab", "hooks", "run"),
        *("output_weights", "final_norm", "unembedding", "attention_patterns"),
    )

    name: str
    processed: bool
    n_layers: int
    n_heads: int
    d_head: int
    d_model: int
    d_vocab: int
    context: int
    blocks: Any  # A ModuleList, whose modules differ by architecture.
    roots: list[nn.Module]  # The objects whose ``forward`` or ``generate`` a user may call.

    def __init__(self, model: Model, tokenizer: Any, roots: list[nn.Module]) -> None:
        self.model, self.roots, self._tokenizer = model, roots, tokenizer
        noted = (vars(root).get("revision") for root in roots)
        self.revision: str | None = next(filter(None, noted), None)
        self.warned_slow = False
        self._state: str | None = None
        self.refresh()

    @property
    @abstractmethod
    def tokenizer(self) -> Any:
        """The one that was given, or else the model's own."""

    @property
    @abstractmethod
    def final_norm(self) -> nn.Module:
        """The norm between the last block and the unembedding."""

    @property
    @abstractmethod
    def unembedding(self) -> Float[Tensor, "vocab d_model"]:
        """``W_U``, transposed."""

    @property
    @abstractmethod
    def windows(self) -> list[int]:
        """How many positions each layer's attention spans."""

    @abstractmethod
    def output_weights(self, layer: int) -> Float[Tensor, "head d_head d_model"]:
        """Return ``W_O`` of ``layer``, with the share of any LoRA adapter in it."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The configuration that the forward pass reads."""

    @abstractmethod
    def matrices(self) -> dict[str, list[Tensor]]:
        """The weight matrices of each part, under names that are the same for every class."""

    @abstractmethod
    def fused_weights(self) -> Weights:
        """The weights for our own forward pass, or ``UnsuitedError`` if there is none."""

    @abstractmethod
    def output_head(self) -> Linear:
        """The unembedding as a plain product, or ``UnsuitedError`` if it is anything else."""

    @abstractmethod
    def projections(self, layer: int) -> dict[str, tuple[nn.Module, nn.Module]]:
        """For each of attention's projections, the modules with its input and with its output."""

    @abstractmethod
    def candidates(self, site: Site, layer: int) -> list[Location]:
        """Where the site may be in that layer. ``inspection`` decides."""

    @abstractmethod
    def hooks_at(
        self, site: Site, places: Iterable[tuple[Location, Callable[[Tensor], Tensor | None]]]
    ) -> AbstractContextManager[Any]:
        """Call each function on the activation at its place, with the heads concatenated."""

    @abstractmethod
    def _final_hook(self, hook: Callable[[Tensor], Tensor]) -> AbstractContextManager[Any]:
        """Call ``hook`` on what enters the unembedding."""

    @abstractmethod
    def _unembedding_with(self, product: Callable[..., Tensor]) -> AbstractContextManager[Any]:
        """Unembed by ``product(states, weight, bias)``."""

    @abstractmethod
    def _forward(self, tokens: Tensor) -> Tensor:
        """The logits of an ordinary pass."""

    @abstractmethod
    def _resume(self, tokens: Tensor, past: Past, layout: Layout) -> tuple[Tensor, Past]:
        """One forward pass that continues ``past``."""

    def refresh(self) -> tuple[str, tuple[int, ...]]:
        """Read the model again. The result changes when its function or its hooks do."""
        self.modules = list(nn.ModuleList(self.roots).modules())[1:]
        weights = (w for module in self.modules for w in module._parameters.values())
        self.parameters: list[Tensor] = list({id(w): w for w in weights if w is not None}.values())
        self._check_readable()
        self._inference_tensors = patching.inference_tensors(self.modules)
        self.device = self.parameters[0].device
        floats = {weight.dtype for weight in self.parameters if weight.is_floating_point()}
        self.dtype = max(floats, key=lambda dtype: torch.finfo(dtype).eps)
        self.config = self.settings()
        self.foreign = [type(module).__name__ for module in self.modules if is_foreign(module)]
        self.foreign += ["custom attention function"] * has_foreign_attention(self.roots)
        state = state_of(self.modules, self.parameters, self.config)
        self.autocasts = torch.amp.is_autocast_available(kind := self.device.type) and (
            torch.is_autocast_enabled(kind)
        )
        if self.foreign or self.autocasts:
            state += self.probe()
        if state != self._state:
            self._state = state
            # What the engine has found out about the model as it is now.
            self.verified: dict[Any, Any] = {}
        return state, tuple(self.user_hooks())

    @torch.no_grad()
    def probe(self) -> str:
        """A hash of the model's logits on a few tokens, which are run anew with no user's hook.

        No list of a model's attributes is complete, but whatever changes its function shows here.
        """
        tokens = [n * 7919 % min(self.d_vocab // 2, 2000) for n in range(1, min(9, self.context))]
        with patching.without_user_hooks(self.modules):
            output = self.run(torch.tensor([tokens], device=self.device), torch.tensor([-1]))
        return digest([output.logits[:, :: 1 + self.d_vocab // 4096]])

    @property
    def inspection(self) -> Inspection:
        return inspect(self, self._state)

    @property
    def steady_length(self) -> int:
        """The length past which the model's rotary angles change, or its attention is chunked."""
        lengths = [self.config.get("attention_chunk_size")]
        rope = self.config.get("rope_parameters") or self.config.get("rope_scaling") or {}
        rope = rope if isinstance(rope, dict) else {}
        if rope.get("rope_type") in ("longrope", "dynamic") or rope.get("llama_4_scaling_beta"):
            lengths += [
                part.get("original_max_position_embeddings") for part in (rope, self.config)
            ]
            lengths += [self.config.get("max_position_embeddings")]
        return min(filter(None, lengths), default=sys.maxsize)

    @property
    def is_rotary(self) -> bool:
        """Whether the model sees only the distances between tokens, and not their places."""
        has_angles = any("Rotary" in type(module).__name__ for module in self.modules)
        return has_angles or bool(self.config.get("rotary_dim"))

    def why_unsuited(self) -> str:
        """Why the model may not run tokens as a ``Layout`` says, and what its user can do."""
        if self.config.get("alibi") or self.config.get("model_type") in ("bloom", "mpt"):
            return "the model's ALiBi attention can't share prefixes; short prompts run quickest"
        return (
            "the model doesn't follow a custom attention mask over its key-value cache; loading it "
            "with attn_implementation='eager' or 'sdpa' may help"
        )

    def linear_head(self) -> Linear | None:
        """The unembedding, unless a cap, a scale or a hook might change the logits after it."""
        return None if self.user_hooks() else self.inspection.head

    @torch.no_grad()
    def attention_patterns(
        self, tokens: Int[Tensor, "batch pos"], last: int | None = None
    ) -> Float[Tensor, "layer batch head query key"]:
        """Return every head's attention weights on ``tokens``, whose rows have no padding.

        They are the weights that the model gives to its values, after any hooks of yours.

        Args:
            last: Keep only this many of the last queries, which saves memory on a long prompt.
        """
        batch, length = tokens.shape
        reader = PatternReader((batch, self.n_heads, length), last or length)
        with ExitStack() as stack:
            for block in self.blocks:
                stack.callback(block.register_forward_hook(reader.end_block).remove)
            try:
                stack.enter_context(self._torch_attention())
            except UnsuitedError as reason:
                raise NotApplicableError(UNREACHABLE_ATTENTION) from reason
            with reader:
                self.run(tokens, tokens.new_empty(0))
        if len(reader.patterns) != self.n_layers:
            raise NotApplicableError(UNREACHABLE_ATTENTION)
        patterns = torch.stack([pattern.to(self.device) for pattern in reader.patterns])
        if not patterns.isfinite().all():
            raise ValueError(
                f"The model's attention isn't finite in {self.dtype}. Try bfloat16 or float32."
            )
        return patterns

    def _torch_attention(self) -> AbstractContextManager[Any]:
        """Attend by torch's own functions, which can be read and which take any mask."""
        return nullcontext()

    def known_tokenizer(self) -> Any:
        """The tokenizer, or ``None`` if there is none to be found."""
        try:
            return self.tokenizer
        except ValueError:
            return None

    def user_hooks(self) -> list[int]:
        return patching.user_hooks(self.modules)

    def encoder(self, template: Template | None = None) -> Encoder:
        """The template, bound to the model's tokenizer and context length."""
        return Encoder(self.tokenizer, as_template(template), self.context)

    def width(self, site: Site) -> int:
        """The length of a latent at ``site``. A site that the model lacks is refused."""
        self._locations(site)
        return site_width(site, self.n_heads, self.d_head, self.d_model)

    def hooks(self, site: Site, hook: SiteHook) -> AbstractContextManager[Any]:
        """Call ``hook(layer, activation)`` at ``site`` in every layer, inside the block."""
        calls = [partial(hook, layer) for layer in range(self.n_layers)]
        return self.hooks_at(site, zip(self._locations(site), calls, strict=True))

    @contextmanager
    def visiting(self, site: Site, hook: SiteHook) -> Iterator[None]:
        """``hooks`` around a whole forward pass, in which every one of them has to fire."""
        silent = set(range(self.n_layers))

        def visit(layer: int, act: Tensor) -> Tensor | None:
            silent.discard(layer)
            return hook(layer, act)

        with self.hooks(site, visit):
            yield
        if silent:
            raise ValueError(f"The {site!r} site's hook in layer {min(silent)} never fired.")

    def run(self, tokens: Int[Tensor, "batch pos"], keep: Int[Tensor, " kept"]) -> Output:
        """Run the unpadded ``tokens``, and unembed those that ``keep`` indexes when flattened."""
        with self._keeping(keep) as states:
            logits = self._forward(tokens)
        return Output(states[0], logits[0])

    def resume(
        self,
        tokens: Int[Tensor, "batch pos"],
        past: Past,
        keep: Int[Tensor, " kept"],
        layout: Layout,
        unembeds: bool = True,
    ) -> tuple[Output, Past]:
        """Continue ``past`` as ``layout`` says, and return the longer past too."""
        with self._keeping(keep, unembeds) as states, quick_products(), self._torch_attention():
            logits, longer = self._resume(tokens, past, layout)
        lengths = [keys.shape[2] if isinstance(keys, Tensor) else 0 for keys, _ in longer]
        if lengths != [layout.positions.shape[1]] * self.n_layers:
            raise UnsuitedError(self.why_unsuited())
        return Output(states[0], logits[0]), longer

    @contextmanager
    def frozen(self) -> Iterator[None]:
        with (
            patching.frozen(self.modules, self.parameters),
            patching.as_ordinary(self._inference_tensors),
            patching.uncompiled(),
        ):
            yield

    @contextmanager
    def _keeping(self, keep: Tensor, unembeds: bool = True) -> Iterator[list[Tensor]]:
        """Unembed only the kept tokens: for gpt2, the unembedding is a third of a token's cost."""
        kept: list[Tensor] = []

        def select(states: Tensor) -> Tensor:
            kept.append(states.flatten(0, 1)[keep.to(states.device)])
            return kept[-1][None] if unembeds else kept[-1][None, :0]

        with ExitStack() as stack:
            stack.enter_context(self.frozen())
            stack.enter_context(self._final_hook(select))
            if self.dtype.itemsize < torch.float32.itemsize:
                stack.enter_context(self._unembedding_with(unembed_in_float32))
            yield kept
        if not kept:
            raise ValueError(f"{self.name} never unembeds. Is it a causal language model?")

    def _locations(self, site: Site) -> list[Location]:
        check_site(site)
        found = self.inspection.sites[site]
        if isinstance(found, str):
            usable = [name for name in SITES if not isinstance(self.inspection.sites[name], str)]
            remedy = f" It does have {', '.join(map(repr, usable))}." if usable else ""
            raise ValueError(f"This model has no usable {site!r} site: {found}.{remedy}")
        return found

    def _check_readable(self) -> None:
        if any(weight.is_meta for weight in self.parameters):
            raise ValueError(
                "Some of the model's weights are offloaded, and can't be read. Use a smaller dtype "
                "or more devices, so that all its layers fit in memory."
            )
        is_packed = any("_packed_params" in module._modules for module in self.modules)
        if is_packed or any(hasattr(weight, "__tensor_flatten__") for weight in self.parameters):
            raise ValueError(
                "The model is quantised or sharded into packed weights, as torch.ao and torchao "
                "do, and those can't be read. Use it unquantised."
            )


def is_out_of_memory(error: Exception) -> bool:
    """On a Mac's GPU, running out of memory is a plain ``RuntimeError``."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)
