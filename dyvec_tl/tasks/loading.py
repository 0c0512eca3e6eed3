"""``load_task``: from whatever a user names to a task."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dyvec_tl.files import HUB_ID, StrPath
from dyvec_tl.tasks import named
from dyvec_tl.tasks.examples import Example
from dyvec_tl.tasks.formats import READERS, read_file
from dyvec_tl.tasks.formats.frames import from_dataframe, from_dataset
from dyvec_tl.tasks.tables import Column, ReadOptions, Table, plain_name, read_examples
from dyvec_tl.tasks.task import Task, looks_like_classification, split_rows, warn_of_overlap

_DEMO_FOLDER = Path(__file__).parent / "demo"
DEMO_TASKS = tuple(sorted(f"demo-{path.stem}" for path in _DEMO_FOLDER.glob("*.csv")))
_HELD_OUT = ("test", "validation", "dev")


def load_task(
    source: Any,
    *,
    data_dir: StrPath | None = None,
    input_column: Column | Sequence[Column] = (),
    output_column: Column | None = None,
    header: bool = True,
    label_map: Mapping[Any, str] | None = None,
    classification: bool | None = None,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    sheet: str | None = None,
    config: str | None = None,
    split_seed: int = 0,
) -> Task:
    """Load a task by name, or from a file, a folder, a hub id, a ``Dataset`` or a ``DataFrame``.

    Args:
        data_dir: A folder with a subfolder for each named task, used instead of downloading.
            The default is ``DYVEC_DATA``.
        input_column: A name, or a number from 1. Several are joined with a space.
        output_column: A name, or a number from 1.
        header: Whether a CSV, TSV or sheet has a row of column names.
        label_map: New words for outputs, such as ``{0: "negative", 1: "positive"}``.
        classification: Whether the outputs are a fixed set of labels. The default is to infer it.
        encoding, delimiter, sheet: How to read a text file, a CSV and a workbook.
        config: A hub data set's configuration.
        split_seed: Decides which rows of a single table are held out as test rows.
    """
    inputs = [input_column] if isinstance(input_column, str | int) else input_column
    options = ReadOptions(inputs, output_column, header, encoding, delimiter, sheet)
    dropped: Counter[str] = Counter()
    name = str(source) if isinstance(source, str | os.PathLike) else type(source).__name__
    try:
        tables = _tables(source, name, options, data_dir, config, dropped)
    except OSError as error:
        raise ValueError(f"Can't read the task {name!r}: {error}") from error
    read = [read_examples(table, options, dropped) for table in tables]
    splits = _relabelled([rows for rows, _ in read], label_map or {})
    for table, rows in zip(tables, splits, strict=True):
        if not rows:
            raise ValueError(f"{table.source} has no row with both an input and an output.")
    if incomplete := dropped["no input"] + dropped["no output"]:
        warnings.warn(
            f"{name}: left out {incomplete} rows with no input or no output.", stacklevel=2
        )
    if len(splits) == 1:
        distinct = list(dict.fromkeys(splits[0]))
        dropped["repeated"] += len(splits[0]) - len(distinct)
        train, test = split_rows(distinct, split_seed)
    else:
        train, test = splits
        warn_of_overlap(train, test, f"the training rows of {name}")
    if classification is None:
        classification = looks_like_classification(splits[0])
    labels = _labels(name, [*train, *test]) if classification else None
    return Task(name, train, test, labels, read[0][1].described, dict(+dropped))


def _tables(
    source: Any,
    name: str,
    options: ReadOptions,
    data_dir: StrPath | None,
    config: str | None,
    dropped: Counter[str],
) -> list[Table]:
    """One table to split, or a training and a test table."""
    if not isinstance(source, str | os.PathLike):
        return _in_memory(name, source)
    if name in DEMO_TASKS:
        return read_file(_DEMO_FOLDER / f"{name.removeprefix('demo-')}.csv", ReadOptions())
    path, data_dir = Path(source).expanduser(), data_dir or os.environ.get("DYVEC_DATA")
    is_named = isinstance(source, str) and name in named.PAPER_TASKS
    if path.exists() and name and not is_named:
        return _folder(path, options) if path.is_dir() else read_file(path, options)
    if data_dir and (is_named or Path(data_dir, name).expanduser().is_dir()):
        return _folder(Path(data_dir, name).expanduser(), options)
    if is_named:
        task = named.fetch(name)
        dropped.update(task["dropped"])
        return [Table(name, task[split], ["input", "output"]) for split in ("train", "test")]
    is_local = path.suffix.lower() in READERS or path.parent.is_dir()
    if isinstance(source, str) and HUB_ID.fullmatch(name) and not is_local:
        try:
            return _in_memory(name, named.load_from_hub(name, config))
        except OSError as error:
            raise ValueError(
                f"{name!r} is neither a file here nor a hub data set that can be loaded: {error}"
            ) from error
    raise ValueError(
        f"There is no file, folder or task called {name!r}. The named tasks are "
        f"{', '.join(DEMO_TASKS + named.PAPER_TASKS)}."
    )


def _folder(folder: Path, options: ReadOptions) -> list[Table]:
    files = [path for path in sorted(folder.glob("*")) if path.suffix.lower() in READERS]

    def split(name: str) -> list[Table]:
        found = [path for path in files if path.stem.lower() == name]
        if len(found) > 1:
            raise ValueError(f"{folder} has both {found[0].name} and {found[1].name}; keep one.")
        return read_file(found[0], options)[:1] if found else []

    if not (train := split("train")):
        raise ValueError(f"{folder} isn't a folder with a training file, such as train.jsonl.")
    return train + next(filter(None, map(split, _HELD_OUT)), [])


def _in_memory(name: str, data: Any) -> list[Table]:
    if isinstance(data, Mapping) and data:
        if "train" not in data and len(data) > 1:
            raise ValueError(f"{name} has no train split, only {list(data)}. Pass one of them.")
        train = _in_memory(name, data.get("train", next(iter(data.values()))))
        held = [data[split] for split in _HELD_OUT if split in data and "train" in data]
        return train + next((_in_memory(name, d) for d in held if not _hides_labels(d)), [])
    if hasattr(data, "features") and hasattr(data, "column_names"):
        return [from_dataset(name, data)]
    if hasattr(data, "notna") and hasattr(data, "columns"):
        return [from_dataframe(name, data)]
    raise ValueError(
        f"Can't make a task from a {type(data).__name__}. Give a name, a path, a Dataset or a "
        "DataFrame; plain (input, output) pairs go straight to fit."
    )


def _hides_labels(split: Any) -> bool:
    """Whether a whole label column is -1, as in the test splits of GLUE."""
    features = split.features if hasattr(split, "column_names") else {}
    classes = [name for name, kind in features.items() if hasattr(kind, "names") or name == "label"]
    return any(set(split[name]) == {-1} for name in classes)


def _relabelled(splits: list[list[Example]], label_map: Mapping[Any, str]) -> list[list[Example]]:
    words = {str(old): str(new).strip() for old, new in label_map.items()}
    if not words:
        return splits
    outputs = {row.output for rows in splits for row in rows}
    if not words.keys() & outputs or not all(words.values()):
        raise ValueError(
            f"--label-map {words} must give words for outputs such as {sorted(outputs)[:8]}."
        )
    if left := sorted(outputs - words.keys() - set(words.values())):
        warnings.warn(f"The label map leaves {left[:8]} as they are.", stacklevel=3)
    return [[Example(text, words.get(old, old)) for text, old in rows] for rows in splits]


def _labels(name: str, rows: list[Example]) -> tuple[str, ...]:
    labels = tuple(sorted({row.output for row in rows}))
    if len(labels) < 2:
        raise ValueError(f"{name} has only the label {labels[0]!r}, so it isn't classification.")
    forms = Counter(map(plain_name, labels))
    if alike := [label for label in labels if plain_name(label) and forms[plain_name(label)] > 1]:
        warnings.warn(
            f"{name}: the labels {alike[:8]} differ only in case, spacing or punctuation, and "
            "count as different classes. To merge them, use --label-map.",
            stacklevel=3,
        )
    return labels
