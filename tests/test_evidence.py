"""Each test of a map, on a planted mechanism. The right map passes, and a wrong one fails."""

import math
import re
import shutil
from dataclasses import replace

import pandas as pd
import planted
import pytest
import torch
from matplotlib.figure import Figure
from planted import DECOY, OTHERS, TASK, TASK_HEAD

import dyvec_tl as dv
import interp
from interp.analyses import arms, sources
from interp.analyses.faithfulness import placement
from interp.cli import main

ROWS, SHOTS = TASK.test, TASK.sample(4)


@pytest.fixture(scope="module")
def model():
    return dv.adapt(planted.model(), planted.tokenizer())


def at_heads(model, *heads, task=TASK):
    shots = task.sample(4)
    latents = dv.extract_latents(model, shots, "aha").mean(0)
    return dv.intervention(model, "aha", planted.mask(*heads), latents, shots=shots)


@pytest.fixture(scope="module")
def right(model):
    return at_heads(model, TASK_HEAD)


@pytest.fixture(scope="module")
def wrong(model):
    return at_heads(model, DECOY)


@pytest.fixture(scope="module")
def audited(model, right):
    return interp.audit(model, right, TASK, others=OTHERS)


def accuracies(table, key="arm"):
    return dict(zip(table[key], table["accuracy"], strict=True))


def test_faithfulness_finds_that_one_head_is_enough(model, right, wrong):
    effects = {"attribution": interp.attribution_map(model, right, ROWS)}
    table = interp.faithfulness(model, right, ROWS, sizes=[0, 1, 24], rankings=effects)
    one = table[table["size"] == 1].set_index("ranking")
    assert one["accuracy"][["own", "attribution", "norms"]].tolist() == [1, 1, 0]
    assert one["faithfulness"]["own"] == 1
    assert one["difference_high"]["norms"] < 0
    assert one["area_low"]["own"] > one["area_high"]["norms"]
    # With every head replaced the input is lost, so the curve is a triangle.
    assert table[table["ranking"] == "own"]["accuracy"].tolist() == [0, 1, 0]
    assert one["area"]["own"] == pytest.approx(0.5)
    assert (one["zero_shot_accuracy"]["own"], one["icl_accuracy"]["own"]) == (0, 1)
    assert (one["low"]["own"], one["high"]["own"]) == dv.evaluate(model, right, ROWS).interval
    assert one["loss"]["own"] == pytest.approx(float(dv.Scorer(model, ROWS)([right]).mean()))
    assert one["icl_loss"]["own"] < 0.1 < one["zero_shot_loss"]["own"]

    failed = interp.faithfulness(model, wrong, ROWS, sizes=[1]).set_index("ranking")
    assert failed["accuracy"]["own"] == 0
    assert math.isnan(failed["faithfulness"]["own"])


def test_faithfulness_at_the_masks_size_is_the_vector_for_soft_gates_and_sums(model, right):
    other = at_heads(model, TASK_HEAD, (0, 0), task=OTHERS[0])
    vector = right.gated(torch.full((3, 1), 0.8)) + 0.1 * other
    own = interp.faithfulness(model, vector, ROWS, sizes=[2], draws=2).iloc[0]
    assert own["loss"] == pytest.approx(float(dv.Scorer(model, ROWS)([vector]).mean()), abs=1e-5)


def test_only_the_right_map_is_necessary(model, right, wrong):
    table = interp.necessity(model, right, ROWS, reference=OTHERS)
    found = accuracies(table)
    assert (found["intact"], found["chosen"]) == (1, 0)
    assert found["shuffled"] > 0.5
    assert accuracies(interp.necessity(model, wrong, ROWS, OTHERS))["chosen"] == 1


def test_the_vectors_own_task_is_no_reference(model, right):
    renamed = replace(TASK, name="copy")
    with pytest.warns(UserWarning, match="'copy' is the vector's own task"):
        table = interp.necessity(model, right, ROWS, [renamed, renamed, OTHERS[0]])
    assert accuracies(table)["chosen"] == 0
    with pytest.raises(ValueError, match="only the vector's own task"):
        interp.controls(model, right, ROWS, [renamed])


def test_the_demo_tasks_that_stand_in_are_of_other_kinds():
    def left_out(rows):
        kept = sources.other_tasks(None, list(map(dv.Example._make, rows)), "others")
        return {"antonym", "capitalize", "present-past", "sentiment"} - {t.name[5:] for t in kept}

    assert left_out([("go", "went"), ("eat", "ate")]) == {"present-past"}
    assert left_out([("go", "goes"), ("eat", "eats")]) == set()
    assert left_out([("Superb", "Positive"), ("Dire", "Negative")]) == {"sentiment"}


def test_whole_layers_are_set_against_other_layers(model, right):
    layer = right.replace(mask=torch.tensor([[0.0], [1], [0]]))
    found = accuracies(interp.necessity(model, layer, ROWS, OTHERS))
    # Of the other two layers, one holds the head that copies the input.
    floors = {"all": 0, "no-demonstrations": 0}
    assert found == {"intact": 1, "chosen": 0, "shuffled": 0, "other-layers": 0.5} | floors


def test_controls_change_only_the_latents(model, right):
    table = interp.controls(model, right, ROWS, others=OTHERS)
    # The planted head reads the outputs' kind, and not which input each belongs to.
    wanted = {"own": 1, "other-task": 0, "noise": 0, "zero-shot": 0, "shuffled-labels": 1}
    assert accuracies(table) == wanted | {"unsteered": 0}
    assert set(table["against"]) == {"own"}


def test_latents_of_another_kind_get_a_like_for_like_control(model):
    vector = dv.baselines.function_vector(model, SHOTS, heads=[TASK_HEAD])
    table = interp.controls(model, vector, ROWS, OTHERS).set_index("arm")
    assert table["accuracy"]["own"] == 1
    assert table["against"][["other-task", "noise"]].tolist() == ["reread", "own"]


def test_attribution_gives_the_whole_fall_to_the_planted_head(model):
    vector = at_heads(model, TASK_HEAD, DECOY, (2, 1))
    with torch.no_grad():
        scores = interp.attribution_map(model, vector, ROWS, steps=20)
    before, after = dv.Scorer(model, ROWS)([None, vector]).mean(1)
    torch.testing.assert_close(
        scores, (before - after) * planted.mask(TASK_HEAD), atol=0.02, rtol=0
    )
    assert all(weight.grad is None for weight in model.model.parameters())


def test_portability_fails_where_the_mechanism_does(model, right, wrong):
    # With no space before it, an input isn't the token that the model knows.
    formats = ["Word: {input} = {output}", "({input}) {output}"]
    table = interp.portability(model, right, ROWS, formats)
    assert table["template"].tolist() == [right.template.format, *formats]
    assert table["accuracy"].tolist() == table["icl_accuracy"].tolist() == [1, 1, 0]
    failed = interp.portability(model, wrong, ROWS, formats[:1])
    assert (failed["accuracy"].tolist(), failed["icl_accuracy"].tolist()) == ([0, 0], [1, 1])


def test_strength_trades_the_task_against_ordinary_text(model, right, wrong):
    texts = ["the inb was here", "a inc is no more"]
    table = interp.strength_sweep(model, right, ROWS, [0, 0.5, 1, 2], texts=texts)
    assert table["accuracy"].tolist() == [0, 0, 1, 1]
    assert table["harm"][0] == 0 < table["harm"][2] < table["harm"][3]
    assert interp.strength_sweep(model, wrong, ROWS, [2])["harm"][0] == 0

    losses = []
    for start, word in [("the inb", " was"), ("a inc", " is")]:
        tokens = torch.tensor([[0, *planted.tokenizer().encode(start)]])
        with torch.no_grad(), right.apply(model):
            log_probs = model.model(tokens).logits[0, -1].log_softmax(-1)
        # The tokenizer spells these words out, so the space and one letter are scored.
        space, letter, *_ = planted.tokenizer().encode(word)
        with torch.no_grad(), right.apply(model, positions=-2):
            longer = model.model(torch.cat([tokens, torch.tensor([[space]])], 1))
        losses.append(-log_probs[space] - longer.logits[0, -1].log_softmax(-1)[letter])
    assert table["text_loss"][2] == pytest.approx(float(sum(losses) / 2), abs=1e-3)


def test_stability_tells_one_mechanism_from_luck(model, right):
    heads = [TASK_HEAD, (2, 0), (2, 1), (0, 4)]
    vector, given = at_heads(model, *heads), []

    def by_luck(shots, seed):
        given.append((set(shots) == set(SHOTS), seed))
        return dv.baselines.random_mask(vector, seed=seed)

    stable = interp.stability(model, vector, TASK, fit=lambda *_: vector, refits=1)
    assert accuracies(stable.accuracies)["other-shots"] == 1
    assert stable.pairs["p_value"][0] < 0.05
    assert torch.equal(stable.share, planted.mask(*heads))
    lucky = interp.stability(model, vector, TASK, fit=by_luck)
    assert given == [(False, 1), (True, 2)]
    assert (lucky.pairs["p_value"] > 0.05).all()
    assert lucky.share.sum() == pytest.approx(4)
    assert len(interp.plot_stability(lucky).axes) == 4
    with pytest.raises(ValueError, match="no fit that can be repeated"):
        interp.stability(model, right, TASK, refits=1)


def test_a_search_finds_the_planted_head_each_time(model):
    options = {"segments": 8, "steps": 6, "objective": "ce", "strategies": [(0, 1)], "budget": 1}
    vector = dv.fit(model, SHOTS, "aha", search="soft", **options)
    result = interp.stability(model, vector, TASK)
    assert [refit.seed for refit in result.refits.values()] == [1, 2]
    assert torch.equal(result.share, planted.mask(TASK_HEAD))


def test_the_induction_score_finds_the_head_that_attends_after_the_repeat():
    for distance, wanted in [(49, 1), (50, 0)]:
        model = planted.with_a_head_that_looks_back(3, distance)
        small = replace(TASK, train=TASK.train[:2])
        scores = interp.head_scores(model, [small], tokenizer=planted.tokenizer())
        induction = scores.set_index(["layer", "head"])["induction"]
        assert induction[0, 3] == pytest.approx(wanted, abs=0.01)
        assert induction.drop((0, 3)).max() < 0.02


def test_the_indirect_effect_finds_the_head_that_restores_the_task(model):
    # Each shot is of another task than most of its demonstrations, so their mean helps it.
    mixed = replace(TASK, train=[TASK.train[0], OTHERS[0].train[1]])
    scores = interp.head_scores(model, [mixed, mixed]).set_index(["layer", "head"])
    assert scores["indirect_effect"].idxmax() == TASK_HEAD
    assert scores["indirect_effect"].drop([TASK_HEAD, (0, 0)]).abs().max() < 1e-6


def test_the_lens_reads_the_planted_direction_above_noise(model, right, wrong):
    lens = interp.logit_lens(model, right, top=24)
    assert {token.strip() for token in lens["token"]} == {y for _, y in TASK.train + TASK.test}
    assert (lens["logit"] > lens["noise_high"]).all()
    assert interp.logit_lens(model, wrong).empty


def test_draws_that_disagree_widen_an_interval():
    def result(share):
        rows = [dv.Example(str(n), "a") for n in range(100)]
        return dv.Evaluation(rows, ["a"] * share + ["b"] * (100 - share), None)

    alike = arms.accuracy([result(50)] * 3)
    assert (alike.low, alike.high) == pytest.approx(result(50).interval)
    unlike = [result(40), result(50), result(60)]
    margin = math.hypot(4.303 * 0.1 / math.sqrt(3), 0.095)
    assert arms.accuracy(unlike).high == pytest.approx(0.5 + margin, abs=0.002)
    assert arms.difference(unlike, result(35)).low < 0 < result(50).minus(result(35)).interval[0]


def test_an_audit_shows_the_right_map_and_not_a_wrong_one(model, audited, wrong):
    assert audited.findings.set_index("test")["verdict"].to_dict() == {
        **dict.fromkeys(("gain", "positions", "necessity", "latents", "templates"), "shown"),
        "labels": "not shown",
        "harm": "contradicted",
        "stability": "not tested",
    }
    assert audited.notes[0].startswith(
        "The model can do this task: ICL on the same shots gets 100%"
    )
    assert "shown" not in set(interp.audit(model, wrong, TASK, others=OTHERS).findings["verdict"])


@pytest.mark.parametrize(
    ("claim", "analysis", "arm"),
    [
        ("necessity", "necessity", "intact"),
        ("necessity", "necessity", "shuffled"),
        ("latents", "controls", "other-task"),
        ("latents", "controls", "noise"),
        ("latents", "controls", "zero-shot"),
    ],
)
def test_one_undecided_comparison_is_enough_to_withhold_a_verdict(audited, claim, analysis, arm):
    table = audited.results[analysis].copy()
    table.loc[table["arm"] == arm, ["value_difference_low", "value_difference_high"]] = -0.1, 0.1
    doubted = replace(audited, results=audited.results | {analysis: table})
    before, after = (one.findings.set_index("test")["verdict"] for one in (audited, doubted))
    assert (before[claim], after[claim]) == ("shown", "not shown")
    assert before.drop(claim).equals(after.drop(claim))


def test_a_control_that_wins_contradicts_the_claim(audited):
    table = audited.results["controls"].copy()
    table.loc[
        table["arm"] == "shuffled-labels", ["value_difference_low", "value_difference_high"]
    ] = 2, 3
    findings = replace(audited, results=audited.results | {"controls": table}).findings
    assert findings.set_index("test")["verdict"]["labels"] == "contradicted"


def test_a_better_loss_is_not_worded_as_doing_the_task(model, right):
    found = interp.audit(model, 0.5 * right, TASK, others=OTHERS)
    gain = found.findings.iloc[0]
    assert (gain.verdict, found.results["evaluate"]["vector"].accuracy) == ("shown", 0)
    assert "doesn't show that the vector does the task" in gain.evidence
    assert "the vector gets 100% of the rows right, against 0% at strength 1" in found.notes[1]
    by_accuracy = interp.audit(model, 0.5 * right, TASK, others=OTHERS, metric="accuracy")
    assert by_accuracy.findings["verdict"][0] == "not shown"
    chosen = interp.choose_strength(model, 0.5 * right, strengths=[1, 2])
    assert (chosen.settings["strength"], dv.evaluate(model, chosen, ROWS).accuracy) == (2, 1)


def test_a_lower_divergence_from_icl_counts_as_better(model, right):
    found = interp.audit(model, right, TASK, others=OTHERS, metric="kl")
    assert found.findings["verdict"][:4].tolist() == ["shown"] * 4
    assert found.results["necessity"]["value"][0] == pytest.approx(0, abs=1e-4)


def test_a_mask_of_over_half_the_positions_with_no_effects_gets_no_verdict_on_them(model, right):
    dense = right.replace(mask=right.mask.clamp(min=0.01) * (torch.arange(24) < 13).view(3, 8))
    findings = interp.audit(model, dense, TASK, limit=8, others=OTHERS).findings[1:3]
    assert findings["verdict"].tolist() == ["not tested"] * 2
    assert findings["evidence"].str.contains("dense: it uses 13 of 24").all()


@pytest.fixture(scope="module")
def dense(model):
    """The audit of a fit that opens many gates, of which only the planted head's do anything."""
    vector = dv.fit(model, SHOTS, "aha", 16, "soft", steps=6, objective="ce", strategies=[(1, 1)])
    assert vector.mask.count_nonzero() > 24
    return interp.audit(model, vector, TASK, others=OTHERS)


def test_a_dense_vector_is_judged_by_its_effects(dense):
    found = dense.findings.set_index("test")
    assert found["verdict"][["positions", "necessity"]].tolist() == ["shown"] * 2
    assert "columns of largest effect" in found["claim"]["positions"]
    stable = dense.results["stability"]
    assert divmod(int(stable.share.argmax()), planted.HEADS) == TASK_HEAD
    assert not torch.allclose(stable.control.latents, dense.vector.latents)
    (pair,) = stable.pairs.itertuples()
    wanted = interp.overlap([stable.control, dense.vector, *stable.refits.values()])[:2]
    assert pair.noise_correlation == pytest.approx(wanted["correlation"].max())
    assert pair.correlation > 0.9


@pytest.mark.parametrize(("noise", "verdict"), [(0.3, "shown"), (0.9, "not shown")])
def test_effects_that_noise_repeats_too_arent_shown_to_be_stable(dense, noise, verdict):
    stable = dense.results["stability"]
    pairs = stable.pairs.assign(noise_correlation=noise, p_anywhere=0.001)
    changed = replace(dense, results=dense.results | {"stability": replace(stable, pairs=pairs)})
    assert changed.findings.set_index("test")["verdict"]["stability"] == verdict


def test_placements_that_do_damage_are_reported_as_measured(model, right, audited):
    # This model knows the task, and loses its input when the head that copies it is replaced.
    able = planted.able_model(0, knows_task=True)
    vector = at_heads(able, *((2, head) for head in range(8)), TASK_HEAD)
    table = placement(able, vector, ROWS, "log-prob", 0).set_index("arm")
    assert table["accuracy"]["elsewhere"] < table["accuracy"]["floored"] == 1
    shown = replace(audited, results=audited.results | {"placement": table.reset_index()})
    evidence = shown.findings["evidence"][1]
    assert f"with accuracy {table['accuracy']['elsewhere']:.0%} against" in evidence
    assert "counts those as zero-shot" in evidence


def test_no_interval_leaves_its_scores_range(audited):
    curve = audited.results["faithfulness"]
    assert curve["value_high"].max() == 0 == curve["loss_low"].min()
    assert audited.results["head_scores"]["induction_low"].min() >= 0


ANALYSES = {
    "faithfulness": lambda *given: interp.faithfulness(*given, [1], draws=2),
    "necessity": lambda *given: interp.necessity(*given, OTHERS, draws=2),
    "controls": lambda *given: interp.controls(*given, OTHERS, draws=2),
    "portability": lambda *given: interp.portability(*given, []),
    "strength": lambda *given: interp.strength_sweep(*given, [1], texts=["a b", "c d"]),
    "stability": lambda *given: interp.stability(*given, draws=2).accuracies,
    "influence": lambda model, vector, task: interp.influence(model, vector.shots, task),
    "attribution": lambda *given: pd.DataFrame(interp.attribution_map(*given, steps=1).tolist()),
    "knockouts": lambda *given: pd.DataFrame(interp.knockout_map(*given).tolist()),
}


@pytest.mark.parametrize("name", ANALYSES)
def test_learned_rows_and_copies_change_no_analysis(model, right, name):
    rows = [ROWS[0], *(dv.Example(text, "sky" + text[2:]) for text, _ in ROWS[1:4])]
    clean, padded = (replace(TASK, test=test) for test in (rows, [*SHOTS, *rows, *rows[:1] * 4]))
    pd.testing.assert_frame_equal(*(ANALYSES[name](model, right, x) for x in (clean, padded)))


def test_copies_among_listed_rows_narrow_no_interval(model, right):
    once, copied = (ANALYSES["faithfulness"](model, right, ROWS[:3] * n) for n in (1, 4))
    pd.testing.assert_frame_equal(once, copied, atol=1e-4)


def test_a_swap_of_two_instructions_is_analysed_or_refused_with_the_reason(model):
    red, tan = (dv.Template(instruction=f"Say {name}a") for name in ("red", "tan"))
    swap = dv.masked_icl(model, [], [TASK_HEAD], template=red, rival=tan)
    found = accuracies(interp.necessity(model, swap, TASK, draws=2))
    assert found == {"intact": 1, "chosen": 0, "shuffled": 1, "all": 0}
    curve = interp.faithfulness(model, swap, TASK, [0, 1], draws=2)
    assert curve["faithfulness"][:2].tolist() == [0, 1]
    assert curve["zero_shot_accuracy"].isna().all()
    for effects in (interp.attribution_map, interp.knockout_map):
        assert divmod(int(effects(model, swap, TASK).argmax()), planted.HEADS) == TASK_HEAD
    for refused in (interp.audit, interp.stability):
        with pytest.raises(dv.NotApplicableError, match="no demonstrations"):
            refused(model, swap, TASK)


def test_a_circuit_is_analysed_as_its_swap_and_drawn_as_it_was_measured(tmp_path, right):
    able = planted.able_model(0)
    found = interp.circuit(able, TASK, rival=OTHERS[0])
    assert accuracies(interp.necessity(able, found, TASK, draws=2))["chosen"] == 0
    assert accuracies(interp.stability(able, found, TASK, draws=2).accuracies)["other-shots"] == 1
    assert interp.overlap([found, ["L1H2"]])["overlap"][0] == 1
    with pytest.raises(dv.NotApplicableError, match="a swap has no latents"):
        interp.controls(able, found, TASK)

    points = interp.plot_circuit(found).axes[1].lines[0]
    assert points.get_linestyle() == "None"
    assert points.get_xdata().tolist() == pytest.approx(found.curve["size"].map(math.log1p))
    assert points.get_ydata().tolist() == found.curve["task_recovered"].tolist()
    (only,) = interp.plot_circuit(interp.circuit(able, TASK, rival=OTHERS[0], heads=["L1H2"])).axes
    assert only.get_title() == "Outlined: L1H2"

    found.save(circuit := tmp_path / "c.safetensors")
    right.save(vector := tmp_path / "v")
    command = ["map", str(vector), "--circuit", str(circuit), "--out", str(tmp_path / "map.html")]
    assert main(command) == 0
    assert "heads are outlined" in (tmp_path / "map.html").read_text()


@pytest.mark.parametrize(("head", "verdict"), [("L1H2", "shown"), ("L2H5", "not shown")])
def test_a_list_of_heads_is_audited_whether_or_not_it_is_a_circuit(head, verdict):
    found = interp.audit(planted.able_model(0), [head], TASK)
    assert found.vector.heads == [head]
    assert found.findings.set_index("test")["verdict"]["necessity"] == verdict


def test_the_page_is_short_and_each_verdict_opens_its_figure(audited):
    sync_api = pytest.importorskip("playwright.sync_api")
    named = replace(audited, task=replace(audited.task, name="<b>bold</b> task"))
    with sync_api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_content(named.to_html())
        assert "<b>bold</b> task" in page.inner_text("h1")
        assert page.evaluate("document.body.scrollHeight") < 2500
        links = page.locator(".finding a").all()
        assert len(links) == 8
        for link in links:
            link.click()
            sync_api.expect(page.locator(link.get_attribute("href") + " img")).to_be_in_viewport()


def test_harm_is_bad_news_and_the_templates_figure_shows_the_verdicts_metric(audited):
    sweep = audited.results["strength_sweep"].assign(harm=1.0, harm_low=0.5, harm_high=1.5)
    page = replace(audited, results=audited.results | {"strength_sweep": sweep}).to_html()
    badges = re.findall(r'class="verdict (\S+)">(\w+)', page)
    assert (badges[0], badges[-1]) == (("good", "Shown"), ("bad", "Shown"))
    table = audited.results["portability"]
    beside = interp.plot_portability(table).axes[1]
    assert "log-probability" in beside.get_xlabel()
    assert beside.lines[0].get_xdata().tolist() == table["value_difference"].tolist()


def test_a_task_that_the_model_cant_do_is_said_first(model, right):
    impossible = replace(TASK, name="t\x1b[2J", test=[dv.Example(x, x) for x, _ in ROWS[:4]])
    steps = []
    with pytest.warns(UserWarning, match="can barely do this task") as said:
        found = interp.audit(
            model, right, impossible, others=OTHERS, on_step=lambda _: steps.append(len(said))
        )
    assert steps[:2] == [0, 1]
    assert repr(found).startswith("The model can barely")
    assert "\x1b" not in found.to_html()


def test_rows_of_one_class_get_no_verdict(model, right):
    same = replace(
        TASK, test=[dv.Example(f"{n} {ROWS[0].input}", ROWS[0].output) for n in range(9)]
    )
    with pytest.warns(UserWarning, match="The verdicts may say more about the model and the rows"):
        found = interp.audit(model, right, same, others=OTHERS)
    assert set(found.findings["verdict"][:6]) == {"not tested"}


def test_an_audit_says_what_it_cant_run(model, right):
    mixed = dv.intervention(model, "mlp", alpha=1) + right
    found = interp.audit(model, mixed, TASK, limit=2, others=OTHERS)
    assert set(found.skipped) == {"faithfulness", "placement", "attribution_map", "necessity"}
    assert found.findings["verdict"][1:3].tolist() == ["not tested"] * 2


def test_every_figure_draws_on_the_callers_axes(audited, right):
    plots = {
        "faithfulness": interp.plot_faithfulness,
        "necessity": interp.plot_necessity,
        "controls": interp.plot_controls,
        "portability": interp.plot_portability,
        "strength_sweep": interp.plot_strength,
        "stability": interp.plot_stability,
        "logit_lens": interp.plot_logit_lens,
        "attribution_map": interp.plot_map,
        "head_scores": lambda scores, ax: interp.plot_heads(scores, right, ax=ax),
    }
    for name, plot in plots.items():
        figure = Figure()
        axes = figure.subplots()
        assert plot(audited.results[name], ax=axes) is figure
        assert axes.has_data()
        assert axes.get_xlabel()
        assert axes.get_ylabel()
    assert [patch.get_center().round().tolist() for patch in axes.patches] == [[2, 1]]


def test_the_heads_of_each_kind_of_vector_are_drawn(model, audited, right):
    mtv = dv.baselines.multimodal_task_vector(model, right.shots, steps=2, samples=2)
    function_vector = dv.baselines.function_vector(model, right.shots, heads=2)
    for vector, count in [(mtv, int(mtv.mask.sum())), (function_vector, 2)]:
        axes = Figure().subplots()
        interp.plot_heads(audited.results["head_scores"], vector, ax=axes)
        assert len(axes.patches) == count > 0


def test_the_audit_command(model, right, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dyvec_tl.models.loading.load_model", lambda *_, **__: model)
    right.save("map")
    for name, task in {"<script>.csv": OTHERS[0], "red.csv": TASK}.items():
        rows = "".join(f"{x},{y}\n" for x, y in task.train + task.test)
        (tmp_path / name).write_text(f"input,output\n{rows}")
    options = ["--out", "page.html", "--limit", "6", "--others", "<script>.csv"]
    assert main(["audit", "map", "red.csv", *options]) == 0
    said, page = capsys.readouterr().out, (tmp_path / "page.html").read_text()
    assert "Shown: The vector beats zero-shot on the answer's log-probability." in said
    assert "&lt;script&gt;.csv" in page
    assert "<script" not in page
    assert [source[:22] for source in re.findall('src="(.*?)"', page)] == [
        "data:image/png;base64,"
    ] * 12

    (tmp_path / "link.html").symlink_to("red.csv")
    for out in ("link.html", "map", "missing/page.html"):
        assert main(["audit", "map", "red.csv", "--out", out]) == 2
    assert (tmp_path / "red.csv").read_text().endswith(rows)
    assert main(["map", "map", "--out", "map.svg", "--kind", "norms"]) == 0
    assert main(["map", "map", "--out", "map.svg", "--kind", "effects"]) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, v: interp.faithfulness(m, v, ROWS, sizes=[25]), "from 0 to 24"),
        (lambda m, v: interp.faithfulness(m, v, ROWS, sizes=[0.5]), "whole numbers"),
        (lambda m, v: interp.faithfulness(m, v, []), "no rows"),
        (lambda m, v: interp.faithfulness(m, v, replace(TASK, test=SHOTS)), "no test rows"),
        (lambda m, v: interp.necessity(m, v, ROWS, ["antonym"]), "one or more tasks"),
        (lambda m, v: interp.necessity(m, dv.intervention(m), ROWS), "few-shot prompts"),
        (lambda m, v: interp.controls(m, v, ROWS, draws=1), "2 or more"),
        (lambda m, v: interp.controls(m, v.mask, ROWS), "an intervention is needed"),
        (lambda m, v: interp.attribution_map(m, v + dv.intervention(m)), "no one mask"),
        (lambda m, v: interp.strength_sweep(m, v, ROWS, texts=["one"]), "two words"),
        (lambda m, v: interp.audit(m, v, TASK, limit=0), "1 or more"),
    ],
)
def test_bad_input_is_refused(model, right, call, message):
    with pytest.raises(ValueError, match=message):
        call(model, right)
