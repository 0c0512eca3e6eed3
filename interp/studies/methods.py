"""From a study's arm to the method that it stands for, in one cell."""

import random
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

import dyvec_tl as dv
from dyvec_tl.edits.edit import nearest_divisor
from dyvec_tl.methods.origin import Origin
from dyvec_tl.tasks.task import looks_like_classification, split_rows
from interp.analyses.sources import control, other_tasks
from interp.circuits.finding import circuit
from interp.studies.definition import HEAD_MULTIPLE, Arm, Cell, Part, Study


class LastingSkipError(dv.NotApplicableError):
    """A skip that follows from the cell's settings, rows and model, so no later run tries again."""


def needs_first(study: Study, part: Part) -> bool:
    """Whether the part is made from the first arm's mask, and not only from its settings."""
    arm = study.arms[part.name] if part.kind == "arms" else None
    return arm is None or bool(arm.frozen or arm.transfer or arm.baseline == "random-mask")


def config_of(settings: dict[str, Any], shots: dv.Shots, model: Any = None) -> dv.FitConfig:
    """An arm's settings as a fit's config. Without a model, they are resolved as far as can be."""
    settings = dict(settings)
    changes = settings.pop("config", {})
    for key in settings.keys() & {"train", "unlabelled"}:
        settings[key] = range(settings[key])  # Only the number of rows decides a default.
    if settings.get("heads") == "circuit":  # It isn't found yet, and any head gives these defaults.
        settings["heads"] = ["L0H0"]
    if multiple := HEAD_MULTIPLE.fullmatch(str(settings.get("segments"))):
        del settings["segments"]
        if model:
            width = model.width(dv.FitConfig.resolve(None, shots, **settings).site)
            wanted = model.n_heads * int(multiple[1] or 1) / int(multiple[2] or 1)
            settings["segments"] = nearest_divisor(width, wanted)
    return dv.FitConfig.resolve(model, shots, **settings).replace(**changes)


def as_in_the_paper(model: Any, method: Any, baseline: str | None, rows: list[dv.Example]) -> Any:
    """The method decoding freely, and TV or FV at the layer that is best on the test rows."""
    if baseline == "calibrated-icl":
        raise LastingSkipError("It chooses among labels, and this protocol decodes freely.")
    if baseline in ("probe", "majority"):
        return method
    if not isinstance(method, dv.Intervention | dv.MaskedICL):
        return replace(method, labels=None)
    free: Any = replace(method, shots=dv.Shots(list(method.shots)))
    return dv.baselines.oracle(model, free, rows) if baseline in ("tv", "tv-eqr", "fv") else free


@dataclass
class Maker:
    """Makes a cell's methods.

    Attributes:
        first: The first arm's method, once it is there.
        circuits: The circuits that have been found for the cell, by their template.
    """

    study: Study
    cell: Cell
    task: dv.Task
    model: dv.Adapter
    first: Any
    circuits: dict[dv.Template | None, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.seed, self.store = self.cell.seed, not self.study.timed

    @cached_property
    def shots(self) -> dv.Shots:
        return self.task.sample(self.cell.shots, self.seed)

    def make(self, name: str) -> Any:
        arm = self.study.arms[name]
        if arm.baseline:
            return self._baseline(arm)
        if arm.frozen:
            return self._with_latents(self.first, arm.latents)
        if arm.transfer:
            others = self._other_rows(arm.transfer).sample(arm.transfer, self.seed)
            return self.first.transfer(self.model, others, store=self.store)
        if arm.circuit:
            return self._circuit(arm).masked_icl(self.model, self.shots)
        return self._fitted(arm)

    def _baseline(self, arm: Arm) -> Any:
        study, model, shots = self.study, self.model, self.shots
        if arm.baseline == "random-mask":
            return dv.baselines.random_mask(self.first, seed=self.seed)
        first = config_of(study.settings_of(study.arms[study.first]), shots)
        shown = shots.in_groups(first.shots_per_prompt)[0]
        options: dict[str, Any] = {"template": first.template, "store": self.store}
        if arm.baseline == "contrast":
            return dv.contrast(model, shots, arm.layers, **options)
        if arm.baseline == "mtv" and study.protocol == "paper":
            # To decode freely it must learn to give a label at all, so it keeps its authors' loss.
            mtv = dv.baselines.multimodal_task_vector
            return mtv(model, shown, among_labels=False, seed=self.seed, **options)
        more = self._more_data(arm)
        return dv.baselines.by_name(
            str(arm.baseline),
            model,
            shots,
            seed=self.seed,
            shots_per_prompt=first.shots_per_prompt,
            train=self.task.train,
            more_rows=more.get("train"),
            unlabelled=more.get("unlabelled"),
            text=arm.instruction or self.task.instruction,
            **options,
        )

    def _circuit(self, arm: Arm) -> Any:
        """The cell's circuit, confirmed on rows that are held out of the training rows.

        If the study's test rows confirmed it, the arm would keep only the cells where it does well.
        """
        template = self.study.settings_of(arm).get("template")
        if template not in self.circuits or self.study.timed:
            train, held_out = split_rows(self.task.train, self.seed)
            name = f"{self.task.name}, less the rows that are held out to confirm a circuit,"
            task = replace(self.task, name=name, train=train, test=held_out)
            how: dict[str, Any] = {"shots": self.cell.shots, "seed": self.seed}
            self.circuits[template] = circuit(self.model, task, template=template, **how)
        if not (found := self.circuits[template]).heads:
            raise LastingSkipError(found.finding)
        return found

    def _fitted(self, arm: Arm) -> dv.DyVec:
        settings, more = self.study.settings_of(arm) | {"seed": self.seed}, self._more_data(arm)
        if settings.get("heads") == "circuit":
            settings["heads"] = self._circuit(arm).heads
        config = config_of(settings, self.shots, self.model)
        if arm.latents != "eqr":
            other = self._with_latents(self._before_the_search(config), arm.latents)
            more |= {"latents": other.latents, "answer_latents": other.answer_latents}
        return dv.fit(self.model, self.shots, config=config, store=self.store, **more)

    def _before_the_search(self, config: dv.FitConfig) -> dv.Intervention:
        """The shots' own latents, with every gate open."""
        model, size, template = self.model, config.shots_per_prompt, config.template
        at: Any = "both" if config.answer_latents else "prompt"
        how: dict[str, Any] = {"template": template, "shots_per_prompt": size, "store": self.store}
        means = dv.extract_latents(model, self.shots, config.site, at=at, **how).mean(0)
        last, answer = means if config.answer_latents else (means, None)
        mask = torch.ones(model.n_layers, config.segments or 1)
        vector = dv.intervention(
            model, config.site, mask, last, answer_latents=answer, template=template
        )
        return replace(vector, shots=self.shots, origin=Origin(shots_per_prompt=size))

    def _with_latents(self, vector: Any, source: str) -> Any:
        other = _control_task(self.task) if source == "other-task" else None
        return control(self.model, vector, source, self.seed, other, self.store)

    def _more_data(self, arm: Arm) -> dict[str, Any]:
        """``fit``'s ``train`` and ``unlabelled``, from the training rows that aren't shots."""
        settings = self.study.settings_of(arm)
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
        others = self.task.besides(self.shots)
        if needed > (count := len(others.train)):
            raise LastingSkipError(f"The task has only {count} other training rows.")
        return others


def _control_task(task: dv.Task) -> dv.Task:
    """A demo task that isn't this one. One of the other kind is best, since it shares no labels."""
    has_classes = looks_like_classification(task.train)
    others = other_tasks(None, task.train, "other-task")
    return min(others, key=lambda other: bool(other.labels) == has_classes)
