"""However a caller splits or repeats passes, the edit lands once and on the same token."""

import copy

import pytest
import tiny
import torch
import transformers
from conftest import assert_close, on
from reference import edit_of

import dyvec_tl as dv

PROMPT = [0, 50, 60, 70, 50, 60, 80, 50]
TOKENS = torch.tensor([PROMPT])


@pytest.fixture
def plain():
    return tiny.hugging_face("llama")


@pytest.mark.parametrize("steer", ["prompt", "all"])
@pytest.mark.parametrize(
    "how", ["assistant", "lookup", "chunks", "static", "embeddings", "resumed"]
)
def test_generate_gives_the_same_text_however_it_runs(plain, vector, reference, how, steer):
    options = {"input_ids": TOKENS} | {
        "assistant": {"assistant_model": tiny.hugging_face("llama", num_hidden_layers=1)},
        "lookup": {"prompt_lookup_num_tokens": 3},
        "chunks": {"prefill_chunk_size": 3},
        "static": {"cache_implementation": "static"},
        "embeddings": {"input_ids": None, "inputs_embeds": plain.model.embed_tokens(TOKENS)},
        "resumed": {"past_key_values": plain(TOKENS[:, :4]).past_key_values},
    }[how]
    with vector.apply(plain, steer=steer):
        got = plain.generate(attention_mask=torch.ones_like(TOKENS), max_new_tokens=4, **options)
    assert got[0, -4:].tolist() == reference.generate(PROMPT, 4, edit_of(vector), steer)


def test_guidance_is_refused(plain, vector):
    with pytest.raises(ValueError, match="guidance"), vector.apply(plain):
        plain.generate(TOKENS, max_new_tokens=2, guidance_scale=2.0)


@torch.no_grad()
def test_a_users_own_cached_loop(plain, vector, reference):
    def two_passes(**options):
        with vector.apply(plain, **options):
            cache = copy.deepcopy(plain(TOKENS[:, :-1]).past_key_values)
            return plain(TOKENS[:, -1:], past_key_values=cache).logits[0, -1]

    with pytest.raises(ValueError, match="would land twice"):
        two_passes()
    for options, edited in [({"positions": 6}, [6]), ({"steer": "all"}, [6, 7])]:
        wanted = reference.logits(PROMPT, edit_of(vector), edited)[-1]
        assert_close(two_passes(**options), wanted, 1e-3)


def test_a_prefix_from_outside_the_block_can_be_reused(plain, vector, reference):
    cache = transformers.DynamicCache()
    with torch.no_grad():
        plain(TOKENS[:, :5], past_key_values=cache)
        with vector.apply(plain):
            for _ in range(2):
                logits = plain(TOKENS[:, 5:], past_key_values=cache).logits[0, -1]
                assert_close(logits, reference.logits(PROMPT, edit_of(vector))[-1], 1e-3)
                cache.crop(-3)


def test_the_inner_model_is_edited_at_its_real_token(plain, vector, reference):
    real = (torch.arange(8) < 5)[None]
    with vector.apply(plain):
        states = plain.model(TOKENS, attention_mask=real).last_hidden_state
    assert_close(plain.lm_head(states)[0, :5], reference.logits(PROMPT[:5], edit_of(vector)), 1e-3)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_changes_no_gradient(plain, vector, reference, reentrant):
    plain.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    with vector.apply(plain):
        logits = plain(TOKENS, attention_mask=(torch.arange(8) < 5)[None], use_cache=False).logits
    logits[0, 4].logsumexp(-1).backward()
    loss = reference.logits(PROMPT[:5], edit_of(vector))[-1].logsumexp(-1)
    (wanted,) = torch.autograd.grad(loss, reference.blocks[0].mlp.up_proj.weight)
    assert_close(plain.model.layers[0].mlp.up_proj.weight.grad, wanted, 1e-5)
    assert plain.is_gradient_checkpointing


def test_a_copy_inside_the_block_is_refused(model, plain, vector):
    for one in (model, plain):
        with vector.apply(one):
            one(on(one, TOKENS))
            with pytest.raises(ValueError, match=r"outside vector\.apply"):
                copy.deepcopy(one)
    assert torch.equal(copy.deepcopy(plain)(TOKENS).logits, plain(TOKENS).logits)


def test_a_vector_is_never_injected_twice(model, classifier):
    scorer = dv.MaskScorer(model, tiny.WORDS, classifier.latents)
    calls = [
        lambda: classifier.predict(model, "a"),
        lambda: dv.evaluate(model, classifier.replace(), [("a", "positive")]),
        lambda: dv.Scorer(model, classifier.shots)([classifier]),
        lambda: scorer(classifier.mask[None], classifier.alpha, classifier.beta),
    ]
    with classifier.apply(model):
        for call in calls:
            with pytest.raises(ValueError, match="injected twice"):
                call()
        assert dv.Scorer(model, classifier.shots)([0.5 * classifier]).isfinite().all()


def test_a_prompt_inside_the_block_is_edited_at_its_own_end(model, classifier):
    wanted = classifier.answer(model, ["a", "so much longer"], 1)
    with classifier.apply(model):
        got = dv.baselines.zero_shot(model, classifier.shots).answer(
            model, ["a", "so much longer"], 1
        )
    for one, other in zip(got, wanted, strict=True):
        assert one.label_log_probs == pytest.approx(other.label_log_probs, abs=1e-3)
