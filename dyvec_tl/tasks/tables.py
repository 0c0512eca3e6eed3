"""A table of named columns, in which each nested field is a column with a dotted name."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

from dyvec_tl.tasks import names
from dyvec_tl.tasks.cells import is_chat, is_filled, is_list, is_placeholder, unpacked
from dyvec_tl.tasks.names import plain_name, words_in

_MAX_DOTTED_NAME = 200
_MAX_LISTED = 30
_SAMPLE_ROWS = 2000
_NUMBERS = re.compile(r"(?=\D*\d)[\W\deE]+")

ColumnName = str | int


@dataclass(frozen=True)
class ReadOptions:
    """What a user can say about a table. ``columns`` has the names that are given for each use."""

    columns: Mapping[str, Sequence[ColumnName]] = field(default_factory=dict)
    answer_form: str | None = None
    header: bool = True
    encoding: str = "utf-8"
    delimiter: str | None = None
    sheet: str | None = None

    def count_names(self, row: Iterable[object]) -> int:
        """How many of a row's cells are columns' usual names, or names that the user gave."""
        given = {plain_name(name) for use in self.columns.values() for name in use}
        found = set(map(plain_name, row)) & (names.KNOWN | given)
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
    def noun(self) -> str:
        """The last word of its name."""
        return "".join(words_in(self.name)[-1:])

    @cached_property
    def texts(self) -> dict[int, str]:
        """The cells as they print, for comparing them with each other."""
        return {number: str(cell).strip() for number, cell in self.cells.items()}

    @cached_property
    def sample(self) -> dict[int, str]:
        """The first of the ``texts``, which are enough to tell what kind of thing they are."""
        return {n: str(cell).strip() for n, cell in islice(self.cells.items(), _SAMPLE_ROWS)}

    @property
    def echoes(self) -> set[int]:
        """The rows in which the column holds its own name."""
        return {number for number, cell in self.cells.items() if str(cell).strip() == self.name}

    @property
    def first(self) -> Any:
        return next(iter(self.cells.values()), None)

    @property
    def is_id(self) -> bool:
        """Whether it is named like an id, or holds nothing but the name of its table's split."""
        if names.is_split(self.first) and len(set(map(plain_name, self.cells.values()))) == 1:
            return True
        return bool(names.ID.fullmatch(" ".join(words_in(self.name)))) and not self.name.isdecimal()

    @property
    def is_record(self) -> bool:
        """Whether it, or the object that holds it, is named like a record about the row."""
        nouns = [word for name in self.name.split(".") for word in words_in(name)[-1:]]
        return self.is_id or any(map(names.RECORD.fullmatch, nouns))

    @property
    def is_tag(self) -> bool:
        """Whether it is an id, or any word of its name is that of a tag or a record."""
        words = words_in(self.name)
        return self.is_id or any(names.TAG.fullmatch(w) or names.RECORD.fullmatch(w) for w in words)

    @cached_property
    def holds_numbers(self) -> bool:
        """Whether its cells are numbers or lists of numbers, but for some that are missing."""
        known = [text for text in self.sample.values() if not is_placeholder(text) or text == "-1"]
        return sum(bool(_NUMBERS.fullmatch(text)) for text in known) > len(known) / 2

    def holds_chats(self, is_alone: bool = True) -> bool:
        """Whether it holds chats. Transcripts count if it ``is_alone``, with no input column."""
        if self.plain not in (*names.CHATS, "prompt", "completion", "chosen", "rejected"):
            return is_chat(self.first)
        is_transcript = is_alone and str(self.first).lstrip().startswith("Human:")
        return is_transcript or is_chat(unpacked(self.first))

    @cached_property
    def fields(self) -> list["Column"]:
        """The columns within a column of objects. A list of objects gives columns of lists."""
        if len(self.name) > _MAX_DOTTED_NAME or is_chat(self.first):
            return []
        objects: dict[int, Any] = {}
        for number, cell in self.cells.items():
            cell = unpacked(cell) if self.noun in names.ANSWER_LISTS else cell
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
        raise self.refusal(f"has {'several columns called' if found else 'no column'} {given!r}.")

    def refusal(self, problem: str) -> ValueError:
        """An error that shows the columns and the arguments that name them, and guesses nothing."""
        shown = [
            f"{number} {part.name[:40]!r} (as in {str(part.first)[:40] if part.cells else ''!r})"
            for number, column in enumerate(self.columns, 1)
            for part in walk([column])
            if not part.fields
        ]
        more = f", and {len(shown) - _MAX_LISTED} more" * (len(shown) > _MAX_LISTED)
        return ValueError(
            f"{self.source}: {problem} The columns are {', '.join(shown[:_MAX_LISTED])}{more}. "
            "Give them by name or number: the input's parts with --input-column, the output with "
            "--output-column, any options with --choices-column, and those to leave unread with "
            "--ignore-column. Repeat a flag for several columns."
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
    return ", ".join(repr(column.name[:40]) for column in columns[:_MAX_LISTED])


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


def from_rows(source: str, header: Sequence[Any], rows: Iterable[Any], first: int = 1) -> Table:
    """The table with these column names, whose rows are numbered from ``first``."""
    columns = [Column(str(name).strip(), {}) for name in header]
    for number, row in enumerate(rows, first):
        if len(row) > len(header) and any(map(is_filled, row[len(header) :])):
            raise ValueError(
                f"{source}, row {number}: has {len(row)} cells where {len(header)} are expected. "
                "Put quotes around text that holds the delimiter, or name the delimiter with "
                "--delimiter."
            )
        for column, cell in zip(columns, row, strict=False):
            if is_filled(cell):
                column.cells[number] = cell
    return Table(source, columns)
