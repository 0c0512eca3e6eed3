"""From a study's arm to the method that it stands for, in one cell."""

import random
import time
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import dyvec_tl as dv
from dyvec_tl.edits.segments import nearest_divisor
from dyvec_tl.methods.origin import Origin
from interp.analyses.sources import control
from interp.studies.definition import HEAD_MULTIPLE, Arm
from interp.studies.jobs import Job
from interp.studies.reuse import Reuse


class Maker:
    """Makes a cell's methods. All but a first arm's draw on ``first``, which is its vector."""

    first: dv.DyVec

    def __init__(self, job: Job, model: Any, reuse: Reuse) -> None:
        self.job, self.model, self.reuse = job, model, reuse
        self.seed, self.store = job.cell.seed, not job.study.timed
        self.shots = job.task.sample(job.cell.shots, self.seed)

    def timed(self, arm: Arm) -> tuple[Any, float]:
        """The method and its fitting time. A fit that is reused has the time that it first took."""
        start = time.perf_counter()
        method = self._method(arm)
        if arm.fits:
            return method, method.fit_seconds
        settings = getattr(method, "settings", {})
        return method, settings.get("fit_seconds", time.perf_counter() - start)

    def _method(self, arm: Arm) -> Any:
        if arm.baseline == "instruction":
            text = arm.instruction or self.job.task.instruction
            return dv.baselines.by_name("instruction", self.model, self.first, text=text)
        if arm.baseline == "contrast":
            return dv.contrast(self.model, self.shots, arm.layers, template=self.first.template)
        if arm.baseline:
            return self._baseline(arm.baseline, self._more_data(arm.train, arm.unlabelled))
        if arm.frozen:
            return self._with_latents(self.first, arm.latents)
        if arm.transfer:
            unused = [row for row in self.job.task.train if row not in self.shots]
            if len(unused) < arm.transfer:
                raise dv.NotApplicableError(f"The task has only {len(unused)} other training rows.")
            others = replace(self.job.task, train=unused).sample(arm.transfer, self.seed)
            return self.first.transfer(self.model, others, store=self.store)
        return self._vector(arm)

    def _baseline(self, name: str, more: dict[str, Any]) -> Any:
        first, model = self.first, self.model
        rows: dict[str, Any] = {
            "more_rows": more.get("train"),
            "unlabelled": more.get("unlabelled"),
        }
        make: Any = partial(
            dv.baselines.by_name, name, model, first, train=self.job.task.train, **rows
        )
        if name not in ("tv", "tv-eqr", "fv", "mtv", "free"):
            return make(store=self.store)
        labels = self.shots.labels
        if name == "mtv" and self.job.study.protocol == "paper":
            # To decode freely it must learn to give a label at all, so it keeps its authors' loss.
            mtv, labels = dv.baselines.multimodal_task_vector, None
            make = partial(
                mtv,
                model,
                first.prompt_shots,
                among_labels=False,
                template=first.template,
                seed=self.seed,
            )

        def with_its_time() -> dv.Intervention:
            start, made = time.perf_counter(), make(store=self.store)
            settings = {**made.settings, "fit_seconds": time.perf_counter() - start}
            return dv.Intervention(
                made.edits, made.template, made.shots, made.fingerprint, settings, made.origin
            )

        given = first.template, first.shots_per_prompt, self.seed, more
        return self.reuse.vector(with_its_time, name, self.shots, labels, given)

    def _vector(self, arm: Arm) -> dv.DyVec:
        options = self.job.study.settings_of(arm)
        more = self._more_data(options.pop("train", None), options.pop("unlabelled", None))
        changes, named = options.pop("config", {}), options.pop("start", None)
        start = self.job.maps[named] if named else None
        adapter = dv.adapt(self.model)
        if heads := HEAD_MULTIPLE.fullmatch(str(options.get("segments"))):
            site = dv.FitConfig.resolve(
                adapter, self.shots, recipe=options.get("recipe"), start=start
            ).site
            width = adapter.width(options.get("site", "aha" if arm.shared else site))
            wanted = adapter.n_heads * int(heads[1] or 1) / int(heads[2] or 1)
            options["segments"] = nearest_divisor(width, wanted)
        if arm.shared or arm.map:
            return self._from_map(arm, options)
        config = dv.FitConfig.resolve(
            adapter, self.shots, seed=self.seed, start=start, **options, **more
        )
        config = config.replace(**changes)
        given: dict[str, Any] = {"config": config, "start": start} | more
        if arm.latents != "eqr":
            other = self._unsearched(config, arm.latents)
            given |= {"latents": other.latents, "answer_latents": other.answer_latents}
        make = partial(dv.fit, self.model, self.shots, store=self.store, **given)
        return self.reuse.vector(make, "fit", self.shots, self.shots.labels, given)

    def _from_map(self, arm: Arm, options: dict[str, Any]) -> dv.DyVec:
        if arm.map:
            shared = self.job.maps[arm.map]
        else:
            tasks = self.job.map_tasks
            make = partial(dv.fit_map, self.model, tasks, folds=0, **options)
            shared = self.reuse.map(make, [(t.name, t.train, t.labels) for t in tasks], options)
        template = options.get("template")
        vector = shared.vector(self.model, self.shots, template=template, store=self.store)
        vector = replace(vector, origin=replace(vector.origin, seed=self.seed))
        return self._with_latents(vector, arm.latents)

    def _with_latents(self, vector: Any, source: str) -> Any:
        if source == "eqr":
            return vector
        other = control(
            dv.adapt(self.model), vector, source, self.seed, self.job.other_task, self.store
        )
        return vector.replace(latents=other.latents, answer_latents=other.answer_latents)

    def _unsearched(self, config: dv.FitConfig, source: str) -> dv.DyVec:
        """A vector of the config's shape with the latents of ``source``, for a search to run on."""
        options: dict[str, Any] = {
            "template": config.template,
            "shots_per_prompt": config.shots_per_prompt,
        }
        read = partial(
            dv.extract_latents, self.model, self.shots, config.site, store=self.store, **options
        )
        own, answer = read().mean(0), read(at="answer").mean(0) if config.answer_latents else None
        mask = torch.ones(len(own), config.segments or 1)
        made = dv.intervention(self.model, config.site, mask, own, answer_latents=answer)
        origin = Origin(shots_per_prompt=config.shots_per_prompt)
        vector = replace(made, template=config.template, shots=self.shots, origin=origin)
        return self._with_latents(vector, source)

    def _more_data(self, train: int | None, unlabelled: int | None) -> dict[str, Any]:
        """``fit``'s ``train`` and ``unlabelled``, from the training rows that aren't shots."""
        others, more = self.job.task.besides(self.shots), dict[str, Any]()
        if (train or 0) + (unlabelled or 0) > len(others.train):
            raise dv.NotApplicableError(
                f"The task has only {len(others.train)} other training rows."
            )
        if train:
            more["train"] = others.sample(train, self.seed)
            others = others.besides(more["train"])
        if unlabelled:  # Not by task.sample, which reads the labels to balance them.
            rows = random.Random(self.seed).sample(others.train, min(unlabelled, len(others.train)))
            more["unlabelled"] = [row.input for row in rows]
        return more
