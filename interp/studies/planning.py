"""Checking a study, and finding the records that its folder lacks."""

import uuid
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

from filelock import FileLock

import dyvec_tl as dv
from dyvec_tl.evaluation.rows import LEARNED, REPEATED, fair_test, sampled
from dyvec_tl.files import StrPath
from dyvec_tl.tasks.named import NAMED_TASKS
from interp.studies.cells import Job
from interp.studies.definition import Cell, Part, Study
from interp.studies.folder import MANIFEST, StudyFolder, digest, fingerprint, holds, write
from interp.studies.methods import config_of, needs_first
from interp.studies.migrations import open_folder

_TESTS_OF_MASKS = ("faithfulness", "necessity")
"""The analyses that a circuit can take, since they need no latents."""


@dataclass(frozen=True)
class Plan:
    """What a run has to do.

    Attributes:
        jobs: Model by model, a check for each task, and then the cells that lack records. Those go
            seed by seed, so that a study that is stopped early has covered every task.
    """

    folder: StudyFolder
    tasks: dict[str, dv.Task]
    jobs: list[Job]

    @property
    def to_run(self) -> list[Job]:
        return [job for job in self.jobs if job.parts]

    def save(self, new: dict[Cell, dict[Part, dict[str, Any]]]) -> None:
        """Make this the study that the folder shows, and add some cells' ``new`` records.

        Another command may be running in the folder, so the two take turns here.
        """
        folder, path, manifest = self.folder, self.folder.root / MANIFEST, self.folder.manifest()
        folder.add_rows(self.tasks)
        if holds(path, manifest) and not new:  # A finished folder may be read-only.
            return
        with FileLock(folder.root / ".lock"):
            if path.exists() and not holds(path, manifest):
                self._set_aside(path)
            write(path, manifest)
            for cell, records in new.items():
                folder.add(cell, records)

    def _set_aside(self, path: Path) -> None:
        """Keep the study that the folder shows, if it has results that this one doesn't."""
        root, content = self.folder.root, path.read_bytes()
        aside = root / "earlier" / digest(content)
        if others := open_folder(root).finished() - self.folder.finished():
            write(aside / MANIFEST, content)
            warnings.warn(
                f"{len(others)} results in {root} aren't part of this study, or are from other "
                f"rows or another version of dyvec-tl. They are kept, and open as {aside}.",
                stacklevel=4,
            )


def plan(study: Study, path: StrPath, data_dir: StrPath | None, placement: dict[str, Any]) -> Plan:
    """Refuse a study that can't run, or else list its jobs. This writes nothing."""
    if not isinstance(study, Study):
        raise ValueError(
            "This isn't a Study that can run. A stored one can't if it used a setting that no "
            "longer exists, and its results' notes name that setting."
        )
    if fault := next(_faults(study), None):
        raise ValueError(fault)
    root = Path(path).expanduser()
    old = open_folder(root) if (root / MANIFEST).exists() else StudyFolder(root=root, study=study)
    if old.root != root:
        raise ValueError(f"{root} was set aside, and can only be read. Run in {old.root}.")
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as said:
        tasks = _load_tasks(study, data_dir)
    notes = [str(one.message) for one in said if issubclass(one.category, UserWarning)]
    # Not refused: leaving arms out of a sound study can bring this about.
    for key in overridden_defaults(study):
        notes.append(f"fit.{key} has no effect, since every arm that is fitted has its own.")
    for task in tasks.values():
        _check_arms(study, task)
    folder = StudyFolder(
        root=root,
        version=version("dyvec-tl"),
        study=study,
        notes=list(dict.fromkeys(notes)),
        rows={name: _rows_hash(task) for name, task in tasks.items()},
        models=old.models,
        hashes=dict.fromkeys(study.checkpoints, _hashes(study)),
    )
    for note in folder.notes:
        warnings.warn(note, stacklevel=3)
    jobs, run = list[Job](), uuid.uuid4().hex
    for model in study.checkpoints:
        for name, task in tasks.items():
            jobs.append(Job(study, Cell(model, name, max(study.shots), 0), task, placement, run))
        for seed, name, shots in product(range(study.seeds), tasks, study.shots):
            job = Job(study, Cell(model, name, shots, seed), tasks[name], placement, run)
            if (job := _with_missing_parts(job, folder)).parts:
                jobs.append(job)
    return Plan(folder, tasks, jobs)


def _faults(study: Study) -> Iterator[str]:
    """A sentence for each reason not to run the study that its settings alone show."""
    for what, size, most in [
        ("cells", study.cell_count, 10_000),
        ("arms", len(study.arms), 200),
        ("shots", max(study.shots), 1_000),
    ]:
        if size > most:
            yield f"The study has {size:,} {what}, and the limit is {most:,}. Use fewer."
    for task in study.reading.keys() - study.tasks:
        yield f"The study says how to read {task!r}, which isn't one of its tasks."
    yield from _faults_of_arms(study)
    needing = [f"The arm {n!r}" for n, arm in study.arms.items() if arm.frozen or arm.transfer]
    needing += [f"The analysis {name!r}" for name in study.analyses if name not in _TESTS_OF_MASKS]
    if study.arms[study.first].circuit and needing:
        yield (
            f"{needing[0]} needs the first arm's latents, but {study.first!r} is a circuit, which "
            "has none. Put a vector first."
        )


def _faults_of_arms(study: Study) -> Iterator[str]:
    baselines = [*dv.baselines.NAMES, "instruction", "contrast"]
    for name, arm in study.arms.items():
        if arm.baseline not in (None, *baselines):
            yield f"The arm {name!r} needs one of the baselines {', '.join(baselines)}."
        given = arm.model_dump(exclude_defaults=True)
        if unused := [key for key in given if key not in arm.usable_keys]:
            yield (
                f"The {arm.kind} arm {name!r} doesn't use {', '.join(unused)}. Give each setting "
                "only to the arms that use it."
            )
        if arm.frozen and arm.latents == "eqr":
            yield f"The frozen arm {name!r} needs other latents, or it repeats the first arm."


def overridden_defaults(study: Study) -> list[str]:
    """The keys of ``fit`` that reach no arm, because each gives its own or has no use for them."""
    reaching = {key for arm in study.arms.values() if arm.fits for key in study.inherited_by(arm)}
    return [key for key, value in study.fit if value is not None and key not in reaching]


def _load_tasks(study: Study, data_dir: StrPath | None) -> dict[str, dv.Task]:
    """The tasks, with only the test rows in use."""
    if data_dir and not any(Path(data_dir, name).expanduser().is_dir() for name in study.tasks):
        if set(study.tasks) & set(NAMED_TASKS):
            raise ValueError(f"The data folder {data_dir} holds none of the study's tasks.")
        warnings.warn(f"The data folder {data_dir} has no effect on these tasks.", stacklevel=2)
    tasks = {}
    for name in study.tasks:
        try:
            task = dv.load_task(name, data_dir=data_dir, **study.reading_of(name))
        except ValueError as error:
            if " --" not in str(error):
                raise
            keys = "--input-column is the key input_column, and --no-header is header = false"
            raise ValueError(f"{error} In a study, a flag such as {keys}.") from error
        tasks[name] = _for_testing(study, task)
    return tasks


def _for_testing(study: Study, task: dv.Task) -> dv.Task:
    """Any training row may be drawn by some seed, and all the cells need the same test rows."""
    task = fair_test(task, [dv.Prompted(dv.Template(), None, tuple(task.train))])
    reasons = {LEARNED: "also occur in the training rows", REPEATED: "repeat another's input"}
    for key in filter(task.dropped.get, reasons):
        message = f"left out {task.dropped[key]} test rows, since they {reasons[key]}"
        warnings.warn(f"{task.name}: {message}.", stacklevel=2)
    rows = with_papers_rows(task) if study.protocol == "paper" else task.test
    rows = sampled(rows, study.limit, 0, by_label=bool(task.labels)) if study.limit else rows
    if absent := sorted(set(task.labels or ()) - {row.output for row in rows}):
        message = f"none of the {len(rows)} test rows in use has the labels {absent[:6]}"
        warnings.warn(f"{task.name}: {message}.", stacklevel=2)
    return replace(task, test=rows)


def with_papers_rows(task: dv.Task) -> list[dv.Example]:
    """The test rows. The paper's ADE is balanced, so ours takes its classes in turn."""
    if task.name != "ade" or not task.labels:
        return task.test
    by_label = [[row for row in task.test if row.output == label] for label in task.labels]
    return [row for turn in zip(*by_label, strict=False) for row in turn]


def _check_arms(study: Study, task: dv.Task) -> None:
    """Resolve each arm's settings for the task, so that a mistake is refused before any work."""
    shots = dv.Shots(task.train[: max(study.shots)], task.labels)
    for name, arm in study.arms.items():
        try:
            if arm.fits:
                config_of(study.settings_of(arm), shots)
        except (ValueError, TypeError) as error:
            raise ValueError(f"The arm {name!r} can't run on {task.name}: {error}") from error


def _with_missing_parts(job: Job, folder: StudyFolder) -> Job:
    """The job for the cell's records that are absent, damaged, failures or skips.

    A skip's cause, such as a package that wasn't installed, may be gone, unless it is ``lasting``.
    """
    study, keys, first = job.study, folder.keys(job.cell), Part("arms", job.study.first)
    stored = {part: folder.stored.get(key, {}) for part, key in keys.items()}
    missing = {part for part in keys if not stored[part].keys() & {"result", "lasting"}}
    family, vector = {first, *(part for part in keys if needs_first(study, part))}, None
    if missing & family:
        vector = folder.vector(folder.results(job.cell) or {}, study.first)
        if vector is None:  # The first arm runs again, and so does all that is made from it.
            missing |= family
    parts: dict[str, Part] = {}
    for part in filter(missing.__contains__, keys):
        parts.setdefault(keys[part], part)  # Arms with the same settings share one record.
    return replace(job, parts=tuple(parts.values()), first=vector)


def _hashes(study: Study) -> dict[str, dict[str, str]]:
    """A hash of all that each arm and analysis depends on, besides its cell, model and rows.

    The library's version counts, since defaults and methods change between releases.
    """
    common = [version("dyvec-tl"), study.protocol, study.score, study.timed]
    own = {
        name: arm.model_dump(exclude_defaults=True, exclude={"paper"}) | study.settings_of(arm)
        for name, arm in study.arms.items()
    }
    first = own[study.first]
    arms = {name: [own[name], None if arm.fits else first] for name, arm in study.arms.items()}
    return {
        "arms": {name: fingerprint([common, settings]) for name, settings in arms.items()},
        "analyses": {name: fingerprint([common, name, first]) for name in study.analyses},
    }


def _rows_hash(task: dv.Task) -> str:
    alternatives = [getattr(output, "__dict__", None) for _, output in (*task.train, *task.test)]
    return fingerprint([task.train, task.test, alternatives, task.labels, task.instruction])
