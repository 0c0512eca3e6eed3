"""Running one cell of a study."""

import gc
import json
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import torch

import dyvec_tl as dv
from dyvec_tl.evaluation.evaluate import score_methods
from dyvec_tl.prompts import check_reachable
from interp.analyses.faithfulness import faithfulness
from interp.analyses.necessity import necessity
from interp.analyses.portability import portability
from interp.analyses.sources import controls
from interp.analyses.strength import strength_sweep
from interp.studies.definition import Cell, Part, Study
from interp.studies.folder import fingerprint
from interp.studies.methods import LastingSkipError, Maker, as_in_the_paper, needs_first

# A fit hooks the model, so a worker's threads take turns with it.
_lock = threading.RLock()
_loaded: dict[Any, tuple[dv.Adapter, str]] = {}

_ANALYSES: dict[str, Any] = {
    one.__name__: one for one in (faithfulness, necessity, controls, portability, strength_sweep)
}


@dataclass(frozen=True)
class Job:
    """A cell, with all that running it takes, so that a worker needs no files of ours.

    Attributes:
        run: Differs for each ``run_study``. A worker outlives a run, and the model that it holds
            may no longer be the one on disk.
        parts: Those to run. With none, the job only checks the model against the task.
        first: The first arm's vector, in a cell that already has it.
    """

    study: Study
    cell: Cell
    task: dv.Task
    placement: dict[str, Any]
    run: str
    parts: tuple[Part, ...] = ()
    first: dv.Intervention | None = None


@dataclass
class Outcome:
    """What a job found.

    Attributes:
        records: For each part, its ``result``, or why it ``failed`` or was ``skipped``.
        model: The model's digest. It is ``None`` if the job couldn't start, and ``error`` says why.
        error: With a ``model``, why the study mustn't go on.
    """

    records: dict[Part, dict[str, Any]] = field(default_factory=dict)
    model: str | None = None
    error: str = ""
    warnings: list[Warning] = field(default_factory=list)
    scoring_seconds: float = 0.0

    @classmethod
    def failure(cls, job: Job, error: BaseException) -> Self:
        reason = f"{type(error).__name__}: {error}"
        return cls({part: {"failed": reason} for part in job.parts}, error=reason)


def run_cell(job: Job) -> Outcome:
    """Run the job's parts. Warnings are returned, since a worker's output would swallow them."""
    with _lock, warnings.catch_warnings(record=True, action="always", category=UserWarning) as said:
        try:
            model, digest = _model(job)
        except Exception as error:  # Whatever goes wrong, the other cells go on.
            return Outcome.failure(job, error)
        outcome = _Run(job, model, said).outcome() if job.parts else _checked(job, model)
    for one in said:  # Another library's kind of warning may not survive the trip from a worker.
        kind = one.category if one.category.__module__.startswith("dyvec_tl") else UserWarning
        outcome.warnings.append(kind(str(one.message)))
    return replace(outcome, model=digest)


def release_model() -> None:
    """Free this process's model now. It has reference cycles, so dropping it isn't enough."""
    if _loaded:
        _loaded.clear()
        gc.collect()
        torch.cuda.empty_cache()


def _model(job: Job) -> tuple[dv.Adapter, str]:
    """The job's model, and its digest."""
    key = job.run, job.cell.model
    if key not in _loaded:
        release_model()  # First, so that two large models are never in memory together.
        name, revision = job.study.checkpoints[job.cell.model]
        loaded = dv.load_model(name, revision=revision, dtype=job.study.dtype, **job.placement)
        model = dv.adapt(loaded)
        # A tokenizer's settings can also change how prompts open and end.
        encoder, shot = model.encoder(), dv.Example("a", "b")
        ends = encoder.tokenizer.eos_token_id, sorted(encoder.tokenizer.all_special_ids)
        prompts = encoder.prompt("a", [shot]), encoder.answer(*shot, ended=True), ends
        _loaded[key] = model, fingerprint([dv.model_digest(model), prompts])
    return _loaded[key]


def _checked(job: Job, model: dv.Adapter) -> Outcome:
    """An error if, under some arm's template, a test row could never be scored right."""
    study, rows, encoders = job.study, dv.Shots(job.task.test, job.task.labels), []
    for template in {study.settings_of(a).get("template") for a in study.arms.values() if a.fits}:
        with suppress(ValueError):  # The model can't take this template, so those arms will fail.
            encoders.append(model.encoder(template))
    try:
        for encoder in encoders:
            check_reachable(encoder, rows, f"test rows of {job.task.name}")
    except ValueError as error:
        return Outcome(error=str(error))
    return Outcome()


class _Run:
    """One job's work. If an arm or an analysis fails, all that doesn't need it goes on."""

    def __init__(self, job: Job, model: dv.Adapter, said: list[warnings.WarningMessage]) -> None:
        self.job, self.said = job, said
        self.maker = Maker(job.study, job.cell, job.task, model, job.first)
        self.records: dict[Part, dict[str, Any]] = {part: {} for part in job.parts}

    def outcome(self) -> Outcome:
        methods, metric = {}, self.job.study.score or "accuracy"
        for part in (part for part in self.records if part.kind == "arms"):
            with self._attempt(part):
                methods[part] = self._make(part)
        start = time.perf_counter()
        self._score(methods)
        for part in (part for part in self.records if part.kind == "analyses"):
            with self._attempt(part):
                given = self.maker.model, self._first(), self.job.task.test
                table = _ANALYSES[part.name](*given, metric=metric)
                self.records[part]["result"] = json.loads(table.to_json(orient="records"))
        kind = {"classification": bool(self.job.task.labels)}
        records = {part: kind | record for part, record in self.records.items()}
        return Outcome(records, scoring_seconds=time.perf_counter() - start)

    @contextmanager
    def _attempt(self, part: Part) -> Iterator[None]:
        """Put the block's warnings in the part's record, and any error in place of a result."""
        before = len(self.said)
        try:
            yield
        except LastingSkipError as error:
            self.records[part] = {"skipped": str(error), "lasting": True}
        except dv.NotApplicableError as error:
            self.records[part] = {"skipped": str(error)}
        except Exception as error:
            self.records[part] = {"failed": f"{type(error).__name__}: {error}"}
        for one in self.said[before:]:
            self.records[part].setdefault("warnings", []).append(str(one.message))

    def _first(self) -> Any:
        if "lasting" in self.records.get(Part("arms", self.job.study.first), ()):
            raise LastingSkipError("It is made from the first arm, which was skipped in this cell.")
        if self.maker.first is None:
            raise ValueError("It is made from the first arm, which has no result in this cell.")
        return self.maker.first

    def _make(self, part: Part) -> Any:
        """The method as it is to be scored. Its record gets all that is known of it before that."""
        study, start = self.job.study, time.perf_counter()
        if needs_first(study, part):
            self._first()
        method, arm = self.maker.make(part.name), study.arms[part.name]
        facts = {"fit_seconds": time.perf_counter() - start}
        if part.name == study.first:
            self.maker.first = method
        scored = method
        if study.protocol == "paper":
            scored = as_in_the_paper(self.maker.model, method, arm.baseline, self.job.task.test)
            method = scored if getattr(scored, "settings", {}).get("oracle") else method
        self.records[part] = {"result": _mask_facts(method) | facts}
        if isinstance(method, dv.Intervention):
            self.records[part]["vector"] = _as_bytes(method)
        return scored

    def _score(self, methods: dict[Part, Any]) -> None:
        """Arms share the work on their prompts, unless they are timed, or one of them fails."""
        model, study, skipped = self.maker.model, self.job.study, dict[Part, str]()
        how, results = (self.job.task.test, not study.timed, study.score), {}
        if not study.timed:
            with suppress(Exception):  # Scoring each alone, below, shows whose fault it was.
                results = score_methods(model, methods, *how, skipped=skipped)
        for part, method in methods.items():
            with self._attempt(part):
                if part in skipped:
                    raise dv.NotApplicableError(skipped[part])
                if part not in results:
                    results |= score_methods(model, {part: method}, *how)
                record = self.records[part]
                record["result"] = _scores(self.job, results[part]) | record["result"]


def _scores(job: Job, result: dv.Evaluation) -> dict[str, Any]:
    labelled = replace(result, labels=job.task.labels)  # The paper's protocol decodes freely.
    return {
        "correct": "".join(str(int(right)) for right in result.correct),
        "predictions": result.predictions,
        "balanced_accuracy": labelled.balanced_accuracy,
        "collapsed": labelled.collapsed is not None,
        "prompt_tokens": result.prompt_tokens,
        "inference_seconds": result.inference_seconds if job.study.timed else None,
    } | ({"scores": result.scores[result.score_name]} if result.scores else {})


def _mask_facts(method: Any) -> dict[str, Any]:
    """A swap has no file, so its record keeps its mask."""
    if not isinstance(method, dv.DyVec | dv.MaskedICL):
        return {}
    size = {"segments": method.mask.shape[1], "positions": round(float(method.mask.sum()), 2)}
    if isinstance(method, dv.MaskedICL):
        return size | {"heads": method.mask.tolist()}
    return {"alpha": method.alpha, "beta": method.beta} | size


def _as_bytes(vector: dv.Intervention) -> bytes:
    with TemporaryDirectory() as folder:
        vector.save(path := Path(folder, "vector"))
        return path.read_bytes()
