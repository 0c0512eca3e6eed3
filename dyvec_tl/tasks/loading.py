"""``load_task``: from whatever a user names to a task."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from dyvec_tl.files import StrPath
from dyvec_tl.tasks.examples import texts_of
from dyvec_tl.tasks.labels import labelled
from dyvec_tl.tasks.sources import DEMO_TASKS, find_parts, source_files
from dyvec_tl.tasks.splits import read_splits
from dyvec_tl.tasks.tables import ColumnName, ReadOptions
from dyvec_tl.tasks.task import Task, split_rows

__all__ = ["DEMO_TASKS", "load_task", "source_files"]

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
            ``"text"``, ``"index-0"`` or ``"index-1"``.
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
    given = {"input": input_column, "output": output_column, "choices": choices_column}
    given |= {"negative": negative_column, "ignore": ignore_column}
    columns = {role: [c] if isinstance(c, str | int) else c or () for role, c in given.items()}
    options = ReadOptions(columns, answer_form, header, encoding, delimiter, sheet)
    dropped: Counter[str] = Counter()
    name = str(source) if isinstance(source, str | os.PathLike) else type(source).__name__
    try:
        splits, described, instruction = read_splits(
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
        # Sorted so that the file's order doesn't count, even among rows with one input and output.
        rows = sorted(splits[0], key=lambda row: texts_of(row.output)[1:])
        distinct = list({(*row, *texts_of(row.output)[1:]): row for row in rows}.values())
        dropped["repeated"] += len(rows) - len(distinct)
        splits = list(split_rows(distinct, split_seed))
    if unusable := {why: n for why, n in (+dropped).items() if why in _WORTH_A_WARNING}:
        warnings.warn(f"{name}: left out {sum(unusable.values())} rows: {unusable}.", stacklevel=2)
    return Task(name, splits[0], splits[1], labels, described, dict(+dropped), instruction)
