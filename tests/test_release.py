"""Programs that follow the last release's README and guides still run, and give its results.

The fixture has all their code, less the page and the line whose features the changelog removes.
"""

import json
import shlex
import warnings
from argparse import Namespace
from functools import partial
from pathlib import Path

import pytest
import recorded
import tiny
import torch

import dyvec_tl as dv
import interp
import interp.cli
from dyvec_tl import cli
from dyvec_tl.cli.terminal import Parser

GUIDES = json.loads((tiny.FIXTURES / "released-guides.json").read_text("utf-8"))
FITS = json.loads((tiny.FIXTURES / "released-fits.json").read_text())


@pytest.fixture(scope="module")
def names(model):
    """What the guides' code takes as given."""
    task = dv.load_task("demo-antonym")
    task = dv.Task(task.name, task.train, task.test[:4])
    quick = partial(dv.fit, model, search="soft", steps=1, objective="ce")
    shots = task.sample(4)
    vector, other = quick(shots), quick(task.sample(4, seed=1))
    given = {"dv": dv, "interp": interp, "torch": torch, "model": model, "task": task}
    given |= {"shots": shots, "rows": task.test, "inputs": [row.input for row in task.train[:9]]}
    return given | {"vector": vector, "a": vector, "b": other}


@pytest.mark.parametrize("page", GUIDES)
def test_a_released_guides_code_runs(page, names, model_folder, tmp_path, monkeypatch):
    """On a tiny model, with few rows."""
    monkeypatch.chdir(tmp_path)
    Path("my-task.csv").write_text("input,output\n" + "".join(f"a{n},b{n}\n" for n in range(14)))
    quiz = [
        {"question": f"q{n}", "choices": list("wxyz"), "answer": "ABCD"[n % 4]} for n in range(9)
    ]
    Path("quiz.jsonl").write_text("\n".join(map(json.dumps, quiz)))
    Path("quiz.csv").write_text(
        "question,A,B,C,D,answer\n" + "".join(f"q{n},w,x,y,z,{'ABCD'[n % 4]}\n" for n in range(9))
    )
    if page == "studies":
        grid = {"models": [model_folder], "tasks": ["demo-sentiment"], "seeds": 1, "limit": 4}
        study = interp.load_study("segments", arms=["2H"], shots=[4], fit={"steps": 2}, **grid)
        interp.run_study(study, "runs/segments")
    monkeypatch.setattr(dv, "load_model", lambda _: names["model"])
    given = names | {"masks": torch.ones(2, 3, 4)}
    with warnings.catch_warnings(action="ignore"):
        for code in GUIDES[page]["python"]:
            exec(code.replace('"sst2"', '"demo-sentiment"'), given)


@pytest.mark.parametrize("line", [line for page in GUIDES.values() for line in page["shell"]])
def test_a_released_guides_command_is_understood(line, monkeypatch):
    command, *arguments = shlex.split(line, comments=True)
    module = {"dyvec": cli, "dyvec-interp": interp.cli}[command]
    parse, parsed = Parser.parse_args, []

    def only_parse(parser, given):
        parsed.append(parse(parser, given))
        return Namespace(handler=lambda _: None)

    monkeypatch.setattr(Parser, "parse_args", only_parse)
    assert module.main(arguments) == 0
    assert callable(parsed[0].handler)


@pytest.mark.parametrize("name", FITS)
def test_a_seeded_fit_gives_what_the_release_gave(name):
    found = recorded.record(recorded.fits(tiny.bridge("llama"))[name])
    for part, wanted in FITS[name].items():
        assert found[part] == pytest.approx(wanted, abs=1e-3), part
