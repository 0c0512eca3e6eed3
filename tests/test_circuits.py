"""``interp.circuit`` as an instrument, on planted models whose right answer is known.

``python tests/test_circuits.py RUNS`` prints how often it is right. Each run has its own noise on
the model's weights, and its own shots and rows.
"""

import os
import sys
from dataclasses import replace

import planted
import pytest
import tiny
import torch
from conftest import assert_close
from planted import OTHERS, TASK, TASK_HEAD

import dyvec_tl as dv
import interp
from interp.analyses.positions import moved_to_unused
from interp.circuits import rivals, search
from interp.cli import main

RIVAL = OTHERS[0]


def find(seed, knows_task=False, **options):
    model = planted.able_model(seed, knows_task)
    return interp.circuit(model, TASK, **{"rival": RIVAL, "seed": seed} | options)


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
    assert "the task tan, 1 of the 24 heads decides" in found.finding
    assert found.finding.count("100% [78%, 100%]") == 4
    best = found.table.iloc[0]
    assert (best["name"], best["layer"], best["head"], len(found.table)) == ("L1H2", 1, 2, 24)
    assert min(best["score"], best["answer"]) > 0.9
    assert found.curve.set_index("size").loc[[0, 1, 24], "rival_accuracy"].tolist() == [0, 1, 1]


def test_nothing_is_chosen_on_test_rows(adapter, found):
    other = interp.circuit(adapter, replace(TASK, test=TASK.test[:7]), rival=RIVAL)
    assert torch.equal(other.probs, found.probs)
    assert other.curve.equals(found.curve)
    assert not set(found.shots) & set(TASK.sample(3))


def test_a_task_or_a_rival_that_the_model_cant_do_is_said_first(adapter):
    shifted = [dv.Example(a.input, b.output) for a, b in zip(TASK.test, TASK.train, strict=False)]
    found = interp.circuit(adapter, replace(TASK, test=shifted), rival=RIVAL)
    assert (found.heads, list(found.evidence["arm"])) == ([], ["ICL", "zero-shot"])
    assert "The model isn't shown to do this task" in found.to_html().replace("&#39;", "'")
    for refused in (
        lambda: found.masked_icl(adapter, TASK.train),
        lambda: interp.audit(adapter, found, TASK),
    ):
        with pytest.raises(dv.NotApplicableError, match="No circuit is claimed"):
            refused()
    found = interp.circuit(adapter, TASK, rival=str.upper)
    assert (found.heads, "Try another rival" in found.finding) == ([], True)


def test_heads_that_dont_hold_up_on_test_rows_are_not_claimed(monkeypatch):
    monkeypatch.setattr("interp.circuits.finding.rank_heads", lambda *_: planted.mask((2, 5)))
    monkeypatch.setattr("interp.circuits.finding.choose_size", lambda *_: (1, None))
    found = find(0)
    assert (found.heads, "aren't confirmed on test rows" in found.finding) == ([], True)


def test_a_rival_may_be_a_function_or_a_task_with_other_inputs(adapter):
    elsewhere = dv.Task("tan", RIVAL.test[:9], RIVAL.test[9:] + RIVAL.train[:5])
    for rival in (lambda text: "sky" + text[2:], elsewhere):
        found = interp.circuit(adapter, TASK, rival=rival)
        assert found.heads == ["L1H2"]
        assert dv.evaluate(adapter, found.masked_icl(adapter, TASK.train), TASK).accuracy == 1


def test_the_default_rival_differs_from_the_task_and_is_one_that_the_model_does(monkeypatch):
    rows = [dv.Example(f"w{n}, x, y{n}.", f"w{n}") for n in range(6)]

    def choose(good):
        def score(_, methods, asked):
            answers = [row.output if row.output[0] in good else "" for row in asked]
            return {"": [dv.Evaluation(list(asked), answers, None)]}

        monkeypatch.setattr(rivals.arms, "score", score)
        return rivals.choose_rival(None, rows[:3], rows[3:], dv.Template()).of(rows)[0].output

    assert [choose("wyt"), choose("wt")] == ["y0", "table"]
    flipped = rivals.given_rival("flipped", dv.Task("", [], [], tiny.LABELS))
    assert flipped.differs(dv.Shots(tiny.REVIEWS)) == 1


def test_the_ranking_equals_gradients_of_whole_logits_on_the_plain_path(model):
    rival, rows = [(x, "a") for x, _ in tiny.WORDS], dv.Shots([("cold", "hot"), ("a", "so small")])
    swap = dv.masked_icl(model, tiny.WORDS, [], rival=rival)
    asked = search.ScoredRows.asked(dv.adapt(model), rows, swap.question, [], True, backend="plain")
    backend = search.RowScorer(asked).backend

    def log_probs(gates):
        edits = search.EditBatch.of([swap.replace(mask=gates).edits], backend.adapter.device)
        return backend.predict(edits).logits.log_softmax(-1)

    icl, wanted = log_probs(torch.ones(3, 4)).detach(), torch.zeros(3, 4)
    for level in (1 / 8, 3 / 8, 5 / 8, 7 / 8):
        gates = torch.full((3, 4), level, requires_grad=True)
        wanted -= torch.autograd.grad((icl.exp() * (icl - log_probs(gates))).sum(), gates)[0]
    scores = search.rank_heads(dv.adapt(model), [search.Direction(swap, rows)])
    assert_close(scores, wanted / wanted.sum(), 1e-3)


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
        table = interp.decompose(adapter, heads, TASK.train[:4], TASK.test, [0, 1])
        assert (len(table.columns), table["accuracy"][:2].tolist()) == (10, [0, 1])
        assert interp.compare_heads(adapter, heads, [TASK_HEAD])["shared"][0] == 1
    audited = interp.audit(adapter, found, TASK).findings.set_index("test")["verdict"]
    assert audited[["gain", "positions", "necessity"]].tolist() == ["shown"] * 3
    assert interp.audit(adapter, ["L1H2"], TASK, limit=4).vector.rest == "rival"
    depths = interp.compare_depths({"found": found}, bins=2)
    assert depths["found"].tolist() == [0.5, 0.5]
    grid, curve = interp.plot_circuit(found).axes[:2]
    assert (grid.get_xlabel(), grid.get_title()) == ("head", "Outlined: L1H2")
    assert curve.lines[0].get_ydata().tolist() == found.curve["task_accuracy"].tolist()
    main_panel, _, key = interp.plot_map(interp.attribution_map(adapter, found, TASK.test)).axes
    assert (main_panel.get_xlabel(), key.get_ylabel()) == ("head", "fall in loss (nats)")


def test_necessity_isnt_shown_for_a_task_that_needs_no_demonstrations():
    model = planted.able_model(0, knows_task=True)
    swap = dv.masked_icl(model, TASK.train[:4], [TASK_HEAD], rival=RIVAL.train[:4])
    table = interp.necessity(model, swap, TASK.test).set_index("arm")["accuracy"]
    assert table[["intact", "chosen", "all", "no-demonstrations"]].tolist() == [1, 0, 0, 1]
    findings = interp.audit(model, swap, TASK).findings.set_index("test")
    assert findings["verdict"]["necessity"] == "not shown"


def test_controls_avoid_the_chosen_heads_even_in_a_full_layer():
    mask = planted.mask(*((1, head) for head in range(7)), (0, 0))
    moved = moved_to_unused(mask, torch.Generator().manual_seed(0))
    assert (int(moved.sum()), int((moved * mask).sum()), int(moved[1].sum())) == (8, 0, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rival": TASK}, "own answers"),
        ({"rival": "second word"}, "'first word', 'last word'"),
        ({"rival": "flipped"}, "open answers"),
        ({"rival": lambda _: ""}, "empty output"),
        ({"shots": 8}, "10 training rows, but a circuit with 8 shots needs 24"),
    ],
)
def test_what_cant_be_searched_is_refused(adapter, options, message):
    with pytest.raises(ValueError, match=message):
        interp.circuit(adapter, TASK, **options)


def test_the_command_and_a_study(adapter, found, tmp_path, monkeypatch, capsys):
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
    assert main([*command, "page.html"]) == 0
    assert "decides which task the model does: L1H2" in capsys.readouterr().out
    assert "L1H2" in (tmp_path / "page.html").read_text()

    rival = rivals.given_rival(RIVAL, TASK)
    monkeypatch.setattr("interp.circuits.finding.choose_rival", lambda *_: rival)
    arms = {"heads": {"circuit": True}, "icl": {"baseline": "icl"}}
    study = interp.Study(
        name="s", arms=arms, models=["model"], tasks=["red"], shots=[2, 3], seeds=1
    )
    heads = interp.run_study(study, "study").heads()
    assert heads[["shots", "name"]].to_numpy().tolist() == [[2, "L1H2"], [3, "L1H2"]]


@pytest.mark.real
def test_a_few_of_gpt2s_heads_decide_the_past_tense(gpt2):
    found = interp.circuit(gpt2, dv.load_task("demo-past-tense"), limit=20)
    assert {"L8H6", "L5H1"} <= set(found.heads[:4])
    assert len(found.heads) <= 15
    accuracies = found.evidence.set_index("arm")["task_accuracy"]
    assert accuracies["other heads"] <= 0.15 < accuracies["ICL"] - 0.2 <= accuracies["chosen heads"]


if __name__ == "__main__":
    os.environ["DYVEC_STORE"], seeds = "off", range(2000, 2000 + int(sys.argv[1]))
    right = sum(find(seed).heads == ["L1H2"] for seed in seeds)
    print(f"It finds exactly the planted head in {right} of {len(seeds)} runs.")
    claims = sum(bool(find(seed, knows_task=True).heads) for seed in seeds)
    print(f"It claims a circuit in {claims} of {len(seeds)} runs that need no demonstrations.")
