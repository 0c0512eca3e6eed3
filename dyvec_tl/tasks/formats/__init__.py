"""From a file to tables."""

from collections.abc import Callable
from pathlib import Path

from dyvec_tl.tasks.formats.grids import read_delimited, read_workbook
from dyvec_tl.tasks.formats.records import read_json, read_parquet
from dyvec_tl.tasks.formats.text import check_size
from dyvec_tl.tasks.tables import Parts, ReadOptions

READERS: dict[str, Callable[[Path, ReadOptions], Parts]] = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".txt": read_delimited,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
}


def read_file(path: Path, options: ReadOptions) -> Parts:
    """The file's tables, under the names of their splits."""
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise ValueError(
            f"{path} isn't in a format that is read here. Save it as a table with an input and "
            f"an output column, as one of {', '.join(READERS)}."
        )
    check_size(path, path.stat().st_size)
    return reader(path, options)
