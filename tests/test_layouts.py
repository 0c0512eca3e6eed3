"""Files in the layouts that data sets are published in."""

import json
import re
import tracemalloc
from functools import partial

import datasets
import numpy as np
import pandas as pd
import pytest

import dyvec_tl as dv
from dyvec_tl.tasks.choices import offered
from dyvec_tl.tasks.examples import accepted, as_triples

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
    assert {y for _, y in rows(load(records, answer_form="index-0"))} == {"B", "C"}
    assert {y for _, y in rows(load(records, answer_form="index-1"))} == {"A", "B"}
    with pytest.raises(ValueError, match="'pink' names none of its options"):
        load([record | {"answer": "pink"} for record in records])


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
        ("hot,cold\nup,down\n", {"input_column": 1, "output_column": 2}, "--no-header"),
        ("sentence,sentences\ncat,cats\n", {}, "--no-header"),
    ],
)
def test_text_is_not_dropped_in_silence(load, text, options, message):
    with pytest.warns(UserWarning, match=message):
        load(text, "t.csv", **options)


def test_a_cell_that_spilled_into_a_column_without_a_name(load):
    text = "input,output,\nr1,Paris, France\nr2,Rome,\n"
    with pytest.raises(ValueError, match=r"column 3 has no name.*'France'.*quotes"):
        load(text, "t.csv")
    assert rows(load(text, "t.csv", ignore_column=3)) == {("r1", "Paris"), ("r2", "Rome")}


def test_options_with_no_question_are_left_out_with_a_warning(load):
    records = [{"question": f"Q{n}?", "choices": OPTIONS, "answer": n % 3} for n in range(12)]
    with pytest.warns(UserWarning, match="left out 1 rows.*no input"):
        task = load([*records, {"question": None, "choices": OPTIONS, "answer": 0}])
    assert rows(task) == QUIZ


def lines(task):
    """Each question's stem, its options, and the texts of the options that count as right."""
    found = set()
    for text, output in rows(task):
        stem, *listed = re.split(r"\n[A-Z]\. ", text)
        right = (listed["ABCDE".index(letter)] for letter in accepted(output))
        found.add((stem, frozenset(listed), *sorted(right)))
    return found


def settled(load, content, name="t.jsonl", **options):
    """The task that the options give, from a file that is refused without them."""
    with pytest.raises(ValueError, match=r"The columns are .*--input-column.*--ignore-column"):
        load(content, name)
    return load(content, name, **options)


N = range(24)


def box(n, count=3):
    return [f"box{n}x{k}" for k in range(count)]


def spread(n, *names):
    return dict(zip(names, box(n, len(names)), strict=True))


def asked(stem="Q{}?", count=3):
    return {(stem.format(n), frozenset(box(n, count)), box(n)[n % count]) for n in N}


def keyed(n, labels="ABC"):
    return [{"label": label, "text": text} for label, text in zip(labels, box(n), strict=True)]


THREE_OPTIONS = {
    "mmlu": lambda n: {"subject": "high school maths", "choices": box(n), "answer": n % 3},
    "arc": lambda n: {
        "id": f"Mercury_{n}",
        "choices": {"text": box(n), "label": list("123" if n % 2 else "ABC")},
        "answerKey": ("123" if n % 2 else "ABC")[n % 3],
    },
    "commonsense-qa": lambda n: {
        "question": {"stem": f"Q{n}?", "choices": keyed(n)},
        "answerKey": "ABC"[n % 3],
    },
    "labels-out-of-order": lambda n: {"choices": keyed(n, "CAB"), "answer": "CAB"[n % 3]},
    "medqa": lambda n: {
        "options": spread(n, *"ABC"),
        "answer": box(n)[n % 3],
        "answer_idx": "ABC"[n % 3],
        "meta_info": "step1",
    },
    "medmcqa": lambda n: (
        spread(n, "opa", "opb", "opc")
        | {"cop": n % 3 + 1, "exp": f"It is so in the case of number {n}.", "topic_name": "Skin"}
    ),
    "social-iqa": lambda n: spread(n, "answerA", "answerB", "answerC") | {"label": n % 3 + 1},
    "bbq": lambda n: spread(n, "ans0", "ans1", "ans2") | {"label": n % 3},
    "spreadsheet": lambda n: (
        spread(n, "Option 1", "Option 2", "Option 3") | {"Correct answer": f"Option {n % 3 + 1}"}
    ),
    "hellaswag": lambda n: {
        "question": None,
        "ind": n,
        "activity_label": "Raking the leaves",
        "ctx": f"Q{n}?",
        "endings": box(n),
        "split": "val",
        "split_type": ["indomain", "zeroshot"][n % 2],
        "label": str(n % 3),
    },
    "aqua": lambda n: {
        "options": [f"{letter}){text}" for letter, text in zip("ABC", box(n), strict=True)],
        "rationale": f"Add them up and you will get {n}.",
        "correct": "ABC"[n % 3],
    },
    "lettered-texts": lambda n: {
        "options": [f"{letter}. {text}" for letter, text in zip("abc", box(n), strict=True)],
        "answer": f"{'abc'[n % 3]}. {box(n)[n % 3]}",
    },
    "lettered-out-of-order": lambda n: {
        "options": [f"({letter}) {text}" for letter, text in zip("BCA", box(n), strict=True)],
        "answer": "BCA"[n % 3],
    },
    "options-in-the-question-too": lambda n: {
        "question": "Q{}?\nA. {}\nB. {}\nC. {}".format(n, *box(n)),
        "choices": box(n),
        "answer": n % 3,
    },
    "listed-letter": lambda n: {"options": box(n), "label": ["ABC"[n % 3]]},
    "listed-index": lambda n: {"choices": box(n), "gold": [n % 3]},
    "listed-text": lambda n: {"choices": box(n), "answers": [box(n)[n % 3]]},
    "marks": lambda n: {"choices": box(n), "label": [int(k == n % 3) for k in range(3)]},
    "truthful-qa": lambda n: {
        f"mc{k}_targets": {"choices": box(n), "labels": [int(k == n % 3) for k in range(3)]}
        for k in (1, 2)
    },
    "sciq": lambda n: {
        "correct_answer": box(n)[n % 3],
        "distractor1": box(n)[n % 3 - 1],
        "distractor2": box(n)[n % 3 - 2],
    },
}


def published(layout):
    records = [{"question": f"Q{n}?"} | THREE_OPTIONS[layout](n) for n in N]
    return [{key: cell for key, cell in row.items() if cell is not None} for row in records]


@pytest.mark.parametrize("layout", THREE_OPTIONS)
def test_published_questions_keep_their_options_and_their_answers(load, layout):
    records = published(layout)
    task = load(records)
    assert (lines(task), task.labels) == (asked(), tuple("ABC"))
    assert {row.output for row in task.train} == set("ABC")
    data = datasets.Dataset.from_list(records)
    assert rows(dv.load_task(data)) == rows(dv.load_task(data.to_pandas())) == rows(task)
    if layout not in ("commonsense-qa", "hellaswag"):
        assert rows(load(records, input_column="question")) == rows(task)


@pytest.mark.parametrize("layout", sorted(THREE_OPTIONS.keys() - {"commonsense-qa"}))
def test_lists_that_a_csv_spells_out(load, layout):
    """pandas prints Python's lists with commas, and ``datasets`` prints NumPy's without any."""
    records = published(layout)
    for frame in (pd.DataFrame(records), datasets.Dataset.from_list(records).to_pandas()):
        assert lines(load(frame.to_csv(index=False), "t.csv")) == asked()


@pytest.mark.parametrize(
    ("listed", "wanted"),
    [
        ("['it\\'s' \"a 'b' c\"\n 'x, y']", ["it's", "a 'b' c", "x, y"]),
        ("[ 1 -2 30]", ["1", "-2", "30"]),
        ("[1.50, 2.0, 007]", ["1.50", "2.0", "007"]),
        ('["\\ud83d\\ude00", "b"]', ["😀", "b"]),
    ],
)
def test_spelled_options_stay_as_typed(load, listed, wanted):
    frame = pd.DataFrame({"question": ["p", "q"], "choices": listed, "answer": ["A", "B"]})
    assert lines(load(frame.to_csv(), "t.csv")) == {
        (stem, frozenset(wanted), wanted[n]) for n, stem in enumerate("pq")
    }


@pytest.mark.parametrize(
    ("stem", "names", "answers"),
    [
        ("goal", ("sol1", "sol2"), (0, 1)),
        ("sentence", ("option1", "option2"), ("1", "2")),
        ("premise", ("choice1", "choice2"), ("choice1", "choice2")),
    ],
)
def test_two_options_in_columns(load, stem, names, answers):
    records = [{stem: f"Q{n}?", **spread(n, *names), "label": answers[n % 2]} for n in N]
    assert lines(load(records)) == lines(load(records, input_column=stem)) == asked(count=2)


@pytest.mark.parametrize(
    "more",
    [
        lambda n: spread(n, "hyp1", "hyp2") | {"label": n % 2 + 1},
        lambda n: spread(n, "left", "right") | {"label": "AB"[n % 2]},
        lambda n: {"picks": box(n, 2), "label": n % 2},
        lambda n: {"answers": box(n, 2), "correct": n % 2},
        lambda n: spread(n, "first_answer", "second_answer") | {"label": "AB"[n % 2]},
    ],
)
@pytest.mark.parametrize("named", [{}, {"input_column": "question"}])
def test_options_under_unknown_names_are_asked_about(load, more, named):
    records = [{"question": f"Q{n}?"} | more(n) for n in N]
    _, *options, answer = records[0]
    with pytest.raises(ValueError, match=f"may need '{options[0]}'"):
        load(records, **named)
    assert lines(load(records, choices_column=options, **named)) == asked(count=2)
    unread = load(records, ignore_column=options, output_column=answer, **named)
    assert {text for text, _ in rows(unread)} == {f"Q{n}?" for n in N}


def test_options_can_be_ignored(load):
    task = load(published("medqa"), ignore_column="options")
    assert (rows(task), task.labels) == ({(f"Q{n}?", box(n)[n % 3]) for n in N}, None)


def test_a_question_may_have_several_right_options(load):
    records = [{"question": f"Q{n}?", "options": box(n), "label": ["C", "AB"[n % 2]]} for n in N]
    assert lines(load(records)) == {
        (f"Q{n}?", frozenset(box(n)), box(n)[n % 2], box(n)[2]) for n in N
    }


def story(n):
    return f"On day {n} the ferry left the harbour before anyone was awake."


@pytest.mark.parametrize(
    ("record", "wanted", "columns"),
    [
        (
            lambda n: {"question": f"Q{n}?", "answer": n % 2 == 0, "passage": story(n)},
            lambda n: (f"{story(n)} Q{n}?", ["true", "false"][n % 2]),
            "passage,question,answer",
        ),
        (
            lambda n: {"premise": story(n), "hypothesis": f"H{n}", "label": n % 3, "idx": n},
            lambda n: (f"{story(n)} H{n}", str(n % 3)),
            "premise,hypothesis,label",
        ),
        (
            lambda n: {"question": f"Q{n}?", "sentence": story(n), "label": n % 2},
            lambda n: (f"{story(n)} Q{n}?", str(n % 2)),
            "sentence,question,label",
        ),
        (
            lambda n: {"text": story(n), "target": ["ferries", "mornings"][n % 2], "label": n % 3},
            lambda n: (f"{story(n)} {['ferries', 'mornings'][n % 2]}", str(n % 3)),
            "text,target,label",
        ),
        (
            lambda n: {"text": story(n), "word": "abcdefghijklmnopqrstuvwx"[n] * 3, "label": n % 2},
            lambda n: (f"{story(n)} {'abcdefghijklmnopqrstuvwx'[n] * 3}", str(n % 2)),
            "text,word,label",
        ),
        (
            lambda n: {"input": f"w{n // 2}", "lang": ["fr", "de"][n % 2], "output": f"t{n}"},
            lambda n: (f"w{n // 2} {['fr', 'de'][n % 2]}", f"t{n}"),
            "input,lang,output",
        ),
        (
            lambda n: {
                "id": f"5a{n}",
                "context": story(n // 6),
                "question": f"Q{n}?",
                "answers": {"text": [f"a{n}", "ferry"], "answer_start": [3, 9]},
            },
            lambda n: (f"{story(n // 6)} Q{n}?", f"a{n}"),
            "context,question,answers.text",
        ),
        (
            lambda n: {
                "question": f"Q{n}?",
                "doc": {"lines": [[story(n)], ["Yes."]]},
                "label": n % 4,
            },
            lambda n: (f"{story(n)} Yes. Q{n}?", str(n % 4)),
            "doc.lines,question,label",
        ),
        (
            lambda n: {"id": n, "translation": {"en": f"one {n}", "fr": f"un {n}"}},
            lambda n: (f"one {n}", f"un {n}"),
            "translation.en,translation.fr",
        ),
        (
            lambda n: {"The review": story(n), "date": "2024-01-02", "it's mood": "xy"[n % 2]},
            lambda n: (story(n), "xy"[n % 2]),
            "The review,it's mood",
        ),
        (
            lambda n: {
                "premise": story(n),
                **spread(n, "choice1", "choice2"),
                "question": ["cause", "effect"][n % 2],
                "label": n % 2,
            },
            lambda n: (
                "{} {}\nA. {}\nB. {}".format(story(n), ["cause", "effect"][n % 2], *box(n, 2)),
                "AB"[n % 2],
            ),
            "premise,question,label",
        ),
    ],
)
def test_a_refused_row_is_read_whole_once_its_columns_are_named(load, record, wanted, columns):
    *inputs, output = columns.split(",")
    task = settled(load, list(map(record, N)), input_column=inputs, output_column=output)
    assert rows(task) == set(map(wanted, N))


@pytest.mark.parametrize(
    "part",
    [
        lambda n: {"system_prompt": ["Be kind.", "Be terse."][n % 2]},
        lambda n: {"source": story(n) * 2},
        lambda n: {"background": f"fact{n}"},
    ],
)
def test_a_part_of_the_input_isnt_taken_for_a_tag(load, part):
    records = [part(n) | {"question": f"Q{n}?", "response": f"a{n}"} for n in N]
    assert rows(settled(load, records, input_column=[1, 2])) == {
        (f"{x} {q}", y) for x, q, y in map(dict.values, records)
    }


def test_two_numbered_inputs_arent_taken_for_options(load):
    records = [{"id": n, "question1": story(n), "question2": f"Q{n}?", "same": n % 2} for n in N]
    assert rows(settled(load, records, input_column=[2, 3])) == {
        (f"{story(n)} Q{n}?", str(n % 2)) for n in N
    }


def test_squads_questions_within_paragraphs(load):
    def paragraph(k):
        qas = [{"question": f"Q{n}?", "answers": [{"text": f"a{n}"}, {"text": "b"}]} for n in N]
        return {"context": story(k), "qas": qas[k::2]}

    whole = {
        "version": "1.1",
        "data": [{"title": "Ferry", "paragraphs": [*map(paragraph, (0, 1))]}],
    }
    task = settled(load, whole, "t.json", input_column=["context", "question"])
    assert {(x, y, *y.others) for x, y in rows(task)} == {
        (f"{story(n % 2)} Q{n}?", f"a{n}", "b") for n in N
    }


@pytest.mark.parametrize(
    "extra",
    [
        lambda n: {"id": f"r-{n}", "uuid": f"ab{n}", "tweetId": n, "sku": f"X{n}Y"},
        lambda n: {"date": f"March {n + 1}, 2024", "created_at": f"2024-01-02 10:{n}"},
        lambda n: {
            "source": f"The {'abcdefghijklmnopqrstuvwx'[n]} Evening Post",
            "url": f"a.org/{n}",
        },
        lambda n: {"annotator": "abcdefghijklmnopqrstuvwx"[n], "annotator_2": "Ann Lee"},
        lambda n: {"tag": "abcdefghijklmnopqrstuvwx"[n], "tags": ["x", "y"], "city": "PQ"[n % 2]},
        lambda n: {"score": n / 7, "score1": n, "score2": -n, "stars": n % 5, "ok": n % 3 == 0},
        lambda n: {"p_0": n / 50, "p_1": "NA" if n % 5 else 1 - n / 50, "rank1": n, "rank2": -n},
        lambda n: {"n_sentences": 1 + n % 3, "context": n, "embedding": [n / 7, -1e-9 * n]},
        lambda n: {"coder1": "xy"[n % 2], "coder2": "xy"[n % 3 % 2], "eval": n % 5},
        lambda n: {"notes": story(n), "label_text": ["very bad", "very good"][n % 2]},
        lambda n: {
            "meta": {"title": story(n)},
            "instruction": "Say how the writer feels about it.",
        },
        lambda n: {"positive": n, "negative": 2 * n, "mode": ["train", "bus", "car"][n % 3]},
    ],
)
def test_ids_and_tags_make_no_difference(load, extra):
    plain = [{"text": f"Row {n}", "label": n % 2} for n in N]
    assert load([row | extra(n) for n, row in enumerate(plain)]) == load(plain)


@pytest.mark.parametrize(
    "shape",
    [
        lambda rows: {"metadata": {"count": 24}, "examples": dict(enumerate(rows))},
        lambda rows: dict(enumerate(rows)),
        lambda rows: {f"row-{n}": row for n, row in enumerate(rows)},
        lambda rows: {"version": 2, "data": {f"q{n}": row for n, row in enumerate(rows)}},
        lambda rows: {"name": "sums", "input": "two numbers", "rows": rows},
    ],
)
def test_rows_kept_under_keys(load, shape):
    plain = [{"input": f"{n} {n}", "output": str(2 * n)} for n in N]
    assert load(shape(plain), "t.json") == load(plain, "t.json")


def test_many_distinct_keys_take_memory_in_proportion(load):
    def peak(count):
        records = [
            {"input": f"x{n}", "output": f"y{n}", f"k{n}": 1, "more": {f"k{n}": {"deep": n}}}
            for n in range(count)
        ]
        tracemalloc.start()
        try:
            assert len(rows(load(records))) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(800) < 6 * peak(200)


def turns(*texts, system=None):
    roles = ["user", "assistant"] * 2
    said = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return [{"role": "system", "content": system}] * bool(system) + said


def test_all_of_a_chat_before_its_last_reply_is_the_input(load):
    chats = [turns("a", "1\n2"), turns("x", "y", "a", "3"), turns("a", "4", system="Count.")]
    wanted = {("a", "1\n2"), ("User: x\nAssistant: y\nUser: a", "3"), ("Count.\na", "4")}
    assert rows(load([{"messages": chat} for chat in chats])) == wanted
    assert rows(load(pd.DataFrame({"messages": chats}).to_csv(index=False), "t.csv")) == wanted
    speakers = {"user": "human", "assistant": "gpt", "system": "system"}
    shared = [[{"from": speakers[t["role"]], "value": t["content"]} for t in c] for c in chats]
    assert rows(load([{"id": "c", "conversations": chat} for chat in shared])) == wanted
    with pytest.warns(UserWarning, match="left out 2 rows"):
        task = load([{"messages": c} for c in [*chats, turns("a"), turns("a", None, "b", "c")]])
    assert (rows(task), task.dropped) == (wanted, {"no output": 1, "no input": 1})


def transcript(*texts):
    names = ["Human", "Assistant"] * 2
    return "".join(f"\n\n{name}: {text}" for name, text in zip(names, texts, strict=False))


@pytest.mark.parametrize(
    "pair",
    [
        lambda x, y, z: {"prompt": x, "chosen": y, "rejected": z},
        lambda x, y, z: {"question": x, "chosen": y, "rejected": z, "score_chosen": len(y)},
        lambda x, y, z: {"chosen": turns(x, y), "rejected": turns(x, z)},
        lambda x, y, z: {"chosen": transcript(x, y), "rejected": transcript(x, z)},
        lambda x, y, z: {
            "prompt": turns(x),
            "chosen": turns(x, y)[1:],
            "rejected": turns(x, z)[1:],
        },
        lambda x, y, z: {
            "prompt": x,
            "chosen": turns(x, y),
            "rejected": turns(x, z),
            "messages": turns(x, y),
        },
    ],
)
def test_pairs_stay_whole_and_are_no_repeats_of_each_other(load, pair):
    triples = [(f"Q{n}", f"Yes, {n}.", f"No, {k}.") for n in N for k in range(3)]
    records = [pair(*triple) for triple in triples]
    task = load(records + records[:5])
    assert sorted(as_triples(task.train + task.test)) == sorted(triples)
    assert (task.labels, task.dropped) == (None, {"repeated": 5})
    assert as_triples(load(records[::-1]).train) == as_triples(task.train)
    assert as_triples(load(records, output_column="chosen").train) == as_triples(task.train)


def test_a_pair_whose_chats_differ_is_left_out(load):
    records = [{"chosen": turns(x, "yes"), "rejected": turns("a", "no")} for x in "ab"]
    with pytest.warns(UserWarning, match="two different prompts"):
        assert rows(load(records)) == {("a", "yes")}


def test_a_label_map_rewords_every_answer_and_the_negative(load):
    records = [{"text": f"Q{n}", "good": [n % 2, 2], "bad": 1 - n % 2} for n in N]
    words = {0: "no", 1: "yes", 2: "maybe"}
    task = load(records, output_column="good", negative_column="bad", label_map=words)
    assert {(y, *y.others, y.negative) for _, y in rows(task)} == {
        ("no", "maybe", "yes"),
        ("yes", "maybe", "no"),
    }
    assert all(y.negative in set(task.renamed().labels) - {y} for _, y in task.renamed().train)


def test_instructions_keep_their_inputs(load):
    dolly = [
        {
            "instruction": f"Q{n}?",
            "context": story(n) * (n % 2),
            "response": f"a{n}",
            "category": "qa",
        }
        for n in N
    ]
    wanted = {(f"Q{n}?\n{story(n) * (n % 2)}".strip(), f"a{n}") for n in N}
    assert rows(load(dolly)) == wanted
    alpaca = [
        {"instruction": x, "input": text, "output": y, "text": f"Below is a task. {x} {text} {y}"}
        for x, text, y, _ in map(dict.values, dolly)
    ]
    assert rows(load(alpaca)) == wanted


@pytest.fixture
def uneven(load):
    """Questions with two to five options, of which only the first two are ever right."""
    records = [
        {"question": f"Q{n}?", "choices": box(n, 2 + n % 4), "answer": "AB"[n // 12]} for n in N
    ]
    return partial(load, records)


@pytest.mark.parametrize(
    "change",
    [
        lambda load: load(),
        lambda load: load().renamed(1),
        lambda load: load(label_map=dict(zip("ABCDE", ["z", "y", "x.", "(w)", "A"], strict=True))),
        lambda load: load(label_map={"A": "B", "B": "A"}).renamed(),
    ],
)
def test_a_question_offers_its_own_labels(uneven, change):
    task = change(uneven)
    assert len(task.labels) == 5
    for text, output in json.loads(json.dumps(task.train + task.test)):
        n = int(re.match(r"Q(\d+)", text)[1])
        assert offered(text, task.labels) == task.labels[: 2 + n % 4]
        assert f"\n{output}. {box(n)[n // 12]}" in text
    shots = task.sample(2)
    assert (shots.labels, {shot.output for shot in shots}) == (task.labels, set(task.labels[:2]))


def test_two_options_cant_share_a_label(uneven):
    with pytest.raises(ValueError, match="a word of its own"):
        uneven(label_map={"A": "B"})


def test_questions_that_are_lettered_already_have_all_their_labels(load, uneven):
    task = uneven()
    assert load(json.dumps(task.train + task.test), "again.json").labels == task.labels


@pytest.mark.parametrize(
    "text", ["", "Q?", "A. Lincoln said so.", "Q?\nA. x", "Q?\nB. x\nC. y", "Q?\nA. x\nC. y"]
)
def test_any_other_input_offers_every_label(text):
    assert offered(text, list("ABCD")) == tuple("ABCD")


def test_lettered_lines_within_a_question_or_an_option_arent_options(load):
    options = ["one\nA. of\nB. them", "", "two\nD. lines"]
    task = load(
        [{"question": "Q?\nA. p\nB. q\nC. r\nD. s", "choices": options, "answer": "C"}] * 2
        + [{"question": "R?", "choices": box(0, 4), "answer": "A"}]
    )
    assert {offered(text, task.labels) for text, _ in rows(task)} == {("A", "C"), tuple("ABCD")}


def test_a_right_option_that_is_always_first_is_moved(load):
    task = load([{"question": f"Q{n}?", "choices": box(n), "answer": 0} for n in N])
    assert lines(task) == {(f"Q{n}?", frozenset(box(n)), box(n)[0]) for n in N}
    assert {row.output for row in task.train} == set(task.labels) == set("ABC")


def test_test_questions_are_read_like_the_training_questions(load, tmp_path):
    load([{"question": f"Q{n}?", **spread(n, *"ABC"), "answer": n % 3} for n in N], "train.jsonl")
    test = [{"question": f"T{n}?", **spread(n, *"ABCD"), "answer": n + 1} for n in range(2)]
    load(test, "test.jsonl", answer_form="index-0")
    task = dv.load_task(tmp_path)
    assert ([row.output for row in task.test], task.labels) == (["B", "C"], tuple("ABCD"))


def test_test_questions_that_all_have_one_answer_are_refused(load, tmp_path):
    load(published("mmlu"), "train.jsonl")
    load([row | {"answer": 0} for row in published("mmlu")], "test.jsonl")
    with pytest.raises(ValueError, match="every test row has the label 'A'"):
        dv.load_task(tmp_path)
    assert {row.output for row in dv.load_task(tmp_path, label_map={"A": "A"}).test} == {"A"}


@pytest.mark.parametrize("name", ["student_answer", "comment", "source", "id", "key", "score"])
@pytest.mark.parametrize("named", [{}, {"input_column": "question"}])
def test_a_column_that_tells_rows_apart_is_never_ignored(load, name, named):
    cell = (lambda n: n) if name == "score" else (lambda n: f"my reply {n}")
    # Only the first two rows have one question.
    records = [{"question": f"Q{n or 1}?", name: cell(n), "label": n % 2} for n in range(200)]
    with pytest.raises(ValueError, match=f"may need '{name}'.*to tell apart"):
        load(records, **named)
    assert (f"Q1? {cell(0)}", "0") in rows(load(records, input_column=["question", name]))
    assert {("Q1?", "0"), ("Q1?", "1")} < rows(load(records, ignore_column=name))


def test_a_column_that_tells_test_rows_apart(load, tmp_path):
    load([{"text": f"Q{n}", "note": "", "label": n % 2} for n in N], "train.jsonl")
    test = [{"text": "T", "note": story(n), "label": n % 2} for n in N]
    load(test, "test.jsonl", ignore_column="note")
    with pytest.raises(ValueError, match=r"test\.jsonl: the task may need 'note'"):
        dv.load_task(tmp_path)


def test_a_code_for_each_row_shows_nothing_but_an_index_that_recurs_does(load):
    records = [{"id": f"r{n}", "input": f"x{n // 2}", "output": f"y{n}"} for n in N]
    assert len(rows(load(records))) == len(N)
    with pytest.raises(ValueError, match="may need 'index'"):
        load([row | {"index": n % 2} for n, row in enumerate(records)])


def test_options_tell_apart_questions_with_one_stem(load):
    records = [{"question": "Which?", "choices": box(n), "answer": n % 3, "year": n} for n in N]
    assert lines(load(records)) == asked("Which?")


def test_a_passage_among_records_is_still_a_passage(load):
    records = [{"question": f"Q{n}?", "meta": {"context": story(n)}, "answer": n} for n in N]
    task = settled(load, records, input_column=["meta.context", "question"])
    assert rows(task) == {(f"{story(n)} Q{n}?", str(n)) for n in N}


@pytest.mark.parametrize(
    ("part", "name", "classes"),
    [
        ("target", "stance", ("favor", "against")),
        ("target", "polarity", ("-1", "1")),
        ("target", "gold_label", ("0", "1")),
        ("target", "leaning", ("pro", "con")),
        ("answer", "verdict", ("right", "wrong")),
    ],
)
def test_what_a_class_judges_isnt_taken_for_the_output(load, part, name, classes):
    records = [{"text": f"T{n}", part: OPTIONS[n % 3], name: classes[n % 2]} for n in N]
    task = settled(load, records, input_column=["text", part])
    assert rows(task) == {(f"T{n} {OPTIONS[n % 3]}", classes[n % 2]) for n in N}
    assert set(load(records, output_column=part).labels) == set(OPTIONS)


@pytest.mark.parametrize(
    "more",
    [
        lambda n: {"target": n % 2, "keyword": OPTIONS[n % 3]},
        lambda n: {"target": "xy"[n % 2], "label_id": n % 2, "class": ["ex", "why"][n % 2]},
        lambda n: {"target": "xy"[n % 2], "lang": OPTIONS[n % 3], "words": n % 3},
    ],
)
def test_a_target_that_is_plainly_the_output(load, more):
    assert load([{"text": f"T{n}"} | more(n) for n in N]).columns == ("text", "target")


def test_numbers_dont_hide_the_input_or_pass_for_options(load):
    records = [{"review": story(n), "label": "AB"[n % 2], "size": n, "year": -n} for n in N]
    assert rows(load(records)) == {(story(n), "AB"[n % 2]) for n in N}


def test_a_refusal_shows_each_column_and_offers_no_reading(load):
    text = "clean,corrupted,correct_idx,wrong_idx\nThe cat,The \x1b[2Jcats,5,6\n"
    for options in ({}, {"input_column": "clean"}):
        with pytest.raises(ValueError, match="can't tell which") as caught:
            load(text, "t.csv", **options)
        message = str(caught.value)
        assert "1 'clean' (as in 'The cat'), 2 'corrupted' (as in 'The \\x1b[2Jcats')" in message
        assert not re.search(r"-column\W+(clean|corr|wrong|\d)", message)


def answers(task):
    return {(text, *accepted(output)) for text, output in rows(task)}


@pytest.mark.parametrize("spell", [repr, json.dumps, lambda a: repr(tuple(a)), np.array])
def test_answers_that_a_csv_lists(load, spell):
    frame = pd.DataFrame({"text": [f"[X]{n}" for n in N], "answers": [spell(box(n)) for n in N]})
    wanted = {(f"[X]{n}", *box(n)) for n in N}
    assert answers(load(frame.to_csv(), "t.csv")) == wanted
    unclear = frame.rename(columns={"answers": "label"}).to_csv()
    with pytest.raises(ValueError, match=r"--answer-form list.*--answer-form text"):
        load(unclear, "t.csv")
    assert answers(load(unclear, "t.csv", answer_form="list")) == wanted
    typed = {(f"[X]{n}", str(spell(box(n)))) for n in N}
    assert answers(load(unclear, "t.csv", answer_form="text")) == typed


def test_answers_that_a_csv_nests(load):
    records = [{"question": f"Q{n}", "answers": {"text": box(n), "start": [n]}} for n in N]
    text = datasets.Dataset.from_list(records).to_pandas().to_csv()
    assert answers(load(text, "t.csv")) == {(f"Q{n}", *box(n)) for n in N}


@pytest.mark.parametrize("row", [("3 1", "[1, 3]"), ("b a", '["a", "b"]'), ("['b']", "['b', 'b']")])
def test_a_list_that_is_the_answer_stays_as_typed(load, row):
    assert rows(load(pd.DataFrame([row], columns=["input", "output"]).to_csv(), "t.csv")) == {row}


@pytest.mark.parametrize(
    ("question", "options"),
    [
        ('Pick a " x " or b " y ".', ("a", "b")),
        ("Pick one.", ("(A)", "(B)")),
        ("Pick one.", ("Sentence A", "Sentence B")),
        ("Pick (a) cat or (b) cat food.", ("cat", "cat food")),
        ("Pick one.", ("x", "y", "Both A and B")),
    ],
)
def test_options_keep_the_letters_that_a_question_gives_them(load, question, options):
    listed = "".join(f"\n{letter}. {text}" for letter, text in zip("ABC", options, strict=False))
    order = options if options[2:] else options[::-1]
    scored = [
        {"input": f"{n} {question}", "target_scores": {t: int(t == options[n % 2]) for t in order}}
        for n in N
    ]
    assert rows(load(scored)) == {(f"{n} {question}{listed}", "AB"[n % 2]) for n in N}
    first = [{"input": f"{n} {question}", "choices": options, "answer": 0} for n in N]
    assert rows(load(first)) == {(f"{n} {question}{listed}", "A") for n in N}
