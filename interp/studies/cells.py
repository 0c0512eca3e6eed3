"""Running one cell of a study."""

import gc
import json
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import dyvec_tl as dv
from dyvec_tl.evaluation.evaluate import score_methods
from interp.analyses.controls import controls
from interp.analyses.faithfulness import faithfulness
from interp.analyses.necessity import necessity
from interp.analyses.portability import portability
from interp.analyses.strength import strength_sweep
from interp.studies.folder import fingerprint
from interp.studies.jobs import Job, Outcome, Part
from interp.studies.methods import Maker, config_of, needs_first
from interp.studies.protocol import as_in_the_paper

# A fit hooks the model, so a worker's threads take turns with it.
_lock = threading.RLock()
_loaded: dict[Any, tuple[dv.Adapter, str, dict[str, dv.SharedMap]]] = {}

_ANALYSES: dict[str, Any] = {
    one.__name__: one for one in (faithfulness, necessity, controls, portability, strength_sweep)
}


def run_cell(job: Job) -> Outcome:
    """Run the job's parts. Warnings are returned, since a worker's output would swallow them."""
    with _lock, warnings.catch_warnings(record=True, action="always", category=UserWarning) as said:
        try:
            model, digest, learned = _model(job)
        except Exception as error:  # Whatever goes wrong, the other cells go on.
            return Outcome.failure(job, error)
        if job.parts:
            outcome = _Run(job, Maker(job, model, learned, job.first), said).outcome()
        else:
            outcome = Outcome(error=next(_unreachable_answers(job, model), ""))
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


def _model(job: Job) -> tuple[dv.Adapter, str, dict[str, dv.SharedMap]]:
    """The job's model, its digest, and the shared maps that have been learned for it."""
    key = job.run, job.cell.model
    if key not in _loaded:
        release_model()  # First, so that two large models are never in memory together.
        model = dv.adapt(dv.load_model(job.cell.model, dtype=job.study.dtype, **job.placement))
        # A tokenizer's settings can also change how prompts open and end.
        encoder, shot = model.encoder(), dv.Example("a", "b")
        ends = encoder.tokenizer.eos_token_id, sorted(encoder.tokenizer.all_special_ids)
        prompts = encoder.prompt("a", [shot]), encoder.answer(*shot, ended=True), ends
        _loaded[key] = model, fingerprint([dv.model_digest(model), prompts]), {}
    return _loaded[key]


def _unreachable_answers(job: Job, model: dv.Adapter) -> Iterator[str]:
    """A sentence for each template under which some test rows could never be scored right."""
    shots = dv.Shots(job.task.train[: job.cell.shots])
    arms = [name for name, arm in job.study.arms.items() if arm.fits and not job.task.labels]
    for template in dict.fromkeys(config_of(job, name, shots).template for name in arms):
        with suppress(ValueError):  # The model can't take this template, so those arms will fail.
            encoder = model.encoder(template)
            if found := [(row, why) for row in job.task.test if (why := encoder.unreachable(*row))]:
                yield (
                    f"{len(found)} test rows of {job.task.name} have an answer that can never be "
                    f"scored right, such as {found[0][0].output[:40]!r}: {found[0][1]}. Change "
                    "those answers, or the template, as in template = { multiline = true }."
                )


class _Run:
    """One job's work. If an arm or an analysis fails, all that doesn't need it goes on."""

    def __init__(self, job: Job, maker: Maker, said: list[warnings.WarningMessage]) -> None:
        self.job, self.maker, self.said = job, maker, said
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
        except dv.NotApplicableError as error:
            self.records[part] = {"skipped": str(error)}
        except Exception as error:
            self.records[part] = {"failed": f"{type(error).__name__}: {error}"}
        for one in self.said[before:]:
            self.records[part].setdefault("warnings", []).append(str(one.message))

    def _first(self) -> Any:
        if self.maker.first is None:
            raise ValueError("It is made from the first arm, which has no result in this cell.")
        return self.maker.first

    def _make(self, part: Part) -> Any:
        """The method as it is to be scored. Its record gets all that is known of it before that."""
        study, start = self.job.study, time.perf_counter()
        if needs_first(study, part):
            self._first()
        method, arm = self.maker.make(part.name), study.arms[part.name]
        # A shared map's vector knows its own time, which leaves out learning the map.
        is_own = arm.fits and isinstance(method, dv.DyVec)
        facts = {"fit_seconds": method.fit_seconds if is_own else time.perf_counter() - start}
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
    """Masked ICL has no file, so its record keeps its mask."""
    if not isinstance(method, dv.DyVec | dv.MaskedICL):
        return {}
    size = {"segments": method.segments, "positions": round(float(method.mask.sum()), 2)}
    if isinstance(method, dv.MaskedICL):
        return size | {"heads": method.mask.tolist()}
    return {"alpha": method.alpha, "beta": method.beta} | size


def _as_bytes(vector: dv.Intervention) -> bytes:
    with TemporaryDirectory() as folder:
        vector.save(path := Path(folder, "vector"))
        return path.read_bytes()
