"""A latent's segments, and the two ways to change a pass: an edit (Eq. 9) and a mask of heads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, ClassVar, Self

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.checks import check_budget, check_choice
from dyvec_tl.edits.parts import Steer
from dyvec_tl.models.sites import Site, check_site

Scalar = float | Float[Tensor, ""]

_TENSORS = ("mask", "latents", "answer_latents")


def divisors(d: int) -> list[int]:
    """Every number of segments that a latent of width ``d`` can be cut into."""
    return [n for n in range(1, d + 1) if d % n == 0]


def nearest_divisor(d: int, wanted: float) -> int:
    """The divisor of ``d`` closest to ``wanted``; a tie goes to the finer cut."""
    return min(divisors(d), key=lambda n: (abs(n - wanted), -n))


def check_segments(d: int, n_segments: Any) -> None:
    """Refuse a number of segments that doesn't divide ``d``."""
    if not isinstance(n_segments, Integral) or int(n_segments) < 1 or d % int(n_segments):
        raise ValueError(
            f"segments={n_segments!r} doesn't divide the site's width, {d}. "
            f"Choose one of its divisors: {', '.join(map(str, divisors(d)))}."
        )


def widen(gates: Float[Tensor, "*lead segment"], n: int) -> Float[Tensor, "*lead n"]:
    """The same gates on a finer cut, into ``n`` segments."""
    return gates[..., None].expand(*gates.shape, n // gates.shape[-1]).flatten(-2)


def count_positions(budget: float, n_positions: int) -> int:
    """A budget as a number of positions. One below 1 is a fraction of them all, rounded down."""
    budget = check_budget(budget)
    return int(budget) if budget >= 1 else max(1, int(budget * n_positions + 1e-9))


def split(
    latent: Float[Tensor, "*lead d"], n_segments: int
) -> Float[Tensor, "*lead segment width"]:
    """View the last axis as ``n_segments`` equal, contiguous slices (Eq. 7)."""
    check_segments(latent.shape[-1], n_segments)
    return rearrange(latent, "... (segment width) -> ... segment width", segment=n_segments)


@dataclass(frozen=True, eq=False, repr=False)
class Edit:
    """Moves the activation ``x`` at ``site`` by ``mask * ((alpha - 1) * x + beta * latents)``.

    That is its *displacement*, and for a binary mask the result is Eq. 9. The tensors are kept as
    they are given, so gradients reach them.

    Attributes:
        mask: A gate for each segment of each layer.
        alpha: The weight of the original activation. 0 replaces it, and 1 keeps it.
        beta: The weight of the latents.
        steer: ``"prompt"`` edits the prompt's last token, ``"answer"`` edits each generated token,
            and ``"all"`` edits both.
        answer_latents: What to inject at generated tokens in place of ``latents``.
    """

    site: Site
    mask: Float[Tensor, "layer segment"]
    latents: Float[Tensor, "layer d"]
    alpha: Scalar = 0.0
    beta: Scalar = 1.0
    steer: Steer = "prompt"
    answer_latents: Float[Tensor, "layer d"] | None = None

    def __post_init__(self) -> None:
        check_site(self.site)
        check_choice("steer", self.steer, Steer)
        if self.latents.ndim != 2:
            raise ValueError(
                f"The latents have shape {list(self.latents.shape)}, not [layer, d]. Latents of "
                "several prompts need .mean(0)."
            )
        if self.mask.ndim != 2 or len(self.mask) != len(self.latents):
            raise ValueError(
                f"The mask has shape {list(self.mask.shape)}, but must be "
                f"[{len(self.latents)} layers, segment]."
            )
        if self.answer_latents is not None and self.answer_latents.shape != self.latents.shape:
            raise ValueError(
                f"The answer latents have shape {list(self.answer_latents.shape)}, but must match "
                f"the latents' {list(self.latents.shape)}."
            )
        check_segments(self.latents.shape[1], self.mask.shape[1])
        for name in ("alpha", "beta"):
            object.__setattr__(self, name, as_scalar(name, getattr(self, name)))

    def __call__(self, layer: int, x: Float[Tensor, "*lead d"]) -> Float[Tensor, "*lead d"]:
        """Return one ``layer``'s activation ``x`` with the latents injected (Eq. 9).

        At ``"aha"`` with ``alpha=1``, this is Eq. 3. The engine computes the same for many edits
        at once, and is tested against this function.
        """
        gates = self.mask[layer, :, None]
        own, latent = split(x, len(gates)), split(self.latents[layer], len(gates))
        injected = self.alpha * own + self.beta * latent
        return (gates * injected + (1 - gates) * own).flatten(-2)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The mask, the latents and any answer latents, by name."""
        return {name: value for name in _TENSORS if (value := getattr(self, name)) is not None}

    def with_latents(self, parts: Sequence[Tensor] | Tensor) -> Self:
        """The same edit with other latents: the first of ``parts``, and then any answer latents."""
        answer = None if self.answer_latents is None else parts[1]
        return replace(self, latents=parts[0], answer_latents=answer)

    def scaled(self, strength: Scalar) -> Self:
        """The edit whose displacement is ``strength`` times this one's."""
        return replace(self, alpha=1 + strength * (self.alpha - 1), beta=strength * self.beta)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Edit):
            return NotImplemented
        settings = [(edit.site, edit.steer, edit.alpha, edit.beta) for edit in (self, other)]
        pairs = ((getattr(self, name), getattr(other, name)) for name in _TENSORS)
        return settings[0] == settings[1] and all(_are_equal(*pair) for pair in pairs)

    def __repr__(self) -> str:
        strategy = f"alpha={self.alpha:g}, beta={self.beta:g}"
        return f"Edit({self.site!r}, mask={list(self.mask.shape)}, {strategy})"


@dataclass(frozen=True, eq=False)
class HeadMask:
    """Which heads of a swap read the task's prefix, and not the rival's, from the query on."""

    mask: Float[Tensor, "layer head"]
    site: ClassVar[Site] = "aha"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HeadMask) and _are_equal(self.mask, other.mask)


Change = Edit | HeadMask


def _are_equal(one: Tensor | None, other: Tensor | None) -> bool:
    if one is other or one is None or other is None:
        return one is other
    return torch.equal(one.cpu().float(), other.cpu().float())


def as_scalar(name: str, value: Scalar) -> Scalar:
    """A finite float, or a tensor of one value if a gradient is to reach it."""
    try:
        tensor = value if isinstance(value, Tensor) else torch.tensor(float(value))
    except (TypeError, ValueError):
        tensor = torch.tensor(torch.nan)
    if tensor.numel() != 1 or not tensor.isfinite().all():
        raise ValueError(f"{name}={value!r} must be one finite number.")
    return tensor.reshape(()) if tensor.requires_grad else float(value)


def check_values(mask: Tensor | None, *latents: Tensor | None) -> None:
    if mask is not None and not ((mask >= 0) & (mask <= 1)).all():
        raise ValueError(
            "The mask's values must lie between 0 and 1. For a stronger or a weaker edit, "
            "multiply the vector, as in 2 * vector."
        )
    if not all(part is None or part.isfinite().all() for part in latents):
        raise ValueError("The latents must be finite.")
