"""The engine against the plain reference, on every architecture and at every site."""

import warnings

import pytest
import tiny
import torch
import transformers
from conftest import assert_close, quick_fit, random_masks
from reference import Reference, edit_of

import dyvec_tl as dv
from dyvec_tl.models.sites import SITES
from dyvec_tl.prompts import Encoder


def check_against(reference, model, shots, site):
    latents = dv.extract_latents(model, shots, site=site)
    assert_close(latents, reference.latents(shots, site), 1e-4)

    mean, masks = latents.mean(0), random_masks(3, latents.shape[1], 8)
    scorer = dv.MaskScorer(model, shots, mean, site=site)
    for alpha, beta in [(0, 1), (1, 2)]:
        with torch.no_grad():
            wanted = [reference.loss(shots, (site, mean, mask, alpha, beta)) for mask in masks]
        assert_close(scorer(masks, alpha=alpha, beta=beta), torch.stack(wanted), 1e-3)

    vector = quick_fit(model, shots, site=site)
    with vector.apply(model):
        logits = model(vector.tokens(model, "early"))[0]
    assert_close(logits, reference.logits(reference.encode("early"), edit_of(vector)), 1e-3)
    return scorer, vector


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_tiny_models(build, architecture, site):
    model, plain = build(architecture), tiny.hugging_face(architecture)
    reference = Reference(tiny.hugging_face(architecture), tiny.tokenizer())
    scorer, vector = check_against(reference, model, tiny.WORDS, site)
    fused = ("gpt2", "llama", "qwen2", "qwen3")
    assert scorer.backend == ("fused" if architecture in fused else "cached")

    inputs = ["a", "a much longer input than the other"]
    encoder = Encoder(tiny.tokenizer(), dv.Template(), tiny.CONTEXT)
    generated = [reference.generate(reference.encode(x), 4, edit_of(vector)) for x in inputs]
    assert vector.predict(model, inputs, max_new_tokens=4) == [
        encoder.read(g)[0] for g in generated
    ]

    tokens = vector.tokens(plain, "early", tokenizer=tiny.tokenizer())
    with vector.apply(plain), vector.apply(model):
        assert_close(plain(tokens).logits, model(vector.tokens(model, "early")), 1e-3)


@pytest.mark.real
@pytest.mark.parametrize("site", ["sar", "aha"])
def test_gpt2(gpt2, site):
    plain = transformers.AutoModelForCausalLM.from_pretrained("gpt2")
    reference = Reference(plain, transformers.AutoTokenizer.from_pretrained("gpt2"))
    scorer, vector = check_against(reference, gpt2, tiny.WORDS, site)
    assert scorer.backend != "plain"
    with vector.apply(plain):
        logits = plain(vector.tokens(plain, "early")).logits[0]
    assert_close(logits, reference.logits(reference.encode("early"), edit_of(vector)), 1e-3)


@pytest.mark.parametrize("site", ["sar", "aha"])
@pytest.mark.parametrize("architecture", ["gpt2", "qwen2"])
def test_processed_weights_score_as_their_own_forward_pass(build, architecture, site):
    model = build(architecture, process=True)
    vector = quick_fit(model, tiny.WORDS, site=site)
    reference = Reference(tiny.hugging_face(), tiny.tokenizer())
    with vector.apply(model):
        losses = [
            -model(vector.tokens(model, x))[0, -1].log_softmax(-1)[reference.answer_tokens(x, y)[0]]
            for x, y in tiny.WORDS
        ]
    scorer = dv.MaskScorer(model, tiny.WORDS, vector.latents, site=site)
    assert scorer.backend != "plain"
    assert_close(scorer(vector.mask[None], 0, 2)[0], torch.stack(losses).mean(), 1e-3)


def test_bfloat16_stays_fast_and_keeps_losses_in_float32():
    half, full = tiny.bridge("llama", dtype=torch.bfloat16), tiny.bridge("llama")
    vector = quick_fit(half, tiny.WORDS)
    masks = random_masks(4, 3, 4)
    scorer = dv.MaskScorer(half, tiny.WORDS, vector.latents)
    losses = scorer(masks)
    assert scorer.backend != "plain"
    assert losses.dtype == vector.latents.dtype == torch.float32
    assert_close(losses, dv.MaskScorer(full, tiny.WORDS, vector.latents)(masks), 0.05)
    with vector.apply(half):
        assert half(vector.tokens(half, "hot")).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("bloom", {"hidden_size": 32, "n_layer": 3, "n_head": 4}),
        ("gemma2", {"sliding_window": 5}),
        (
            "gpt_neo",
            {
                "hidden_size": 32,
                "num_layers": 2,
                "num_heads": 4,
                "window_size": 40,
                "attention_types": [[["global", "local"], 1]],
            },
        ),
    ],
)
def test_unusual_attention_is_never_silently_wrong(architecture, settings):
    model = tiny.bridge(architecture, **settings)
    latents = torch.randn(dv.adapt(model).n_layers, 32, generator=torch.Generator().manual_seed(0))
    vector = dv.intervention(model, "sar", torch.ones(len(latents), 4), latents, alpha=0, beta=2)
    masks = random_masks(60, *vector.mask.shape)
    with warnings.catch_warnings(record=True, action="always") as caught:
        scorer = dv.MaskScorer(model, tiny.WORDS[1:2], vector.latents)
        losses = scorer(masks, 0, 2)
    said = [w for w in caught if w.category is dv.SlowPathWarning]
    assert len(said) == (0 if scorer.backend != "plain" else 1)
    with vector.replace(mask=masks[-1]).apply(model):
        logits = model(vector.tokens(model, tiny.WORDS[1][0]))[0, -1]
    assert_close(losses[-1], -logits.log_softmax(-1)[scorer.targets[0]], 1e-3)


@pytest.mark.parametrize("architecture", ["gpt2", "qwen3", "gemma2"])
def test_the_sar_site_is_what_joins_the_residual_stream(build, architecture):
    model = build(architecture)
    tokens = torch.tensor([Reference(tiny.hugging_face(), tiny.tokenizer()).encode("a")])
    _, cache = model.run_with_cache(tokens.to(dv.adapt(model).device))
    joined = cache["blocks.1.hook_resid_mid"] - cache["blocks.1.hook_resid_pre"]
    latents = dv.extract_latents(model, [], prompts=[([], ("a", "b"))])
    assert_close(latents[0, 1], joined[0, -1], 1e-4)
