"""A study's folder, in which each record is named by a hash of all that it depends on."""

import hashlib
import json
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from pydantic import BaseModel, Field, SerializeAsAny

import dyvec_tl as dv
from dyvec_tl.files import atomic_write
from interp.studies.definition import Cell, Outline, Part

FORMAT_VERSION = 3
MANIFEST = "study.json"
DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)
"""What reading a damaged JSON file may raise."""


class StudyFolder(BaseModel):
    """The study that a folder shows. Its ``study.json`` holds every field but ``root``.

    Attributes:
        root: The folder that holds the records.
        version: The version of dyvec-tl that ran the study.
        notes: What was found before the run that a reader of the report has to know.
        rows: A hash of each task's rows.
        models: The digest of each model that has run here.
        hashes: By model, kind and name, a hash of the settings of each arm and analysis.
    """

    root: Path = Field(exclude=True)
    format_version: int = FORMAT_VERSION
    version: str = ""
    study: SerializeAsAny[Outline]
    notes: list[str] = []
    rows: dict[str, str] = {}
    models: dict[str, str] = {}
    hashes: dict[str, dict[str, dict[str, str]]] = {}

    @cached_property
    def stored(self) -> dict[str, dict[str, Any]]:
        """Every record that is whole, by its key. Some may be for other settings."""
        files = self.root.glob("records/*.json")
        return {path.stem: record for path in files if (record := read_sealed(path, path.stem))}

    def keys(self, cell: Cell) -> dict[Part, str]:
        """The name of the cell's record for each arm and analysis."""
        inputs = cell, self.models.get(cell.model), self.rows.get(cell.task)
        return {
            Part(kind, name): fingerprint([*inputs, settings])
            for kind, parts in self.hashes.get(cell.model, {}).items()
            for name, settings in parts.items()
        }

    def cells(self) -> list[dict[str, Any]]:
        """The results of the cells that have any, in the order in which they run."""
        found = {Cell.of(record) for record in self.stored.values()}
        return [results for cell in self.in_order(found) if (results := self.results(cell))]

    def in_order(self, cells: set[Cell]) -> list[Cell]:
        """Those that are in the study's grid, which may be too large to go through."""
        study, models, places = self.study, list(self.study.checkpoints), {}
        for cell in cells:
            with suppress(ValueError):
                model, seed = models.index(cell.model), range(study.seeds).index(cell.seed)
                task, shots = study.tasks.index(cell.task), study.shots.index(cell.shots)
                places[cell] = model, seed, task, shots
        return sorted(places, key=places.__getitem__)

    def results(self, cell: Cell) -> dict[str, Any] | None:
        """The cell's records put together, as ``StudyResults.records`` describes."""
        tables = ("arms", "analyses", "vectors", "skipped", "failed", "warnings")
        found: dict[str, Any] = {table: {} for table in tables}
        for (kind, name), key in self.keys(cell).items():
            record, label = self.stored.get(key, {}), name if kind == "arms" else f"({name})"
            if "result" in record:
                found[kind][name] = record["result"]
                found["classification"] = record["classification"]
            if "vector" in record:
                found["vectors"][name] = record["vector"]
            for table in record.keys() & {"skipped", "failed", "warnings"}:
                found[table][label] = record[table]
        if found["arms"]:
            return cell._asdict() | found
        reasons = [*found["failed"].values(), *found["skipped"].values()]
        return cell._asdict() | {"error": reasons[0]} if reasons else None

    def finished(self) -> set[str]:
        """The keys of the study's records that hold a result."""
        keys = (key for found in self.cells() for key in self.keys(Cell.of(found)).values())
        return {key for key in keys if "result" in self.stored.get(key, ())}

    def vector(self, results: dict[str, Any], arm: str) -> dv.Intervention | None:
        """The arm's vector in a cell, unless it has none, or its file is gone or damaged."""
        name = results.get("vectors", {}).get(arm)
        path = self.root / "vectors" / f"{name}.safetensors"
        is_whole = name and path.is_file() and digest(path.read_bytes()) == name
        return dv.load_vector(path) if is_whole else None

    def test_rows(self, task: str) -> list[list[str]] | None:
        """The task's test rows, unless their file is gone or damaged."""
        name = self.rows.get(task, "")
        return read_sealed(self.root / "rows" / f"{name}.json", name).get("rows")

    def check_writable(self) -> None:
        """Refuse a folder that can take no files, by a trial that leaves nothing behind."""
        for name in ("", "records", "vectors", "rows"):
            wanted = self.root.absolute() / name
            try:
                nearest = next(path for path in (wanted, *wanted.parents) if path.exists())
                with TemporaryFile(dir=nearest) as file:
                    file.write(bytes(2**16))
            except OSError as error:
                raise ValueError(f"Can't write in {wanted}: {error.strerror}.") from error

    def manifest(self) -> bytes:
        """The contents of this study's ``study.json``."""
        return _json(self.model_dump(mode="json", exclude_none=True))

    def add_rows(self, tasks: dict[str, dv.Task]) -> None:
        """Save the ``tasks``' test rows."""
        for name, key in self.rows.items():
            self._write_sealed("rows", key, {"rows": tasks[name].test})

    def add(self, cell: Cell, records: dict[Part, dict[str, Any]]) -> None:
        """Save a cell's new records. A failure never replaces a result, even another command's."""
        keys = self.keys(cell)
        for part, record in records.items():
            kept = read_sealed(self.root / "records" / f"{keys[part]}.json", keys[part])
            if "result" not in record and "result" in kept:
                self.stored[keys[part]] = kept
                continue
            if vector := record.get("vector"):
                write(self.root / "vectors" / f"{digest(vector)}.safetensors", vector)
                record = record | {"vector": digest(vector)}
            self.stored[keys[part]] = cell._asdict() | record
            self._write_sealed("records", keys[part], self.stored[keys[part]])

    def _write_sealed(self, folder: str, name: str, content: dict[str, Any]) -> None:
        sealed = content | {"checksum": fingerprint([name, content])}
        write(self.root / folder / f"{name}.json", _json(sealed))


def read_sealed(path: Path, name: str) -> dict[str, Any]:
    """A file's contents, or nothing if it is gone, damaged, or was written under another name."""
    with suppress(*DAMAGE):
        content = json.loads(path.read_bytes())
        if content.pop("checksum") == fingerprint([name, content]):
            return content
    return {}


def holds(path: Path, data: bytes) -> bool:
    return path.is_file() and path.read_bytes() == data


def write(path: Path, data: bytes) -> None:
    if holds(path, data):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():  # What it points to isn't ours to replace.
        path.unlink()
    with atomic_write(path) as scratch:
        scratch.write_bytes(data)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def fingerprint(data: Any) -> str:
    return digest(json.dumps(data, sort_keys=True, default=vars).encode())


def _json(data: dict[str, Any]) -> bytes:
    return (json.dumps(data, indent=1) + "\n").encode()
