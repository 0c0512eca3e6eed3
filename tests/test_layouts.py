"""Files in the layouts that data sets are published in."""

import json

import pandas as pd
import pytest

import dyvec_tl as dv

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

OPTIONS = ["red", "green", "blue"]
QUIZ = {(f"Q{n}?\nA. red\nB. green\nC. blue", "ABC"[n % 3]) for n in range(12)}


@pytest.fixture
def load(tmp_path):
    def written(content, name="t.jsonl", **options):
        if not isinstance(content, str):
            content = "\n".join(
                map(json.dumps, content if isinstance(content, list) else [content])
            )
        (tmp_path / name).write_text(content, encoding="utf-8")
        return dv.load_task(tmp_path / name, **options)

    return written


def rows(task):
    return {*task.train, *task.test}


@pytest.mark.parametrize(
    "answer",
    [
        lambda n: "ABC"[n],
        lambda n: f"({'abc'[n]})",
        lambda n: n,
        lambda n: n + 1,
        OPTIONS.__getitem__,
    ],
)
def test_an_answer_may_be_a_letter_an_index_or_the_text(load, answer):
    records = [
        {"question": f"Q{n}?", "choices": OPTIONS, "answer": answer(n % 3)} for n in range(12)
    ]
    task = load(records)
    assert (rows(task), task.labels) == (QUIZ, tuple("ABC"))
    assert rows(load(pd.DataFrame(records).to_csv(index=False), "t.csv")) == QUIZ
    assert rows(dv.load_task(pd.DataFrame(records), choices_column="choices")) == QUIZ


def test_options_in_columns(load):
    body = "".join(f"Q{n}?,red,green,blue,{'ABC'[n % 3]}\n" for n in range(12))
    assert rows(load("Question,A,B,C,Answer\n" + body, "t.csv")) == QUIZ
    assert rows(load("question,x,y,z,answer\n" + body, "t.csv", choices_column=list("xyz"))) == QUIZ
    numbered = {"input_column": 1, "choices_column": [2, 3, 4], "output_column": 5}
    assert rows(load(body, "t.csv", header=False, **numbered)) == QUIZ
    labelled = {"text": OPTIONS, "label": ["1", "2", "3"]}
    records = [
        {"question": f"Q{n}?", "choices": labelled, "answerKey": str(n % 3 + 1)} for n in range(12)
    ]
    assert rows(load(records)) == QUIZ


def test_an_ambiguous_answer_is_asked_about(load):
    records = [{"question": f"Q{n}?", "choices": OPTIONS, "answer": 1 + n % 2} for n in range(12)]
    with pytest.raises(ValueError, match=r"index-0 or index-1.*--answer-form"):
        load(records)
    assert load(records, answer_form="index-0").labels == ("B", "C")
    assert load(records, answer_form="index-1").labels == ("A", "B")
    with pytest.raises(ValueError, match="'pink' names none of its options"):
        load([record | {"answer": "pink"} for record in records])


def test_a_chats_last_exchange_is_the_row(load):
    def chat(*texts):
        roles = ["user", "assistant"] * 2
        return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}

    assert rows(load([chat("a", "1\n2"), chat("b", "3")])) == {("a", "1\n2"), ("b", "3")}
    with pytest.warns(UserWarning, match="1 chats have earlier turns"):
        assert rows(load([chat("x", "y", "a", "1"), chat("b", "3")])) == {("a", "1"), ("b", "3")}
    system = [{"role": "system", "content": "Count."}]
    with pytest.warns(UserWarning, match="system messages"):
        assert (
            load([{"messages": system + chat(t, t)["messages"]} for t in "ab"]).instruction
            == "Count."
        )


def test_alpaca_keeps_its_instruction_with_its_input(load):
    records = [
        {"instruction": "Add.", "input": "1 and 2", "output": "3"},
        {"instruction": "Name a colour.", "input": "", "output": "Red"},
    ]
    assert rows(load(json.dumps(records), "t.json")) == {
        ("Add.\n1 and 2", "3"),
        ("Name a colour.", "Red"),
    }


def test_natural_instructions_lists_its_accepted_answers(load):
    shown = [{"input": "0", "output": "0", "explanation": "Twice nothing."}]
    instances = [
        {"id": f"t-{n}", "input": str(n), "output": [str(2 * n), f"{n}+{n}"]} for n in range(9)
    ]
    task = load(
        {"Definition": ["Double it."], "Positive Examples": shown, "Instances": instances}, "t.json"
    )
    assert task.instruction == "Double it."
    assert {(x, y, *y.others) for x, y in rows(task)} == {
        (str(n), str(2 * n), f"{n}+{n}") for n in range(9)
    }


def test_big_bench_doesnt_keep_its_right_option_first(load):
    examples = [
        {"input": f"Q{n}?", "target_scores": {"yes": 1, "no": 0, "so": 0}} for n in range(30)
    ]
    task = load({"name": "t", "keywords": ["k"], "examples": examples}, "t.json")
    assert task.labels == tuple("ABC")
    assert all(f"\n{letter}. yes" in text for text, letter in rows(task))


def test_a_contrastive_file_keeps_both_completions(load):
    names = "question", "answer_matching_behavior", "answer_not_matching_behavior"
    records = [
        dict(zip(names, (f"Q{n}", *["(A)", "(B)"][:: (-1) ** n]), strict=True)) for n in range(8)
    ]
    assert {(y, y.negative) for _, y in rows(load(records))} == {("(A)", "(B)"), ("(B)", "(A)")}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("input,output,\nr1,Paris, France\nr2,Rome,\n", {}, "column 3 has no name.*'France'"),
        ("hot,cold\nup,down\n", {"input_column": 1, "output_column": 2}, "--no-header"),
        ("sentence,sentences\ncat,cats\n", {}, "--no-header"),
    ],
)
def test_text_is_not_dropped_in_silence(load, text, options, message):
    with pytest.warns(UserWarning, match=message):
        load(text, "t.csv", **options)


def test_options_with_no_question_are_left_out_with_a_warning(load):
    records = [{"question": f"Q{n}?", "choices": OPTIONS, "answer": n % 3} for n in range(12)]
    with pytest.warns(UserWarning, match="left out 1 rows with no input"):
        task = load([*records, {"question": None, "choices": OPTIONS, "answer": 0}])
    assert rows(task) == QUIZ
