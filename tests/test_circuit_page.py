"""The circuit's page, as a reader uses it in headless Chromium."""

import shutil
from dataclasses import replace

import pandas as pd
import planted
import pytest
import torch
from planted import TASK
from playwright.sync_api import sync_playwright

import dyvec_tl as dv
import interp
from dyvec_tl.edits.edit import HeadMask

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
TEXT = "</script><img src=x>é猫"

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium isn't on the PATH")


def model():
    return planted.noisy_model(0, noise=0.2)


@pytest.fixture(scope="module")
def found():
    rows = [dv.Example(f"{TEXT} {text}", output) for text, output in TASK.test]
    rows[3] = rows[3]._replace(output="redb")
    task = replace(TASK, name="<b>red</b> a/b", test=rows)
    return interp.circuit(model(), task, rival=lambda x: "tan" + x[-1], writers=True)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser):
    """No test may raise an error in the page, or make it ask for any file."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: faults.append(request.url))
    yield page
    page.close()
    assert faults == []


def coloured(view):
    return view.locator(".line span[style]").all_text_contents()


def test_a_reader_steps_through_heads_and_rows_by_keyboard(page, found):
    page.set_content(found.to_html())
    text, output = found.answers.loc[0, ["input", "output"]]
    assert page.inner_text("#finding") == found.finding
    assert "<b>red</b> a/b" in page.inner_text("h1")
    assert page.inner_text("#head") == "L1H2, in the circuit"
    assert coloured(page) == [f" {shot.output}" for shot in found.shots]
    facts = page.inner_text("#facts")
    assert all(x in facts for x in ("closes 100%", "other heads close 0%", "“ red", "answer 100%"))
    lines = page.locator("#prompt code").all_text_contents()
    assert lines[1:] == [f"Q: {x}↵A: {y}↵↵" for x, y in found.shots]
    assert page.inner_text("#query code") == f"Q: {text}↵A:"
    effects = interp.influence(model(), found.shots, [(text, output)])
    shown = page.locator("#prompt output").all_text_contents()
    assert list(map(float, shown)) == pytest.approx(list(effects["effect"]), abs=0.006)

    page.focus("#grid [aria-pressed=true]")
    for key in ("ArrowLeft", "ArrowLeft", "ArrowLeft", "Alt+ArrowUp", "ArrowDown"):
        page.keyboard.press(key)
    assert (page.inner_text("#head"), coloured(page)[-1]) == ("L0H0", text[-4:])
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    assert page.inner_text("#row").endswith("answers “redn”. The row's answer is “redb”.")


def test_the_path_runs_from_the_writers_through_the_heads_to_the_tokens(page, found):
    page.set_content(found.to_html())
    steps = page.locator("#path .chip").all_text_contents()
    assert steps == ["MLP0", "L1H2", *found.table["writes"][0]]
    assert page.locator("#path .arrow").all_text_contents() == ["is read by", "to write"]
    assert page.locator("svg circle").count() == 2 * len(found.curve)


def test_many_writers_are_cut_to_the_strongest_in_the_order_in_which_they_run(page, found):
    heads = [f"L{layer}H{head}" for layer in (0, 1) for head in range(8)]
    names, scores = ["MLP1", "MLP0", *heads], [0.075] * 12 + [0.02] * 5 + [0.01]
    table = {"name": names, "layer": [1, 0, *[0] * 8, *[1] * 8], "score": scores}
    writers = pd.DataFrame(table | {"chosen": [True] * 17 + [False]})
    page.set_content(replace(found, writers=writers).to_html())
    shown = page.locator("#path .chip").all_text_contents()
    assert shown[:13] == [*heads[:8], "MLP0", "L1H0", "L1H1", "MLP1", *found.heads]
    said = page.inner_text("#more-writers")
    assert "90% of the writers' total score" in said
    assert "include 5 more" in said


def test_two_instructions_are_shown_with_the_models_answers(page):
    own, rival = (dv.Template(instruction=f"<i>Like</i> {word}") for word in ("reda", "tana"))
    inputs = [row.input for row in TASK.test]
    found = interp.circuit(planted.able_model(0), inputs, template=own, rival=rival)
    page.set_content(found.to_html())
    assert page.locator(".prefix").all_text_contents() == [x.render("…") for x in (own, rival)]
    assert page.locator("#answers td").all_text_contents() == [*found.answers.to_numpy().flat]
    assert "instruction 100%" in page.inner_text("#facts")
    assert "nan" not in page.inner_text("body").split()


def test_with_no_circuit_only_what_was_measured_is_drawn(page):
    page.set_content(interp.circuit(model(), TASK, rival=str.upper).to_html())
    assert page.inner_text("h1").startswith("No circuit for red")
    assert "Try another rival" in page.inner_text("#finding")
    assert page.locator("#grid, #path, svg").count() == 0
    page.goto("about:blank")
    page.set_content(
        interp.circuit(model(), TASK, rival=planted.OTHERS[0], heads=["L2H5"]).to_html()
    )
    assert page.locator("#path, svg, #score-legend").count() == 0
    assert (page.inner_text("#head"), page.get_by_label("L2H5").inner_text()) == ("L2H5", "○")
    assert "score" not in page.inner_text("body").lower()


def test_two_views_in_a_dark_narrow_notebook_keep_apart(page, found):
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.set_content(f"<style>:root {{ color-scheme: dark }}</style>{found._repr_html_() * 2}")
    first, second = page.frames[1:]
    first.get_by_label("L2H7").click()
    assert [view.inner_text("#head")[:4] for view in (first, second)] == ["L2H7", "L1H2"]
    assert first.evaluate("getComputedStyle(document.body).color") == "rgb(255, 255, 255)"
    first.wait_for_function("document.documentElement.scrollHeight <= innerHeight")
    assert first.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_sixteen_long_shots_on_a_large_model_make_a_small_page(page, found):
    generator = torch.Generator().manual_seed(0)
    pieces = [(" word", n % 250 == 249, n // 250) for n in range(4000)]
    pieces = [(text, int(place), shot) for text, place, shot in pieces]
    attention = torch.randn(32, 32, 4000, generator=generator).mul(2).softmax(-1)
    prompt = found._prompts[0]._replace(pieces=pieces, attention=attention, effects=[0] * 16)
    shape = replace(found.fingerprint, n_layers=32, n_heads=32)
    table = found.table.iloc[[0] + [1] * 1023].reset_index(drop=True)
    table["layer"], table["head"] = divmod(table.index, 32)
    large = replace(
        found,
        swap=replace(found.swap, edits=[HeadMask(torch.eye(32))], fingerprint=shape),
        table=table,
        _prompts=[prompt] * 4,
    )
    page.set_viewport_size({"width": 375, "height": 700})
    assert len(large._repr_html_().encode()) < 2e6
    page.set_content(large.to_html())
    page.get_by_label("L31H30,").click()
    titles = page.locator("#prompt span").evaluate_all("spans => spans.map(s => s.title)")
    best = attention[31, 30].argmax()
    assert f": {round(1000 * float(attention[31, 30, best])) / 10:g}%" in titles[best]
    assert page.locator("#prompt output").count() == 16
    assert not any(": 0%" in title for title in titles)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert 0 <= page.locator("#head").bounding_box()["y"] + 1 < 700
