"""``vector.apply``: where it edits, and what it leaves as it found."""

import random

import numpy as np
import pytest
import tiny
import torch
from conftest import assert_close, quick_fit
from hypothesis import given
from hypothesis import strategies as st
from reference import edit_of

import dyvec_tl as dv
from dyvec_tl.edits.batch import EditBatch, Places

TEXTS = ["Q: a\nA:", "Q: a much longer one\nA:", "Q: <|endoftext|>\nA:"]


def padded(rows, side):
    def pad(values):
        return torch.nn.utils.rnn.pad_sequence(values, batch_first=True, padding_side=side)

    return pad(rows), pad([torch.ones_like(row) for row in rows])


@given(st.sampled_from([0, 1]), st.floats(-8, 8), st.sampled_from([1, 4, 32]))
def test_an_empty_mask_changes_nothing(model, vector, alpha, beta, segments):
    tokens = vector.tokens(model, "hot")
    with vector.replace(mask=torch.zeros(3, segments), alpha=alpha, beta=beta).apply(model):
        edited = model(tokens)
    assert torch.equal(edited, model(tokens))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("entry", ["forward", "run_with_cache", "run_with_hooks"])
def test_padding_changes_no_row(model, vector, side, entry):
    rows = [model.to_tokens(text)[0] for text in TEXTS]
    tokens, mask = padded(rows, side)
    with vector.apply(model):
        batch = getattr(model, entry)(tokens, attention_mask=mask)
        logits = batch[0] if entry == "run_with_cache" else batch
        for n, row in enumerate(rows):
            alone = model(row[None], attention_mask=torch.ones(1, len(row), dtype=torch.long))
            assert_close(logits[n, mask[n].bool()], alone[0], 1e-4)


@pytest.mark.parametrize("entry", ["forward", "run_with_cache"])
def test_lists_of_strings_are_edited_at_their_own_lengths(model, vector, reference, entry):
    texts = [*TEXTS, "ends with the pad token<|endoftext|>"]
    with vector.apply(model):
        batch = getattr(model, entry)(texts)
    logits = batch[0] if entry == "run_with_cache" else batch
    for n, text in enumerate(texts):
        tokens = model.to_tokens(text)[0].tolist()
        assert_close(logits[n, : len(tokens)], reference.logits(tokens, edit_of(vector)), 1e-3)


def test_positions_override_the_mask(model, vector, reference):
    tokens = vector.tokens(model, "hot").repeat(2, 1)
    with vector.apply(model, positions=[2, -2]):
        logits = model(tokens)
    for row, position in enumerate([2, -2]):
        wanted = reference.logits(tokens[0].tolist(), edit_of(vector), [position])
        assert_close(logits[row], wanted, 1e-3)
    with pytest.raises(ValueError, match="positions=99"), vector.apply(model, positions=99):
        model(tokens)


def test_the_cache_holds_the_edited_activation(model, vector):
    everything = vector.replace(mask=torch.ones(3, 1), alpha=0, beta=2)
    with everything.apply(model):
        _, cache = model.run_with_cache(vector.tokens(model, "hot"))
    assert_close(cache["blocks.1.hook_attn_out"][0, -1], 2 * vector.latents[1], 1e-6)


@pytest.mark.parametrize("steer", ["prompt", "all"])
@pytest.mark.parametrize("cached", [True, False])
def test_generation_is_the_references(model, vector, reference, steer, cached):
    options = {"max_new_tokens": 5, "do_sample": False, "stop_at_eos": False, "verbose": False}
    with vector.apply(model, steer=steer):
        for _ in range(2):
            batch = model.generate(
                TEXTS[:2], use_past_kv_cache=cached, return_type="tokens", **options
            )
            for row, text in zip(batch, TEXTS[:2], strict=True):
                prompt = model.to_tokens(text)[0].tolist()
                assert row[-5:].tolist() == reference.generate(prompt, 5, edit_of(vector), steer)


def test_the_generation_tests_can_tell_the_modes_apart(model, vector, reference):
    prompt = model.to_tokens(TEXTS[0])[0].tolist()
    modes = [(None, "prompt"), (edit_of(vector), "prompt"), (edit_of(vector), "all")]
    assert len({tuple(reference.generate(prompt, 5, *mode)) for mode in modes}) == 3


@pytest.mark.parametrize("steer", ["prompt", "all"])
@pytest.mark.parametrize("cached", [True, False])
def test_batched_generation_on_a_hugging_face_model(vector, reference, steer, cached):
    plain, rows = tiny.hugging_face("llama"), [reference.encode(x) for x in ("a", "rather longer")]
    tokens, mask = padded(list(map(torch.tensor, rows)), "left")
    with vector.apply(plain, steer=steer):
        out = plain.generate(
            tokens, attention_mask=mask, max_new_tokens=5, use_cache=cached, eos_token_id=-1
        )
    assert out[:, -5:].tolist() == [
        reference.generate(row, 5, edit_of(vector), steer) for row in rows
    ]
    assert dv.adapt(plain).user_hooks() == []


def state_of(model):
    adapter = dv.adapt(model)
    return (
        adapter.user_hooks(),
        [module.training for module in adapter.modules],
        [(weight.requires_grad, weight.grad) for weight in adapter.parameters],
        [
            name in vars(module)
            for module in adapter.modules
            for name in ("generate", "apply_causal_mask")
        ],
        "forward" in vars(model),
        torch.is_grad_enabled(),
        (model.tokenizer.padding_side, len(model.tokenizer), model.tokenizer("<|end|>").input_ids),
        (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
    )


@pytest.mark.parametrize("fault", [None, RuntimeError, KeyboardInterrupt])
def test_everything_is_left_as_found(build, fault):
    model, calls, limit = build("llama").train(), [], [float("inf")]
    next(model.parameters()).requires_grad_(False)

    def users_hook(x, hook):
        calls.append(1)
        if len(calls) > limit[0]:
            raise fault

    model.add_hook("blocks.1.hook_mlp_out", users_hook)
    before = state_of(model)
    vector = quick_fit(model, tiny.WORDS)

    def apply():
        with vector.apply(model):
            model(vector.tokens(model, "a"))

    soft = dv.search.Soft(steps=2)
    for work in (
        apply,
        lambda: vector.predict(model, "a"),
        lambda: quick_fit(model, tiny.WORDS, search=soft),
    ):
        calls.clear()
        work()
        if fault:
            limit[0] = len(calls) - 1
            calls.clear()
            with pytest.raises(fault):
                work()
            limit[0] = float("inf")
        assert state_of(model) == before


def test_fitting_works_with_gradients_off(model):
    with torch.no_grad():
        quiet = quick_fit(model, tiny.WORDS, search=dv.search.Soft(steps=2))
        assert not torch.is_grad_enabled()
    assert quiet == quick_fit(model, tiny.WORDS, search=dv.search.Soft(steps=2))


def test_a_hook_that_never_fires_is_an_error(build, vector):
    model = build("llama")
    model.hook_dict["blocks.1.hook_attn_out"].__class__ = type(
        "Deaf", (type(model.hook_dict["blocks.1.hook_attn_out"]),), {"__call__": lambda _, x: x}
    )
    with pytest.raises(ValueError, match=r"blocks\.1\.hook_attn_out never fired"):
        dv.extract_latents(model, tiny.WORDS)
    with pytest.raises(ValueError, match=r"layer 1, .* never fired"), vector.apply(model):
        model(vector.tokens(model, "hot"))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_latents_follow_each_activation(device, dtype):
    act = torch.ones(2, 8, device=device, dtype=dtype)
    edits = EditBatch.of_masks("sar", torch.ones(1, 1, 4), torch.ones(1, 8), 0, 1)
    first = torch.zeros(2, dtype=torch.long)
    edited = edits.editors(Places(first, first, first.bool()))["sar"](0, act)
    assert (edited.device, edited.dtype, edited.shape) == (act.device, dtype, act.shape)
