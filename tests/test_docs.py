"""The docs' code runs. ``python tests/test_docs.py`` renews the API page's tables."""

import inspect
import re
import warnings
from pathlib import Path

import planted
import pytest
import tiny
import torch
from conftest import assert_close

import dyvec_tl as dv
import interp

ROOT = Path(__file__).resolve().parents[1]
API_ROW = r"^\| \[`([\w.]+)"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(name):
    return (ROOT / "docs" / f"{name}.md").read_text("utf-8")


def run(text, **names):
    names |= {"dv": dv, "interp": interp, "torch": torch}
    with warnings.catch_warnings(action="ignore"):
        for code in re.findall(r"```python\n(.*?)```", text, re.S):
            exec(code, names)
    return names


def api_row(name):
    """A name with its required arguments, a link to its source, and its docstring's first line."""
    thing = eval(name)
    source, call = Path(inspect.getfile(inspect.unwrap(thing))).resolve(), ""
    if inspect.isfunction(thing):
        given = inspect.signature(thing).parameters.values()
        needed = [p.name for p in given if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
        call = f"({', '.join(needed + ['...'] * (len(needed) < len(given)))})"
    summary = inspect.getdoc(thing).split("\n")[0].replace("``", "`")
    return f"| [`{name}{call}`](../{source.relative_to(ROOT).as_posix()}) | {summary} |"


def renewed_api():
    return re.sub(rf"{API_ROW}.*", lambda row: api_row(row[1]), read("api"), flags=re.M)


def test_the_api_page_lists_every_public_name_once_and_is_up_to_date():
    public = [*(f"dv.{name}" for name in dv.__all__), *(f"interp.{n}" for n in interp.__all__)]
    assert sorted(re.findall(API_ROW, read("api"), re.M)) == sorted(public)
    assert read("api") == renewed_api()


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


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2"])
def test_a_saved_vector_runs_without_this_library(architecture, tmp_path):
    (code,) = re.findall(r"```python\n(import json.*?)```", read("interventions"), re.S)
    exec(code, names := {})
    model, plain = tiny.bridge(architecture), tiny.hugging_face(architecture)
    (vector := dv.fit(model, tiny.REVIEWS, labels=tiny.LABELS)).save(path := tmp_path / "v")
    part = {"gpt2": "attn", "llama": "self_attn", "gemma2": "post_attention_layernorm"}
    modules = [m for name, m in plain.named_modules() if name.endswith(f".{part[architecture]}")]
    tokens = vector.tokens(model, "Fine")
    with vector.apply(model):
        wanted = model(tokens)[0, -1]
    assert_close(names["steered_logits"](plain, modules, path, tokens), wanted, 1e-4)
    assert not torch.allclose(plain(tokens).logits[0, -1], wanted, atol=0.1)


def test_the_page_on_circuits_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task = planted.TASK
    given = {"task": task, "shots": task.sample(3), "rows": task.test[:4]}
    given["inputs"] = [row.input for row in task.test]
    names = run(read("circuits"), model=planted.able_model(0), **given)
    assert names["answers_only"].heads == ["L1H1", "L2H3"]
    assert Path("circuit.html").exists()


@pytest.mark.parametrize(
    ("page", "made"),
    [
        (PAGES[0], {"circuit.html"}),
        (ROOT / "docs" / "tutorial.md", {"my-task.safetensors", "audit.html", "circuit.html"}),
    ],
    ids=["README", "tutorial"],
)
def test_a_new_users_page_runs_on_a_tiny_model(page, made, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my-task.csv").write_text("input,output\n" + "".join(f"a{n},b{n}\n" for n in range(14)))
    monkeypatch.setattr(dv, "load_model", lambda _: model)
    run(page.read_text("utf-8"))
    assert made <= {path.name for path in tmp_path.iterdir()}


if __name__ == "__main__":
    (ROOT / "docs" / "api.md").write_text(renewed_api(), "utf-8")
