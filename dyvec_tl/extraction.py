"""Reading latents from prompts with demonstrations: Exhaustive Query Rotation (Eq. 4 to 6)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.models import Lens, Model, Site, lens_of
from dyvec_tl.models.lens import Past
from dyvec_tl.progress import track
from dyvec_tl.prompts import Prompt, Template, Tokens, rotations, shared_start
from dyvec_tl.store import Shelf, StoreOption
from dyvec_tl.tasks.examples import Pairs, Shots


@dataclass(frozen=True, eq=False)
class Reading:
    """What a model made of some prompts."""

    latents: Float[Tensor, "prompt layer d"]
    logits: list[Float[Tensor, "depth vocab"]]
    """For each prompt that came with an answer, the logits that predict the answer's tokens."""


def extract_latents(
    model: Model,
    shots: Pairs,
    site: Site = "sar",
    *,
    template: Template | None = None,
    prompts: Sequence[Prompt] | None = None,
    store: StoreOption = True,
) -> Float[Tensor, "prompt layer d"]:
    """The last token's latents in every layer, for each rotation of the shots (Eq. 4 and 5).

    Prompt n has shot n as its query, and the mean over prompts is Eq. 6. The result is float32.

    Args:
        prompts: ``(demonstrations, query example)`` pairs to read in place of the rotations.
    """
    lens = lens_of(model)
    encoder = lens.encoder(template)
    chosen = rotations(Shots(shots)) if prompts is None else prompts
    tokens = [encoder.prompt(query[0], demonstrations) for demonstrations, query in chosen]
    return read(lens, tokens, site, Shelf(store, lens)).latents


def leave_one_out(latents: Float[Tensor, "prompt layer d"]) -> Float[Tensor, "shot layer d"]:
    """For each shot, the mean of the rotations in which it isn't the query."""
    return (latents.sum(0) - latents) / (len(latents) - 1)


def read(
    lens: Lens,
    prompts: Sequence[Tokens],
    site: Site,
    shelf: Shelf,
    answers: Sequence[Tokens] | None = None,
) -> Reading:
    """Read each prompt from the store or, failing that, from the model."""
    lens.width(site)
    if not prompts:
        raise ValueError("There are no prompts to read latents from.")
    asked = list(zip(prompts, answers or [()] * len(prompts), strict=True))
    found = {}
    walker = _Walker(lens, site)
    # In sorted order, each prompt shares as much as it can with the one before.
    for prompt, answer in track(sorted(set(asked)), "Extracting latents"):
        latents = shelf.get(site, prompt)
        logits = shelf.get("logits", prompt, answer) if answer else torch.empty(0)
        if latents is None or logits is None:
            fresh, logits = walker.run(prompt, answer)
            if latents is None:
                shelf.put(latents := fresh, site, prompt)
            if answer:
                shelf.put(logits, "logits", prompt, answer)
        found[prompt, answer] = latents.to(lens.device), logits.to(lens.device)
    stacked = torch.stack([found[key][0] for key in asked])
    if not stacked.isfinite().all():
        raise ValueError(f"The latents aren't finite in {lens.dtype}; try bfloat16 or float32.")
    return Reading(stacked, [found[key][1] for key in asked])


class _Walker:
    """Runs prompts in turn, each from where it parts with the one before."""

    def __init__(self, lens: Lens, site: Site) -> None:
        self.lens, self.site = lens, site
        self.tokens: Tokens = ()
        self.past: Past = []
        # A user's hook may count positions, so it has to see whole prompts.
        self.sharing = not lens.user_hooks()

    @torch.no_grad()
    def run(self, prompt: Tokens, answer: Tokens) -> tuple[Tensor, Tensor]:
        if self.sharing:
            try:
                return self._run(prompt, answer)
            except torch.OutOfMemoryError:
                raise
            except Exception:  # The model has no key-value cache of the usual kind.
                self.sharing, self.tokens = False, ()
        if len(answer) > 1:
            return self._run(prompt, ())[0], self._run(prompt, answer)[1]
        return self._run(prompt, answer)

    def _run(self, prompt: Tokens, answer: Tokens) -> tuple[Tensor, Tensor]:
        lens, tokens = self.lens, prompt + answer[:-1]
        shared = len(shared_start([self.tokens, prompt[:-1]]))
        last = len(prompt) - 1 - shared
        new = torch.tensor([tokens[shared:]], device=lens.device)
        keep = torch.arange(last, last + len(answer))
        seen: dict[int, Tensor] = {}

        def record(layer: int, act: Tensor) -> None:
            seen[layer] = act[0, last].to(lens.device, torch.float32, copy=True)

        with lens.visiting(self.site, record):
            if self.sharing:
                past = [(k[:, :, :shared], v[:, :, :shared]) for k, v in self.past if shared]
                logits, self.past = lens.resume(new, past, keep)
                self.tokens = tokens
            else:
                logits = lens.run(new, keep)
        return torch.stack([seen[layer] for layer in sorted(seen)]), logits.float()
