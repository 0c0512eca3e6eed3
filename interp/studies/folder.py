"""A study's folder: its settings, and a file for each cell, each vector and each task's rows."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from statistics import multimode
from typing import Any, Self

from pydantic import BaseModel

import dyvec_tl as dv
from dyvec_tl.files import StrPath, atomic_write
from interp.studies.definition import Study
from interp.studies.growth import arm_settings, common_settings, conflicts, grown
from interp.studies.jobs import Cell
from interp.studies.records import fingerprint, is_intact, row_count, sealed

FORMAT_VERSION = 2
MIXED = "This study began with dyvec-tl"
_MANIFEST = "study.json"
_CELL_FILE = re.compile(r"model(\d+)-task(\d+)-shots(\d+)-seed(\d+)\.json")


class _Manifest(BaseModel):
    format_version: int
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
    format_version: int = FORMAT_VERSION

    @classmethod
    def open(cls, folder: StrPath) -> Self:
        path = Path(folder).expanduser()
        if not (path / _MANIFEST).is_file():
            raise ValueError(f"{path} isn't a study's folder: it has no {_MANIFEST}.")
        try:
            manifest = json.loads((path / _MANIFEST).read_bytes())
            if (found := manifest["format_version"]) in (1, FORMAT_VERSION):
                return cls(path, **dict(_Manifest.model_validate(manifest)))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ValueError(f"{path / _MANIFEST} is damaged: {error!r:.200}") from error
        raise ValueError(
            f"{path} has format version {found}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade dyvec-tl."
        )

    @classmethod
    def planned(
        cls, folder: StrPath, study: Study, inputs: dict[str, str], notes: list[str]
    ) -> tuple[Self | None, Self]:
        """The folder as it is, if it has begun, and as it is to be. Nothing is written."""
        path = Path(folder).expanduser()
        if not (path / _MANIFEST).exists():
            if any(path.glob("cells/*")):
                raise ValueError(f"{path} has cells but no {_MANIFEST}; choose another folder.")
            return None, cls(path, study, inputs, notes)
        old = cls.open(folder)
        # The cells' stamps hold the version that began the study, so the folder keeps it.
        inputs = inputs | {key: old.inputs[key] for key in old.inputs.keys() & {"version"}}
        notes = [*notes, *(note for note in old.notes if note.startswith(MIXED))]
        kept = _without_unrun_arms(old)
        if changed := list(conflicts(kept, study, old.inputs, inputs)):
            raise ValueError(
                f"{path} holds a study with other settings ({', '.join(changed)}). Repeat its "
                "command, with more seeds, tasks or arms if you like, or choose another folder."
            )
        return old, cls(path, grown(kept, study), inputs, notes, dict(old.model_digests))

    def begin(self, old: Self | None) -> None:
        """Create the folder, migrating version 1 if needed by stamping its cells anew."""
        if old and old.format_version == 1:
            for cell, record in old.records().items():
                replace(old, format_version=FORMAT_VERSION).write(cell, record)
        self.path.mkdir(parents=True, exist_ok=True)
        if self != old:
            self._write_manifest()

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

    def write(self, cell: Cell, record: dict[str, Any]) -> dict[str, Any]:
        """Save a record, and return it as saved: a vector's bytes give way to its file's name."""
        digest = record.get("model_digest")
        if digest and digest != self.model_digests.get(cell.model):
            self.model_digests[cell.model] = digest
            self._write_manifest()
        if vectors := record.get("vectors"):
            record = record | {"vectors": {arm: self._keep(v) for arm, v in vectors.items()}}
        record = sealed(record | {"study": self._stamp(cell, record)})
        _write(self._file(cell), _json(record))
        return record

    def vector(self, record: dict[str, Any], arm: str) -> dv.Intervention | None:
        """The arm's vector, unless it has none, or its file is gone or damaged."""
        name = record.get("vectors", {}).get(arm)
        path = self._vector_file(name)
        is_whole = name and path.is_file() and _name_of(path.read_bytes()) == name
        return dv.load_vector(path) if is_whole else None

    def write_rows(self, task: str, rows: list[dv.Example]) -> None:
        if self.rows(task) != rows:
            kept = {"of": self.inputs.get(f"rows of {task}"), "rows": rows}
            _write(self._rows_file(task), _json(sealed(kept)))

    def rows(self, task: str) -> list[dv.Example] | None:
        """The task's test rows, unless their file is gone or damaged."""
        try:
            kept = json.loads(self._rows_file(task).read_bytes())
            is_ours = kept["of"] == self.inputs.get(f"rows of {task}") and kept == sealed(kept)
            return [dv.Example(*row) for row in kept["rows"]] if is_ours else None
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return None

    def _keep(self, vector: bytes | str) -> str:
        if isinstance(vector, str):
            return vector
        name = _name_of(vector)
        _write(self._vector_file(name), vector)
        return name

    def _vector_file(self, name: str | None) -> Path:
        return self.path / "vectors" / f"{name}.safetensors"

    def _rows_file(self, task: str) -> Path:
        return self.path / "rows" / f"task{self.study.tasks.index(task)}.json"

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
        try:
            record = json.loads(self._file(cell).read_bytes())
            stamps = [self._stamp(cell, record)]
            stamps += [self._first_stamp(cell)] if self.format_version == 1 else []
            is_ours = record["study"] in stamps and Cell(*map(record.get, Cell._fields)) == cell
            same_model = record.get("model_digest") in (None, self.model_digests.get(cell.model))
            return record if is_ours and same_model and is_intact(record, self.study) else None
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return None

    def _write_manifest(self) -> None:
        manifest = {
            "format_version": FORMAT_VERSION,
            "study": self.study.model_dump(mode="json"),
            "inputs": self.inputs,
            "notes": self.notes,
            "model_digests": self.model_digests,
        }
        _write(self.path / _MANIFEST, _json(manifest))

    def _stamp(self, cell: Cell, record: dict[str, Any]) -> str:
        """All that the record depends on, and nothing that a larger study changes."""
        names = [*record.get("arms", ()), *record.get("skipped", ())]
        arms = {name: arm_settings(self.study, name) for name in names}
        inputs = [self.inputs.get(key) for key in ("version", f"rows of {cell.task}")]
        return fingerprint([common_settings(self.study), arms, inputs, cell])

    def _first_stamp(self, cell: Cell) -> str:
        settings = self.study.model_dump(mode="json", exclude_defaults=True)
        return fingerprint(
            [settings | {"arms": list(settings["arms"].items())} | self.inputs, cell]
        )

    def _file(self, cell: Cell) -> Path:
        model, task = self.study.models.index(cell.model), self.study.tasks.index(cell.task)
        return (
            self.path / "cells" / f"model{model}-task{task}-shots{cell.shots}-seed{cell.seed}.json"
        )


def _without_unrun_arms(folder: StudyFolder) -> Study:
    """An arm that no cell has run, such as a mistyped one, may be mended or dropped."""
    study, records = folder.study, folder.records().values()
    run = {
        name for record in records for part in ("arms", "skipped") for name in record.get(part, ())
    }
    arms = {name: arm for n, (name, arm) in enumerate(study.arms.items()) if not n or name in run}
    return study.model_copy(update={"arms": arms}) if run else study


def has_cells(folder: StrPath) -> bool:
    """Whether a study has already saved a cell in ``folder``."""
    return any(Path(folder).expanduser().glob("cells/*.json"))


def protect_inputs(folder: StrPath, inputs: Iterable[StrPath]) -> None:
    """Refuse a folder in which a study would write over one of ``inputs``."""
    root = Path(folder).expanduser().resolve()
    for given in inputs:
        path = Path(given).expanduser().resolve()
        is_cell = path.parent == (root / "cells").resolve() and _CELL_FILE.fullmatch(path.name)
        is_rows = path.parent == (root / "rows").resolve() and path.match("task*.json")
        if is_cell or is_rows or path == root / _MANIFEST:
            raise ValueError(f"The study would overwrite its input {given}; choose another folder.")


def _usual_counts(counts: Mapping[Cell, int]) -> dict[str, int]:
    """Each task's commonest count. A tie goes to the larger, as damage tends to cut rows off."""
    by_task = defaultdict(list)
    for cell, count in counts.items():
        by_task[cell.task].append(count)
    return {task: max(multimode(found)) for task, found in by_task.items()}


def _name_of(vector: bytes) -> str:
    return hashlib.sha256(vector).hexdigest()[:16]


def _json(data: dict[str, Any]) -> bytes:
    return (json.dumps(data, indent=1) + "\n").encode()


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    if path.is_symlink():  # What it points to isn't ours to replace.
        path.unlink()
    with atomic_write(path) as scratch:
        scratch.write_bytes(data)
