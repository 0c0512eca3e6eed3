"""Fetching each named task once. ``named.toml`` says where each comes from."""

import json
import random
import textwrap
import tomllib
from collections import Counter, defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import platformdirs

from dyvec_tl.files import atomic_write
from dyvec_tl.tasks.columns import Uses
from dyvec_tl.tasks.examples import Example
from dyvec_tl.tasks.formats.records import from_frame, read_json
from dyvec_tl.tasks.rows import read_rows
from dyvec_tl.tasks.tables import ReadOptions, Table
from dyvec_tl.tasks.task import input_key, split_rows

WORD_TASKS_URL = (
    "https://raw.githubusercontent.com/ericwtodd/function_vectors/fb9eac7/dataset_files"
)
_TEST_ROWS = 1000  # As in the paper's section 5.

_REGISTRY = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
CLASSIFICATION_TASKS: dict[str, dict[str, Any]] = _REGISTRY["hub"]
WORD_TASKS: dict[str, str] = _REGISTRY["words"]["abstractive"] | _REGISTRY["words"]["extractive"]
PAPER_TASKS = (*CLASSIFICATION_TASKS, *list(WORD_TASKS)[:6])
NAMED_TASKS = (*CLASSIFICATION_TASKS, *WORD_TASKS)


def cache_folder() -> Path:
    return platformdirs.user_cache_path("dyvec") / "tasks"


def cached_file(name: str) -> Path:
    return cache_folder() / f"{name}.json"


def fetch(name: str) -> dict[str, Any]:
    """A named task's ``train`` and ``test`` pairs and its ``dropped`` counts, downloaded once."""
    path = cached_file(name)
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        pass
    dropped: Counter[str] = Counter()
    try:
        download = _classes if name in CLASSIFICATION_TASKS else _words
        train, test = download(name, dropped)
    except (OSError, ValueError) as error:  # pooch raises a ValueError for a wrong hash.
        raise ValueError(
            f"Can't download the task {name!r} ({error}). Without a network, point --data-dir or "
            f"DYVEC_DATA at a folder that holds {name}/train.jsonl and {name}/test.jsonl."
        ) from error
    task = {"train": train, "test": test, "dropped": dropped}
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as scratch:
        scratch.write_text(json.dumps(task))
    return task


def load_from_hub(repo: str, config: str | None) -> Any:
    """``datasets.load_dataset``, with each of its many errors as an ``OSError`` of one line."""
    import datasets

    try:
        return datasets.load_dataset(repo, config)
    except Exception as error:
        raise OSError(textwrap.shorten(str(error), 240)) from error


def _rows(table: Table, columns: tuple[str, str], dropped: Counter[str]) -> list[Example]:
    text, output = map(table.find, columns)
    return list(read_rows(table, Uses([text], [output]), dropped, "text")[0].values())


def _words(name: str, dropped: Counter[str]) -> tuple[list[Example], list[Example]]:
    import pooch

    kind = "extractive" if name in _REGISTRY["words"]["extractive"] else "abstractive"
    with TemporaryDirectory() as folder:
        url = f"{WORD_TASKS_URL}/{kind}/{name}.json"
        path = Path(pooch.retrieve(url, WORD_TASKS[name], f"{name}.json", folder))
        rows = _rows(read_json(path, ReadOptions())["train"](), ("input", "output"), dropped)
    if name not in PAPER_TASKS:  # Each input keeps its first output.
        first = {row.input: row for row in reversed(rows)}
        dropped["repeated"] += len(rows) - len(first)
        rows = list(first.values())
    return split_rows(rows, seed=0)


def _classes(name: str, dropped: Counter[str]) -> tuple[list[Example], list[Example]]:
    source = CLASSIFICATION_TASKS[name]
    repo, words = source["repo"], source["words"]
    splits = load_from_hub(repo, source.get("config"))
    # A column without class names has only their numbers.
    words = {str(n): word for n, word in enumerate(words.values())} | words

    def rows_of(split: str) -> list[Example]:
        rows = _rows(from_frame(repo, splits[split]), source["columns"], dropped)
        if unknown := sorted({row.output for row in rows} - words.keys()):
            raise OSError(f"{repo} has labels that we don't know, {unknown[:6]}")
        return _merged([Example(text, words[label]) for text, label in rows], dropped)

    if "test_split" not in source:
        train, test = split_rows(rows_of("train"), seed=0)
        return train, test[:_TEST_ROWS]
    train, test = rows_of("train"), rows_of(source["test_split"])
    held = {input_key(row.input) for row in test}
    clean = [row for row in train if input_key(row.input) not in held]
    dropped["also in the test split"] += len(train) - len(clean)
    return clean, random.Random(0).sample(test, min(len(test), _TEST_ROWS))


def _merged(rows: list[Example], dropped: Counter[str]) -> list[Example]:
    """One row for each input, and none for an input whose labels disagree."""
    groups = defaultdict(list)
    for row in rows:
        groups[input_key(row.input)].append(row)
    merged = []
    for group in groups.values():
        if len({row.output for row in group}) > 1:
            dropped["conflicting labels"] += len(group)
        else:
            merged.append(group[0])
            dropped["repeated"] += len(group) - 1
    return merged
