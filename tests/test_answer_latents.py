"""Answer latents against the plain reference, and through everything that takes a vector."""

from pathlib import Path

import pytest
import tiny
import torch
from conftest import assert_close, on, quick_fit
from reference import edit_of

import dyvec_tl as dv
import interp
from dyvec_tl.cli import main
from interp.analyses import sources

ROWS = [("a", "quite small"), ("a much longer input", "not so very big")]


@pytest.fixture(scope="module")
def vector(model):
    return quick_fit(model, tiny.WORDS, answer_latents=True)


def whole_losses(model, *vectors):
    return dv.Scorer(model, ROWS, whole_answers=True)(vectors)


@pytest.mark.parametrize("site", ["sar", "aha", "block"])
def test_they_are_the_mean_over_each_rotations_answer(model, reference, site):
    got = dv.extract_latents(model, tiny.WORDS, site, at="answer")
    assert_close(got, reference.answer_latents(tiny.WORDS, site), 1e-4)


def test_scoring_answering_and_applying_equal_the_reference(model, reference, vector):
    assert_close(vector.answer_latents, reference.answer_latents(tiny.WORDS, "sar").mean(0), 1e-4)
    assert_close(vector.latents, reference.latents(tiny.WORDS, "sar").mean(0), 1e-4)
    for (text, output), loss in zip(ROWS, whole_losses(model, vector)[0], strict=True):
        prompt, answer = reference.encode(text), reference.answer_tokens(text, output + "\n")
        assert_close(-loss, reference.log_prob(prompt, answer, edit_of(vector), "all"), 1e-3)
        wanted = reference.generate(prompt, 4, edit_of(vector), "all")
        assert vector.predict(model, text, max_new_tokens=4) == [
            dv.adapt(model).encoder().read(wanted)[0]
        ]
        with vector.apply(model):
            new = model.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)
        assert new[0, len(prompt) :].tolist() == wanted[: new.shape[1] - len(prompt)]
        with vector.apply(model, positions=len(prompt) - 1):
            logits = model(on(model, torch.tensor([prompt + answer[:-1]])))[0, len(prompt) - 1 :]
        assert_close(-loss, logits.cpu().log_softmax(-1)[range(len(answer)), answer].sum(), 1e-3)


def test_the_search_trains_with_them(model):
    options = {"objective": dv.Objective(whole_answers=True), "search": dv.search.Soft(steps=1)}
    vector = quick_fit(model, tiny.WORDS, answer_latents=True, **options)
    loss = dv.Scorer(model, tiny.WORDS, whole_answers=True)([vector]).mean()
    assert vector.search["score"] == pytest.approx(float(loss), abs=1e-3)


def test_a_vector_is_the_sum_of_its_two_parts(model, vector):
    first, later = (
        dv.intervention(model, "sar", vector.mask, latents, vector.alpha, vector.beta, steer=steer)
        for steer, latents in [("prompt", vector.latents), ("answer", vector.answer_latents)]
    )
    whole, added, halves, nothing, unsteered, only_first = whole_losses(
        model, vector, first + later, 0.5 * vector + vector / 2, vector - vector, None, first
    )
    for got, wanted in [(added, whole), (halves, whole), (nothing, unsteered)]:
        assert_close(got, wanted, 1e-3)
    assert (only_first - whole).abs().min() > 0.01
    assert_close(*dv.Scorer(model, ROWS[:1])([later, None]), 1e-4)


def test_they_survive_a_file_a_transfer_and_a_repeat(model, vector, tmp_path):
    vector.save(tmp_path / "v")
    loaded = dv.load_vector(tmp_path / "v")
    assert loaded == vector != vector.replace(answer_latents=vector.latents)
    assert dv.fit(model, loaded.shots, config=loaded.config) == vector
    wanted = dv.extract_latents(model, tiny.REVIEWS, at="answer").mean(0)
    assert_close(vector.transfer(model, tiny.REVIEWS).answer_latents, wanted, 1e-5)


def test_vector_format_version_3_opens_whole(model):
    stored = dv.load_vector(Path(__file__).parent / "fixtures" / "vector-v3.safetensors")
    assert_close(
        stored.answer_latents, dv.extract_latents(model, stored.shots, at="answer").mean(0), 1e-4
    )
    assert (stored.config.answer_latents, stored.template.multiline) == (True, True)
    assert len(stored.origin.inputs) == 4


def test_they_are_off_unless_asked_for_and_never_leak_into_a_control(model, vector):
    assert quick_fit(model, tiny.WORDS).answer_latents is None
    noise = torch.ones_like(vector.latents)
    control = dv.fit(model, tiny.WORDS, config=vector.config, latents=noise)
    assert (control.answer_latents, control.steer) == (None, "prompt")
    given = quick_fit(model, tiny.WORDS, latents=noise, answer_latents=2 * noise)
    assert torch.equal(given.answer_latents, 2 * noise)
    with pytest.raises(ValueError, match="need steer='all'"):
        dv.fit(model, tiny.WORDS, answer_latents=True, steer="prompt")
    for source in ("noise", "zero-shot", "shuffled-labels"):
        other = sources.control(dv.adapt(model), vector, source, 0)
        assert (other.answer_latents - vector.answer_latents).norm() > 0.01


def test_the_lens_reads_either_set(model, vector):
    as_latents = vector.replace(latents=vector.answer_latents)
    tokens = interp.logit_lens(model, vector, at="answer")["token"].tolist()
    assert tokens == interp.logit_lens(model, as_latents)["token"].tolist()
    assert tokens != interp.logit_lens(model, vector)["token"].tolist()


def test_commands_and_studies_take_them(model_folder, tmp_path):
    where = ["--model", model_folder, "--out", out := str(tmp_path / "v")]
    assert main(["fit", "demo-gerund", *where, "--steps=1", "--shots=2", "--answer-latents"]) == 0
    assert dv.load_vector(out).answer_latents is not None
    fit = {"search": "soft", "steps": 1, "objective": "ce", "answer_latents": True}
    arms = {
        "own": {},
        "frozen": {"frozen": True, "latents": "noise"},
        "again": {"latents": "noise"},
    }
    study = interp.Study(
        name="s", models=[model_folder], tasks=["demo-gerund"], seeds=1, limit=2, fit=fit, arms=arms
    )
    results = interp.run_study(study, tmp_path / "study")
    own, *controls = (next(results.vectors(arm))[1].answer_latents for arm in arms)
    assert all((own - control).norm() > 0.01 for control in controls)


def test_both_kinds_of_latents_can_be_read_in_one_pass(model):
    apart = [dv.extract_latents(model, tiny.WORDS, at=at) for at in ("prompt", "answer")]
    assert_close(dv.extract_latents(model, tiny.WORDS, at="both"), torch.stack(apart, 1), 1e-4)
