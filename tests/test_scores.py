"""Scores beyond an exact match, long answers, the instruction baseline and contrastive steering."""

import json
from functools import partial

import pytest
import tiny
import torch
from conftest import assert_close
from reference import edit_of
from scipy import stats

import dyvec_tl as dv
import interp
from dyvec_tl.cli import main
from dyvec_tl.engine import answering
from dyvec_tl.evaluation.scores import json_equality, token_f1

ROWS = [("a", "quite small"), ("a much longer input", "up"), ("cold", "very hot")]
PAIRS = [("The soup", "was rich", "was dull"), ("I", "love it", "hate all of them")]


class Says:
    template, labels = dv.Template(), None

    def __init__(self, *texts):
        self.texts = texts

    def answer(self, model, inputs, max_new_tokens):
        return list(map(dv.Answer, self.texts))


@torch.no_grad()
def test_the_probability_scores_equal_the_reference(model, reference, vector):
    names = ["log-prob", "kl", "logit-difference"]
    found = dv.evaluate(model, vector, ROWS, score=names).scores
    for n, (text, output) in enumerate(ROWS):
        answer, prompt = reference.answer_tokens(text, output + "\n"), reference.encode(text)
        ours = reference.logits(prompt + answer[:-1], edit_of(vector), [len(prompt) - 1])
        icl = reference.logits(reference.encode(text, tiny.WORDS) + answer[:-1])
        ours, icl = (logits[-len(answer) :].log_softmax(-1) for logits in (ours, icl))
        assert found["log-prob"][n] == pytest.approx(
            float(ours[range(len(answer)), answer].sum()), abs=1e-3
        )
        assert found["kl"][n] == pytest.approx(float((icl.exp() * (icl - ours)).sum()), abs=1e-3)
    others = ours[0].index_fill(0, torch.tensor(answer[0]), -torch.inf)
    assert found["logit-difference"][-1] == pytest.approx(
        float(ours[0, answer[0]] - others.max()), abs=1e-3
    )


def test_the_logit_difference_is_the_right_label_against_the_best_other(
    model, reference, classifier
):
    rows = [("Fine", "positive"), ("Awful", "negative")]
    found = dv.evaluate_each(model, {"": classifier}, rows, score=["logit-difference", "log-prob"])[
        ""
    ]
    (no, yes), (bad, good) = (
        reference.label_scores(x, tiny.LABELS, edit_of(classifier)).tolist() for x, _ in rows
    )
    assert found.scores["logit-difference"] == pytest.approx([yes - no, bad - good], abs=1e-3)
    assert found.scores["log-prob"] == pytest.approx([yes, bad], abs=1e-3)


@pytest.mark.parametrize(
    ("stop", "shown", "backend"),
    [
        (False, 0, "cached"),
        (True, 0, None),
        (True, 4, None),
        (True, 4, "cached"),
        (True, 0, "plain"),
    ],
)
def test_running_the_right_answer_changes_no_prediction(
    model, vector, stop, shown, backend, monkeypatch
):
    monkeypatch.setattr(answering, "Engine", partial(answering.Engine, backend=backend))
    vector = dv.Prompted(vector.template, None, tuple(tiny.WORDS[:shown]), vector)
    texts = [f"row {n}" for n in range(4 if backend == "plain" else 12)]
    said = vector.predict(model, texts)
    rows = [
        (x, (y if n % 2 else y[:3] + "q") or "q")
        for n, (x, y) in enumerate(zip(texts, said, strict=True))
    ]
    plain, forced = (
        dv.evaluate_each(model, {"": vector}, rows, stop_when_wrong=stop, score=score)[""]
        for score in (None, "log-prob")
    )
    assert forced.predictions == plain.predictions
    assert 0 < plain.accuracy < 1


@pytest.mark.parametrize(
    ("score", "prediction", "output", "wanted"),
    [
        (token_f1, "The cat, sat", "the cat sat down", 0.8),
        (token_f1, "b b b", "b c", 0.4),
        (token_f1, "", "a", 0),
        (token_f1, "你好", "你们好", 0.8),
        (json_equality, '{"b":[1.0],\n"a":"x"}', '{"a": "x", "b": [1]}', 1),
        (json_equality, "```json\n[1]\n```", "[1]", 1),
        (json_equality, '{"a": true}', '{"a": 1}', 0),
        (json_equality, "{", "{}", 0),
    ],
)
def test_scores_of_text(score, prediction, output, wanted):
    assert score(prediction, output) == pytest.approx(wanted)


def test_a_score_has_a_paired_interval(model):
    rows = [(str(n), "e b c d") for n in range(4)]
    methods = {"x": Says("e b c d", "e b", "e b c", "z"), "y": Says("e b", "e", "z", "z")}
    x, y = dv.evaluate_each(model, methods, rows, score="token-f1").values()
    wanted = stats.ttest_rel([1, 2 / 3, 6 / 7, 0], [2 / 3, 0.4, 0, 0])
    assert x.minus(y).interval == pytest.approx(tuple(wanted.confidence_interval()))
    assert x.minus(y).p_value == pytest.approx(wanted.pvalue)
    assert (x.accuracy, x.by("accuracy").minus(y.by("accuracy")).value) == (0.25, 0.25)
    assert dv.evaluate(model, methods["y"], rows, score=lambda p, o: len(p)).score == 1.5
    with pytest.raises(dv.NotApplicableError, match="no probabilities"):
        dv.evaluate(model, methods["y"], rows, score="log-prob")


def test_any_accepted_answer_counts(model):
    rows = [("1", ["one", "uno"]), ("2", ["two", "dos"])]
    found = dv.evaluate(model, Says("uno", "three"), rows, score="token-f1")
    assert (found.correct, found.score) == ([True, False], 0.5)


@pytest.mark.parametrize(
    "template", [dv.Template(multiline=True), dv.Template.turns(multiline=True)]
)
def test_an_answer_of_several_lines_ends_where_the_template_does(model, template):
    encoder = dv.adapt(model).encoder(template)
    tokens = encoder.answer("a", "one\ntwo", ended=True)
    assert encoder.read(tokens) == ("one\ntwo", True)
    assert encoder.read(tokens[:-1]) == ("one\ntwo", False)
    assert encoder.unreachable("a", "one\ntwo") is None


def test_the_instruction_baseline_is_the_instruction_and_the_query(model, vector):
    method = dv.baselines.instruction(model, tiny.WORDS, "Flip {it}.", template=dv.Template.turns())
    prompt = dv.adapt(model).encoder(method.template).prompt("hot", method.demonstrations)
    assert model.tokenizer.decode(list(prompt[1:])) == (
        "<|start|>system\nFlip {it}.<|end|>\n<|start|>user\nhot<|end|>\n<|start|>assistant\n"
    )
    assert "task in words" in dv.compare(model, vector, ROWS, "instruction").skipped["instruction"]


def test_contrast_adds_the_mean_difference_from_the_prompts_end_on(model, reference):
    vector = dv.contrast(model, PAIRS, layers=[1])
    ends = [
        [reference.latent(reference.encode(x, answer=f" {y}"), "block") for y in both]
        for x, *both in PAIRS
    ]
    wanted = torch.stack([positive - negative for positive, negative in ends]).mean(0)
    edit = "block", wanted, torch.tensor([[0.0], [1], [0]]), 1, 1
    prompt, answer = reference.encode("a"), reference.answer_tokens("a", "quite small\n")
    loss = dv.Scorer(model, ROWS[:1], whole_answers=True)([vector])[0, 0]
    assert_close(-loss, reference.log_prob(prompt, answer, edit, "all"), 1e-3)
    with pytest.raises(ValueError, match="blocks 0 to 2"):
        dv.contrast(model, PAIRS, layers=[3])

    held_out = [("The day", "was rich", "was dull"), ("We", "love it", "hate it")]
    table = interp.strength_sweep(model, vector, held_out, [0, 1], texts=["a b c", "d e f"])
    gaps = [
        reference.log_prob(reference.encode(x), reference.answer_tokens(x, y + "\n"), edit, "all")
        * sign
        for x, *both in held_out
        for y, sign in zip(both, (1, -1), strict=True)
    ]
    assert table["value"][1] == pytest.approx(float(sum(gaps).detach()) / 2, abs=1e-3)
    with pytest.warns(UserWarning, match="2 of 2 test inputs"):
        interp.strength_sweep(model, vector, PAIRS, [1], texts=["a b c"])


def test_the_flags_and_the_study_settings(model_folder, tmp_path, capsys):
    lines = [{"prompt": f"row {n}", "positive": "rich soup", "negative": "dull"} for n in range(10)]
    (task := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, lines)))
    out, how = str(tmp_path / "v"), ["--model", model_folder, "--turns", "--multiline"]
    assert main(["contrast", str(task), *how, "--layers", "2", "--out", out]) == 0
    assert dv.load_vector(out).template == dv.Template.turns(multiline=True)
    capsys.readouterr()
    assert (
        main(["eval", out, str(task), "--instruction=Be kind.", "--score=log-prob", "--json"]) == 0
    )
    ours, told = json.loads(capsys.readouterr().out)["methods"].values()
    assert told["dyvec_score_minus_this"]["value"] == pytest.approx(ours["score"] - told["score"])

    arms = {
        "vector": {"search": "soft", "steps": 1, "objective": "ce"},
        "told": {"baseline": "instruction", "instruction": "Be kind."},
        "caa": {"baseline": "contrast", "layers": [1]},
    }
    where = {"models": [model_folder], "tasks": [str(task)], "shots": [3], "seeds": 2}
    study = interp.Study(name="s", arms=arms, score="log-prob", classification=False, **where)
    summary = interp.run_study(study, tmp_path / "study").summary().set_index("arm")
    gap = summary.loc["caa", "score"] - summary.loc["vector", "score"]
    assert summary.loc["caa", "score_difference"] == pytest.approx(gap)
    assert "score minus vector" in interp.write_report(tmp_path / "study").read_text()
