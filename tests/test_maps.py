"""Shared maps."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import huggingface_hub
import planted
import pytest
import tiny
import torch
from conftest import assert_close, random_masks
from reference import edit_of

import dyvec_tl as dv
from dyvec_tl.cli import main
from dyvec_tl.fitting import maps
from dyvec_tl.search import Step

NAMES = ["demo-antonym", "demo-capitalize", "demo-present-past"]
TASKS = list(map(dv.load_task, NAMES))
QUICK = {"steps": 3, "shots": 3, "draws": 2, "rows": 4, "folds": 0, "budget": 3}


@pytest.fixture(scope="module")
def shared(model):
    return dv.fit_map(model, TASKS, **QUICK | {"folds": 3})


@pytest.mark.parametrize("search", ["soft", "gradient", "reinforce"])
@pytest.mark.parametrize(("site", "segments"), [("aha", None), ("mlp", 8)])
def test_every_search_gives_a_binary_map_of_the_budget(model, search, site, segments):
    options = QUICK | {"budget": 0.25, "search": search, "site": site, "segments": segments}
    first, again = (dv.fit_map(model, TASKS, **options) for _ in range(2))
    assert first == again
    assert first.mask.sum() == first.mask.count_nonzero() == first.mask.numel() / 4
    assert first.probs[first.mask == 1].min() >= first.probs[first.mask == 0].max()


@torch.no_grad()
def test_the_loss_is_each_rows_own_under_its_draws_latents(model, reference, monkeypatch):
    mask, drawn, seen, draw_from = random_masks(3, 4), [], [], maps.draw_from
    monkeypatch.setattr(
        maps, "draw_from", lambda *a, **k: drawn.append(draw_from(*a, **k)) or drawn[-1]
    )

    def fixed(problem, generator):
        masks = mask.expand(problem.n_runs, -1, -1)
        seen.extend(problem.loss(masks, problem.runs).tolist())
        yield Step(problem.runs, masks, masks, torch.tensor(seen))

    options = QUICK | {"steps": None, "folds": 3, "sparsity": 2.0, "whole_answers": True}
    dv.fit_map(model, [replace(task, test=None) for task in TASKS], search=fixed, **options)
    by_task = []
    for draws in drawn:
        losses = []
        for draw in draws:
            assert not set(draw.rows) & set(draw.shots)
            edit = ("aha", reference.latents(list(draw.shots), "aha").mean(0), mask, 1, 1)
            for x, y in draw.rows:
                answer = reference.answer_tokens(x, y + "\n")
                losses.append(-reference.log_prob(reference.encode(x), answer, edit))
        by_task.append(torch.stack(losses).mean() + 2 * mask.mean())
    total = sum(by_task).item()
    assert seen[0] == pytest.approx(total / 3, abs=1e-3)
    assert sorted(seen[1:]) == pytest.approx(
        sorted((total - t.item()) / 2 for t in by_task), abs=1e-3
    )


def test_a_task_left_out_is_scored_under_the_map_that_didnt_see_it(model, monkeypatch):
    masks = []
    monkeypatch.setattr(
        maps,
        "_score",
        lambda _, task, make, __: masks.append(make.func.__self__.mask) or task.name,
    )
    monkeypatch.setattr(
        maps, "_deal", lambda n, *_: torch.tensor([[0, 0, 0], [0, 0, 1]]).bool()[:, :n]
    )
    assert dv.fit_map(model, TASKS, **QUICK | {"budget": 6}).held_out == (NAMES[2],)
    assert torch.equal(masks[0], dv.fit_map(model, TASKS[:2], **QUICK | {"budget": 6}).mask)


@pytest.mark.parametrize(("head", "wanted"), [(planted.TASK_HEAD, 1), (planted.DECOY, 0)])
def test_the_maps_accuracy_and_icls_are_each_their_own(head, wanted):
    def at_the_head(problem, generator):
        masks = planted.mask(head).expand(problem.n_runs, -1, -1)
        yield Step(problem.runs, masks, masks, problem.loss(masks, problem.runs))

    model, tasks = dv.adapt(planted.model(), planted.tokenizer()), [planted.TASK, *planted.OTHERS]
    shared = dv.fit_map(model, tasks, search=at_the_head, budget=1, shots=3, draws=1)
    assert {(task.accuracy, task.icl_accuracy) for task in shared.held_out} == {(wanted, 1)}
    assert f"{wanted:.1%} against ICL's 100.0%" in shared.summary()["on tasks left out"]


def test_a_new_task_needs_only_its_latents(model, shared, reference):
    vector = shared.vector(model, tiny.REVIEWS, labels=tiny.LABELS)
    wanted = ("aha", reference.latents(tiny.REVIEWS, "aha").mean(0), shared.mask, 0, 1)
    for got, part in zip(edit_of(vector)[1:3], wanted[1:3], strict=True):
        assert_close(got, part, 1e-4)
    assert (vector.alpha, vector.beta, vector.labels, vector.history) == (1, 1, tiny.LABELS, ())
    assert list(shared.leave_tasks_out["task"]) == NAMES
    assert shared._repr_html_().count("opacity=") == 3


@pytest.mark.parametrize("search", ["reinforce", "gradient", "soft"])
@pytest.mark.parametrize("segments", [None, 8])
def test_a_fit_starts_from_the_map(model, shared, search, segments):
    options = {"start": shared, "search": search, "steps": 1, "objective": "ce"}
    vector = dv.fit(model, tiny.WORDS, segments=segments, **options)
    assert (vector.site, vector.alpha, vector.beta) == ("aha", 1, 1)
    assert torch.equal(vector.mask.round(), shared.mask.repeat_interleave(vector.segments // 4, 1))


def test_what_a_map_cant_do_is_refused(model, shared):
    other = tiny.bridge("llama", seed=1)
    for call, message in [
        (lambda: dv.fit_map(model, TASKS[:1]), "at least two tasks.*answers"),
        (lambda: dv.fit_map(model, TASKS[:1] * 2), "given twice"),
        (lambda: dv.fit_map(model, NAMES), "load_task"),
        (lambda: dv.fit_map(model, TASKS, search="paper"), "as printed"),
        (lambda: dv.fit_map(model, TASKS, folds=1), "folds=1"),
        (lambda: dv.fit(model, tiny.WORDS, search="paper", start=shared), "as printed"),
        (lambda: dv.fit(model, tiny.WORDS, site="sar", start=shared), "needs that site"),
        (lambda: dv.fit(other, tiny.WORDS, start=shared), "another model"),
        (lambda: shared.vector(other, tiny.WORDS), "another model"),
        (lambda: dv.load_map("pythia"), "maps ship for .*gpt2"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_maps_file_holds_no_rows_and_is_told_from_a_vectors(shared, vector, tmp_path):
    shared.save(path := tmp_path / "m")
    vector.save(tmp_path / "v")
    assert dv.load_map(path) == shared
    text = path.read_bytes()
    assert not [
        x
        for task in TASKS
        for x, _ in task.train
        if f':"{x}"'.encode() in text or f'["{x}"'.encode() in text
    ]
    with pytest.raises(ValueError, match="load_map opens it"):
        dv.load_vector(path)
    with pytest.raises(ValueError, match="load_vector opens it"):
        dv.load_map(tmp_path / "v")
    path.write_bytes(text.replace(b"antonym", b"antonim"))
    with pytest.raises(ValueError, match="damaged"):
        dv.load_map(path)


def test_format_version_1_opens_whole(model):
    stored = dv.load_map(Path(__file__).parent / "fixtures" / "map-v1.safetensors")
    assert (stored.site, stored.tasks, stored.mask.sum()) == ("aha", tuple(NAMES), 3)
    assert (stored.settings["draws"], len(stored.history[0].losses)) == (2, 3)
    assert [task.task for task in stored.held_out] == NAMES
    assert torch.equal(stored.vector(model, tiny.WORDS).mask, stored.mask)


def test_a_round_trip_through_a_mock_hub(shared, tmp_path, monkeypatch):
    def upload(repo_id, folder_path, commit_message):
        for path in Path(folder_path).iterdir():
            (tmp_path / path.name).write_bytes(path.read_bytes())
        return mock.Mock(commit_url="a commit")

    api = mock.create_autospec(huggingface_hub.HfApi)
    api.return_value.upload_folder.side_effect = upload
    monkeypatch.setattr(huggingface_hub, "HfApi", api)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, name: tmp_path / name)
    shared.push_to_hub("lab/heads")
    assert dv.load_map("lab/heads") == shared
    assert "demo-antonym" in (tmp_path / "README.md").read_text()


def test_the_commands(model_folder, tmp_path, capsys):
    where, path, out = ["--model", model_folder], str(tmp_path / "m"), str(tmp_path / "v")
    quick = [f"--{name}={value}" for name, value in (QUICK | {"folds": 2, "budget": 0.25}).items()]
    assert main(["fit-map", *NAMES, *where, "--out", path, *quick]) == 0
    assert "fitted without the task" in capsys.readouterr().out
    assert main(["inspect", path, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mask"] == dv.load_map(path).mask.tolist()
    command = ["fit", "demo-sentiment", *where, "--map", path, "--out", out, "--shots", "4"]
    assert main(command) == 0
    assert torch.equal(dv.load_vector(out).mask, dv.load_map(path).mask)
    assert main([*command, "--steps", "2"]) == 2
    assert main([*command, "--steps", "2", "--search", "soft"]) == 0
    assert dv.load_vector(out).config.needs == ("start",)


@pytest.mark.parametrize(
    "name",
    [
        "SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "SmolLM2-1.7B-Instruct",
        "gpt2",
    ],
)
def test_the_shipped_maps_are_a_tenth_of_the_heads(name):
    shipped = dv.load_map(name)
    assert shipped.fingerprint.name.endswith(name)
    assert shipped.mask.sum() == shipped.mask.numel() // 10
    assert len(shipped.tasks) == 12
    assert len(shipped.held_out) == (0 if "1.7B" in name else 12)


@pytest.mark.real
def test_gpt2s_map_carries_the_latents_task(gpt2):
    shipped, task = dv.load_map("gpt2"), dv.load_task("demo-capitalize")
    own, other = (shipped.vector(gpt2, t.sample(8)) for t in (task, TASKS[2]))
    results = dv.evaluate_each(gpt2, {"own": own, "other": other}, task.test, stop_when_wrong=True)
    assert results["own"].minus(results["other"]).interval[0] > 0.2
