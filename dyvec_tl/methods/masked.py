"""Masked ICL, or a *swap*: some heads read one prompt, and all the others read a rival prompt."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.checks import check_choice
from dyvec_tl.edits.batch import EditBatch
from dyvec_tl.edits.edit import HeadMask, check_values
from dyvec_tl.engine.backend import Node
from dyvec_tl.engine.core import Engine
from dyvec_tl.engine.self_check import check_can_mask
from dyvec_tl.errors import NotApplicableError
from dyvec_tl.methods import display
from dyvec_tl.methods.origin import Origin
from dyvec_tl.methods.steering import Steering
from dyvec_tl.models import Model, adapt
from dyvec_tl.models.caching import caching
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.models.heads import Heads, as_mask
from dyvec_tl.models.sites import Site
from dyvec_tl.prompts import Template
from dyvec_tl.prompts.question import Masking, Question, Role
from dyvec_tl.prompts.template import as_template
from dyvec_tl.tasks.examples import Pairs, Shots, as_examples


@dataclass(frozen=True, eq=False, repr=False)
class MaskedICL(Steering):
    """A swap, in which only the chosen heads read the task's prompt. See ``masked_icl``.

    Attributes:
        mask: Each head's gate. 1 reads the task's prompt, and 0 reads the rival's.
        shots: The task's demonstrations, if it has any.
        probs: The ranking of all the heads, if the swap comes from a circuit.
        masking: The ``rival``'s demonstrations and ``template``, and any ``roles``.
    """

    probs: Float[Tensor, "layer head"] | None = None
    masking: Masking = field(kw_only=True)

    site = HeadMask.site
    mask = property(lambda self: self.edits[0].mask)

    def __post_init__(self) -> None:
        super().__post_init__()
        shape = [self.fingerprint.n_layers, self.fingerprint.n_heads]
        if list(self.mask.shape) != shape:
            raise ValueError(
                f"The mask has shape {list(self.mask.shape)}, but needs a gate for each head of "
                f"each layer: {shape}."
            )

    @property
    def question(self) -> Question:
        """All that decides its prompts.

        With learned positions the query follows the prefix that most heads read. So a mask of ones
        and a mask of zeros are each exactly the model's own run of one prompt.
        """
        masking = self.masking
        if masking.query_follows != "both" and self.mask.detach().float().mean() < 0.5:
            masking = masking._replace(query_follows="rival")
        return Question(self.template, self.labels, tuple(self.shots), masking)

    def run_with_cache(
        self, model: Model, text: str, *, tokenizer: Any = None
    ) -> tuple[Float[Tensor, "1 pos vocab"], Any]:
        """Run the swap on the input ``text``, and return the query's logits and activations.

        The query is all that follows the two prefixes. The cache has TransformerLens's hook names,
        of which a plain Hugging Face model gives only those of the four sites. The keys of an
        attention pattern are the rival's prefix, then the task's, and then the query.
        """
        if not isinstance(text, str):
            raise ValueError(f"run_with_cache takes one input as a string, not {text!r:.60}.")
        self.check(adapter := adapt(model, tokenizer))
        prompts, views = self.question.prompts(adapter.encoder(self.template), [text], [0])
        assert views is not None
        query = [Node(0, (), back) for back in reversed(range(len(prompts[0]) - views[0].stop))]
        backend = Engine(adapter, prompts, views=views).prepare([0])
        if backend.name == "fused":  # It runs none of the model's hooks.
            backend = Engine(adapter, prompts, backend="cached", views=views).prepare([0])
        if backend.name != "cached":
            raise NotApplicableError(
                "run_with_cache runs the query apart from its prefixes, which this model, an open "
                "apply block or a hook that counts positions rules out. Take those off, or use "
                "predict or dv.Scorer, which can run whole prompts."
            )
        backend = backend.with_nodes(query)
        with torch.no_grad(), caching(adapter) as cache:
            logits = backend.predict(EditBatch.of([self.edits], adapter.device)).logits
        return logits, cache

    def apply(self, model: Model, **options: Any) -> NoReturn:
        """Refuse, since a call to ``model`` holds one prompt, whatever the ``options``."""
        raise NotApplicableError(
            "A swap can't be applied to your own calls: it needs two prompts, and a call holds "
            "one. Use run_with_cache, predict, dv.evaluate or dv.Scorer, which all run your hooks. "
            "Scorer also passes gradients."
        )

    def replace(self, *, mask: Heads) -> Self:
        """Return a copy with another ``mask``. The model isn't run again."""
        check_values(gates := self._as_mask(mask))
        return self.with_edits([HeadMask(gates)])

    def with_edits(self, edits: Iterable[Any]) -> Self:
        """Return a copy whose ``edits`` are these. A swap has exactly one."""
        return dataclasses.replace(self, edits=tuple(edits), probs=None)

    def at(self, site: Site) -> Self:
        """Return the swap itself, whose only site is ``"aha"``."""
        if site != self.site:
            raise ValueError(f"A swap has no edit at {site!r}.")
        return self

    def summary(self) -> dict[str, str]:
        """Return the swap's main facts, as text."""
        rival, template, roles, _ = self.masking
        return {
            "model": display.model_name(self.fingerprint),
            "chosen heads": display.describe_mask(self.mask, self.site, self.fingerprint),
            "they read": _describe(self.template, len(self.shots)),
            **({} if roles is None else {"roles": ", ".join(roles)}),
            "the others read": _describe(template, len(rival)),
            "labels": ", ".join(self.labels) if self.labels else "none (open answers)",
        }


def masked_icl(
    model: Model,
    shots: Pairs,
    mask: Heads,
    *,
    rival: Pairs | Template | None = None,
    rival_template: Template | None = None,
    roles: Iterable[Role] | None = None,
    labels: Sequence[str] | None = None,
    template: Template | None = None,
    tokenizer: Any = None,
) -> MaskedICL:
    """Make a swap, in which the chosen heads read one prompt and all the others read a rival's.

    At each token of the query and its answer, a head gives ``other + gate * (full - other)``.
    ``full`` is its output on the task's prefix, and ``other`` is its output on the rival's. Each
    prefix runs by itself, so a mask of ones is exactly the task's prompt and zeros are the rival's.

    Args:
        shots: The task's demonstrations. There may be none, if the two templates differ.
        mask: A gate from 0 to 1 for each head, or the chosen heads, as names such as ``"L5H1"`` or
            as ``(layer, head)`` pairs. In ``Scorer``, gradients reach a tensor.
        rival: What the other heads read: another task's demonstrations, or another ``Template``
            with the same shots. A swap always needs one.
        rival_template: The template of a rival's own demonstrations, if that differs too.
        roles: A chosen head takes only these tokens from the task's prefix, and the rest from the
            rival's: any of ``"input"``, ``"answer"`` and ``"format"``.
        labels: Makes plain pairs a classification task.
    """
    if rival is None:
        raise ValueError(
            "masked_icl needs rival=, a prompt for the other heads to read. Heads that read "
            "nothing are in a state that the model never meets, so a fall in accuracy would be "
            "mere damage. Pass other demonstrations or another template, or use interp.circuit."
        )
    adapter, shots, template = adapt(model, tokenizer), Shots(shots, labels), as_template(template)
    if isinstance(rival, str):
        raise ValueError("rival= takes demonstrations, or a dv.Template(instruction=...).")
    if isinstance(rival, Template):
        if rival_template is not None:
            raise ValueError("The rival is a template already, so leave rival_template= out.")
        shown, rival_template = tuple(shots), rival
    else:
        shown = tuple(as_examples(rival))
    if rival_template is None and not (shots and shown):
        raise ValueError(
            "With one template, the task and its rival each need at least one demonstration."
        )
    check_values(gates := as_mask(mask, adapter.n_layers, adapter.n_heads))
    check_can_mask(adapter)
    follows: Any = "both" if adapter.is_rotary else "task"
    masking = Masking(shown, as_template(rival_template or template), _checked(roles), follows)
    origin, found = Origin().having_seen(text for text, _ in shown), Fingerprint.of(adapter)
    swap = MaskedICL((HeadMask(gates),), template, shots, found, origin=origin, masking=masking)
    swap.question.prompts(adapter.encoder(template), ["a"], [0])  # It refuses what can't be run.
    return swap


def _checked(roles: Iterable[Role] | None) -> tuple[Role, ...] | None:
    if roles is None:
        return None
    named: list[Any] = [roles] if isinstance(roles, str) else list(roles)
    for role in named:
        check_choice("roles", role, Role)
    return tuple(sorted(set(named)))


def _describe(template: Template, shots: int) -> str:
    instruction = f"{template.instruction!r:.60} and " if template.instruction else ""
    return f"{instruction}{shots} demonstrations"
