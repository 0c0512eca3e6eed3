"""The circuit's page, as a reader uses it in headless Chromium."""

import shutil
from dataclasses import replace

import planted
import pytest
import torch
from planted import TASK
from playwright.sync_api import sync_playwright

import dyvec_tl as dv
import interp
from interp.circuits.reading import Reading

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
TEXT = "</script><img src=x>é猫"

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium isn't on the PATH")


@pytest.fixture(scope="module")
def found():
    rows = [dv.Example(f"{TEXT} {text}", output) for text, output in TASK.test]
    rows[3] = rows[3]._replace(output="redb")
    task = replace(TASK, name="<b>red", test=rows)
    return interp.circuit(planted.able_model(0), task, rival=lambda x: "tan" + x[-1])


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
    return view.locator("#prompt span[style]").all_text_contents()


def test_a_reader_steps_through_heads_and_rows_by_keyboard(page, found):
    page.set_content(found.to_html())
    assert page.inner_text("#finding") == found.finding
    assert "<b>red" in page.inner_text("h1")
    assert page.inner_text("#head") == "Where L1H2 looks"
    assert coloured(page) == [f" {shot.output}" for shot in found.shots]
    assert "answer 100%" in page.inner_text("#shares")
    lines = page.locator("#prompt code").all_text_contents()
    assert lines[1:] == [f"Q: {x}↵A: {y}↵↵" for x, y in found.shots[1:]] + [f"Q: {TEXT} ink↵A:"]
    effects = interp.influence(planted.able_model(0), found.shots, [(f"{TEXT} ink", "redk")])
    shown = page.locator("#prompt output").all_text_contents()
    assert list(map(float, shown)) == pytest.approx(list(effects["effect"]), abs=0.006)

    for key in ("Tab", "ArrowDown", "ArrowLeft", "ArrowLeft"):
        page.keyboard.press(key)
    assert (page.inner_text("#head"), coloured(page)[-1]) == ("Where L0H0 looks", " ink")
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert page.inner_text("#row") == "Row 6 of 6: ICL answers “redn”, but the answer is “redb”."


def test_two_views_in_a_dark_narrow_notebook_keep_apart(page, found):
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.set_content(f"<style>:root {{ color-scheme: dark }}</style>{found._repr_html_() * 2}")
    first, second = page.frames[1:]
    first.get_by_label("L2H7").click()
    assert [view.inner_text("#head")[6:10] for view in (first, second)] == ["L2H7", "L1H2"]
    assert first.evaluate("getComputedStyle(document.body).color") == "rgb(255, 255, 255)"
    first.wait_for_function("document.documentElement.scrollHeight <= innerHeight")
    assert first.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_sixteen_long_shots_on_a_large_model_make_a_small_page(page, found):
    generator = torch.Generator().manual_seed(0)
    pieces = [(" word", n % 250 == 249, n // 250) for n in range(4000)]
    pieces = [(text, int(place), shot) for text, place, shot in pieces]
    attention = torch.randn(32, 32, 4000, generator=generator).mul(2).softmax(-1)
    prompt = found._reading.prompts[0]._replace(
        pieces=pieces, attention=attention, effects=[0] * 16
    )
    large = replace(
        found,
        edits=[replace(found.edits[0], mask=torch.eye(32))],
        fingerprint=replace(found.fingerprint, n_layers=32, n_heads=32),
        probs=torch.randn(32, 32, generator=generator),
        _reading=Reading([prompt] * 6, torch.rand(6, 32, 32, 5, generator=generator)),
    )
    assert len(large._repr_html_().encode()) < 2e6
    page.set_content(large.to_html())
    page.get_by_label("L31H30,").click()
    titles = page.locator("#prompt span").evaluate_all("spans => spans.map(s => s.title)")
    best = attention[31, 30].argmax()
    assert f": {round(1000 * float(attention[31, 30, best])) / 10:g}%" in titles[best]
    assert page.locator("#prompt output").count() == 16
