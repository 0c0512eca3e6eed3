"""JSON and JSON Lines, whichever the file's name says."""

import json
import re
from pathlib import Path
from typing import Any

from dyvec_tl.tasks.formats.text import read_text
from dyvec_tl.tasks.tables import ReadOptions, Table, plain_name

_NOT_SPACE = re.compile(r"[^\s\ufeff]")


def read_json(path: Path, options: ReadOptions) -> list[Table]:
    values = _values(path, read_text(path, options.encoding))
    whole = values[0] if len(values) == 1 else values
    if isinstance(whole, list):
        return [_table(str(path), whole)]
    if not isinstance(whole, dict):
        raise ValueError(f"{path} must hold a list of rows, or one row on each line.")
    lists = {key: value for key, value in whole.items() if isinstance(value, list)}
    splits = {plain_name(key): value for key, value in lists.items()}
    if {"train", "test"} <= splits.keys():
        return [_table(f"{path} ({split})", splits[split]) for split in ("train", "test")]
    if {"columns", "data"} <= lists.keys():  # pandas, orient="split"
        return [Table(str(path), lists["data"], list(map(str, lists["columns"])))]
    nested = [key for key, rows in lists.items() if rows and isinstance(rows[0], dict | list)]
    if len(nested) > 1:
        raise ValueError(f"{path} has several lists of rows, {nested}. Name them train and test.")
    return [_table(str(path), lists[nested[0]] if nested else _rows_of_columns(path, whole))]


def _values(path: Path, text: str) -> list[Any]:
    """Each top-level value. Numbers stay as they were typed, so 1.50 keeps its zero."""
    decoder = json.JSONDecoder(
        parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=_object
    )
    values, end = [], 0
    try:
        while found := _NOT_SPACE.search(text, end):
            value, end = decoder.raw_decode(text, found.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} isn't valid JSON or JSON Lines: {error}.") from None
    return values


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(built := dict(pairs)) < len(pairs):
        raise ValueError(f"an object repeats one of its keys, {[key for key, _ in pairs][:8]}")
    return built


def _rows_of_columns(path: Path, whole: dict[str, Any]) -> list[dict[str, Any]]:
    """Rows from an object with a list, or a pandas index, for each column; or from a lone row."""
    if all(isinstance(column, list) for column in whole.values()):
        if len(set(map(len, whole.values()))) > 1:
            raise ValueError(f"{path}: the columns {list(whole)} differ in length.")
        whole = {name: dict(enumerate(column)) for name, column in whole.items()}
    if not all(isinstance(column, dict) for column in whole.values()):
        return [whole]
    index = dict.fromkeys(key for column in whole.values() for key in column)
    return [{name: column.get(key) for name, column in whole.items()} for key in index]


def _table(source: str, rows: list[Any]) -> Table:
    rows = [row for row in rows if row is not None]
    if all(isinstance(row, list) for row in rows):
        first = list(map(plain_name, rows[0])) if rows else []
        is_pairs = all(len(row) == 2 for row in rows) and first[:1] not in (["input"], ["text"])
        return Table(source, rows, ["input", "output"] if is_pairs else None)
    spellings: dict[str, dict[str, None]] = {}
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise ValueError(f"{source}, row {number}: expected an object, but got {row!r:.40}.")
    for key in dict.fromkeys(key for row in rows for key in row):
        spellings.setdefault(plain_name(key), {})[key] = None
    # "Input" on some lines and "input" on others is one column, unless a line has both.
    columns: list[list[str]] = []
    for keys in spellings.values():
        apart = len(keys) > 1 and any(len(keys.keys() & row.keys()) > 1 for row in rows)
        columns += [[key] for key in keys] if apart else [list(keys)]
    place = {key: n for n, keys in enumerate(columns) for key in keys}
    cells: list[list[Any]] = [[None] * len(columns) for _ in rows]
    for row, line in zip(rows, cells, strict=True):
        for key, value in row.items():
            line[place[key]] = value
    return Table(source, cells, [keys[0] for keys in columns])
