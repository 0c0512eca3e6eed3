"""Following a user's calls to a model, to know which tokens end each row's prompt."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from dyvec_tl.models.base import Host, shadowing

Positions = int | Sequence[int] | Tensor

# Hooks aren't told a call's mask, and run_with_cache goes round torch's own pre-hooks by calling
# forward directly. So these methods are wrapped on the model object while a block lasts.
_METHODS = ("forward", "run_with_cache", "generate", "generate_stream")
_PARTIAL_RUNS = ("start_at_layer", "stop_at_layer")


class Calls:
    """Watches calls to one model, and says which tokens of the current pass to edit."""

    def __init__(self, host: Host, positions: Positions | None, steer_new_tokens: bool) -> None:
        self.host, self.positions, self.steer_new_tokens = host, positions, steer_new_tokens
        self._open: list[str] = []
        self._real: Tensor | None = None  # The prompt's attention mask, if the call implies one.
        self._prompt: Tensor | None = None  # The tokens that were edited in the prompt's pass.
        self._passes = 0
        self._fired: set[int] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for root in self.host.roots:
                for name in _METHODS:
                    if hasattr(type(root), name):
                        stack.enter_context(shadowing(root, name, self._wrap(root, name)))
            yield

    def edited(self, layer: int, act: Tensor) -> Bool[Tensor, "batch pos"]:
        """Which of the tokens in ``act`` to edit."""
        self._fired.add(layer)
        batch, length = act.shape[:2]
        if self._prompt is None or not self._open:
            self._prompt = self._prompt_ends(batch, length, act.device)
        if self._passes <= 1 or not self._open:
            return self._prompt
        # A later step of generation: the newest token alone or, with no cache, everything again.
        chosen = torch.full((batch, length), self.steer_new_tokens, device=act.device)
        if length > self._prompt.shape[1]:
            chosen[:, : self._prompt.shape[1]] = self._prompt
        return chosen

    def _prompt_ends(self, batch: int, length: int, device: torch.device) -> Tensor:
        columns = torch.arange(length, device=device)
        if self.positions is not None:
            ends = torch.as_tensor(self.positions, device=device).reshape(-1)
            if len(ends) not in (1, batch) or ((ends < -length) | (ends >= length)).any():
                raise ValueError(
                    f"positions={self.positions!r} doesn't fit {batch} rows of {length} tokens; "
                    "give one position, or one for each row."
                )
            ends = ends % length
        elif self._real is not None:
            ends = (self._real[:, -length:].to(device).bool() * columns).amax(-1)
        else:
            ends = columns[-1:]
        return (columns == ends[:, None]).expand(batch, length)

    def _wrap(self, root: Any, name: str) -> Callable[..., Any]:
        method = getattr(root, name)
        signature = inspect.signature(root.forward if name == "run_with_cache" else method)

        def arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
            named = args[:1] if name == "run_with_cache" else args
            return dict(zip(signature.parameters, named, strict=False)) | kwargs

        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self._entering(name, arguments(args, kwargs)):
                return method(*args, **kwargs)

        @wraps(method)
        def stream(*args: Any, **kwargs: Any) -> Any:
            with self._entering(name, arguments(args, kwargs)):
                yield from method(*args, **kwargs)

        return stream if name == "generate_stream" else call

    @contextmanager
    def _entering(self, name: str, arguments: dict[str, Any]) -> Iterator[None]:
        if not self._open:
            self._real, self._prompt, self._passes = None, None, 0
        is_pass = name == "forward" and "forward" not in self._open
        if is_pass:
            self._passes += 1
            self._fired.clear()
        if self._real is None and not name.startswith("generate") and self._passes <= 1:
            self._real = self._real_tokens(arguments)
        self._open.append(name)
        try:
            yield
        finally:
            self._open.pop()
            if not self._open:
                self._real = None
        silent = set(range(self.host.n_layers)) - self._fired
        if is_pass and silent and not any(arguments.get(key) is not None for key in _PARTIAL_RUNS):
            raise ValueError(
                f"The vector's hook in layer {min(silent)} never fired. If reset_hooks() removed "
                "it, enter vector.apply again."
            )

    def _real_tokens(self, arguments: dict[str, Any]) -> Tensor | None:
        mask, texts = arguments.get("attention_mask"), arguments.get("input")
        if isinstance(mask, Tensor) and mask.ndim == 2:
            return mask
        if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
            return None
        model = self.host.model
        if (arguments.get("padding_side") or model.tokenizer.padding_side) == "left":
            return None
        prepend = arguments.get("prepend_bos")
        lengths = [model.to_tokens(text, prepend_bos=prepend).shape[1] for text in texts]
        return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
