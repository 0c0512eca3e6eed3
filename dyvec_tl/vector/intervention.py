"""``Intervention``: the one value that every method which edits activations returns."""

import dataclasses
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dyvec_tl.engine.answering import MIN_NEW_TOKENS, Answer, Question, answer_each
from dyvec_tl.files import StrPath
from dyvec_tl.interventions.applying import applying
from dyvec_tl.interventions.edits import Edit, Scalar, as_scalar, check_values
from dyvec_tl.interventions.positions import Positions
from dyvec_tl.interventions.segments import check_segments, widen
from dyvec_tl.models import Adapter, Model, adapt
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.options import Steer
from dyvec_tl.prompts import Template, in_groups
from dyvec_tl.sites import Site
from dyvec_tl.tasks.examples import Pairs, Shots
from dyvec_tl.vector import display, file, hub


class _NoSinglePartError(ValueError, AttributeError):
    """Both, so that ``hasattr`` works and the commands report it in one line."""


class _Part:
    """An attribute that an intervention reads from its edits."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, vector: "Intervention | None", owner: type) -> Any:
        if vector is None:  # So that DyVec's dataclass doesn't take it for a default.
            raise AttributeError(self.name)
        first, *others = (getattr(edit, self.name) for edit in vector.edits)
        if self.name == "mask" and others and vector.site:
            common = math.lcm(*(mask.shape[1] for mask in (first, *others)))
            return torch.stack([widen(mask.cpu(), common) for mask in (first, *others)]).amax(0)
        if not all(_same(first, other) for other in others):
            raise _NoSinglePartError(
                f"The intervention's {len(vector.edits)} edits differ in their {self.name}. Read "
                "each from its .edits, or take one site's with .at(site)."
            )
        if others and self.name in ("alpha", "beta"):
            raise _NoSinglePartError(f"A sum has no one {self.name}. Read each from its .edits.")
        return first


class Intervention:
    """Some edits to a model's activations, with the template and the labels to use them with.

    ``0.5 * a``, ``a + b``, ``a - b`` and ``-a`` are new interventions. The arithmetic is on
    displacements, so ``0 * a`` is the unsteered model. A sum has its left operand's template,
    labels and shots.

    One of a single edit also has that edit's ``site``, ``mask``, ``latents``, ``alpha``, ``beta``
    and ``steer``. In a sum, ``mask`` is each position's largest gate, and each of the others is
    there if the edits agree on it.

    Attributes:
        shots: The examples that it was made from, which carry its labels.
        settings: What its method chose, such as a layer.
    """

    edits: tuple[Edit, ...]
    template: Template
    shots: Shots
    fingerprint: Fingerprint
    settings: Mapping[str, Any]

    site: Any = _Part()
    mask: Any = _Part()
    latents: Any = _Part()
    alpha: Any = _Part()
    beta: Any = _Part()
    steer: Any = _Part()

    __array_ufunc__ = None  # So that a numpy number on the left leaves the product to us.

    def __init__(
        self,
        edits: Iterable[Edit],
        template: Template,
        shots: Shots,
        fingerprint: Fingerprint,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        vars(self).update(edits=tuple(edits), template=template, shots=shots)
        vars(self).update(fingerprint=fingerprint, settings=dict(settings or {}))
        if not self.edits:
            raise ValueError("An intervention needs at least one edit.")
        for edit in self.edits:
            shape = fingerprint.n_layers, fingerprint.width(edit.site)
            if edit.latents.shape != shape:
                raise ValueError(
                    f"The latents have shape {list(edit.latents.shape)}, but {fingerprint.name} "
                    f"needs [{shape[0]} layers, {shape[1]}] at the {edit.site!r} site."
                )

    @property
    def labels(self) -> tuple[str, ...] | None:
        """The task's labels, or ``None`` for open answers."""
        return self.shots.labels

    @property
    def shots_per_prompt(self) -> int | None:
        """The size of the groups that its shots were read in, if they were."""
        return None

    @property
    def prompt_shots(self) -> Shots:
        """The shots to give ICL: all of them, or the first group."""
        return Shots(in_groups(self.shots, self.shots_per_prompt)[0], self.labels)

    @property
    def segments(self) -> int:
        """How many segments each layer of the mask has."""
        return self.mask.shape[1]

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"{name} can't be set; replace() makes a new one.")

    def predict(
        self,
        model: Model,
        inputs: Iterable[str],
        *,
        max_new_tokens: int | None = None,
        tokenizer: Any = None,
    ) -> list[str]:
        """The likeliest label for each input, or its greedy answer up to the end of the line."""
        texts = [inputs] if isinstance(inputs, str) else list(inputs)
        if wrong := [text for text in texts if not isinstance(text, str)]:
            raise ValueError(f"Inputs must be strings, but one is {wrong[0]!r:.60}.")
        adapter = adapt(model, tokenizer)
        if max_new_tokens is None:
            encoder = adapter.encoder(self.template)
            lengths = [2 * len(encoder.answer(*shot)) for shot in self.shots]
            max_new_tokens = max([MIN_NEW_TOKENS, *lengths])
        return [answer.text for answer in self.answer(adapter, texts, max_new_tokens)]

    def answer(self, model: Model, inputs: Sequence[str], max_new_tokens: int) -> list[Answer]:
        """``predict``, with each answer's first token and label scores."""
        adapter, question = adapt(model), Question(self.template, self.labels)
        self.check(adapter)
        return answer_each(adapter, question, [self.edits], inputs, max_new_tokens)[0]

    @contextmanager
    def apply(
        self, model: Model, *, positions: Positions | None = None, steer: Steer | None = None
    ) -> Iterator[None]:
        """Edit every call to ``model`` inside the block.

        Each row is edited at its last real token, found from the call's ``attention_mask`` or its
        list of strings. Nested blocks compose in order: the inner edits what the outer has edited.

        Args:
            positions: Edit these of the prompt's tokens instead: a column, one for each row, a
                slice of each row's real tokens, or a boolean ``[batch, pos]`` mask.
            steer: Overrides the intervention's own.
        """
        adapter = adapt(model)
        with applying(adapter, [_edits_for(adapter, self, steer)], positions):
            yield

    def tokens(self, model: Model, text: str, *, tokenizer: Any = None) -> Int[Tensor, "1 pos"]:
        """The zero-shot prompt for ``text``."""
        adapter = adapt(model, tokenizer)
        return torch.tensor([adapter.encoder(self.template).prompt(text)], device=adapter.device)

    def replace(
        self,
        *,
        mask: Tensor | None = None,
        latents: Tensor | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        steer: Steer | None = None,
        template: Template | None = None,
    ) -> Self:
        """A copy with some parts changed. A sum can change only ``steer`` and ``template``."""
        given = {"mask": mask, "latents": latents, "alpha": alpha, "beta": beta}
        changes: dict[str, Any] = {name: new for name, new in given.items() if new is not None}
        if changes and len(self.edits) > 1:
            raise ValueError(
                f"A sum of {len(self.edits)} edits has no one {min(changes)} to replace. Replace "
                "it in the parts before adding them, or use gated() or with_edits()."
            )
        changes |= {
            name: torch.as_tensor(changes[name]) for name in changes.keys() & {"mask", "latents"}
        }
        check_values(changes.get("mask"), changes.get("latents"))
        changes |= {} if steer is None else {"steer": steer}
        edits = [dataclasses.replace(edit, **changes) for edit in self.edits]
        return self._copy(edits, template=template or self.template)

    def with_edits(self, edits: Iterable[Edit]) -> "Intervention":
        """Other edits, for the same model, template, labels and shots."""
        return Intervention(edits, self.template, self.shots, self.fingerprint)

    def gated(self, gates: Float[Tensor, "layer segment"]) -> "Intervention":
        """Each position's displacement times its gate. Gradients reach ``gates``."""
        if gates.ndim != 2 or len(gates) != self.fingerprint.n_layers:
            raise ValueError(f"The gates have shape {list(gates.shape)}, not [layer, segment].")
        edits = []
        for edit in self.edits:
            check_segments(edit.latents.shape[1], gates.shape[1])
            common = math.lcm(edit.mask.shape[1], gates.shape[1])
            mask = widen(edit.mask.to(gates.device), common) * widen(gates, common)
            edits.append(dataclasses.replace(edit, mask=mask))
        return self.with_edits(edits)

    def at(self, site: Site) -> "Intervention":
        """Only its edits at one site."""
        if not (edits := [edit for edit in self.edits if edit.site == site]):
            raise ValueError(f"The intervention has no edit at {site!r}.")
        return self if len(edits) == len(self.edits) else self.with_edits(edits)

    def check(self, model: Model) -> None:
        """Raise, with the reason, unless ``model`` is the one that it was made for."""
        Fingerprint.of(adapt(model)).require(self.fingerprint, chat=self.template.chat)

    def rebind(self, model: Model, *, tokenizer: Any = None) -> Self:
        """The same edits, accepted by a model that they weren't made for, such as a fine-tune."""
        return self._copy(self.edits, fingerprint=Fingerprint.of(adapt(model, tokenizer)))

    def save(self, path: StrPath) -> None:
        """Write one safetensors file. If that fails, a file already at ``path`` is kept."""
        file.write(path, self._described(), self.edits, getattr(self, "probs", None))

    def push_to_hub(
        self, repo: str, *, private: bool | None = None, token: str | None = None
    ) -> str:
        """Upload the file and a model card, which both hold the shots. Returns the commit's URL."""

        def card(repo: str) -> str:
            example = self.shots[0].input if self.shots else "an input"
            usage = [f"vector = dv.load_vector({repo!r})", f"vector.predict(model, [{example!r}])"]
            opening = (
                "# A DyVec vector\n\nInjected into its frozen model, this vector stands in for"
            )
            page = hub.card(f"{opening} a few-shot prompt", self.fingerprint, self.summary(), usage)
            shots = [json.dumps(shot, ensure_ascii=False) for shot in self.shots]
            return page + (
                hub.section("The examples that it was fitted on", shots) if shots else ""
            )

        return hub.push(self.save, hub.VECTOR_FILE, card, repo, private, token)

    def __mul__(self, strength: Scalar) -> "Intervention":
        if not isinstance(strength, Real | Tensor):
            return NotImplemented
        strength = as_scalar("strength", strength)
        if isinstance(strength, float) and strength == 1:
            return self
        return self.with_edits(edit.scaled(strength) for edit in self.edits)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Intervention":
        return self * (1 / divisor)

    def __neg__(self) -> "Intervention":
        return self * -1

    def __add__(self, other: "Intervention") -> "Intervention":
        if not isinstance(other, Intervention):
            return NotImplemented
        if reason := self.fingerprint.mismatch(other.fingerprint):
            raise ValueError(
                f"These interventions are for different models, {self.fingerprint.name} and "
                f"{other.fingerprint.name}: {reason}. To add them all the same, rebind one."
            )
        return self.with_edits(self.edits + other.edits)

    def __radd__(self, other: int) -> "Intervention":
        """So that ``sum`` works."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __sub__(self, other: "Intervention") -> "Intervention":
        return self + -other if isinstance(other, Intervention) else NotImplemented

    def __eq__(self, other: object) -> bool:
        """The same edits, in any order, for the same model, template and labels."""
        if not isinstance(other, Intervention):
            return NotImplemented
        both = self.edits + other.edits
        mine, theirs = (
            (Counter(map(both.index, one.edits)), one.template, one.labels, one.fingerprint)
            for one in (self, other)
        )
        return mine == theirs

    def __hash__(self) -> int:
        return hash((self.template, self.labels, len(self.edits)))

    def __repr__(self) -> str:
        facts = ", ".join(f"{name}: {value}" for name, value in self.summary().items())
        return f"{type(self).__name__}({facts})"

    def summary(self) -> dict[str, str]:
        """Its main facts, as text."""
        facts = display.describe_edits(self.edits, self.fingerprint)
        facts |= {name: str(value) for name, value in self.settings.items() if name not in facts}
        labels = ", ".join(self.labels) if self.labels else "none (open answers)"
        return facts | {"shots": str(len(self.shots)), "labels": labels}

    def _repr_html_(self) -> str:
        masks = {site: self.at(site).mask for site in dict.fromkeys(e.site for e in self.edits)}
        return display.to_html(masks, self.fingerprint, self.summary())

    def _described(self, fit: dict[str, Any] | None = None) -> file.Settings:
        """All but its tensors, as its file holds them."""
        edits = [file.describe_edit(edit) for edit in self.edits]
        parts: dict[str, Any] = vars(self) | {"edits": edits, "labels": self.labels, "fit": fit}
        return file.Settings(**parts)

    def _copy(self, edits: Iterable[Edit], **changes: Any) -> Self:
        names = ("template", "shots", "fingerprint", "settings")
        kept: dict[str, Any] = {name: vars(self)[name] for name in names}
        return type(self)(edits, **kept | changes)


def intervention(
    model: Model,
    site: Site = "sar",
    mask: Float[Tensor, "layer segment"] | None = None,
    latents: Float[Tensor, "layer d"] | None = None,
    alpha: Scalar = 0,
    beta: Scalar = 1,
    *,
    steer: Steer = "prompt",
    template: Template | None = None,
    labels: Sequence[str] | None = None,
    shots: Pairs = (),
    tokenizer: Any = None,
) -> Intervention:
    """An intervention of one edit, made by hand. Under ``apply``, gradients reach its tensors.

    Args:
        mask: Gates between 0 and 1. The default is every layer, whole.
        latents: The default is zeros, which with ``alpha=0`` ablates the mask's positions.
        labels: Makes it a classifier, for ``predict`` and ``evaluate``.
        shots: The examples that it stands for, which ``compare`` fits its baselines on.
    """
    adapter = adapt(model, tokenizer)
    shape = adapter.n_layers, adapter.width(site)
    mask = torch.ones(shape[0], 1) if mask is None else torch.as_tensor(mask)
    latents = torch.zeros(shape) if latents is None else torch.as_tensor(latents)
    check_values(mask, latents)
    # A float32 tensor stays the same object, so an optimiser's steps on it are followed.
    mask, latents = (part if part.requires_grad else part.float() for part in (mask, latents))
    edit = Edit(site, mask, latents, alpha, beta, steer)
    return Intervention(
        [edit], template or Template(), Shots(shots, labels), Fingerprint.of(adapter)
    )


@contextmanager
def apply_each(
    model: Model,
    interventions: Sequence[Intervention | None],
    *,
    positions: Positions | None = None,
    steer: Steer | None = None,
) -> Iterator[None]:
    """``apply``, with another intervention for each row of the batch. ``None`` is unsteered."""
    adapter, given = adapt(model), list(interventions)
    if not given or not all(one is None or isinstance(one, Intervention) for one in given):
        raise ValueError("apply_each takes a list with an intervention, or None, for each row.")
    found = Fingerprint.of(adapter, with_tokenizer=hasattr(adapter.model, "tokenizer"))
    samples = [() if one is None else _edits_for(adapter, one, steer, found) for one in given]
    with applying(adapter, samples, positions, by_row=True):
        yield


def _edits_for(
    adapter: Adapter, given: Intervention, steer: Steer | None, found: Fingerprint | None = None
) -> tuple[Edit, ...]:
    # A plain model is given tokens, so no tokenizer is loaded for it.
    found = found or Fingerprint.of(adapter, with_tokenizer=hasattr(adapter.model, "tokenizer"))
    found.require(given.fingerprint, chat=given.template.chat)
    return tuple(dataclasses.replace(e, steer=steer) if steer else e for e in given.edits)


def _same(one: Any, other: Any) -> bool:
    return torch.equal(one.cpu(), other.cpu()) if isinstance(one, Tensor) else bool(one == other)
