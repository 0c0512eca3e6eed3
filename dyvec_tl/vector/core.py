"""``DyVec``: a fitted vector, and what can be done with it."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dyvec_tl.answering import MIN_NEW_TOKENS, Answer, Prompted
from dyvec_tl.extraction import extract_latents
from dyvec_tl.files import StrPath
from dyvec_tl.injection import Injection, Steer, applying
from dyvec_tl.models import Host, Model, Site, host_of, lens_of
from dyvec_tl.models.calls import Positions
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.prompts import Encoder, Template
from dyvec_tl.search.base import Curve
from dyvec_tl.store import StoreOption
from dyvec_tl.tasks.examples import Pairs, Shots
from dyvec_tl.vector import display, file, hub


@dataclass(frozen=True, eq=False, repr=False)
class DyVec:
    """Latents, the positions to inject them at, and how (Eq. 8 and 9).

    Attributes:
        latents: The mean latent of each layer (Eq. 6), unsegmented.
        mask: How much of each segment is injected: 0 or 1, or between them for soft gates.
        probs: What the search ended on, before it was rounded to the mask.
        steer: Whether ``generate`` edits only the prompt's last token, or each new one too.
        search: The search's name and settings.
        history: The loss and the mask's size at each step, for each strategy that was tried.
    """

    latents: Float[Tensor, "layer d"]
    mask: Float[Tensor, "layer segment"]
    probs: Float[Tensor, "layer segment"]
    alpha: float
    beta: float
    site: Site
    steer: Steer
    template: Template
    shots: Shots
    fingerprint: Fingerprint
    search: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    history: tuple[Curve, ...] = ()
    fit_seconds: float | None = None

    def __post_init__(self) -> None:
        for name in file.TENSORS:
            value = torch.as_tensor(getattr(self, name)).detach()
            object.__setattr__(self, name, value.to("cpu", torch.float32, copy=True))
        for name in ("alpha", "beta"):
            object.__setattr__(self, name, float(getattr(self, name)))
        self._validate()

    @property
    def labels(self) -> tuple[str, ...] | None:
        """The task's labels, or ``None`` for open answers."""
        return self.shots.labels

    @property
    def segments(self) -> int:
        return self.mask.shape[1]

    def predict(
        self, model: Model, inputs: Iterable[str], *, max_new_tokens: int | None = None
    ) -> list[str]:
        """The likeliest label for each input, or its greedy answer up to the end of the line."""
        texts = [inputs] if isinstance(inputs, str) else list(inputs)
        if wrong := [text for text in texts if not isinstance(text, str)]:
            raise ValueError(f"Inputs must be strings, but one is {wrong[0]!r:.60}.")
        lens = lens_of(model)
        if max_new_tokens is None:
            encoder = lens.encoder(self.template)
            lengths = [2 * len(encoder.answer(*shot)) for shot in self.shots]
            max_new_tokens = max([MIN_NEW_TOKENS, *lengths])
        return [answer.text for answer in self.answer(lens, texts, max_new_tokens)]

    def answer(self, model: Model, inputs: Sequence[str], max_new_tokens: int) -> list[Answer]:
        """``predict``, with each answer's first token and label scores."""
        lens = lens_of(model)
        return self._method(lens).answer(lens, inputs, max_new_tokens)

    @contextmanager
    def apply(
        self, model: Model, *, positions: Positions | None = None, steer: Steer | None = None
    ) -> Iterator[None]:
        """Inject the vector into every call to ``model`` inside the block.

        ``model`` may also be a plain Hugging Face causal model. Each row is edited at its last
        real token, found from the call's ``attention_mask`` or its list of strings.

        Args:
            positions: Edit this position instead, or these, one for each row.
            steer: Overrides the vector's own.
        """
        host = host_of(model)
        with applying(host, self._injection(host, steer), positions):
            yield

    def tokens(self, model: Model, text: str, *, tokenizer: Any = None) -> Int[Tensor, "1 pos"]:
        """The zero-shot prompt for ``text``. A Hugging Face model's tokenizer can be given."""
        host = host_of(model)
        encoder = Encoder(tokenizer or host.tokenizer, self.template, host.context)
        return torch.tensor([encoder.prompt(text)], device=host.device)

    def replace(
        self,
        *,
        mask: Tensor | None = None,
        latents: Tensor | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        steer: Steer | None = None,
    ) -> Self:
        """A new vector with some parts changed. A mask of another shape is its own ``probs``."""
        given = {"mask": mask, "latents": latents, "alpha": alpha, "beta": beta, "steer": steer}
        changes: dict[str, Any] = {key: new for key, new in given.items() if new is not None}
        if mask is not None and torch.as_tensor(mask).shape != self.mask.shape:
            changes["probs"] = mask
        return dataclasses.replace(self, **changes)

    def transfer(self, model: Model, shots: Pairs, *, store: StoreOption = True) -> Self:
        """Keep the mask and the strategy, and take the latents from other examples (Eq. 10)."""
        lens = lens_of(model)
        self.check(lens)
        others = Shots(shots, None if isinstance(shots, Shots) else self.labels)
        latents = extract_latents(lens, others, self.site, template=self.template, store=store)
        return dataclasses.replace(self, latents=latents.mean(0), shots=others)

    def check(self, model: Model) -> None:
        """Raise, with the reason, unless ``model`` is the one that the vector was fitted on."""
        host = host_of(model)
        if reason := self.fingerprint.mismatch(Fingerprint.of(host)):
            raise ValueError(
                f"The vector was fitted on another model ({self.fingerprint.name}) than this one "
                f"({host.name}): {reason}. To use it all the same, call vector.rebind(model) or "
                "pass --rebind."
            )

    def rebind(self, model: Model) -> Self:
        """The same vector, accepted by a model that it wasn't fitted on, such as a fine-tune."""
        return dataclasses.replace(self, fingerprint=Fingerprint.of(host_of(model)))

    def save(self, path: StrPath) -> None:
        """Write one safetensors file. If that fails, a file already at ``path`` is kept."""
        file.write(path, vars(self))

    def push_to_hub(
        self, repo: str, *, private: bool | None = None, token: str | None = None
    ) -> str:
        """Upload the file and a model card, which both hold the shots. Returns the commit's URL."""
        return hub.push(self, repo, private, token)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, DyVec)
            and all(
                torch.equal(mine, vars(other)[name])
                if name in file.TENSORS
                else mine == vars(other)[name]
                for name, mine in vars(self).items()
                if name != "fit_seconds"
            )
            and self.labels == other.labels
        )

    def __repr__(self) -> str:
        return f"DyVec({', '.join(f'{k}: {v}' for k, v in display.summary(self).items())})"

    def _repr_html_(self) -> str:
        return display.to_html(self)

    def _method(self, host: Host) -> Prompted:
        return Prompted(self.template, self.labels, injection=self._injection(host))

    def _injection(self, host: Host, steer: Steer | None = None) -> Injection:
        self.check(host)
        latents, masks = self.latents.to(host.device), self.mask[None]
        return Injection.of(self.site, masks, latents, self.alpha, self.beta, steer or self.steer)

    def _validate(self) -> None:
        model = self.fingerprint
        d = model.n_heads * model.d_head if self.site == "aha" else model.d_model
        if self.latents.shape != (model.n_layers, d):
            raise ValueError(
                f"The latents have shape {list(self.latents.shape)}, but {model.name} needs "
                f"[{model.n_layers} layers, {d}]. Latents of several prompts need .mean(0)."
            )
        if self.mask.ndim != 2 or self.probs.shape != self.mask.shape:
            raise ValueError(f"The mask has shape {list(self.mask.shape)}, not [layer, segment].")
        Injection.of(self.site, self.mask[None], self.latents, self.alpha, self.beta, self.steer)
        if not ((self.mask >= 0) & (self.mask <= 1)).all():
            raise ValueError("The mask's values must lie between 0 and 1; scale with beta instead.")
        if not (self.latents.isfinite().all() and math.isfinite(self.alpha + self.beta)):
            raise ValueError("The latents, alpha and beta must be finite.")


def load_vector(source: StrPath) -> DyVec:
    """Open a vector's file, or download one by its hub id, as ``push_to_hub`` left it."""
    path = hub.locate(source)
    fields = file.read(path)
    try:
        return DyVec(**fields)
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
