"""A study runs what its folder lacks, gives each arm the right data, and keeps what it found."""

import csv
import json
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import tiny
import torch

import dyvec_tl as dv
import interp
from dyvec_tl.baselines.probe import Probe
from dyvec_tl.evaluation.rows import sampled
from interp.cli import main
from interp.studies import cells, report, tables
from interp.studies.planning import with_papers_rows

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


@pytest.fixture
def circuits(monkeypatch):
    """The task of each search for a circuit. Seed 0 finds two heads, and other seeds find none."""
    tasks, heads = [], ["L0H1", "L2H3"]

    def circuit(model, task, *, shots, seed, template):
        def swap(model, shots):
            return dv.masked_icl(model, shots, heads, rival=tiny.WORDS, template=template)

        tasks.append(task)
        return SimpleNamespace(heads=[] if seed else heads, finding="No circuit.", masked_icl=swap)

    monkeypatch.setattr("interp.studies.methods.circuit", circuit)
    return tasks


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
    assert "Each arm's effects or gates" in shown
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


@pytest.mark.filterwarnings("ignore:.*They are kept")
@pytest.mark.parametrize("after_cell", [1, 2])
def test_two_commands_that_overlap_lose_neither_study(after_cell):
    second = []

    def meanwhile(_, number, __):
        if number == after_cell:
            second.append(run(tasks=["demo-antonym"]))

    first = interp.run_study(interp.Study(**SMALL | {"seeds": 2}), "out", on_cell=meanwhile)
    shown = [interp.StudyResults.load(path.parent) for path in Path("out").rglob("study.json")]
    assert (len(first.records), len(second[0].records)) == (2, 1)
    assert {first.records == one.records for one in shown} == {True, False}
    assert second[0].records in [one.records for one in shown]


def test_a_skip_lasts_only_as_long_as_its_cause(monkeypatch, fits):
    arms = {"v": {}, "lora": {"baseline": "lora"}}
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "peft", None)
        assert "needs peft" in run(arms=arms).problems()["reason"].item()
    assert (list(run(arms=arms).cells()["arm"]), len(fits)) == (["v", "lora"], 1)


def test_each_revision_is_a_model_of_its_own(monkeypatch, model, capsys):
    asked, branches = [], {"step1": model, "step2": tiny.bridge(seed=1)}

    def load(name, revision, **_):
        asked.append((name, revision))
        return branches[revision]

    monkeypatch.setattr(dv, "load_model", load)
    Path("s.toml").write_text(
        "limit = 8\nrevision = 'step1'\nfit = { search = 'gradient', steps = 2 }\narms.v = {}"
    )
    command = "study s.toml --out out --model tiny --tasks demo-sentiment --shots 4 --seeds 1"
    assert main(command.split()) == 0
    assert main([*command.split(), "--revision", "step1", "--revision", "step2"]) == 0
    assert "[1/1] tiny@step2" in capsys.readouterr().err
    assert asked == [("tiny", "step1"), ("tiny", "step1"), ("tiny", "step2")]
    results = interp.StudyResults.load("out")
    assert (results.study.revision, results.pending) == (["step1", "step2"], 0)
    (_, early), (cell, late) = results.vectors()
    assert (cell.model, torch.allclose(early.latents, late.latents)) == ("tiny@step2", False)


def test_a_study_reads_its_tasks_as_load_task_does():
    for name, between in ("one.csv", ";"), ("two.csv", "|"):
        lines = (between.join([f"{n % 2}", f"note {n}", f"{name} é{n}"]) for n in range(20))
        Path(name).write_text("\n".join(lines), "latin-1")
    how = {"input_column": 3, "output_column": 1, "ignore_column": [2], "header": False}
    how |= {"label_map": {"0": "no", "1": "yes"}, "encoding": "latin-1", "delimiter": ";"}
    own = {"delimiter": "|", "split_seed": 3}
    results = run(tasks=["one.csv", "two.csv"], reading={"two.csv": own}, **how)
    for name, reading in ("one.csv", how), ("two.csv", how | own):
        kept = results.predictions(task=name)
        wanted = dv.load_task(name, **reading).test
        assert list(zip(kept["input"], kept["output"], strict=True)) == wanted
    assert interp.StudyResults.load("out").study == results.study


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("keeps_copies", [False, True], ids=["today", "as earlier releases did"])
def test_copies_of_a_test_row_narrow_no_interval(keeps_copies, monkeypatch):
    if keeps_copies:
        monkeypatch.setattr("interp.studies.planning.fair_test", lambda task, _: task)
    summaries = []
    for name, spellings in ("once", [str]), ("often", [str, str.upper, str.title]):
        write(f"{name}/train.csv", labelled("seen", "ab" * 4))
        rows = labelled("fresh", "ab" * 8)
        write(f"{name}/test.csv", [(spelled(x), y) for x, y in rows for spelled in spellings])
        arms = {"v": {}, "majority": {"baseline": "majority"}}
        results = run(name + " out", tasks=[name], arms=arms, seeds=2, limit=None)
        summaries.append(results.summary().loc[1, ["accuracy", "low", "high"]].tolist())
    assert summaries[1] == pytest.approx(summaries[0])
    assert summaries[0][1] > 0
    assert len(results.predictions(seed=0)) == (48 if keeps_copies else 16)
    assert keeps_copies or "left out 32 test rows" in results.notes[0]


def test_the_report_draws_effects_by_head_or_else_gates():
    arms = MORE | {"aha": {"site": "aha"}}
    results = run(arms=arms, seeds=2, fit=QUICK | {"segments": "2H"})
    drawn = {
        axes.get_title().split("\n")[0]: axes
        for axes in report.plot_maps(results, [{}]).axes
        if axes.images
    }
    keys = {name: axes.images[0].colorbar.ax.get_ylabel() for name, axes in drawn.items()}
    assert keys == {"v": "mean effect (nats)", "random": "mean gate", "aha": "mean effect (nats)"}
    assert [name for name, axes in drawn.items() if "head" in axes.get_xlabel()] == ["aha"]
    for name in ("v", "aha"):
        mean = torch.stack([vector.effects for _, vector in results.vectors(name)]).mean(0)
        shown = torch.tensor(drawn[name].images[0].get_array().data)
        torch.testing.assert_close(shown, mean.view(3, 4, 2).sum(-1))
    old = report.plot_maps(interp.StudyResults.load(FIXTURES / "study-v3"), [{}])
    assert {axes.get_ylabel() for axes in old.axes} == {"layer", "mean gate"}


def test_an_arm_fits_on_named_heads_or_on_the_cells_circuit(model, task, circuits):
    arms = {"v": {"heads": [[1, 2], "L0H0"]}, "found": {"heads": "circuit"}}
    results = run(arms=arms | {"swap": {"circuit": True}}, seeds=2)
    for name, heads in ("v", ["L0H0", "L1H2"]), ("found", ["L0H1", "L2H3"]):
        _, vector = next(results.vectors(name))
        assert vector == dv.fit(model, task.sample(4, 0), heads=heads, **QUICK)
        assert list(results.heads(name).query("seed == 0")["name"]) == vector.heads
        assert set() < set(vector.heads) <= set(heads)
    assert (list(results.problems()["arm"]), len(circuits)) == (["found", "swap"], 2)
    assert interp.StudyResults.load("out").study == results.study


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


def test_arms_reach_the_options_of_fit(model, task):
    shots, template = task.sample(4, 0), dv.Template("{input} -> {output}")
    arms = {
        "v": {"config": {"rate": 0.01}},
        "frozen": {"frozen": True, "latents": "zero-shot"},
        "again": {"latents": "zero-shot"},
    }
    results = run(arms=arms, fit=QUICK | {"template": vars(template)})
    vector = only(results)
    assert (vector.template, vector.config.search.rate) == (template, 0.01)
    latents = dv.extract_latents(
        model, shots, template=template, prompts=[([], s) for s in shots]
    ).mean(0)
    assert only(results, "frozen") == vector.replace(latents=latents)
    assert only(results, "again") == dv.fit(
        model, shots, latents=latents, template=template, **QUICK
    )
    assert interp.StudyResults.load("out").study == results.study


def test_a_circuit_is_an_arm_that_never_sees_the_test_rows(model, task, circuits):
    study = {"arms": MORE | {"v": {"circuit": True}, "sar": {"segments": "H"}}, "seeds": 2}
    results = run(**study)
    for given in circuits:
        assert given.test
        assert sorted(given.train + given.test) == sorted(task.train)
    assert results.heads()[["seed", "name"]].to_numpy().tolist() == [[0, "L0H1"], [0, "L2H3"]]
    assert results.problems()[["seed", "arm"]].to_numpy().tolist() == [[1, "v"], [1, "random"]]
    with pytest.raises(ValueError, match="segments, and not heads"):
        results.heads("sar")
    assert (run(**study).pending, len(circuits)) == (0, 2)


@pytest.mark.parametrize(
    ("arms", "analyses", "message"),
    [
        ({"n": {"circuit": True, "latents": "noise"}}, [], "doesn't use latents"),
        ({"f": {"frozen": True, "latents": "noise"}}, [], "'f' needs the first arm's latents"),
        ({"t": {"transfer": 4}}, [], "'t' needs the first arm's latents"),
        ({}, ["controls"], "'controls' needs the first arm's latents"),
    ],
)
def test_a_circuit_is_refused_where_a_vector_is_needed(arms, analyses, message):
    with pytest.raises(ValueError, match=message):
        run(arms={"v": {"circuit": True}} | arms, analyses=analyses, fit={})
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
    with pytest.raises(
        ValueError, match=f"1 of 2 test rows of d .* never be scored right.*{reason}"
    ):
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


@pytest.mark.filterwarnings("ignore:The vector is far")
def test_no_text_is_left_outside_the_studys_folder(monkeypatch):
    monkeypatch.setenv("DYVEC_STORE", "store")
    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", "temporary")
    write("d/classes.csv", labelled("confidential", "ab" * 8))
    write("d/open.csv", [(f"confidential {n}", f"secret {n}") for n in range(16)])
    arms = {"v": {}, "tv": {"baseline": "tv"}}
    results = run(tasks=["d/classes.csv", "d/open.csv"], arms=arms)
    left = [path for name in ("store", "temporary") for path in Path(name).rglob("*.*")]
    assert (len(results.cells()), bool(left)) == (4, True)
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


def test_a_folder_whose_arms_no_longer_exist_opens_whole_and_cannot_run():
    results = interp.StudyResults.load(shutil.copytree(FIXTURES / "study-v3-removed-arms", "out"))
    accuracies = {"recipe": 0, "map": 1, "shared": 0, "readers": 1, "circuit": 1, "start": 1}
    assert dict(results.summary()[["arm", "accuracy"]].to_numpy()) == accuracies
    assert list(results.problems()["arm"]) == ["icl"]
    assert list(results.heads("circuit")["name"]) == ["L1H2"]
    assert list(results.heads("readers")["name"]) == ["L1H0", "L1H2", "L1H3"]
    sizes = results.cells().set_index("arm")["positions"]
    for arm in ("recipe", "map", "shared", "start"):
        assert only(results, arm).mask.sum() == pytest.approx(sizes[arm], abs=0.01)
    assert (results.study.arms["map"].map, results.study.map_tasks) == (
        "{model}.map",
        ["tan", "sky"],
    )
    shown = page()
    assert all(f"<td>{arm}</td>" in shown for arm in results.study.arms)
    assert "ran with shared = True" in shown
    assert "learned with one seed, on tan, sky" in shown
    with pytest.raises(ValueError, match="no longer exists"):
        interp.run_study(results.study, "again")


def test_settings_that_are_gone_or_have_another_meaning_become_notes():
    results = interp.StudyResults.load(FIXTURES / "study-v2-removed-settings")
    assert set(results.notes) >= {
        "The arm 'auto' ran with segments = 'auto', which is no longer allowed.",
        "The arm 'cv' ran with selection = 'cv', which is no longer allowed.",
        "[fit] ran with precision = 'draft', which is no longer allowed.",
        "The arm 'cv' isn't its recipe, since [fit] overrode its search.",
        "The baseline 'probe' didn't get the first arm's train rows.",
    }
    assert only(results).template == dv.Template(**results.study.arms["auto"].template)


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
