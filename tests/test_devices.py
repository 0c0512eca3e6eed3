"""The library on an accelerator, against the CPU. Choose one with ``--device cuda`` or ``pretend``.

The counts of operations need no accelerator, and don't vary with the machine.
"""

import copy

import pytest
import tiny
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from conftest import assert_close, random_masks
from torch.utils._python_dispatch import TorchDispatchMode

import dyvec_tl as dv
from dyvec_tl.engine.memory import Batcher

SHOTS, ROWS = dv.Shots(tiny.REVIEWS, tiny.LABELS), [("a", "quite small"), ("big one", "up")]


@pytest.fixture
def devices(device):
    """Two devices of the chosen kind, or its only one twice."""
    if device == "cpu":
        pytest.skip("needs --device")
    has_two = device == "pretend" or (device == "cuda" and torch.cuda.device_count() > 1)
    return (f"{device}:0", f"{device}:1") if has_two else (device, device)


def spread(model, first, second):
    """The last layer and the norm go to the second device, as with tied embeddings and "auto"."""
    model, body = copy.deepcopy(model), ["layers.2", "norm"]
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "lm_head"], first)
    places |= dict.fromkeys(["model.layers.0", "model.layers.1"], first)
    for name, device in (places | {f"model.{name}": second for name in body}).items():
        part = model.get_submodule(name)
        if first != second:
            add_hook_to_module(part, AlignDevicesHook(skip_keys=["past_key_values"]))
            part._hf_hook.execution_device = device
        for module in part.modules():
            for key, weight in module.named_parameters(recurse=False):
                setattr(module, key, torch.nn.Parameter(weight.detach().to(device)))
            for key, buffer in module.named_buffers(recurse=False):
                setattr(module, key, buffer.to(device))
    return dv.adapt(model, tiny.tokenizer())


def results(model, search):
    vector = dv.fit(model, tiny.WORDS, "aha", 4, search, objective="ce", answer_latents=True)
    masked = dv.masked_icl(model, tiny.WORDS, random_masks(3, 4), rival=tiny.REVIEWS)
    found = dv.evaluate_each(model, {"vector": vector, "masked": masked}, ROWS, score="log-prob")
    return [vector.latents, vector.mask, torch.tensor([result.score for result in found.values()])]


@pytest.mark.parametrize("count", [1, 2])
def test_devices_give_what_the_cpu_gives(devices, count):
    plain = tiny.hugging_face("llama")
    # torch's autograd has a queue for only one pretend device.
    has_gradients = count == 1 or not devices[0].startswith("pretend")
    search = dv.search.Soft(steps=2) if has_gradients else dv.search.Reinforce(steps=2)
    wanted = results(dv.adapt(plain, tiny.tokenizer()), search)
    found = results(spread(plain, devices[0], devices[count - 1]), search)
    for got, part in zip(found, wanted, strict=True):
        assert_close(got, part, 1e-3)


def test_half_precision_with_the_unembedding_apart_from_the_norm(devices):
    plain = tiny.hugging_face("llama")
    wanted = dv.extract_latents(plain, SHOTS, tokenizer=tiny.tokenizer())
    got = dv.extract_latents(spread(plain.bfloat16(), *devices), SHOTS).cpu()
    assert (got - wanted).norm() < 0.05 * wanted.norm()


def test_a_default_device_changes_no_fit(devices):
    model = spread(tiny.hugging_face("llama"), devices[0], devices[0])
    wanted = dv.fit(model, SHOTS, steps=4)
    with torch.device(devices[0]):
        got = dv.fit(model, SHOTS, steps=4)
    assert torch.equal(got.mask, wanted.mask)


def test_the_weights_stay_on_the_device(devices, tmp_path):
    if not devices[0].startswith("pretend"):
        pytest.skip("only a pretend device counts its reads")
    from pretend import COPIED

    model = spread(tiny.hugging_face("llama", intermediate_size=8192), devices[0], devices[0])
    vector = dv.intervention(model, labels=tiny.LABELS)
    vector.predict(model, ["warm"])
    COPIED.clear()
    vector.predict(model, ["cold"])
    assert len(COPIED) <= 10
    COPIED.clear()
    dv.extract_latents(model, SHOTS, store=tmp_path)
    assert sum(COPIED) < 0.05 * sum(weight.nbytes for weight in model.parameters)


def test_running_out_of_memory_on_a_mac_halves_the_batch():
    def work(part):
        if part.stop - part.start > 2:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")
        return part.stop - part.start

    assert Batcher().map(work, 8, 8) == [2] * 4


class Counting(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operations += not func.is_view and func.overloadpacket.__name__ != "_unsafe_view"
        return func(*args, **(kwargs or {}))


def test_a_job_takes_few_operations_beside_the_models_own_pass(monkeypatch):
    """On a large GPU, a pass over a few tokens costs about as much as it has operations."""
    plain = tiny.hugging_face("llama", num_hidden_layers=32, num_key_value_heads=4)
    plain.set_attn_implementation("sdpa")
    model, masks = dv.adapt(plain, tiny.tokenizer()), torch.rand(2, 32, 4)
    latents = dv.extract_latents(model, SHOTS, "aha").mean(0)
    scorer = dv.MaskScorer(model, SHOTS, latents, "aha")
    vector = dv.intervention(model, "aha", masks[0], latents, labels=tiny.LABELS)

    def operations(job):
        with Counting() as counting:
            job()
        return counting.operations

    own = operations(lambda: plain(torch.arange(9)[None]))
    assert operations(lambda: scorer(masks)) <= own
    assert operations(lambda: scorer(masks.clone().requires_grad_()).sum().backward()) <= 2.4 * own
    assert operations(lambda: vector.predict(model, ["text"])) <= 2 * own
    whole = operations(lambda: dv.fit(model, SHOTS, site="aha", search="soft"))
    monkeypatch.setattr("dyvec_tl.fitting.fit.effects_of", lambda *_: None)
    search = operations(lambda: dv.fit(model, SHOTS, site="aha", search="soft"))
    assert search <= 31 * own
    assert search < whole <= 1.15 * search
