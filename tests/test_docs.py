import inspect
import re
import warnings
from pathlib import Path

import pytest
import tiny
import torch

import dyvec_tl as dv
import interp

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(name):
    return (ROOT / "docs" / f"{name}.md").read_text("utf-8")


def run(text, **names):
    names |= {"dv": dv, "interp": interp, "torch": torch}
    with warnings.catch_warnings(action="ignore"):
        for code in re.findall(r"```python\n(.*?)```", text, re.S):
            exec(code, names)
    return names


def test_the_api_page_lists_every_public_name_once():
    public = [f"{module.__name__}.{name}" for module in (dv, interp) for name in module.__all__]
    assert sorted(re.findall(r"^::: (.*)", read("api"), re.M)) == sorted(public)


@pytest.mark.parametrize("module", [dv, dv.baselines, interp], ids=lambda module: module.__name__)
def test_every_argument_of_a_public_function_is_explained(module):
    shared = re.findall(r"^\| `(\w+)` \|", read("api"), re.M)
    functions = filter(inspect.isfunction, (getattr(module, name) for name in module.__all__))
    assert [
        f"{function.__name__}: {name}"
        for function in functions
        for name in inspect.signature(function).parameters
        if name not in shared and not re.search(rf"\n +{name}: |``{name}\b", function.__doc__)
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    """The site's strict build checks the anchors that it makes for the API."""
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.is_file(), path
        if anchor and path != "api.md":
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_page_on_interventions_runs(model, vector, classifier):
    given = {"model": model, "a": vector, "b": classifier, "shots": dv.Shots(tiny.WORDS)}
    assert run(read("interventions"), **given)["mask"].grad.abs().sum() > 0


def test_the_research_questions_run(model):
    task = dv.load_task("demo-antonym")
    vector = dv.fit(model, shots := task.sample(4), search="soft", steps=1, objective="ce")
    given = {"model": model, "task": task, "shots": shots, "vector": vector, "rows": task.test[:4]}
    names = run(read("analysis").split("## Research questions")[1], **given)
    assert names["refitted"].latents.equal(names["noise"])


def test_the_tutorial_runs(model, tmp_path, monkeypatch):
    """On a tiny model, with maps that are learned for it."""
    monkeypatch.chdir(tmp_path)
    Path("my-task.csv").write_text("input,output\n" + "".join(f"a{n},b{n}\n" for n in range(14)))
    tasks = list(map(dv.load_task, ("demo-antonym", "demo-capitalize")))

    def learn(name, kind="vector"):
        return dv.fit_map(model, tasks, kind=kind, steps=1, shots=2, draws=1, rows=2, folds=0)

    monkeypatch.setattr(dv, "load_model", lambda _: model)
    monkeypatch.setattr(dv, "load_map", learn)
    run(read("tutorial"))
    made = {"my-task.safetensors", "map.png", "audit.html", "decomposition.png"}
    assert made <= {path.name for path in tmp_path.iterdir()}
