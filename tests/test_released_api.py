"""What the last release offered must still be there, and be called in the same way."""

import json
from pathlib import Path

import pytest
import recorded
import tiny
from surface import surface

RELEASED = json.loads((Path(__file__).parent / "fixtures" / "released-api.json").read_text())
TODAY = surface()

FITS = json.loads((Path(__file__).parent / "fixtures" / "released-fits.json").read_text())


def test_every_released_name_remains():
    assert RELEASED["names"].keys() - TODAY["names"].keys() == set()


@pytest.mark.parametrize("path", [path for path, takes in RELEASED["names"].items() if takes])
def test_released_calls_still_bind(path):
    today = {
        name: (n, kind, default) for n, (name, kind, default) in enumerate(TODAY["names"][path])
    }
    for place, (name, kind, default) in enumerate(RELEASED["names"][path]):
        new_place, new_kind, new_default = today.pop(name)
        if kind != "KEYWORD_ONLY" and not kind.startswith("VAR"):
            assert (new_place, new_kind) == (place, kind), name
        if default != "required":
            assert new_default == default, name
    added = [name for name, (_, kind, default) in today.items() if default == "required"]
    assert [name for name in added if not today[name][1].startswith("VAR")] == []


def test_every_released_flag_remains():
    for flag, released in RELEASED["commands"].items():
        today = TODAY["commands"][flag]
        assert today["values"] == released["values"], flag
        assert today["required"] <= released["required"], flag
        assert not today["choices"] or set(released["choices"]) <= set(today["choices"]), flag
    old_commands = {flag.rsplit(" ", 1)[0] for flag in RELEASED["commands"]}
    for flag in TODAY["commands"].keys() - RELEASED["commands"].keys():
        assert flag.rsplit(" ", 1)[0] not in old_commands or not TODAY["commands"][flag]["required"]


@pytest.mark.parametrize("name", FITS)
def test_a_seeded_fit_gives_what_the_release_gave(name):
    found = recorded.record(recorded.fits(tiny.bridge("llama"))[name])
    for part, wanted in FITS[name].items():
        assert found[part] == pytest.approx(wanted, abs=1e-3), part
