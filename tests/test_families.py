"""What works on each family of models. ``python tests/test_families.py`` prints the docs' table."""

import warnings
from functools import cache
from pathlib import Path

import pytest
import tiny
import torch
from conftest import assert_close, random_masks

import dyvec_tl as dv
from dyvec_tl.engine import cached, families
from dyvec_tl.engine.scoring import RowScorer, ScoredRows
from dyvec_tl.models.sites import SITES

LLAMA, NEOX = tiny.ARCHITECTURES["llama"], tiny.ARCHITECTURES["gpt_neox"]
# Every prompt here outruns this window, which only some layers have.
WINDOWS = {
    "head_dim": 8,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
NEO = {"hidden_size": 32, "num_layers": 2, "num_heads": 4, "window_size": 6}
FAMILIES = {
    "GPT-2": ("gpt2", {}),
    "Llama, SmolLM2": ("llama", {}),
    "Qwen2, Qwen2.5": ("qwen2", {}),
    "Qwen3": ("qwen3", {}),
    "Mistral, within its window": ("mistral", {"sliding_window": 250}),
    "Mistral, past its window": ("mistral", {}),
    "Pythia, GPT-NeoX": ("gpt_neox", {}),
    "GPT-J": ("gptj", {}),
    "GPT-Neo": ("gpt_neo", NEO | {"attention_types": [[["global", "local"], 1]]}),
    "Gemma": ("gemma", {}),
    "Gemma 2": ("gemma2", WINDOWS),
    "Gemma 3": ("gemma3_text", LLAMA | WINDOWS),
    "gpt-oss": ("gpt_oss", LLAMA | WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "OLMo 2": ("olmo2", LLAMA),
    "Phi-3": ("phi3", LLAMA),
    "OPT": ("opt", NEOX | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "Falcon": ("falcon", NEOX),
    "Falcon with ALiBi": ("falcon", NEOX | {"alibi": True}),
    "BLOOM": ("bloom", {"hidden_size": 32, "n_layer": 3, "n_head": 4}),
}
HEADER = "| Family | Sites | Vectors | Swaps and circuits |\n|---|---|---|---|"


def backend_of(adapter, make):
    """The back end that scores the method, once its losses are seen to be the plain path's."""
    try:
        method = make()
    except dv.NotApplicableError:
        return "Refused"
    rows = dv.Shots(tiny.REVIEWS)
    fast, plain = (
        dv.Scorer(adapter, rows, whole_answers=True, backend=name)([method])
        for name in (None, "plain")
    )
    assert_close(fast, plain, 1e-3)
    asked = ScoredRows.asked(adapter, rows, method.question, ["aha"], whole_answers=True)
    return f"`{RowScorer(asked).backend.name}`"


@cache
def facts(family, kind):
    architecture, settings = FAMILIES[family]
    adapter = dv.adapt(getattr(tiny, kind)(architecture, **settings), tiny.tokenizer())
    mask, rival = random_masks(adapter.n_layers, 4), [(x, "no") for x, _ in tiny.WORDS]

    def vector():
        latents = dv.extract_latents(adapter, tiny.WORDS, "aha").mean(0)
        return dv.intervention(adapter, "aha", mask, latents, steer="all")

    methods = [vector, lambda: dv.masked_icl(adapter, tiny.WORDS, mask, rival=rival)]
    sites = [site for site in SITES if not isinstance(adapter.inspection.sites[site], str)]
    with warnings.catch_warnings(action="ignore", category=dv.SlowPathWarning):
        backends = [backend_of(adapter, make) for make in methods]
    return ["All" if len(sites) == len(SITES) else ", ".join(sites), *backends]


def table_row(family):
    both = zip(facts(family, "hugging_face"), facts(family, "bridge"), strict=True)
    cells = [plain if plain == bridge else f"{plain} (Bridge: {bridge})" for plain, bridge in both]
    return f"| {' | '.join([family, *cells])} |"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_docs_say_what_works_on_each_family(family):
    page = (Path(__file__).parents[1] / "docs" / "models.md").read_text("utf-8")
    assert (row := table_row(family)) in page
    assert ("`plain`" in row) == (family in ("BLOOM", "Falcon with ALiBi"))


def test_a_model_that_must_be_slow_says_why():
    architecture, settings = FAMILIES["BLOOM"]
    model = tiny.hugging_face(architecture, **settings)
    with pytest.warns(dv.SlowPathWarning, match="ALiBi.*short prompts run quickest"):
        dv.extract_latents(model, tiny.WORDS, tokenizer=tiny.tokenizer())


def test_a_bug_of_ours_isnt_reported_as_a_slow_model(monkeypatch):
    monkeypatch.setattr(cached, "_LONG_PREFIX", "sixteen")
    with pytest.raises(TypeError):
        dv.extract_latents(tiny.bridge("gptj"), tiny.WORDS)


def magnifying():
    """Like Pythia, it has a few huge activations that cancel, so its own rounding is large."""
    model = tiny.hugging_face("gpt_neox")
    with torch.no_grad():
        model.gpt_neox.layers[0].mlp.dense_4h_to_h.bias += 3000
    return model


def test_a_model_with_large_rounding_errors_stays_fast():
    masks, latents, model = random_masks(8, 3, 4), torch.ones(3, 32), magnifying()
    fast, plain = (
        dv.MaskScorer(model, tiny.WORDS, latents, tokenizer=tiny.tokenizer(), backend=name)
        for name in (None, "plain")
    )
    assert fast.backend == "cached"
    assert_close(fast(masks), plain(masks), 1e-3)


def late_by_one(new, layout):
    positions = layout.positions.clone()
    positions[:, positions.shape[1] - new :] += positions.shape[1] > new
    return type(layout)(positions, layout.visible)


def blind_to_a_token(new, layout):
    visible = layout.visible.clone()
    visible[..., 1] &= visible.shape[-1] == new
    return type(layout)(layout.positions, visible)


def seeing_other_samples(new, layout):
    visible = layout.visible.clone()
    visible[..., -new:] |= visible.shape[-1] > new
    return type(layout)(layout.positions, visible)


@pytest.mark.parametrize("bug", [late_by_one, blind_to_a_token, seeing_other_samples])
@pytest.mark.parametrize("make", [lambda: tiny.hugging_face("gpt_neox"), magnifying])
def test_the_self_check_catches_a_planted_bug(make, bug, monkeypatch):
    resume = dv.Adapter.resume

    def faulty(adapter, tokens, past, keep, layout, *rest):
        return resume(adapter, tokens, past, keep, bug(tokens.shape[1], layout), *rest)

    monkeypatch.setattr(dv.Adapter, "resume", faulty)
    with pytest.warns(dv.SlowPathWarning, match="differ by more than rounding"):
        dv.MaskScorer(make(), tiny.WORDS, torch.ones(3, 32), tokenizer=tiny.tokenizer())


def test_the_self_check_catches_a_fused_block_that_is_a_thousandth_off(monkeypatch):
    block = families.BLOCKS["llama"]
    monkeypatch.setitem(families.BLOCKS, "llama", lambda *given: 1.001 * block(*given))
    assert dv.MaskScorer(tiny.bridge("llama"), tiny.WORDS, torch.ones(3, 32)).backend == "cached"


if __name__ == "__main__":
    print(HEADER, *map(table_row, FAMILIES), sep="\n")
