"""Grids of cells, which may begin with a title and a header: CSV, TSV and Excel workbooks."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from dyvec_tl.tasks.cells import MAX_CELL_LENGTH, is_filled
from dyvec_tl.tasks.formats.text import check_size, read_text
from dyvec_tl.tasks.names import in_order, plain_name
from dyvec_tl.tasks.tables import Parts, ReadOptions, Table, from_rows

_HEADER_SEARCH_ROWS = 50
_MAX_TITLE_ROWS = 3
_DELIMITERS = ",;\t|"
_FIXED_POINT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")


def from_grid(source: str, rows: Sequence[Sequence[Any]], options: ReadOptions) -> Table:
    """The table in rows that may begin with a title and a header."""
    if not options.header:
        head = rows[:_HEADER_SEARCH_ROWS]
        filled = [n for row in head for n, cell in enumerate(row, 1) if is_filled(cell)]
        return from_rows(source, range(1, max(filled, default=0) + 1), rows)
    start = _header_row(rows, options)
    names = [plain_name(cell) for cell in rows[start] if is_filled(cell)]
    has_title = any(sum(map(is_filled, row)) >= 2 for row in rows[:start])
    is_word_pair = len(names) == 2 and names[1][:-1] == names[0]  # As in "sentence, sentences".
    is_by_number = any(options.columns.values()) and not options.count_names(names)
    if has_title or is_word_pair or is_by_number:
        warnings.warn(
            f"{source}: took row {start + 1} for the header, and read only the rows below it. If "
            "the file has no header, pass --no-header.",
            stacklevel=2,
        )
    table = from_rows(source, rows[start], rows[start + 1 :], start + 2)
    return Table(source, table.columns, has_header_row=True)


def _header_row(rows: Sequence[Sequence[Any]], options: ReadOptions) -> int:
    """The header's place among the rows."""
    widths = [sum(map(is_filled, row)) for row in rows[:_HEADER_SEARCH_ROWS]]
    wide = [n for n, width in enumerate(widths) if width >= 2][: _MAX_TITLE_ROWS + 1]
    # A title may fill two cells. Far down, though, "question, answer" is a row of antonyms.
    named = [n for n in wide if options.count_names(rows[n]) >= 2]
    return (named or wide or [widths.index(max(widths))])[0]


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
        head = list(islice(reader, _HEADER_SEARCH_ROWS))
        widths = Counter(len(row) for row in head if len(row) > 1)
        names = options.count_names(head[_header_row(head, options)])
        ranks[delimiter] = names, max(widths.values(), default=0), delimiter == "\t"
    best, second = sorted(ranks, key=ranks.__getitem__, reverse=True)[:2]
    if ranks[best] == ranks[second] and ranks[best][1]:
        raise ValueError(
            f"{path}: both {best!r} and {second!r} could separate the columns. "
            "Choose with --delimiter."
        )
    return best


def read_workbook(path: Path, options: ReadOptions) -> Parts:
    sheets = _sheets(path)
    if options.sheet is not None and options.sheet not in sheets:
        raise ValueError(f"{path} has no sheet {options.sheet!r}; choose from {list(sheets)}.")
    filled = {name: rows for name, rows in sheets.items() if any(map(any, rows))}
    if not filled or options.sheet not in (None, *filled):
        raise ValueError(f"{path} is empty.")
    parts: Parts = {
        name: partial(from_grid, f"{path} (sheet {name})", rows, options)
        for name, rows in filled.items()
    }
    if options.sheet is None and in_order(parts):
        return parts
    # A sheet of notes has no header with a column's usual name.
    headers = {name: rows[_header_row(rows, options)] for name, rows in filled.items()}
    tables = [name for name in filled if options.count_names(headers[name])] or list(filled)
    if options.sheet is None and len(tables) > 1:
        raise ValueError(f"{path} has the sheets {list(filled)}. Choose one with --sheet.")
    return {"train": parts[options.sheet or tables[0]]}


def _sheets(path: Path) -> dict[str, list[list[str]]]:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            check_size(path, sum(member.file_size for member in archive.infolist()))
        with closing(load_workbook(path, read_only=True, data_only=True)) as book:
            sheets = {}
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs record too small a size.
                sheets[sheet.title] = [list(map(_shown, row)) for row in sheet.iter_rows()]
            return sheets
    except (zipfile.BadZipFile, KeyError, ParseError, OSError) as error:
        raise ValueError(
            f"{path} isn't a readable xlsx workbook ({error}). Save it again."
        ) from None


def _shown(cell: Any) -> str:
    """A cell as the spreadsheet shows it, so that 007 and 1.50 keep their zeros."""
    from openpyxl.utils.escape import unescape

    value = None if cell.data_type == "e" else cell.value  # An error, such as #N/A, is no value.
    if value is None or isinstance(value, str):
        return unescape(value or "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return str(value)
    if fixed := _FIXED_POINT.fullmatch(cell.number_format or ""):
        thousands, digits, decimals, percent = fixed.groups("")
        width = len(digits) + (len(decimals) + 1 if decimals else 0) + len(percent)
        return f"{value:0{width}{',' if thousands else ''}.{len(decimals)}{percent or 'f'}}"
    return f"{value:.15g}" if isinstance(value, float) else str(value)
