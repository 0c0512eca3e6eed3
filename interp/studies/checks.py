"""Refusing a study that is too large, or that wouldn't measure what its settings say."""

from collections.abc import Iterator

import dyvec_tl as dv
from interp.studies.definition import Study

_TESTS_OF_MASKS = ("faithfulness", "necessity")
"""The analyses that a circuit can take, since they need no latents."""


def faults(study: Study) -> Iterator[str]:
    """A sentence for each reason not to run the study that its settings alone show."""
    for what, size, most in [
        ("cells", study.cell_count, 10_000),
        ("arms", len(study.arms), 200),
        ("shots", max(study.shots), 1_000),
    ]:
        if size > most:
            yield f"The study has {size:,} {what}, and the limit is {most:,}. Use fewer."
    for task in study.reading.keys() - study.tasks:
        yield f"The study says how to read {task!r}, which isn't one of its tasks."
    yield from _faults_of_arms(study)
    needing = [f"The arm {n!r}" for n, arm in study.arms.items() if arm.frozen or arm.transfer]
    needing += [f"The analysis {name!r}" for name in study.analyses if name not in _TESTS_OF_MASKS]
    if study.arms[study.first].circuit and needing:
        yield (
            f"{needing[0]} needs the first arm's latents, but {study.first!r} is a circuit, which "
            "has none. Put a vector first."
        )


def _faults_of_arms(study: Study) -> Iterator[str]:
    baselines = [*dv.baselines.NAMES, "instruction", "contrast"]
    for name, arm in study.arms.items():
        if arm.baseline not in (None, *baselines):
            yield f"The arm {name!r} needs one of the baselines {', '.join(baselines)}."
        given = arm.model_dump(exclude_defaults=True)
        if unused := [key for key in given if key not in arm.usable_keys]:
            yield (
                f"The {arm.kind} arm {name!r} doesn't use {', '.join(unused)}. Give each setting "
                "only to the arms that use it."
            )
        if arm.frozen and arm.latents == "eqr":
            yield f"The frozen arm {name!r} needs other latents, or it repeats the first arm."


def overridden_defaults(study: Study) -> list[str]:
    """The keys of ``fit`` that reach no arm, because each gives its own or has no use for them."""
    reaching = {key for arm in study.arms.values() if arm.fits for key in study.inherited_by(arm)}
    return [key for key, value in study.fit if value is not None and key not in reaching]
