"""Noticing that a table's chosen columns aren't the whole task."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from statistics import mean

from dyvec_tl.tasks.splits import split_of
from dyvec_tl.tasks.tables import INDEX_NAME, USUAL_NAMES, Columns, ReadOptions, Table, plain_name

_SAMPLE_ROWS = 2000
_PROSE_WORDS = 3  # A column that averages this many words is no tag or date.
_PROSE_LENGTH = 12  # The same in characters, for scripts that have no spaces.
_MIN_CLASHING = 0.1  # Clashes in a smaller share of the rows are just noise.
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]")
_ID = re.compile(r"(.*[\W_])?(?i:id)|.*[a-z]I[Dd]")
_CONTEXT = re.compile(
    r"([a-e]|passage|context|paragraph|premise|hypothesis|instruction|prompt|title|choice|option|ending"
    rf"|{'|'.join(USUAL_NAMES['input'])})(s|\d+|[a-e]|pair)?"
)


def warn_of_unused_columns(
    table: Table, columns: Columns, options: ReadOptions, seen: Sequence[str] = ()
) -> None:
    """Warn of each column that the task seems to need, apart from those ``seen`` before."""
    rows = table.rows[columns.first_row :]
    is_chosen = bool(options.input_column) and not seen

    def column(n: int) -> list[str]:
        cells = (row[n] if n < len(row) else None for row in rows)
        return ["" if cell is None else str(cell).strip() for cell in cells]

    def warn(problem: str) -> None:
        warnings.warn(f"{table.source}: {problem}", stacklevel=4)

    output_name = columns.names[columns.output]
    if options.output_column is None and _is_index(output_name, column(columns.output)):
        warn(
            f"took {output_name!r} for the output, but it looks like the rows' ids. If it is the "
            "output, say so with --output-column."
        )
    used, skipped = {*columns.inputs, columns.output}, set(map(plain_name, seen))
    unused = [
        n
        for n, name in enumerate(columns.names)
        if n not in used and plain_name(name) not in skipped
    ]
    if not unused:
        return
    inputs = list(zip(*map(column, columns.inputs), strict=True))
    outputs = column(columns.output)
    clashing = _clashing(inputs, outputs)
    for n in unused:
        name, cells = columns.names[n], column(n)
        values = set(cells) - {""}
        if len(values) > 1 and all(map(split_of, values)):
            warn(
                f"the column {name!r} marks rows as {sorted(values)}, but they are read as one "
                "table. To keep that split, save a train and a test file in a folder."
            )
        elif not name.strip() and n > min(used) and values:
            warn(
                f"column {n + 1} has no name and isn't read, but holds {min(values)[:40]!r}. If a "
                "cell has spilled into it, put quotes around that cell."
            )
        elif INDEX_NAME.fullmatch(plain_name(name)) or _ID.fullmatch(name):
            continue
        elif clashing > _MIN_CLASHING * len(rows) and _settles(cells, inputs, outputs, clashing):
            warn(
                f"{clashing} rows share their input with a row of another output, and the unread "
                f"column {name!r} tells them apart. Name every input column with --input-column."
            )
        elif not is_chosen and len(values) > 1 and _is_text(name, cells[:_SAMPLE_ROWS]):
            warn(
                f"the column {name!r} isn't read, and the model sees only "
                f"{columns.described[0]!r}. Name the input columns with --input-column."
            )


def _is_index(name: str, cells: Sequence[str]) -> bool:
    return bool(_ID.fullmatch(name)) and len(set(cells)) == len(cells) > 2


def _clashing(inputs: Sequence[object], outputs: Sequence[str]) -> int:
    """How many rows have an input that also occurs with another output."""
    pairs = [(key, output) for key, output in zip(inputs, outputs, strict=True) if output]
    answers = Counter(key for key, _ in set(pairs))
    return sum(answers[key] > 1 for key, _ in pairs)


def _settles(
    cells: Sequence[str], inputs: Sequence[object], outputs: Sequence[str], clashing: int
) -> bool:
    """Whether adding a column to the inputs would settle a good share of their clashes."""
    return _clashing(list(zip(inputs, cells, strict=True)), outputs) <= clashing / 2


def _has_letter(word: str) -> bool:
    return any(map(str.isalpha, word))


def _is_text(name: str, cells: Sequence[str]) -> bool:
    """Whether a column is named like a part of an input, or most rows have prose in it."""
    if _CONTEXT.fullmatch(plain_name(name)):
        return True
    words = mean(sum(map(_has_letter, cell.split())) for cell in cells)
    unspaced = mean(len(_UNSPACED.findall(cell)) for cell in cells)
    return words >= _PROSE_WORDS or unspaced >= _PROSE_LENGTH
