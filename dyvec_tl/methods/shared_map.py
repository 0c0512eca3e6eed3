"""A reader for the shared maps that earlier releases learned and stored."""

import dataclasses
import time
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import ConfigDict, TypeAdapter
from pydantic.dataclasses import dataclass
from torch import Tensor

from dyvec_tl.edits.edit import Edit
from dyvec_tl.edits.parts import Steer
from dyvec_tl.engine.store import StoreOption
from dyvec_tl.files import StrPath
from dyvec_tl.methods import container, display, hub
from dyvec_tl.methods.dyvec import DyVec, FitRecord
from dyvec_tl.methods.latents import Extractor, mean_latents
from dyvec_tl.methods.origin import Origin
from dyvec_tl.models import Model, adapt
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.models.heads import head_names
from dyvec_tl.models.sites import Site
from dyvec_tl.prompts import Template
from dyvec_tl.search.base import Curve
from dyvec_tl.tasks.examples import Pairs, Shots

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True)
class HeldOutTask:
    """A task's accuracy on ``rows`` of its training rows, under a map fitted without the task."""

    task: str
    rows: int
    accuracy: float
    icl_accuracy: float


@dataclass(frozen=True, eq=False, repr=False, config=ConfigDict(arbitrary_types_allowed=True))
class SharedMap:
    """A stored mask that an earlier release learned on several tasks at once.

    Attributes:
        mask: ``[layer, segment]``. It is 1 where latents are injected, or where a head reads.
        probs: The search's final probability for each position.
        kind: A ``"vector"`` map makes vectors. A map of ``"readers"`` serves as a list of heads.
        tasks: The names of the tasks that the map was learned on.
        inputs: A hash of each input that the map was learned on, to keep those out of tests.
        held_out: The rows of ``leave_tasks_out``.
    """

    mask: Tensor
    probs: Tensor
    kind: Literal["vector", "readers"]
    fingerprint: Fingerprint
    tasks: tuple[str, ...]
    inputs: tuple[str, ...]
    held_out: tuple[HeldOutTask, ...]
    # How the map's vectors are made.
    site: Site
    alpha: float
    beta: float
    steer: Steer
    answer_latents: bool
    template: Template
    # How the map was learned.
    settings: dict[str, Any]
    history: tuple[Curve, ...]
    fit_seconds: float | None
    rest: str | None
    keeps_sinks: bool

    @property
    def segments(self) -> int:
        """How many segments each layer has."""
        return self.mask.shape[1]

    @property
    def heads(self) -> list[str]:
        """The names of the map's heads, such as ``"L5H1"``."""
        if self.site != "aha":
            raise ValueError(f"The map's positions are segments of {self.site!r}, and not heads.")
        return head_names(display.pooled(self.mask, self.fingerprint.n_heads))

    @property
    def leave_tasks_out(self) -> "pd.DataFrame":
        """Each task's accuracy under a map that was fitted without it."""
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
        if self.kind != "vector":
            raise ValueError(
                "A map of reading heads makes no vector by itself. To fit one within its heads, "
                "pass it to fit as heads=."
            )
        began, adapter, shots = time.perf_counter(), adapt(model, tokenizer), Shots(shots, labels)
        self.check(adapter)
        extractor = Extractor(adapter, template or self.template, store)
        last, *answer = mean_latents(extractor.rotated(shots, self.site, None, self.answer_latents))
        return DyVec(
            (Edit(self.site, self.mask, last, self.alpha, self.beta, self.steer, *answer),),
            template or self.template,
            shots,
            Fingerprint.of(adapter),
            origin=Origin(self.inputs, self.tasks),
            fit=FitRecord(self.probs, {"name": "shared map"}, (), time.perf_counter() - began),
        )

    def check(self, model: Model) -> None:
        """Raise a ``ValueError``, with the reason, unless the map was learned on ``model``."""
        Fingerprint.of(adapt(model)).require(self.fingerprint, what="map")

    def rebind(self, model: Model, *, tokenizer: Any = None) -> Self:
        """Return a copy for another model of the same shape, such as a fine-tune."""
        return dataclasses.replace(self, fingerprint=Fingerprint.of(adapt(model, tokenizer)))

    def summary(self) -> dict[str, str]:
        """Return the map's main facts, as text."""
        facts = {
            "model": display.model_name(self.fingerprint),
            "kind": self.kind,
            "mask": display.describe_mask(self.mask, self.site, self.fingerprint),
            "learned on": ", ".join(self.tasks),
        }
        if self.held_out:
            ours = fmean(task.accuracy for task in self.held_out)
            icl = fmean(task.icl_accuracy for task in self.held_out)
            facts["on tasks left out"] = f"{ours:.1%} against ICL's {icl:.1%}"
        return facts

    def __repr__(self) -> str:
        return display.to_text("SharedMap", self.summary())


def describe(shared: SharedMap) -> dict[str, Any]:
    """All of a map but its tensors, as plain data."""
    return TypeAdapter(SharedMap).dump_python(shared, mode="json", exclude={"mask", "probs"})


def load_map(source: StrPath, *, revision: str | None = None) -> SharedMap:
    """Open a shared map that an earlier release stored.

    Args:
        source: A file, or the id of a repository on the Hugging Face hub.
        revision: A branch, a tag or a commit of the hub's repository.
    """
    path = hub.locate(source, hub.MAP_FILE, revision)
    with container.opening(path, container.MAP) as (fields, tensors):
        return SharedMap(tensors["mask"], tensors["probs"], **fields)
