"""The public surface as plain data. ``python tests/surface.py`` prints it, to record a release."""

import argparse
import inspect
import json
from unittest import mock

import dyvec_tl
import dyvec_tl.cli
import interp
import interp.cli

_OURS = ("dyvec_tl", "interp")


def surface():
    return {
        "names": _module(dyvec_tl) | _module(interp),
        "commands": _commands(dyvec_tl.cli) | _commands(interp.cli),
    }


def _module(module):
    """Each name's parameters, or ``None`` for one that isn't called."""
    found = {}
    for name in module.__all__:
        thing, path = getattr(module, name), f"{module.__name__}.{name}"
        found[path] = _parameters(thing)
        if inspect.ismodule(thing):
            found |= _module(thing)
        elif inspect.isclass(thing):
            for member in _members(thing):
                found[f"{path}.{member}"] = _parameters(getattr(thing, member, None))
    return found


def _members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith(_OURS)]
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    public = {name for name in names if not name.startswith(("_", "model_"))}
    public &= set(getattr(cls, "__public__", public))
    return sorted(public | names & {"__call__", "__getitem__"})


def _parameters(thing):
    if not callable(thing) or not getattr(thing, "__module__", "").startswith(_OURS):
        return None
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return None
    return [
        [p.name, p.kind.name, "required" if p.default is p.empty else _default(p.default)]
        for p in inspect.signature(thing).parameters.values()
    ]


def _default(value):
    return type(value).__name__ if hasattr(value, "model_dump") else repr(value)


def _commands(module):
    with mock.patch.object(module, "run") as run:
        module.main([])
    parser = run.call_args.args[0]
    (commands,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    return {
        f"{parser.prog} {name} {flag}": {
            "required": action.required,
            "values": action.nargs,
            "choices": sorted(action.choices or ()),
        }
        for name, command in commands.choices.items()
        for action in command._actions
        for flag in action.option_strings or [action.dest]
    }


if __name__ == "__main__":
    for_git = [
        f"{json.dumps(part)}: {{\n"
        + ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n}"
        for part, entries in surface().items()
    ]
    print("{" + ",\n".join(for_git) + "}")
