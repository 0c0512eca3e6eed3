"""Reading test rows the way that the training rows were read."""

import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from dyvec_tl.tasks.examples import Example
from dyvec_tl.tasks.labels import is_placeholder, number_of, whole_number
from dyvec_tl.tasks.layouts import reshaped
from dyvec_tl.tasks.sources import Part
from dyvec_tl.tasks.splits import warn_of_unread
from dyvec_tl.tasks.tables import (
    HEADER_SEARCH_ROWS,
    USUAL_NAMES,
    Columns,
    ReadOptions,
    Table,
    find_columns,
    plain_name,
    read_examples,
)
from dyvec_tl.tasks.task import looks_like_classification
from dyvec_tl.tasks.unused import warn_of_unused_columns


def read_held_out(
    name: str,
    first: Table,
    parts: Sequence[Part],
    train: Sequence[Example],
    columns: Columns,
    options: ReadOptions,
    dropped: Counter[str],
) -> list[Example] | None:
    """The rows of the first part that has outputs, or ``None`` if there is no such part.

    Args:
        first: The training table, as it was before any layout reshaped it.
    """
    for number, part in enumerate(parts, 1):
        table, left_out, rows = part.read(), Counter[str](), None
        if not _lacks_answers(table, first):
            table, plain = reshaped(table, options)
            rows = _read_like(table, train, columns, plain, left_out)
        if rows is not None:
            warn_of_unread(name, [later.name for later in parts[number:]], [])
            dropped.update(left_out)
            return rows
        instead = parts[number].name if number < len(parts) else "a share of the training rows"
        warnings.warn(
            f"{table.source} has no {columns.described[1]!r} to test against: the outputs are "
            f"missing or hidden. Turning to {instead}.",
            stacklevel=3,
        )
    return None


def _lacks_answers(table: Table, first: Table) -> bool:
    """Whether a multiple-choice table has the training table's options, but not its answers."""
    lacking = set(map(plain_name, first.names or ())) - set(map(plain_name, table.names or ()))
    is_answer = any(name.startswith(("answer", "label", "correct", "gold")) for name in lacking)
    return first.is_lettered and table.names is not None and is_answer


def _read_like(
    table: Table,
    train: Sequence[Example],
    trained: Columns,
    options: ReadOptions,
    dropped: Counter[str],
) -> list[Example] | None:
    """A held-out table's rows, or ``None`` if its outputs are missing or hidden."""
    options = _same_columns(table, trained, options)
    try:
        with warnings.catch_warnings(action="ignore"):
            find_columns(table, options)
    except ValueError:
        if _has_only_inputs(table, trained):
            return None
        raise
    rows, columns = read_examples(table, options, dropped)
    if not rows and not dropped["no output"]:
        raise ValueError(f"{table.source} has no row with both an input and an output.")
    known = {whole_number(row.output) for row in train}
    outputs = [whole_number(row.output) for row in rows]
    if _are_hidden(outputs, known):
        return None
    output_name = columns.described[1]
    was_guessed = options.output_column is None and options.header
    if was_guessed and plain_name(output_name) not in USUAL_NAMES["output"]:
        is_foreign = _are_numbers(outputs) != _are_numbers(list(known))
        if is_foreign or (looks_like_classification(train) and not known.issuperset(outputs)):
            return None
    if list(map(plain_name, columns.described)) != list(map(plain_name, trained.described)):
        warnings.warn(
            f"{table.source}: read the columns {columns.described}, where the training rows have "
            f"{trained.described}. Give both the same names.",
            stacklevel=4,
        )
    warn_of_unused_columns(table, columns, options, seen=trained.names)
    return rows


def _same_columns(table: Table, trained: Columns, options: ReadOptions) -> ReadOptions:
    """Options that name the training rows' columns, if this table has them."""
    names = [trained.names[n] for n in (*trained.inputs, trained.output)]
    pinned = replace(options, input_column=names[:-1], output_column=names[-1])
    with suppress(ValueError), warnings.catch_warnings(action="ignore"):
        find_columns(table, pinned)
        return pinned
    return options


def _has_only_inputs(table: Table, trained: Columns) -> bool:
    """Whether the table's header names the inputs, and nothing that is an output."""
    inputs = {plain_name(trained.names[n]) for n in trained.inputs}
    outputs = {plain_name(trained.described[1]), *USUAL_NAMES["output"]}
    for row in table.rows[:HEADER_SEARCH_ROWS] if table.names is None else [table.names]:
        names = set(map(plain_name, row))
        if inputs <= names:
            return not outputs & names
    return False


def _are_hidden(outputs: Sequence[str], known: set[str]) -> bool:
    """Whether the outputs are blank, or stand-ins such as GLUE's -1."""
    distinct = set(outputs)
    if len(distinct) == 1 < len(outputs) and (distinct == {"-1"} or not distinct & known):
        return True
    return all(is_placeholder(output) and output not in known for output in distinct)


def _are_numbers(outputs: Sequence[str]) -> bool:
    return all(number_of(output) is not None for output in outputs)
