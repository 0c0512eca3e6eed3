"""``SharedMap``: one mask for many tasks, and its file."""

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self

import torch
from jaxtyping import Float
from pydantic import BaseModel, ConfigDict, create_model
from torch import Tensor

from dyvec_tl.engine.extraction import extract_latents
from dyvec_tl.engine.store import StoreOption
from dyvec_tl.files import StrPath
from dyvec_tl.interventions.edits import Edit
from dyvec_tl.models import Model, adapt
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.options import Steer
from dyvec_tl.prompts import Template
from dyvec_tl.search.base import Curve
from dyvec_tl.sites import Site
from dyvec_tl.tasks.examples import Pairs, Shots
from dyvec_tl.vector import container, display, hub
from dyvec_tl.vector.dyvec import DyVec

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1
_SHIPPED = Path(__file__).parent / "maps"


@dataclass(frozen=True)
class HeldOutTask:
    """A task's accuracy on ``rows`` of its training rows, under a map fitted without the task."""

    task: str
    rows: int
    accuracy: float
    icl_accuracy: float


@dataclass(frozen=True, eq=False, repr=False)
class SharedMap:
    """Positions that were learned on several tasks at once. A new task needs only its latents.

    Attributes:
        mask: 1 where a task's latents are injected, and 0 elsewhere.
        probs: What the search ended on. The mask is the highest of them.
        tasks: The names of the tasks that it was learned on. It holds none of their rows.
        settings: ``fit_map``'s settings.
        held_out: What ``leave_tasks_out`` shows.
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
        """A task's vector: its shots' latents at the map's positions, with no search.

        Args:
            template: The default is the one that the map was learned with.
        """
        start, adapter, shots = time.perf_counter(), adapt(model, tokenizer), Shots(shots, labels)
        found, template = Fingerprint.of(adapter), template or self.template
        found.require(self.fingerprint, what="map")
        latents = extract_latents(adapter, shots, self.site, template=template, store=store)
        return DyVec(
            latents.mean(0),
            self.mask,
            self.probs,
            self.alpha,
            self.beta,
            self.site,
            self.steer,
            template,
            shots,
            found,
            search={"name": "shared map", "tasks": list(self.tasks)},
            fit_seconds=time.perf_counter() - start,
        )

    def check(self, model: Model) -> None:
        """Raise, with the reason, unless ``model`` is the one that the map was learned on."""
        Fingerprint.of(adapt(model)).require(self.fingerprint, what="map")

    def rebind(self, model: Model, *, tokenizer: Any = None) -> Self:
        """The same map, accepted by a model that it wasn't learned on, such as a fine-tune."""
        return dataclasses.replace(self, fingerprint=Fingerprint.of(adapt(model, tokenizer)))

    def save(self, path: StrPath) -> None:
        """Write one safetensors file. If that fails, a file already at ``path`` is kept."""
        settings = describe(self).model_dump_json()
        tensors = {"mask": self.mask, "probs": self.probs}
        container.write(path, container.MAP, container.Contents(FORMAT_VERSION, settings, tensors))

    def push_to_hub(
        self, repo: str, *, private: bool | None = None, token: str | None = None
    ) -> str:
        """Upload the file and a model card. Returns the commit's URL."""

        def card(repo: str) -> str:
            usage = [f"shared = dv.load_map({repo!r})", "vector = shared.vector(model, shots)"]
            opening = "# A shared DyVec map\n\nIt says where to inject a new task's latents"
            return hub.card(opening, self.fingerprint, self.summary(), usage)

        return hub.push(self.save, hub.MAP_FILE, card, repo, private, token)

    def summary(self) -> dict[str, str]:
        """Its main facts, as text."""
        expected = "not measured"
        if self.held_out:
            ours = fmean(task.accuracy for task in self.held_out)
            icl = fmean(task.icl_accuracy for task in self.held_out)
            rows = sum(task.rows for task in self.held_out)
            expected = f"{ours:.1%} against ICL's {icl:.1%}, on {rows} rows and one draw of shots"
        return {
            "model": display.model_name(self.fingerprint),
            "site": self.site,
            "mask": display.describe_mask(self.mask, self.site, self.fingerprint),
            "strategy": f"alpha = {self.alpha:g}, beta = {self.beta:g}",
            "learned on": ", ".join(self.tasks),
            "on tasks left out": expected,
        }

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


def load_map(source: StrPath, *, revision: str | None = None) -> SharedMap:
    """Open a map's file, download one by its hub id, or take a model's that ships in the package.

    Maps ship for ``"gpt2"``, ``"HuggingFaceTB/SmolLM2-135M-Instruct"`` and
    ``"HuggingFaceTB/SmolLM2-360M-Instruct"``, which may be named without the organisation.

    Args:
        revision: A branch, a tag or a commit of the hub's repository.
    """
    shipped = {path.stem.lower(): path for path in sorted(_SHIPPED.glob("*.safetensors"))}
    name = str(source).lower().removeprefix("huggingfacetb/").removeprefix("openai-community/")
    if not Path(source).expanduser().is_file() and name in shipped:
        source = shipped[name]
    try:
        path = hub.locate(source, hub.MAP_FILE, revision)
    except ValueError as error:
        names = ", ".join(path.stem for path in shipped.values())
        raise ValueError(f"{error} Maps ship for {names}.") from error
    _, text, tensors = container.read(path, container.MAP, [FORMAT_VERSION])
    with container.naming_damage(path):
        return SharedMap(
            tensors["mask"], tensors["probs"], **dict(_Settings.model_validate_json(text))
        )
