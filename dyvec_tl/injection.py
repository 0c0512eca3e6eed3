"""Injecting latents (Eq. 9): the formula, a batch of injections, and hooks scoped to a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from dyvec_tl.models import Host, Site
from dyvec_tl.models.base import SiteHook
from dyvec_tl.models.calls import Calls, Positions
from dyvec_tl.segments import check_segments, merge, split

Steer = Literal["prompt", "all"]
"""Which tokens are edited: the prompt's last one, or that and every token of the answer."""

Strength = float | Float[Tensor, " sample"]


def inject(
    act: Float[Tensor, "*#lead d"],
    latent: Float[Tensor, "*#lead d"],
    mask: Float[Tensor, "*#lead segment"],
    alpha: Float[Tensor, "*#lead 1"],
    beta: Float[Tensor, "*#lead 1"],
) -> Float[Tensor, "*lead d"]:
    """``act + mask * ((alpha - 1) * act + beta * latent)``, which is Eq. 9 for a binary mask.

    The sum is taken in float32, and the result follows ``act``'s device and dtype.
    """
    n_segments = mask.shape[-1]
    kept = (1 + mask * (alpha - 1)).to(act.device)[..., None]
    added = (mask * beta).to(act.device)[..., None] * split(latent.to(act.device), n_segments)
    return merge(added + kept * split(act, n_segments)).to(act.dtype)


@dataclass(frozen=True, eq=False)
class Injection:
    """Several ways to edit the same prompts, one for each sample."""

    site: Site
    masks: Float[Tensor, "#sample #prompt layer segment"]
    latents: Float[Tensor, "#sample #prompt layer d"]
    alpha: Float[Tensor, " sample"]
    beta: Float[Tensor, " sample"]
    steer: Steer = "prompt"

    @classmethod
    def of(
        cls,
        site: Site,
        masks: Float[Tensor, "sample *prompt layer segment"],
        latents: Float[Tensor, "*#lead layer d"],
        alpha: Strength,
        beta: Strength,
        steer: Steer = "prompt",
    ) -> Self:
        """Check the shapes, and spread shared latents and strengths over the samples."""
        if steer not in ("prompt", "all"):
            raise ValueError(f"steer={steer!r} is unknown; choose 'prompt' or 'all'.")
        if masks.ndim not in (3, 4) or masks.shape[-2] != latents.shape[-2]:
            raise ValueError(
                f"The masks have shape {list(masks.shape)}, but must be "
                f"[sample, {latents.shape[-2]} layers, segment]."
            )
        check_segments(latents.shape[-1], masks.shape[-1])
        device, n = latents.device, len(masks)
        strengths = [torch.as_tensor(s, device=device).float().reshape(-1) for s in (alpha, beta)]
        if any(len(strength) not in (1, n) for strength in strengths):
            raise ValueError(f"alpha and beta must each be one number, or {n}: one for each mask.")
        spread = latents.float()[(None,) * (4 - latents.ndim)]
        alphas, betas = (strength.expand(n) for strength in strengths)
        masks = masks[:, None] if masks.ndim == 3 else masks
        return cls(site, masks.to(device, torch.float32), spread, alphas, betas, steer)

    def __len__(self) -> int:
        return len(self.masks)

    def __getitem__(self, samples: slice) -> Self:
        latents = self.latents if len(self.latents) == 1 else self.latents[samples]
        alpha, beta = self.alpha[samples], self.beta[samples]
        return replace(self, masks=self.masks[samples], latents=latents, alpha=alpha, beta=beta)

    def hook(self, prompt: Int[Tensor, "row slot"], depth: Int[Tensor, "row slot"]) -> SiteHook:
        """The edit for activations laid out as ``[row, (sample slot), d]``.

        Each slot holds a token of some ``prompt``, ``depth`` tokens after that prompt's last.
        """
        device = self.masks.device
        steered = (depth.to(device) == 0) | (self.steer == "all")
        masks = self.masks.unbind(2)
        alpha, beta = self.alpha[:, None, None], self.beta[:, None, None]

        def by_slot(x: Float[Tensor, "#sample #prompt n"]) -> Tensor:
            return x[:, prompt.to(device)].transpose(0, 1) if x.shape[1] > 1 else x

        def edit(layer: int, act: Tensor) -> Tensor:
            latent = by_slot(self.latents[:, :, layer])
            mask = by_slot(masks[layer]) * steered[:, None, :, None]
            lanes = rearrange(act, "row (sample slot) d -> row sample slot d", sample=len(self))
            return inject(lanes, latent, mask, alpha, beta).flatten(1, 2)

        return edit


@contextmanager
def applying(host: Host, injection: Injection, positions: Positions | None) -> Iterator[None]:
    """Edit the end of each row's prompt in every call that the user makes inside the block."""
    calls = Calls(host, positions, steer_new_tokens=injection.steer == "all")
    mask, latents = injection.masks[0, 0], injection.latents[0, 0]

    def edit(layer: int, act: Tensor) -> Tensor:
        chosen = calls.edited(layer, act).to(act.device)
        edited = act.clone()
        edited[chosen] = inject(
            act[chosen], latents[layer], mask[layer], injection.alpha, injection.beta
        )
        return edited

    with host.hooks(injection.site, edit), calls.watching():
        yield
