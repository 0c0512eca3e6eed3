"""Running one cell of a study. A job carries its own rows, so a worker needs no files of ours."""

import gc
import random
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

import dyvec_tl as dv
from interp.studies.definition import HEAD_MULTIPLE, Arm, FitSettings, Study
from interp.studies.sources import other_latents

# A fit hooks the model, so a worker's threads take turns with it.
_lock = threading.Lock()
_loaded: dict[Any, tuple[Any, str]] = {}
_maps: dict[Any, dv.SharedMap] = {}  # Those learned on the loaded model, by their settings.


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
        identify_only: Give the model's digest, and run nothing.
    """

    study: Study
    cell: Cell
    task: dv.Task
    other_task: dv.Task
    placement: dict[str, Any]
    run: str
    identify_only: bool
    map_tasks: tuple[dv.Task, ...] = ()


def run_cell(job: Job) -> dict[str, Any]:
    """The cell's record: each arm's result, or why the cell failed."""
    with _lock:
        try:
            model, digest = _model(job)
            outcome = {} if job.identify_only else _run_arms(job, model)
        except Exception as error:  # Whatever goes wrong, the other cells go on.
            return failure(job.cell, error)
    facts = {"model_digest": digest, "classification": bool(job.task.labels)}
    return job.cell._asdict() | facts | outcome


def failure(cell: Cell, error: BaseException) -> dict[str, Any]:
    return cell._asdict() | {"error": f"{type(error).__name__}: {error}"}


def release_model() -> None:
    """Free this process's model now. It has reference cycles, so dropping it isn't enough."""
    if _loaded:
        _loaded.clear()
        _maps.clear()
        gc.collect()
        torch.cuda.empty_cache()


def _model(job: Job) -> tuple[Any, str]:
    """The job's model and its digest."""
    key = job.run, job.cell.model
    if key not in _loaded:
        release_model()  # First, so that two large models are never in memory together.
        model = dv.load_model(job.cell.model, dtype=job.study.dtype, **job.placement)
        _loaded[key] = model, dv.model_digest(model)
    return _loaded[key]


def _run_arms(job: Job, model: Any) -> dict[str, Any]:
    arms, shots = job.study.arms, job.task.sample(job.cell.shots, job.cell.seed)
    first, *rest = arms
    vector = _fit(job, arms[first], model, shots)
    methods: dict[str, Any] = {first: vector}
    seconds, skipped = {first: vector.fit_seconds}, {}
    for name in rest:
        try:
            start = time.perf_counter()
            methods[name] = _method(job, arms[name], model, vector)
            seconds[name] = time.perf_counter() - start
            if arms[name].shared:  # The map is learned once for all the cells.
                seconds[name] = methods[name].fit_seconds
        except dv.NotApplicableError as error:
            skipped[name] = str(error)

    # Methods with the same prompts share their prefixes, unless each is to be timed.
    groups: dict[Any, dict[str, Any]] = defaultdict(dict)
    for name, method in methods.items():
        groups[name if job.study.timed else getattr(method, "demonstrations", ())][name] = method
    records = {}
    for group in groups.values():
        try:
            results = dv.evaluate_each(
                model, group, job.task.test, stop_when_wrong=not job.study.timed
            )
        except dv.NotApplicableError as error:
            if first in group:
                raise
            skipped |= dict.fromkeys(group, str(error))
            continue
        for name, result in results.items():
            records[name] = _record(result, methods[name]) | {
                "fit_seconds": seconds[name],
                "inference_seconds": result.inference_seconds if job.study.timed else None,
            }
    return {"arms": records, "skipped": skipped}


def _method(job: Job, arm: Arm, model: Any, first: dv.DyVec) -> Any:
    store = not job.study.timed
    if arm.baseline and (more := _more_data(job, first.shots, arm.train, arm.unlabelled)):
        return _trained_on(more, arm.baseline, model, first, store)
    if arm.baseline:
        return dv.baselines.by_name(arm.baseline, model, first, train=job.task.train, store=store)
    if arm.transfer:
        unused = [row for row in job.task.train if row not in first.shots]
        if len(unused) < arm.transfer:
            raise dv.NotApplicableError(f"The task has only {len(unused)} other training rows.")
        others = replace(job.task, train=unused).sample(arm.transfer, job.cell.seed)
        return first.transfer(model, others, store=store)
    return _fit(job, arm, model, first.shots)


def _more_data(
    job: Job, shots: dv.Shots, train: int | None, unlabelled: int | None
) -> dict[str, Any]:
    """``fit``'s ``train`` and ``unlabelled``, from the training rows that aren't shots."""
    others, more = job.task.besides(shots), dict[str, Any]()
    if (train or 0) + (unlabelled or 0) > len(others.train):
        raise dv.NotApplicableError(f"The task has only {len(others.train)} other training rows.")
    if train:
        more["train"] = others.sample(train, job.cell.seed)
        others = others.besides(more["train"])
    if unlabelled:  # Not by task.sample, which reads the labels to balance them.
        rows = random.Random(job.cell.seed).sample(others.train, min(unlabelled, len(others.train)))
        more["unlabelled"] = [row.input for row in rows]
    return more


def _trained_on(more: dict[str, Any], name: str, model: Any, first: dv.DyVec, store: bool) -> Any:
    if name == "free":
        return dv.baselines.free_vector(
            model,
            first.shots,
            shots_per_prompt=first.shots_per_prompt,
            seed=first.seed,
            store=store,
            **more,
        )
    rows = dv.Shots([*first.shots, *more["train"]], first.labels)
    if name == "lora":
        return dv.baselines.lora(model, rows, seed=first.seed)
    return dv.baselines.probe(model, rows)


def _fit(job: Job, arm: Arm, model: Any, shots: dv.Shots) -> dv.DyVec:
    own = arm.model_dump(include=set(FitSettings.model_fields), exclude_none=True)
    options = job.study.fit.model_dump(exclude_none=True) | own
    options |= _more_data(job, shots, options.pop("train", None), options.pop("unlabelled", None))
    seed, adapter = job.cell.seed, dv.adapt(model)
    usual = dv.FitConfig.resolve(adapter, shots, recipe=options.get("recipe")).site
    site = options.get("site", "aha" if arm.shared else usual)
    if heads := HEAD_MULTIPLE.fullmatch(str(options.get("segments"))):
        wanted = adapter.n_heads * int(heads[1] or 1) / int(heads[2] or 1)
        options["segments"] = dv.nearest_divisor(adapter.width(site), wanted)
    if arm.latents != "eqr":
        shown = shots[: options.get("shots_per_prompt")]
        other = job.other_task.sample(len(shown), seed) if arm.latents == "other-task" else shown
        options["latents"] = other_latents(
            arm.latents, model, shown, other, site, seed, not job.study.timed
        )
    if not arm.shared:
        return dv.fit(model, shots, seed=seed, store=not job.study.timed, **options)
    latents = options.pop("latents", None)
    vector = _shared_map(job, model, options).vector(model, shots, store=not job.study.timed)
    return replace(vector.replace(latents=latents), seed=seed)


def _shared_map(job: Job, model: Any, options: dict[str, Any]) -> dv.SharedMap:
    """The arm's map, which is the same in every cell."""
    key = frozenset(options.items())
    if key not in _maps:
        _maps[key] = dv.fit_map(model, job.map_tasks, folds=0, **options)
    return _maps[key]


def _record(result: dv.Evaluation, method: Any) -> dict[str, Any]:
    record = {
        "correct": "".join(str(int(right)) for right in result.correct),
        "balanced_accuracy": result.balanced_accuracy,
        "collapsed": result.collapsed is not None,
        "prompt_tokens": result.prompt_tokens,
    }
    if isinstance(method, dv.DyVec):
        record |= {"alpha": method.alpha, "beta": method.beta, "segments": method.segments}
        record["positions"] = round(float(method.mask.sum()), 2)
    return record
