"""Reading a source's training rows, and then its test rows in the same way."""

import warnings
from collections import Counter
from dataclasses import replace
from functools import partial

from dyvec_tl.tasks.cells import is_placeholder, whole_number
from dyvec_tl.tasks.choices import shuffled
from dyvec_tl.tasks.examples import Example, Splits
from dyvec_tl.tasks.leftovers import is_record
from dyvec_tl.tasks.names import KNOWN, in_order, is_split, plain_name
from dyvec_tl.tasks.roles import Roles, by_usual_names, find_roles, given_roles
from dyvec_tl.tasks.rows import read_rows
from dyvec_tl.tasks.tables import Column, Parts, ReadOptions, Table, listed, walk

_MAX_MARKS = 10


def read_splits(
    name: str, parts: Parts, options: ReadOptions, dropped: Counter[str]
) -> tuple[Splits, tuple[str, str], str]:
    """The source's rows, the names of its input and output columns, and its instruction."""
    first, *held_out = in_order(parts)
    table = parts[first]()
    if not held_out and (marked := _marked_parts(table, options)):
        before = dropped.total()
        found = read_splits(name, marked, options, dropped)
        accounted_for = sum(map(len, found[0])) + dropped.total() - before
        dropped["another split"] += len(table.rows) - accounted_for
        return found
    roles = find_roles(table, options)
    train, form = read_rows(table, roles, dropped, options.answer_form)
    splits, read = [train], [first]
    if not train:
        raise ValueError(f"{table.source} has no row with both an input and an output.")
    for key in held_out:
        other, left_out = parts[key](), Counter[str]()
        same = _same_roles(other, table, roles, options)
        test = read_rows(other, same, left_out, form)[0] if same else []
        read.append(key)
        if _has_answers(test, train):
            splits.append(test)
            dropped.update(left_out)
            break
        warnings.warn(
            f"{other.source} has no {roles.output[0].name!r} to test against: the outputs are "
            "missing or hidden. Turning to other held-out rows, or a share of the training rows.",
            stacklevel=3,
        )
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


def _marked_parts(table: Table, options: ReadOptions) -> Parts:
    """A table for each mark, if a column marks most of the rows as train and test."""
    for column in by_usual_names(table, given_roles(table, options)).free(table):
        counts = Counter(column.texts.values())
        marks = list(dict.fromkeys(map(plain_name, counts))) if len(counts) <= _MAX_MARKS else []
        if (
            in_order(marks)[1:]
            and sum(counts[m] for m in counts if is_split(m)) > len(table.rows) / 2
        ):
            return {mark: partial(_subset, table, column, mark) for mark in marks}
        is_named = column.plain == "split" or is_split(column.plain.removeprefix("is"))
        if is_named and marks[1:] and not all(map(is_split, marks)):
            raise ValueError(
                f"{table.source}: {column.name!r} seems to give a split, but holds {marks[:6]}. "
                "Write train and test in that column, or pass --ignore-column."
            )
    return {}


def _subset(table: Table, marks: Column, mark: str) -> Table:
    rows = {number for number, text in marks.texts.items() if plain_name(text) == mark}
    columns = [Column(c.name, {n: c.cells[n] for n in c.cells if n in rows}) for c in table.columns]
    return replace(table, source=f"{table.source} ({mark})", columns=columns)


def _same_roles(table: Table, first: Table, trained: Roles, options: ReadOptions) -> Roles | None:
    """A held-out table's roles, by the training table's names, or ``None`` if it has no outputs."""
    old, new = ({column.plain: column for column in walk(t.columns)} for t in (first, table))
    missing = {column for column in trained.used if column.plain not in new}
    # A column that the training table lacks may be the output under another name.
    added = [name for name in new.keys() - old.keys() if name in KNOWN or not is_record(new[name])]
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
