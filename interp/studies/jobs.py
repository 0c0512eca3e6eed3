"""What is sent to run a cell, and what comes back. A worker needs no files of ours."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import dyvec_tl as dv
from interp.studies.definition import Study


class Cell(NamedTuple):
    """A point in the grid."""

    model: str
    task: str
    shots: int
    seed: int

    @classmethod
    def of(cls, record: dict[str, Any]) -> Self:
        return cls(*(record[key] for key in cls._fields))


class Part(NamedTuple):
    """One of a study's ``"arms"`` or ``"analyses"``. A cell has a record for each."""

    kind: str
    name: str


@dataclass(frozen=True)
class Job:
    """A cell, with all that running it takes.

    Attributes:
        run: Differs for each ``run_study``. A worker outlives a run, and the model that it holds
            may no longer be the one on disk.
        maps: By arm, the ready-made map that the arm uses or starts from.
        parts: Those to run. With none, the job only checks the model against the task.
        first: The first arm's vector, in a cell that already has it.
    """

    study: Study
    cell: Cell
    task: dv.Task
    placement: dict[str, Any]
    run: str
    map_tasks: list[dv.Task]
    maps: dict[str, dv.SharedMap]
    parts: tuple[Part, ...] = ()
    first: dv.Intervention | None = None


@dataclass
class Outcome:
    """What a job found.

    Attributes:
        records: For each part, its ``result``, or why it ``failed`` or was ``skipped``.
        model: The model's digest. It is ``None`` if the job couldn't start, and ``error`` says why.
        error: With a ``model``, why the study mustn't go on.
    """

    records: dict[Part, dict[str, Any]] = field(default_factory=dict)
    model: str | None = None
    error: str = ""
    warnings: list[Warning] = field(default_factory=list)
    scoring_seconds: float = 0.0

    @classmethod
    def failure(cls, job: Job, error: BaseException) -> Self:
        reason = f"{type(error).__name__}: {error}"
        return cls({part: {"failed": reason} for part in job.parts}, error=reason)
