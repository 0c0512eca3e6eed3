"""The three back ends against each other."""

import warnings

import pytest
import tiny
import torch
from conftest import assert_close, quick_fit, random_masks
from hypothesis import given
from hypothesis import strategies as st
from reference import Reference

import dyvec_tl as dv
from dyvec_tl.engine import families
from dyvec_tl.engine.cached import CachedBackend
from dyvec_tl.engine.layout import choose_shared, reach_of
from dyvec_tl.engine.predictions import FromLogits, FromStates, Teacher
from dyvec_tl.models import sites
from dyvec_tl.models.weights import Linear

LATENTS = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))


def check_backends(model, site="sar", **options):
    """Losses and gradients, on prompts that share more and less of their start."""
    latents = dv.extract_latents(model, tiny.WORDS, site, **options)
    contexts = [tiny.REVIEWS[:n] for n in (4, 3, 4, 0)]
    masks, found = (0.8 * random_masks(3, 4, 3, 4) + 0.1).requires_grad_(), []
    for backend in ("plain", "cached", "fused"):
        scorer = dv.MaskScorer(
            model,
            tiny.WORDS,
            latents,
            site,
            whole_answers=True,
            demonstrations=contexts,
            backend=backend,
            **options,
        )
        assert scorer.backend == backend
        losses = scorer.losses(masks, 0, 2)
        found.append((losses, *torch.autograd.grad(losses.sum(), masks)))
    for fast in found[1:]:
        for got, wanted in zip(fast, found[0], strict=True):
            assert_close(got, wanted, 1e-3)


@pytest.mark.parametrize("site", sites.SITES)
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen2", "qwen3"])
def test_the_back_ends_agree(build, architecture, site):
    check_backends(build(architecture), site)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gpt2", {}),
        ("mistral", {"sliding_window": None}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}}),
    ],
)
def test_the_back_ends_agree_on_a_plain_model(architecture, settings):
    check_backends(tiny.hugging_face(architecture, **settings), tokenizer=tiny.tokenizer())


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("llama", {"hidden_act": "mish"}),
        ("gemma", {}),
    ],
)
def test_a_model_that_our_pass_doesnt_match_is_cached_with_no_warning(architecture, settings):
    model, options = tiny.hugging_face(architecture, **settings), {"tokenizer": tiny.tokenizer()}
    with warnings.catch_warnings(action="error"):
        assert dv.MaskScorer(model, tiny.WORDS, LATENTS, **options).backend == "cached"
    with pytest.raises(ValueError, match="fused back end doesn't suit"):
        dv.MaskScorer(model, tiny.WORDS, LATENTS, backend="fused", **options)


@pytest.mark.parametrize("kind", ["watching", "backward", "forward replaced"])
def test_no_hook_is_skipped(build, kind):
    model, calls = build("llama"), []
    scorer, masks = dv.MaskScorer(model, tiny.WORDS, LATENTS), random_masks(2, 3, 4)
    assert scorer.backend == "fused"
    if kind == "forward replaced":
        forward = model.blocks[1].mlp.forward
        vars(model.blocks[1].mlp)["forward"] = lambda *args: calls.append(1) or forward(*args)
    else:
        direction = "bwd" if kind == "backward" else "fwd"
        model.add_hook("blocks.1.hook_mlp_out", lambda x, hook: calls.append(1), direction)
    assert scorer.backend == "cached"
    calls.clear()
    scorer(masks.requires_grad_()).sum().backward()
    assert calls


def test_an_untracked_edit_to_the_weights_is_noticed(build, device):
    if device != "cpu":
        pytest.skip("weights are sampled only on a CPU")
    model, masks = build("gpt2"), random_masks(2, 3, 4)
    scorer = dv.MaskScorer(model, tiny.WORDS, LATENTS)
    before = scorer(masks)
    model.blocks[0].mlp.W_out.data.mul_(-1)
    assert_close(
        scorer(masks), dv.MaskScorer(model, tiny.WORDS, LATENTS, backend="plain")(masks), 1e-4
    )
    assert not torch.allclose(scorer(masks), before, atol=1e-2)


@given(st.lists(st.integers(0, 11), min_size=2, max_size=6), st.sampled_from(list(sites.SITES)))
def test_samples_that_share_layers_score_as_they_do_alone(model, flips, site):
    masks = (random_masks(3, 4) - torch.eye(12)[flips].view(-1, 3, 4)).abs()
    scorer = dv.MaskScorer(model, tiny.WORDS, LATENTS, site, whole_answers=True)
    assert_close(scorer(masks, 0, 2), torch.cat([scorer(m[None], 0, 2) for m in masks]), 1e-4)


def test_a_sweep_starts_each_sample_at_its_first_edited_layer(model, monkeypatch):
    scorer, rows = dv.MaskScorer(model, tiny.WORDS, LATENTS, "aha"), []
    block = families.BLOCKS["llama"]
    monkeypatch.setitem(families.BLOCKS, "llama", lambda *a: rows.append(len(a[2])) or block(*a))
    scorer(torch.eye(12).view(12, 3, 4), 0, 1)
    assert rows[0] < rows[1] < rows[2] == 12 * len(scorer.targets)


def test_the_rotations_share_the_shots_in_order():
    shots = [(n,) * 30 for n in range(4)]
    prompts = [sum([*shots[:n], *shots[n + 1 :], shots[n]], ()) for n in range(4)]
    shared = choose_shared(prompts)
    assert [reach_of(prompt, shared) for prompt in prompts] == [0, 30, 60, 60]


def test_extraction_is_checked_too(build, monkeypatch):
    model, reference = build("gptj"), Reference(tiny.hugging_face("gptj"), tiny.tokenizer())
    monkeypatch.setattr("dyvec_tl.engine.cached.reach_of", lambda prompt, shared: len(shared))
    with pytest.warns(dv.SlowPathWarning):
        latents = dv.extract_latents(model, tiny.REVIEWS * 2)
    assert_close(latents, reference.latents(tiny.REVIEWS * 2, "sar"), 1e-4)


def test_a_new_site_is_one_row(model, monkeypatch):
    row = sites.SiteSpec("the stream after attention", "hook_resid_mid", ())
    monkeypatch.setitem(sites.SITES, "mid", row)
    vector = quick_fit(model, tiny.WORDS, site="mid").replace(mask=torch.ones(3, 1))
    scorer = dv.MaskScorer(model, tiny.WORDS[:1], vector.latents, "mid")
    with vector.apply(model):
        logits, cache = model.run_with_cache(vector.tokens(model, "hot"))
    assert_close(cache["blocks.1.hook_resid_mid"][0, -1], 2 * vector.latents[1], 1e-5)
    wanted = -logits[0, -1].log_softmax(-1)[scorer.targets[0]]
    assert_close(scorer(vector.mask[None], 0, 2)[0], wanted, 1e-3)


def test_states_give_the_losses_that_logits_do():
    generator = torch.Generator().manual_seed(0)
    states, weight, bias, icl = (
        torch.randn(*shape, generator=generator)
        for shape in [(90, 6, 8), (5000, 8), (5000,), (6, 5000)]
    )
    logits, tokens = states @ weight.T + bias, torch.arange(6) * 900
    log_probs = logits.log_softmax(-1)
    divergence = (icl.softmax(-1) * (icl.log_softmax(-1) - log_probs)).sum(-1)
    for predictions in (FromStates(states, Linear(weight, bias)), FromLogits(states, logits)):
        assert_close(predictions.log_probs(tokens), log_probs[..., tokens], 1e-4)
        assert_close(-predictions.cross_entropy(tokens), log_probs[:, range(6), tokens], 1e-4)
        assert_close(predictions.divergence(Teacher(icl)), divergence, 1e-4)


@pytest.mark.parametrize("architecture", ["gpt2", "gptj"])
def test_half_precision_unembeds_in_float32(build, architecture, device):
    if device == "pretend":
        pytest.skip("a pretend weight can't change its dtype")
    model = build(architecture).to(torch.bfloat16)
    seen = []
    scorer = dv.MaskScorer(model, tiny.WORDS, LATENTS)
    scorer.losses(random_masks(1, 3, 4), loss=lambda logits: seen.append(logits) or logits[..., 0])
    assert scorer.backend != "plain"
    assert (seen[0] != seen[0].bfloat16().float()).float().mean() > 0.9


def test_the_half_precision_check_sees_an_edit_that_is_half_lost(monkeypatch):
    model = tiny.bridge("gptj", dtype=torch.bfloat16)

    run = CachedBackend._run

    def forgetful(backend, cache, chunk, edits, places, nodes):
        terms = tuple(term._replace(scale=term.scale / 2) for term in edits.terms)
        return run(backend, cache, chunk, type(edits)(terms, len(edits)), places, nodes)

    monkeypatch.setattr(CachedBackend, "_run", forgetful)
    with pytest.warns(dv.SlowPathWarning, match="logits differ"):
        assert dv.MaskScorer(model, tiny.WORDS, LATENTS).backend == "plain"


def test_stopping_when_wrong_changes_no_score(model, vector):
    inputs = [row.input for row in dv.load_task("demo-sentiment").test[:12]]
    whole = vector.predict(model, inputs, max_new_tokens=16)
    rows = [
        (x, y if n % 2 and y else "other")
        for n, (x, y) in enumerate(zip(inputs, whole, strict=True))
    ]
    with warnings.catch_warnings(action="ignore"):
        slow, quick = (
            dv.evaluate_each(model, {0: vector}, rows, stop_when_wrong=s)[0] for s in (False, True)
        )
    assert slow.correct == quick.correct
    assert 0 < slow.accuracy < 1
    assert len("".join(quick.predictions)) < len("".join(slow.predictions))
