"""Masked ICL: a few-shot prompt in which only some heads attend to the demonstrations."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from jaxtyping import Float
from torch import Tensor

from dyvec_tl.checks import check_choice
from dyvec_tl.edits.applying import applying
from dyvec_tl.edits.edit import HeadMask, check_values
from dyvec_tl.edits.positions import Positions
from dyvec_tl.engine.core import check_can_mask
from dyvec_tl.engine.store import StoreOption
from dyvec_tl.errors import NotApplicableError
from dyvec_tl.methods import display
from dyvec_tl.methods.latents import Extractor
from dyvec_tl.methods.sinks import find_sinks
from dyvec_tl.methods.steering import Steering
from dyvec_tl.models import Adapter, Model, adapt
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.models.heads import Heads, as_mask
from dyvec_tl.models.sites import Site
from dyvec_tl.prompts import Template, Tokens
from dyvec_tl.prompts.question import Masking, Question, Role, View
from dyvec_tl.tasks.examples import Pairs, Shots, as_examples

Rest = Literal["hidden", "mean"]
"""What a head that doesn't read gets of the demonstrations: nothing, or their mean effect."""


@dataclass(frozen=True, eq=False, repr=False)
class MaskedICL(Steering):
    """ICL in which only the *reading heads* attend to the demonstrations. See ``masked_icl``.

    Attributes:
        mask: Each head's gate. 1 reads the demonstrations, and 0 doesn't.
        shots: The demonstrations.
        probs: The ranking of all the heads, if the mask comes from a shared map or a circuit.
        masking: Its ``rival`` and ``roles``, and the ``sinks`` that stay visible.
    """

    probs: Float[Tensor, "layer head"] | None = None
    masking: Masking = field(kw_only=True)
    _probe: tuple[Tokens, View] = field(kw_only=True)  # So that apply needs no tokenizer.

    site = HeadMask.site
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
    def rest(self) -> Rest | Literal["rival"]:
        """What the other heads get: nothing, the demonstrations' mean effect, or the rival's."""
        return (
            "rival" if self.masking.rival else "hidden" if self.edits[0].means is None else "mean"
        )

    @property
    def question(self) -> Question:
        """All that decides its prompts, whose demonstrations are its shots."""
        return Question(self.template, self.labels, tuple(self.shots), self.masking)

    @contextmanager
    def apply(self, model: Model, *, positions: Positions | None = None) -> Iterator[None]:
        """Mask the heads in every call to ``model`` inside the block. A swap is refused.

        Each row must begin as ``tokens`` makes it begin. The rows may be padded on either side, if
        the call has an ``attention_mask``.

        Args:
            positions: The column of the prompt's last token, or one for each row, if the call also
                holds an answer. Only ``rest="mean"`` tells the two apart.
        """
        if self.masking.rival:
            raise NotApplicableError(
                "A swap can't be applied exactly to your own calls: it needs two prompts at the "
                "same positions, and a call holds one. Use predict, dv.evaluate or dv.Scorer, "
                "which all run your hooks. Scorer also passes gradients."
            )
        self._check_loosely(adapter := adapt(model))
        check_can_mask(adapter)
        with applying(adapter, [self.edits], positions, shown=self._probe):
            yield

    def replace(self, *, mask: Heads) -> Self:
        """Return a copy with another ``mask``. The model isn't run again."""
        check_values(gates := self._as_mask(mask))
        return self.with_edits([dataclasses.replace(self.edits[0], mask=gates)])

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
        roles = self.masking.roles
        return {
            "model": display.model_name(self.fingerprint),
            "reading heads": display.describe_mask(self.mask, self.site, self.fingerprint),
            **({} if roles is None else {"roles": ", ".join(roles)}),
            "rest": self.rest,
            "shots": str(len(self.shots)),
            "labels": ", ".join(self.labels) if self.labels else "none (open answers)",
        }


def masked_icl(
    model: Model,
    shots: Pairs,
    mask: Heads,
    *,
    rival: Pairs | None = None,
    roles: Iterable[Role] | None = None,
    rest: Rest = "hidden",
    labels: Sequence[str] | None = None,
    template: Template | None = None,
    store: StoreOption = True,
    tokenizer: Any = None,
) -> MaskedICL:
    """Make ICL in which only some heads attend to the demonstrations.

    At each token of the query and its answer, a head gives ``other + gate * (full - other)``.
    ``full`` is its ordinary output. ``other`` is its output on the rival's demonstrations or, with
    no rival, on none. The demonstrations themselves run unmasked, so a mask of ones is exactly ICL.

    Args:
        shots: The demonstrations.
        mask: A gate from 0 to 1 for each head, or the heads that read, as names such as ``"L5H1"``
            or as ``(layer, head)`` pairs. Gradients reach a tensor, in ``Scorer`` and ``apply``.
        rival: Another task's demonstrations, for the other heads to read. This makes a *swap*.
        roles: In a swap, a reading head takes only these tokens from the shots, and the rest from
            the rival's: any of ``"input"``, ``"answer"`` and ``"format"``.
        rest: With no rival, what the other heads get of the demonstrations. ``"hidden"`` leaves
            them only the prompt's opening and its attention sinks. ``"mean"`` adds the mean of
            ``full - other`` over the shots' rotations, so that a mask of zeros is a constant edit.
        labels: Makes plain pairs a classification task.
    """
    adapter, shots, template = adapt(model, tokenizer), Shots(shots, labels), template or Template()
    if not shots or (rival is not None and not (rival := tuple(as_examples(rival)))):
        raise ValueError("Masked ICL needs at least one demonstration, and so does a rival.")
    if roles is not None:
        roles = tuple(sorted(set([roles] if isinstance(roles, str) else roles)))  # type: ignore[list-item]
        for role in roles:
            check_choice("roles", role, Role)
    if (roles is not None and not rival) or (rival and rest != "hidden"):
        raise ValueError("roles= is for a swap, which needs rival=, and rest= is for no rival.")
    check_can_mask(adapter, swaps=bool(rival))
    if rival:
        masking = Masking(rival=tuple(rival), roles=roles, is_rotary=adapter.is_rotary)
    else:
        masking = Masking(find_sinks(adapter, template, shots))
    return masked_as(masking, adapter, shots, mask, rest, template, store)


def masked_as(
    masking: Masking,
    adapter: Adapter,
    shots: Shots,
    mask: Heads,
    rest: Rest,
    template: Template,
    store: StoreOption,
) -> MaskedICL:
    check_choice("rest", rest, Rest)
    check_values(gates := as_mask(mask, adapter.n_layers, adapter.n_heads))
    question = Question(template, shots.labels, tuple(shots), masking)
    (prompt,), views = question.prompts(adapter.encoder(template), ["a"], [0])
    assert views is not None
    means = None
    if rest == "mean":
        means = Extractor(adapter, template, store).mean_effects(shots, bool(masking.sinks)).cpu()
    edits, found = (HeadMask(gates, means),), Fingerprint.of(adapter)
    return MaskedICL(edits, template, shots, found, masking=masking, _probe=(prompt, views[0]))
