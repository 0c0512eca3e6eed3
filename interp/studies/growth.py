"""Which studies may carry on in a folder: its own, and those that only add to it."""

from collections.abc import Iterator, Mapping
from typing import Any

from interp.studies.definition import Study

_LISTS = ("models", "tasks", "shots", "analyses")


def common_settings(study: Study) -> dict[str, Any]:
    """Those that every result depends on."""
    free = {"name", "question", "seeds", "arms", *_LISTS}
    return study.model_dump(mode="json", exclude_defaults=True, exclude=free)


def arm_settings(study: Study, name: str) -> dict[str, Any]:
    return study.arms[name].model_dump(mode="json", exclude_defaults=True, exclude={"paper"})


def conflicts(
    old: Study, new: Study, old_inputs: Mapping[str, str], new_inputs: Mapping[str, str]
) -> Iterator[str]:
    """What ``new`` changes or leaves out."""
    before, after = common_settings(old), common_settings(new)
    yield from (key for key in before | after if before.get(key) != after.get(key))
    yield from (key for key in _LISTS if set(getattr(old, key)) - set(getattr(new, key)))
    if new.seeds < old.seeds:
        yield "seeds"
    same = (n in new.arms and arm_settings(old, n) == arm_settings(new, n) for n in old.arms)
    if not all(same) or next(iter(old.arms)) != next(iter(new.arms)):
        yield "arms"
    yield from (key for key, value in old_inputs.items() if new_inputs.get(key, value) != value)


def grown(old: Study, new: Study) -> Study:
    """``new``, with what the folder has in its old places, by which its files are named."""
    lists = {key: [*dict.fromkeys(getattr(old, key) + getattr(new, key))] for key in _LISTS}
    return new.model_copy(update=lists | {"arms": old.arms | new.arms})
