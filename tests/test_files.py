"""Users' files, as they are really saved."""

import ast
import datetime
import json
import re
import shlex
import warnings
from argparse import ArgumentParser

import datasets
import openpyxl
import pandas as pd
import pytest

import dyvec_tl as dv
from dyvec_tl.cli.flags import add_task, task_from
from dyvec_tl.files import check_distinct
from dyvec_tl.tasks.formats import text as text_format
from dyvec_tl.tasks.sources import source_files

ROWS = [("007", "1.50"), ("true", "NA"), ("None", "2024-01-02"), ("café, au lait", 'a "b"')]
CSV = 'input,output\n007,1.50\ntrue,NA\nNone,2024-01-02\n"café, au lait","a ""b"""\n'
TSV = "".join(f"{x}\t{y}\n" for x, y in [("input", "output"), *ROWS])
RECORDS = [{"input": x, "output": y} for x, y in ROWS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
FRAME = pd.DataFrame(RECORDS)


def rows_of(source, **options):
    task = dv.load_task(source, **options)
    return sorted(task.train + task.test)


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (path := tmp_path / name).write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return path

    return save


@pytest.fixture
def workbook(tmp_path):
    def save(formats=None, **sheets):
        book = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
            for cell, number_format in (formats or {}).items():
                sheet[cell].number_format = number_format
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return save


SAME_ROWS = {
    "clean.csv": CSV,
    "SHOUTED.CSV": CSV,
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + TSV.replace("\t", ";"),
    "titled.csv": "My study,\n\n" + CSV + ",\n\n",
    "spaced.csv": CSV.replace("input,output", " Sentence , LABEL").replace('","', '", "'),
    "joined.csv": CSV + "input,output\n",
    "indexed.csv": FRAME.rename(columns={"output": "gold"}).assign(ID=range(4)).to_csv(),
    "plain.tsv": TSV,
    "quoted.tsv": FRAME.to_csv(sep="\t", index=False),
    "lines.jsonl": LINES.replace('"1.50"', "1.50").replace('"true"', "true") + "\n",
    "lines.json": "\ufeff" + LINES.replace("input", "Input", 1),
    "records.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"name": "x", "examples": RECORDS}),
    "pairs.json": json.dumps(ROWS),
    "columns.json": FRAME.to_json(),
    "flagged.json": FRAME.assign(train=True).to_json(),
    "split.json": FRAME.to_json(orient="split"),
    "frame.parquet": FRAME.set_axis([5, 7, 8, 1]).to_parquet(),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_every_way_of_saving_gives_the_same_rows(saved, name):
    assert rows_of(saved(name, SAME_ROWS[name])) == sorted(ROWS)


def test_frames_and_data_sets():
    assert rows_of(FRAME) == rows_of(datasets.Dataset.from_list(RECORDS)) == sorted(ROWS)
    gappy = pd.DataFrame({"text": ["a", "b", "c"], "label": [1, None, 0]})
    with pytest.warns(UserWarning, match="left out 1 rows"):
        assert rows_of(gappy) == [("a", "1"), ("c", "0")]


def test_class_numbers_become_names_in_parquet_too(tmp_path):
    data = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]})
    data = data.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    data.to_parquet(tmp_path / "d.parquet")
    assert rows_of(data) == rows_of(tmp_path / "d.parquet") == [("a", "yes"), ("b", "no")]


def test_a_workbooks_cells_read_as_they_are_shown(workbook):
    rows = [
        ["A title"],
        [],
        ["Text", "Label"],
        [7, 1.5],
        ["true", "NA"],
        ["None", datetime.date(2024, 1, 2)],
        ROWS[3],
    ]
    path = workbook({"A4": "000", "B4": "0.00"}, notes=[["Read me"]], data=rows)
    assert rows_of(path) == sorted(ROWS)


def test_sheets(workbook):
    first, second = [("input", "output"), *ROWS[:3]], [("input", "output"), ROWS[3]]
    assert dv.load_task(workbook(Train=first, Test=second)).test == ROWS[3:]
    with pytest.raises(ValueError, match="--sheet"):
        dv.load_task(workbook(a=first, b=second))
    assert rows_of(workbook(a=first, b=second), sheet="b") == ROWS[3:]


def test_quote_marks_in_a_raw_tsv_are_text(saved):
    path = saved("raw.tsv", 'input\toutput\n"open\t1\nshut"\t0\n')
    assert rows_of(path) == [('"open', "1"), ('shut"', "0")]


@pytest.mark.parametrize(
    ("name", "content", "message", "options", "wanted"),
    [
        ("a.csv", "hot,cold\nup,down\n", "--no-header", {"header": False}, ("hot", "cold")),
        (
            "a.csv",
            "word,twin\nhot,cold\n",
            "--input-column",
            {"input_column": "Word"},
            ("hot", "cold"),
        ),
        (
            "a.csv",
            "text,label,answer\na,b,c\n",
            "--output-column",
            {"output_column": 3},
            ("a", "c"),
        ),
        (
            "a.csv",
            "input,output\né,a\n".encode("cp1252"),
            "--encoding",
            {"encoding": "cp1252"},
            ("é", "a"),
        ),
        (
            "a.tsv",
            "input\toutput\na\tb".encode("utf-16-le"),
            "--encoding",
            {"encoding": "utf-16-le"},
            ("a", "b"),
        ),
        (
            "a.csv",
            "a,b;c\nd,e;f\n",
            "--delimiter",
            {"delimiter": ";", "header": False},
            ("a,b", "c"),
        ),
        (
            "a.csv",
            '"3","Title","Body"\n',
            "--no-header",
            {
                "header": False,
                "input_column": [2, 3],
                "output_column": 1,
                "label_map": {3: "Business"},
            },
            ("Title Body", "Business"),
        ),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(
    saved, name, content, message, options, wanted
):
    with pytest.raises(ValueError, match=message):
        dv.load_task(saved(name, content))
    assert rows_of(saved(name, content), **options)[0] == wanted


def test_a_word_pair_far_down_is_no_header(saved):
    with pytest.raises(ValueError, match="--no-header"):
        dv.load_task(saved("a.csv", "a,b\nc,d\ne,f\ng,h\nquestion,answer\ni,j\n"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "input,output\n", "no row with both"),
        ("a.csv", "input\nhot\n", "no row with two cells"),
        ("a.csv", "input,output\na,b\nwell, yes,c\n", "row 3: has 3 cells"),
        ("a.csv", 'input,output\n"a,b\nc,d\n', "line 2: a quoted cell"),
        ("a.csv", "input,output\n" + "x" * 1_000_001 + ",b", "limit of 1,000,000"),
        ("a.json", json.dumps([["x" * 1_000_001, "b"]]), "limit is 1,000,000"),
        (
            "a.json",
            json.dumps([{"text": "q", "A": "x" * 1_000_001, "B": "b", "label": "B"}]),
            "limit is",
        ),
        ("a.csv", "text,A,B,C,label\nq,,b,c,A\n", "names none of its options"),
        ("a.jsonl", LINES + '{"input": ', "line 5"),
        ("a.jsonl", '{"input": ["a"], "output": "b"}\n' * 2, "row 1: holds"),
        ("a.jsonl", '{"input": "a", "input": "b"}', "repeats"),
        ("a.jsonl", '{"input": "\\ud800", "output": "b"}', "row 1"),
        ("a.json", "[" * 10**5, "isn't valid JSON"),
        ("a.xlsx", CSV, "isn't a readable xlsx"),
        ("a.parquet", CSV, "isn't a readable Parquet"),
        ("a.train", "DESC:def What is it ?", r"\.csv"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_gets_its_cause(saved, name, content, message):
    with pytest.raises(ValueError, match=message):
        dv.load_task(saved(name, content))


def test_the_size_limit_counts_what_a_workbook_unpacks_to(workbook, monkeypatch):
    path = workbook(data=[("input", "output"), ("a" * 30_000, "b")])
    monkeypatch.setattr(text_format, "MAX_FILE_BYTES", path.stat().st_size + 1)
    with pytest.raises(ValueError, match="the limit is"):
        dv.load_task(path)


def test_accents_are_the_same_however_they_are_stored(saved):
    assert rows_of(saved("a.csv", CSV.replace("é", "e\u0301"))) == sorted(ROWS)


@pytest.mark.filterwarnings("ignore:.*took row 1 for the header")
def test_a_first_row_of_data_is_no_header(saved):
    path = saved("a.csv", "".join(f"row {n},{'01'[n % 2]}\n" for n in range(10)))
    for options in ({}, {"input_column": 1, "output_column": 2}):
        with pytest.raises(ValueError, match=r"row is data, pass --no-header"):
            dv.load_task(path, **options)
        assert rows_of(path, header=False, **options) == pairs("01" * 5)
    assert rows_of(path, output_column="0", input_column="row 0") == pairs("01" * 5)[1:]


def table(labels, prefix="row", header="text,label"):
    return header + "\n" + "".join(f"{prefix} {n},{label}\n" for n, label in enumerate(labels))


def pairs(labels, prefix="row"):
    return [(f"{prefix} {n}", label) for n, label in enumerate(labels)]


def quietly(source, **options):
    with warnings.catch_warnings(action="error"):
        return dv.load_task(source, **options)


def test_an_object_that_maps_inputs_to_outputs(saved):
    words = {"sun": "soleil", "moon": "lune", "no": "non"}
    assert rows_of(saved("a.json", json.dumps(words))) == sorted(words.items())
    split = saved("a.json", json.dumps({"train": words, "dev": {"star": "étoile"}}))
    assert quietly(split).test == [("star", "étoile")]
    words |= {"text": "texte", "target": "cible"}
    with pytest.raises(ValueError, match="could be one row"):
        dv.load_task(saved("a.json", json.dumps(words)))
    for name, whole in {"a.jsonl": words, "a.json": {x: [y] for x, y in words.items()}}.items():
        with pytest.raises(ValueError, match="could be one row"):
            dv.load_task(saved(name, json.dumps(whole)))
    words |= dict(pairs("abcdefghijklmnopqrst"))
    assert rows_of(saved("a.json", json.dumps(words))) == sorted(words.items())


def test_a_header_above_json_pairs(saved):
    assert rows_of(saved("a.json", json.dumps([("sentence", "label"), *ROWS]))) == sorted(ROWS)
    path = saved("a.json", json.dumps([("text", "texte"), *ROWS]))
    with pytest.warns(UserWarning, match="--no-header"):
        dv.load_task(path)
    assert ("text", "texte") in rows_of(path, header=False)


def test_json_nesting_has_a_limit(saved):
    def nested(depth):
        deep = "[" * (depth - 1) + "]" * (depth - 1)
        return saved("a.jsonl", f'{{"input": "a", "output": "b", "x": {deep}}}\n' * 2)

    assert rows_of(nested(100)) == [("a", "b")]
    for depth in (101, 10**5):
        with pytest.raises(ValueError, match="limit of 100 levels"):
            dv.load_task(nested(depth))


@pytest.fixture(params=["folder", "json", "workbook", "frames"])
def in_parts(request, saved, workbook):
    """Puts lists of labels into one source, as its files, lists, sheets or splits."""

    def put(**parts):
        rows = {name: pairs(labels, name) for name, labels in parts.items()}
        frames = {name: pd.DataFrame(r, columns=["text", "label"]) for name, r in rows.items()}
        if request.param == "folder":
            paths = [saved(f"{n}.csv", f.to_csv(index=False)) for n, f in frames.items()]
            return paths[0].parent
        if request.param == "json":
            return saved("a.json", json.dumps(rows))
        if request.param == "workbook":
            return workbook(**{name: [("text", "label"), *r] for name, r in rows.items()})
        return frames

    return put


@pytest.mark.parametrize("name", ["val", "Valid", "dev", "eval", "test_set", "held-out"])
def test_other_names_for_held_out_rows(in_parts, name):
    assert quietly(in_parts(train="abab", **{name: "ba"})).test == pairs("ba", name)


@pytest.mark.parametrize("name", ["val", "test_hard", "extra"])
def test_an_unread_part_is_named(in_parts, name):
    with pytest.warns(UserWarning, match=f"didn't read .*{name}"):
        task = dv.load_task(in_parts(train="abab", test="ba", **{name: "ab"}))
    assert task.test == pairs("ba", "test")


@pytest.mark.parametrize("hidden", [-1, "-1.0", "?", None, "withheld"])
def test_hidden_labels_give_way_in_any_format(in_parts, hidden):
    with pytest.warns(UserWarning, match="missing or hidden"):
        task = dv.load_task(in_parts(train="abab", test=[hidden] * 2, dev="ba"))
    assert (task.test, task.labels) == (pairs("ba", "dev"), ("a", "b"))


def test_what_else_a_folder_holds(saved):
    folder = saved("train.csv", table("abab")).parent
    for name in ("README.txt", "._test.csv", "fit.py"):
        saved(name, "x")
    quietly(folder)
    saved("test.csv.gz", "x")
    with pytest.warns(UserWarning, match=r"didn't read \['test.csv.gz'\]"):
        dv.load_task(folder)


@pytest.mark.parametrize("labels", ["ab" * 5, "abcdefghij"])
@pytest.mark.parametrize("test", ["text\nx\ny\n", "id,text\n1,x\n", "PassengerId,text\n1,x\n2,y\n"])
def test_a_test_file_without_outputs_is_set_aside(saved, labels, test):
    saved("train.csv", table(labels))
    with pytest.warns(UserWarning, match="missing or hidden"):
        assert rows_of(saved("test.csv", test).parent) == pairs(labels)


def test_a_test_file_is_read_by_the_training_files_columns(saved):
    saved("train.csv", table("abab", header="text,gold"))
    assert quietly(saved("test.csv", "label,gold,text\nb,a,x\n").parent).test == [("x", "a")]
    folder = saved("test.csv", "gold,text\na,x\n").parent
    assert quietly(folder, input_column=1, output_column=2).test == [("x", "a")]
    with pytest.raises(ValueError, match="has 3 cells"):
        dv.load_task(saved("test.csv", "text,gold\nx,a\ny,z,b\n").parent)
    for header in ("text,truth", "text,label", "sentence,gold"):
        with pytest.raises(ValueError, match="same names"):
            dv.load_task(saved("test.csv", f"{header}\nx,a\n").parent)


def test_test_labels_are_checked_against_the_training_labels(in_parts):
    with pytest.raises(ValueError, match="none of the training rows'"):
        dv.load_task(in_parts(train="abab", test="01"))
    with pytest.warns(UserWarning, match="left out 1 rows"):
        assert dv.load_task(in_parts(train="abab", test="a?")).labels == ("a", "b")
    with pytest.warns(UserWarning, match=r"no training row has the test labels \['c'\]"):
        dv.load_task(in_parts(train="abab", test="acc"))
    source = in_parts(train="abab", test="a" * 10)
    with pytest.raises(ValueError, match=r"every test row has the label 'a'.*--label-map=a=a"):
        dv.load_task(source)
    assert quietly(source, label_map={"a": "a"}).test == pairs("a" * 10, "test")
    assert quietly(in_parts(train=[1, -1] * 2, test=["-1.0", "1.0"])).labels == ("-1", "1")


def test_a_whole_number_is_one_label_however_it_is_spelled(saved):
    path = saved("a.csv", table(["1", "1.0", "0.00", "0e0"] * 2))
    assert rows_of(path) == pairs("11001100")
    assert rows_of(path, label_map={0: "n", 1: "y"}) == pairs("yynnyynn")
    assert rows_of(path, classification=False)[1] == ("row 1", "1.0")


@pytest.mark.parametrize("missing", ["NaN", "nan", "NULL", "<NA>", "#REF!", "#N/A"])
@pytest.mark.parametrize("labels", [["0", "1"], ["good", "bad"]])
def test_a_missing_value_is_no_class(saved, labels, missing):
    path = saved("a.csv", table(labels * 4 + [missing] * 4))
    with pytest.warns(UserWarning, match="left out 4 rows"):
        task = dv.load_task(path)
    assert (set(task.labels), task.dropped) == (set(labels), {"no output": 4})
    assert missing in quietly(path, label_map={missing: missing}).labels


@pytest.mark.parametrize(
    ("labels", "slip", "meant"),
    [
        (["good", "bad"], "Good.", "good"),
        (["not spam", "spam"], "NOT_SPAM", "not spam"),
        (["positive", "negative"], "postive", "positive"),
        (["good", "bad"], "\uff47\uff4f\uff4f\uff44", "good"),
        (["0.5", "5"], ".50", "0.5"),
        (["0", "1"], "n/a", None),
        (["0", "1"], "about 1", None),
        (["0", "1", "2"], "-1", None),
        (["good", "bad"], "?", None),
    ],
)
@pytest.mark.filterwarnings("ignore:.*left out")
def test_a_slip_is_refused_with_the_label_maps_that_settle_it(saved, labels, slip, meant):
    path = saved("a.csv", table([*labels * 6, slip]))
    with pytest.raises(ValueError, match="slips or missing values") as caught:
        dv.load_task(path)
    mend, keep = map(ast.literal_eval, re.findall(r"label_map=(\{.*?\})", str(caught.value)))
    assert rows_of(path, label_map=mend) == sorted(pairs(labels * 6 + [meant] * bool(meant)))
    assert rows_of(path, label_map=keep) == sorted(pairs([*labels * 6, slip]))
    add_task(parser := ArgumentParser())
    flag = shlex.split(re.search("`(--.*?)`", str(caught.value))[1])
    assert task_from(parser.parse_args([str(path), *flag])) == dv.load_task(path, label_map=mend)


@pytest.mark.parametrize(
    "labels",
    [
        ["C", "C++", "C#"] * 4,
        ["<=50K", ">50K"] * 4,
        ["-1", "0", "1"] * 4,
        ["none", "mild", "severe"] * 4,
        ["EU", "AS", "NA"] * 4,
        ["related"] * 12 + ["unrelated"] * 3,
        ["joy", "anger"] * 6 + ["surprise"],
    ],
)
def test_classes_that_are_rare_or_alike_are_no_slips(saved, labels):
    assert set(quietly(saved("a.csv", table(labels))).labels) == set(labels)


def test_a_label_map_that_is_off_by_one_is_refused(saved):
    with pytest.raises(ValueError, match="must give words"):
        dv.load_task(saved("a.csv", table("1212")), label_map={0: "no", 1: "yes"})


def test_a_workbooks_errors_and_totals(workbook):
    with pytest.warns(UserWarning, match="left out 1 rows"):
        assert rows_of(workbook(a=[("text", "label"), ("x", "#N/A"), ("y", 1)])) == [("y", "1")]
    with pytest.warns(UserWarning, match="totals"):
        task = dv.load_task(workbook(a=[("text", "label"), ("x", 1), ("y", 2), ("Total", 3)]))
    assert sorted(task.train + task.test) == [("x", "1"), ("y", "2")]
    assert task.dropped == {"totals": 1}


@pytest.mark.parametrize("last", [",Grand total:,55", "Sum,10 rows,55", ',TOTAL (10),"1,055.5"'])
def test_totals_are_no_example(saved, last):
    body = "id,input,output\n" + "".join(f"{n},row {n},{n + 1}\n" for n in range(10))
    with pytest.warns(UserWarning, match="totals"):
        assert rows_of(saved("a.csv", body + last)) == pairs(map(str, range(1, 11)))
    assert ("sum", "3") in rows_of(saved("a.csv", body + ",sum,3"))


@pytest.mark.parametrize(
    "extra",
    [
        {"text": ["2 +"] * 4, "more": [1, 2, 3, 4]},
        {"story": [f"It rained for {n} days" for n in range(4)]},
        {"故事": [f"那年夏天一连下了{n}天的大雨" for n in range(4)]},
        {"choice_a": list("pqrs")},
    ],
)
def test_an_unread_column_that_the_task_needs_is_refused(extra):
    plain = pd.DataFrame({"text": list("wxyz"), "label": list("3456")})
    quietly(plain.assign(user_id=range(4), day="2024-01-02", site=["a.org/b/c", "d"] * 2))
    with pytest.raises(ValueError, match=f"may need '{list(extra)[-1]}'"):
        dv.load_task(plain.assign(**extra))
    quietly(plain.assign(**extra), input_column=list(dict.fromkeys(["text", *extra])))


@pytest.mark.parametrize(
    "mark",
    [
        lambda split: {"split": split},
        lambda split: {"Set": split.title().replace("Test", "Dev")},
        lambda split: {"usage": f"{split}ing data"},
        lambda split: {"meta": {"fold": split}},
    ],
)
def test_a_column_of_marks_decides_the_split(saved, mark):
    rows, splits = pairs("ab" * 6), ["train", "Train.", "test"] * 4
    records = [{"text": x, "mood": y} | mark(s) for (x, y), s in zip(rows, splits, strict=True)]
    task = quietly(saved("a.json", json.dumps(records)))
    assert (task.test, len(task.train), task.dropped) == (rows[2::3], 8, {})


def test_marks_that_are_left_over_or_unclear():
    frame = pd.DataFrame(pairs("ab" * 6), columns=["text", "label"])
    marked = frame.assign(split=["train"] * 6 + ["dev", "dev", "test", "test", "spare", None])
    with (
        pytest.warns(UserWarning, match=r"didn't read \['dev', 'spare'\]"),
        pytest.warns(UserWarning, match="left out 4 rows"),
    ):
        task = dv.load_task(marked)
    assert (task.test, task.dropped) == (pairs("ab" * 6)[8:10], {"another split": 4})
    assert quietly(marked, ignore_column="split") == quietly(frame)
    for name, marks in {"split": [1, 1, 2] * 4, "is_test": [False, False, True] * 4}.items():
        with pytest.raises(ValueError, match="seems to give a split"):
            dv.load_task(frame.assign(**{name: marks}))
    vehicles = frame.assign(label=["train", "test"] * 6, id=range(12))
    assert quietly(vehicles).labels == ("test", "train")


def test_ids_arent_taken_for_outputs(saved):
    with pytest.raises(ValueError, match="can't tell which"):
        dv.load_task(saved("a.csv", table("123", header="text,TweetId")))


def test_an_output_may_not_be_an_input(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    task, other = saved("a.csv", CSV), saved("b.csv", CSV)
    (tmp_path / "soft").symlink_to(task)
    (tmp_path / "hard").hardlink_to(task)
    for output in (task, "a.csv", "~/a.csv", "soft", "hard"):
        with pytest.raises(ValueError, match="overwrite the input"):
            check_distinct(output, None, "missing", other, "~/a.csv")
    check_distinct(other, None, "missing", task)
    check_distinct("missing", "missing")


def test_the_files_of_a_source(saved, tmp_path):
    val, train, _ = (saved(name, CSV) for name in ("val.csv", "train.csv", "other.csv"))
    assert source_files(tmp_path) == source_files(tmp_path.name, tmp_path.parent) == [train, val]
    assert source_files(str(val)) == [val]
    assert [path.name for path in source_files("demo-antonym")] == ["antonym.csv"]
    assert source_files(FRAME) == source_files("lab/set") == source_files("ade", tmp_path) == []


def test_advice_about_flags_tells_python_users_the_arguments(saved):
    with pytest.raises(ValueError, match="--input-column") as caught:
        dv.load_task(saved("a.csv", "word,twin\nhot,cold\n"))
    assert "input_column=" in caught.value.__notes__[0]
