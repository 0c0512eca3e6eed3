"""The named tasks: where each comes from, and fetching it once."""

import json
import random
import textwrap
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urljoin

import platformdirs

from dyvec_tl.files import atomic_write
from dyvec_tl.tasks.examples import Example
from dyvec_tl.tasks.formats.frames import from_dataset
from dyvec_tl.tasks.formats.records import read_json
from dyvec_tl.tasks.tables import ReadOptions, read_examples
from dyvec_tl.tasks.task import input_key, split_rows

WORD_TASKS_URL = (
    "https://raw.githubusercontent.com/ericwtodd/function_vectors/fb9eac7/dataset_files/abstractive"
)
_TEST_ROWS = 1000  # As in the paper's section 5.
_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class HubTask:
    """A data set on the hub. ``words`` gives our label for each value or class name there."""

    repo: str
    columns: tuple[str, str]
    words: dict[str, str] = field(default_factory=dict)
    test_split: str | None = None
    config: str | None = None


CLASSIFICATION_TASKS = {
    # The test split's headlines all occur in train, so train is split anew.
    "nhsd": HubTask(
        "raquiba/Sarcasm_News_Headline",
        ("headline", "is_sarcastic"),
        {"0": "serious", "1": "sarcastic"},
    ),
    "sarcasm": HubTask(
        "nikesh66/Sarcasm-dataset",
        ("Tweet", "Sarcasm (yes/no)"),
        {"no": "serious", "yes": "sarcastic"},
    ),
    # The test split's labels are hidden.
    "sst2": HubTask(
        "stanfordnlp/sst2",
        ("sentence", "label"),
        {"negative": "negative", "positive": "positive"},
        "validation",
    ),
    "ade": HubTask(
        "ade-benchmark-corpus/ade_corpus_v2",
        ("text", "label"),
        {"Not-Related": "unrelated", "Related": "related"},
        config="Ade_corpus_v2_classification",
    ),
    "ag_news": HubTask(
        "fancyzhx/ag_news",
        ("text", "label"),
        {"World": "World", "Sports": "Sports", "Business": "Business", "Sci/Tech": "Science"},
        "test",
    ),
    "trec6": HubTask(
        "OxAISH-AL-LLM/trec6",
        ("text", "label"),
        {
            "ABBR": "Abbreviation",
            "ENTY": "Entity",
            "DESC": "Description",
            "HUM": "Person",
            "LOC": "Location",
            "NUM": "Number",
        },
        "test",
    ),
}
WORD_TASKS = (
    "antonym",
    "capitalize",
    "country-capital",
    "english-french",
    "present-past",
    "singular-plural",
)
PAPER_TASKS = (*CLASSIFICATION_TASKS, *WORD_TASKS)

FURTHER_TASKS = {
    "capitalize_last_letter": "abstractive",
    "country-currency": "abstractive",
    "english-german": "abstractive",
    "lowercase_first_letter": "abstractive",
    "next_item": "abstractive",
    "park-country": "abstractive",
    "person-instrument": "abstractive",
    "product-company": "abstractive",
    "synonym": "abstractive",
    "choose_first_of_3": "extractive",
    "choose_last_of_3": "extractive",
    "fruit_v_animal_3": "extractive",
    "verb_v_adjective_3": "extractive",
}
"""More of Todd et al.'s tasks, each with its folder in their repository."""

NAMED_TASKS = (*PAPER_TASKS, *FURTHER_TASKS)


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
    except OSError as error:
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

    offline = datasets.config.HF_HUB_OFFLINE
    try:
        # Offline, it turns to its cache at once. Otherwise it first retries for half a minute.
        datasets.config.HF_HUB_OFFLINE = offline or not hub_answers()
        return datasets.load_dataset(repo, config)
    except Exception as error:
        raise OSError(textwrap.shorten(str(error), 240)) from error
    finally:
        datasets.config.HF_HUB_OFFLINE = offline


def hub_answers() -> bool:
    import huggingface_hub

    try:
        huggingface_hub.get_session().head(huggingface_hub.constants.ENDPOINT, timeout=5)
    except Exception:  # The HTTP client, and so its errors, differ between versions.
        return False
    return True


def _words(name: str, dropped: Counter[str]) -> tuple[list[Example], list[Example]]:
    import pooch

    url = f"{WORD_TASKS_URL}/{name}.json"
    if FURTHER_TASKS.get(name) == "extractive":
        url = urljoin(WORD_TASKS_URL, f"extractive/{name}.json")
    with TemporaryDirectory() as folder:
        path = Path(folder, f"{name}.json")
        # No hash of these files is known, so only the commit in the address pins them.
        pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS)(url, str(path), None)
        try:
            options = ReadOptions(["input"], "output")
            rows, _ = read_examples(read_json(path, options)[0], options, dropped)
        except ValueError as error:
            raise OSError(f"{url} didn't answer with the task's rows") from error
    if name in FURTHER_TASKS:
        rows = _first_of_each_input(rows, dropped)
    return split_rows(rows, seed=0)


def _first_of_each_input(rows: list[Example], dropped: Counter[str]) -> list[Example]:
    first: dict[str, Example] = {}
    for row in rows:
        first.setdefault(row.input, row)
    dropped["repeated"] += len(rows) - len(first)
    return list(first.values())


def _classes(name: str, dropped: Counter[str]) -> tuple[list[Example], list[Example]]:
    source = CLASSIFICATION_TASKS[name]
    splits = load_from_hub(source.repo, source.config)
    options = ReadOptions(source.columns[:1], source.columns[1])
    # ``words`` is in the order of the class numbers, for a column that has no class names.
    words = {str(n): word for n, word in enumerate(source.words.values())} | source.words

    def rows_of(split: str) -> list[Example]:
        rows, _ = read_examples(from_dataset(source.repo, splits[split]), options, dropped)
        if unknown := sorted({row.output for row in rows} - words.keys()):
            raise OSError(f"{source.repo} has labels that we don't know, {unknown[:6]}")
        return _merged([Example(text, words[label]) for text, label in rows], dropped)

    if source.test_split is None:
        train, test = split_rows(rows_of("train"), seed=0)
        return train, test[:_TEST_ROWS]
    train, test = rows_of("train"), rows_of(source.test_split)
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
