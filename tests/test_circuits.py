"""``interp.circuit`` as an instrument, on planted models whose right answer is known.

``python tests/test_circuits.py RUNS`` prints how often it is right. Each run has its own noise on
the model's weights, and its own shots and rows.
"""

import os
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import planted
import pytest
import tiny
import torch
from conftest import assert_close, random_masks
from planted import OTHERS, TASK, TASK_HEAD
from reference import Reference

import dyvec_tl as dv
import interp
from dyvec_tl.edits.batch import EditBatch
from dyvec_tl.engine.scoring import RowScorer, ScoredRows
from dyvec_tl.evaluation.ability import shortcoming
from interp.circuits import evidence, rivals, search, verdict
from interp.circuits.evidence import Arm, Share
from interp.circuits.rows import Draw, Split, with_test_rows
from interp.circuits.trial import Trial, opening_heads
from interp.circuits.writers import Rewriting
from interp.cli import main

RIVAL = OTHERS[0]
INPUTS = [row.input for row in (*TASK.train, *TASK.test)]
RED, TAN = dv.Template(instruction="Like reda"), dv.Template(instruction="Be just like tana")


def find(seed, knows_task=False, **options):
    model = planted.able_model(seed, knows_task)
    return interp.circuit(model, TASK, **{"rival": RIVAL, "seed": seed} | options)


def find_for_instructions(seed, are_followed=True):
    """The planted head reads an output in an instruction too, and nothing else there."""
    how = {"template": RED, "rival": TAN if are_followed else dv.Template(instruction="Be redb")}
    return interp.circuit(planted.able_model(seed), INPUTS, seed=seed, **how)


def find_writers(seed, has_writer=True):
    """With a writer, MLP0 works out each demonstration's task. Otherwise the tokens hold it."""
    model = planted.noisy_model(seed, checks_labels=has_writer, noise=0.2)
    return interp.circuit(model, TASK, rival=RIVAL, seed=seed, writers=True)


def writers_of(found):
    return found.writers.loc[found.writers["chosen"], "name"].tolist()


def written_by(found, name):
    return found.table.set_index("name")["writes"][name]


@pytest.fixture(scope="module")
def adapter():
    return planted.able_model(0)


@pytest.fixture(scope="module")
def found():
    return find(0)


@pytest.mark.parametrize("seed", range(1, 4))
def test_the_planted_head_is_found(seed):
    assert find(seed).heads == ["L1H2"]


@pytest.mark.parametrize("seed", range(3))
def test_a_task_that_needs_no_demonstrations_has_no_circuit(seed):
    found = find(seed, knows_task=True)
    assert found.heads == []
    assert found.finding.startswith("No circuit is claimed. The task isn't shown to need")


def test_the_evidence_and_the_sentence(found):
    table = found.evidence.set_index("arm")
    working = table.index[(table["task_accuracy"] > 0.9) & (table["rival_accuracy"] > 0.9)]
    assert list(working) == ["ICL", "chosen heads", "answer tokens only"]
    assert table.drop(working)[["task_high", "rival_high"]].max(axis=None) < 0.4
    shares = table[["task_recovered", "rival_recovered"]]
    assert shares.loc[working].min(axis=None) > 0.99
    assert shares.loc[["no heads", "next heads", "other heads"]].abs().max(axis=None) < 0.05
    assert found.finding.startswith("1 of the 24 heads decides whether")
    assert found.finding.endswith("follows red or its rival, the task tan: L1H2.")
    line = next(line for line in repr(found).splitlines() if "1 head of the circuit" in line)
    assert line.split()[-5:] == ["100%"] * 4 + ["14"]
    best = found.table.iloc[0]
    assert (best["name"], best["layer"], best["head"], len(found.table)) == ("L1H2", 1, 2, 24)
    assert min(best["score"], best["answer"], best["alone"]) > 0.9 > 0.01 > abs(best["without"])
    assert {token[:4] for token in best["writes"]} == {" red"}
    assert found.curve.set_index("size").loc[[0, 1, 24], "rival_accuracy"].tolist() == [0, 1, 1]
    for text, *answers in found.answers.to_numpy():
        assert answers == [f"red{text[2]}"] + [f"red{text[2]}", f"tan{text[2]}"] * 2


def test_two_instructions_need_no_labels():
    found = find_for_instructions(0)
    assert (found.heads, found.rival) == (["L1H2"], "“Be just like tana”")
    table = found.evidence.set_index("arm")
    assert table["task_accuracy"].isna().all()
    assert table.loc["chosen heads", ["task_recovered_low", "rival_recovered_low"]].min() > 0.95
    assert found.table["instruction"][0] > 0.9
    for text, *answers in found.answers.to_numpy():
        assert answers == [f"red{text[2]}", f"tan{text[2]}"] * 2
    model = planted.able_model(0)
    assert found.masked_icl(model).predict(model, ["ink"]) == ["redk"]

    labelled = interp.circuit(model, TASK, shots=0, template=RED, rival=TAN).evidence
    assert labelled.set_index("arm")["task_accuracy"][["chosen heads", "no heads"]].tolist() == [
        1,
        0,
    ]


def test_instructions_that_give_the_same_answers_have_no_circuit():
    found = find_for_instructions(0, are_followed=False)
    assert (found.heads, list(found.evidence["arm"])) == ([], ["ICL", "no heads"])
    assert "much the same answers" in found.finding


def test_closing_half_of_the_gap_without_changing_an_answer_is_no_circuit():
    made = planted.model()
    with torch.no_grad():  # Two heads share the task's head's work, 3 to 7.
        attention = made.transformer.h[1].attn
        for weight in (attention.c_attn.weight, attention.c_attn.bias):
            by_head = weight.unflatten(-1, (3, planted.HEADS, -1))
            by_head[..., 3, :] = by_head[..., 2, :]
        outputs = attention.c_proj.weight.unflatten(0, (planted.HEADS, -1))
        outputs[2], outputs[3] = 0.3 * outputs[2], 0.7 * outputs[2]
    how = {"template": RED, "rival": dv.Template(instruction="Like tana")}
    weak, strong = (
        interp.circuit(made, INPUTS, heads=[name], tokenizer=planted.tokenizer(), **how)
        for name in ("L1H2", "L1H3")
    )
    assert weak.evidence.set_index("arm")["task_recovered"]["chosen heads"] > 0.5
    assert (weak.heads, strong.heads) == ([], ["L1H3"])
    assert "only 0% of the rows go the task's way" in weak.finding


def test_answers_that_open_alike_are_followed_to_where_they_part(model, monkeypatch):
    def generate(trial, side, setting, texts, limit):
        return [((40,) * 8 + (41 + side,) * 20)[:limit]] * len(texts)

    monkeypatch.setattr(Trial, "generate", generate)
    swap = dv.masked_icl(model, [], [], template=RED, rival=TAN)
    trial = Trial(dv.adapt(model), swap, [{"a": ""}] * 2)
    assert [len(own[0].divergences) for own in trial.own] == [14, 14]
    with pytest.raises(dv.NotApplicableError, match="context holds"):
        Trial(dv.adapt(model), swap, [{"a " * 230: ""}] * 2)


def test_neither_side_is_tested_on_inputs_that_the_other_has_seen(adapter):
    elsewhere = dv.Task("tan", RIVAL.test[:9], RIVAL.test[9:] + RIVAL.train[:5])
    found = interp.circuit(adapter, TASK, rival=elsewhere)
    assert (found.heads, found.evidence["rows"].max()) == (["L1H2"], 5)
    assert dv.evaluate(adapter, found, TASK).rows == TASK.test[9:]


def test_the_first_test_rows_are_a_fair_sample():
    test = [dv.Example(f"{label} {n}", label) for label in tiny.LABELS for n in range(30)]
    task = dv.Task("sorted", [], test, tiny.LABELS)
    ordered = with_test_rows(Split([], Draw((), ())), task, [], 50, 0).testing.rows
    counts = [sum(row.output == "positive" for row in ordered[:n]) for n in (4, 16, 50)]
    assert counts == [2, 8, 25]


@pytest.mark.parametrize(
    ("right", "unprompted", "rows", "cause"),
    [
        (4, 1, 30, "weak ICL"),
        (3, 0, 3, "too few rows"),
        (4, 0, 12, "too few rows"),
        (0, 0, 2, "too few rows"),
        (25, 22, 30, "strong zero-shot"),
        (25, 2, 30, None),
    ],
)
def test_each_cause_of_no_circuit_is_told_apart(right, unprompted, rows, cause):
    asked = [dv.Example(f"q{n}", f"a{n}") for n in range(rows)]
    icl, zero_shot = (
        dv.Evaluation(asked, [row.output * (n < count) for n, row in enumerate(asked)], None)
        for count in (right, unprompted)
    )
    assert getattr(shortcoming(icl, zero_shot), "cause", None) == cause


def test_given_heads_are_tested_with_no_search(adapter, found):
    given = find(0, heads=[(2, 5), "L1H2"])
    assert (given.heads, given.probs, len(given.curve)) == (["L2H5", "L1H2"], None, 0)
    assert given.table["alone"][:2].round(1).tolist() == [0, 1]
    assert given.table["without"][:2].round(1).tolist() == [1, 0]
    assert written_by(given, "L2H5") == []
    wrong = find(0, heads=["L2H5"])
    assert (wrong.heads, "isn't confirmed on test rows" in wrong.finding) == ([], True)
    assert wrong.table["tested"].tolist() == [True] + [False] * 23
    assert "4 heads at random" in repr(find(0, heads=found.table["name"][:20].tolist()))
    other = interp.circuit(adapter, INPUTS, template=RED, rival=TAN, heads=found)
    assert other.heads == ["L1H2"]
    assert not set(other.answers["input"]) & {row.input for row in TASK.train}


def test_the_planted_writer_is_found_and_its_reader_reads_it():
    found = find_writers(0)
    assert (found.heads, writers_of(found), len(found.writers)) == (["L1H2"], ["MLP0"], 27)
    assert found.writers_finding == (
        "1 of the 27 heads and MLPs writes most of the task: MLP0. Written into the rival's "
        "prompt, that closes 100% of the gap and gets 100% of the rows right, against 100% with "
        "the task's own prompt. The circuit's heads read what is written."
    )
    table = found.evidence.set_index("arm")[["task_accuracy", "rival_accuracy"]].mean(axis=1)
    arms = ["chosen writers", "other components"]
    arms += [f"writers, read by the {whose} heads" for whose in ("chosen", "other")]
    assert table[arms].tolist() == [1, 0, 1, 0]
    exchanged = found.evidence.replace({"arm": {arms[2]: arms[3], arms[3]: arms[2]}})
    assert "aren't shown" in verdict.describe_writers(exchanged, ["MLP0"], 27)


@pytest.mark.parametrize(("right", "are_claimed"), [(19, False), (21, True)])
def test_writers_that_close_the_gap_must_also_give_half_of_the_answers(right, are_claimed):
    asked = [dv.Example(f"q{n}", f"a{n}") for n in range(40)]

    def arms(share, count):
        answers = [row.output * (n < count) for n, row in enumerate(asked)]
        return [Arm(Share(share, share, share), dv.Evaluation(asked, answers, None), 40, 1)] * 2

    evidence = {"ICL": arms(1, 40), "chosen writers": arms(0.9, right)}
    evidence |= dict.fromkeys(["no heads", "other components"], arms(0, 0))
    reason = verdict.why_no_writers(evidence, 3)
    assert reason is None if are_claimed else "less than half way from 0% to 100%" in reason


def test_no_writers_are_claimed_where_the_tokens_themselves_hold_the_task():
    found = find_writers(0, has_writer=False)
    assert (found.heads, writers_of(found)) == (["L1H2"], [])
    assert "mean outputs aren't shown to carry the task" in found.writers_finding


ROWS = [("cold", "hot"), ("a", "so small"), ("wet", "dry")]
LONGER = [(text, f"{text} again") for text, _ in tiny.WORDS]


def tiny_trial(model):
    swap = dv.masked_icl(model, tiny.WORDS, [], rival=LONGER)
    return Trial(dv.adapt(model), swap, [dict(ROWS), {x: f"{x} again" for x, _ in ROWS}], True)


def plain_divergences(reference, trial, side, logits_on):
    """Each row's divergence from the model's own ICL, along the side's answer."""
    found = []
    for text, output in trial.rows[side].items():
        answer = reference.answer_tokens(text, output + "\n")
        whole = reference.logits(reference.encode(text, trial.shots[side]) + answer[:-1])
        own = logits_on(reference.encode(text)[1:] + answer[:-1])
        whole, own = (logits[-len(answer) :].log_softmax(-1) for logits in (whole, own))
        found.append((whole.exp() * (whole - own)).sum())
    return torch.stack(found).detach()


def divergences(outcome):
    return torch.tensor([sum(row.divergences) for row in outcome])


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gpt_neox"])
def test_each_arm_equals_plain_attention_and_plain_hooks(build, architecture):
    reference = Reference(tiny.hugging_face(architecture), tiny.tokenizer())
    trial, gates = tiny_trial(build(architecture)), random_masks(3, 5)
    masks = torch.zeros(3, 3, 4)
    masks[0, 1:, 0] = masks[1, 2, 1] = 1
    for side in (0, 1):
        own, other = trial.shots[side], trial.shots[1 - side]

        def wanted(run, *more, side=side, own=own, other=other):
            return plain_divergences(
                reference, trial, side, lambda tail: run(own, other, tail, *more)
            )

        outcomes = trial.measure(side, opening_heads(trial, side, masks))
        for mask, outcome in zip(masks, outcomes, strict=True):
            assert_close(divergences(outcome), wanted(reference.swapped_logits, mask), 2e-3)
        assert_close(divergences(trial.other[side]), divergences(outcomes[2]), 1e-3)
        (outcome,) = trial.measure(side, Rewriting()(trial, side, gates[None]))
        assert_close(divergences(outcome), wanted(reference.rewritten_logits, gates), 2e-3)


def test_a_roles_arm_is_that_swap_in_both_directions(model, monkeypatch):
    trial, mask, outcomes = tiny_trial(model), random_masks(3, 4, seed=1), []
    found, measure = evidence.Evidence(trial), trial.measure
    monkeypatch.setattr(
        trial, "measure", lambda *a, **k: outcomes.extend(measure(*a, **k)) or outcomes[-1:]
    )
    found.add_roles(mask)
    for side in (0, 1):
        how = {"rival": trial.shots[1 - side], "roles": ["input"]}
        swap = dv.masked_icl(model, trial.shots[side], mask, **how)
        losses = dv.Scorer(model, trial.examples(side), whole_answers=True)([swap])[0]
        assert_close(torch.tensor([-row.log_prob for row in outcomes[side]]), losses, 1e-3)


def test_a_role_doesnt_score_0_because_the_model_fails_to_stop(adapter, monkeypatch):
    measure = Trial.measure

    def rambling(trial, side, settings, *more, **options):
        outcomes, masking = measure(trial, side, settings, *more, **options), settings[0][0].masking
        if not (masking and masking.roles):
            return outcomes
        return [
            [
                row._replace(
                    prediction=f"{row.prediction}, and", divergences=[row.divergences[0], 99]
                )
                for row in one
            ]
            for one in outcomes
        ]

    monkeypatch.setattr(Trial, "measure", rambling)
    arm = find(0, heads=["L1H2"]).evidence.set_index("arm").loc["answer tokens only"]
    assert min(arm["task_accuracy"], arm["task_recovered"]) > 0.99


def test_answers_are_those_of_evaluate_even_off_the_targets_tokens(model):
    swap = dv.masked_icl(model, tiny.WORDS, random_masks(3, 4, seed=1), rival=LONGER)
    inputs = [f"{first} {second}" for first in "abcd" for second in "efgh"]
    rows = [row for row in zip(inputs, swap.predict(model, inputs), strict=True) if row[1]]
    rows = [(text, output if n % 2 else f"{output} no") for n, (text, output) in enumerate(rows)]
    trial = Trial(dv.adapt(model), swap, [dict(rows), dict(ROWS)], True)
    (outcome,) = trial.measure(0, opening_heads(trial, 0, swap.mask[None]), decodes=True)
    wanted = dv.evaluate_each(model, {"": swap}, rows, stop_when_wrong=True)[""]
    assert [row.prediction for row in outcome] == wanted.predictions
    assert max(map(len, wanted.predictions)) > 8


def test_the_interval_of_a_share_covers_the_truth():
    generator, covered = np.random.default_rng(0), 0
    for _ in range(400):
        whole = generator.gamma(3, 1, 20)
        share = evidence.recovered(list(whole * generator.gamma(2, 0.05, 20)), list(whole))
        covered += share.low <= 0.9 <= share.high < 1
    assert 0.9 <= covered / 400 <= 0.99


def test_heads_that_add_nothing_are_dropped(adapter):
    rows = [dict(task.train[3:]) for task in (TASK, RIVAL)]
    swap = dv.masked_icl(adapter, TASK.train[:3], [], rival=RIVAL.train[:3])
    sizing = search.Sizing([Trial(adapter, swap, rows)], search.HEADS)
    scores = 0.05 * planted.mask((0, 3), (2, 1), (2, 5), (1, 7)) + 0.01 * planted.mask(TASK_HEAD)
    assert (enough := sizing.choose(scores)).sum() == 5
    assert torch.equal(sizing.pruned(enough, scores), planted.mask(TASK_HEAD))


def test_a_file_keeps_the_whole_circuit(adapter, tmp_path):
    path = tmp_path / "c.safetensors"
    found = find(0, rival=lambda text: "sky" + text[2:], writers=True)
    found.save(path)
    loaded = interp.load_circuit(path)
    for name in ("evidence", "curve", "table", "answers", "writers"):
        assert getattr(loaded, name).equals(getattr(found, name))
    assert (loaded.to_html(), repr(loaded), loaded.swap) == (
        found.to_html(),
        repr(found),
        found.swap,
    )
    assert loaded.masked_icl(adapter, TASK.train) == found.masked_icl(adapter, TASK.train)
    assert (loaded.origin, loaded.probs.tolist()) == (found.origin, found.probs.tolist())
    assert dv.evaluate(adapter, loaded, TASK).accuracy == 1
    loaded.save(path)
    with pytest.raises(ValueError, match="its file has no answer for 'new'"):
        interp.load_circuit(path).masked_icl(adapter, [("new", "reda"), ("ina", "reda")])
    with pytest.raises(ValueError, match=r"End it with \.safetensors"):
        found.save(tmp_path / "c.json")
    with pytest.raises(ValueError, match=r"is a circuit, not .* interp\.load_circuit"):
        dv.load_vector(path)
    path.write_bytes(path.read_bytes()[:-4] + b"1234")
    with pytest.raises(ValueError, match="damaged"):
        interp.load_circuit(path)


def test_format_version_1_opens_whole():
    stored = interp.load_circuit(tiny.FIXTURES / "circuit-v1.safetensors")
    assert (stored.heads, writers_of(stored), stored.rival) == (["L1H2"], ["MLP0"], "the task tan")
    assert (len(stored.evidence), len(stored.answers), len(stored.shots)) == (14, 4, 3)
    assert "L1H2" in stored.to_html()


def test_nothing_is_chosen_on_test_rows(adapter, found):
    other = interp.circuit(adapter, replace(TASK, test=TASK.test[:7]), rival=RIVAL)
    assert torch.equal(other.probs, found.probs)
    assert other.curve.equals(found.curve)
    assert not set(found.shots) & set(TASK.sample(3))


def test_a_task_or_a_rival_that_the_model_cant_do_is_said_first(adapter):
    shifted = [dv.Example(a.input, b.output) for a, b in zip(TASK.test, TASK.train, strict=False)]
    found = interp.circuit(adapter, replace(TASK, test=shifted), rival=RIVAL)
    assert (found.heads, list(found.evidence["arm"])) == ([], ["ICL", "no heads", "zero-shot"])
    assert "The model can barely do this task" in found.finding
    assert found.table[["input", "answer", "format", "opening", "query"]].sum(axis=1).min() > 0.999
    assert "too few test rows" in find(0, limit=3).finding
    for refused in (
        lambda: found.masked_icl(adapter, TASK.train),
        lambda: interp.audit(adapter, found, TASK),
    ):
        with pytest.raises(dv.NotApplicableError, match="No circuit is claimed"):
            refused()
    found = interp.circuit(adapter, TASK, rival=str.upper)
    assert (found.heads, "Try another rival" in found.finding) == ([], True)


def test_heads_that_dont_hold_up_on_test_rows_are_not_claimed(monkeypatch):
    monkeypatch.setattr(
        search.Sizing, "_is_enough", lambda sizing, gates: sizing._try([gates]) or 1
    )
    monkeypatch.setattr("interp.circuits.finding.rank_heads", lambda *_: planted.mask((2, 5)))
    found = find(0)
    assert (found.heads, "isn't confirmed on test rows" in found.finding) == ([], True)


def test_a_rival_may_be_a_function(adapter):
    found = interp.circuit(adapter, TASK, rival=lambda text: "sky" + text[2:])
    assert found.heads == ["L1H2"]
    assert dv.evaluate(adapter, found.masked_icl(adapter, TASK.train), TASK).accuracy == 1


def test_the_default_rival_differs_from_the_task_and_is_one_that_the_model_does(monkeypatch):
    rows = [dv.Example(f"w{n}, x, y{n}.", f"w{n}") for n in range(6)]

    def choose(good):
        def evaluate_each(_, methods, asked, **options):
            answers = [row.output if row.output[0] in good else "" for row in asked]
            return dict.fromkeys(methods, dv.Evaluation(list(asked), answers, None))

        monkeypatch.setattr(dv, "evaluate_each", evaluate_each)
        return rivals.choose_rival(None, rows[:3], rows[3:], dv.Template()).of(rows)[0].output

    assert [choose("wyt"), choose("wt")] == ["y0", "table"]
    flipped = rivals.given_rival("flipped", dv.Task("", [], [], tiny.LABELS))
    assert flipped.differs(dv.Shots(tiny.REVIEWS)) == 1


def test_the_ranking_equals_gradients_of_whole_logits_on_the_plain_path(model):
    trial, adapter = tiny_trial(model), dv.adapt(model)
    wanted = torch.zeros(3, 4)
    for side in (0, 1):
        swap = dv.masked_icl(model, trial.shots[side], [], rival=trial.shots[1 - side])
        rows = dv.Shots(trial.examples(side))
        asked = ScoredRows.asked(adapter, rows, swap.question, [], True, backend="plain")

        def log_probs(gates, backend=RowScorer(asked).backend):  # noqa: B008
            edits = EditBatch.of_readers(gates[None].to(adapter.device))
            return backend.predict(edits).logits.log_softmax(-1)

        icl, none = (log_probs(torch.full((3, 4), gate)).detach() for gate in (1.0, 0.0))
        for level in (1 / 6, 3 / 6, 5 / 6):
            gates = torch.full((3, 4), level, requires_grad=True)
            share = (icl.exp() * (icl - log_probs(gates))).sum() / (icl.exp() * (icl - none)).sum()
            wanted -= torch.autograd.grad(share, gates)[0]
    assert_close(search.rank_heads([trial]), wanted / wanted.sum(), 1e-3)


def test_influence_is_what_deleting_a_demonstration_loses(model, reference):
    shots, rows = tiny.WORDS, [("cold", "hot"), ("a", "quite small")]

    def log_prob(shown, query, output):
        answer = reference.answer_tokens(query, output + "\n")
        return float(reference.log_prob(reference.encode(query, shown), answer).detach())

    table = interp.influence(model, shots, rows)
    assert len(table) == len(rows) * len(shots)
    for row, n, effect in table.itertuples(index=False):
        wanted = log_prob(shots, *rows[row]) - log_prob([*shots[:n], *shots[n + 1 :]], *rows[row])
        assert effect == pytest.approx(wanted, abs=1e-3)


def test_the_analyses_take_a_circuit_or_heads_by_name(adapter, found):
    for heads in (found, ["L1H2"]):
        assert interp.compare_heads(adapter, heads, [TASK_HEAD])["shared"][0] == 1
    audited = interp.audit(adapter, found, TASK).findings.set_index("test")["verdict"]
    assert audited[["gain", "positions", "necessity"]].tolist() == ["shown"] * 3
    depths = interp.compare_depths({"found": found}, bins=2)
    assert depths["found"].tolist() == [0.5, 0.5]
    assert interp.plot_circuit(found).axes[0].get_xlabel() == "head"


def test_necessity_isnt_shown_for_a_task_that_needs_no_demonstrations():
    model = planted.able_model(0, knows_task=True)
    swap = dv.masked_icl(model, TASK.train[:4], [TASK_HEAD], rival=RIVAL.train[:4])
    table = interp.necessity(model, swap, TASK.test).set_index("arm")["accuracy"]
    assert table[["intact", "chosen", "all", "no-demonstrations"]].tolist() == [1, 0, 0, 1]
    findings = interp.audit(model, swap, TASK).findings.set_index("test")
    assert findings["verdict"]["necessity"] == "not shown"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rival": TASK}, "own answers"),
        ({"rival": "second word"}, "'first word', 'last word'"),
        ({"rival": "flipped"}, "open answers"),
        ({"rival": lambda _: ""}, "empty output"),
        ({"rival": lambda text: f"tana\n{text}"}, "rival's rows .* newline"),
        ({"rival": dv.Template()}, "own template"),
        ({"shots": 0}, "template of its own"),
        ({"seed": None}, "seed=None must be a whole number"),
        ({"template": "{input}: {output}"}, "must be a Template"),
        ({"heads": []}, "lists no heads"),
        ({"task": INPUTS}, "Plain inputs have no answers"),
        ({"task": INPUTS[:3] * 4, "rival": TAN}, "3 different inputs"),
        ({"task": "red"}, "a list of inputs"),
        ({"shots": 8}, "10 training rows, but a circuit with 8 shots needs 24"),
    ],
)
def test_what_cant_be_searched_is_refused(adapter, options, message):
    with pytest.raises(ValueError, match=message):
        interp.circuit(adapter, **{"task": TASK} | options)


def test_the_command(adapter, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for task in (TASK, RIVAL):
        (tmp_path / task.name).mkdir()
        for split in ("train", "test"):
            lines = ["input,output", *map(",".join, getattr(task, split))]
            (tmp_path / task.name / f"{split}.csv").write_text("\n".join(lines))
    adapter.model.save_pretrained("model")
    planted.tokenizer().save_pretrained("model")
    command = ["circuit", "red", "--model", "model", "--rival-task", "tan", "--out"]
    assert main([*command, "missing/page.html"]) == 2
    assert main([*command, "page.txt"]) == 2
    assert main([*command, "page.html", "--out", "c.safetensors"]) == 0
    assert "the task tan: L1H2." in capsys.readouterr().out
    assert "L1H2" in (tmp_path / "page.html").read_text()

    (tmp_path / "inputs.txt").write_text("\n".join(INPUTS))
    command = ["circuit", "inputs.txt", "--inputs", "--model", "model", "--heads", "c.safetensors"]
    command += ["--instruction", RED.instruction, "--rival-instruction", TAN.instruction, "--out"]
    assert main([*command, "c.safetensors"]) == 2
    assert main([*command, "page.html"]) == 0
    assert "“Like reda” or its rival, “Be just like tana”: L1H2." in capsys.readouterr().out


@pytest.mark.real
def test_a_few_of_gpt2s_heads_decide_the_past_tense(gpt2):
    found = interp.circuit(gpt2, dv.load_task("demo-past-tense"), limit=20)
    assert {"L8H6", "L5H1"} <= set(found.heads[:4])
    assert len(found.heads) <= 10
    assert written_by(found, "L8H6")[0].endswith("ed")
    accuracies = found.evidence.set_index("arm")["task_accuracy"]
    assert accuracies["other heads"] <= 0.15 < accuracies["ICL"] - 0.2 <= accuracies["chosen heads"]


if __name__ == "__main__":
    os.environ["DYVEC_STORE"], seeds = "off", range(2000, 2000 + int(sys.argv[1]))
    counts = Counter()
    for seed in seeds:
        found, wrote = find(seed, heads=["L1H2", "L2H5"]), find_writers(seed)
        outcomes = {
            "The planted head is found": find(seed).heads == ["L1H2"],
            "It is found for two instructions": find_for_instructions(seed).heads == ["L1H2"],
            "It is confirmed when it is given": "L1H2" in found.heads,
            "It writes the task's tokens": {x[:4] for x in written_by(found, "L1H2")} == {" red"},
            "The planted writer is found": writers_of(wrote) == ["MLP0"],
            "The head is shown to read it": bool(verdict.heads_read_writers(wrote.evidence)),
            "False: a task that needs no demonstrations": bool(find(seed, knows_task=True).heads),
            "False: instructions that agree": bool(find_for_instructions(seed, False).heads),
            "False: another head is confirmed": bool(find(seed, heads=["L2H5"]).heads),
            "False: another head writes tokens": bool(written_by(found, "L2H5")),
            "False: writers where there are none": bool(writers_of(find_writers(seed, False))),
        }
        counts.update(outcomes)
    for claim, count in counts.items():
        print(f"{claim}: {int(count)} of {len(seeds)} runs")
