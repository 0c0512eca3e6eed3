"""``DyVec``: an intervention of one edit, with the record of its fit."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.edits.edit import Edit, check_values
from dyvec_tl.engine.store import StoreOption
from dyvec_tl.files import StrPath
from dyvec_tl.methods import container, display, hub, vector_file
from dyvec_tl.methods.intervention import Intervention
from dyvec_tl.methods.latents import Extractor, mean_latents
from dyvec_tl.models import Model, adapt
from dyvec_tl.search.base import Curve
from dyvec_tl.search.config import FitConfig
from dyvec_tl.tasks.examples import Pairs, Shots

_RESULTS = ("held_out", "score", "chosen_step")


@dataclass(frozen=True, eq=False)
class FitRecord:
    """How a vector was found. A ``DyVec`` has each field as an attribute, and describes it."""

    probs: Float[Tensor, "layer segment"]
    search: dict[str, Any] = field(default_factory=dict)
    history: tuple[Curve, ...] = ()
    fit_seconds: float | None = None
    config: FitConfig | None = None
    effects: Float[Tensor, "layer segment"] | None = None

    def edited(self) -> Self:
        """Without the search's results, which were those of the vector as it was fitted."""
        kept = {name: value for name, value in self.search.items() if name not in _RESULTS}
        return dataclasses.replace(self, search=kept | {"edited": True}, effects=None)


@dataclass(frozen=True, eq=False, repr=False)
class DyVec(Intervention):
    """A fitted vector: latents, where and how to inject them (Eq. 8 and 9), and the fit's record.

    Attributes:
        effects: ``[layer, segment]``. Each position's share of the fall in the shots'
            cross-entropy, in nats, by integrated gradients. It is ``None`` if the model gave no
            gradients, if the vector was edited after its fit, or if its file is from before 0.5.
        probs: The search's final probability for each position, before rounding to the mask.
        search: The search's name, and what it chose.
        history: The loss and the mask's size at each step, for each strategy that was tried.
        fit_seconds: The time that the fit took.
        config: The fit's settings. ``fit(model, vector.shots, config=vector.config)`` repeats it. A
            vector from a version 1 file, or straight from a shared map, has none.
    """

    fit: FitRecord = field(kw_only=True)

    effects = property(attrgetter("fit.effects"))
    probs = property(attrgetter("fit.probs"))
    search = property(attrgetter("fit.search"))
    history = property(attrgetter("fit.history"))
    fit_seconds = property(attrgetter("fit.fit_seconds"))
    config = property(attrgetter("fit.config"))

    def __post_init__(self) -> None:
        """A fitted vector keeps float32 copies on the CPU, outside any graph of gradients."""
        (edit,) = self.edits
        copies: dict[str, Any] = {"alpha": float(edit.alpha), "beta": float(edit.beta)}
        for name, tensor in edit.tensors.items():
            copies[name] = tensor.detach().to("cpu", torch.float32, copy=True)
        object.__setattr__(self, "edits", (dataclasses.replace(edit, **copies),))
        super().__post_init__()
        check_values(*self.edits[0].tensors.values())
        for name, values in {"probs": self.probs, "effects": self.effects}.items():
            if values is not None and values.shape != self.mask.shape:
                raise ValueError(f"The {name} have shape {list(values.shape)}, unlike the mask.")

    def transfer(
        self, model: Model, shots: Pairs, *, store: StoreOption = True, tokenizer: Any = None
    ) -> Self:
        """Keep the mask and the strategy, and take the latents from other examples (Eq. 10)."""
        self.check(adapter := adapt(model, tokenizer))
        others = Shots(shots, None if isinstance(shots, Shots) else self.labels)
        how = self.site, self.shots_per_prompt, self.answer_latents is not None
        latents = mean_latents(Extractor(adapter, self.template, store).rotated(others, *how))
        origin = self.origin.having_seen(text for text, _ in self.shots)
        edits = [self.edits[0].with_latents(latents)]
        return self._copy(edits, shots=others, origin=dataclasses.replace(origin, unread=()))

    def summary(self) -> dict[str, str]:
        """Return the vector's main facts, as text."""
        facts, search = super().summary(), [str(self.search.get("name"))]
        if self.config:
            settings = self.config.to_dict()
            search += (
                [f"{settings['search']['steps']} steps"] if "steps" in settings["search"] else []
            )
            search.append(f"{settings['objective']['loss']} loss")
        facts["search"] = ", ".join([*search, f"seed {self.seed}"])
        if self.effects is not None:
            facts["effects"] = display.describe_effects(self.effects, self.site, self.fingerprint)
        if self.search.get("edited"):
            facts["edited"] = "It was changed after its fit, which the search's settings describe."
        if (origin := self.origin).train or origin.unlabelled:
            counts = len(origin.train), len(origin.unlabelled)
            facts["more data"] = "{} rows, {} unlabelled inputs".format(*counts)
        if held_out := self.search.get("held_out"):
            facts["held out"] = describe_held_out(held_out)
        return facts

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DyVec):
            return super().__eq__(other)
        mine, theirs = ((v.shots, v.fit.edited().search, v.seed, v.history) for v in (self, other))
        return super().__eq__(other) and torch.equal(self.probs, other.probs) and mine == theirs

    __hash__ = Intervention.__hash__

    def _copy(self, edits: Iterable[Edit], **changes: Any) -> Self:
        (edit,) = edits
        is_same = edit == self.edits[0] and all(getattr(self, k) == v for k, v in changes.items())
        fit = self.fit if is_same else self.fit.edited()
        if edit.mask.shape != self.mask.shape:  # The search's probabilities don't fit this mask.
            fit = dataclasses.replace(fit, probs=edit.mask.detach().to("cpu", torch.float32))
        return super()._copy([edit], fit=fit, **changes)


def load_vector(source: StrPath, *, revision: str | None = None) -> Intervention:
    """Load a saved intervention. One that ``fit`` made is a ``DyVec``.

    Args:
        source: A file, or the id of a repository on the Hugging Face hub.
        revision: A branch, a tag or a commit of the hub's repository.
    """
    path = hub.locate(source, hub.VECTOR_FILE, revision)
    with container.opening(path, container.VECTOR) as (fields, tensors):
        stored = vector_file.Settings(**fields)
        edits, shots = vector_file.read_edits(stored, tensors), Shots(stored.shots, stored.labels)
        parts = edits, stored.template, shots, stored.fingerprint, stored.settings, stored.origin
        if (fit := stored.fit) is None:
            return Intervention(*parts)
        config = FitConfig.from_dict(fit.config) if fit.config else None
        probs, effects = tensors["probs"], tensors.get("effects")
        record = FitRecord(probs, fit.search, fit.history, fit.fit_seconds, config, effects)
        return DyVec(*parts, fit=record)


def describe_held_out(found: dict[str, Any]) -> str:
    rows, accuracy = found["rows"], found["accuracy"]
    if found["labelled"]:
        return f"{accuracy:.0%} against ICL's {found['icl_accuracy']:.0%}, on {rows} held-out rows"
    whose = "queries that the model itself wrote" if found.get("model_written") else "queries"
    text = f"it gives ICL's answer to {round(accuracy * rows)} of {rows} held-out {whose}"
    if copied := found.get("copied"):
        text += f", not counting {copied} where ICL only repeats the input"
    return text
