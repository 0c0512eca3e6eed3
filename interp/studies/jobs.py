"""What is sent to run a cell. A job carries its own rows, so a worker needs no files of ours."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import dyvec_tl as dv
from interp.studies.definition import Study


class Cell(NamedTuple):
    """A point in the grid."""

    model: str
    task: str
    shots: int
    seed: int


@dataclass(frozen=True)
class Job:
    """A cell, with all that running it takes.

    Attributes:
        run: Differs for each ``run_study``. A worker outlives a run, and the model that it holds
            may no longer be the one on disk.
        maps: The ready-made maps for its model, by the names that the study gives.
        arms, analyses: Those to run. With none, the job only gives the model's digest.
        first: The first arm's vector, in a cell that already has it.
    """

    study: Study
    cell: Cell
    task: dv.Task
    other_task: dv.Task
    placement: dict[str, Any]
    run: str
    map_tasks: tuple[dv.Task, ...]
    maps: dict[str, dv.SharedMap]
    arms: tuple[str, ...]
    analyses: tuple[str, ...]
    first: dv.DyVec | None = None

    @property
    def identify_only(self) -> bool:
        return not (self.arms or self.analyses)
