"""From a study's arm to the method that it stands for, in one cell."""

import random
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

import dyvec_tl as dv
from dyvec_tl.edits.segments import nearest_divisor
from dyvec_tl.methods.origin import Origin
from dyvec_tl.tasks.task import looks_like_classification
from interp.analyses.sources import control, other_tasks
from interp.circuits.finding import circuit
from interp.studies.definition import HEAD_MULTIPLE, Study
from interp.studies.jobs import Job, Part


def needs_first(study: Study, part: Part) -> bool:
    """Whether the part is made from the first arm's mask, and not only from its settings."""
    arm = study.arms[part.name] if part.kind == "arms" else None
    return arm is None or bool(arm.frozen or arm.transfer or arm.baseline == "random-mask")


def config_of(job: Job, name: str, shots: dv.Shots, model: Any = None) -> dv.FitConfig:
    """The resolved settings of an arm. Without a model, they are resolved as far as they can be."""
    arm, settings = job.study.arms[name], job.study.settings_of(job.study.arms[name])
    changes = settings.pop("config", {})
    settings |= {key: range(settings[key]) for key in ("train", "unlabelled") if key in settings}
    if arm.map:
        settings.setdefault("template", job.maps[name].template)
    elif arm.shared:  # fit_map's defaults.
        settings = {"site": "aha", "search": "soft"} | settings
    else:
        settings["start"] = job.maps.get(name)
    if heads := HEAD_MULTIPLE.fullmatch(str(settings.get("segments"))):
        settings["segments"] = None
        if model:
            width = model.width(dv.FitConfig.resolve(None, shots, **settings).site)
            wanted = model.n_heads * int(heads[1] or 1) / int(heads[2] or 1)
            settings["segments"] = nearest_divisor(width, wanted)
    return dv.FitConfig.resolve(model, shots, seed=job.cell.seed, **settings).replace(**changes)


@dataclass
class Maker:
    """Makes a cell's methods.

    Attributes:
        learned: The shared maps that this process has learned for the model, by their settings.
        first: The first arm's method, once it is there.
    """

    job: Job
    model: dv.Adapter
    learned: dict[str, dv.SharedMap]
    first: Any

    def __post_init__(self) -> None:
        self.seed, self.store = self.job.cell.seed, not self.job.study.timed

    @cached_property
    def shots(self) -> dv.Shots:
        return self.job.task.sample(self.job.cell.shots, self.seed)

    def make(self, name: str) -> Any:
        arm = self.job.study.arms[name]
        template = self.job.study.settings_of(arm).get("template")
        match arm.kind:
            case "baseline":
                return self._baseline(name)
            case "frozen":
                return self._with_latents(self.first, arm.latents)
            case "transfer":
                others = self._other_rows(arm.transfer or 0).sample(arm.transfer or 0, self.seed)
                return self.first.transfer(self.model, others, store=self.store)
            case "fitted":
                return self._fitted(name)
            case "circuit":
                how: dict[str, Any] = {"shots": len(self.shots), "seed": self.seed}
                found = circuit(self.model, self.job.task, template=template, **how)
                return found.masked_icl(self.model, self.shots)
        shared = self.job.maps[name] if arm.map else self._learned_map(name)
        make = shared.masked_icl if shared.kind == "readers" else shared.vector
        method = make(self.model, self.shots, template=template, store=self.store)
        method = replace(method, origin=replace(method.origin, seed=self.seed))
        return self._with_latents(method, arm.latents)

    def _baseline(self, name: str) -> Any:
        study, model, task = self.job.study, self.model, self.job.task
        arm, more = study.arms[name], self._more_data(name)
        if arm.baseline == "random-mask":
            return dv.baselines.random_mask(self.first, seed=self.seed)
        # The others take only the first arm's shots and prompts, so they outlive its failure.
        like = self._blank(config_of(self.job, study.first, self.shots))
        options: dict[str, Any] = {"template": like.template, "store": self.store}
        if arm.baseline == "contrast":
            return dv.contrast(model, self.shots, arm.layers, **options)
        if arm.baseline == "mtv" and study.protocol == "paper":
            # To decode freely it must learn to give a label at all, so it keeps its authors' loss.
            mtv = dv.baselines.multimodal_task_vector
            return mtv(model, like.prompt_shots, among_labels=False, seed=self.seed, **options)
        more |= {"more_rows": more.get("train"), "train": task.train, "store": self.store}
        text = arm.instruction or task.instruction
        return dv.baselines.by_name(str(arm.baseline), model, like, text=text, **more)

    def _fitted(self, name: str) -> dv.DyVec:
        more, config = self._more_data(name), config_of(self.job, name, self.shots, self.model)
        if (source := self.job.study.arms[name].latents) != "eqr":
            zeros = torch.zeros(self.model.n_layers, self.model.width(config.site))
            mask = torch.ones(len(zeros), config.segments or 1)
            answer = zeros if config.answer_latents else None
            blank = self._blank(config, site=config.site, mask=mask, answer_latents=answer)
            own = control(self.model, blank, "eqr", self.seed, store=self.store)
            other = self._with_latents(own, source)
            more |= {"latents": other.latents, "answer_latents": other.answer_latents}
        start = self.job.maps.get(name)
        return dv.fit(self.model, self.shots, config=config, start=start, store=self.store, **more)

    def _learned_map(self, name: str) -> dv.SharedMap:
        settings = self.job.study.settings_of(self.job.study.arms[name])
        if "segments" in settings:
            settings["segments"] = config_of(self.job, name, self.shots, self.model).segments
        if (key := repr(settings)) not in self.learned:
            self.learned[key] = dv.fit_map(self.model, self.job.map_tasks, folds=0, **settings)
        return self.learned[key]

    def _blank(self, config: dv.FitConfig, **shape: Any) -> dv.Intervention:
        """A vector of zeros, with the cell's shots and seed, and the config's prompts."""
        made = dv.intervention(self.model, template=config.template, shots=self.shots, **shape)
        origin = Origin(seed=self.seed, shots_per_prompt=config.shots_per_prompt)
        return replace(made, origin=origin)

    def _with_latents(self, vector: Any, source: str) -> Any:
        if source == "eqr":
            return vector
        other = _control_task(self.job.task) if source == "other-task" else None
        return control(self.model, vector, source, self.seed, other, self.store)

    def _more_data(self, name: str) -> dict[str, Any]:
        """``fit``'s ``train`` and ``unlabelled``, from the training rows that aren't shots."""
        settings = self.job.study.settings_of(self.job.study.arms[name])
        train, unlabelled = settings.get("train", 0), settings.get("unlabelled", 0)
        others, more = self._other_rows(train + unlabelled), dict[str, Any]()
        if train:
            more["train"] = others.sample(train, self.seed)
            others = others.besides(more["train"])
        if unlabelled:  # Not by task.sample, which reads the labels to balance them.
            rows = random.Random(self.seed).sample(others.train, min(unlabelled, len(others.train)))
            more["unlabelled"] = [row.input for row in rows]
        return more

    def _other_rows(self, needed: int) -> dv.Task:
        """The task without the cell's shots."""
        others = self.job.task.besides(self.shots)
        if needed > (count := len(others.train)):
            raise dv.NotApplicableError(f"The task has only {count} other training rows.")
        return others


def _control_task(task: dv.Task) -> dv.Task:
    """A demo task that isn't this one. One of the other kind is best, since it shares no labels."""
    has_classes = looks_like_classification(task.train)
    others = other_tasks(None, [*task.train, *task.test], "other-task")
    return min(others, key=lambda other: bool(other.labels) == has_classes)
