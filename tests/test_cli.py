import json
import subprocess
import sys
from argparse import ArgumentParser
from dataclasses import replace

import pytest
import tiny

import dyvec_tl as dv
from dyvec_tl.cli import flags, main

QUICK = ["--search", "soft", "--steps", "2", "--shots", "4"]


@pytest.fixture(scope="module")
def saved(model_folder, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("cli") / "v.safetensors")
    assert main(["fit", "demo-sentiment", "--model", model_folder, "--out", path, *QUICK]) == 0
    return path


def test_steps_leaves_the_other_defaults_for_the_kind_of_task(saved):
    search = dv.load_vector(saved).config.search
    assert (search.steps, search.start) == (2, 0)


@pytest.fixture
def output(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("module", ["dyvec_tl.cli", "interp.cli"])
def test_help_doesnt_import_torch(module):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", module, "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "usage: dyvec" in done.stdout
    assert "torch" not in done.stderr


def test_eval_runs_every_method_on_the_same_rows(
    saved, model_folder, output, tmp_path, monkeypatch
):
    monkeypatch.setitem(dv.baselines.multimodal_task_vector.__kwdefaults__, "steps", 4)
    options = ["--against", "all", "--limit", 6, "--predictions", tmp_path / "p.jsonl", "--json"]
    methods = json.loads(output("eval", saved, "demo-sentiment", *options))["methods"]
    assert list(methods) == ["dyvec", *dv.baselines.NAMES]
    rows = list(map(json.loads, (tmp_path / "p.jsonl").read_text().splitlines()))
    for name, result in methods.items():
        assert result["n"] == 6
        assert result["accuracy"] == pytest.approx(
            sum(row[name] == row["output"] for row in rows) / 6
        )
        assert result["interval"][0] <= result["accuracy"] <= result["interval"][1]


def test_the_tables(saved, output):
    assert "macro F1" in output(
        "eval", saved, "demo-sentiment", "--limit", 4, "--against", "icl", "--show", 2
    )
    assert "negative, positive" in output("inspect", saved)
    assert (
        json.loads(output("inspect", saved, "--json"))["edits"][0]["mask"]
        == dv.load_vector(saved).mask.tolist()
    )
    assert "Effects at sar, by layer and" in output("inspect", saved)
    effects = json.loads(output("inspect", saved, "--json"))["effects"]
    assert effects == dv.load_vector(saved).effects.tolist()
    assert "classification (inferred" in output("data", "demo-sentiment")
    assert json.loads(output("data", "demo-antonym", "--json"))["test"] == list(
        map(list, dv.load_task("demo-antonym").test)
    )


def test_predict_reads_arguments_and_files_alike(saved, model_folder, output, tmp_path):
    (tmp_path / "in.txt").write_bytes("\ufeffgood\r\n\r\nvery bad\r\n".encode())
    wanted = dv.load_vector(saved).predict(dv.load_model(model_folder), ["good", "very bad"])
    assert output("predict", saved, "good", "very bad").splitlines() == wanted
    lines = output("predict", saved, "--file", tmp_path / "in.txt").splitlines()
    assert lines == [wanted[0], "", wanted[1]]


def test_a_vector_remembers_its_template_and_processing(model_folder, output, tmp_path):
    options = [
        "--template",
        r"{input}\n= {output}",
        "--chat",
        "--process-weights",
        "--shots",
        2,
        "--search",
        "soft",
    ]
    output("fit", "demo-antonym", "--model", model_folder, "--out", tmp_path / "v", *options)
    assert dv.load_vector(tmp_path / "v").template == dv.Template("{input}\n= {output}", chat=True)
    assert len(json.loads(output("predict", tmp_path / "v", "hot", "--json"))) == 1


def test_users_text_stays_text_in_the_terminal(output, tmp_path):
    (tmp_path / "t.csv").write_text(
        "input,output\n"
        + "".join(f"\x1b[2J{n},{label}\n" for n, label in enumerate(["[/b]", ":dog:"] * 4))
    )
    shown = output("data", tmp_path / "t.csv")
    assert "\x1b" not in shown
    assert all(text in shown for text in ("[/b]", ":dog:", r"\x1b[2J"))


def test_the_store_command(model_folder, output, tmp_path):
    output(
        "fit",
        "demo-sentiment",
        "--model",
        model_folder,
        "--out",
        tmp_path / "v",
        "--store",
        tmp_path,
        *QUICK,
    )
    assert "entries 4" in " ".join(output("store", "--store", tmp_path).split())
    assert "entries 0" in " ".join(output("store", "--store", tmp_path, "--clear").split())
    assert (tmp_path / "v").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit demo-antonym --model {model} --out {out} --shots 1", "at least 2"),
        ("fit demo-antonym --model {model} --out {out} --shots 500", "only 70 training rows"),
        ("fit demo-antonym --model {model} --out {out} --shots 60", "context holds 256"),
        ("fit demo-antonym --model {model} --out {out} --segments 5", "1, 2, 4, 8, 16, 32"),
        ("fit demo-antonym --model {model} --out {out} --device nowhere", "isn't available"),
        ("fit demo-antonym --model {model} --out {out}/x/y", "doesn't exist"),
        ("fit demo-antonym --model {out}/missing --out {out}", "Can't load the model"),
        ("fit demo-antonym --out {out}", "--model"),
        ("fit nothing --model {model} --out {out}", "no file, folder or task called 'nothing'"),
        ("eval {out} demo-sentiment", "damaged"),
        ("eval {saved} demo-sentiment --against best", "isn't a baseline"),
        ("eval {saved} demo-sentiment --limit 0", "1 or more"),
        ("eval {saved} demo-sentiment --model {other}", "another model"),
        ("predict {saved}", "either as arguments"),
        ("predict {saved} --file {out}.txt", "No such file"),
        ("inspect missing.safetensors", "no vector file"),
    ],
)
def test_bad_input_is_one_line_and_leaves_the_output_alone(
    command, message, saved, model_folder, tmp_path, capsys
):
    (out := tmp_path / "out").write_text("precious")
    other = tiny.save(tmp_path / "other", seed=1) if "{other}" in command else None
    capsys.readouterr()
    assert main(command.format(model=model_folder, out=out, saved=saved, other=other).split()) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err
    assert out.read_text() == "precious"


def test_strength_zero_is_the_unsteered_model(saved, output):
    options = ["demo-sentiment", "--against", "zero-shot", "--json", "--strength"]
    none, strong = (json.loads(output("eval", saved, *options, x))["methods"] for x in (0, -8))
    assert none["dyvec"]["confusion"] == none["zero-shot"]["confusion"]
    assert strong["dyvec"]["confusion"] != none["dyvec"]["confusion"]


def test_a_sum_can_be_inspected_and_used(saved, model_folder, output, tmp_path):
    model, vector = dv.load_model(model_folder), dv.load_vector(saved)
    total = vector + dv.baselines.task_vector(model, vector.shots)
    total.save(path := tmp_path / "sum")
    assert "Gates at block, by layer and segment" in output("inspect", path)
    assert [e["site"] for e in json.loads(output("inspect", path, "--json"))["edits"]] == [
        "sar",
        "block",
    ]
    assert output("predict", path, "good", "--strength", 2).split() == (2 * total).predict(
        model, "good"
    )


def test_no_command_overwrites_an_input(saved, model_folder, tmp_path, capsys):
    (task := tmp_path / "train.csv").write_text(
        text := "input,output\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(20))
    )
    (link := tmp_path / "link.csv").symlink_to(task)
    for command in (
        f"fit {task} --model {model_folder} --out {link}",
        f"fit {tmp_path} --model {model_folder} --out {task}",
        f"fit {task} --model {model_folder} --out {model_folder}/model.safetensors",
        f"eval {saved} {task} --predictions {task}",
    ):
        assert main(command.split()) == 2
        assert "Can't write" in capsys.readouterr().err
    assert task.read_text() == text


@pytest.mark.parametrize("heads", [["L2H0", "L1H3"], ["L2H0,L1H3"], ["L2H0,", "L1H3"]])
def test_heads_are_a_flag(model_folder, output, tmp_path, heads):
    where = ["--model", model_folder, "--out", tmp_path / "v"]
    output("fit", "demo-sentiment", *where, "--shots=4", "--steps=2", "--heads", *heads)
    assert dv.load_vector(tmp_path / "v").config.heads == ("L1H3", "L2H0")
    assert "Effects at aha, by layer and head" in output("inspect", tmp_path / "v")


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ([], ("lab/model", "step8")),
        (["--model", "lab/model"], ("lab/model", "step8")),
        (["--revision", "step9"], ("lab/model", "step9")),
        (["--model", "lab/other"], ("lab/other", None)),
    ],
)
def test_a_stored_revision_is_used_only_for_the_stored_model(vector, monkeypatch, given, wanted):
    monkeypatch.setattr(
        "dyvec_tl.models.loading.load_model", lambda name, revision, **_: (name, revision)
    )
    flags.add_model(parser := ArgumentParser(), for_vector=True)
    stored = replace(vector.fingerprint, name="lab/model", revision="step8")
    assert flags.model_from(parser.parse_args(given), stored) == wanted
