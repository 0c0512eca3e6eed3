"""The shared maps that earlier releases stored."""

import json

import huggingface_hub
import pytest
import tiny
import torch
from conftest import assert_close
from safetensors import safe_open

import dyvec_tl as dv
from dyvec_tl.cli import main

NAMES = ["demo-antonym", "demo-capitalize", "demo-present-past"]
FOR_VECTORS = tiny.FIXTURES / "map-v3-vectors.safetensors"
READERS = tiny.FIXTURES / "map-v3.safetensors"


@pytest.mark.parametrize("path", [FOR_VECTORS, READERS])
def test_version_3_opens_with_all_its_records(path, capsys):
    assert main(["inspect", str(path), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    with safe_open(path, "pt") as file:
        assert shown.pop("mask") == file.get_tensor("mask").tolist()
        assert torch.equal(dv.load_map(path).probs, file.get_tensor("probs"))
        stored = json.loads(file.metadata()["settings"])
    assert stored.pop("fingerprint").items() <= shown.pop("fingerprint").items()
    assert shown == stored
    assert main(["inspect", str(path)]) == 0
    assert "L0H1" in capsys.readouterr().out


def test_versions_1_and_2_open_whole(model):
    first, second = (dv.load_map(tiny.FIXTURES / f"map-v{n}.safetensors") for n in (1, 2))
    assert (first.site, first.tasks, first.mask.sum()) == ("aha", tuple(NAMES), 3)
    assert (first.settings["draws"], len(first.history[0].losses)) == (2, 3)
    assert list(first.leave_tasks_out["task"]) == NAMES
    assert torch.equal(first.vector(model, tiny.WORDS).mask, first.mask)
    assert (second.kind, second.keeps_sinks) == ("readers", False)
    assert len(second.heads) == second.mask.sum() > 0


def test_a_map_makes_the_vector_that_it_made_when_it_was_stored(model):
    made = dv.load_map(FOR_VECTORS).vector(model, tiny.WORDS)
    stored = dv.load_vector(tiny.FIXTURES / "vector-v4-from-a-map.safetensors")
    for name in ("mask", "latents", "answer_latents"):
        assert_close(getattr(made, name), getattr(stored, name), 1e-4)
    for name in ("alpha", "beta", "steer", "origin", "template"):
        assert getattr(made, name) == getattr(stored, name)


def test_a_map_of_reading_heads_is_a_list_of_heads(model):
    readers = dv.load_map(READERS)
    assert readers.heads == ["L0H0", "L0H1", "L0H2"]
    assert dv.intervention(model, "aha", readers).heads == readers.heads
    with pytest.raises(ValueError, match="heads="):
        readers.vector(model, tiny.WORDS)


def test_another_model_needs_a_rebound_map():
    shared, other = dv.load_map(FOR_VECTORS), tiny.bridge("llama", seed=1)
    with pytest.raises(ValueError, match="another model"):
        shared.vector(other, tiny.WORDS)
    assert shared.rebind(other).vector(other, tiny.WORDS).heads == shared.heads


def test_a_map_opens_from_a_mock_hub(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, name: READERS)
    assert dv.load_map("lab/heads").kind == "readers"


def test_other_files_are_refused_with_the_reason(tmp_path):
    (damaged := tmp_path / "m").write_bytes(
        FOR_VECTORS.read_bytes().replace(b"antonym", b"antonim")
    )
    for load, source, reason in [
        (dv.load_vector, READERS, "load_map opens it"),
        (dv.load_map, tiny.FIXTURES / "vector-v4.safetensors", "load_vector opens it"),
        (dv.load_map, damaged, "damaged"),
        (dv.load_map, "gpt2", "No maps ship"),
    ]:
        with pytest.raises(ValueError, match=reason):
            load(source)
