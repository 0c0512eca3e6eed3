"""Typed tables: Parquet files, ``datasets`` data sets and pandas frames."""

from pathlib import Path
from typing import Any

from dyvec_tl.tasks.formats.text import check_size
from dyvec_tl.tasks.tables import ReadOptions, Table


def read_parquet(path: Path, options: ReadOptions) -> list[Table]:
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

        return [from_dataset(str(path), Dataset(table))]
    return [_from_columns(str(path), table.to_pydict())]


def from_dataset(source: str, dataset: Any) -> Table:
    """A ``datasets.Dataset``, with ``ClassLabel`` numbers turned into their names."""
    columns = dataset.to_dict()
    for name, feature in dataset.features.items():
        if classes := dict(enumerate(getattr(feature, "names", ()))):
            # A hidden label is -1, which has no name.
            columns[name] = [classes.get(number) for number in columns[name]]
    return _from_columns(source, columns)


def from_dataframe(source: str, frame: Any) -> Table:
    cells = frame.astype(object).where(frame.notna(), None)
    return Table(source, cells.to_numpy().tolist(), list(map(str, frame.columns)))


def _from_columns(source: str, columns: dict[str, list[Any]]) -> Table:
    return Table(source, list(zip(*columns.values(), strict=True)), list(columns))
