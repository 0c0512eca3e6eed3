"""What keeps a study from misleading: its settings, cells, model, tables and files."""

import csv
import gc
import json
import os
import re
import shutil
import time
import weakref
from dataclasses import replace
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
import tiny

import dyvec_tl as dv
import interp
from interp.cli import main
from interp.studies import cells, running
from interp.studies.definition import Cell, Part
from interp.studies.folder import StudyFolder, write
from interp.studies.report import plot_summary

FIXTURE = Path(__file__).parent / "fixtures" / "study-v1"
HEAD = """
models = ["tiny"]
tasks = ["demo-sentiment"]
shots = [4]
seeds = 2
limit = 8
fit = { search = "soft", steps = 1 }
arms.v = {}
"""


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_folder, "tiny")


@pytest.fixture
def released():
    """A folder that release 0.1 wrote."""
    return Path(shutil.copytree(FIXTURE, "out"))


@pytest.fixture
def cluster():
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=False,
        dashboard_address=None,
        host="127.0.0.1",
        protocol="tcp://",
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    ) as started:
        yield started


def define(extra="", **changes):
    Path("s.toml").write_text(HEAD + extra)
    return interp.load_study("s.toml", **changes)


def outcome(skipped=(), **correct):
    score = {"balanced_accuracy": 0.5, "collapsed": False, "prompt_tokens": 9.0}
    score |= {"fit_seconds": 1.0, "inference_seconds": None}
    records = {name: {"result": score | {"correct": digits}} for name, digits in correct.items()}
    records |= {name: {"skipped": "too long"} for name in skipped}
    return {Part("arms", name): {"classification": True} | one for name, one in records.items()}


def store(study, outcome_of):
    """A folder of made-up results."""
    hashes = {model: {"arms": {name: name for name in study.arms}} for model in study.models}
    folder = StudyFolder(root=Path("out"), study=study, hashes=hashes)
    write(Path("out/study.json"), folder.manifest())
    for place in product(study.models, study.tasks, study.shots, range(study.seeds)):
        folder.add(cell := Cell(*place), outcome_of(cell) or {})


def seeds_run(study, **options):
    ran = []
    interp.run_study(study, "out", on_cell=lambda r, *_: ran.append(r["seed"]), **options)
    return ran


def write_rows(path, labels):
    Path(path).parent.mkdir(exist_ok=True)
    with open(path, "w", newline="") as file:
        rows = [(f"{path} {n}", label) for n, label in enumerate(labels)]
        csv.writer(file).writerows([("text", "label"), *rows])


REFUSALS = [
    ("arms.t = {transfer = 4, budget = 2, latents = 'noise'}", "", "doesn't use budget, latents"),
    ("arms.t = {baseline = 'tv', site = 'aha'}", "", "doesn't use site"),
    ("arms.t = {baseline = 'icl', transfer = 4}", "", "doesn't use transfer"),
    ("arms.t = {baseline = ''}", "", "one of the baselines"),
    ("arms.t = {readers = true}", "", "arms.t.readers: there is no such key"),
    ("arms.t = {shared = true}", "", "arms.t.shared: there is no such key"),
    ("arms.t = {start = 'gpt2'}", "", "arms.t.start: there is no such key"),
    ("arms.t = {recipe = 'best'}", "", "arms.t.recipe: there is no such key"),
    ("arms.t = {heads = ['first']}", "", "must list names such as 'L5H1'"),
    ("arms.t = {heads = 'circuit', site = 'sar'}", "", "'t' can't run"),
    ("map_tasks = ['a', 'b']", "", "map_tasks: there is no such key"),
    ("arms.t = {circuit = true, steps = 2}", "", "doesn't use steps"),
    ("reading.absent = {header = false}", "", "'absent', which isn't one of its tasks"),
    ("reading.demo-sentiment = {heder = false}", "", "answer_form, header"),
    ("", "--revision a --revision a", "repeats a value"),
    ("arms.t = {baseline = 'icl', train = 4}", "", "doesn't use train"),
    ("arms.t = {search = 'best'}", "", "'t' can't run"),
    ("arms.t = {search = ['soft']}", "", "arms.t.search"),
    ("arms.t = {precision = 'draft'}", "", "no such key"),
    ("arms.t = {transfer = true}", "", "must be a whole number"),
    ("arms = [", "", "valid TOML"),
    ("", "--tasks sst2 --data-dir nowhere", "holds none of the study's tasks"),
    ("", "--out s.toml/out", "Can't write in"),
    ("arms.t = {budget = true}", "", "budget=True must be a whole number"),
    ("arms.t = {bugdet = 2}", "", "selection, budget, heads, steer"),
    ("arms.t = {frozen = true}", "", "needs other latents"),
    ("arms.t = {frozen = true, latents = 'noise', budget = 2}", "", "doesn't use budget"),
    ("arms.t = {map = 'gpt2'}", "", "arms.t.map: there is no such key"),
    ("arms.t = {template = {fromat = ''}}", "", "format, separator"),
    ("arms.t = {config = {steps = 100001}}", "", "arms.t.config: steps is over the limit"),
    ("analyses = ['all']", "", "'necessity'"),
    ("seed = 2", "", "shots, seeds, limit"),
    ("", "--scheduler=", "scheduler's address"),
    ("", "--workers 100000", "from 1 to 128"),
    ("", "--seeds 1000000000", "1,000,000,000 cells, and the limit is 10,000"),
    ("", "--steps 100001", "fit.steps: Input should be less than or equal to 100000"),
    ("", "--shots 1001", "1,001 shots, and the limit is 1,000"),
    ("arms.t = {latents = 'random-10001'}", "", "arms.t.latents"),
    (f"arms.t = {{segments = '{'9' * 5000}H'}}", "", "arms.t.segments: give a number"),
    ("arms.t = {segments = 1000001}", "", "from 1 to 1,000,000"),
    (f"arms.t = {{strategies = {[[0, n] for n in range(1001)]}}}", "", "at most 1000"),
    ("".join(f"arms.a{n} = {{}}\n" for n in range(200)), "", "201 arms"),
    ("x = " + "[" * 10**5 + "]" * 10**5, "", "nests deeper"),
    ("x = " + "{a=" * 10**4, "", "nests deeper"),
    ("x" + ".'x'" * 10**5 + " = 1", "", "nests deeper"),
    ("x = {a" + " . a" * 10**5 + " = 1}", "", "nests deeper"),
    ("[x" + '."\\""' * 10**5 + "]", "", "nests deeper"),
    ("#" * 10**6, "", "limit of 1,000,000 bytes"),
]


@pytest.mark.parametrize(("extra", "flags", "message"), REFUSALS, ids=range(len(REFUSALS)))
def test_a_refusal_is_one_line_and_writes_nothing(extra, flags, message, capsys):
    Path("s.toml").write_text(HEAD + extra)
    assert main(["study", "s.toml", "--out", "out", *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("out").exists()


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_brackets_and_dots_in_text_arent_nesting(quote):
    text = "[{." * 40
    assert define(f"question = {quote}{text}{quote} # {text}").question == text


def test_flags_are_used_or_refused(capsys):
    assert main(["study", "search", "--out", "out", "--search", "soft"]) == 2
    assert "--search would have no effect" in capsys.readouterr().err
    define()
    flags = ["--shots", "4", "--shots", "6", "--data-dir", "nowhere", "--seeds", "1"]
    assert main(["study", "s.toml", "--out", "out", *flags]) == 0
    assert "nowhere has no effect" in capsys.readouterr().err
    assert interp.StudyResults.load("out").study.shots == [4, 6]


def test_the_command_fails_if_the_first_arm_has_no_result(capsys):
    Path("s.toml").write_text(HEAD.replace("{}", "{segments = 7}") + "arms.icl.baseline = 'icl'")
    assert main(["study", "s.toml", "--out", "out", "--seeds", "1"]) == 2
    assert "error: Every cell failed in the arm 'v'" in capsys.readouterr().err
    assert list(interp.StudyResults.load("out").cells()["arm"]) == ["icl"]


def test_the_first_arm_must_make_something_of_its_own():
    with pytest.raises(ValueError, match="the first arm, 'a', must fit"):
        interp.Study(name="s", models=["m"], tasks=["t"], arms={"a": {"baseline": "icl"}})


def test_a_stored_study_past_todays_limits_opens(released):
    manifest = json.loads((released / "study.json").read_text())
    manifest["study"]["seeds"] = manifest["study"]["fit"]["steps"] = 10**9
    manifest["study"]["arms"]["icl"]["budget"] = 2
    (released / "study.json").write_text(json.dumps(manifest))
    assert interp.StudyResults.load("out").pending == 10**9
    page = interp.write_report("out").read_text("utf-8")
    assert "ran with steps = 1000000000" in page
    assert "doesn&#39;t use budget" in page


def test_a_record_that_is_changed_or_misplaced_runs_again():
    assert seeds_run(study := define()) == [0, 1]
    kept, path = sorted(
        Path("out/records").iterdir(), key=lambda p: json.loads(p.read_text())["seed"]
    )
    good = path.read_text()
    # The last of a time's 17 digits may change without changing the number.
    for place in (found.start() for found in re.finditer(r"(?<!\d{9})\w", good)):
        path.write_text(good[:place] + ("1" if good[place] == "0" else "0") + good[place + 1 :])
        assert interp.StudyResults.load("out").pending == 1
    shutil.copy(kept, path)
    assert seeds_run(study) == [1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda cell: cell["arms"]["icl"].update(correct="91011111"),
        lambda cell: cell["arms"]["icl"].update(correct="1101111"),
        lambda cell: cell["arms"]["icl"].update(balanced_accuracy=7.0),
        lambda cell: cell["arms"]["icl"].update(fit_seconds=float("nan")),
        lambda cell: cell["arms"]["icl"].update(collapsed="no"),
        lambda cell: cell["arms"]["icl"].update(correct="110111111"),
        lambda cell: cell["arms"]["plain"].pop("fit_seconds"),
        lambda cell: cell.update(study="another study's stamp"),
        lambda cell: cell["arms"].pop("icl"),
        lambda cell: [arm.update(correct="11") for arm in cell["arms"].values()],
        lambda cell: cell.pop("skipped"),
        lambda cell: cell.update(seed=0),
        lambda cell: cell.update(classification=False),
        lambda cell: cell.update(arms=[]),
    ],
)
def test_a_damaged_cell_with_no_checksum_isnt_reported(damage, released):
    path = released / "cells" / "model0-task0-shots4-seed1.json"
    damage(cell := json.loads(path.read_text()))
    path.write_text(json.dumps(cell))
    results = interp.StudyResults.load(released)
    assert (results.pending, set(results.cells()["seed"])) == (1, {0})


def test_a_damaged_cell_of_version_2_isnt_reported():
    shutil.copytree(FIXTURE.with_name("study-v2"), "out")
    (path,) = Path("out/cells").iterdir()
    path.write_text(path.read_text().replace('"00011000"', '"00011001"'))
    assert interp.StudyResults.load("out").records == []


def test_a_changed_model_is_refused_whether_or_not_cells_are_left():
    seeds_run(study := define(seeds=1))
    tiny.save("tiny", seed=1)
    for changed in (study, define(seeds=2)):
        with pytest.raises(ValueError, match="isn't the one that ran"):
            seeds_run(changed)
    interp.run_study(study, "other")
    shutil.rmtree("out/records")
    shutil.copytree("other/records", "out/records")
    assert interp.StudyResults.load("out").pending == 1


def test_a_model_that_cant_be_loaded_stops_no_other_and_loses_no_results():
    before = interp.run_study(study := define(seeds=1, models=["./absent", "tiny"]), "out")
    assert "Can't load the model" in before.problems()["reason"].item()
    Path("tiny/model.safetensors").unlink()
    with pytest.warns(UserWarning, match="Can't check that 'tiny'"):
        assert interp.run_study(study, "out").cells().equals(before.cells())


def test_workers_with_different_models_are_refused(monkeypatch):
    def on_two_workers(job):
        return replace(cells.run_cell(job), model=f"model {job.cell.seed}")

    monkeypatch.setattr(running, "run_cell", on_two_workers)
    with pytest.raises(ValueError, match="isn't the one that ran"):
        seeds_run(define())
    assert list(interp.StudyResults.load("out").cells()["seed"]) == [0]


def test_a_worker_that_outlives_a_run_loads_the_model_again(cluster, monkeypatch):
    # As after an interrupted run, the workers are left holding the model.
    monkeypatch.setattr(running, "release_model", dict)
    seeds_run(study := define(seeds=1), scheduler=cluster.scheduler_address)
    tiny.save("tiny", seed=1)
    with pytest.raises(ValueError, match="isn't the one that ran"):
        seeds_run(study, scheduler=cluster.scheduler_address)
    cells.release_model()


def test_dask_forgets_finished_cells_so_a_dead_worker_repeats_none(cluster):
    held = []

    def count_finished_tasks(_, number, total):
        deadline = time.monotonic() + 1
        while len(cluster.scheduler.tasks) > total - number and time.monotonic() < deadline:
            time.sleep(0.01)
        held.append(max(0, len(cluster.scheduler.tasks) - (total - number)))

    interp.run_study(
        define(seeds=4), "out", scheduler=cluster.scheduler_address, on_cell=count_finished_tasks
    )
    assert held == [0, 0, 0, 0]


def test_a_model_is_loaded_once_and_freed_before_the_next_and_at_the_end(monkeypatch):
    load, weights, alive = dv.load_model, [], []

    def watched(*arguments, **options):
        alive.append(sum(weight() is not None for weight in weights))
        model = load(*arguments, **options)
        weights.extend(map(weakref.ref, model.parameters()))
        return model

    monkeypatch.setattr(dv, "load_model", watched, raising=False)
    gc.disable()
    try:
        interp.run_study(define(models=["tiny", "./tiny"]), "out")
        alive.append(sum(weight() is not None for weight in weights))
    finally:
        gc.enable()
    assert alive == [0, 0, 0]


def test_an_arm_on_fewer_cells_is_marked_everywhere(capsys):
    study = define("arms.icl = {baseline = 'icl'}", tasks=["easy", "hard"])
    by_task = {"easy": outcome(v="1110", icl="1100"), "hard": outcome(["icl"], v="0000")}
    store(study, lambda cell: by_task[cell.task])
    results, note = interp.StudyResults.load("out"), "only 2 of 4 cells; only 1 of 2 tasks"
    summary = results.summary()
    assert list(summary["accuracy"]) == [0.375, 0.5]
    assert summary["difference"][1] == -0.25
    assert list(summary["note"]) == ["", note]
    assert results.summary(against="icl")["note"][0] == "difference on 2 of its 4 cells"

    assert main(["report", "out"]) == 0
    written = (Path("out", name) for name in ("report.html", "summary.csv", "summary.tex"))
    shown = [capsys.readouterr().out, repr(results), results._repr_html_()]
    assert all(note in text for text in [*shown, *(path.read_text("utf-8") for path in written)])
    labels = plot_summary(summary, "v").axes[0].get_yticklabels()
    assert [label.get_text() for label in labels] == ["v", "* icl"]


def test_a_task_that_is_missing_for_one_number_of_shots_or_all_is_marked():
    study = define(tasks=["a", "b", "c"], shots=[4, 8])
    done = {("a", 4), ("a", 8), ("b", 4)}
    store(study, lambda cell: (cell.task, cell.shots) in done and outcome(v="10"))
    absent = "no results for 1 of the study's tasks"
    assert list(interp.StudyResults.load("out").summary()["note"]) == [
        absent,
        f"only 2 of 4 cells; only 1 of 2 tasks; {absent}",
    ]


def test_names_keep_their_slashes():
    names = {"name": "my/study", "models": ["my/own/model"], "tasks": ["singular/plural"]}
    store(interp.Study(**names, arms={"H/2": {}}), lambda _: outcome(**{"H/2": "10"}))
    page = interp.write_report("out").read_text("utf-8")
    wanted = ("study: my/study<", "<h2>my/own/model:", "<td>singular/plural<", "<td>H/2<")
    assert [text for text in wanted if text not in page] == []


def test_arms_that_are_level_are_not_told_to_get_more_rows_or_seeds():
    rows = [outcome(v="1100", w="1110", x="1111"), outcome(v="1100", w="1000", x="1000")]
    store(define("arms.w = {steps = 2}\narms.x = {steps = 3}"), lambda cell: rows[cell.seed])
    page = interp.write_report("out").read_text("utf-8")
    assert "<td>w</td><td>+0.0</td><td>nothing: the arms are level</td>" in page
    assert "<td>x</td><td>+12.5</td><td>more test rows first</td>" in page
    assert ("could be anything]" in page, "more seeds" in page) == (True, False)


def test_control_characters_are_spelled_out_in_every_output(capsys):
    text = "\x1b[31m\x00\r\x9b\u202e"
    arms = {text: {"paper": {4: text}}, f"{text}2": {}}
    study = interp.Study(
        name=text, question=text, models=[text], tasks=[text], shots=[4], arms=arms
    )
    store(study, lambda _: outcome([f"{text}2"], **{text: "10"}))
    assert main(["report", "out"]) == 0
    results = interp.StudyResults.load("out")
    names = ("report.html", "summary.csv", "summary.tex", "cells.csv")
    outputs = [Path("out", name).read_bytes().decode().replace("\r\n", "\n") for name in names]
    outputs += [capsys.readouterr().out, repr(results), results._repr_html_()]
    outputs.append(plot_summary(results.summary(), text).axes[0].get_yticklabels()[0].get_text())
    for output in outputs:
        assert not set(output) & set("\x1b\x00\r\x9b\u202e")
        assert "x1b" in output
    assert pd.read_csv("out/cells.csv")["arm"][0] == r"\x1b[31m\x00\r\x9b\u202e"


@pytest.mark.parametrize("name", ["cells.csv", "summary.csv", "summary.tex", "report.html"])
def test_a_report_replaces_only_its_own_files(name, released, capsys):
    write_rows(released / name, "abab")
    before = {path: path.read_bytes() for path in released.glob("*.*")}
    assert main(["report", "out"]) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in released.glob("*.*")} == before
    (released / name).unlink()
    assert [main(["report", "out"]), main(["report", "out"])] == [0, 0]


def test_a_study_overwrites_no_input():
    seeds_run(study := define(seeds=1))
    (record,) = Path("out/records").iterdir()
    record.unlink()
    record.symlink_to(Path("s.toml").resolve())
    assert seeds_run(study) == [0]
    assert Path("s.toml").read_text() == HEAD
    shutil.copy("s.toml", "out/study.json")
    assert main(["study", "out/study.json", "--out", "out"]) == 2
    assert Path("out/study.json").read_text() == HEAD


def test_names_stay_text_in_a_page_a_spreadsheet_and_latex(released):
    page = interp.write_report(released).read_text("utf-8")
    assert "<td>=&lt;b&gt;&amp;_$x$</td>" in page
    assert "<td>61.0</td>" in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"]
    assert r"=\textless{}b\textgreater{}\&\_\$x\$" in (released / "summary.tex").read_text()
    assert "'=<b>&_$x$" in set(pd.read_csv(released / "summary.csv")["arm"])


def test_a_map_doesnt_overwrite_its_vector(vector):
    vector.save("v.safetensors")
    before = Path("v.safetensors").read_bytes()
    os.symlink("v.safetensors", "map.png")
    assert main(["map", "v.safetensors", "--out", "map.png"]) == 2
    assert Path("v.safetensors").read_bytes() == before
