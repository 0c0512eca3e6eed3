"""``SharedMap``: one mask for many tasks, and its file."""

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from jaxtyping import Float
from pydantic import BaseModel, ConfigDict, create_model
from torch import Tensor

from dyvec_tl.checks import check_choice
from dyvec_tl.edits.edit import Edit
from dyvec_tl.edits.parts import Steer
from dyvec_tl.edits.segments import count_positions
from dyvec_tl.engine.store import StoreOption
from dyvec_tl.files import StrPath, without_folders
from dyvec_tl.methods import container, display, hub
from dyvec_tl.methods.dyvec import DyVec, FitRecord
from dyvec_tl.methods.latents import Extractor, mean_latents
from dyvec_tl.methods.masked import MaskedICL, Rest, masked_as, masked_icl
from dyvec_tl.methods.origin import Origin
from dyvec_tl.models import Model, adapt
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.models.heads import head_names
from dyvec_tl.models.sites import Site
from dyvec_tl.prompts import Template
from dyvec_tl.prompts.question import Masking
from dyvec_tl.search.base import Curve, top_positions
from dyvec_tl.tasks.examples import Pairs, Shots

if TYPE_CHECKING:
    import pandas as pd

MapKind = Literal["vector", "readers"]

_SHIPPED = Path(__file__).parent / "maps"
_CARDS = {
    "vector": (
        "A shared DyVec map",
        "where to inject a new task's latents",
        "vector = shared.vector(model, shots)",
    ),
    "readers": (
        "A map of reading heads",
        "which heads must attend to a few-shot prompt's demonstrations. It extends DyVec",
        "method = shared.masked_icl(model, shots)",
    ),
}


@dataclass(frozen=True)
class HeldOutTask:
    """A task's accuracy on ``rows`` of its training rows, under a map fitted without the task."""

    task: str
    rows: int
    accuracy: float
    icl_accuracy: float


@dataclass(frozen=True, eq=False, repr=False)
class SharedMap:
    """A mask that was learned on several tasks at once. A new task needs only its shots.

    Attributes:
        mask: 1 where a task's latents are injected, or a head reads, and 0 elsewhere.
        probs: The search's final probability for each position. The mask holds the highest.
        alpha: The weight of the original activation in the map's vectors.
        beta: The weight of the latents in the map's vectors.
        steer: Which tokens the map's vectors edit.
        fingerprint: Identifies the model that the map was learned on.
        tasks: The names of the tasks that the map was learned on. It holds none of their rows.
        settings: ``fit_map``'s settings.
        held_out: What ``leave_tasks_out`` shows.
        history: The search's loss and the sum of its gates at each step.
        fit_seconds: The time that learning the map took.
        kind: ``"vector"`` is used with ``vector``, and ``"readers"`` with ``masked_icl``.
        rest: For reading heads, the ``rest`` that the map was learned under.
        answer_latents: Whether the map's vectors have answer latents.
        keeps_sinks: Whether sinks among the demonstrations stayed visible as the map was learned.
        inputs: A hash of each input that the map was learned on, to keep those out of tests.
    """

    mask: Float[Tensor, "layer segment"]
    probs: Float[Tensor, "layer segment"]
    alpha: float
    beta: float
    site: Site
    steer: Steer
    template: Template
    fingerprint: Fingerprint
    tasks: tuple[str, ...]
    settings: dict[str, Any] = field(default_factory=dict)
    held_out: tuple[HeldOutTask, ...] = ()
    history: tuple[Curve, ...] = ()
    fit_seconds: float | None = None
    kind: MapKind = "vector"
    rest: Rest | None = None
    answer_latents: bool = False
    keeps_sinks: bool = True
    inputs: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in ("mask", "probs"):
            vars(self)[name] = getattr(self, name).detach().to("cpu", torch.float32, copy=True)
        latents = torch.empty(self.fingerprint.n_layers, self.fingerprint.width(self.site))
        Edit(self.site, self.mask, latents, self.alpha, self.beta, self.steer)  # It checks them.
        if self.probs.shape != self.mask.shape or not ((self.mask == 0) | (self.mask == 1)).all():
            raise ValueError("A shared map's mask must be binary, and of the shape of its probs.")

    @property
    def segments(self) -> int:
        """How many segments each layer has."""
        return self.mask.shape[1]

    @property
    def heads(self) -> list[str]:
        """The names of the map's heads, such as ``"L5H1"``."""
        if self.site != "aha":
            raise ValueError(f"The map's positions are segments of {self.site!r}, and not heads.")
        return head_names(display.head_gates(self.mask, self.fingerprint))

    @property
    def leave_tasks_out(self) -> "pd.DataFrame":
        """What to expect of a new task: each task's accuracy under a map fitted without it."""
        import pandas as pd

        columns = [entry.name for entry in dataclasses.fields(HeldOutTask)]
        return pd.DataFrame(map(vars, self.held_out), columns=columns)

    def vector(
        self,
        model: Model,
        shots: Pairs,
        *,
        labels: Sequence[str] | None = None,
        template: Template | None = None,
        store: StoreOption = True,
        tokenizer: Any = None,
    ) -> DyVec:
        """Make a task's vector from its shots' latents at the map's positions, with no search.

        Args:
            template: The default is the one that the map was learned with.
        """
        self._require("vector", "vector", "masked_icl")
        start, adapter, shots = time.perf_counter(), adapt(model, tokenizer), Shots(shots, labels)
        found, template = Fingerprint.of(adapter), template or self.template
        found.require(self.fingerprint, what="map")
        rotated = Extractor(adapter, template, store).rotated(
            shots, self.site, None, self.answer_latents
        )
        last, *answer = mean_latents(rotated)
        edit = Edit(self.site, self.mask, last, self.alpha, self.beta, self.steer, *answer)
        fit = FitRecord(self.probs, {"name": "shared map"}, fit_seconds=time.perf_counter() - start)
        return DyVec(
            (edit,), template, shots, found, origin=Origin(self.inputs, self.tasks), fit=fit
        )

    def masked_icl(
        self,
        model: Model,
        shots: Pairs,
        *,
        rest: Rest | None = None,
        labels: Sequence[str] | None = None,
        template: Template | None = None,
        store: StoreOption = True,
        tokenizer: Any = None,
    ) -> MaskedICL:
        """Make ICL on these shots, in which only the map's heads read the demonstrations.

        Args:
            rest: ``"hidden"`` or ``"mean"``. The default is the one that the map was learned with.
            template: The default is the one that the map was learned with.
        """
        self._require("readers", "masked_icl", "vector")
        self.check(adapter := adapt(model, tokenizer))
        shots, template, how = Shots(shots, labels), template or self.template, rest or self.rest
        assert how is not None
        if shots and template == self.template and not self.keeps_sinks:
            method = masked_as(Masking(), adapter, shots, self.mask, how, template, store)
        else:
            method = masked_icl(adapter, shots, self.mask, rest=how, template=template, store=store)
        return method._copy(method.edits, probs=self.probs, origin=Origin(self.inputs, self.tasks))

    def top(self, size: float) -> Self:
        """Return the map cut to its ``size`` likeliest positions. Below 1, that is a fraction."""
        count = size and count_positions(size, self.mask.numel())
        mask = top_positions((self.probs + self.mask)[None], int(count))[0]
        return dataclasses.replace(self, mask=mask, held_out=())

    def _require(self, kind: MapKind, called: str, other: str) -> None:
        if self.kind != kind:
            raise ValueError(f"This map's kind is {self.kind!r}, so use its {other}, not {called}.")

    def check(self, model: Model) -> None:
        """Raise a ``ValueError``, with the reason, unless the map was learned on ``model``."""
        Fingerprint.of(adapt(model)).require(self.fingerprint, what="map")

    def rebind(self, model: Model, *, tokenizer: Any = None) -> Self:
        """Return a copy for another model of the same shape, such as a fine-tune."""
        return dataclasses.replace(self, fingerprint=Fingerprint.of(adapt(model, tokenizer)))

    def save(self, path: StrPath) -> None:
        """Write one safetensors file. If that fails, a file already at ``path`` is kept."""
        settings = describe(self).model_dump_json()
        tensors = {"mask": self.mask, "probs": self.probs}
        container.write(path, container.MAP, settings, tensors)

    def push_to_hub(
        self, repo: str, *, private: bool | None = None, token: str | None = None
    ) -> str:
        """Upload the file and a model card. Return the commit's URL.

        Args:
            repo: The repository's id on the Hugging Face hub.
            private: Only ``False`` publishes. Otherwise a new repository is private, and an
                existing public one is refused.
            token: A hub token. The default is the one that you are logged in with.
        """
        sent = dataclasses.replace(
            self,
            fingerprint=hub.public(self.fingerprint),
            tasks=tuple(map(without_folders, self.tasks)),
            held_out=tuple(
                dataclasses.replace(x, task=without_folders(x.task)) for x in self.held_out
            ),
        )

        def card(repo: str) -> str:
            title, purpose, use = _CARDS[self.kind]
            usage = [f"shared = dv.load_map({repo!r})", use]
            opening = f"# {title}\n\nThe map says {purpose}"
            return hub.card(opening, sent.fingerprint, sent.summary(), usage)

        return hub.push(sent.save, hub.MAP_FILE, card, repo, private, token)

    def summary(self) -> dict[str, str]:
        """Return the map's main facts, as text."""
        expected = "not measured"
        if self.held_out:
            ours = fmean(task.accuracy for task in self.held_out)
            icl = fmean(task.icl_accuracy for task in self.held_out)
            rows = sum(task.rows for task in self.held_out)
            expected = f"{ours:.1%} against ICL's {icl:.1%}, on {rows} rows and one draw of shots"
        mask = display.describe_mask(self.mask, self.site, self.fingerprint)
        facts = {"reading heads": mask, "rest": str(self.rest)}
        if self.kind == "vector":
            strategy = f"alpha = {self.alpha:g}, beta = {self.beta:g}"
            strategy += ", with answer latents" * self.answer_latents
            facts = {"site": self.site, "mask": mask, "strategy": strategy}
        model, tasks = display.model_name(self.fingerprint), ", ".join(self.tasks)
        return {"model": model, **facts, "learned on": tasks, "on tasks left out": expected}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SharedMap):
            return NotImplemented
        mine, theirs = (describe(one).model_dump(exclude={"fit_seconds"}) for one in (self, other))
        same_gates = torch.equal(self.mask, other.mask) and torch.equal(self.probs, other.probs)
        return same_gates and mine == theirs

    def __repr__(self) -> str:
        return f"SharedMap({', '.join(f'{k}: {v}' for k, v in self.summary().items())})"

    def _repr_html_(self) -> str:
        return display.to_html({self.site: self.mask}, self.fingerprint, self.summary())


_Settings = create_model(  # type: ignore[call-overload]
    "_Settings",
    __config__=ConfigDict(ser_json_inf_nan="constants"),
    **{f.name: (f.type, ...) for f in dataclasses.fields(SharedMap)[2:]},
)


def describe(shared: SharedMap) -> BaseModel:
    """All but its tensors, as plain data."""
    return _Settings(**vars(shared))


def load_map(
    source: StrPath, *, kind: MapKind | None = None, revision: str | None = None
) -> SharedMap:
    """Load a shared map: one that ships in the package, a file, or one on the hub.

    Maps ship for ``"gpt2"``, and for ``"HuggingFaceTB/SmolLM2-135M-Instruct"`` and its 360M and
    1.7B siblings, which may be named without the organisation.

    Args:
        source: A model's name, a file, or the id of a repository on the Hugging Face hub.
        kind: ``"readers"`` takes a model's map of reading heads, in place of its map for vectors.
        revision: A branch, a tag or a commit of the hub's repository.
    """
    check_choice("kind", kind or "vector", MapKind)
    folder = _SHIPPED / "readers" if kind == "readers" else _SHIPPED
    shipped = {path.stem.lower(): path for path in sorted(folder.glob("*.safetensors"))}
    name = str(source).lower().removeprefix("huggingfacetb/").removeprefix("openai-community/")
    if not Path(source).expanduser().is_file() and name in shipped:
        source = shipped[name]
    try:
        path = hub.locate(source, hub.MAP_FILE, revision)
    except ValueError as error:
        names = ", ".join(path.stem for path in shipped.values())
        raise ValueError(
            f"No map ships for {source}; maps ship for {names}. On another model, interp.circuit "
            f"finds one task's heads, and fit_map learns a map. {error}"
        ) from error
    with container.opening(path, container.MAP) as (fields, tensors):
        found = SharedMap(tensors["mask"], tensors["probs"], **dict(_Settings(**fields)))
    if kind not in (None, found.kind):
        raise ValueError(f"{source} is a map of the kind {found.kind!r}, not {kind!r}.")
    return found
