"""A study runs what its folder lacks, gives each arm the right data, and keeps what it found."""

import csv
import json
import shutil
import tempfile
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch

import dyvec_tl as dv
import interp
from dyvec_tl.baselines.probe import Probe
from dyvec_tl.evaluation.rows import sampled
from interp.cli import main
from interp.studies import cells, figures, tables
from interp.studies.protocol import with_papers_rows

FIXTURES = Path(__file__).parent / "fixtures"
QUICK = {"search": "gradient", "steps": 2, "objective": "ce"}
SMALL = {"name": "s", "models": ["tiny"], "tasks": ["demo-sentiment"], "shots": [4], "limit": 8}
SMALL |= {"seeds": 1, "fit": QUICK, "arms": {"v": {}}}
MORE = {"v": {}, "random": {"baseline": "random-mask"}, "icl": {"baseline": "icl"}}


@pytest.fixture(scope="module")
def model():
    return tiny.bridge()


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch, model):
    """The model is never loaded or freed, which takes longer than a tiny study does."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dv, "load_model", lambda *_, **__: model, raising=False)
    monkeypatch.setattr("gc.collect", lambda: 0)


@pytest.fixture
def fits(monkeypatch):
    calls, fit = [], dv.fit
    monkeypatch.setattr(dv, "fit", lambda *a, **k: calls.append(k) or fit(*a, **k), raising=False)
    return calls


@pytest.fixture
def task():
    return dv.load_task("demo-sentiment")


@pytest.fixture(scope="module")
def learned(model):
    tasks = [dv.load_task("demo-antonym"), dv.load_task("demo-capitalize")]
    quick = {"steps": 1, "budget": 3, "shots": 2, "draws": 1, "rows": 2, "folds": 0}
    return {kind: dv.fit_map(model, tasks, kind=kind, **quick) for kind in ("vector", "readers")}


@pytest.fixture
def maps(learned):
    learned["vector"].save("tiny.map")
    learned["readers"].save("tiny.readers")
    return learned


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


def page():
    return interp.write_report("out").read_text("utf-8")


def write(path, rows):
    Path(path).parent.mkdir(exist_ok=True)
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([("input", "output"), *rows])
    return path


def labelled(word, labels):
    return [(f"{word} {n}", label) for n, label in enumerate(labels)]


@pytest.mark.filterwarnings("ignore::dyvec_tl.CollapseWarning")
def test_a_cell_keeps_the_vector_and_the_answers_behind_its_figure(model, task):
    results, rows = run(), sampled(task.test, 8, 0, by_label=True)
    assert only(results) == dv.fit(model, task.sample(4, 0), **QUICK)
    kept, again = results.predictions(), dv.evaluate(model, only(results), rows)
    assert list(kept["prediction"]) == again.predictions
    assert list(zip(kept["input"], kept["output"], strict=True)) == rows
    assert kept["correct"].mean() == results.summary()["accuracy"].item() < 1
    assert results.cells()["balanced_accuracy"].item() == pytest.approx(again.balanced_accuracy)
    shown = page()
    assert "Each arm's mask" in shown
    assert "A few errors" in shown
    assert "paper" not in shown.split("base64")[0]


def test_a_grown_folder_equals_one_run_and_repeats_no_fit(fits):
    arms = MORE | {"same": {}}
    larger = {"seeds": 2, "tasks": ["demo-antonym", "demo-sentiment"], "arms": arms}
    run(arms={"renamed later": {}})
    grown = run(**larger)
    assert (len(fits), grown.pending, Path("out/earlier").exists()) == (4, 0, False)
    pd.testing.assert_frame_equal(numbers(grown), numbers(run("whole", **larger)), check_like=True)


def another_version(monkeypatch):
    monkeypatch.setattr("interp.studies.planning.version", lambda _: "99.0")


@pytest.mark.parametrize(
    "change",
    [
        {"limit": 6},
        {"fit": QUICK | {"steps": 3}},
        {"fit": QUICK | {"template": {"format": "{input} = {output}"}}},
        {"protocol": "paper"},
        {"score": "log-prob"},
        {"classification": False},
        lambda _: write("t.csv", dv.load_task("demo-sentiment").train[1:]),
        another_version,
    ],
)
def test_results_of_other_settings_are_never_mixed_in_and_never_lost(change, fits, monkeypatch):
    study = {"tasks": [write("t.csv", dv.load_task("demo-sentiment").train)], "arms": MORE}
    before = run(**study)
    if callable(change):
        change(monkeypatch)
    with pytest.warns(UserWarning, match="3 results in out .* are kept"):
        after = run(**study | ({} if callable(change) else change))
    assert (len(fits), after.pending, len(list(Path("out/records").iterdir()))) == (2, 0, 6)
    (aside,) = Path("out/earlier").iterdir()
    earlier = interp.StudyResults.load(aside)
    assert (earlier.records, only(earlier)) == (before.records, only(before))
    assert earlier.predictions().equals(before.predictions())
    with pytest.raises(ValueError, match="can only be read"):
        run(aside, **study)


@pytest.mark.filterwarnings("ignore:.*They are kept")
def test_a_smaller_study_runs_nothing_and_the_larger_comes_back(fits):
    whole = run(seeds=2, arms=MORE)
    assert list(run().cells()["arm"]) == ["v"]
    assert (run(seeds=2, arms=MORE).records, len(fits)) == (whole.records, 2)


def test_a_map_that_has_changed_is_run_again(maps):
    study = {"fit": {}, "arms": {"m": {"map": "tiny.map"}}}
    assert only(run(**study)).mask.sum() == 3
    maps["vector"].top(1).save("tiny.map")
    with pytest.warns(UserWarning, match="1 results"):
        assert only(run(**study)).mask.sum() == 1


def test_what_fails_loses_nothing_else_and_is_tried_again(monkeypatch, fits):
    def broken(*_, **__):
        raise RuntimeError("out of memory")

    arms = MORE | {"bad": {"segments": 7}, "probe": {"baseline": "probe"}}
    with monkeypatch.context() as patch:
        patch.setattr(Probe, "answer", broken)
        patch.setitem(cells._ANALYSES, "controls", broken)
        results = run(arms=arms, analyses=["controls", "necessity"])
    assert (list(results.cells()["arm"]), results.pending) == (list(MORE), 1)
    assert list(results.problems()["arm"]) == ["bad", "probe", "(controls)"]
    assert len(results.analysis("necessity"))
    assert "out of memory" in page()
    results = run(arms=arms | {"bad": {"segments": 8}}, analyses=["controls", "necessity"])
    assert (len(results.problems()), results.pending, len(fits)) == (0, 0, 2)


def test_baselines_outlive_the_first_arm_and_other_cells_outlive_a_cell():
    results = run(arms=MORE | {"v": {"segments": 7}}, shots=[500, 4])
    assert results.summary()[["shots", "arm"]].to_numpy().tolist() == [[4, "icl"]]
    reasons = results.problems().set_index("arm")["reason"]
    assert "only 70 training rows" in reasons["(all)"]
    assert "divide" in reasons["v"]
    assert "made from the first arm" in reasons["random"]
    assert "only 70 training rows" in page()


def test_a_damaged_vector_is_never_loaded_and_is_fitted_again_only_if_needed(fits):
    vector = only(run())
    (path,) = Path("out/vectors").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert (list(run().vectors()), len(fits)) == ([], 1)
    assert only(run(arms=MORE), "random") == dv.baselines.random_mask(vector)


def test_arms_reach_the_options_of_fit_and_maps(model, task, maps):
    shots, shared = task.sample(4, 0), maps["vector"]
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


def test_a_note_names_the_map_that_has_seen_a_task(maps):
    note = "The map tiny.map was learned on demo-antonym, so that task isn't new to it."
    with pytest.warns(UserWarning, match=note):
        results = run(arms={"map": {"map": "{model}.map"}}, fit={}, tasks=["demo-antonym"])
    assert results.notes == (note,)


@pytest.mark.filterwarnings("ignore::dyvec_tl.CollapseWarning")
def test_reading_heads_are_an_arm_whose_heads_are_kept(model, task, maps):
    arms = MORE | {"v": {"map": "{model}.readers"}, "aha": {"map": "tiny.map"}}
    arms["sar"] = QUICK | {"site": "sar", "segments": "H"}
    run(arms={"v": arms["v"]}, fit={}, seeds=2)
    results = run(arms=arms, fit={}, seeds=2, analyses=["faithfulness"])
    assert (results.pending, len(results.problems())) == (0, 0)
    method, kept = maps["readers"].masked_icl(model, task.sample(4, 1)), results.predictions(seed=1)
    direct = dv.evaluate(model, method, zip(kept["input"], kept["output"], strict=True))
    assert list(kept["prediction"]) == direct.predictions
    for arm, kind in ("v", "readers"), ("aha", "vector"):
        assert results.heads(arm).to_numpy().tolist() == [
            ["tiny", "demo-sentiment", 4, seed, f"L{layer}H{head}", layer, head]
            for seed in (0, 1)
            for layer, head in maps[kind].mask.nonzero().tolist()
        ]
    with pytest.raises(ValueError, match="segments, and not heads"):
        results.heads("sar")
    drawn = {a.get_title(): a for a in figures.plot_masks(results, [{}]).axes if a.get_title()}
    units = {name: axes.get_xlabel() for name, axes in drawn.items()}
    assert units == {"v": "head", "random": "head", "aha": "head", "sar": "segment"}
    assert drawn["v"].images[0].get_array().tolist() == maps["readers"].mask.tolist()


def test_a_models_shipped_reading_heads_can_be_named(maps, monkeypatch):
    load = {("tiny", kind): shared for kind, shared in maps.items()}
    monkeypatch.setattr(dv, "load_map", lambda name, kind: load[name, kind], raising=False)
    results = run(arms={"v": {"map": "{model}", "readers": True}}, fit={}, protocol="paper")
    assert (len(results.heads()), list(results.vectors())) == (3, [])
    assert not set(results.predictions()["prediction"]) & {"positive", "negative"}


@pytest.mark.parametrize(
    ("arms", "analyses", "message"),
    [
        ({"s": {"start": "tiny.readers"}}, [], "can't start from a map of reading heads"),
        ({"n": {"map": "tiny.readers", "latents": "noise"}}, [], "Leave latents out"),
        ({"f": {"frozen": True, "latents": "noise"}}, [], "'f' needs the first arm's latents"),
        ({"t": {"transfer": 4}}, [], "'t' needs the first arm's latents"),
        ({}, ["controls"], "'controls' needs the first arm's latents"),
        ({"m": {"map": "tiny.map", "readers": True}}, [], "not 'readers'"),
    ],
)
def test_reading_heads_are_refused_where_a_vector_is_needed(arms, analyses, message, maps):
    with pytest.raises(ValueError, match=message):
        run(arms={"v": {"map": "tiny.readers"}} | arms, analyses=analyses, fit={})
    assert not Path("out").exists()


def test_analyses_are_added_to_a_finished_folder_and_reported_by_kind_of_task(model, task, fits):
    tasks = ["demo-sentiment", "demo-antonym"]
    run(tasks=tasks)
    results = run(tasks=tasks, analyses=["controls"])
    shown, found = tables.analysis(results, "controls"), results.analysis("controls")
    for kind, name in ("open answers", "demo-antonym"), ("classification", "demo-sentiment"):
        wanted = found[found["task"] == name]["accuracy"]
        assert list(shown[shown["kind"] == kind]["mean"]) == list((100 * wanted).round(1))
    direct = interp.controls(model, next(results.vectors())[1], sampled(task.test, 8, 0, True))
    assert (list(wanted), len(fits)) == (pytest.approx(list(direct["accuracy"])), 2)
    assert "<td>shuffled-labels</td>" in page()


def test_the_papers_protocol_decodes_freely_and_balances_ade(task):
    results = run(protocol="paper", arms={"v": {}, "tv": {"baseline": "tv"}})
    assert not set(results.predictions()["prediction"]) & set(task.labels)
    assert list(results.cells()["balanced_accuracy"]) == [0, 0]
    assert only(results, "tv").settings["oracle"]
    rows = [dv.Example(str(n), label) for n, label in enumerate("aaaabab")]
    ade = with_papers_rows(dv.Task("ade", rows, rows, ("a", "b")))
    assert [row.output for row in ade] == list("abab")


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
    run(fit={"search": "gradient", "steps": 2})
    before = files()
    assert main(command.split()) == 0
    assert capsys.readouterr().out.startswith("2 of 3 cells to run.\nAbout")
    assert files() == before


@pytest.mark.parametrize("spelled", [str, str.upper, lambda text: text.replace(" ", "  ")])
def test_test_rows_that_an_arm_may_learn_from_are_left_out_and_counted(spelled):
    write("d/train.csv", train := labelled("seen", "ab" * 6))
    fresh = labelled("fresh", "ab" * 3)
    write("d/test.csv", [*((spelled(text), label) for text, label in train[:5]), *fresh])
    with pytest.warns(UserWarning, match="left out 5 test rows") as said:
        results = run(tasks=["d"], limit=None)
    assert list(results.predictions()["input"]) == [text for text, _ in fresh]
    assert results.notes == tuple(str(warning.message) for warning in said)
    assert len(results.notes) == 1
    assert "left out 5 test rows" in page()


def test_a_test_row_that_a_shared_map_would_learn_from_is_left_out():
    write("d/train.csv", [(f"in {n}", f"out {n}") for n in range(8)])
    write("d/test.csv", test := [(f"new {n}", f"word {n}") for n in range(3)])
    write("m/train.csv", [test[0], *((f"other {n}", f"thing {n}") for n in range(8))])
    write("m/test.csv", [("last", "one")])
    shared = {"arms": {"m": {"shared": True}}, "fit": {"steps": 1}}
    with pytest.warns(UserWarning, match="left out 1 test rows"):
        results = run(tasks=["d"], map_tasks=["m", "demo-gerund"], **shared)
    assert list(results.predictions()["input"]) == ["new 1", "new 2"]


@pytest.mark.parametrize(
    ("labels", "limit", "wanted"),
    [("aaaabbbbcccc", 3, "abc"), ("a" * 18 + "b" * 6, 8, "aaaaaabb"), ("c" + "ab" * 10, 3, "abc")],
)
def test_a_limit_keeps_the_classes_of_a_sorted_file(labels, limit, wanted):
    write("d/train.csv", labelled("seen", sorted(set(labels)) * 4))
    write("d/test.csv", labelled("fresh", labels))
    results = run(tasks=["d"], limit=limit)
    assert (sorted(results.predictions()["output"]), results.notes) == (list(wanted), ())


def test_the_report_repeats_what_loading_and_running_warned_of():
    write("d/train.csv", [*labelled("seen", "abc" * 4), ("no output", "")])
    write("d/test.csv", labelled("fresh", "abc"))
    with pytest.warns(UserWarning, match="left out 1 rows|has the labels|can't cover") as said:
        run(tasks=["d"], limit=2, shots=[2], seeds=2)
    assert len(said) == 3
    shown = page().replace("&#39;", "'")
    assert all(str(warning.message) in shown for warning in said)


@pytest.mark.parametrize(
    ("answer", "template", "reason", "mended"),
    [
        ("a\nb", {}, "newline", {"multiline": True}),
        ("a\n\nb", {"multiline": True}, "ends an answer", {"multiline": True, "separator": "\n#"}),
        ("a; b", {"format": "{input}: {output};"}, "ends an answer", {}),
    ],
)
def test_answers_that_can_never_be_right_are_refused_first(answer, template, reason, mended, fits):
    write("d/train.csv", [(f"in {n}", f"out {n}") for n in range(8)])
    write("d/test.csv", [("plain", "fine"), ("hard", answer)])
    tasks = ["demo-sentiment", "d"]
    with pytest.raises(ValueError, match=f"1 test rows of d .* never be scored right.*{reason}"):
        run(tasks=tasks, arms={"v": {"template": mended}, "w": {"template": template}})
    assert (fits, Path("out").exists()) == ([], False)
    assert len(run(tasks=["d"], arms={"v": {"template": mended}}).predictions()) == 2


@pytest.mark.parametrize(
    ("fit", "first"),
    [
        ({"train": 6, "unlabelled": 4}, {}),
        ({"train": 2}, {"train": 6, "template": {"format": "{input} = {output}"}}),
        ({}, {"unlabelled": 4, "config": {"shots_per_prompt": 2}}),
    ],
)
@pytest.mark.filterwarnings("ignore:ICL answers", "ignore:fit.train has no effect")
def test_baselines_get_the_data_that_the_first_arm_got(fit, first, fits, monkeypatch):
    given = {}
    for name in ("lora", "probe", "free_vector", "icl"):

        def spy(model, shots, name=name, **options):
            given[name] = {"shots": list(shots)} | options
            return dv.Prompted(options["template"], shots.labels)

        monkeypatch.setattr(f"dyvec_tl.baselines.names.{name}", spy)
    arms = {name: {"baseline": name} for name in ("lora", "probe", "free", "icl")}
    results = run(fit=QUICK | fit, arms={"v": first} | arms, shots=[6])
    vector, (more,), free = only(results), fits, given["free_vector"]
    rows = [*vector.shots, *more.get("train", ())]
    assert len(rows) == 6 + (fit | first).get("train", 0)
    assert given["lora"]["shots"] == given["probe"]["shots"] == rows
    assert (free["train"], free["unlabelled"]) == (more.get("train"), more.get("unlabelled"))
    assert free["shots_per_prompt"] == vector.shots_per_prompt
    assert given["icl"]["shots"] == list(vector.prompt_shots)
    assert {options["template"] for options in given.values()} == {vector.template}


@pytest.mark.parametrize(
    ("source", "renamed", "classification", "control"),
    [
        ("demo-sentiment", {}, False, "demo-antonym"),
        ("demo-sentiment", {"positive": "good", "negative": "bad"}, False, "demo-antonym"),
        ("demo-antonym", {}, True, "demo-sentiment"),
        ("demo-antonym", {}, None, "demo-sentiment"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_other_task_is_never_the_cells_own(source, renamed, classification, control, model):
    write("copy.csv", [(x, renamed.get(y, y)) for x, y in dv.load_task(source).train[:20]])
    arms = {"v": {}, "control": {"frozen": True, "latents": "other-task"}}
    results = run(tasks=["copy.csv"], classification=classification, arms=arms, limit=2)
    wanted = dv.extract_latents(model, dv.load_task(control).sample(4, 0)).mean(0)
    torch.testing.assert_close(only(results, "control").latents, wanted)


@pytest.mark.parametrize(
    ("recipe", "fit"),
    [
        ("best", {"search": "gradient", "site": "sar"}),
        ("best", {"segments": "H", "strategies": [(1, 4)]}),
        ("map", {"budget": 9, "search": "soft", "segments": 8}),
    ],
)
def test_an_arms_recipe_comes_before_the_studys_settings(recipe, fit, model, task):
    results = run(fit=fit | {"steps": 2}, arms={"v": {}, "recipe": {"recipe": recipe}})
    wanted = dv.FitConfig.resolve(model, task.sample(4, 0), recipe=recipe, steps=2)
    assert only(results, "recipe").config == wanted != only(results).config


@pytest.mark.parametrize("fit", [{"start": "tiny.map"}, {"config": {"site": "sar"}}])
def test_a_start_or_a_config_that_would_override_a_recipe_is_refused(fit):
    with pytest.raises(ValueError, match="would override the recipe of the arm 'best'"):
        run(fit=fit, arms={"v": {}, "best": {"recipe": "best"}})


@pytest.mark.filterwarnings("ignore:The vector is far")
def test_no_text_is_left_outside_the_studys_folder(monkeypatch):
    monkeypatch.setenv("DYVEC_STORE", "store")
    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", "temporary")
    write("d/classes.csv", labelled("confidential", "ab" * 8))
    write("d/open.csv", [(f"confidential {n}", f"secret {n}") for n in range(16)])
    arms = {"v": QUICK, "tv": {"baseline": "tv"}, "map": {"shared": True, "steps": 1}}
    others = [write("d/confidential.csv", labelled("other", "abcdefghijkl")), "demo-gerund"]
    results = run(tasks=["d/classes.csv", "d/open.csv"], map_tasks=others, arms=arms, fit={})
    left = [path for name in ("store", "temporary") for path in Path(name).rglob("*.*")]
    assert (len(results.cells()), bool(left)) == (6, True)
    assert not [path for path in left if b"confidential" in path.read_bytes()]


@pytest.mark.parametrize("name", ["study-v1", "study-v2", "study-v2-removed-settings"])
def test_an_older_folder_is_reported_as_stored_and_left_as_it_is(name):
    shutil.copytree(FIXTURES / name, "out")
    before, results = files(), interp.StudyResults.load("out")
    stored = [json.loads(path.read_text()) for path in sorted(Path("out/cells").iterdir())]
    assert (results.records, results.pending) == (stored, 0)
    for arm, accuracy in results.summary()[["arm", "accuracy"]].to_numpy():
        digits = "".join(cell["arms"][arm]["correct"] for cell in stored)
        assert accuracy == pytest.approx(digits.count("1") / len(digits))
    assert main(["report", "out"]) == 0
    assert before.items() < files().items()


@pytest.mark.parametrize(("name", "rows"), [("study-v2", 8), ("study-v3", 4)])
def test_a_stored_folder_opens_whole(name, rows):
    results = interp.StudyResults.load(FIXTURES / name)
    assert (results.pending, len(results.predictions("icl").dropna())) == (0, rows)
    assert results.predictions()["correct"].mean() == results.summary()["accuracy"][0]
    assert only(results).mask.sum() == torch.tensor(results.cells()["positions"][0])
    assert len(results.analysis("necessity")) == 3
    if name == "study-v3":
        assert list(results.heads("readers")["name"]) == ["L0H0", "L0H1", "L0H2"]


def test_settings_that_are_gone_or_have_another_meaning_become_notes():
    results = interp.StudyResults.load(FIXTURES / "study-v2-removed-settings")
    assert results.notes == (
        "The arm 'auto' ran with segments = 'auto', which is no longer allowed.",
        "The arm 'cv' ran with selection = 'cv', which is no longer allowed.",
        "[fit] ran with precision = 'draft', which is no longer allowed.",
        "The arm 'cv' isn't its recipe, since [fit] overrode its search.",
        "The baseline 'probe' didn't get the first arm's train rows.",
    )
    assert only(results).template == results.study.arms["auto"].template != dv.Template()


@pytest.mark.filterwarnings("ignore:.*They are kept")
@pytest.mark.parametrize("name", ["study-v1", "study-v2"])
def test_carrying_on_in_an_older_folder_starts_anew_and_loses_nothing_if_stopped(name, monkeypatch):
    old = interp.StudyResults.load(shutil.copytree(FIXTURES / name, "out"))
    before, rename = files(), Path.replace
    study = interp.Study(**dict(old.study) | {"seeds": 1, "analyses": []})
    del before[Path("out/study.json")]
    for writes in (0, 1, 1, 1, 1):  # Each try gets one file further than the last.
        left = iter(range(writes))

        def interrupted(path, target, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt
            return rename(path, target)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(Path, "replace", interrupted)
            interp.run_study(study, "out")
        places = [Path("out"), *(path.parent for path in Path("out").glob("earlier/*/study.json"))]
        assert old.records in [interp.StudyResults.load(place).records for place in places]
    new = interp.run_study(study, "out")
    assert json.loads(Path("out/study.json").read_text())["format_version"] == 3
    pd.testing.assert_frame_equal(numbers(new), numbers(interp.run_study(study, "fresh")))
    (aside,) = Path("out/earlier").iterdir()
    assert interp.StudyResults.load(aside).predictions().equals(old.predictions())
    assert interp.write_report(aside) == aside / "report.html"
    assert (aside / "study.json").read_bytes() == (FIXTURES / name / "study.json").read_bytes()
    assert before.items() < files().items()
