"""Following a user's calls to a model, to know where each pass stands in its prompt.

Tokens are counted from the start of the sequence, cached ones included. So an edit lands on the
same token whether the prompt comes in one pass, in several, or with guessed tokens after it.
"""

import inspect
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, NoReturn

import torch
from jaxtyping import Bool
from torch import Tensor
from torch.nn.functional import pad

from dyvec_tl.models import Adapter
from dyvec_tl.models.patching import OWN_PASS, shadowing, uncompiled

# Hooks aren't told a call's mask, and run_with_cache goes round torch's own pre-hooks by calling
# forward directly. So these methods are wrapped on the model object while a block lasts.
_METHODS = ("forward", "run_with_cache", "generate", "generate_stream")
_PARTIAL_RUNS = ("start_at_layer", "stop_at_layer")
_INPUTS = ("inputs_embeds", "input_ids", "inputs", "input")
_ALL_REAL = torch.ones(1, 1, dtype=torch.bool, device="cpu")
_EDITED_AT = "_dyvec_edited_at"  # Kept on a key-value cache, so that its copies have it too.
Positions = int | Sequence[int] | slice | Tensor
"""A column, one for each row, a slice of each row's real tokens, or a ``[batch, pos]`` mask."""


@dataclass
class Pass:
    """One run through the model's blocks.

    Attributes:
        offset: How many tokens are already in its ``cache``.
        real: Its attention mask, if the call implies one.
        fired: The sites and layers whose hooks it has called.
        plan: Whatever the hooks work out once for the pass.
    """

    offset: int = 0
    cache: Any = None
    real: Tensor | None = None
    is_partial: bool = False
    end: int = 0
    fired: set[tuple[str, int]] = field(default_factory=set)
    plan: Any = None


@dataclass
class _Generation:
    """The prompt of a call to ``generate``. What its arguments don't say, its first pass does."""

    rows: int | None
    length: int | None
    real: Tensor | None
    has_run_prompt: bool = False


class CallTracker:
    """Watches the calls to one model, and says which tokens of the current pass to edit.

    Args:
        steers_answers: Whether any edit goes on generated tokens.
        on_pass_end: Called with each whole pass that ends well.
    """

    def __init__(
        self,
        adapter: Adapter,
        positions: Positions | None,
        steers_answers: bool,
        on_pass_end: Callable[[Pass], None],
    ) -> None:
        self._adapter, self._positions = adapter, positions
        self._steers_answers, self._on_pass_end = steers_answers, on_pass_end
        self._pass: Pass | None = None
        self._generation: _Generation | None = None
        self._real: Tensor | None = None  # From a run_with_cache that is under way.
        self._id = uuid.uuid4()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for root in self._adapter.roots:
                stack.enter_context(shadowing(root, "__deepcopy__", _refuse_copy))
                for name in _METHODS:
                    if hasattr(type(root), name):
                        stack.enter_context(shadowing(root, name, self._wrap(root, name)))
            # A checkpointed block would run again in the backward pass, perhaps with no hooks.
            for module in self._adapter.modules:
                if vars(module).get("gradient_checkpointing"):
                    stack.enter_context(shadowing(module, "gradient_checkpointing", False))
            stack.enter_context(uncompiled())
            yield

    @property
    def current(self) -> Pass:
        """The pass under way. A block that is called by itself makes one of its own."""
        if self._pass is None and torch._C._current_graph_task_id() != -1:
            raise ValueError(
                "A block ran again in the backward pass, where the tokens to edit aren't known. "
                "Turn checkpointing off, or checkpoint the whole model."
            )
        return self._pass or Pass()

    def prompt_rows(self, batch: int) -> int:
        """How many prompts the batch holds: ``generate`` repeats each for beams and for samples."""
        rows = self._generation and self._generation.rows
        return rows if rows and batch % rows == 0 else batch

    def select(
        self, current: Pass, act: Tensor
    ) -> tuple[Bool[Tensor, "batch pos"], Bool[Tensor, "batch pos"]]:
        """The pass's prompt tokens that are to be edited, and its tokens after the prompt.

        Outside ``generate``, the last of a row's ``positions`` ends its prompt.
        """
        batch, length = act.shape[:2]
        current.end = current.offset + length
        prompt_length, rows = self._prompt_length(current), self.prompt_rows(batch)
        chosen = choose_tokens(self._positions, self._real_tokens(current, rows, prompt_length))
        if self._continues_an_edit(current):
            chosen = torch.zeros_like(chosen)
        chosen = pad(chosen, (0, current.end - prompt_length))
        in_answer = (torch.arange(current.end, device="cpu") >= prompt_length).expand_as(chosen)
        if self._positions is not None and self._steers_answers and self._generation is None:
            seen = chosen.cumsum(1)
            in_answer = in_answer | ((seen == seen[:, -1:]) & (seen > 0) & ~chosen)
        both = torch.stack([chosen, in_answer])[:, :, current.offset :]
        chosen, in_answer = both.repeat_interleave(batch // rows, 1).to(act.device)
        return chosen, in_answer

    def _prompt_length(self, current: Pass) -> int:
        if (own := OWN_PASS.get().prompt_length) is not None:
            return own
        if (generation := self._generation) is None:
            return current.offset if self._continues_an_edit(current) else current.end
        generation.length = generation.length or current.end
        if generation.has_run_prompt and current.end < generation.length:
            raise ValueError(
                "generate ran a pass that doesn't continue its prompt, as guidance does, so the "
                "token to edit isn't known. Leave that option out."
            )
        generation.has_run_prompt |= current.end >= generation.length
        return generation.length

    def _continues_an_edit(self, current: Pass) -> bool:
        """Whether the pass follows, in a user's own loop, one whose last token was edited."""
        edited_at = getattr(current.cache, _EDITED_AT, {}).get(self._id)
        if self._generation or edited_at is None or current.offset <= edited_at:
            return False
        if not self._steers_answers or current.end - current.offset > 1:
            raise ValueError(
                "This pass continues a key-value cache whose last token was edited, so the edit "
                "would land twice. Use generate, run the other passes outside the block, or say "
                "which token ends the prompt with positions=."
            )
        return True

    def _real_tokens(self, current: Pass, rows: int, length: int) -> Bool[Tensor, "row pos"]:
        """Which of the first ``length`` columns aren't padding."""
        real, kept = current.real, getattr(current.cache, "previous_attention_mask", None)
        if kept is not None and kept.shape[1] == current.end and current.offset:
            real = kept
        if real is not None:  # HookedTransformer's mask covers only the new tokens.
            real = pad(real.cpu().bool(), (current.end - real.shape[1], 0), value=True)
        if (generation := self._generation) is not None:
            if generation.real is None:
                generation.real = _ALL_REAL if real is None else real
            real = generation.real.cpu().bool()
        if real is None:
            return _ALL_REAL.expand(rows, length)
        real = pad(real, (0, length - real.shape[1]), value=True)
        return real[torch.arange(rows, device="cpu") * len(real) // rows]

    def _wrap(self, root: Any, name: str) -> Callable[..., Any]:
        method = getattr(root, name)
        signature = inspect.signature(root.forward if name == "run_with_cache" else method)
        scope = {"forward": self._passing, "run_with_cache": self._caching}.get(name)

        def entering(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            named = args[:1] if name == "run_with_cache" else args
            arguments = dict(zip(signature.parameters, named, strict=False)) | kwargs
            return (scope or self._generating)(arguments)

        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            if OWN_PASS.get().hooks_are_off:
                return method(*args, **kwargs)
            with entering(args, kwargs):
                output = method(*args, **kwargs)
                if name == "forward" and self._pass is not None and self._pass.cache is None:
                    self._pass.cache = getattr(output, "past_key_values", None)
                return output

        @wraps(method)
        def stream(*args: Any, **kwargs: Any) -> Any:
            with entering(args, kwargs):
                yield from method(*args, **kwargs)

        return stream if name == "generate_stream" else call

    @contextmanager
    def _generating(self, arguments: dict[str, Any]) -> Iterator[None]:
        outer = self._generation
        given = _input(arguments)
        real = _attention_mask(arguments)
        shaped = given if real is None else real
        if outer is not None and outer.length is not None:
            self._generation = outer
        elif isinstance(shaped, Tensor) and shaped.ndim > 1:
            self._generation = _Generation(len(shaped), shaped.shape[1], real)
        else:
            rows = len(given) if isinstance(given, list) else None
            self._generation = _Generation(rows, None, None)
        try:
            yield
        finally:
            self._generation = outer

    @contextmanager
    def _caching(self, arguments: dict[str, Any]) -> Iterator[None]:
        outer, self._real = self._real, self._implied_mask(arguments)
        try:
            yield
        finally:
            self._real = outer

    @contextmanager
    def _passing(self, arguments: dict[str, Any]) -> Iterator[None]:
        """A wrapper's ``forward`` calls the wrapped model's, and the two are one pass."""
        outer = self._pass
        current = self._pass = outer or Pass(real=self._real)
        try:
            if current.real is None:
                current.real = self._implied_mask(arguments)
            if outer is None and self._positions is None and self._generation is None:
                _check_not_packed(arguments)
            if current.cache is None:
                current.cache, current.offset = _cache_in(arguments)
            current.is_partial |= any(arguments.get(key) is not None for key in _PARTIAL_RUNS)
            yield
        finally:
            self._pass = outer
        if outer is None:
            self._mark_cache(current)
            if not current.is_partial:
                self._on_pass_end(current)

    def _mark_cache(self, current: Pass) -> None:
        cache = current.cache
        is_written = hasattr(cache, "__dict__") and not getattr(cache, "frozen", False)
        if is_written and self._positions is None and self._generation is None:
            marks = getattr(cache, _EDITED_AT, {})
            first = min(marks.get(self._id, current.end), current.end - 1)
            setattr(cache, _EDITED_AT, marks | {self._id: first})

    def _implied_mask(self, arguments: dict[str, Any]) -> Tensor | None:
        mask, texts = _attention_mask(arguments), arguments.get("input")
        is_texts = isinstance(texts, list) and all(isinstance(text, str) for text in texts)
        if mask is not None or not is_texts:
            return mask
        assert texts is not None
        model, prepend = self._adapter.model, arguments.get("prepend_bos")
        lengths = [model.to_tokens(text, prepend_bos=prepend).shape[1] for text in texts]
        real = torch.tensor([[n < length for n in range(max(lengths))] for length in lengths])
        is_left = (arguments.get("padding_side") or model.tokenizer.padding_side) == "left"
        return real.flip(1) if is_left else real


def _input(arguments: dict[str, Any]) -> Any:
    return next((arguments[key] for key in _INPUTS if arguments.get(key) is not None), None)


def _attention_mask(arguments: dict[str, Any]) -> Tensor | None:
    mask = arguments.get("attention_mask")
    return mask if isinstance(mask, Tensor) and mask.ndim == 2 else None


def _check_not_packed(arguments: dict[str, Any]) -> None:
    """Refuse a call in which a row's last token may not end the row's only prompt."""
    places, mask = arguments.get("position_ids"), arguments.get("attention_mask")
    bounds = arguments.get("cu_seq_lens_q")
    is_packed = bounds is not None and len(bounds) > 2
    if isinstance(places, Tensor) and places.ndim == 2:
        restarts = places[:, 1:] <= places[:, :-1]
        if (real := _attention_mask(arguments)) is not None:
            real = real[:, -places.shape[1] :].to(places.device, torch.bool)
            restarts = restarts & real[:, 1:] & real[:, :-1]
        is_packed |= bool((restarts & (places[:, :-1] > 0)).any())
    if isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[2] > 1:
        new = mask[:, 0, :, -mask.shape[2] :]
        sees = new > -1e3 if mask.is_floating_point() else new.bool()
        is_seen = sees.tril(-1).any(1)  # No later token sees left padding.
        is_seen[:, -1] = True
        is_packed |= bool((is_seen & ~sees[:, -1]).any())
    if is_packed:
        raise ValueError(
            "This call packs several prompts into a row, or hides where they end. Give each prompt "
            "a row with a 2-D attention_mask, or mark the prompts' last tokens with positions=."
        )


def _cache_in(arguments: dict[str, Any]) -> tuple[Any, int]:
    """The call's key-value cache, and how many tokens it holds."""
    if (cache := arguments.get("past_key_values")) is not None:
        return cache, int(cache.get_seq_length())
    if hasattr(cache := arguments.get("past_kv_cache"), "entries"):
        return cache, cache[0].past_keys.shape[1]  # type: ignore[index]
    return None, 0


def _refuse_copy(memo: Any) -> NoReturn:
    raise ValueError("A copy would keep the vector's hooks. Copy the model outside vector.apply.")


def choose_tokens(
    positions: Positions | None, real: Bool[Tensor, "batch pos"]
) -> Bool[Tensor, "batch pos"]:
    """The tokens to edit. The default is each row's last ``real`` one."""
    if positions is None:
        positions = slice(-1, None)
    if isinstance(positions, slice):
        return _sliced(positions, real)
    batch, length = real.shape
    given = torch.as_tensor(positions, device=real.device)
    if given.dtype == torch.bool:
        if given.shape not in ((batch, length), (1, length), (length,)):
            raise ValueError(
                f"The mask of positions has shape {list(given.shape)}, but the prompt has {batch} "
                f"rows of {length} tokens."
            )
        return given.expand(batch, length)
    columns = given.reshape(-1)
    is_mask = given.ndim > 1 and given.shape[-1] > 1
    outside = ((columns < -length) | (columns >= length)).any()
    if is_mask or given.is_floating_point() or len(columns) not in (1, batch) or outside:
        raise ValueError(
            f"positions={positions!r:.80} doesn't fit {batch} rows of {length} tokens; give one "
            "position, one for each row, a slice, or a mask of booleans."
        )
    chosen = torch.arange(length, device=real.device) == (columns % length)[:, None]
    return chosen.expand(batch, length)


def _sliced(part: slice, real: Tensor) -> Tensor:
    """Padding isn't counted, so a row is edited alike in any batch."""
    chosen = torch.zeros_like(real)
    for row, is_real in enumerate(real):
        chosen[row, is_real.nonzero()[:, 0][part]] = True
    return chosen
