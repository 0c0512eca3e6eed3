"""Refusing a study that is too large, or that wouldn't measure what its settings say."""

from collections.abc import Iterator, Mapping

import dyvec_tl as dv
from interp.studies.definition import BASELINE_KEYS, Study

MAP_KEYS = ("site", "segments", "search", "steps", "template", "budget", "answer_latents")
"""The settings that an arm with ``shared = true`` gives to ``fit_map``."""
# The keys that each kind of arm has a use for. A fitted arm uses all the settings of a fit.
_USES = {"fitted": {"latents"}, "frozen": {"latents"}, "shared": {"latents", *MAP_KEYS}}
_USES |= {"map": {"latents", "template", "readers"}, "circuit": {"template"}}
_TESTS_OF_MASKS = ("faithfulness", "necessity")
"""The analyses that masked ICL can take, since they need no latents."""


def faults(study: Study) -> Iterator[str]:
    """A sentence for each reason not to run the study that its settings alone show."""
    for what, size, most in [
        ("cells", study.cell_count, 10_000),
        ("arms", len(study.arms), 200),
        ("shots", max(study.shots), 1_000),
    ]:
        if size > most:
            yield f"The study has {size:,} {what}, and the limit is {most:,}. Use fewer."
    baselines = [*dv.baselines.NAMES, "instruction", "contrast"]
    for name, arm in study.arms.items():
        if arm.baseline not in (None, *baselines):
            yield f"The arm {name!r} needs one of the baselines {', '.join(baselines)}."
        inherited = study.inherited_by(arm)
        if arm.recipe and {*inherited, *inherited.get("config", ())} & {"start", *arm.recipe_keys}:
            yield (
                f"The start or config of [fit] would override the recipe of the arm {name!r}. Give "
                "it only to the arms that need it."
            )
    yield from unused_settings(study)
    is_shared = any(arm.shared for arm in study.arms.values())
    if is_shared and len(study.map_tasks) < 2:
        yield "A shared arm needs at least two map_tasks to learn its map on."
    if study.map_tasks and not is_shared:
        yield "The study has map_tasks, but no arm with shared = true to use them."


def unused_settings(study: Study) -> Iterator[str]:
    """A sentence for each arm that is given settings which it has no use for."""
    for name, arm in study.arms.items():
        settings = study.settings_of(arm)
        used = {
            arm.kind,
            "paper",
            *_USES.get(arm.kind, ()),
            *BASELINE_KEYS.get(arm.baseline or "", ()),
        }
        used |= settings.keys() if arm.kind == "fitted" else set()
        given = settings | arm.model_dump(exclude_defaults=True)
        if unused := [key for key in given if key not in used]:
            yield (
                f"The {arm.kind} arm {name!r} doesn't use {', '.join(unused)}. Give each setting "
                "only to the arms that use it."
            )
        if arm.frozen and arm.latents == "eqr":
            yield f"The frozen arm {name!r} needs other latents, or it repeats the first arm."


def reader_faults(study: Study, maps: Mapping[str, dv.SharedMap]) -> Iterator[str]:
    """A sentence for each place that needs a vector, and is given a mask of reading heads."""
    readers = {name for name, shared in maps.items() if shared.kind == "readers"}
    readers |= {name for name, arm in study.arms.items() if arm.kind == "circuit"}
    for name, arm in study.arms.items():
        if name in readers and arm.kind == "fitted":
            yield f"The arm {name!r} can't start from a map of reading heads. Give it as map."
        elif name in readers and arm.latents != "eqr":
            yield f"The arm {name!r} is masked ICL, which has no latents. Leave latents out."
    needing = [
        f"The arm {name!r}" for name, arm in study.arms.items() if arm.frozen or arm.transfer
    ]
    needing += [f"The analysis {name!r}" for name in study.analyses if name not in _TESTS_OF_MASKS]
    if study.first in readers and needing:
        yield (
            f"{needing[0]} needs the first arm's latents, but {study.first!r} is masked ICL, which "
            "has none. Put a vector first."
        )


def overridden_defaults(study: Study) -> list[str]:
    """The keys of ``fit`` that reach no arm, because each arm or its recipe gives its own."""
    reaching = {key for arm in study.arms.values() if arm.fits for key in study.inherited_by(arm)}
    return [key for key, value in study.fit if value is not None and key not in reaching]
