"""Running one cell of a study."""

import gc
import json
import threading
import time
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import dyvec_tl as dv
from interp.analyses import controls, faithfulness, necessity, portability, strength
from interp.studies import protocol
from interp.studies.jobs import Cell, Job
from interp.studies.methods import Maker
from interp.studies.records import fingerprint
from interp.studies.reuse import Reuse

_TRIAL_ROWS = 16
_ANALYSES: dict[str, Any] = {
    "faithfulness": faithfulness.faithfulness,
    "necessity": necessity.necessity,
    "controls": controls.controls,
    "portability": portability.portability,
    "strength_sweep": strength.strength_sweep,
}
# A fit hooks the model, so a worker's threads take turns with it.
_lock = threading.RLock()
_loaded: dict[Any, tuple[Any, str]] = {}
_fits: dict[Any, Reuse] = {}


def run_cell(job: Job) -> dict[str, Any]:
    """The cell's record: each arm's result, or why the cell failed."""
    with _lock:
        try:
            model, digest = _model(job)
            outcome = {} if job.identify_only else _run_arms(job, model)
        except Exception as error:  # Whatever goes wrong, the other cells go on.
            return failure(job.cell, error)
    facts = {"model_digest": digest, "classification": bool(job.task.labels)}
    facts["prompt_digest"] = _prompt_digest(model)
    return job.cell._asdict() | facts | outcome


def run_cell_on_a_worker(job: Job) -> tuple[dict[str, Any], list[Warning]]:
    """The record, and the warnings that the worker's own output would swallow."""
    with _lock, warnings.catch_warnings(record=True) as caught:
        return run_cell(job), [UserWarning(str(one.message)) for one in caught]


def trial_seconds(job: Job) -> float:
    """About how long the job takes, from its fits and a few of its test rows."""
    rows, (model, _) = job.task.test, _model(job)
    short = replace(job, task=replace(job.task, test=rows[:_TRIAL_ROWS]))
    first, methods, seconds, _ = _fit_arms(short, model)
    start = time.perf_counter()
    _score(short, model, methods, {})
    _analyse(short, model, first)
    scoring = (time.perf_counter() - start) * len(rows) / len(short.task.test)
    return sum(seconds.values()) + scoring


def failure(cell: Cell, error: BaseException) -> dict[str, Any]:
    return cell._asdict() | {"error": f"{type(error).__name__}: {error}"}


def release_model() -> None:
    """Free this process's model now. It has reference cycles, so dropping it isn't enough."""
    if _loaded:
        _loaded.clear()
        _fits.clear()
        gc.collect()
        torch.cuda.empty_cache()


def _model(job: Job) -> tuple[Any, str]:
    """The job's model and its digest."""
    key = job.run, job.cell.model
    if key not in _loaded:
        release_model()  # First, so that two large models are never in memory together.
        model = dv.load_model(job.cell.model, dtype=job.study.dtype, **job.placement)
        _loaded[key] = model, dv.model_digest(model)
        _fits[key] = Reuse(_loaded[key][1] + _prompt_digest(model), job.study.timed)
    return _loaded[key]


def _prompt_digest(model: Any) -> str:
    """How the model's prompts open and end, which a tokenizer's settings can change."""
    encoder = dv.adapt(model).encoder()
    tokenizer, shot = encoder.tokenizer, dv.Example("a", "b")
    ends = tokenizer.eos_token_id, sorted(tokenizer.all_special_ids)
    return fingerprint([encoder.prompt("a", [shot]), encoder.answer(*shot, ended=True), ends])


def _run_arms(job: Job, model: Any) -> dict[str, Any]:
    first, methods, seconds, skipped = _fit_arms(job, model)
    records = {
        name: _record(job, result, methods[name]) | {"fit_seconds": seconds[name]}
        for name, result in _score(job, model, methods, skipped).items()
    }
    vectors = {
        name: _as_bytes(methods[name])
        for name in records
        if isinstance(methods[name], dv.Intervention)
    }
    analyses = _analyse(job, model, first)
    return {"arms": records, "skipped": skipped, "vectors": vectors, "analyses": analyses}


def _fit_arms(
    job: Job, model: Any
) -> tuple[dv.DyVec, dict[str, Any], dict[str, float], dict[str, str]]:
    """The first arm's vector, the job's methods and their times, and why others are skipped."""
    reuse = _fits[job.run, job.cell.model]
    reuse.next_cell()
    maker, first = Maker(job, model, reuse), next(iter(job.study.arms))
    methods, seconds, skipped = dict[str, Any](), dict[str, float](), {}
    if job.first:
        maker.first = job.first
    for name in job.arms:
        try:
            methods[name], seconds[name] = maker.timed(job.study.arms[name])
        except dv.NotApplicableError as error:
            if name == first:
                raise
            skipped[name] = str(error)
        if name == first:
            maker.first = methods[name]
    return maker.first, methods, seconds, skipped


def _score(
    job: Job, model: Any, methods: dict[str, Any], skipped: dict[str, str]
) -> dict[str, dv.Evaluation]:
    """Methods with the same prompts share their prefixes, unless each is to be timed."""
    study, rows = job.study, job.task.test
    groups: dict[Any, dict[str, Any]] = defaultdict(dict)
    for name, method in methods.items():
        try:
            if study.protocol == "paper":
                method = protocol.as_in_the_paper(model, method, study.arms[name].baseline, rows)
                if getattr(method, "settings", {}).get("oracle"):
                    methods[name] = method
        except dv.NotApplicableError as error:
            skipped[name] = str(error)
            continue
        is_apart = study.timed or (study.score and not isinstance(method, dv.Intervention))
        groups[name if is_apart else getattr(method, "demonstrations", ())][name] = method
    results: dict[str, dv.Evaluation] = {}
    for group in groups.values():
        try:
            results |= dv.evaluate_each(
                model, group, rows, stop_when_wrong=not study.timed, score=study.score
            )
        except dv.NotApplicableError as error:
            if next(iter(study.arms)) in group:
                raise
            skipped |= dict.fromkeys(group, str(error))
    return results


def _analyse(job: Job, model: Any, vector: dv.DyVec) -> dict[str, list[dict[str, Any]]]:
    given, metric = (model, vector, job.task.test), job.study.score or "accuracy"
    tables = {name: _ANALYSES[name](*given, metric=metric) for name in job.analyses}
    return {name: json.loads(table.to_json(orient="records")) for name, table in tables.items()}


def _record(job: Job, result: dv.Evaluation, method: Any) -> dict[str, Any]:
    labelled = replace(result, labels=job.task.labels)  # The paper's protocol decodes freely.
    record: dict[str, Any] = {
        "correct": "".join(str(int(right)) for right in result.correct),
        "predictions": result.predictions,
        "balanced_accuracy": labelled.balanced_accuracy,
        "collapsed": labelled.collapsed is not None,
        "prompt_tokens": result.prompt_tokens,
        "inference_seconds": result.inference_seconds if job.study.timed else None,
    }
    if result.scores:
        record["scores"] = result.scores[result.score_name]
    if isinstance(method, dv.DyVec):
        record |= {"alpha": method.alpha, "beta": method.beta, "segments": method.segments}
        record["positions"] = round(float(method.mask.sum()), 2)
    return record


def _as_bytes(vector: dv.Intervention) -> bytes:
    with TemporaryDirectory() as folder:
        vector.save(path := Path(folder, "vector"))
        return path.read_bytes()
