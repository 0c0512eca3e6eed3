"""Masked ICL: a few-shot prompt in which only some heads attend to the demonstrations."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.checks import check_choice
from dyvec_tl.edits.applying import applying
from dyvec_tl.edits.edit import HeadMask, check_values
from dyvec_tl.edits.positions import Positions
from dyvec_tl.engine.core import check_can_mask
from dyvec_tl.engine.self_check import warn_of_hidden_sink
from dyvec_tl.engine.store import StoreOption
from dyvec_tl.methods import display
from dyvec_tl.methods.latents import Extractor
from dyvec_tl.methods.steering import Steering
from dyvec_tl.models import Model, adapt
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.models.sites import Site
from dyvec_tl.prompts import Span, Template, Tokens
from dyvec_tl.prompts.question import Question
from dyvec_tl.tasks.examples import Pairs, Shots

Rest = Literal["hidden", "mean"]
"""What a head that doesn't read gets of the demonstrations: nothing, or their mean effect."""


@dataclass(frozen=True, eq=False, repr=False)
class MaskedICL(Steering):
    """ICL in which only the *reading heads* attend to the demonstrations. See ``masked_icl``.

    Attributes:
        mask: Each head's gate. 1 reads the demonstrations, and 0 doesn't.
        shots: The demonstrations.
        probs: The ranking of all the heads, if the mask comes from a shared map.
    """

    site = HeadMask.site
    probs: Float[Tensor, "layer head"] | None = None
    _shown: tuple[Tokens, Span] = field(kw_only=True)

    mask = property(lambda self: self.edits[0].mask)

    def __post_init__(self) -> None:
        super().__post_init__()
        (edit,) = self.edits
        shape = [self.fingerprint.n_layers, self.fingerprint.n_heads]
        if list(edit.mask.shape) != shape:
            raise ValueError(
                f"The mask has shape {list(edit.mask.shape)}, but needs a gate for each head of "
                f"each layer: {shape}."
            )

    @property
    def rest(self) -> Rest:
        """Whether the other heads get nothing of the demonstrations, or their mean effect."""
        return "hidden" if self.edits[0].means is None else "mean"

    @property
    def question(self) -> Question:
        """All that decides its prompts, whose demonstrations are its shots."""
        return Question(self.template, self.labels, tuple(self.shots), masking=True)

    @contextmanager
    def apply(self, model: Model, *, positions: Positions | None = None) -> Iterator[None]:
        """Mask the heads in every call to ``model`` inside the block.

        Each row must begin as ``tokens`` makes it begin. The rows may be padded on either side, if
        the call has an ``attention_mask``.

        Args:
            positions: The column of the prompt's last token, or one for each row, if the call also
                holds an answer. Only ``rest="mean"`` tells the two apart.
        """
        self._check_loosely(adapter := adapt(model))
        check_can_mask(adapter)
        with applying(adapter, [self.edits], positions, shown=self._shown):
            yield

    def replace(self, *, mask: Float[Tensor, "layer head"]) -> Self:
        """Return a copy with another ``mask``. The model isn't run again."""
        check_values(mask := torch.as_tensor(mask))
        return self.with_edits([dataclasses.replace(self.edits[0], mask=mask)])

    def with_edits(self, edits: Iterable[Any]) -> Self:
        """Return a copy whose ``edits`` are these. Masked ICL has exactly one."""
        return self._copy(edits, probs=None)

    def at(self, site: Site) -> Self:
        """Return the method itself, whose only site is ``"aha"``."""
        if site != self.site:
            raise ValueError(f"Masked ICL has no edit at {site!r}.")
        return self

    def summary(self) -> dict[str, str]:
        """Return the method's main facts, as text."""
        return {
            "model": display.model_name(self.fingerprint),
            "reading heads": display.describe_mask(self.mask, self.site, self.fingerprint),
            "rest": self.rest,
            "shots": str(len(self.shots)),
            "labels": ", ".join(self.labels) if self.labels else "none (open answers)",
        }


def masked_icl(
    model: Model,
    shots: Pairs,
    mask: Float[Tensor, "layer head"],
    *,
    rest: Rest = "hidden",
    labels: Sequence[str] | None = None,
    template: Template | None = None,
    store: StoreOption = True,
    tokenizer: Any = None,
) -> MaskedICL:
    """Make ICL in which only some heads attend to the demonstrations.

    At each token of the query and its answer, a head gives ``own + gate * (full - own)``. ``full``
    is its ordinary output, and ``own`` is its output with the demonstrations hidden. The prompt's
    first token and any instruction stay visible, and the demonstrations themselves run unmasked.
    So a mask of ones is exactly ICL.

    Args:
        shots: The demonstrations.
        mask: A gate from 0 to 1 for each head. Gradients reach it under ``apply`` and in
            ``Scorer``.
        rest: What a head gets of the demonstrations when it doesn't read them. ``"hidden"`` gives
            it nothing. ``"mean"`` gives it the mean of ``full - own`` over the shots' rotations, so
            that a mask of zeros is a constant edit, as a vector is.
        labels: Makes plain pairs a classification task.
    """
    check_choice("rest", rest, Rest)
    adapter, shots = adapt(model, tokenizer), Shots(shots, labels)
    if not shots:
        raise ValueError("Masked ICL needs at least one demonstration.")
    check_values(mask := torch.as_tensor(mask))
    check_can_mask(adapter)
    encoder = adapter.encoder(template)
    prompt = encoder.prompt("a", shots)
    (span,) = encoder.spans([prompt], shots)
    warn_of_hidden_sink(adapter, prompt, span)
    found = Fingerprint.of(adapter)
    method = MaskedICL((HeadMask(mask),), encoder.template, shots, found, _shown=(prompt, span))
    if rest == "hidden":
        return method
    means = Extractor(adapter, template, store).mean_effects(shots)
    return method.with_edits([HeadMask(mask, means.cpu())])
