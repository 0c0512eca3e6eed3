"""The two ways to change a pass: an edit of one site (Eq. 9), and a mask of reading heads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.checks import check_choice
from dyvec_tl.edits.parts import Steer
from dyvec_tl.edits.segments import check_segments
from dyvec_tl.models.sites import Site, check_site

Scalar = float | Float[Tensor, ""]


def split(
    latent: Float[Tensor, "*lead d"], n_segments: int
) -> Float[Tensor, "*lead segment width"]:
    """View the last axis as ``n_segments`` equal, contiguous slices (Eq. 7)."""
    check_segments(latent.shape[-1], n_segments)
    return latent.unflatten(-1, (n_segments, -1))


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
        return _tensors(self, "mask", "latents", "answer_latents")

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
        return _are_equal(self.tensors, other.tensors) and settings[0] == settings[1]

    def __repr__(self) -> str:
        strategy = f"alpha={self.alpha:g}, beta={self.beta:g}"
        return f"Edit({self.site!r}, mask={list(self.mask.shape)}, {strategy})"


@dataclass(frozen=True, eq=False)
class HeadMask:
    """Which heads attend to a prompt's demonstrations, from its query on.

    A head gives ``other + mean + gate * (full - other - mean)``, where ``other`` is its output on a
    rival's demonstrations, or on none.

    Attributes:
        means: ``mean`` at the prompt's last token, the answer's tokens and the query's other
            tokens. ``None`` stands for zeros.
    """

    mask: Float[Tensor, "layer head"]
    means: Float[Tensor, "3 layer d"] | None = None
    site: ClassVar[Site] = "aha"
    steer: ClassVar[Steer] = "all"

    @property
    def tensors(self) -> dict[str, Tensor]:
        return _tensors(self, "mask", "means")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HeadMask) and _are_equal(self.tensors, other.tensors)


Change = Edit | HeadMask


def _tensors(change: Change, *names: str) -> dict[str, Tensor]:
    return {name: value for name in names if (value := getattr(change, name)) is not None}


def _are_equal(one: dict[str, Tensor], other: dict[str, Tensor]) -> bool:
    return one.keys() == other.keys() and all(
        one[name] is other[name] or torch.equal(one[name].cpu().float(), other[name].cpu().float())
        for name in one
    )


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
