"""The named tasks: where each comes from, and fetching it once."""

import json
import random
import textwrap
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import platformdirs

from dyvec_tl.files import atomic_write
from dyvec_tl.tasks.examples import Example
from dyvec_tl.tasks.formats.frames import from_dataset
from dyvec_tl.tasks.formats.records import read_json
from dyvec_tl.tasks.tables import ReadOptions, read_examples
from dyvec_tl.tasks.task import input_key, split_rows

WORD_TASKS_URL = (
    "https://raw.githubusercontent.com/ericwtodd/function_vectors/fb9eac7/dataset_files"
)
_TEST_ROWS = 1000  # As in the paper's section 5.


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
WORD_TASKS = {
    "antonym": "ba66e8e399944b557251b11a37b11f9ba7a50f0a57286f7021a8a7b26b469e8d",
    "capitalize": "9aad849c761de2f0c6195eb73496a0cfe7e600751b0d61a3c82709b1a3dcd53f",
    "country-capital": "5748cbfb789c2d671f8a88bf8eaa8a800ead77299e34e1d0cafae11b0409782b",
    "english-french": "766fa28cc696f37b1009f36372372797be03444045c58bc554759f3e177638cc",
    "present-past": "bd6f7d484a967646aa5854740c70803568225f47a5630e1555c39e827ba9c78b",
    "singular-plural": "beac51d02481a63115f0f7879e0dfc8d70244aeaea4d0a8d5193a5b2dfc07b9b",
    "capitalize_last_letter": "5f51a2c03a40d914c26eb0785d40c6470b3f915dac0c11030e564355d1114902",
    "country-currency": "cd66bf2650b432cbe4a8a33222bdbc3628b1c667acf7c34537aeafbeff8e32a0",
    "english-german": "9111e1ee296059761eeb0f8f43dc25f84983c2f14ce1081bc96f5698de4b98cd",
    "lowercase_first_letter": "7c30a855decdacb5ca108f112dae630f4cca84dbdf13f34deb3f26cb4f85cee9",
    "next_item": "fbef21cf40e1c6f4b12100812b09daa8e079f79b84ea3fea0e99637ea70f8873",
    "park-country": "2f64b436d38376614087b345ad764b279d5fa1b72c22cc8db18ecd96042c6df7",
    "person-instrument": "4fff080310e723dc85cca5c10c0c11eebf30df230e8fc102448a4adb0f5da49c",
    "product-company": "196cc243053ff6de7daf36f2d51b495ff504eeeec0fa74bc02ad646d19807f33",
    "synonym": "dc0c79f94b70999236ec962465b21ab416074ea2969a980eafa85e9cb2702685",
    "choose_first_of_3": "cbef55a0187a5fb97c64319978f19ef4ca49249b9bf91df522c992565aa4404f",
    "choose_last_of_3": "d33e6f95c0556bc79af271f93abbb927da99e329f404e8f81452419813c20a9e",
    "fruit_v_animal_3": "758de31daf01e697ce90c02c52ec679c6301e8401a95d8879780391ca4b5685d",
    "verb_v_adjective_3": "2fb43f0d5542e9002d6a0c9a9f5bb1e2799a47d797aaa0fed054f931ef09f2b7",
}
"""Todd et al.'s tasks, each with its file's SHA-256 hash. The paper uses the first six."""

_EXTRACTIVE = ("choose_first_of_3", "choose_last_of_3", "fruit_v_animal_3", "verb_v_adjective_3")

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


def _words(name: str, dropped: Counter[str]) -> tuple[list[Example], list[Example]]:
    import pooch

    url = f"{WORD_TASKS_URL}/{'extractive' if name in _EXTRACTIVE else 'abstractive'}/{name}.json"
    with TemporaryDirectory() as folder:
        path = Path(pooch.retrieve(url, WORD_TASKS[name], f"{name}.json", folder))
        options = ReadOptions(["input"], "output")
        rows, _ = read_examples(read_json(path, options)[0], options, dropped)
    if name not in PAPER_TASKS:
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
