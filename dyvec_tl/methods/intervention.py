"""``Intervention``: the one value that every method which edits activations returns."""

import dataclasses
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor

from dyvec_tl.edits.applying import applying
from dyvec_tl.edits.calls import Positions
from dyvec_tl.edits.edit import Edit, Scalar, as_scalar, check_values, widen
from dyvec_tl.edits.parts import Steer
from dyvec_tl.files import StrPath, without_folders
from dyvec_tl.methods import display, hub, vector_file
from dyvec_tl.methods.steering import Steering
from dyvec_tl.models import Model, adapt
from dyvec_tl.models.heads import Heads
from dyvec_tl.models.sites import Site
from dyvec_tl.prompts import Template


class _NoSinglePartError(ValueError, AttributeError):
    """Both, so that ``hasattr`` works and the commands report it in one line."""


class _Part:
    """An attribute that an intervention reads from its edits."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, vector: "Intervention | None", owner: type) -> Any:
        if vector is None:
            return self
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


@dataclass(frozen=True, eq=False, repr=False)
class Intervention(Steering):
    """Some edits to a model's activations, with the template and the labels to use them with.

    ``0.5 * a``, ``a + b``, ``a - b`` and ``-a`` are new interventions. The arithmetic is on
    displacements, so ``0 * a`` is the unsteered model. A sum has its left operand's template,
    labels and shots.

    One of a single edit also has that edit's ``site``, ``mask``, ``latents``, ``answer_latents``,
    ``alpha``, ``beta`` and ``steer``. In a sum, ``mask`` is each position's largest gate, and each
    of the others is there if the edits agree on it.

    Attributes:
        edits: The edits, whose displacements are added up.
        effects: ``None``, since only a fitted ``DyVec`` has them.
        shots: The examples that the intervention was made from. They carry its labels.
        fingerprint: Identifies the model that the intervention is for.
        settings: What the method that made it chose, such as a layer.
        origin: What the intervention was trained on, so that ``evaluate`` can warn of a leak.
    """

    edits: tuple[Edit, ...]

    site = _Part()
    mask = _Part()
    latents = _Part()
    answer_latents = _Part()
    alpha = _Part()
    beta = _Part()
    steer = _Part()

    __array_ufunc__ = None  # So that a numpy number on the left leaves the product to us.

    def __post_init__(self) -> None:
        super().__post_init__()
        fingerprint = self.fingerprint
        if not self.edits:
            raise ValueError("An intervention needs at least one edit.")
        for edit in self.edits:
            shape = fingerprint.n_layers, fingerprint.width(edit.site)
            if edit.latents.shape != shape:
                raise ValueError(
                    f"The latents have shape {list(edit.latents.shape)}, but {fingerprint.name} "
                    f"needs [{shape[0]} layers, {shape[1]}] at the {edit.site!r} site."
                )

    @contextmanager
    def apply(
        self, model: Model, *, positions: Positions | None = None, steer: Steer | None = None
    ) -> Iterator[None]:
        """Edit every call to ``model`` inside the block.

        Each row is edited at its last real token, found from the call's ``attention_mask`` or its
        list of strings. Nested blocks compose in order: the inner edits what the outer has edited.

        Args:
            positions: Other tokens of the prompt to edit: a column, a column for each row, a slice
                of each row's real tokens, or a boolean ``[batch, pos]`` tensor. The tokens after
                the last chosen one count as the answer.
            steer: Overrides the intervention's own ``steer``.
        """
        self._check_loosely(adapter := adapt(model))
        with applying(adapter, [self._steering(steer)], positions):
            yield

    def replace(
        self,
        *,
        mask: Tensor | Heads | None = None,
        latents: Tensor | None = None,
        answer_latents: Tensor | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        steer: Steer | None = None,
        template: Template | None = None,
    ) -> Self:
        """Return a copy with some parts changed. A sum can change only ``steer`` and ``template``.

        Args:
            mask: New gates between 0 and 1 or, at the ``"aha"`` site, a list of heads.
            latents: New latents for the prompt's last token.
            answer_latents: New latents for the generated tokens.
            alpha: A new weight for the original activation.
            beta: A new weight for the latents.
            steer: ``"prompt"``, ``"answer"`` or ``"all"``.
        """
        given = {"mask": mask, "latents": latents, "alpha": alpha, "beta": beta}
        given["answer_latents"] = answer_latents
        changes: dict[str, Any] = {name: new for name, new in given.items() if new is not None}
        if changes and len(self.edits) > 1:
            raise ValueError(
                f"A sum of {len(self.edits)} edits has no one {min(changes)} to replace. Replace "
                "it in the parts before adding them, or use gated() or with_edits()."
            )
        for name in changes.keys() - {"alpha", "beta"}:
            changes[name] = (self._as_mask if name == "mask" else torch.as_tensor)(changes[name])
        check_values(*map(changes.get, ("mask", "latents", "answer_latents")))
        if answer_latents is not None and self.steer == "prompt":
            changes["steer"] = "all"
        changes |= {} if steer is None else {"steer": steer}
        edits = [dataclasses.replace(edit, **changes) for edit in self.edits]
        return self._copy(edits, template=self.template if template is None else template)

    def with_edits(self, edits: Iterable[Edit]) -> "Intervention":
        """Return an intervention with other ``edits``, and the same template, labels and shots."""
        return Intervention(
            tuple(edits), self.template, self.shots, self.fingerprint, {}, self.origin
        )

    def at(self, site: Site) -> "Intervention":
        """Return an intervention with only the edits at one site."""
        if not (edits := [edit for edit in self.edits if edit.site == site]):
            raise ValueError(f"The intervention has no edit at {site!r}.")
        return self if len(edits) == len(self.edits) else self.with_edits(edits)

    def save(self, path: StrPath) -> None:
        """Write one safetensors file. If that fails, a file already at ``path`` is kept."""
        vector_file.write(path, self)

    def push_to_hub(
        self, repo: str, *, private: bool | None = None, token: str | None = None
    ) -> str:
        """Upload the file and a model card, which both hold the shots. Return the commit's URL.

        Args:
            repo: The repository's id on the Hugging Face hub.
            private: Only ``False`` publishes. Otherwise a new repository is private, and an
                existing public one is refused.
            token: A hub token. The default is the one that you are logged in with.
        """
        tasks = tuple(map(without_folders, self.origin.tasks))
        origin = dataclasses.replace(self.origin, tasks=tasks)
        sent = dataclasses.replace(self, fingerprint=self.fingerprint.public, origin=origin)

        def card(repo: str) -> str:
            example = self.shots[0].input if self.shots else "an input"
            usage = [f"vector = dv.load_vector({repo!r})", f"vector.predict(model, [{example!r}])"]
            page = hub.card(sent.fingerprint, sent.summary(), usage)
            shots = [json.dumps(shot, ensure_ascii=False) for shot in self.shots]
            return page + (
                hub.section("The examples that it was fitted on", shots) if shots else ""
            )

        return hub.push(sent.save, card, repo, private, token)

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
        origin = self.origin.having_seen((text for text, _ in other.shots), other.origin)
        return dataclasses.replace(self.with_edits(self.edits + other.edits), origin=origin)

    def __radd__(self, other: int) -> "Intervention":
        """So that ``sum`` works."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __sub__(self, other: "Intervention") -> "Intervention":
        return self + -other if isinstance(other, Intervention) else NotImplemented

    def summary(self) -> dict[str, str]:
        """Return the intervention's main facts, as text."""
        facts = display.describe_edits(self.edits, self.fingerprint)
        facts |= {name: str(value) for name, value in self.settings.items() if name not in facts}
        labels = ", ".join(self.labels) if self.labels else "none (open answers)"
        return facts | {"shots": str(len(self.shots)), "labels": labels}

    def _steering(self, steer: Steer | None) -> list[Edit]:
        return [dataclasses.replace(edit, steer=steer) if steer else edit for edit in self.edits]


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return torch.equal(one.cpu(), other.cpu())
    return type(one) is type(other) and bool(one == other)
