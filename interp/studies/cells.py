"""Running one cell of a study. A job carries its own rows, so a worker needs no files of ours."""

import threading
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import dyvec_tl as dv
from interp.studies.definition import HEAD_MULTIPLE, Arm, FitSettings, Study
from interp.studies.sources import other_latents

# A fit hooks the model, so a worker's threads take turns with it.
_lock = threading.Lock()
_loaded: dict[Any, Any] = {}


class Cell(NamedTuple):
    """A point in the grid."""

    model: str
    task: str
    shots: int
    seed: int


@dataclass(frozen=True)
class Job:
    """A cell, with all that running it takes."""

    study: Study
    cell: Cell
    task: dv.Task
    other_task: dv.Task
    placement: dict[str, str | None]


def run_cell(job: Job) -> dict[str, Any]:
    """The cell's record: each arm's result, or why the cell failed."""
    with _lock, warnings.catch_warnings():
        warnings.simplefilter("ignore", dv.CollapseWarning)  # Collapse is in the record.
        try:
            outcome = _run_arms(job, _model(job))
        except Exception as error:  # Whatever goes wrong, the other cells go on.
            return failure(job.cell, error)
    return job.cell._asdict() | {"classification": bool(job.task.labels)} | outcome


def failure(cell: Cell, error: BaseException) -> dict[str, Any]:
    return cell._asdict() | {"error": f"{type(error).__name__}: {error}"}


def release_model() -> None:
    _loaded.clear()


def _model(job: Job) -> Any:
    key = job.cell.model, job.study.dtype, *job.placement.values()
    if key not in _loaded:
        release_model()  # First, so that two large models are never in memory together.
        _loaded[key] = dv.load_model(job.cell.model, dtype=job.study.dtype, **job.placement)
    return _loaded[key]


def _run_arms(job: Job, model: Any) -> dict[str, Any]:
    arms, shots = job.study.arms, job.task.sample(job.cell.shots, job.cell.seed)
    first, *rest = (name for name, arm in arms.items() if not arm.baseline)
    vectors, skipped = {first: _fit(job, arms[first], model, shots)}, {}
    for name in rest:
        try:
            if count := arms[name].transfer:
                others = _other_shots(job, shots, count)
                vectors[name] = vectors[first].transfer(model, others, store=job.study.store)
            else:
                vectors[name] = _fit(job, arms[name], model, shots)
        except ValueError as error:
            skipped[name] = str(error)

    baselines = {name: arm.baseline for name, arm in arms.items() if arm.baseline}
    # With baselines, the first vector is timed by itself, as each of them is.
    shared = {name: v for name, v in vectors.items() if name != first or not baselines}
    results = dv.evaluate_each(model, shared, job.task.test)
    seconds = {name: None if arms[name].transfer else v.fit_seconds for name, v in vectors.items()}
    if baselines:
        comparison = dv.compare(
            model, vectors[first], job.task, baselines.values(), store=job.study.store
        )
        for name, method in {first: "dyvec", **baselines}.items():
            if method in comparison.skipped:
                skipped[name] = comparison.skipped[method]
            else:
                results[name], seconds[name] = comparison[method], comparison.fit_seconds[method]
    records = {name: _record(r, seconds[name], vectors.get(name)) for name, r in results.items()}
    return {"arms": records, "skipped": skipped}


def _fit(job: Job, arm: Arm, model: Any, shots: dv.Shots) -> dv.DyVec:
    own = arm.model_dump(include=set(FitSettings.model_fields), exclude_none=True)
    options = job.study.fit.model_dump(exclude_none=True) | own
    steps = {"steps": options.pop("steps")} if "steps" in options else {}
    options["search"] = dv.search.SEARCHES[options.get("search", "reinforce")](**steps)
    site, seed, cfg = options.get("site", "sar"), job.cell.seed, model.cfg
    if heads := HEAD_MULTIPLE.fullmatch(str(options.get("segments"))):
        wanted = cfg.n_heads * int(heads[1] or 1) / int(heads[2] or 1)
        width = cfg.n_heads * cfg.d_head if site == "aha" else cfg.d_model
        divisors = (n for n in range(width, 0, -1) if width % n == 0)
        options["segments"] = min(divisors, key=lambda n: abs(n - wanted))
    if arm.latents != "eqr":
        other = job.other_task.sample(len(shots), seed) if arm.latents == "other-task" else shots
        options["latents"] = other_latents(
            arm.latents, model, shots, other, site, seed, job.study.store
        )
    return dv.fit(model, shots, seed=seed, store=job.study.store, **options)


def _other_shots(job: Job, shots: dv.Shots, count: int) -> dv.Shots:
    unused = [row for row in job.task.train if row not in shots]
    return dv.Task(job.task.name, unused, [], job.task.labels).sample(count, job.cell.seed)


def _record(
    result: dv.Evaluation, fit_seconds: float | None, vector: dv.DyVec | None
) -> dict[str, Any]:
    record = {
        "correct": "".join(str(int(right)) for right in result.correct),
        "balanced_accuracy": result.balanced_accuracy,
        "collapsed": result.collapsed is not None,
        "prompt_tokens": result.prompt_tokens,
        "fit_seconds": fit_seconds,
        "inference_seconds": result.inference_seconds,
    }
    if vector is not None:
        record |= {"alpha": vector.alpha, "beta": vector.beta, "segments": vector.segments}
        record["positions"] = round(float(vector.mask.sum()), 2)
    return record
