"""A table of text, and finding the examples in it."""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from dyvec_tl.tasks.examples import Example, Output

MAX_CELL_LENGTH = 1_000_000
HEADER_SEARCH_ROWS = 50

USUAL_NAMES = {
    "input": ("input", "text", "sentence", "question"),
    "output": ("output", "label", "answer", "target"),
}
INDEX_NAME = re.compile(r"(|id|idx|index|no|row|unnamed\d*|indexlevel\d+|(row|example|item)id)")
MAX_TITLE_ROWS = 3

Column = str | int


@dataclass(frozen=True)
class ReadOptions:
    """What a user can say about a table. ``load_task`` explains each."""

    input_column: Sequence[Column] = ()
    output_column: Column | None = None
    header: bool = True
    encoding: str = "utf-8"
    delimiter: str | None = None
    sheet: str | None = None
    choices_column: Sequence[Column] = ()
    answer_form: str | None = None


@dataclass(frozen=True)
class Table:
    """Rows of cells. ``names`` is ``None`` where any header is still among the rows.

    Attributes:
        instruction: The task in words, if the source gives that.
        is_lettered: Whether each output is the letter of an option.
    """

    source: str
    rows: Sequence[Sequence[Any]]
    names: Sequence[str] | None = None
    instruction: str = ""
    is_lettered: bool = False


@dataclass(frozen=True)
class Columns:
    """Where a table's examples are."""

    names: Sequence[str]
    inputs: Sequence[int]
    output: int
    first_row: int = 0

    @property
    def described(self) -> tuple[str, str]:
        return " + ".join(self.names[i] for i in self.inputs), self.names[self.output]


def plain_name(name: Any) -> str:
    """A name without its case, spacing or punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", str(name)).casefold())


def cell_text(cell: Any) -> str:
    """A cell as text, without the space around it, and with accents stored one way."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell).strip()
    if isinstance(cell, bytes | list | tuple | dict) or getattr(cell, "ndim", None):
        raise ValueError(
            f"holds {cell!r:.40}, which is not text. Name other columns with --input-column and "
            "--output-column, or a list of options with --choices-column"
        )
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, bool):
        return str(cell).lower()
    # A column of integers with a gap in it is stored as floats.
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def find_columns(table: Table, options: ReadOptions) -> Columns:
    """Find the header, and the input and output in it."""
    if table.names is not None:
        return _choose(table.source, table.names, options)
    head = [[str(cell or "").strip() for cell in row] for row in table.rows[:HEADER_SEARCH_ROWS]]
    wide = [n for n, row in enumerate(head) if sum(map(bool, row)) >= 2]
    if not wide:
        raise ValueError(
            f"{table.source} has no row with two cells, but needs an input and an output column."
        )
    if not options.header:
        width = max(n + 1 for row in head for n, cell in enumerate(row) if cell)
        if width == 2 and not options.input_column and options.output_column is None:
            return Columns(["1", "2"], [0], 1)
        return _choose(table.source, [str(n + 1) for n in range(width)], options)
    # A title may fill two cells. Far down, though, "question, answer" is a row of antonyms.
    named = [n for n in wide[: MAX_TITLE_ROWS + 1] if is_header(head[n], options)]
    start = (named or wide)[0]
    if start != wide[0]:
        warnings.warn(
            f"{table.source}: took row {start + 1} for the header, and the rows above it for a "
            "title. If the file has no header, pass --no-header.",
            stacklevel=2,
        )
    return _choose(table.source, head[start], options, start + 1)


def read_examples(
    table: Table, options: ReadOptions, dropped: Counter[str]
) -> tuple[list[Example], Columns]:
    """The table's examples. Rows that can't be used are counted in ``dropped``."""
    columns = find_columns(table, options)
    width, header, examples = len(columns.names), columns.described, []
    for number, row in enumerate(table.rows[columns.first_row :], columns.first_row + 1):
        try:
            example = _example(row, columns, width)
        except ValueError as error:
            raise ValueError(f"{table.source}, row {number}: {error}.") from None
        if not example.input or not example.output:
            if any(cell is not None and str(cell).strip() for cell in row):
                dropped["no output" if example.input else "no input"] += 1
        elif example == header and columns.first_row:
            dropped["the header again"] += 1
        else:
            examples.append(example)
    is_unusual = columns.first_row and plain_name(header[1]) not in USUAL_NAMES["output"]
    doubt = None
    if is_unusual and any(example.output == header[1] for example in examples):
        doubt = f"the header's {header[1]!r} is also an output"
    elif is_unusual and _may_be_data(header, options):
        doubt = f"took {header} for the header"
    if doubt:
        warnings.warn(
            f"{table.source}: {doubt}. If that row is data, pass --no-header.", stacklevel=2
        )
    return examples, columns


def _may_be_data(header: tuple[str, str], options: ReadOptions) -> bool:
    """Whether the columns were given by number, or their names are two forms of one word."""
    text, output = map(plain_name, header)
    given = [*options.input_column, options.output_column]
    is_by_number = all(str(column).isdecimal() for column in given)
    return (is_by_number and text not in USUAL_NAMES["input"]) or output[:-2] == text[:-1] != ""


def output_text(cell: Any) -> str:
    """An output cell as text. A list holds all the answers that count as right."""
    if isinstance(cell, Output):
        return cell
    if not is_list(cell):
        return cell_text(cell)
    first, *others = [text for text in map(cell_text, cell) if text] or [""]
    return Output(first, others)


def is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", None) == 1


def _example(row: Sequence[Any], columns: Columns, width: int) -> Example:
    if len(row) > width and any(map(cell_text, row[width:])):
        raise ValueError(
            f"has {len(row)} cells where {width} are expected. Put quotes around text that holds "
            "the delimiter, or name the delimiter with --delimiter"
        )
    if len(row) < width:
        row = [*row, *[""] * width]
    first, *more = columns.inputs
    text, output = cell_text(row[first]), output_text(row[columns.output])
    for column in more:
        text = f"{text} {cell_text(row[column])}".strip()
    if (longest := max(len(text), len(output))) > MAX_CELL_LENGTH:
        raise ValueError(f"a cell has {longest:,} characters; the limit is {MAX_CELL_LENGTH:,}")
    (text + output).encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return Example(text, output)


def is_header(row: Sequence[str], options: ReadOptions) -> bool:
    """Whether a row names both an input and an output."""
    asked = {"input": options.input_column, "output": [options.output_column or ""]}
    names = set(map(plain_name, row)) - {""}
    return all(names & {*USUAL_NAMES[role], *map(plain_name, asked[role])} for role in USUAL_NAMES)


def find_column(source: str, names: Sequence[str], column: Column) -> int:
    """The place of a column that is given by its name, or by its number from 1."""
    exact = [i for i, name in enumerate(names) if name == column]
    loose = [i for i, name in enumerate(map(plain_name, names)) if name == plain_name(column) != ""]
    if len(found := exact or loose) == 1:
        return found[0]
    if not found and str(column).isdecimal() and 1 <= int(column) <= len(names):
        return int(column) - 1
    problem = "several columns called" if found else "no column"
    listed = ", ".join(repr(name[:30]) for name in names[:12])
    raise ValueError(
        f"{source} has {problem} {column!r}. Give one of {listed}, or its number from 1."
    )


def _choose(source: str, names: Sequence[str], options: ReadOptions, first_row: int = 0) -> Columns:
    plain = list(map(plain_name, names))
    listed = ", ".join(repr(name[:30]) for name in names[:12])

    locate = partial(find_column, source, names)
    chosen = {
        "input": list(map(locate, options.input_column)),
        "output": [] if options.output_column is None else [locate(options.output_column)],
    }
    if set(chosen["input"]) & set(chosen["output"]):
        raise ValueError(f"{source}: the input and the output can't be the same column.")

    def free() -> list[int]:
        return [i for i in range(len(names)) if i not in chosen["input"] + chosen["output"]]

    for role, usual in USUAL_NAMES.items():
        if not chosen[role]:
            chosen[role] = [i for i in free() if plain[i] in usual]
            if len(chosen[role]) > 1:
                rivals = " and ".join(repr(names[i]) for i in chosen[role])
                raise ValueError(
                    f"{source}: {rivals} could each be the {role}. Choose with --{role}-column."
                )
    rest = [i for i in free() if not INDEX_NAME.fullmatch(plain[i])]
    missing = [role for role in USUAL_NAMES if not chosen[role]]
    if len(missing) == len(rest) == 1:
        chosen[missing[0]] = rest
    elif missing:
        flags = " and ".join(f"--{role}-column" for role in missing)
        hint = ", and pass --no-header if that row is data" if first_row else ""
        raise ValueError(
            f"{source}: can't tell which column is the {' and which the '.join(missing)} "
            f"among {listed}. Choose with {flags}{hint}."
        )
    return Columns(names, chosen["input"], chosen["output"][0], first_row)
