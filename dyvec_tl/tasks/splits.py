"""Reading a source's training rows, and then its test rows in the same way."""

import warnings
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial

from dyvec_tl.tasks.cells import is_placeholder, whole_number
from dyvec_tl.tasks.choices import shuffled
from dyvec_tl.tasks.examples import Example, Splits
from dyvec_tl.tasks.leftovers import is_record
from dyvec_tl.tasks.names import KNOWN, in_order, is_split
from dyvec_tl.tasks.roles import Roles, by_usual_names, find_roles, given_roles
from dyvec_tl.tasks.rows import read_rows
from dyvec_tl.tasks.tables import Column, Parts, ReadOptions, Table, listed, walk


def read_splits(
    name: str, parts: Parts, options: ReadOptions, dropped: Counter[str]
) -> tuple[Splits, tuple[str, str], str]:
    """The source's rows, the names of its input and output columns, and its instruction."""
    first, *held_out = in_order(parts)
    table, marked = parts[first](), Counter[str]()
    if not held_out and (rows := _marked_rows(table, options)):
        parts = {key: partial(_subset, table, key, rows[key]) for key in rows}
        marked.update({key: len(rows[key]) for key in rows})
        first, *held_out = in_order(parts)
        table = parts[first]()
    roles = find_roles(table, options)
    train, form = read_rows(table, roles, dropped, options.answer_form)
    splits, read = [train], [first]
    if not train:
        raise ValueError(f"{table.source} has no row with both an input and an output.")
    for key in held_out:
        other, left_out = parts[key](), Counter[str]()
        same = _same_roles(other, table, roles, options)
        test = read_rows(other, same, left_out, form)[0] if same else []
        if _has_answers(test, train):
            splits, read = [train, test], [first, key]
            dropped.update(left_out)
            break
        warnings.warn(
            f"{other.source} has no {roles.output[0].name!r} to test against: the outputs are "
            "missing or hidden. Turning to other held-out rows, or a share of the training rows.",
            stacklevel=3,
        )
        parts = {later: part for later, part in parts.items() if later != key}
    dropped["another split"] += sum(count for key, count in marked.items() if key not in read)
    if unread := [key for key in parts if key not in read]:
        warnings.warn(
            f"{name}: didn't read {unread[:8]}. A task takes its rows from one part called train, "
            "and one called test or validation.",
            stacklevel=3,
        )
    if roles.choices and len({row.output for rows in splits for row in rows}) == 1:
        splits = [list(map(shuffled, rows)) for rows in splits]  # Or one letter would score 100%.
    inputs = " + ".join(column.name for column in roles.input + roles.choices or roles.output)
    return splits, (inputs, roles.output[0].name), table.instruction


def _marked_rows(table: Table, options: ReadOptions) -> dict[str, set[int]]:
    """The rows under each mark, if a column marks most of them as train and test."""
    for column in by_usual_names(table, given_roles(table, options)).free(table):
        if 2 * len(column.cells) < len(table.rows) or column.fields:
            continue
        rows = defaultdict(set)
        for number in table.rows:
            rows[str(column.cells.get(number, "")).strip().casefold()].add(number)
        splits = in_order(rows) if len(rows) <= 10 else []
        if splits[1:] and sum(len(rows[key]) for key in splits) > len(table.rows) / 2:
            return rows
        is_named = column.plain == "split" or is_split(column.plain.removeprefix("is"))
        if is_named and len(rows) > 1 and not all(map(is_split, rows)):
            raise ValueError(
                f"{table.source}: {column.name!r} seems to give a split, but holds "
                f"{list(rows)[:6]}. Write train and test in that column, or pass --ignore-column."
            )
    return {}


def _subset(table: Table, key: str, rows: set[int]) -> Table:
    columns = [Column(c.name, {n: c.cells[n] for n in c.cells if n in rows}) for c in table.columns]
    return replace(table, source=f"{table.source} ({key})", columns=columns)


def _same_roles(table: Table, first: Table, trained: Roles, options: ReadOptions) -> Roles | None:
    """A held-out table's roles, by the training table's names, or ``None`` if it has no outputs."""
    old, new = ({column.plain: column for column in walk(t.columns)} for t in (first, table))
    missing = {column for column in trained.used if column.plain not in new}
    # A column that the training table lacks may be the output under another name.
    added = [
        c for c in new.values() if c.plain not in old and (c.plain in KNOWN or not is_record(c))
    ]
    if missing - {*trained.output, *trained.negative, *trained.choices[2:]} or (missing and added):
        raise ValueError(
            f"{table.source} has the columns {listed(table.columns)}, but the training rows are "
            f"read from {listed(trained.used)}. Give both the same names, and the same columns."
        )
    if trained.output[0] in missing:
        return None
    same = {column: new[column.plain] for column in old.values() if column.plain in new}
    if list(old) == list(new):  # Columns that share a name are told apart by their places.
        same |= dict(zip(first.columns, table.columns, strict=False))
    roles = replace(trained)
    for role in options.columns:
        setattr(roles, role, [same[c] for c in getattr(trained, role) if c in same])
    if not options.columns["choices"]:  # The test questions may have more options.
        roles.choices = []
    return by_usual_names(table, roles)


def _has_answers(test: list[Example], train: list[Example]) -> bool:
    """Whether test rows have true outputs, and not blanks or stand-ins such as GLUE's -1."""
    known, outputs = ({whole_number(row.output) for row in rows} for rows in (train, test))
    if len(outputs) == 1 < len(test) and (outputs == {"-1"} or not outputs & known):
        return False
    return any(output in known or not is_placeholder(output) for output in outputs)
