"""Interventions as values: their arithmetic, their gradients, and one for each row."""

import copy

import numpy as np
import pytest
import tiny
import torch
from conftest import assert_close, on, random_masks
from hypothesis import given
from hypothesis import strategies as st
from reference import edit_of

import dyvec_tl as dv
from dyvec_tl.models.sites import SITES

TOKENS = torch.tensor([[0, 50, 60, 70, 80]])
strengths = st.integers(-8, 8).map(lambda n: n / 4)


def recipes(alpha=None):
    return st.fixed_dictionaries(
        {
            "site": st.sampled_from(list(SITES)),
            "segments": st.sampled_from([1, 4, 32]),
            "alpha": st.sampled_from([0, 0.5, 1]) if alpha is None else st.just(alpha),
            "beta": strengths,
            "steer": st.sampled_from(["prompt", "all"]),
            "seed": st.integers(0, 99),
        }
    )


def make(model, site="sar", segments=4, alpha=0, beta=1, steer="prompt", seed=0, **options):
    generator = torch.Generator().manual_seed(seed)
    mask, latents = (
        torch.rand(3, segments, generator=generator),
        torch.randn(3, 32, generator=generator),
    )
    return dv.intervention(model, site, mask, latents, alpha, beta, steer=steer, **options)


@torch.no_grad()
def logits(model, vector, tokens=TOKENS, **options):
    with vector.apply(model, **options):
        return model(on(model, tokens))


@given(recipes())
def test_one_is_the_identity_and_zero_is_the_unsteered_model(model, recipe):
    a = make(model, **recipe)
    assert 1 * a == a
    assert torch.equal(logits(model, 0 * a), model(on(model, TOKENS)))
    assert_close(logits(model, a - a), model(on(model, TOKENS)), 1e-4)


@given(recipes())
def test_the_engine_injects_as_equation_9_says(model, recipe):
    vector, adapter = make(model, **recipe), dv.adapt(model)
    (edit,) = vector.edits

    def at_the_last_token(layer, act):
        return torch.cat([act[:, :-1], edit(layer, act[:, -1:].cpu()).to(act)], dim=1)

    with adapter.hooks(edit.site, at_the_last_token):
        wanted = model(vector.tokens(model, "hot"))[0, -1].log_softmax(-1)
    loss = dv.Scorer(model, [("hot", "cold")])([vector])
    assert_close(-loss[0, 0], wanted[adapter.encoder().answer("hot", "cold")[0]], 1e-3)


@given(recipes(), recipes())
def test_sums_commute(model, first, second):
    a, b = make(model, **first), make(model, **second)
    assert a + b == b + a == sum([a, b])
    assert_close(logits(model, a + b), logits(model, b + a), 1e-4)


@given(recipes(), recipes(), strengths, strengths)
def test_products_distribute(model, first, second, s, t):
    a, b = make(model, **first), make(model, **second)
    assert_close(logits(model, s * (a + b)), logits(model, s * a + b * s), 1e-4)
    assert_close(logits(model, (s + t) * a), logits(model, s * a + t * a), 1e-4)


@given(recipes(alpha=1), recipes(alpha=1))
def test_a_sum_of_additions_is_nested_blocks(model, first, second):
    a, b = make(model, **first), make(model, **second)
    with a.apply(model):
        nested = logits(model, b)
    assert_close(logits(model, a + b), nested, 1e-4)


def test_nested_blocks_compose_in_order(model):
    a, b = (make(model, seed=seed).replace(mask=torch.ones(3, 1)) for seed in (0, 1))
    with a.apply(model):
        assert torch.equal(logits(model, b), logits(model, b.replace(beta=1)))
        nested = logits(model, b)
    assert torch.equal(nested, logits(model, b))
    assert not torch.allclose(nested, logits(model, a + b), atol=1e-2)


def test_arithmetic_is_on_displacements(model, reference):
    mask = random_masks(3, 4)
    a, b, c = (make(model, seed=seed).replace(mask=mask) for seed in range(3))
    todds = ("sar", a.latents + b.latents - c.latents, mask, 0, 1)
    assert_close(logits(model, a + b - c)[0], reference.logits(TOKENS[0].tolist(), todds), 1e-3)
    half = ("sar", a.latents, mask / 2, 0, 1)
    for scaled in (a / 2, np.float32(0.5) * a, a.gated(torch.full((3, 8), 0.5))):
        assert_close(logits(model, scaled)[0], reference.logits(TOKENS[0].tolist(), half), 1e-3)


@given(st.lists(st.none() | recipes(), min_size=1, max_size=3))
def test_rows_and_samples_equal_single_calls(model, chosen):
    each = [r and make(model, **r) + make(model, "mlp", seed=r["seed"]) for r in chosen]
    with dv.apply_each(model, each), torch.no_grad():
        together = model(on(model, TOKENS).repeat(len(each), 1))
    scorer = dv.Scorer(model, tiny.WORDS, whole_answers=True)
    for row, loss, one in zip(together, scorer(each), each, strict=True):
        assert_close(row, (logits(model, one) if one else model(on(model, TOKENS)))[0], 1e-4)
        assert_close(loss, scorer([one])[0], 1e-3)


def test_the_scorer_is_the_references(model, vector, reference):
    wanted = [reference.loss(tiny.REVIEWS, edit) for edit in (None, edit_of(vector))]
    assert_close(dv.Scorer(model, tiny.REVIEWS)([None, vector]).mean(1), torch.stack(wanted), 1e-3)


def test_each_row_generates_under_its_own_vector(model, reference):
    each = [make(model, beta=3), None, make(model, "block", steer="all", seed=1)]
    prompt = TOKENS[0].tolist()
    wanted = [reference.generate(prompt, 4, v and edit_of(v), v and v.steer) for v in each]
    assert len(set(map(tuple, wanted))) == 3
    options = {"max_new_tokens": 4, "do_sample": False}
    with dv.apply_each(model, each):
        got = model.generate(
            on(model, TOKENS).repeat(3, 1), stop_at_eos=False, verbose=False, **options
        )
        with pytest.raises(ValueError, match="3 vectors for a batch of 6"):
            model(on(model, TOKENS).repeat(6, 1))
    assert got[:, -4:].tolist() == wanted

    plain, beams = tiny.hugging_face("llama"), options | {"num_beams": 2, "eos_token_id": -1}
    with dv.apply_each(plain, each):
        got = plain.generate(TOKENS.repeat(3, 1), attention_mask=torch.ones(3, 5), **beams)
    with each[2].apply(plain):
        alone = plain.generate(TOKENS, attention_mask=torch.ones(1, 5), **beams)
    assert got[2].tolist() == alone[0].tolist() != got[1].tolist()


@given(st.lists(recipes(), min_size=1, max_size=3), strengths)
def test_any_intervention_loads_equal(model, tmp_path_factory, chosen, strength):
    options = {
        "shots": tiny.REVIEWS,
        "labels": tiny.LABELS,
        "template": dv.Template("{input}={output}"),
    }
    total = strength * sum(make(model, **recipe, **options) for recipe in chosen)
    total.save(path := tmp_path_factory.mktemp("sums") / "v")
    loaded = dv.load_vector(path)
    assert (loaded, loaded.shots, loaded.edits) == (total, total.shots, total.edits)
    assert torch.equal(logits(model, loaded), logits(model, total))


def test_a_sum_takes_its_left_operands_task_and_refuses_other_models(model, vector, classifier):
    other = classifier.replace(template=dv.Template("{input} -> {output}"))
    assert ((other + vector).labels, (other + vector).template) == (tiny.LABELS, other.template)
    assert ((vector + other).labels, (vector + other).template) == (None, dv.Template())
    assert model.tokenizer.decode(other.tokens(model, "a")[0, 1:]) == "a ->"
    assert torch.equal((vector + other).mask, vector.mask.maximum(other.mask))
    with pytest.raises(ValueError, match="different models"):
        vector + make(tiny.bridge("llama", seed=1))
    with pytest.raises(ValueError, match="differ in their site"):
        _ = (vector + make(model, "mlp")).mask
    with pytest.raises(ValueError, match="no one beta"):
        (vector + other).replace(beta=2)
    with pytest.raises(ValueError, match="finite"):
        float("nan") * vector
    assert copy.deepcopy(vector + other) == vector + other


@pytest.mark.parametrize("site", SITES)
def test_gradients_reach_a_hand_made_intervention(model, reference, site):
    mask, latents = (
        torch.full((3, 4), 0.5, requires_grad=True),
        torch.ones(3, 32, requires_grad=True),
    )
    vector = dv.intervention(model, site, mask, latents, alpha=0, beta=2)
    with vector.apply(model):
        for _ in range(2):  # The second pass follows an optimiser's step.
            ours = model(on(model, TOKENS))[0, -1].logsumexp(-1)
            theirs = reference.logits(TOKENS[0].tolist(), (site, latents, mask, 0, 2))[
                -1
            ].logsumexp(-1)
            pairs = (torch.autograd.grad(loss, [mask, latents]) for loss in (ours, theirs))
            for got, wanted in zip(*pairs, strict=True):
                assert wanted.abs().max() > 1e-3
                assert_close(got, wanted, 1e-4)
            with torch.no_grad():
                mask -= 0.2


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_slice_counts_each_rows_real_tokens(model, vector, reference, side):
    rows = [torch.tensor([0, 9, 8, 7, 6]), torch.tensor([0, 5, 4])]
    tokens, real = (
        torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_side=side)
        for parts in (rows, list(map(torch.ones_like, rows)))
    )
    for positions in (slice(1, None), real.cumsum(1) > 1):
        with vector.apply(model, positions=positions):
            got = model(on(model, tokens), attention_mask=on(model, real))
        for n, row in enumerate(rows):
            wanted = reference.logits(row.tolist(), edit_of(vector), range(1, len(row)))
            assert_close(got[n, real[n].bool()], wanted, 1e-3)
    for wrong in (torch.ones(2, 4, dtype=torch.bool), real):
        with pytest.raises(ValueError, match="2 rows of 5"), vector.apply(model, positions=wrong):
            model(on(model, tokens), attention_mask=on(model, real))
