"""Opening a study's folder of any format version. Older ones are migrated in memory alone."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dyvec_tl.files import StrPath
from interp.studies.definition import Cell, Outline, Study
from interp.studies.folder import DAMAGE, FORMAT_VERSION, MANIFEST, StudyFolder, digest, fingerprint

# The defaults of versions 1 and 2, besides None. A cell's stamp is a hash of the other settings.
_DEFAULTS = {"question": "", "shots": [8], "seeds": 3, "fit": {}, "timed": False, "map_tasks": []}
_DEFAULTS |= {"analyses": [], "protocol": "ours", "latents": "eqr", "paper": {}}
_DEFAULTS |= {"shared": False, "frozen": False}
_TEMPLATE = {"format": "Q: {input}\nA: {output}", "chat": False, "multiline": False}
_TEMPLATE |= {"separator": "\n\n", "instruction": "", "own_opening": True}
_UNSTAMPED = ("name", "question", "seeds", "arms", "models", "tasks", "shots", "analyses")
# The keys that each kind of arm, and each baseline, had a use for in versions 1 and 2.
_MAP_KEYS = {"site", "segments", "search", "steps", "template", "budget", "answer_latents"}
_KINDS = {"baseline": set(), "transfer": set(), "frozen": {"latents"}}
_KINDS |= {"map": {"latents", "template"}, "shared": {"latents", *_MAP_KEYS}}
_BASELINES = {"lora": {"train"}, "probe": {"train"}, "free": {"train", "unlabelled"}}
_BASELINES |= {"instruction": {"instruction"}, "contrast": {"layers"}}
_Amount = Annotated[float, Field(ge=0)]


def open_folder(folder: StrPath) -> StudyFolder:
    path = Path(folder).expanduser()
    if not (path / MANIFEST).is_file():
        raise ValueError(f"{path} isn't a study's folder: it has no {MANIFEST}.")
    content, real = (path / MANIFEST).read_bytes(), path.resolve()
    # A study that was set aside is in earlier/HASH, and its records stay in the folder above that.
    root = real.parents[1] if real.name == digest(content) else path
    try:
        manifest = json.loads(content)
        if (found := manifest["format_version"]) in (1, 2, FORMAT_VERSION):
            return _migrated(root, manifest)
    except DAMAGE as error:
        raise ValueError(f"{path / MANIFEST} is damaged: {error!r:.200}") from error
    raise ValueError(
        f"{path} has format version {found}, and this release reads up to version "
        f"{FORMAT_VERSION}. Upgrade dyvec-tl."
    )


def _migrated(root: Path, manifest: dict[str, Any]) -> StudyFolder:
    stored = manifest["study"]
    study, notes = _as_stored(stored)
    fields: Any = manifest | {"root": root, "study": study}
    if manifest["format_version"] == FORMAT_VERSION:
        folder = StudyFolder(**fields)
    else:
        arms = {name: _given(arm) for name, arm in stored["arms"].items()}
        folder = _OlderFolder(**fields, given=_given(stored) | {"arms": arms})
        notes += _caveats(folder)
    if tasks := stored.get("map_tasks"):
        notes.append(
            f"Each shared arm's gates were learned with one seed, on {', '.join(tasks)}. The "
            "intervals don't cover that seed, and the fitting times leave that learning out."
        )
    folder.notes += notes
    return folder


def _as_stored(stored: dict[str, Any]) -> tuple[Outline, list[str]]:
    """The ``Study`` or, failing that, its outline with a note for each setting that is gone."""

    def in_use(table: dict[str, Any]) -> dict[str, Any]:
        """Earlier releases also stored the keys that a study didn't use."""
        unused = [key for key in ("shared", "readers", "map_tasks") if not table.get(key)]
        return {k: v for k, v in table.items() if v is not None and k not in unused}

    arms = {name: in_use(arm) for name, arm in stored["arms"].items()}
    settings: Any = in_use(stored) | {"arms": arms, "fit": in_use(stored["fit"])}
    outline, notes = Outline(**settings), []
    try:
        return Study(**settings), []
    except ValidationError as error:
        for place in filter(None, (problem["loc"] for problem in error.errors())):
            name, table, key = "The study", settings, place[0]
            if key == "arms":
                name, table, key = f"The arm {place[1]!r}", arms[place[1]], place[2]
            elif key == "fit":
                name, table, key = "[fit]", settings["fit"], place[1]
            notes.append(f"{name} ran with {key} = {table[key]!r}, which is no longer allowed.")
    return outline, list(dict.fromkeys(notes))


def _given(table: dict[str, Any], defaults: Any = _DEFAULTS) -> dict[str, Any]:
    """The settings that differ from their defaults."""
    inner = {"fit": _DEFAULTS, "template": _TEMPLATE}
    table = table | {key: _given(table[key], inner[key]) for key in inner if table.get(key)}
    return {k: v for k, v in table.items() if v is not None and v != defaults.get(k)}


def _caveats(folder: "_OlderFolder") -> Iterator[str]:
    """What earlier releases let pass with a warning, and today's makes right or refuses."""
    study, finished = folder.study, [record for record in folder.cells() if "arms" in record]
    for model in study.models:
        if len({r.get("model_digest") for r in finished if r["model"] == model}) > 1:
            yield f"Some cells don't record which model {model!r} was, so it may have changed."
    fit, arms = folder.given.get("fit", {}), folder.given["arms"]
    first = fit | arms[study.first]
    for name, arm in arms.items():
        learns_from = _BASELINES.get(arm.get("baseline"), set())
        if kind := next((kind for kind in _KINDS if kind in arm), None):
            given = fit | arm if kind in ("map", "shared") else arm
            if unused := sorted(given.keys() - {kind, "paper", *_KINDS[kind], *learns_from}):
                yield f"The {kind} arm {name!r} doesn't use {', '.join(unused)}."
        decided = {"site", "search", "segments", "strategies"}
        decided |= {"budget"} if arm.get("recipe") == "map" else set()
        if "recipe" in arm and (lost := sorted(decided & fit.keys() - arm.keys())):
            yield f"The arm {name!r} isn't its recipe, since [fit] overrode its {', '.join(lost)}."
        if lost := sorted(learns_from & first.keys() - arm.keys()):
            yield f"The baseline {name!r} didn't get the first arm's {' and '.join(lost)} rows."


class _Score(BaseModel):
    """An arm's result in version 1, which has no checksum to show damage."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    correct: Annotated[str, Field(pattern="^[01]+$")]
    balanced_accuracy: Annotated[float, Field(ge=0, le=1)] | None
    collapsed: bool
    prompt_tokens: _Amount
    fit_seconds: _Amount
    inference_seconds: _Amount | None
    alpha: float = 0
    beta: float = 0
    segments: int = 1
    positions: _Amount = 0


class _OlderFolder(StudyFolder):
    """Versions 1 and 2 have one file for all of a cell's results, and name files by position."""

    given: dict[str, Any]
    inputs: dict[str, str]
    model_digests: dict[str, str] = Field({})

    def cells(self) -> list[dict[str, Any]]:
        found, rows = {}, dict[str, int]()
        for path in self.root.glob("cells/*.json"):
            with suppress(*DAMAGE):
                record = json.loads(path.read_bytes())
                if self._belongs(record, path.stem) and self._is_whole(record):
                    found[Cell.of(record)] = record
                    rows[record["task"]] = max([rows.get(record["task"], 0), *_lengths(record)])
        whole = {cell for cell, record in found.items() if _lengths(record) <= {rows[cell.task]}}
        return [found[cell] for cell in self.in_order(whole)]

    def finished(self) -> set[str]:
        return {f"{r['study']} {arm}" for r in self.cells() for arm in r.get("arms", ())}

    def test_rows(self, task: str) -> list[list[str]] | None:
        with suppress(*DAMAGE):
            path = self.root / "rows" / f"task{self.study.tasks.index(task)}.json"
            kept = json.loads(path.read_bytes())
            if _checksum_holds(kept) and kept["of"] == self.inputs[f"rows of {task}"]:
                return kept["rows"]
        return None

    def _belongs(self, record: dict[str, Any], name: str) -> bool:
        """Whether the record is from this study and its model, and is in its own cell's file."""
        cell, arms = Cell.of(record), self.given["arms"]
        model, task = self.study.models.index(cell.model), self.study.tasks.index(cell.task)
        ran = [*record.get("arms", ()), *record.get("skipped", ())]
        version_1 = [self.given | {"arms": list(arms.items())} | self.inputs, cell]
        version_2 = [
            {key: value for key, value in self.given.items() if key not in _UNSTAMPED},
            {arm: {k: v for k, v in arms[arm].items() if k != "paper"} for arm in ran},
            [self.inputs.get(key) for key in ("version", f"rows of {cell.task}")],
            cell,
        ]
        return (
            record["study"] in (fingerprint(version_1), fingerprint(version_2))
            and record.get("model_digest") in (None, self.model_digests.get(cell.model))
            and name == f"model{model}-task{task}-shots{cell.shots}-seed{cell.seed}"
        )

    def _is_whole(self, record: dict[str, Any]) -> bool:
        if "checksum" in record or "error" in record:
            return "checksum" not in record or _checksum_holds(record)
        scores = {name: _Score.model_validate(arm) for name, arm in record["arms"].items()}
        has_classes = scores[self.study.first].balanced_accuracy is not None
        has_all_arms = sorted([*scores, *record["skipped"]]) == sorted(self.study.arms)
        return (
            has_all_arms and len(_lengths(record)) == 1 and record["classification"] is has_classes
        )


def _checksum_holds(content: dict[str, Any]) -> bool:
    return content["checksum"] == fingerprint({k: v for k, v in content.items() if k != "checksum"})


def _lengths(record: dict[str, Any]) -> set[int]:
    """The numbers of rows that a cell's arms scored. Damage tends to cut rows off."""
    return {len(arm["correct"]) for arm in record.get("arms", {}).values()}
