"""Typed tables: Parquet files, ``datasets`` data sets and pandas frames."""

from functools import partial
from pathlib import Path
from typing import Any

from dyvec_tl.tasks.formats.text import check_size
from dyvec_tl.tasks.tables import Parts, ReadOptions, Table, from_rows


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
    return {"train": partial(from_columns, str(path), table.to_pydict())}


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
    return from_columns(source, columns)


def from_columns(source: str, columns: dict[str, list[Any]]) -> Table:
    if len(set(map(len, columns.values()))) > 1:
        raise ValueError(f"{source}: the columns {list(columns)[:8]} differ in length.")
    return from_rows(source, list(columns), zip(*columns.values(), strict=True))
