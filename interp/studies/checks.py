"""Ways in which a study wouldn't measure what its settings say."""

from collections.abc import Iterator, Mapping

import dyvec_tl as dv
from interp.studies.definition import BASELINE_KEYS, MAP_KEYS, FitSettings, Study


def unused_settings(study: Study) -> Iterator[str]:
    """A sentence for each arm that is given settings which it has no use for."""
    first = next(iter(study.arms))
    for name, arm in study.arms.items():
        if arm.baseline == "":
            yield f"The arm {name!r} has an empty baseline, and so is none. Name one, or remove it."
        if arm.fits and (unused := [k for k in ("instruction", "layers") if getattr(arm, k)]):
            yield f"The arm {name!r} doesn't use {unused[0]}, which is a baseline's setting."
        if arm.fits and (arm.shared or arm.map):
            given = study.fit.model_dump(exclude_none=True) | arm.model_dump(exclude_defaults=True)
            kind, used = ("map", {"template"}) if arm.map else ("shared", {"shared", *MAP_KEYS})
            keys = [*FitSettings.model_fields, "shared"]
            if unused := [key for key in keys if key in given.keys() - used]:
                yield f"The {kind} arm {name!r} doesn't use {', '.join(unused)}."
        if arm.fits:
            continue
        kind = "baseline" if arm.baseline else "transfer" if arm.transfer else "frozen"
        used = {kind, "paper", *BASELINE_KEYS.get(arm.baseline or "", ())}
        if kind == "frozen":
            used.add("latents")
            if arm.latents == "eqr":
                yield f"The frozen arm {name!r} needs other latents, or it repeats the first arm."
        given = arm.model_dump(exclude_defaults=True, exclude=used)
        if given:
            yield (
                f"The {kind} arm {name!r} doesn't use {', '.join(given)}, since it runs no search "
                f"of its own. Settings for the vector belong on the first arm, {first!r}."
            )


def map_faults(study: Study) -> Iterator[str]:
    """A sentence if the shared maps can't be learned, or would be tested on their own tasks."""
    is_used = any(arm.shared for arm in study.arms.values())
    if is_used and len(study.map_tasks) < 2:
        yield "A shared arm needs at least two map_tasks to learn its map on."
    if study.map_tasks and not is_used:
        yield "The study has map_tasks, but no arm with shared = true to use them."
    if both := [name for name in study.tasks if name in study.map_tasks]:
        yield f"{both[0]} is among both tasks and map_tasks, so it wouldn't be new to the map."


def surprises(study: Study) -> Iterator[str]:
    """A sentence for each arm that runs, but may not be what its author meant."""
    for name, arm in study.arms.items():
        if arm.fits and arm.recipe:
            keys = ["site", "search", *(["budget", "strategies"] if arm.recipe == "map" else [])]
            if lost := [k for k in keys if getattr(study.fit, k) and not getattr(arm, k)]:
                yield (
                    f"The arm {name!r} isn't the recipe {arm.recipe!r}, since [fit] overrides its "
                    f"{' and '.join(lost)}. Move those settings to the arms that need them."
                )
        for key in ("train", "unlabelled"):
            is_able = key in BASELINE_KEYS.get(arm.baseline or "", ())
            if is_able and getattr(study.fit, key) and not getattr(arm, key):
                yield (
                    f"The baseline {name!r} doesn't get the {key} rows that [fit] gives the "
                    f"vectors. For a fair comparison, give it {key} = {getattr(study.fit, key)}."
                )


def check_arms(study: Study, task: "dv.Task", maps: "Mapping[str, dv.SharedMap]") -> None:
    """Resolve each arm's settings for the task, so that a mistake is refused before any work."""
    for name, arm in study.arms.items():
        if not arm.fits or arm.shared or arm.map:
            continue
        given = study.settings_of(arm)
        changes, start = given.pop("config", {}), given.pop("start", None)
        given |= {key: range(given[key]) for key in ("train", "unlabelled") if key in given}
        given.pop("segments", None)
        shots = dv.Shots(task.train[: max(study.shots)], task.labels)
        try:
            dv.FitConfig.resolve(None, shots, start=maps.get(start), **given).replace(**changes)
        except (ValueError, TypeError) as error:
            raise ValueError(f"The arm {name!r} can't run on {task.name}: {error}") from error


def overridden_defaults(study: Study) -> list[str]:
    """The keys of ``fit`` that reach no arm, because each gives its own."""
    fitted = [arm.model_dump(exclude_none=True) for arm in study.arms.values() if arm.fits]
    defaults = study.fit.model_dump(exclude_none=True)
    return [key for key in defaults if all(key in own for own in fitted)]


def missing_classes(task: "dv.Task", limit: int | None) -> Iterator[str]:
    """A sentence if the test rows in use have one class, or the limit drops any."""
    if not task.labels:
        return
    rows = task.test[:limit]
    kept = {row.output for row in rows}
    dropped = sorted({row.output for row in task.test} - kept)
    if dropped:
        left = "only one class" if len(kept) == 1 else f"only {len(kept)} classes"
        yield (
            f"{task.name}: limit={limit} leaves {left} in the test rows, and drops the labels "
            f"{dropped[:6]}. Raise the limit, or shuffle the test file."
        )
    elif len(kept) == 1:
        yield f"{task.name}: all {len(rows)} test rows have the same label."
