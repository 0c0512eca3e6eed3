import warnings

import pytest
import tiny
import torch
from conftest import assert_close, quick_fit, random_masks
from hypothesis import given
from hypothesis import strategies as st
from reference import Reference

import dyvec_tl as dv
from dyvec_tl.edits.edit import divisors, split
from dyvec_tl.engine.cached import CachedBackend
from dyvec_tl.engine.fused import FusedBackend
from dyvec_tl.engine.predictions import FromLogits


@pytest.fixture(scope="module")
def latents(model):
    return dv.extract_latents(model, tiny.WORDS)


@pytest.fixture(scope="module")
def scorer(model, latents):
    return dv.MaskScorer(model, tiny.WORDS, latents.mean(0))


@given(st.integers(1, 48), st.data())
def test_segments_are_contiguous_and_round_trip(d, data):
    n = data.draw(st.sampled_from(divisors(d)))
    latent = torch.arange(2.0 * d).view(2, d)
    assert torch.equal(split(latent, n)[:, -1], latent[:, d - d // n :])
    assert torch.equal(split(latent, n).flatten(-2), latent)


@given(st.integers(1, 6), st.sampled_from(divisors(32)), st.integers(0, 99))
def test_a_batch_of_masks_equals_one_at_a_time(scorer, n, segments, seed):
    masks = random_masks(n, 3, segments, seed=seed)
    alpha, beta = torch.arange(n) % 2, torch.arange(n) + 1.0
    alone = [scorer(masks[[i]], int(alpha[i]), float(beta[i])) for i in range(n)]
    assert_close(scorer(masks, alpha, beta), torch.cat(alone), 1e-4)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_gradients_equal_the_references(model, reference, latents, batch_size):
    masks = (random_masks(5, 3, 4) * 0.6 + 0.2).requires_grad_()
    scorer = dv.MaskScorer(model, tiny.WORDS, latents.mean(0), batch_size=batch_size)
    losses = [reference.loss(tiny.WORDS, ("sar", latents.mean(0), mask, 0, 2)) for mask in masks]
    (wanted,) = torch.autograd.grad(sum(losses), masks)
    for _ in range(2):
        masks.grad = None
        scorer(masks, 0, 2).sum().backward()
        assert_close(masks.grad, wanted, 1e-4)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("steer", ["prompt", "all"])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "mistral"])
def test_whole_answers_with_a_latent_and_a_context_for_each_shot(build, architecture, steer):
    model, reference = (
        build(architecture),
        Reference(tiny.hugging_face(architecture), tiny.tokenizer()),
    )
    latents, masks = dv.extract_latents(model, tiny.WORDS, "block"), random_masks(2, 3, 4)
    contexts = [tiny.REVIEWS[:n] for n in range(4)]
    scorer = dv.MaskScorer(
        model,
        tiny.WORDS,
        latents,
        "block",
        whole_answers=True,
        steer=steer,
        demonstrations=contexts,
    )
    got = scorer.log_probs(masks, 0, 1)
    for n, (x, y) in enumerate(tiny.WORDS):
        prompt, answer = reference.encode(x, contexts[n]), reference.answer_tokens(x, y + "\n")
        wanted = reference.log_prob(prompt, answer, ("block", latents[n], masks[1], 0, 1), steer)
        assert_close(got[1, n], wanted, 1e-3)


@pytest.mark.parametrize("architecture", ["gpt2", "mistral"])
def test_each_shot_can_have_its_own_mask(build, architecture):
    model = build(architecture)
    reference = Reference(tiny.hugging_face(architecture), tiny.tokenizer())
    latents, masks = dv.extract_latents(model, tiny.WORDS)[0], random_masks(3, 4, 3, 4)
    contexts = [tiny.REVIEWS] * 4
    scorer = dv.MaskScorer(
        model, tiny.WORDS, latents, whole_answers=True, demonstrations=contexts, batch_size=2
    )
    got = scorer.log_probs(masks, 0, 2)
    for n, (x, y) in enumerate(tiny.WORDS):
        prompt, answer = reference.encode(x, tiny.REVIEWS), reference.answer_tokens(x, y + "\n")
        for sample, mask in enumerate(masks[:, n]):
            wanted = reference.log_prob(prompt, answer, ("sar", latents, mask, 0, 2), "prompt")
            assert_close(got[sample, n], wanted, 1e-3)
    with pytest.raises(ValueError, match="has 3 masks, but there are 4 shots"):
        scorer(masks[:, :3])


def test_labels_that_share_a_first_token_are_scored_whole(model, reference, latents):
    shots, mask = [("a", "the best"), ("b", "the worst")], random_masks(1, 3, 4)
    scorer = dv.MaskScorer(model, shots, latents[0], labels=["the best", "the worst"])
    edit = ("sar", latents[0], mask[0], 1, 1)
    wanted = [reference.label_scores(x, [y], edit)[0] for x, y in shots]
    assert_close(scorer.log_probs(mask)[0], torch.stack(wanted), 1e-3)


def test_a_wrong_fast_path_is_caught_and_reported_once(model, scorer, latents, monkeypatch):
    masks = random_masks(3, 3, 4)
    wanted = scorer(masks)

    def spoil(backend):
        right = backend.predict
        monkeypatch.setattr(
            backend, "predict", lambda *args: FromLogits(None, right(*args).logits * 1.001)
        )

    spoil(FusedBackend)
    with warnings.catch_warnings(action="error"):
        assert dv.MaskScorer(model, tiny.WORDS, latents.mean(0)).backend == "cached"
    spoil(CachedBackend)
    with warnings.catch_warnings(record=True, action="always") as caught:
        slow = dv.MaskScorer(model, tiny.WORDS, latents.mean(0))
        slow(masks)
        assert_close(slow(masks), wanted, 1e-4)
    assert [w.category for w in caught] == [dv.SlowPathWarning]


def test_a_fit_on_the_slow_path_says_so_once():
    model = tiny.bridge("bloom", hidden_size=32, n_layer=3, n_head=4)
    with warnings.catch_warnings(record=True, action="always") as caught:
        quick_fit(model, tiny.WORDS, objective="kl", strategies=[(0, 1), (1, 1)])
    assert sum(w.category is dv.SlowPathWarning for w in caught) == 1


def test_the_prefixes_follow_later_hooks_and_edits(build, latents):
    model, masks = build("llama"), random_masks(2, 3, 4)
    scorer = dv.MaskScorer(model, tiny.WORDS, latents[0])
    before = scorer(masks)
    with model.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", lambda x, hook: x * 0)]):
        ablated = scorer(masks)
        assert_close(ablated, dv.MaskScorer(model, tiny.WORDS, latents[0])(masks), 1e-5)
    assert not torch.allclose(ablated, before)
    assert_close(scorer(masks), before, 1e-5)
    with torch.no_grad():
        model.blocks[0].mlp.W_out.zero_()
    assert_close(scorer(masks), ablated, 1e-4)


def test_batches_shrink_after_running_out_of_memory(model, scorer, latents, monkeypatch):
    masks, right, sizes = random_masks(12, 3, 4), FusedBackend.predict, []
    wanted, cramped = scorer(masks), dv.MaskScorer(model, tiny.WORDS, latents.mean(0))

    def logits(runner, injection):
        sizes.append(len(injection))
        if len(injection) > 4:
            raise torch.OutOfMemoryError
        return right(runner, injection)

    monkeypatch.setattr(FusedBackend, "predict", logits)
    assert_close(cramped(masks), wanted, 1e-4)
    assert max(sizes) == 12
    assert cramped.batch_size <= 4


def test_bad_shapes_are_named(model, scorer, latents):
    with pytest.raises(ValueError, match="divisors: 1, 2, 4, 8, 16, 32"):
        scorer(torch.ones(1, 3, 5))
    with pytest.raises(ValueError, match="3 layers"):
        scorer(torch.ones(3, 4))
    with pytest.raises(ValueError, match=r"needs \[3, 32\]"):
        dv.MaskScorer(model, tiny.WORDS, latents[:3])
    with pytest.raises(ValueError, match="'head' is unknown"):
        dv.MaskScorer(model, tiny.WORDS, latents[0], site="head")


def test_inside_apply_only_the_same_edit_is_refused(model):
    first, second = (dv.intervention(model, "aha", [head]) for head in ("L0H0", "L2H3"))
    (edit,), masks = first.edits, torch.stack([second.mask, first.mask])
    wanted = dv.Scorer(model, tiny.WORDS)([first + second])
    with first.apply(model):
        scorer = dv.MaskScorer(model, tiny.WORDS, edit.latents, "aha", steer=edit.steer)
        assert_close(scorer.losses(masks[:1], 0, 1), wanted, 1e-4)
        assert_close(dv.Scorer(model, tiny.WORDS)([second]), wanted, 1e-4)
        with pytest.raises(ValueError, match="already applied"):
            scorer(masks, torch.tensor([1.0, 0]), 1)
        with pytest.raises(ValueError, match="already applied"):
            dv.Scorer(model, tiny.WORDS)([first])
