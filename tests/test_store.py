import os
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pytest
import tiny
import torch
from conftest import assert_close, quick_fit

import dyvec_tl as dv
from dyvec_tl.engine.store import ModelStore
from dyvec_tl.methods import latents as extraction


@pytest.fixture
def store(tmp_path):
    return dv.ActivationStore(tmp_path / "store")


@pytest.fixture
def passes(monkeypatch):
    """The prompts that extraction has run."""
    seen, run = [], extraction._run
    monkeypatch.setattr(extraction, "_run", lambda *args: seen.extend(args[1]) or run(*args))
    return seen


def test_a_sweep_extracts_once(model, store, passes):
    fresh = dv.extract_latents(model, tiny.WORDS, store=store)
    quick_fit(model, tiny.WORDS, segments=8, store=store)
    quick_fit(model, tiny.WORDS, search=dv.search.Soft(steps=1), store=store)
    assert torch.equal(dv.extract_latents(model, tiny.WORDS, store=store), fresh)
    assert len(passes) == store.count() == 4
    dv.extract_latents(model, tiny.WORDS, site="aha", store=store)
    assert len(passes) == 8


def test_the_smallest_untracked_edit_changes_the_key(build, store, passes):
    model = build("llama")
    dv.extract_latents(model, tiny.WORDS, store=store)
    model.blocks[0].mlp.W_out.data[3, 5] += 1e-6
    dv.extract_latents(model, tiny.WORDS, store=store)
    assert len(passes) == 8


@pytest.mark.parametrize("kind", ["lens", "torch", "vector"])
def test_hooks_bypass_the_store(model, vector, store, kind):
    clean = dv.extract_latents(model, tiny.WORDS, store=store)
    active = {
        "lens": lambda: model.hooks(fwd_hooks=[("blocks.0.attn.hook_z", lambda x, hook: x * 0)]),
        "torch": lambda: model.blocks[0].mlp.register_forward_hook(lambda _, x, y: y * 0),
        "vector": lambda: vector.apply(model),
    }[kind]
    with active():
        hooked = dv.extract_latents(model, tiny.WORDS, store=store)
        assert_close(hooked, dv.extract_latents(model, tiny.WORDS, store=False), 0)
    assert not torch.allclose(hooked, clean)
    assert store.count() == 4
    assert torch.equal(dv.extract_latents(model, tiny.WORDS, store=store), clean)


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-4] + b"\0\0\0\1"]
)
def test_a_damaged_entry_is_recomputed(model, store, passes, damage):
    clean = dv.extract_latents(model, tiny.WORDS, store=store)
    entry = next(store.path.iterdir())
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        assert_close(dv.extract_latents(model, tiny.WORDS, store=store), clean, 1e-5)
    assert len(passes) == 5


def test_writers_and_readers_share_a_store(model, store):
    shelves, value = [ModelStore(store, dv.adapt(model)) for _ in range(4)], torch.arange(50_000.0)

    def work(shelf):
        return all(
            shelf.put(value, "key") or torch.equal(shelf.get("key"), value) for _ in range(20)
        )

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, shelves))
    assert len(list(store.path.iterdir())) == 1


def test_moving_measuring_clearing_and_turning_off(model, store, monkeypatch):
    assert dv.ActivationStore.default() is None
    monkeypatch.setenv("DYVEC_STORE", str(store.path))
    dv.extract_latents(model, tiny.WORDS, store=False)
    assert store.count() == 0
    dv.extract_latents(model, tiny.WORDS)
    assert store.size() > 4 * 3 * 32 * 4
    (store.path / "mine.safetensors").write_text("keep")
    store.clear()
    assert [path.name for path in store.path.iterdir()] == ["mine.safetensors"]


def test_a_store_that_cant_be_written_costs_only_a_warning(model, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="without the activation store"):
        latents = dv.extract_latents(model, tiny.WORDS, store=tmp_path / "file")
    assert torch.equal(latents, dv.extract_latents(model, tiny.WORDS))


def test_a_full_store_drops_what_was_used_longest_ago(model, tmp_path):
    store = dv.ActivationStore(tmp_path, max_bytes=14_000)
    kept, value = ModelStore(store, dv.adapt(model)), torch.ones(1000)
    for age, key in enumerate("abc"):
        kept.put(value, key)
        os.utime(store.path_for(kept._key((key,))), (age, age))
    kept.get("a")
    kept.put(value, "d")
    assert [key for key in "abcd" if kept.get(key) is not None] == ["a", "c", "d"]
    assert store.size() <= 14_000


def test_another_version_of_the_library_has_entries_of_its_own(model, store, monkeypatch):
    ModelStore(store, dv.adapt(model)).put(torch.ones(1), "sampled examples")
    monkeypatch.setattr(
        "dyvec_tl.engine.store.version", lambda name: name == "dyvec-tl" or version(name)
    )
    assert ModelStore(store, dv.adapt(model)).get("sampled examples") is None
