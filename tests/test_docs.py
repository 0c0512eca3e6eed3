import re
import runpy
from pathlib import Path

import pytest
import tiny

import dyvec_tl as dv

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_api_page_is_what_the_docstrings_give():
    writer = runpy.run_path(ROOT / "docs" / "write_api.py")
    assert writer["PAGE"].read_text("utf-8") == writer["page"](), "Run make docs."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.is_file(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_page_on_interventions_runs(model, vector, classifier):
    text = (ROOT / "docs" / "interventions.md").read_text("utf-8")
    names = {"model": model, "a": vector, "b": classifier, "shots": dv.Shots(tiny.WORDS)}
    for code in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(code, names)
    assert names["mask"].grad.abs().sum() > 0


def test_the_page_of_research_questions_runs(model):
    text = (ROOT / "docs" / "questions.md").read_text("utf-8")
    task = dv.load_task("demo-antonym")
    vector = dv.fit(model, shots := task.sample(4), search="soft", steps=1, objective="ce")
    names = {"model": model, "task": task, "shots": shots, "vector": vector, "rows": task.test[:4]}
    for code in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(code, names)
    assert names["refitted"].latents.equal(names["noise"])
