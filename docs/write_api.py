"""Writes ``api.md`` from the docstrings. ``make docs`` runs it, and a test checks the page."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import dyvec_tl
import interp

PAGE = Path(__file__).with_name("api.md")
_OPENING = """# API

Every public name, with the first paragraph of its docstring; `help()` gives the rest. `make docs`
writes this page.
"""


def page() -> str:
    return _OPENING + "".join(part for module in (dyvec_tl, interp) for part in _sections(module))


def _sections(module: ModuleType) -> Iterator[str]:
    things = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    yield f"\n## `{module.__name__}`\n\n{_summary(module)}\n\n| Name | What it is |\n|---|---|\n"
    for name, thing in things.items():
        if not inspect.ismodule(thing):
            yield _row(name, thing)
        if inspect.isclass(thing):
            yield from (_row(f"{name}.{key}", member) for key, member in _members(thing))
    for thing in filter(inspect.ismodule, things.values()):
        yield from _sections(thing)


def _members(cls: type) -> Iterator[tuple[str, object]]:
    """The documented methods and properties that the class itself defines."""
    listed = getattr(cls, "__public__", None)
    for name, member in vars(cls).items():
        is_public = name in listed if listed else not name.startswith(("_", "model_"))
        is_code = inspect.isfunction(member) or isinstance(member, property | classmethod)
        if is_public and is_code and getattr(cls, name).__doc__:
            yield name, getattr(cls, name)


def _row(name: str, thing: object) -> str:
    is_ours = getattr(thing, "__module__", "").startswith(("dyvec_tl", "interp"))
    if not is_ours and not isinstance(thing, property):
        words = isinstance(thing, tuple | dict) and ", ".join(f"`{word}`" for word in thing)
        return f"| `{name}` | {words or 'A type alias.'} |\n"
    call = f"({', '.join(_parameters(thing))})" if inspect.isroutine(thing) else ""
    return f"| `{name}{call}` | {_summary(thing)} |\n"


def _parameters(function: object) -> list[str]:
    """The names of those that are required, and dots for any others."""
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = [p.name for p in given if p.default is p.empty and "VAR" not in p.kind.name]
    return required + ["..."] * (len(required) < len(given))


def _summary(thing: object) -> str:
    if not (text := inspect.getdoc(thing)):
        raise ValueError(f"{thing} is public, and has no docstring.")
    return " ".join(text.split("\n\n")[0].split()).replace("``", "`").replace("|", r"\|")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
