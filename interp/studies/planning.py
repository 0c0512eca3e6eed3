"""Checking a study, and finding the records that its folder lacks. It writes nothing."""

import uuid
import warnings
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import dyvec_tl as dv
from dyvec_tl.files import StrPath
from dyvec_tl.methods.shared_map import describe
from interp.studies import checks
from interp.studies.definition import Study
from interp.studies.folder import MANIFEST, StudyFolder, digest, fingerprint, write
from interp.studies.inputs import load_maps, load_tasks
from interp.studies.jobs import Cell, Job, Part
from interp.studies.methods import config_of, needs_first
from interp.studies.migrations import open_folder


@dataclass(frozen=True)
class Plan:
    """What a run has to do.

    Attributes:
        jobs: Model by model, a check for each task, and then the cells that lack records. Those go
            seed by seed, so that a study that is stopped early has covered every task.
        earlier: The folder's ``study.json``, if that shows results which this study doesn't.
    """

    folder: StudyFolder
    tasks: dict[str, dv.Task]
    jobs: list[Job]
    earlier: bytes | None

    @property
    def to_run(self) -> list[Job]:
        return [job for job in self.jobs if job.parts]

    def save(self) -> None:
        """Make this the folder's study. The earlier one is kept first, so a crash loses nothing."""
        if self.earlier:
            write(self.folder.root / "earlier" / digest(self.earlier) / MANIFEST, self.earlier)
        self.folder.save(self.tasks)


def plan(study: Study, path: StrPath, data_dir: StrPath | None, placement: dict[str, Any]) -> Plan:
    if fault := next(checks.faults(study), None):
        raise ValueError(fault)
    root = Path(path).expanduser()
    old = open_folder(root) if (root / MANIFEST).exists() else StudyFolder(root=root, study=study)
    if old.root != root:
        raise ValueError(f"{root} was set aside, and can only be read. Run in {old.root}.")
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as said:
        tasks, map_tasks = load_tasks(study, data_dir)
        maps = {model: load_maps(study, model) for model in study.models}
    notes = [str(one.message) for one in said if issubclass(one.category, UserWarning)]
    # Not refused: leaving arms out of a sound study can bring this about.
    for key in checks.overridden_defaults(study):
        notes.append(f"fit.{key} has no effect, since every arm that is fitted has its own.")
    folder = StudyFolder(
        root=root,
        version=version("dyvec-tl"),
        study=study,
        notes=list(dict.fromkeys(notes)),
        rows={name: _rows_hash(task) for name, task in tasks.items()},
        models=old.models,
        hashes={model: _hashes(study, maps[model], map_tasks) for model in study.models},
    )
    jobs, run = list[Job](), uuid.uuid4().hex
    for model in study.models:
        if fault := next(checks.reader_faults(study, maps[model]), None):
            raise ValueError(fault)
        bare = {}
        for name, task in tasks.items():
            cell = Cell(model, name, max(study.shots), 0)
            bare[name] = Job(study, cell, task, placement, run, map_tasks, maps[model])
            _check_arms(bare[name])
        jobs += bare.values()
        for seed, name, shots in product(range(study.seeds), tasks, study.shots):
            job = replace(bare[name], cell=Cell(model, name, shots, seed))
            if (job := _with_missing_parts(job, folder)).parts:
                jobs.append(job)
    for note in folder.notes:
        warnings.warn(note, stacklevel=3)
    earlier = None
    if others := old.finished() - folder.finished():
        earlier = (root / MANIFEST).read_bytes()
        warnings.warn(
            f"{len(others)} results in {root} aren't part of this study, or are from other rows or "
            "another version of dyvec-tl. They are kept: once a cell has run, the earlier study "
            f"opens as {root / 'earlier' / digest(earlier)}.",
            stacklevel=3,
        )
    return Plan(folder, tasks, jobs, earlier)


def _check_arms(job: Job) -> None:
    """Resolve each arm's settings for the task, so that a mistake is refused before any work."""
    shots = dv.Shots(job.task.train[: job.cell.shots], job.task.labels)
    for name in (name for name, arm in job.study.arms.items() if arm.fits):
        try:
            config_of(job, name, shots)
        except (ValueError, TypeError) as error:
            raise ValueError(f"The arm {name!r} can't run on {job.task.name}: {error}") from error


def _with_missing_parts(job: Job, folder: StudyFolder) -> Job:
    """The job for the cell's records that are absent, damaged or failures."""
    study, keys, first = job.study, folder.keys(job.cell), Part("arms", job.study.first)
    stored = {part: folder.stored.get(key, {}) for part, key in keys.items()}
    missing = {part for part in keys if not stored[part].keys() & {"result", "skipped"}}
    family, vector = {first, *(part for part in keys if needs_first(study, part))}, None
    if missing & family:
        vector = folder.vector(folder.results(job.cell) or {}, study.first)
        if vector is None:  # The first arm runs again, and so does all that is made from it.
            missing |= family
    parts: dict[str, Part] = {}
    for part in filter(missing.__contains__, keys):
        parts.setdefault(keys[part], part)  # Arms with the same settings share one record.
    return replace(job, parts=tuple(parts.values()), first=vector)


def _hashes(
    study: Study, maps: dict[str, dv.SharedMap], map_tasks: list[dv.Task]
) -> dict[str, dict[str, str]]:
    """A hash of all that each arm and analysis depends on, besides its cell, model and rows.

    The library's version counts, since defaults and methods change between releases.
    """
    common, own = [version("dyvec-tl"), study.protocol, study.score, study.timed], {}
    learned_on = [(task.name, _rows_hash(task)) for task in map_tasks]
    for name, arm in study.arms.items():
        settings = arm.model_dump(exclude_defaults=True, exclude={"paper"}) | study.settings_of(arm)
        own[name] = [settings, learned_on if arm.shared else None]
        if shared := maps.get(name):
            facts = describe(shared).model_dump(mode="json", exclude={"fit_seconds"})
            own[name] += [facts, shared.mask.tolist(), shared.probs.tolist()]
    first = own[study.first]
    arms = {name: [own[name], None if arm.fits else first] for name, arm in study.arms.items()}
    return {
        "arms": {name: fingerprint([common, settings]) for name, settings in arms.items()},
        "analyses": {name: fingerprint([common, name, first]) for name in study.analyses},
    }


def _rows_hash(task: dv.Task) -> str:
    alternatives = [getattr(output, "__dict__", None) for _, output in (*task.train, *task.test)]
    return fingerprint([task.train, task.test, alternatives, task.labels, task.instruction])
