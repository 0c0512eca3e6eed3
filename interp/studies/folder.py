"""A study's folder: ``study.json`` for its settings, and a file in ``cells/`` for each cell."""

import hashlib
import json
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Self

from dyvec_tl.files import StrPath, atomic_write
from interp.studies.cells import Cell
from interp.studies.definition import Study

FORMAT_VERSION = 1
_MANIFEST = "study.json"


@dataclass(frozen=True)
class StudyFolder:
    """A study on disk.

    Attributes:
        inputs: What else the results depend on: the library's version, and a hash of each task.
    """

    path: Path
    study: Study
    inputs: dict[str, str]

    @classmethod
    def open(cls, folder: StrPath) -> Self:
        path = Path(folder).expanduser()
        if not (path / _MANIFEST).is_file():
            raise ValueError(f"{path} isn't a study's folder: it has no {_MANIFEST}.")
        try:
            manifest = json.loads((path / _MANIFEST).read_bytes())
            if (found := manifest["format_version"]) == FORMAT_VERSION:
                return cls(path, Study(**manifest["study"]), manifest["inputs"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path / _MANIFEST} is damaged: {error!r:.200}") from error
        raise ValueError(
            f"{path} has format version {found}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade dyvec-tl."
        )

    @classmethod
    def claim(cls, folder: StrPath, study: Study, inputs: dict[str, str]) -> Self:
        """Start a folder, or take up one that was made with exactly these settings."""
        wanted = cls(Path(folder).expanduser(), study, inputs)
        if (wanted.path / _MANIFEST).exists():
            old, new = cls.open(folder)._identity(), wanted._identity()
            if changed := [key for key in old | new if old.get(key) != new.get(key)]:
                raise ValueError(
                    f"{wanted.path} holds a study with other settings ({', '.join(changed)}). "
                    "Repeat its command to resume it, or choose another folder."
                )
        elif any(wanted.path.glob("cells/*")):
            raise ValueError(f"{wanted.path} has cells but no {_MANIFEST}; choose another folder.")
        else:
            wanted.path.mkdir(parents=True, exist_ok=True)
            manifest = {
                "format_version": FORMAT_VERSION,
                "study": study.model_dump(),
                "inputs": inputs,
            }
            _write(wanted.path / _MANIFEST, manifest)
        return wanted

    @property
    def cells(self) -> list[Cell]:
        """Seed by seed, so that a study that is stopped early has covered every task."""
        study = self.study
        grid = product(study.models, range(study.seeds), study.tasks, study.shots)
        return [Cell(model, task, shots, seed) for model, seed, task, shots in grid]

    def read(self, cell: Cell) -> dict[str, Any] | None:
        """The cell's record, unless it is missing, damaged, or from another study."""
        try:
            record = json.loads(self._file(cell).read_bytes())
            return record if record["study"] == self._stamp(cell) else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def write(self, cell: Cell, record: dict[str, Any]) -> None:
        (self.path / "cells").mkdir(exist_ok=True)
        _write(self._file(cell), record | {"study": self._stamp(cell)})

    def _identity(self) -> dict[str, Any]:
        settings = self.study.model_dump(mode="json", exclude_defaults=True)
        return settings | {"arms": list(settings["arms"].items())} | self.inputs

    def _stamp(self, cell: Cell) -> str:
        return fingerprint([self._identity(), cell])

    def _file(self, cell: Cell) -> Path:
        model, task = self.study.models.index(cell.model), self.study.tasks.index(cell.task)
        return (
            self.path / "cells" / f"model{model}-task{task}-shots{cell.shots}-seed{cell.seed}.json"
        )


def fingerprint(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


def _write(path: Path, data: dict[str, Any]) -> None:
    with atomic_write(path) as scratch:
        scratch.write_text(json.dumps(data, indent=1) + "\n")
