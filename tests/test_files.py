"""Users' files, as they are really saved."""

import datetime
import json

import datasets
import openpyxl
import pandas as pd
import pytest

import dyvec_tl as dv
from dyvec_tl.tasks.formats import text as text_format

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
        ("a.jsonl", LINES + '{"input": ', "line 5"),
        ("a.jsonl", '{"input": "a", "output": ["b"]}\n' * 2, "row 1: holds"),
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


def test_likely_slips_get_a_warning(saved):
    lines = "".join(f"row {n},{label}\n" for n, label in enumerate(["good", "bad"] * 5))
    with pytest.warns(UserWarning, match=r"\['Good.', 'good'\] differ only"):
        dv.load_task(saved("a.csv", f"text,label\n{lines}last,Good."))
    with pytest.warns(UserWarning, match="--no-header"):
        dv.load_task(saved("a.csv", lines), input_column=1, output_column=2)
