"""A table of named columns, in which each nested field is a column with a dotted name."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dyvec_tl.tasks.cells import is_chat, is_filled, is_list
from dyvec_tl.tasks.names import KNOWN, plain_name

HEADER_SEARCH_ROWS = 50
_MAX_TITLE_ROWS = 3
_MAX_DOTTED_NAME = 200

ColumnName = str | int


@dataclass(frozen=True)
class ReadOptions:
    """What a user can say about a table. ``columns`` has the names that are given for each role."""

    columns: Mapping[str, Sequence[ColumnName]] = field(default_factory=dict)
    answer_form: str | None = None
    header: bool = True
    encoding: str = "utf-8"
    delimiter: str | None = None
    sheet: str | None = None

    def count_names(self, row: Iterable[object]) -> int:
        """How many of a row's cells are columns' usual names, or names that the user gave."""
        given = {plain_name(name) for names in self.columns.values() for name in names}
        found = set(map(plain_name, row)) & (KNOWN | given)
        return sum(bool(name) and not name.isdecimal() for name in found)


@dataclass(frozen=True, eq=False)
class Column:
    """A column's name, and its filled cells under their rows' numbers."""

    name: str
    cells: dict[int, Any]

    @cached_property
    def plain(self) -> str:
        return plain_name(self.name)

    @cached_property
    def texts(self) -> dict[int, str]:
        """The cells as they print, for comparing them with each other."""
        return {number: str(cell).strip() for number, cell in self.cells.items()}

    @property
    def echoes(self) -> set[int]:
        """The rows in which the column holds its own name."""
        return {number for number, cell in self.cells.items() if str(cell).strip() == self.name}

    @property
    def first(self) -> Any:
        return next(iter(self.cells.values()), None)

    @cached_property
    def fields(self) -> list["Column"]:
        """The columns within a column of objects. A list of objects gives columns of lists."""
        if len(self.name) > _MAX_DOTTED_NAME or is_chat(self.first):
            return []
        objects: dict[int, Any] = {}
        for number, cell in self.cells.items():
            if is_list(cell) and all(isinstance(item, dict) for item in cell):
                objects[number] = defaultdict(list)
                for key, value in (pair for item in cell for pair in item.items()):
                    objects[number][key].append(value)
            elif isinstance(cell, dict):
                objects[number] = cell
            else:
                return []
        return columns_of(objects, f"{self.name}.")


@dataclass(frozen=True)
class Table:
    """Columns, and where they came from.

    Attributes:
        instruction: The task in words, if the source gives that.
        has_header_row: Whether the names were taken from one of the rows, which may be data.
    """

    source: str
    columns: Sequence[Column]
    instruction: str = ""
    has_header_row: bool = False

    @cached_property
    def rows(self) -> list[int]:
        """The numbers of the rows that aren't empty."""
        return sorted({number for column in self.columns for number in column.cells})

    def find(self, given: ColumnName) -> Column:
        """The column that is given by its name, or by its number from 1."""
        columns = list(walk(self.columns))
        exact = [column for column in columns if column.name == given]
        loose = [column for column in columns if column.plain == plain_name(given) != ""]
        if len(found := exact or loose) == 1:
            return found[0]
        if not found and str(given).isdecimal() and 1 <= int(given) <= len(self.columns):
            return self.columns[int(given) - 1]
        problem = "several columns called" if found else "no column"
        raise ValueError(
            f"{self.source} has {problem} {given!r}. Give one of {listed(columns)}, or its number "
            "from 1."
        )


Parts = dict[str, Callable[[], Table]]
"""A source's tables, each read only if it is needed. A lone table is called ``train``."""


def walk(columns: Iterable[Column], without: Container[Column] = ()) -> Iterator[Column]:
    """Each column followed by its fields, leaving out some columns along with theirs."""
    for column in columns:
        if column not in without:
            yield column
            yield from walk(column.fields, without)


def listed(columns: Sequence[Column]) -> str:
    return ", ".join(repr(column.name[:40]) for column in columns[:20])


def columns_of(records: Mapping[int, Mapping[Any, Any]], prefix: str = "") -> list[Column]:
    """A column for each key. ``Input`` and ``input`` are one column, unless a row has both."""
    by_key: dict[Any, dict[int, Any]] = defaultdict(dict)
    for number, record in records.items():
        for key, cell in record.items():
            cells = by_key[key]
            if is_filled(cell):
                cells[number] = cell
    columns, by_spelling = [], dict[str, Column]()
    for key, cells in by_key.items():
        column = Column(f"{prefix}{key}", cells)
        twin = by_spelling.setdefault(column.plain, column)
        if twin is not column and twin.cells.keys().isdisjoint(cells):
            twin.cells.update(cells)
        else:
            columns.append(column)
    return columns


def from_rows(source: str, names: Sequence[Any], rows: Iterable[Any], first: int = 1) -> Table:
    """The table with these column names, whose rows are numbered from ``first``."""
    columns = [Column(str(name).strip(), {}) for name in names]
    for number, row in enumerate(rows, first):
        if len(row) > len(names) and any(map(is_filled, row[len(names) :])):
            raise ValueError(
                f"{source}, row {number}: has {len(row)} cells where {len(names)} are expected. "
                "Put quotes around text that holds the delimiter, or name the delimiter with "
                "--delimiter."
            )
        for column, cell in zip(columns, row, strict=False):
            if is_filled(cell):
                column.cells[number] = cell
    return Table(source, columns)


def from_grid(source: str, rows: Sequence[Sequence[Any]], options: ReadOptions) -> Table:
    """The table in rows that may begin with a title and a header."""
    if not options.header:
        head = rows[:HEADER_SEARCH_ROWS]
        filled = [n for row in head for n, cell in enumerate(row, 1) if is_filled(cell)]
        return from_rows(source, range(1, max(filled, default=0) + 1), rows)
    start = header_row(rows, options)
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


def header_row(rows: Sequence[Sequence[Any]], options: ReadOptions) -> int:
    """The header's place among the rows."""
    widths = [sum(map(is_filled, row)) for row in rows[:HEADER_SEARCH_ROWS]]
    wide = [n for n, width in enumerate(widths) if width >= 2][: _MAX_TITLE_ROWS + 1]
    # A title may fill two cells. Far down, though, "question, answer" is a row of antonyms.
    named = [n for n in wide if options.count_names(rows[n]) >= 2]
    return (named or wide or [widths.index(max(widths))])[0]
