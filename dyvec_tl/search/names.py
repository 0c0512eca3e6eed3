"""The built-in searches by name, and searches and objectives as plain data."""

import dataclasses
import math
from typing import Any, NoReturn

from dyvec_tl.search.algorithm1 import Paper
from dyvec_tl.search.base import Search
from dyvec_tl.search.descent import Gradient, Soft
from dyvec_tl.search.objectives import Objective
from dyvec_tl.search.reinforce import Reinforce

SEARCHES: dict[str, Any] = {
    "reinforce": Reinforce,
    "paper": Paper,
    "gradient": Gradient,
    "soft": Soft,
}


def changed(part: Any, **changes: Any) -> Any:
    """A search or an objective with some fields changed. A warm-up keeps its share of the steps."""
    if unknown := changes.keys() - set(field_names(part)):
        name = describe(part)["name"]
        raise ValueError(f"There is no setting {min(unknown)!r} in the search {name!r}.")
    if isinstance(part, Reinforce) and "steps" in changes:
        changes.setdefault("warm_up", part.warm_up * changes["steps"] // part.steps)
    return dataclasses.replace(part, **changes)


def field_names(thing: Any) -> list[str]:
    return [f.name for f in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []


def describe(thing: Search | Objective) -> dict[str, Any]:
    """A search's or an objective's name and settings, as values that JSON keeps as they are."""

    def plain(value: Any) -> Any:
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        is_plain = value is None or type(value) in (bool, int, str)
        if is_plain or (type(value) is float and math.isfinite(value)):
            return value
        return getattr(value, "__name__", None) or repr(value)

    if isinstance(thing, _Missing):
        return dict(thing.described)
    fields = {name: plain(getattr(thing, name)) for name in field_names(thing)}
    if isinstance(thing, Objective):
        return fields | {"built_in": isinstance(thing.loss, str)}
    name = getattr(thing, "__name__", type(thing).__name__).lower()
    return {"name": name} | fields | {"built_in": type(thing) in SEARCHES.values()}


def restore_search(described: dict[str, Any]) -> Any:
    """Undo ``describe``. A search that can't be made again comes back as its description."""
    fields = dict(described)
    is_built_in, name = fields.pop("built_in"), fields.pop("name")
    if is_built_in and name in SEARCHES and fields.keys() <= set(field_names(SEARCHES[name])):
        return SEARCHES[name](**fields)
    return _Missing("search", described)


def restore_objective(described: dict[str, Any]) -> Objective:
    """Undo ``describe``. A user's own loss comes back as its name."""
    fields = dict(described)
    if not fields.pop("built_in"):
        fields["loss"] = _Missing("loss", {"name": fields["loss"], "built_in": False})
    return Objective(**fields)


@dataclasses.dataclass(frozen=True)
class _Missing:
    """Stands in for a stored search or loss: a user's own, or one of an earlier release's."""

    setting: str
    described: dict[str, Any] = dataclasses.field(hash=False)

    @property
    def __name__(self) -> str:
        return str(self.described["name"])

    def __call__(self, *_: Any) -> NoReturn:
        reason = "is your own code, which a file doesn't hold. Give it again"
        if self.described["built_in"]:
            reason = "is an earlier release's, and can't be run. Choose another"
        raise ValueError(
            f"The {self.setting} {self.__name__!r} {reason}, with "
            f"config.replace({self.setting}=...)."
        )
