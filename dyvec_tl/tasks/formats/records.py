"""JSON and JSON Lines, whichever the file's name says."""

import json
import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from dyvec_tl.tasks.formats.text import read_text
from dyvec_tl.tasks.splits import in_order, split_of, warn_of_unread
from dyvec_tl.tasks.tables import INDEX_NAME, USUAL_NAMES, ReadOptions, Table, is_header, plain_name

MAX_DEPTH = 100

_MAX_COLUMNS = 20  # A lone object with more keys is no row.
_NOT_SPACE = re.compile(r"[^\s\ufeff]")


def read_json(path: Path, options: ReadOptions) -> list[Table]:
    values = _values(path, read_text(path, options.encoding))
    whole = values[0] if len(values) == 1 else values
    if not isinstance(whole, list | dict):
        raise ValueError(f"{path} must hold a list of rows, or one row on each line.")
    if isinstance(whole, list):
        return [_table(str(path), whole, options)]
    parts = [key for key, value in whole.items() if _holds_rows(value)]
    splits = in_order(parts)
    if splits and not is_header(parts, options):  # A column, too, may be called train.
        warn_of_unread(path, [key for key in whole if key in parts or split_of(key)], splits)
        return [_part(f"{path} ({split})", whole[split], options) for split in splits]
    is_line = path.suffix.lower() != ".json"
    return [_part(str(path), whole, options, is_line)]


def _holds_rows(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(row, dict | list) for row in value)
    return isinstance(value, dict) and bool(value)


def _part(source: str, whole: Any, options: ReadOptions, is_line: bool = False) -> Table:
    """The table in a list of rows, or in an object of any of the usual shapes."""
    if isinstance(whole, list):
        return _table(source, whole, options)
    lists = {key: value for key, value in whole.items() if isinstance(value, list)}
    if {"columns", "data"} <= lists.keys():  # pandas, orient="split"
        return Table(source, lists["data"], list(map(str, lists["columns"])))
    nested = [key for key, rows in lists.items() if _holds_rows(rows)]
    if "Instances" in nested:  # Natural Instructions, whose other lists only explain the task.
        nested = ["Instances"]
    if len(nested) > 1:
        raise ValueError(
            f"{source} has several lists of rows, {nested}. Name the one to draw shots from train, "
            "and the one to score on test."
        )
    if is_line and {"messages", "conversations"} & set(nested):
        return _table(source, [whole], options)
    if nested:
        warn_of_unread(source, list(filter(split_of, whole)), nested)
        words = whole.get("Definition") or whole.get("task_prefix") or ""
        instruction = " ".join(map(str, words if isinstance(words, list) else [words])).strip()
        return replace(_table(source, lists[nested[0]], options), instruction=instruction)
    if len(lists) == len(whole) or all(isinstance(column, dict) for column in whole.values()):
        return _table(source, _rows_of_columns(source, whole), options)
    if _is_one_row(source, list(whole), options, is_line):
        return _table(source, [whole], options)
    return Table(source, list(whole.items()), ["input", "output"])


def _is_one_row(source: str, keys: list[str], options: ReadOptions, is_line: bool) -> bool:
    """Whether a lone object's keys are columns. If not, they are inputs, as in a dictionary."""
    names = [name for name in map(plain_name, keys) if not INDEX_NAME.fullmatch(name)]
    usual = set(names) & {*USUAL_NAMES["input"], *USUAL_NAMES["output"]}
    if len(keys) > _MAX_COLUMNS:
        return False
    if options.input_column or options.output_column is not None:
        return True
    if not usual or len(names) <= 2:
        return bool(usual)
    doubt = f"{source} could be one row, or map the inputs {keys[:4]}, and so on, to their outputs."
    remedy = 'Write a list of rows, as in [["hot", "cold"], ["up", "down"]].'
    if not is_line:
        raise ValueError(f"{doubt} {remedy}")
    warnings.warn(f"{doubt} Took it for one row. {remedy}", stacklevel=2)
    return True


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
        is_too_deep = _depth(values) > MAX_DEPTH
    except RecursionError:
        is_too_deep = True
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path} isn't valid JSON or JSON Lines: {error}, at {text[error.pos :][:20]!r}. "
            "JSON allows no comments, code fences or trailing commas."
        ) from None
    except ValueError as error:
        raise ValueError(f"{path} isn't valid JSON or JSON Lines: {error}.") from None
    if is_too_deep:
        raise ValueError(
            f"{path} isn't valid JSON for a task: its nesting is over the limit of {MAX_DEPTH} "
            "levels. Save a flat list of rows."
        )
    return values


def _depth(values: list[Any]) -> int:
    """How many lists and objects lie one inside another."""
    depth = 0
    while nested := [value for value in values if isinstance(value, list | dict)]:
        depth += 1
        values = [
            v for value in nested for v in (value.values() if isinstance(value, dict) else value)
        ]
    return depth


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(built := dict(pairs)) < len(pairs):
        raise ValueError(f"an object repeats one of its keys, {[key for key, _ in pairs][:8]}")
    return built


def _rows_of_columns(source: str, whole: dict[str, Any]) -> list[dict[str, Any]]:
    """Rows from an object with a list, or a pandas index, for each column."""
    if all(isinstance(column, list) for column in whole.values()):
        if len(set(map(len, whole.values()))) > 1:
            raise ValueError(f"{source}: the columns {list(whole)[:8]} differ in length.")
        whole = {name: dict(enumerate(column)) for name, column in whole.items()}
    index = dict.fromkeys(key for column in whole.values() for key in column)
    if len(whole) > max(len(index), 3):
        warnings.warn(
            f"{source}: took the {len(whole)} keys for columns, which makes {len(index)} rows. If "
            "they are inputs, give each one output, as text.",
            stacklevel=2,
        )
    return [{name: column.get(key) for name, column in whole.items()} for key in index]


def _has_header(source: str, pairs: list[Any], options: ReadOptions) -> bool:
    """Whether a list of pairs begins with its columns' names."""
    if not pairs or not options.header:
        return False
    first = list(map(plain_name, pairs[0]))
    if first[0] not in ("input", "text") and not is_header(first, options):
        return False
    if first != ["input", "output"] and "label" not in first:
        warnings.warn(
            f"{source}: took {pairs[0]!r:.60} for a header. If it is data, pass --no-header.",
            stacklevel=2,
        )
    return True


def _table(source: str, rows: list[Any], options: ReadOptions) -> Table:
    rows = [row for row in rows if row is not None]
    if all(isinstance(row, list) for row in rows):
        is_pairs = all(len(row) == 2 for row in rows) and not _has_header(source, rows, options)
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
