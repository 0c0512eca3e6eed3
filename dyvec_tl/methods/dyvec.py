"""``DyVec``: an intervention of one edit, with the record of its fit."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.edits.edit import Edit, check_values
from dyvec_tl.engine.store import ModelStore, StoreOption
from dyvec_tl.files import StrPath
from dyvec_tl.methods import container, file, hub
from dyvec_tl.methods.intervention import Intervention
from dyvec_tl.methods.latents import Reader
from dyvec_tl.methods.origin import Origin
from dyvec_tl.models import Model, adapt
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.models.sites import Site
from dyvec_tl.prompts import Template
from dyvec_tl.search.base import Curve
from dyvec_tl.search.config import FitConfig
from dyvec_tl.search.options import Steer
from dyvec_tl.tasks.examples import Pairs, Shots


@dataclass(frozen=True, eq=False, repr=False)
class DyVec(Intervention):
    """A fitted vector: latents, where and how to inject them (Eq. 8 and 9), and the fit's record.

    Attributes:
        latents: The mean latent of each layer (Eq. 6), unsegmented.
        mask: How much of each segment is injected: 0 or 1, or between them for soft gates.
        probs: The search's final probability for each position, before rounding to the mask.
        alpha: The weight of the original activation at an injected position.
        beta: The weight of the latent at an injected position.
        steer: Which tokens are edited: ``"prompt"``, ``"answer"`` or ``"all"``.
        fingerprint: Identifies the model that the vector was fitted on.
        search: The search's name and settings, and what it chose.
        history: The loss and the mask's size at each step, for each strategy that was tried.
        fit_seconds: The time that the fit took.
        config: The fit's settings. ``fit(model, vector.shots, config=vector.config)`` repeats it. A
            vector from a version 1 file, or straight from a shared map, has none.
        answer_latents: What is injected at each generated token, if the fit read any.
        origin: Hashes of the training inputs and the names of any map's tasks, to warn of leaks.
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
    config: FitConfig | None = None
    answer_latents: Float[Tensor, "layer d"] | None = field(default_factory=lambda: None)
    origin: Origin = field(default_factory=Origin)

    def __post_init__(self) -> None:
        given = vars(self)
        for name in ("latents", "mask", "probs", "answer_latents"):
            if given[name] is not None:
                given[name] = (
                    torch.as_tensor(given[name]).detach().to("cpu", torch.float32, copy=True)
                )
        given.update(alpha=float(self.alpha), beta=float(self.beta))
        # The edit alone keeps its parts, and they are read from it as in any intervention.
        edit = Edit(**{part.name: given.pop(part.name) for part in dataclasses.fields(Edit)})
        check_values(*edit.tensors.values())
        hashes, tasks = self.search.get("input_hashes", "").split(), self.search.get("tasks", ())
        origin = self.origin | Origin(tuple(hashes), tuple(tasks))
        super().__init__([edit], self.template, self.shots, self.fingerprint, origin=origin)
        if self.probs.shape != self.mask.shape:
            raise ValueError(f"The probs have shape {list(self.probs.shape)}, unlike the mask.")

    @property
    def shots_per_prompt(self) -> int | None:
        """The size of the groups that its shots were read in, if they were."""
        return self.config.shots_per_prompt if self.config else None

    @property
    def read_shots(self) -> Shots:
        """The shots that the latents were read from, which leaves out any that the fit held out."""
        held = set(self.search.get("held_out_shots", ()))
        return Shots([shot for n, shot in enumerate(self.shots) if n not in held], self.labels)

    def transfer(
        self, model: Model, shots: Pairs, *, store: StoreOption = True, tokenizer: Any = None
    ) -> Self:
        """Keep the mask and the strategy, and take the latents from other examples (Eq. 10)."""
        adapter = adapt(model, tokenizer)
        self.check(adapter)
        others = Shots(shots, None if isinstance(shots, Shots) else self.labels)
        reader = Reader(adapter, self.template, ModelStore(store, adapter))
        has_answers = self.answer_latents is not None
        latents = reader.rotations(others, self.site, self.shots_per_prompt, has_answers).mean(0)
        changes: dict[str, Any] = dict(zip(("latents", "answer_latents"), latents, strict=False))
        changes["origin"] = self.origin | Origin.of(text for text, _ in self.shots)
        return dataclasses.replace(self._edited("held_out_shots"), shots=others, **changes)

    def summary(self) -> dict[str, str]:
        """Return the vector's main facts, as text."""
        facts = super().summary() | {"search": f"{self.search.get('name')}, seed {self.seed}"}
        facts |= self.config.summary() if self.config else {}
        if self.search.get("edited"):
            facts["edited"] = "It was changed after its fit, which the search's settings describe."
        if more := self.search.get("more_data"):
            facts["more data"] = f"{more['train']} rows, {more['unlabelled']} unlabelled inputs"
        if held_out := self.search.get("held_out"):
            facts["held out"] = describe_held_out(held_out)
        return facts

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DyVec):
            return super().__eq__(other)
        mine, theirs = ((v.shots, v._edited().search, v.seed, v.history) for v in (self, other))
        return super().__eq__(other) and torch.equal(self.probs, other.probs) and mine == theirs

    __hash__ = Intervention.__hash__

    def _described(self, fit: dict[str, Any] | None = None) -> file.Settings:
        return super()._described(vars(self) | {"config": self.config and self.config.to_dict()})

    def _copy(self, edits: Iterable[Edit], **changes: Any) -> Self:
        """A mask of another shape is its own ``probs``."""
        (edit,) = edits
        probs = self.probs if edit.mask.shape == self.mask.shape else edit.mask
        is_same = edit == self.edits[0] and all(getattr(self, k) == v for k, v in changes.items())
        return dataclasses.replace(
            self if is_same else self._edited(), **vars(edit), probs=probs, **changes
        )

    def _edited(self, *outdated: str) -> Self:
        """Without the search's results, which were those of the vector as it was fitted."""
        dropped = {"held_out", "score", "chosen_step", *outdated}
        record = {name: value for name, value in self.search.items() if name not in dropped}
        record["edited"] = True
        return dataclasses.replace(self, search=record)


def load_vector(source: StrPath, *, revision: str | None = None) -> Intervention:
    """Load a saved intervention. One that ``fit`` made is a ``DyVec``.

    Args:
        source: A file, or the id of a repository on the Hugging Face hub.
        revision: A branch, a tag or a commit of the hub's repository.
    """
    return read_vector(source, revision)[0]


def read_vector(source: StrPath, revision: str | None = None) -> tuple[Intervention, int]:
    """The intervention, and the version of its file."""
    path = hub.locate(source, hub.VECTOR_FILE, revision)
    contents = container.read(path, container.VECTOR, range(1, file.FORMAT_VERSION + 1))
    with container.naming_damage(path):
        stored, edits = file.parse(contents)
        context: dict[str, Any] = {"template": stored.template, "fingerprint": stored.fingerprint}
        context |= {"shots": Shots(stored.shots, stored.labels), "origin": stored.origin}
        if stored.fit is None:
            return Intervention(edits, **context, settings=stored.settings), contents.version
        (edit,) = edits
        record: dict[str, Any] = dict(stored.fit, probs=contents.tensors["probs"])
        record["config"] = stored.fit.config and FitConfig.from_dict(stored.fit.config)
        return DyVec(**vars(edit), **context, **record), contents.version


def describe_held_out(found: dict[str, Any]) -> str:
    rows, accuracy = found["rows"], found["accuracy"]
    if found["labelled"]:
        return f"{accuracy:.0%} against ICL's {found['icl_accuracy']:.0%}, on {rows} held-out rows"
    whose = "queries that the model itself wrote" if found.get("model_written") else "queries"
    return f"it gives ICL's answer to {round(accuracy * rows)} of {rows} held-out {whose}"
