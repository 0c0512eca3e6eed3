"""CSV and TSV."""

import csv
import io
from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path

from dyvec_tl.tasks.cells import MAX_CELL_LENGTH
from dyvec_tl.tasks.formats.text import read_text
from dyvec_tl.tasks.tables import HEADER_SEARCH_ROWS, Parts, ReadOptions, from_grid, header_row

_DELIMITERS = ",;\t|"


def read_delimited(path: Path, options: ReadOptions) -> Parts:
    text = read_text(path, options.encoding)
    previous = csv.field_size_limit(MAX_CELL_LENGTH)
    try:
        delimiter = options.delimiter or _find_delimiter(path, text, options)
        if len(delimiter) != 1 or delimiter in '"\r\n':
            raise ValueError(f"--delimiter {delimiter!r} must be one character, such as ';'.")
        return {"train": partial(from_grid, str(path), _parse(path, text, delimiter), options)}
    finally:
        csv.field_size_limit(previous)


def _parse(path: Path, text: str, delimiter: str) -> list[list[str]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    rows: list[list[str]] = []
    start, problem = 1, None
    try:
        for row in reader:
            rows.append(row)
            start = reader.line_num + 1
    except csv.Error as error:
        problem = error
    # Spreadsheets quote a TSV's cells, but scripts seldom do, and then a quote mark is text.
    if delimiter == "\t" and (problem or len(rows) < reader.line_num):
        literal = [line.split("\t") for line in text.split("\n")]
        widths = [len(row) for row in literal if any(row)]
        if len(set(widths[next(n for n, w in enumerate([*widths, 2]) if w > 1) :])) == 1:
            return literal
    if problem and "field limit" in str(problem):
        raise ValueError(
            f"{path}, line {start}: a cell is over the limit of {MAX_CELL_LENGTH:,} characters."
        )
    if problem:
        raise ValueError(
            f"{path}, line {start}: a quoted cell isn't closed properly ({problem}). "
            'Inside quotes, write a quote mark twice: "".'
        )
    return rows


def _find_delimiter(path: Path, text: str, options: ReadOptions) -> str:
    """The delimiter that reveals a header or, failing that, cuts the most rows to one width.

    ``csv.Sniffer`` won't do. It fails on a short file with a title, and cuts a TSV at its commas.
    """
    ranks = {}
    for delimiter in _DELIMITERS:
        reader = csv.reader(text[:MAX_CELL_LENGTH].split("\n"), delimiter=delimiter)
        head = list(islice(reader, HEADER_SEARCH_ROWS))
        widths = Counter(len(row) for row in head if len(row) > 1)
        names = options.count_names(head[header_row(head, options)])
        ranks[delimiter] = names, max(widths.values(), default=0), delimiter == "\t"
    best, second = sorted(ranks, key=ranks.__getitem__, reverse=True)[:2]
    if ranks[best] == ranks[second] and ranks[best][1]:
        raise ValueError(
            f"{path}: both {best!r} and {second!r} could separate the columns. "
            "Choose with --delimiter."
        )
    return best
