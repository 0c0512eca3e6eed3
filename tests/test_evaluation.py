import csv
import json
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from conftest import quick_fit
from reference import edit_of
from sklearn import metrics

import dyvec_tl as dv
from dyvec_tl.engine import core, memory
from dyvec_tl.evaluation import evaluate as evaluating
from dyvec_tl.evaluation.intervals import accuracy_interval, paired_difference, student
from dyvec_tl.evaluation.rows import REPEATED, fair_test
from dyvec_tl.files import without_folders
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


def answered(rows, predictions, **scores):
    return dv.Evaluation([dv.Example(*row) for row in rows], predictions, None, scores=scores)


def test_a_task_keeps_one_row_for_each_input_with_its_commonest_output(model, classifier):
    votes = [("Fine", "negative"), ("fine", "positive"), (" Fine", "positive")]
    test = [dv.Example(*row) for row in [*votes, *[("Bad", "negative")] * 3]]
    task = dv.Task("rated", [], test, tiny.LABELS)
    fair = fair_test(task, [])
    assert [row.output for row in fair.test] == ["positive", "negative"]
    assert fair_test(fair, []).dropped == fair.dropped == {REPEATED: 4}
    assert len(fair_test(task, [], limit=2).test) == 2
    result = dv.evaluate(model, classifier, task)
    assert (result.n, result.left_out) == (2, 4)


def test_a_tie_between_outputs_favours_no_label_and_no_order():
    rows = [dv.Example(str(n), label) for label in "ab" for n in range(200)]
    kept, reversed_ = (fair_test(dv.Task("", [], x), []).test for x in (rows, rows[::-1]))
    assert set(kept) == set(reversed_)
    assert 80 < sum(row.output == "a" for row in kept) < 120


@pytest.mark.parametrize("copies", [[5] * 6, [50, 50, 1, 1, 1, 1]])
@pytest.mark.parametrize("name", ["accuracy", "log-prob"])
def test_listed_copies_are_no_further_evidence(copies, name):
    def results(counts):
        numbers = [n for n, count in enumerate(counts) for _ in range(count)]
        rows = [(f"{'xX'[k % 2]}{' ' * (1 + k % 3)}{n}", "a") for k, n in enumerate(numbers)]
        return [
            answered(
                rows, [said[n] for n in numbers], **{"log-prob": [-loss[n] for n in numbers]}
            ).by(name)
            for said, loss in [("aaabab", [1, 1, 2, 5, 3, 4]), ("bbabab", [3, 4, 2, 3, 3, 5])]
        ]

    (once, other), (copied, copied_other) = results([1] * 6), results(copies)
    gap, copied_gap = once.minus(other), copied.minus(copied_other)
    assert copied_gap.p_value == pytest.approx(gap.p_value)
    assert copied_gap.interval[0] == pytest.approx(gap.interval[0])
    assert copied.score_interval[0] == pytest.approx(once.score_interval[0])
    assert copied.score_interval[1] == pytest.approx(max(once.score_interval[1], copied.score))


def test_several_labels_of_one_listed_input_count_as_one_row():
    rows = [(text, label) for text in "xyz" for label in "aaab"]
    result = answered(rows, ["a"] * 12)
    assert result.accuracy == 0.75
    assert result.interval == (accuracy_interval(2, 3)[0], 1)


def scored(name, values):
    rows = [(str(n), "a") for n in range(len(values))]
    return answered(rows, ["a"] * len(values), **{name: values})


def test_an_interval_stays_within_its_scores_bounds():
    skewed = [0.01, 0.02, 0.01, 0.9]
    assert student(skewed).interval[0] < 0
    assert scored("kl", skewed).score_interval == (0, student(skewed).interval[1])
    assert scored("log-prob", [-x for x in skewed]).score_interval[1] == 0
    high = scored("token-f1", [1 - x for x in skewed])
    assert high.score_interval[1] == high.minus(scored("token-f1", skewed)).interval[1] == 1


def test_only_a_score_of_true_and_false_is_a_proportion(model, classifier):
    def is_long(prediction, output):
        return output == "positive"

    values = [float(row.output == "positive") for row in ROWS]
    verdicts, counts = (
        dv.evaluate(model, classifier, ROWS, score=score)
        for score in (is_long, lambda *both: int(is_long(*both)))
    )
    assert verdicts.score_interval == accuracy_interval(int(sum(values)), len(values))
    assert counts.score_interval == student(values).interval != verdicts.score_interval
    assert scored("kl", [0.0, 1, 1]).score_interval[1] > 1


def test_equal_values_give_no_false_certainty():
    unseen = accuracy_interval(0, 4)[1]
    wanted = 0.5 - unseen / 2, 0.5 + unseen / 2
    assert scored("token-f1", [0.5] * 4).score_interval == pytest.approx(wanted)
    assert scored("kl", [0.0] * 4).score_interval == (0, math.inf)
    gap = scored("log-prob", [-0.1, -0.3]).minus(scored("log-prob", [-0.3, -0.5]))
    assert (gap.interval, gap.p_value) == ((-math.inf, math.inf), 0.5)


def test_a_comparisons_json_has_only_finite_numbers(model, classifier):
    comparison = dv.compare(model, classifier, ROWS, {"same": classifier}, score="log-prob")
    same = json.loads(json.dumps(comparison.to_dict(), allow_nan=False))["methods"]["same"]
    assert same["dyvec_score_minus_this"]["interval"] == [None, None]


def test_a_comparisons_tables_have_no_empty_column(model, classifier):
    scores, costs = dv.compare(model, classifier, ROWS, "icl").tables()
    assert "dyvec minus method [95%]" in scores
    assert "chose" not in costs
    assert "chose" in dv.compare(model, classifier, ROWS, "majority").tables()[1]


def test_no_method_is_charged_for_the_self_check(model, classifier, monkeypatch):
    checks, check = [], core.check_fused
    monkeypatch.setattr(core, "check_fused", lambda *args: checks.append(check(*args)))
    monkeypatch.setattr(evaluating, "time", SimpleNamespace(perf_counter=lambda: len(checks)))
    comparison = dv.compare(model, classifier, ROWS)
    assert checks
    assert [result.inference_seconds for result in comparison.results.values()] == [0, 0, 0]


def test_a_circuit_stands_for_its_swap(model):
    rival = [(text, text) for text, _ in tiny.WORDS]
    swap, rows = dv.masked_icl(model, tiny.WORDS, ["L1H1"], rival=rival), [("x", "a"), ("y", "b")]
    circuit = SimpleNamespace(swap=swap)
    wanted = dv.evaluate(model, swap, rows, score="log-prob").scores
    prompted = dv.Prompted(swap.template, None, tuple(swap.shots), circuit)
    for method in (circuit, prompted):
        assert dv.evaluate(model, method, rows, score="log-prob").scores == wanted
    assert dv.compare(model, circuit, rows, (), score="log-prob")["masked-icl"].scores == wanted
    (losses,) = dv.Scorer(model, rows, whole_answers=True)([circuit])
    assert (-losses).tolist() == pytest.approx(wanted["log-prob"], abs=1e-4)


@pytest.mark.parametrize("gate", [0, 1])
def test_a_swap_between_templates_runs_with_no_shots(model, gate):
    rival, task = (dv.Template(instruction=text) for text in ("Copy the word.", "Flip it."))
    swap = dv.masked_icl(model, [], torch.full((3, 4), float(gate)), template=task, rival=rival)
    rows, end = [("x", "a b"), ("y", "c")], dv.Prompted((rival, task)[gate], None)
    wanted = dv.evaluate(model, end, rows, score="log-prob")
    comparison = dv.compare(model, swap, rows, score="kl")
    assert comparison["masked-icl"].predictions == wanted.predictions
    assert (comparison["masked-icl"].score < 1e-4) == bool(gate)
    assert list(comparison.skipped) == ["icl"]
    (losses,) = dv.Scorer(model, rows, whole_answers=True)([swap])
    assert (-losses).tolist() == pytest.approx(wanted.scores["log-prob"], abs=1e-3)


def test_only_a_path_loses_its_folders(tmp_path, monkeypatch):
    (tmp_path / "acme" / "model").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    names = ["singular/plural", "<b>bold</b> task", "he/she/they", "acme/on-the-hub", "/" * 2, ""]
    assert list(map(without_folders, names)) == names
    for folder in ("/gone/", "~/gone/", "../gone/", "C:\\Users\\ann\\", "acme/", "acme/moved/"):
        assert without_folders(f"{folder}model") == "model"
    assert without_folders("gone/rows.csv") == "rows.csv"
