"""``load_task``: from whatever a user names to a task."""

import math
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dyvec_tl.files import StrPath
from dyvec_tl.tasks import columns
from dyvec_tl.tasks.cells import is_placeholder, whole_number
from dyvec_tl.tasks.choices import FORMS, arranged
from dyvec_tl.tasks.examples import Example, Splits, texts_of
from dyvec_tl.tasks.labels import labelled
from dyvec_tl.tasks.names import in_order, is_split, plain_name
from dyvec_tl.tasks.rows import read_rows
from dyvec_tl.tasks.sources import find_parts
from dyvec_tl.tasks.tables import Column, ColumnName, Parts, ReadOptions, Table
from dyvec_tl.tasks.task import Task, split_rows

_MAX_MARKS = 10
_WORTH_A_WARNING = ("no input", "no output", "totals", "two different prompts", "another split")


def load_task(
    source: Any,
    *,
    data_dir: StrPath | None = None,
    input_column: ColumnName | Sequence[ColumnName] = (),
    output_column: ColumnName | None = None,
    choices_column: ColumnName | Sequence[ColumnName] = (),
    negative_column: ColumnName | None = None,
    ignore_column: ColumnName | Sequence[ColumnName] = (),
    answer_form: str | None = None,
    header: bool = True,
    label_map: Mapping[Any, str] | None = None,
    classification: bool | None = None,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    sheet: str | None = None,
    config: str | None = None,
    split_seed: int = 0,
) -> Task:
    """Load a task, and split its rows into training and test rows if it has no split.

    Args:
        source: A task's name, a file, a folder of splits, a hub data set's id, a ``Dataset``, a
            ``DatasetDict`` or a ``DataFrame``.
        data_dir: A folder with a subfolder for each named task, used instead of downloading. The
            default is ``DYVEC_DATA``.
        input_column: The input's column, by name or by number from 1. Several are joined with a
            space. A nested field has a dotted name, such as ``"question.stem"``.
        output_column: The output's column, by name or by number from 1.
        choices_column: The column that lists a question's options, or a column for each option. The
            options become lettered lines of the input, and the output becomes a letter.
        negative_column: The column of the completions that ``contrast`` sets against the outputs.
        ignore_column: Columns to leave unread, which the task might otherwise seem to need.
        answer_form: How the file names the right option, if that is ambiguous: ``"letter"``,
            ``"text"``, ``"index-0"`` or ``"index-1"``. Without options, ``"list"`` reads a cell
            such as ``['a', 'b']`` as two right answers, and ``"text"`` reads it as it is typed.
        header: Whether a CSV, TSV or sheet has a row of column names.
        label_map: New words for outputs, such as ``{0: "negative", 1: "positive"}``. An empty
            word leaves an output's rows out.
        classification: Whether the outputs are a fixed set of labels. The default is to infer it.
        encoding: A text file's encoding. Nothing is guessed.
        delimiter: The character between a CSV's cells. The default is to find it.
        sheet: Which sheet of a workbook to read.
        config: A hub data set's configuration.
        split_seed: Decides which rows of a single table are held out as test rows.
    """
    if answer_form not in (None, *FORMS):
        raise ValueError(f"answer_form={answer_form!r} is unknown; choose one of {FORMS}.")
    given = {"input": input_column, "output": output_column, "choices": choices_column}
    given |= {"negative": negative_column, "ignore": ignore_column}
    named = {use: [c] if isinstance(c, str | int) else c or () for use, c in given.items()}
    options = ReadOptions(named, answer_form, header, encoding, delimiter, sheet)
    dropped: Counter[str] = Counter()
    name = str(source) if isinstance(source, str | os.PathLike) else type(source).__name__
    try:
        splits, described, instruction = _read_splits(
            name, find_parts(source, name, options, data_dir, config, dropped), options, dropped
        )
        splits, labels = labelled(name, splits, label_map or {}, classification, dropped)
    except OSError as error:
        raise ValueError(f"Can't read the task {name!r}: {error}") from error
    except ValueError as error:
        if " --" in str(error):  # The commands print no notes.
            error.add_note(
                "In Python, a flag such as --input-column is the argument input_column=, and "
                "--no-header is header=False."
            )
        raise
    if len(splits) == 1:
        rows = _without_repeats(splits[0])
        dropped["repeated"] += len(splits[0]) - len(rows)
        splits = list(split_rows(rows, split_seed))
    if unusable := {why: n for why, n in (+dropped).items() if why in _WORTH_A_WARNING}:
        warnings.warn(f"{name}: left out {sum(unusable.values())} rows: {unusable}.", stacklevel=2)
    return Task(name, splits[0], splits[1], labels, described, dict(+dropped), instruction)


def _read_splits(
    name: str, parts: Parts, options: ReadOptions, dropped: Counter[str]
) -> tuple[Splits, tuple[str, str], str]:
    """The source's rows, the names of its input and output columns, and its instruction."""
    first, *held_out = in_order(parts)
    table = parts[first]()
    uses = columns.find_uses(table, options)
    if not held_out and (marked := _marked_parts(table, uses.free(table))):
        before = dropped.total()
        found = _read_splits(name, marked, options, dropped)
        accounted_for = sum(map(len, found[0])) + dropped.total() - before
        dropped["another split"] += len(table.rows) - accounted_for
        return found
    columns.check_uses(table, uses, options)
    joins_lists = bool(options.columns["input"])
    train, form = read_rows(table, uses, dropped, options.answer_form, joins_lists)
    if not train:
        raise ValueError(f"{table.source} has no row with both an input and an output.")
    columns.check_leftovers(table, uses, train, options)
    splits, read = [list(train.values())], [first]
    for key in held_out:
        other, left_out = parts[key](), Counter[str]()
        same = columns.same_uses(other, table, uses, options)
        test = read_rows(other, same, left_out, form, joins_lists)[0] if same else {}
        read.append(key)
        if same and _has_answers(test.values(), train.values()):
            shared = {column.plain for column in uses.free(table)}
            columns.check_told_apart(
                other, [c for c in same.free(other) if c.plain in shared], test
            )
            splits.append(list(test.values()))
            dropped.update(left_out)
            break
        warnings.warn(
            f"{other.source} has no {uses.output[0].name!r} to test against: the outputs are "
            "missing or hidden. Turning to other held-out rows, or a share of the training rows.",
            stacklevel=3,
        )
    if unread := [key for key in parts if key not in read]:
        warnings.warn(
            f"{name}: didn't read {unread[:8]}. A task takes its rows from one part called train, "
            "and one called test or validation.",
            stacklevel=3,
        )
    if uses.choices and len({row.output for rows in splits for row in rows}) == 1:
        # Unshuffled, one letter would score 100%.
        splits = [[arranged(row, shuffle=True) for row in rows] for rows in splits]
    inputs = " + ".join(column.name for column in uses.input + uses.choices or uses.output)
    return splits, (inputs, uses.output[0].name), table.instruction


def _marked_parts(table: Table, free: list[Column]) -> Parts:
    """A table for each mark, if a column marks most of the rows as train and test."""
    for column in free:
        counts = Counter(column.texts.values())
        marks = list(dict.fromkeys(map(plain_name, counts))) if len(counts) <= _MAX_MARKS else []
        if (
            in_order(marks)[1:]
            and sum(counts[m] for m in counts if is_split(m)) > len(table.rows) / 2
        ):
            return {mark: partial(_subset, table, column, mark) for mark in marks}
        is_flag = len(marks) == 2 and is_split(column.plain.removeprefix("is"))
        if (is_flag or column.plain == "split") and marks[1:] and not all(map(is_split, marks)):
            raise ValueError(
                f"{table.source}: {column.name!r} seems to give a split, but holds {marks[:6]}. "
                "Write train and test in that column, or pass --ignore-column."
            )
    return {}


def _subset(table: Table, marks: Column, mark: str) -> Table:
    rows = {number for number, text in marks.texts.items() if plain_name(text) == mark}
    kept = [Column(c.name, {n: c.cells[n] for n in c.cells if n in rows}) for c in table.columns]
    return replace(table, source=f"{table.source} ({mark})", columns=kept)


def _has_answers(test: Collection[Example], train: Collection[Example]) -> bool:
    """Whether test rows have true outputs, and not blanks or stand-ins such as GLUE's -1."""
    known, outputs = ({whole_number(row.output) for row in rows} for rows in (train, test))
    if len(outputs) == 1 < len(test) and (outputs == {"-1"} or not outputs & known):
        return False
    return any(output in known or not is_placeholder(output) for output in outputs)


def _without_repeats(rows: list[Example]) -> list[Example]:
    """Each row once, except that an input's different outputs keep their proportions."""
    by_input: dict[str, dict[tuple[str, ...], list[Example]]] = defaultdict(dict)
    for row in rows:
        by_input[row.input].setdefault(texts_of(row.output), []).append(row)
    kept = []
    for copies in by_input.values():
        is_disputed = len({texts[0] for texts in copies}) > 1
        factor = math.gcd(*map(len, copies.values()))
        for _, same in sorted(copies.items()):  # Sorted so that the file's order doesn't count.
            kept += same[::factor] if is_disputed else same[:1]
    return kept
