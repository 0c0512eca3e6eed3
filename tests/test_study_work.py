"""A study keeps its vectors and answers, grows, and makes each fit once."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import dyvec_tl as dv
import interp
from interp.cli import main
from interp.studies import details
from interp.studies.protocol import with_papers_rows
from interp.studies.statistics import mean_interval, seeds_needed

FIXTURES = Path(__file__).parent / "fixtures"
SMALL = {"name": "s", "models": ["tiny"], "tasks": ["demo-sentiment"], "shots": [4], "limit": 8}
SMALL |= {"seeds": 1, "fit": {"search": "gradient", "steps": 2}, "arms": {"v": {}}}
MORE = {"v": {}, "random": {"baseline": "random-mask"}, "icl": {"baseline": "icl"}}


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_folder, "tiny")


@pytest.fixture
def fits(monkeypatch):
    calls, fit = [], dv.fit
    monkeypatch.setattr(dv, "fit", lambda *a, **k: calls.append(k) or fit(*a, **k), raising=False)
    return calls


@pytest.fixture
def task():
    return dv.load_task("demo-sentiment")


def run(folder="out", **changes):
    return interp.run_study(interp.Study(**SMALL | changes), folder)


def numbers(results):
    table = results.cells().drop(columns="fit_seconds")
    return table.sort_values(["task", "seed", "arm"], ignore_index=True)


def only(results, arm=None):
    ((_, vector),) = results.vectors(arm)
    return vector


def files():
    return {path: path.read_bytes() for path in Path("out").rglob("*.*")}


def test_a_cell_keeps_the_vector_and_the_answers_behind_its_figure(task):
    results, model = run(), dv.load_model("tiny")
    assert only(results) == dv.fit(model, task.sample(4, 0), search="gradient", steps=2)
    kept, again = results.predictions(), dv.evaluate(model, only(results), task.test[:8])
    assert list(kept["prediction"]) == again.predictions
    assert list(zip(kept["input"], kept["output"], strict=True)) == task.test[:8]
    assert kept["correct"].mean() == results.summary()["accuracy"].item() < 1
    assert results.cells()["balanced_accuracy"].item() == pytest.approx(again.balanced_accuracy)
    page = interp.write_report("out").read_text("utf-8")
    assert "Each arm's mask" in page
    assert "A few errors" in page
    assert "paper" not in page.split("base64")[0]


def test_a_grown_folder_equals_one_run_and_repeats_no_fit(fits):
    larger = {"seeds": 2, "tasks": ["demo-antonym", "demo-sentiment"], "arms": MORE}
    run()
    grown = run(**larger)
    assert (len(fits), grown.pending) == (4, 0)
    pd.testing.assert_frame_equal(numbers(grown), numbers(run("whole", **larger)), check_like=True)


@pytest.mark.parametrize(
    "changes",
    [
        {"seeds": 1},
        {"tasks": ["demo-antonym"]},
        {"arms": {"v": {"budget": 2}}},
        {"arms": {"w": {}}},
    ],
)
def test_a_study_that_changes_or_drops_something_is_refused(changes):
    run(seeds=2)
    before = files()
    with pytest.raises(ValueError, match=rf"other settings \({min(changes)}"):
        run(**{"seeds": 2} | changes)
    assert files() == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seeds": 10_001}, "the limit is 10,000"),
        ({"arms": {"v": {}, "tv": {"baseline": "tv", "site": "aha"}}}, "doesn't use site"),
    ],
)
def test_what_is_added_is_checked_as_a_new_study_is(changes, message):
    run()
    with pytest.raises(ValueError, match=message):
        run(**changes)


def test_an_arm_that_fails_loses_nothing_of_a_finished_cell():
    before = numbers(run())
    with pytest.warns(UserWarning, match="keeps its results"):
        after = run(arms={"v": {}, "bad": {"segments": 7}})
    pd.testing.assert_frame_equal(numbers(after), before)
    assert after.pending == 1


def test_a_damaged_vector_is_neither_loaded_nor_built_on():
    run()
    (path,) = Path("out/vectors").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert list(interp.StudyResults.load("out").vectors()) == []
    with pytest.raises(ValueError, match="missing or damaged"):
        run(arms=MORE)


def test_identical_fits_are_made_once_across_arms_and_studies(fits, monkeypatch):
    monkeypatch.setenv("DYVEC_STORE", "store")
    arms = {"v": {}, "same": {"site": "sar"}, "other": {"site": "aha"}, "tv": {"baseline": "tv"}}
    first = run(arms=arms)
    assert len(fits) == 2
    pd.testing.assert_frame_equal(run("again", arms=arms).cells(), first.cells())
    assert len(fits) == 2
    run("noise", arms={"v": {"latents": "noise"}})
    run("timed", timed=True)
    assert len(fits) == 4


def test_arms_reach_the_options_of_fit_and_maps(task):
    model, shots = dv.load_model("tiny"), task.sample(4, 0)
    others = [dv.load_task("demo-antonym"), dv.load_task("demo-capitalize")]
    (shared := dv.fit_map(model, others, steps=1, draws=1, rows=4, folds=0)).save("tiny.map")
    template, quick = dv.Template("{input} -> {output}"), {"search": "soft", "steps": 2}
    arms = {
        "v": {"template": vars(template), "config": {"rate": 0.01}, **quick},
        "frozen": {"frozen": True, "latents": "zero-shot"},
        "map": {"map": "{model}.map"},
        "start": {"start": "tiny.map", **quick},
    }
    results = run(arms=arms, fit={})
    vector = only(results)
    assert (vector.template, vector.config.search.rate) == (template, 0.01)
    latents = dv.extract_latents(
        model, shots, template=template, prompts=[([], s) for s in shots]
    ).mean(0)
    assert only(results, "frozen") == vector.replace(latents=latents)
    assert only(results, "map") == shared.vector(model, shots)
    assert only(results, "start") == dv.fit(model, shots, start=shared, **quick)
    assert interp.StudyResults.load("out").study == results.study


def test_a_note_names_the_map_that_has_seen_a_task():
    tasks = [dv.load_task("demo-antonym"), dv.load_task("demo-capitalize")]
    dv.fit_map(dv.load_model("tiny"), tasks, steps=1, draws=1, rows=4, folds=0).save("tiny.map")
    arms = {"map": {"map": "{model}.map"}}
    results = run(arms=arms, fit={}, tasks=["demo-antonym", "demo-gerund"])
    assert [note for note in results.notes if "learned on" in note] == [
        "The map tiny.map was learned on demo-antonym, so that task isn't new to it."
    ]


def test_analyses_are_added_to_a_finished_folder(task):
    run()
    results = run(analyses=["controls"])
    direct = interp.controls(dv.load_model("tiny"), only(results), task.test[:8])
    assert list(results.analysis("controls")["accuracy"]) == pytest.approx(list(direct["accuracy"]))
    assert "<td>shuffled-labels</td>" in interp.write_report("out").read_text("utf-8")


def test_a_report_keeps_the_kinds_of_task_apart_in_an_analysis():
    fit = SMALL["fit"] | {"objective": "ce"}
    results = run(analyses=["controls"], tasks=["demo-sentiment", "demo-antonym"], fit=fit)
    shown, found = details.analysis(results, "controls"), results.analysis("controls")
    for kind, name in ("classification", "demo-sentiment"), ("open answers", "demo-antonym"):
        wanted = 100 * found[found["task"] == name]["accuracy"]
        assert list(shown[shown["kind"] == kind]["mean"]) == list(wanted.round(1))


def test_the_papers_protocol_decodes_freely_and_balances_ade(task):
    results = run(protocol="paper", arms={"v": {}, "tv": {"baseline": "tv"}})
    assert not set(results.predictions()["prediction"]) & set(task.labels)
    assert list(results.cells()["balanced_accuracy"]) == [0, 0]
    assert only(results, "tv").settings["oracle"]
    rows = [dv.Example(str(n), label) for n, label in enumerate("aaaabab")]
    ade = with_papers_rows(dv.Task("ade", rows, rows, ("a", "b")))
    assert [row.output for row in ade.test] == list("abab")


def test_mtv_learns_among_the_labels_unless_it_will_decode_freely(monkeypatch):
    asked, mtv = [], dv.baselines.multimodal_task_vector

    def short(*args, among_labels=True, **options):
        asked.append(among_labels)
        return mtv(*args, steps=2, samples=2, among_labels=among_labels, **options)

    monkeypatch.setattr("dyvec_tl.baselines.names.multimodal_task_vector", short)
    monkeypatch.setattr(dv.baselines, "multimodal_task_vector", short)
    for protocol in ("ours", "paper"):
        run(protocol, protocol=protocol, arms={"v": {}, "mtv": {"baseline": "mtv"}})
    assert asked == [True, False]


def test_a_dry_run_counts_what_is_left_and_writes_nothing(capsys):
    Path("s.toml").write_text("limit = 8\nfit = { search = 'gradient', steps = 2 }\narms.v = {}")
    command = "study s.toml --out out --model tiny --tasks demo-sentiment --shots 4 --dry-run"
    run()
    before = files()
    assert main(command.split()) == 0
    assert capsys.readouterr().out.startswith("2 of 3 cells to run.\nAbout")
    assert files() == before


def test_the_seeds_needed_are_the_fewest_that_exclude_zero():
    def study(seeds):
        spread = np.linspace(-1, 1, seeds)
        return [np.repeat((0.05 + 0.1 * spread / spread.std(ddof=1))[:, None], 400, 1)]

    needed = seeds_needed(study(3))
    assert mean_interval(study(needed))[1] > 0 >= mean_interval(study(needed - 1))[1]
    assert seeds_needed([np.tile([1.0, -1, 1, 0], (3, 1))]) is None


def test_version_1_takes_more_seeds_and_keeps_its_results():
    old = interp.StudyResults.load(shutil.copytree(FIXTURES / "study-v1", "out"))
    with pytest.raises(ValueError, match="version 1 kept none"):
        interp.run_study(interp.Study(**dict(old.study) | {"arms": old.study.arms | MORE}), "out")
    assert interp.run_study(old.study, "out").notes == old.notes
    with (
        pytest.warns(UserWarning, match="first release"),
        pytest.warns(match="began with .* 0.1.0"),
    ):
        new = interp.run_study(old.study.model_copy(update={"seeds": 3}), "out")
    assert json.loads(Path("out/study.json").read_text())["format_version"] == 2
    pd.testing.assert_frame_equal(new.cells().query("seed < 2"), old.cells())
    assert new.pending == 0
    assert "carried on with" in interp.run_study(new.study, "out").notes[0]


def test_format_version_2_opens_whole():
    results = interp.StudyResults.load(FIXTURES / "study-v2")
    assert (results.pending, len(results.predictions("icl").dropna())) == (0, 8)
    assert results.predictions()["correct"].mean() == results.summary()["accuracy"][0]
    assert only(results).mask.sum() == torch.tensor(results.cells()["positions"][0])
    assert len(results.analysis("necessity")) == 3
