"""A fit's resolved settings."""

import pytest
import tiny
import torch
from conftest import quick_fit

import dyvec_tl as dv
from dyvec_tl.cli import main
from dyvec_tl.search import Reinforce, Soft
from dyvec_tl.search import config as config_module
from interp.studies.definition import Arm

SHOTS = dv.Shots(tiny.REVIEWS, tiny.LABELS)


def test_the_default_is_the_papers_method_on_finer_segments(model):
    config = dv.FitConfig.resolve(model, SHOTS)
    assert (config.site, config.segments, config.seed, config.steer) == ("sar", 32, 0, "prompt")
    assert (type(config.search), config.objective) == (Reinforce, dv.Objective("centred"))
    assert (config.strategies, config.selection) == (((0, 2), (1, 2)), "loss")
    paper = dv.FitConfig.resolve(model, SHOTS, search="paper")
    assert (paper.segments, len(paper.strategies)) == (4, 6)


def test_a_users_own_loss_is_not_assumed_to_have_a_gradient(model):
    config = dv.FitConfig.resolve(model, SHOTS, objective=lambda log_probs, _: log_probs[..., 0])
    assert config.search == Reinforce()


def test_a_name_and_an_object_show_how_they_differ(model):
    def resolve(**options):
        return dv.FitConfig.resolve(model, tiny.WORDS, **options)

    assert (resolve(search="soft").search.steps, resolve(search=Soft()).search.steps) == (20, 12)
    assert resolve(objective="kl+ce").objective == dv.Objective("kl+ce", leave_one_out=True)
    changed = resolve(search="soft").replace(loss="kl", rate=0.1)
    assert changed.objective == dv.Objective("kl", True, True, sampled_queries=40)
    assert changed.search == Soft(steps=20, rate=0.1)
    with pytest.raises(ValueError, match=r"no setting 'step'.*steps.*sampled_queries"):
        changed.replace(step=3)


@pytest.mark.parametrize(
    "options",
    [
        {
            "search": "reinforce",
            "site": "mlp",
            "budget": 0.5,
            "template": dv.Template(separator="\n"),
        },
        {"search": "gradient", "steer": "all", "strategies": [(1, 3)]},
        {"search": "soft", "objective": dv.Objective("kl", whole_answers=True)},
    ],
)
def test_a_saved_vectors_settings_repeat_its_fit(model, options, tmp_path):
    vector = dv.fit(model, SHOTS, seed=3, steps=2, **options)
    vector.save(tmp_path / "v")
    loaded = dv.load_vector(tmp_path / "v")
    assert loaded.config == vector.config
    assert dv.fit(model, loaded.shots, config=loaded.config) == vector


def test_arguments_override_a_config(model, classifier):
    other = dv.fit(model, SHOTS, config=classifier.config, site="aha", steps=3)
    assert other.config == classifier.config.replace(site="aha", steps=3)
    assert (other.site, len(other.history[0].losses)) == ("aha", 3)
    assert "3 steps" in repr(other)


def test_what_a_config_cant_hold_is_asked_for(model, tmp_path):
    def mine(problem, generator):
        yield from Soft(steps=1)(problem, generator)

    quick_fit(model, SHOTS, search=mine, latents=torch.ones(3, 32)).save(tmp_path / "v")
    config = dv.load_vector(tmp_path / "v").config
    with pytest.raises(ValueError, match="also given latents="):
        dv.fit(model, SHOTS, config=config)
    with pytest.raises(ValueError, match="'mine' is your own code"):
        dv.fit(model, SHOTS, config=config, latents=torch.ones(3, 32))


def test_every_setting_is_a_flag_and_a_key_of_a_study(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help"])
    flags, names = capsys.readouterr().out, set(config_module.SETTINGS)
    assert all(f"--{name.replace('_', '-')}" in flags for name in names - {"strategies"})
    assert names - {"seed"} <= Arm.model_fields.keys()


def test_a_config_that_isnt_resolved_gives_its_settings(model):
    config = dv.FitConfig(search="soft", steps=3).replace(site="aha")
    assert dv.fit(model, SHOTS, config=config) == dv.fit(
        model, SHOTS, "aha", search="soft", steps=3
    )


def test_a_budget_may_be_a_fraction(model):
    assert (
        quick_fit(model, SHOTS, search=Soft(steps=4), segments=8, budget=0.3).mask.count_nonzero()
        == 7
    )
    for wrong in (1.0, 2.5, 0, True):
        with pytest.raises(ValueError, match="budget="):
            quick_fit(model, SHOTS, budget=wrong)


def test_unrelated_fits_with_one_seed_share_no_noise(model):
    first, second = (
        quick_fit(model, shots, search=dv.search.Gradient(steps=1, start=0), segments=32).mask
        for shots in (tiny.WORDS, tiny.REVIEWS)
    )
    assert (first == second).float().mean() == pytest.approx(0.5, abs=0.15)


def test_only_the_default_search_on_long_answers_has_answer_latents():
    long = [(f"input {n}", "an answer that runs on for a whole sentence or so") for n in range(3)]

    def chosen(shots, **given):
        config = dv.FitConfig.resolve(None, shots, **given)
        return config.answer_latents, config.steer

    assert chosen(long) == (True, "all")
    assert chosen(long, answer_latents=False) == chosen(long, steer="prompt") == (False, "prompt")
    assert chosen(long, search="paper") == chosen(tiny.WORDS) == (False, "prompt")


def test_a_warm_up_is_a_count_that_keeps_its_share_of_the_steps(model):
    config = dv.FitConfig.resolve(model, SHOTS)
    assert (config.search.steps, config.search.warm_up) == (15, 13)
    assert config.replace(steps=30).search.warm_up == 26
    assert config.replace(steps=30, warm_up=4).search.warm_up == 4
    assert Reinforce(steps=8, warm_up=0.75) == Reinforce(steps=8, warm_up=6)


def test_a_budget_counts_heads_unless_it_is_a_fraction_away_from_aha(model):
    def segments(**given):
        return dv.FitConfig.resolve(model, SHOTS, **given).segments

    assert segments(budget=5) == segments(budget=0.1, site="aha") == 4
    assert segments(budget=0.1) == segments(heads=["L0H0"]) == 32
