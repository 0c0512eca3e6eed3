"""Records, whose fields have names and types: JSON, Parquet, data sets and pandas frames."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dyvec_tl.tasks.cells import is_chat
from dyvec_tl.tasks.formats.grids import from_grid
from dyvec_tl.tasks.formats.text import check_size, read_text
from dyvec_tl.tasks.names import in_order, plain_name
from dyvec_tl.tasks.tables import Parts, ReadOptions, Table, columns_of, from_rows

MAX_DEPTH = 100

_MAX_COLUMNS = 20  # The keys of a larger object are inputs or ids.
_NOT_SPACE = re.compile(r"[^\s\ufeff]")


def read_json(path: Path, options: ReadOptions) -> Parts:
    """JSON or JSON Lines, whichever the file's name says."""
    values = _values(path, read_text(path, options.encoding))
    whole = values[0] if len(values) == 1 else values
    if not isinstance(whole, list | dict):
        raise ValueError(f"{path} must hold a list of rows, or one row on each line.")
    # A column, too, may be called train.
    if isinstance(whole, dict) and options.count_names(whole) < 2:
        parts = {k: v for k, v in whole.items() if _holds_rows(v) or isinstance(v, dict)}
        if in_order(parts):
            return {key: partial(_table, f"{path} ({key})", parts[key], options) for key in parts}
    return {"train": partial(_table, str(path), whole, options)}


def _holds_rows(value: Any) -> bool:
    """Whether this is a list of rows, or an object that keeps rows under their ids."""
    if isinstance(value, dict):
        return bool(value) and all(isinstance(row, dict) for row in value.values())
    return isinstance(value, list) and any(isinstance(row, dict | list) for row in value)


def _table(source: str, whole: Any, options: ReadOptions) -> Table:
    """The table in a list of rows, or in an object of any of the usual shapes."""
    if isinstance(whole, list):
        return _listed_rows(source, whole, options)
    header, data = whole.get("columns"), whole.get("data")  # As pandas writes orient="split".
    if isinstance(data, list) and all(isinstance(row, list) for row in [header, *data]):
        return from_rows(source, header, data)
    names = options.count_names(whole) if len(whole) <= _MAX_COLUMNS else 0
    kinds = set(map(type, whole.values()))
    # Natural Instructions' other lists only explain the task.
    nested = [key for key in whole if _holds_rows(whole[key])]
    nested = ["Instances"] if "Instances" in nested else nested
    if kinds == {dict} and (names or not nested):
        index = dict.fromkeys(key for column in whole.values() for key in column)
        if len(whole) <= _MAX_COLUMNS and (names or all(map(str.isdecimal, index))):  # pandas
            return _from_columns(source, {k: list(map(v.get, index)) for k, v in whole.items()})
        return _listed_rows(source, [{"key": key} | row for key, row in whole.items()], options)
    is_long = kinds == {list} and min(map(len, whole.values())) > 1
    if is_long and names and not any(map(is_chat, whole.values())):
        return _from_columns(source, whole)
    if names >= len(whole) / 2 or (names >= 2 and len(kinds) > 1):
        return _listed_rows(source, [whole], options)
    if len(nested) == 1:
        words = whole.get("Definition") or whole.get("task_prefix") or ""
        instruction = " ".join(map(str, words if isinstance(words, list) else [words])).strip()
        return replace(_table(source, whole[nested[0]], options), instruction=instruction)
    if nested:
        raise ValueError(
            f"{source} has several lists of rows, {nested[:8]}. Name the one to draw shots from "
            "train, and the one to score on test."
        )
    if names or (kinds == {list} and len(whole) <= _MAX_COLUMNS):
        raise ValueError(
            f"{source} could be one row, or map the inputs {list(whole)[:4]}, and so on, to their "
            'outputs. Write a list of rows, as in [["hot", "cold"], ["up", "down"]].'
        )
    return from_rows(source, ["input", "output"], whole.items())


def _listed_rows(source: str, rows: list[Any], options: ReadOptions) -> Table:
    rows = [row for row in rows if row is not None]
    if all(isinstance(row, list) for row in rows):
        first = [plain_name(cell) for row in rows[:1] for cell in row]
        has_header = first[:1] in (["input"], ["text"]) or options.count_names(first) >= 2
        if all(len(row) == 2 for row in rows) and not (has_header and options.header):
            return from_rows(source, ["input", "output"], rows)
        return from_grid(source, rows, options)
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise ValueError(f"{source}, row {number}: expected an object, but got {row!r:.40}.")
    for key in ("paragraphs", "qas"):  # SQuAD keeps its questions within its articles' paragraphs.
        if all(type(row.get(key)) is list and {*map(type, row[key])} <= {dict} for row in rows):
            rows = [row | {key: None} | part for row in rows for part in row[key]]
    return Table(source, columns_of(dict(enumerate(rows, 1))))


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
        if _depth(values) - 1 <= MAX_DEPTH:
            return values
    except RecursionError:
        pass
    except ValueError as error:
        place = (
            f", at {text[error.pos :][:20]!r}" if isinstance(error, json.JSONDecodeError) else ""
        )
        raise ValueError(
            f"{path} isn't valid JSON or JSON Lines: {error}{place}. JSON allows no comments, code "
            "fences, trailing commas or repeated keys."
        ) from None
    raise ValueError(
        f"{path} isn't valid JSON for a task: its nesting is over the limit of {MAX_DEPTH} levels. "
        "Save a flat list of rows."
    )


def _depth(value: Any) -> int:
    """How many lists and objects lie one inside another."""
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max((_depth(v) for v in inner if isinstance(v, list | dict)), default=0)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(built := dict(pairs)) < len(pairs):
        raise ValueError(f"an object repeats one of its keys, {[key for key, _ in pairs][:8]}")
    return built


def read_parquet(path: Path, options: ReadOptions) -> Parts:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_size(path, sum(group.total_byte_size for group in groups))
            table = file.read()
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} isn't a readable Parquet file: {error}") from None
    if b"huggingface" in (table.schema.metadata or {}):
        from datasets import Dataset

        return {"train": partial(from_frame, str(path), Dataset(table))}
    return {"train": partial(_from_columns, str(path), table.to_pydict())}


def from_frame(source: str, data: Any) -> Table:
    """A ``DataFrame``, or a ``Dataset`` with its ``ClassLabel`` numbers turned into their names."""
    if hasattr(data, "notna") and hasattr(data, "columns"):
        rows = data.astype(object).where(data.notna(), None).to_numpy().tolist()
        return from_rows(source, data.columns, rows)
    if not hasattr(data, "features") or not hasattr(data, "column_names"):
        raise ValueError(
            f"Can't make a task from a {type(data).__name__}. Give a name, a path, a Dataset or a "
            "DataFrame; plain (input, output) pairs go straight to fit."
        )
    columns = data.to_dict()
    for name, feature in data.features.items():
        if classes := dict(enumerate(getattr(feature, "names", ()))):
            # A hidden label is -1, which has no name.
            columns[name] = [classes.get(number) for number in columns[name]]
    return _from_columns(source, columns)


def _from_columns(source: str, columns: dict[str, list[Any]]) -> Table:
    if len(set(map(len, columns.values()))) > 1:
        raise ValueError(f"{source}: the columns {list(columns)[:8]} differ in length.")
    return from_rows(source, list(columns), zip(*columns.values(), strict=True))
