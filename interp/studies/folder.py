"""A study's folder: ``study.json`` for its settings, and a file in ``cells/`` for each cell."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path
from statistics import multimode
from typing import Any, Self

from pydantic import BaseModel

from dyvec_tl.files import StrPath, atomic_write
from interp.studies.cells import Cell
from interp.studies.definition import Study
from interp.studies.records import fingerprint, is_intact, row_count, sealed

FORMAT_VERSION = 1
_MANIFEST = "study.json"
_CELL_FILE = re.compile(r"model(\d+)-task(\d+)-shots(\d+)-seed(\d+)\.json")


class _Manifest(BaseModel):
    study: Study
    inputs: dict[str, str]
    notes: list[str] = []
    model_digests: dict[str, str] = {}


@dataclass(frozen=True)
class StudyFolder:
    """A study on disk.

    Attributes:
        inputs: What else the results depend on: the library's version, and a hash of each task.
        notes: Warnings about the tasks' rows, which a report repeats.
        model_digests: For each model's name, the one model whose cells belong here.
    """

    path: Path
    study: Study
    inputs: dict[str, str]
    notes: list[str] = field(default_factory=list)
    model_digests: dict[str, str] = field(default_factory=dict)

    @classmethod
    def open(cls, folder: StrPath) -> Self:
        path = Path(folder).expanduser()
        if not (path / _MANIFEST).is_file():
            raise ValueError(f"{path} isn't a study's folder: it has no {_MANIFEST}.")
        try:
            manifest = json.loads((path / _MANIFEST).read_bytes())
            if (found := manifest["format_version"]) == FORMAT_VERSION:
                return cls(path, **dict(_Manifest.model_validate(manifest)))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ValueError(f"{path / _MANIFEST} is damaged: {error!r:.200}") from error
        raise ValueError(
            f"{path} has format version {found}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade dyvec-tl."
        )

    @classmethod
    def claim(cls, folder: StrPath, study: Study, inputs: dict[str, str], notes: list[str]) -> Self:
        """Start a folder, or take up one that was made with exactly these settings."""
        path = Path(folder).expanduser()
        wanted = cls(path, study, inputs, notes)
        if (path / _MANIFEST).exists():
            existing = cls.open(folder)
            old, new = existing._identity, wanted._identity
            if changed := [key for key in old | new if old.get(key) != new.get(key)]:
                raise ValueError(
                    f"{path} holds a study with other settings ({', '.join(changed)}). "
                    "Repeat its command to resume it, or choose another folder."
                )
            wanted.model_digests.update(existing.model_digests)
            if existing.notes == notes:
                return wanted
        elif any(path.glob("cells/*")):
            raise ValueError(f"{path} has cells but no {_MANIFEST}; choose another folder.")
        path.mkdir(parents=True, exist_ok=True)
        wanted._write_manifest()
        return wanted

    @property
    def cells(self) -> list[Cell]:
        """Seed by seed, so that a study that is stopped early has covered every task."""
        study = self.study
        grid = product(study.models, range(study.seeds), study.tasks, study.shots)
        return [Cell(model, task, shots, seed) for model, seed, task, shots in grid]

    def records(self, rows: Mapping[str, int] | None = None) -> dict[Cell, dict[str, Any]]:
        """The records that are whole and belong here, in the order of ``cells``.

        Args:
            rows: Each task's number of test rows. The default is what most of its cells have.
        """
        found = {cell: record for cell in self._stored() if (record := self._read(cell))}
        counts = {cell: row_count(record) for cell, record in found.items() if "arms" in record}
        rows = rows or _usual_counts(counts)
        wrong = {cell for cell, count in counts.items() if count != rows[cell.task]}
        return {cell: record for cell, record in found.items() if cell not in wrong}

    def write(self, cell: Cell, record: dict[str, Any]) -> None:
        digest = record.get("model_digest")
        if digest and digest != self.model_digests.get(cell.model):
            self.model_digests[cell.model] = digest
            self._write_manifest()
        (self.path / "cells").mkdir(exist_ok=True)
        _write(self._file(cell), sealed(record | {"study": self._stamp(cell)}))

    def _stored(self) -> list[Cell]:
        """The cells that have a file. The whole grid may be too large to go through."""
        study, places = self.study, set()
        for path in self.path.glob("cells/*.json"):
            if name := _CELL_FILE.fullmatch(path.name):
                model, task, shots, seed = map(int, name.groups())
                in_range = model < len(study.models) and task < len(study.tasks)
                if in_range and shots in study.shots and seed < study.seeds:
                    places.add((model, seed, task, study.shots.index(shots)))
        return [
            Cell(study.models[model], study.tasks[task], study.shots[shots], seed)
            for model, seed, task, shots in sorted(places)
        ]

    def _read(self, cell: Cell) -> dict[str, Any] | None:
        """The cell's record, unless it is damaged, or from another study or model."""
        expected = cell._asdict() | {"study": self._stamp(cell)}
        try:
            record = json.loads(self._file(cell).read_bytes())
            is_ours = all(record[key] == value for key, value in expected.items())
            same_model = record.get("model_digest") in (None, self.model_digests.get(cell.model))
            return record if is_ours and same_model and is_intact(record, self.study) else None
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return None

    def _write_manifest(self) -> None:
        manifest = {
            "format_version": FORMAT_VERSION,
            "study": self.study.model_dump(),
            "inputs": self.inputs,
            "notes": self.notes,
            "model_digests": self.model_digests,
        }
        _write(self.path / _MANIFEST, manifest)

    @cached_property
    def _identity(self) -> dict[str, Any]:
        settings = self.study.model_dump(mode="json", exclude_defaults=True)
        return settings | {"arms": list(settings["arms"].items())} | self.inputs

    def _stamp(self, cell: Cell) -> str:
        return fingerprint([self._identity, cell])

    def _file(self, cell: Cell) -> Path:
        model, task = self.study.models.index(cell.model), self.study.tasks.index(cell.task)
        return (
            self.path / "cells" / f"model{model}-task{task}-shots{cell.shots}-seed{cell.seed}.json"
        )


def has_cells(folder: StrPath) -> bool:
    """Whether a study has already saved a cell in ``folder``."""
    return any(Path(folder).expanduser().glob("cells/*.json"))


def protect_inputs(folder: StrPath, inputs: Iterable[StrPath]) -> None:
    """Refuse a folder in which a study would write over one of ``inputs``."""
    root = Path(folder).expanduser().resolve()
    for given in inputs:
        path = Path(given).expanduser().resolve()
        is_cell = path.parent == (root / "cells").resolve() and _CELL_FILE.fullmatch(path.name)
        if is_cell or path == root / _MANIFEST:
            raise ValueError(f"The study would overwrite its input {given}; choose another folder.")


def _usual_counts(counts: Mapping[Cell, int]) -> dict[str, int]:
    """Each task's commonest count. A tie goes to the larger, as damage tends to cut rows off."""
    by_task = defaultdict(list)
    for cell, count in counts.items():
        by_task[cell.task].append(count)
    return {task: max(multimode(found)) for task, found in by_task.items()}


def _write(path: Path, data: dict[str, Any]) -> None:
    if path.is_symlink():  # What it points to isn't ours to replace.
        path.unlink()
    with atomic_write(path) as scratch:
        scratch.write_text(json.dumps(data, indent=1) + "\n")
