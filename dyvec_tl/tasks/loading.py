"""``load_task``: from whatever a user names to a task."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dyvec_tl.files import StrPath
from dyvec_tl.tasks.held_out import read_held_out
from dyvec_tl.tasks.labels import (
    Splits,
    labelled_test_rows,
    labels_of,
    relabelled,
    spelled_one_way,
    warn_of_totals,
)
from dyvec_tl.tasks.layouts import reshaped
from dyvec_tl.tasks.sources import DEMO_TASKS, Part, find_parts, source_files
from dyvec_tl.tasks.tables import Column, Columns, ReadOptions, Table, read_examples
from dyvec_tl.tasks.task import Task, looks_like_classification, split_rows, warn_of_overlap
from dyvec_tl.tasks.unused import warn_of_unused_columns

__all__ = ["DEMO_TASKS", "load_task", "source_files"]


def load_task(
    source: Any,
    *,
    data_dir: StrPath | None = None,
    input_column: Column | Sequence[Column] = (),
    output_column: Column | None = None,
    choices_column: Column | Sequence[Column] = (),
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
            space.
        output_column: The output's column, by name or by number from 1.
        choices_column: The column that lists a question's options, or a column for each option. The
            options become lettered lines of the input, and the output becomes a letter.
        answer_form: How the file names the right option, if that is ambiguous: ``"letter"``,
            ``"text"``, ``"index-0"`` or ``"index-1"``.
        header: Whether a CSV, TSV or sheet has a row of column names.
        label_map: New words for outputs, such as ``{0: "negative", 1: "positive"}``.
        classification: Whether the outputs are a fixed set of labels. The default is to infer it.
        encoding: A text file's encoding. Nothing is guessed.
        delimiter: The character between a CSV's cells. The default is to find it.
        sheet: Which sheet of a workbook to read.
        config: A hub data set's configuration.
        split_seed: Decides which rows of a single table are held out as test rows.
    """
    inputs, listed = (
        [c] if isinstance(c, str | int) else c for c in (input_column, choices_column)
    )
    options = ReadOptions(
        inputs, output_column, header, encoding, delimiter, sheet, listed or (), answer_form
    )
    dropped: Counter[str] = Counter()
    name = str(source) if isinstance(source, str | os.PathLike) else type(source).__name__
    try:
        parts = find_parts(source, name, options, data_dir, config, dropped)
        splits, columns, table = _read(name, parts, options, dropped)
    except OSError as error:
        raise ValueError(f"Can't read the task {name!r}: {error}") from error
    except ValueError as error:
        if " --" in str(error):  # The commands print no notes.
            error.add_note(
                "In Python, a flag such as --input-column is the argument input_column=, and "
                "--no-header is header=False."
            )
        raise
    splits = relabelled(splits, label_map or {})
    as_classes = spelled_one_way(splits)
    if classification is None:
        classification = table.is_lettered or looks_like_classification(as_classes[0])
    rows, *held_out = as_classes if classification else splits
    if held_out:
        train, test = rows, held_out[0]
        if classification:
            test = labelled_test_rows(name, train, test, dropped)
        warn_of_overlap(train, test, f"the training rows of {name}")
    else:
        distinct = list(dict.fromkeys(rows))
        dropped["repeated"] += len(rows) - len(distinct)
        train, test = split_rows(distinct, split_seed)
    if incomplete := dropped["no input"] + dropped["no output"]:
        warnings.warn(
            f"{name}: left out {incomplete} rows with no input or no output.", stacklevel=2
        )
    labels = labels_of(name, [*train, *test]) if classification else None
    return Task(name, train, test, labels, columns.described, dict(+dropped), table.instruction)


def _read(
    name: str, parts: Sequence[Part], options: ReadOptions, dropped: Counter[str]
) -> tuple[Splits, Columns, Table]:
    """One list of rows to split, or the training and the test rows."""
    table, plain = reshaped(first := parts[0].read(), options)
    train, columns = read_examples(table, plain, dropped)
    if not train:
        raise ValueError(f"{table.source} has no row with both an input and an output.")
    warn_of_unused_columns(table, columns, plain)
    warn_of_totals(table.source, train)
    first = replace(first, is_lettered=table.is_lettered)
    test = read_held_out(name, first, parts[1:], train, columns, options, dropped)
    return [train] if test is None else [train, test], columns, table
