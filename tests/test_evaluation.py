import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import tiny
from conftest import quick_fit
from reference import edit_of
from sklearn import metrics

import dyvec_tl as dv
from dyvec_tl.engine import memory
from dyvec_tl.evaluation.intervals import accuracy_interval, paired_difference
from dyvec_tl.prompts import Encoder

pytestmark = pytest.mark.filterwarnings("ignore::dyvec_tl.CollapseWarning")
ROWS = dv.load_task("demo-sentiment").test[:12]


@pytest.mark.parametrize("budget", [8, 512])
@pytest.mark.parametrize("labels", [tiny.LABELS, ("very good", "very bad", "好")])
def test_labels_are_scored_as_the_reference_does(model, reference, labels, budget, monkeypatch):
    monkeypatch.setattr(memory, "_CPU_TOKENS", budget)
    shots = dv.Shots(
        [(x, labels[n % len(labels)]) for n, (x, _) in enumerate(tiny.REVIEWS)], labels
    )
    vector, inputs = quick_fit(model, shots), [row.input for row in ROWS[:5]]
    methods = [
        (vector, {"edit": edit_of(vector)}),
        (dv.baselines.zero_shot(model, shots), {}),
        (dv.baselines.icl(model, shots), {"demonstrations": shots}),
    ]
    for method, how in methods:
        for text, answer in zip(inputs, method.answer(model, inputs, 1), strict=True):
            wanted = reference.label_scores(text, labels, **how)
            assert answer.label_log_probs == pytest.approx(wanted.tolist(), abs=1e-3)
            assert answer.text == labels[wanted.argmax()]


@pytest.mark.parametrize("steer", ["prompt", "all"])
def test_open_answers_stop_row_by_row(model, vector, reference, steer, monkeypatch):
    def read(self, tokens):
        return str(list(tokens)), tokens[-1] % 3 == 0

    monkeypatch.setattr(Encoder, "read", read)
    inputs, lengths = [row.input for row in ROWS], set()
    for text, got in zip(
        inputs, vector.replace(steer=steer).predict(model, inputs, max_new_tokens=6), strict=True
    ):
        tokens = reference.generate(reference.encode(text), 6, edit_of(vector), steer)
        lengths.add(length := next((n + 1 for n, t in enumerate(tokens) if t % 3 == 0), 6))
        assert got == str(tokens[:length])
    assert len(lengths) > 1


@pytest.mark.real
def test_whole_answer_and_first_token_accuracy_are_told_apart(gpt2):
    shots = [(word, word) for word in ("apple", "river", "garden", "window")]
    rows = [("table", "table"), ("house", "house boat"), ("water", "fire")]
    result = dv.evaluate(gpt2, dv.baselines.icl(gpt2, shots), rows)
    assert result.predictions == ["table", "house", "water"]
    assert (result.accuracy, result.first_token_accuracy) == pytest.approx((1 / 3, 2 / 3))


def test_methods_that_share_prefixes_answer_as_they_do_alone(model, vector):
    methods = {beta: vector.replace(beta=beta) for beta in (0, 1, 4)}
    together = dv.evaluate_each(model, methods, tiny.WORDS)
    for beta, method in methods.items():
        assert together[beta].predictions == dv.evaluate(model, method, tiny.WORDS).predictions
    assert together[0].predictions != together[4].predictions


def test_the_metrics_are_scikit_learns():
    true, predicted = list("aaaabbbccc"), list("aabdbbaaab")
    result = dv.Evaluation([dv.Example("", y) for y in true], predicted, tuple("abcde"))
    assert result.balanced_accuracy == pytest.approx(
        metrics.recall_score(true, predicted, labels=list("abc"), average="macro")
    )
    assert result.macro_f1 == pytest.approx(metrics.f1_score(true, predicted, average="macro"))
    assert (
        result.confusion.to_numpy()
        == metrics.confusion_matrix(true, predicted, labels=list("abcde"))
    ).all()
    assert result.collapsed is None


def test_collapse_is_reported(model, classifier):
    rows = [("x", "negative")] * 8 + [("y", "positive")] * 2
    with pytest.warns(dv.CollapseWarning, match="'negative' for 10 of 10.*50.0%"):
        result = dv.evaluate(model, dv.baselines.majority(model, classifier.shots), rows)
    assert result.accuracy == 0.8


@pytest.mark.parametrize("n", [30, 200])
@pytest.mark.parametrize("p", [0.05, 0.5, 0.8])
def test_an_accuracys_interval_covers(n, p):
    draws, counts = np.unique(np.random.default_rng(0).binomial(n, p, 4000), return_counts=True)
    covered = [low <= p <= high for low, high in (accuracy_interval(int(k), n) for k in draws)]
    assert 0.93 <= np.average(covered, weights=counts) <= 0.98


@pytest.mark.parametrize(
    ("n", "wins", "losses"), [(30, 0.2, 0.1), (200, 0.03, 0.02), (200, 0.4, 0.1)]
)
def test_a_paired_interval_covers(n, wins, losses):
    kinds = np.random.default_rng(0).choice(3, (1000, n), p=[wins, losses, 1 - wins - losses])
    intervals = [
        paired_difference((row != 1).tolist(), (row != 0).tolist()).interval for row in kinds
    ]
    assert 0.93 <= np.mean([low <= wins - losses <= high for low, high in intervals]) <= 0.985


def test_a_comparison_skips_what_cant_run_and_goes_on(model, vector):
    crowded = replace(vector, shots=dv.Shots([("word " * 40, "x")] * 4))
    comparison = dv.compare(model, crowded, tiny.WORDS, "icl,probe,zero-shot")
    assert list(comparison.results) == ["dyvec", "zero-shot"]
    assert "context holds 256" in comparison.skipped["icl"]
    assert "classification only" in comparison.skipped["probe"]
    assert "Skipped icl" in comparison._repr_html_()


def test_a_comparison_as_data(model, classifier):
    comparison = dv.compare(model, classifier, ROWS, ["zero-shot", "tv"], oracle=True)
    frame, methods = comparison.to_frame(), json.loads(json.dumps(comparison.to_dict()))["methods"]
    assert list(frame.index) == list(methods) == ["dyvec", "zero-shot", "tv", "tv-oracle"]
    assert frame.difference["tv"] == pytest.approx(frame.accuracy["dyvec"] - frame.accuracy["tv"])
    assert methods["tv"]["interval"] == list(comparison["tv"].interval)
    assert methods["tv-oracle"]["settings"]["oracle"]
    assert "oracle" not in methods["tv"]["settings"]
    assert "on the test rows" in repr(comparison)


def test_saved_predictions_stay_text(model, classifier, tmp_path):
    rows = [("=1+1", "negative"), ('é, "b"\nc', "positive"), ("007", "positive")]
    comparison = dv.compare(model, classifier, rows, ())
    comparison.save_predictions(tmp_path / "p.csv")
    comparison.save_predictions(tmp_path / "p.jsonl")
    with open(tmp_path / "p.csv", encoding="utf-8-sig", newline="") as file:
        assert [row["input"] for row in csv.DictReader(file)] == ["'=1+1", rows[1][0], "007"]
    lines = list(map(json.loads, (tmp_path / "p.jsonl").read_text().splitlines()))
    assert [(line["input"], line["output"]) for line in lines] == rows
    assert [line["dyvec"] for line in lines] == comparison["dyvec"].predictions


def test_rows_of_another_task_are_refused(model, classifier):
    with pytest.raises(ValueError, match="right task"):
        dv.evaluate(model, classifier, tiny.WORDS)


def test_other_interventions_and_methods_can_be_compared(model, classifier):
    weaker, icl = 0.25 * classifier, dv.baselines.icl(model, classifier.shots)
    listed = dv.compare(model, classifier, ROWS, ["zero-shot", weaker])
    named = dv.compare(model, weaker, ROWS, {"none": 0 * classifier, "mine": icl, "theirs": "icl"})
    assert listed["other"].predictions == named["dyvec"].predictions
    assert listed["zero-shot"].predictions == named["none"].predictions
    assert named["mine"].predictions == named["theirs"].predictions


def test_a_bug_in_a_baseline_isnt_reported_as_skipped(model, classifier, monkeypatch):
    monkeypatch.setattr("dyvec_tl.baselines.names.probe", lambda *_, **__: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        dv.compare(model, classifier, ROWS, "probe")


@pytest.mark.parametrize("name", ["icl", "tv", "probe", "random-mask"])
def test_rows_that_were_shots_get_a_warning(model, classifier, name):
    method = dv.baselines.by_name(name, model, classifier)
    with pytest.warns(UserWarning, match="1 of 2 test inputs also occur in the shots"):
        dv.evaluate(model, method, [("DULL", "negative"), ("new", "positive")])


def test_answers_that_cant_be_reached_are_refused_unless_listed_as_test_rows(model, vector):
    shots, template = [("a", "3.5"), ("b", "c")], dv.Template("{input} is {output}.")
    with pytest.raises(ValueError, match=r"1 of 2 shots have an answer that can never.*'3\.5'"):
        quick_fit(model, shots, template=template)
    with pytest.warns(UserWarning, match="1 of 1 rows have an answer that can never"):
        dv.evaluate(model, vector, [("d", "two\nlines")])


@pytest.mark.parametrize("answers", [("7", "9"), ("the 7", "the 9")])
def test_a_first_token_that_tells_no_answers_apart_isnt_all_that_is_scored(model, vector, answers):
    rows = list(zip("ab", answers, strict=True))
    scorer = dv.MaskScorer(model, rows, vector.latents)
    assert [model.tokenizer.decode(tokens).strip() for tokens in scorer.answers] == list(answers)
    assert dv.evaluate(model, vector, rows).first_token_accuracy is None
