import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
import tiny
import torch
from conftest import assert_close

import dyvec_tl as dv
import interp
from dyvec_tl.tasks.named import PAPER_TASKS
from interp.analyses.sources import control
from interp.cli import main
from interp.studies.definition import STUDIES
from interp.studies.running import local_cluster

HERE = Path(__file__).parent
TOML = """
tasks = ["demo-sentiment"]
shots = [4]
seeds = {seeds}
limit = 8
fit = {{ search = "gradient", steps = 3 }}
arms.plain = {{}}
arms.'=<b>&_$x$' = {{ segments = "H/2", paper = {{ 4 = "61.0" }} }}
arms.icl = {{ baseline = "icl" }}
"""


@pytest.fixture
def define(tmp_path, model_folder):
    def make(seeds=2, **changes):
        (tmp_path / "mine.toml").write_text("\ufeff" + TOML.format(seeds=seeds), encoding="utf-8")
        return interp.load_study(tmp_path / "mine.toml", models=[model_folder], **changes)

    return make


def numbers(results):
    return results.cells().drop(columns="fit_seconds")


@pytest.mark.parametrize("name", STUDIES)
def test_each_of_the_papers_studies_runs_on_a_tiny_model(name, model_folder, tmp_path, monkeypatch):
    """``make paper`` runs these, with only the models, tasks and sizes changed."""
    monkeypatch.setitem(dv.baselines.multimodal_task_vector.__kwdefaults__, "steps", 2)
    paper = interp.load_study(name)
    assert name in re.findall("STUDIES := (.*)", (HERE.parent / "Makefile").read_text())[0].split()
    assert (paper.models[0], paper.limit) == ("meta-llama/Llama-2-7b-chat-hf", 1000)
    assert set(paper.tasks) <= set(PAPER_TASKS)
    (task := tmp_path / "short.json").write_text(
        json.dumps([(str(n), "ab"[n % 2]) for n in range(40)])
    )
    small = ["--model", model_folder, "--tasks", str(task)]
    small += ["--shots=4", "--seeds=1", "--limit=4", "--steps=2"]
    assert main(["study", name, "--out", str(tmp_path), "--protocol", "paper", *small]) == 0
    results = interp.StudyResults.load(tmp_path)
    assert list(results.summary()["arm"]) == [arm for arm in paper.arms if arm != "calibrated-icl"]
    if name in ("source", "eqr", "segments", "transfer", "controls"):
        settings, ((_, vector),) = paper.settings_of(paper.arms[paper.first]), results.vectors()
        table_14 = ((0, 1), (0, 2), (0, 4), (1, 1), (1, 2), (1, 4))
        assert (settings["segments"], settings["strategies"]) == ("H", table_14)
        assert (vector.segments, vector.config.strategies) == (4, table_14)


def test_the_controls_latents(model, reference):
    shots, other = dv.Shots(tiny.WORDS), dv.Shots(tiny.REVIEWS)

    def latents(source):
        vector = dv.intervention(model, "sar", torch.ones(3, 4), own, shots=shots)
        return control(dv.adapt(model), vector, source, 0, dv.Task("other", other, [])).latents

    own = reference.latents(tiny.WORDS, "sar").mean(0)
    assert_close(
        latents("zero-shot"),
        sum(reference.latent(reference.encode(x), "sar") for x, _ in shots) / 4,
        1e-4,
    )
    drawn = list(dv.Task("other", other, []).sample(4, 0))
    assert_close(latents("other-task"), reference.latents(drawn, "sar").mean(0), 1e-4)
    assert_close(latents("noise").view(3, 4, -1).norm(dim=2), own.view(3, 4, -1).norm(dim=2), 1e-4)
    for source in ("noise", "shuffled-labels", "partial", "full", "random-1"):
        assert (latents(source) - own).abs().max() > 0.01


def test_a_killed_study_resumes(define, model_folder, tmp_path):
    study, out = define(seeds=8), tmp_path / "out"
    command = [sys.executable, "-m", "interp.cli", "study", tmp_path / "mine.toml"]
    with subprocess.Popen([*command, "--model", model_folder, "--out", out]) as process:
        while process.poll() is None and len(list(out.glob("records/*.json"))) < 4:
            time.sleep(0.005)
        process.kill()
    kept, ran = {path: path.read_bytes() for path in out.glob("records/*.json")}, []
    resumed = interp.run_study(study, out, on_cell=lambda record, *_: ran.append(record))
    assert 1 <= len(kept) // 3 == 8 - len(ran) < 8
    assert all(path.read_bytes() == content for path, content in kept.items())
    pd.testing.assert_frame_equal(
        numbers(resumed), numbers(interp.run_study(study, tmp_path / "whole"))
    )


def test_a_cluster_equals_a_serial_run_though_a_worker_is_killed(define, tmp_path):
    from distributed import Client

    study, killed, environment = define(seeds=8), [], dict(os.environ)
    with local_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        listening = {
            c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"
        }
        assert listening == {"127.0.0.1"}

        def kill_a_busy_worker(*_):
            if not killed:
                busy = next(address for address, tasks in client.processing().items() if tasks)
                killed.append(client.run(os.getpid, workers=[busy])[busy])
                os.kill(killed[0], signal.SIGKILL)

        spread = interp.run_study(
            study, tmp_path / "a", scheduler=cluster.scheduler_address, on_cell=kill_a_busy_worker
        )
    assert killed
    assert os.environ == environment
    pd.testing.assert_frame_equal(numbers(spread), numbers(interp.run_study(study, tmp_path / "b")))
