"""Splits, shots and labels, and the named tasks."""

import hashlib
import json
import pickle
import threading
import warnings
from collections import Counter
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import datasets
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dyvec_tl as dv
from dyvec_tl.cli import main
from dyvec_tl.tasks import named
from dyvec_tl.tasks.sources import DEMO_TASKS, source_files
from dyvec_tl.tasks.task import input_key, split_rows


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(named, "cache_folder", lambda: tmp_path / "cache")


def frame(outputs):
    return pd.DataFrame(
        {"input": [f"row {n}" for n in range(len(outputs))], "output": list(outputs)}
    )


def test_the_demo_tasks():
    tasks = {name: dv.load_task(name) for name in DEMO_TASKS}
    assert {name: task.labels for name, task in tasks.items()} == {
        "demo-antonym": None,
        "demo-capitalize": None,
        "demo-gerund": None,
        "demo-json": None,
        "demo-past-tense": None,
        "demo-quiz": tuple("ABCD"),
        "demo-present-past": None,
        "demo-sentiment": ("negative", "positive"),
        "demo-topics": ("food", "music", "sport", "weather"),
    }
    assert all(len(task.test) >= 25 and not task.dropped for task in tasks.values())


@given(
    st.lists(st.tuples(st.text("aA b", max_size=4), st.sampled_from("xy")), unique=True),
    st.integers(0, 9),
)
def test_a_split_loses_nothing_shares_no_input_and_ignores_order(pairs, seed):
    rows = [dv.Example(*pair) for pair in pairs]
    train, test = split_rows(rows, seed)
    assert sorted(train + test) == sorted(rows)
    assert not {input_key(x) for x, _ in train} & {input_key(x) for x, _ in test}
    assert split_rows(rows[::-1], seed) == (train, test)


def test_the_split_has_a_seed_of_its_own():
    data = frame("ab" * 50)
    assert (
        dv.load_task(data).test == dv.load_task(data).test != dv.load_task(data, split_seed=1).test
    )
    assert Counter(row.output for row in dv.load_task(data).test) == {"a": 15, "b": 15}


@given(st.integers(3, 20), st.integers(0, 99))
def test_shots_are_balanced(n, seed):
    task = dv.load_task(frame("a" * 80 + "b" * 12 + "c" * 12))
    shots = task.sample(n, seed)
    counts = Counter(shot.output for shot in shots)
    assert len(set(shots)) == n
    assert max(counts.values()) - min(counts[label] for label in "abc") <= 1
    assert shots == task.sample(n, seed)
    assert shots[:2].labels == pickle.loads(pickle.dumps(shots)).labels == ("a", "b", "c")


def test_bad_numbers_of_shots():
    task = dv.load_task(frame("abc" * 10))
    with pytest.warns(UserWarning, match="2 shots can't cover 3 classes"):
        task.sample(2)
    with pytest.raises(ValueError, match="at least 2"):
        task.sample(1)
    with pytest.raises(ValueError, match="only 21 training rows"):
        task.sample(22)


def test_classification_is_inferred_and_can_be_overridden():
    assert dv.load_task(frame("好坏" * 5)).labels == ("坏", "好")
    assert dv.load_task(frame("好坏" * 5), classification=False).labels is None
    assert dv.load_task(frame("abcd")).labels is None
    assert dv.load_task(frame("abcd"), classification=True).labels == tuple("abcd")


@pytest.mark.parametrize(
    "again",
    [
        lambda data: data,
        lambda data: data.assign(input=data.input.str.upper()),
        lambda data: data.assign(input=data.input.str.replace(" ", "  ")),
    ],
)
def test_repeats_dont_make_classes(again):
    once = frame([f"answer {n}" for n in range(30)])
    twice = pd.concat([once, again(once)]).assign(id=range(60))
    assert dv.load_task(twice).labels is None
    assert dv.load_task({"train": twice, "test": once[:3]}).labels is None


def test_dropping_repeats_keeps_the_votes_on_an_input():
    votes = [("film", "good")] * 6 + [("film", "bad")] * 2 + [("play", "bad")] * 3
    for rows in (votes, votes[::-1] * 2):
        task = dv.load_task(pd.DataFrame(rows, columns=["text", "label"]))
        kept = Counter(task.train + task.test)
        assert kept == {("film", "good"): 3, ("film", "bad"): 1, ("play", "bad"): 1}
        assert task.dropped == {"repeated": len(rows) - 5}


def test_a_data_folder_is_used_with_its_splits_as_they_are(tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "sst2").mkdir()
    for split, rows in {"train": frame("abab"), "test": frame("a")}.items():
        rows.to_json(folder / f"{split}.jsonl", orient="records", lines=True)
    monkeypatch.setenv("DYVEC_DATA", str(tmp_path))
    with warnings.catch_warnings(action="error"):
        task = dv.load_task("sst2")
    assert task.test == task.train[:1] == [("row 0", "a")]
    assert main(["data", "sst2"]) == 0
    assert "1 training rows have the input of a test row" in capsys.readouterr().out
    with pytest.raises(ValueError, match="ade isn't a folder"):
        dv.load_task("ade")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Serves a folder on loopback, in place of the word tasks' repository."""
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setattr(named, "WORD_TASKS_URL", f"http://127.0.0.1:{server.server_port}")
    yield tmp_path
    server.shutdown()
    server.server_close()


@pytest.fixture
def publish(site, monkeypatch):
    """Puts a word task on the site, and pins it by its own hash."""

    def put(path, pairs):
        (file := site / f"{path}.json").parent.mkdir(exist_ok=True)
        file.write_text(json.dumps([{"input": x, "output": y} for x, y in pairs]))
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        monkeypatch.setitem(named.WORD_TASKS, file.stem, digest)
        return file

    return put


def test_a_word_task_is_downloaded_once(publish):
    file = publish("abstractive/capitalize", [(f"w{n}", f"W{n}") for n in range(10)])
    task = dv.load_task("capitalize")
    assert (len(task.train), len(task.test), task.labels) == (7, 3, None)
    file.unlink()
    assert dv.load_task("capitalize") == task


@pytest.mark.parametrize(
    ("page", "cause"),
    [(None, "404"), ("<html>Sign in</html>", "SHA256"), ('[["up", "down"]]', "SHA256")],
)
def test_a_failed_download_gives_the_remedy_and_keeps_nothing(site, page, cause):
    if page:
        (site / "abstractive").mkdir()
        (site / "abstractive/antonym.json").write_text(page)
    with pytest.raises(ValueError, match=f"{cause}.*--data-dir or DYVEC_DATA"):
        dv.load_task("antonym")
    assert not list(site.glob("cache/*"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Puts data sets in local folders, which the real ``load_dataset`` then reads."""
    load = datasets.load_dataset
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda repo, config: load(
            str(tmp_path / repo / (config or "")), cache_dir=str(tmp_path / "hf")
        ),
    )

    def put(repo, columns, names=None, **splits):
        (tmp_path / repo).mkdir(parents=True)
        for split, rows in splits.items():
            data = datasets.Dataset.from_list(
                [dict(zip(columns, row, strict=True)) for row in rows]
            )
            if names:
                data = data.cast_column(columns[1], datasets.ClassLabel(names=names))
            data.to_parquet(tmp_path / repo / f"{split}.parquet")

    return put


def numbered(labels, prefix="t"):
    return [(f"{prefix}{n}", label) for n, label in enumerate(labels)]


@pytest.mark.parametrize(("name", "repo"), [("sst2", "stanfordnlp/sst2"), ("lab/copy", "lab/copy")])
def test_hidden_test_labels_give_way_to_validation(hub, name, repo):
    splits = {"train": numbered([0, 1] * 3), "validation": [("v", 0)], "test": [("hidden", -1)]}
    hub(repo, ("sentence", "label"), ["negative", "positive"], **splits)
    assert dv.load_task(name).test == [("v", "negative")]


def test_nhsd_ignores_its_leaking_test_split(hub):
    rows = numbered([0, 1] * 10)
    hub(
        "raquiba/Sarcasm_News_Headline",
        ("headline", "is_sarcastic"),
        train=rows + rows[:2],
        test=rows,
    )
    task = dv.load_task("nhsd")
    assert (len(task.train), len(task.test), task.dropped) == (14, 6, {"repeated": 2})
    assert dict(task.train + task.test)["t1"] == "sarcastic"


def test_sarcasm_drops_texts_with_both_labels(hub):
    rows = [*numbered(["no", "yes"] * 5), ("t0", "yes")]
    hub("nikesh66/Sarcasm-dataset", ("Tweet", "Sarcasm (yes/no)"), train=rows)
    task = dv.load_task("sarcasm")
    assert (task.dropped, task.labels) == ({"conflicting labels": 2}, ("sarcastic", "serious"))


def test_ade_is_shuffled_before_it_is_cut(hub):
    repo = "ade-benchmark-corpus/ade_corpus_v2/Ade_corpus_v2_classification"
    hub(
        repo, ("text", "label"), ["Not-Related", "Related"], train=numbered([1] * 1200 + [0] * 4800)
    )
    test = dv.load_task("ade").test
    assert len(test) == 1000
    assert 0.15 < sum(row.output == "related" for row in test) / 1000 < 0.25


@pytest.mark.parametrize(
    ("name", "classes", "word"),
    [
        ("trec6", ["DESC", "ENTY", "ABBR", "HUM", "NUM", "LOC"], "Person"),
        ("ag_news", ["World", "Sports", "Business", "Sci/Tech"], "Science"),
    ],
)
def test_classes_are_mapped_by_name(hub, name, classes, word):
    train = [*numbered([0, 1, 2, 3] * 2), ("q", 3)]
    hub(
        named.CLASSIFICATION_TASKS[name]["repo"],
        ("text", "label"),
        classes,
        train=train,
        test=[("q", 3)],
    )
    task = dv.load_task(name)
    assert (task.test, task.dropped) == ([("q", word)], {"also in the test split": 1})


def test_an_unreachable_hub_gives_the_remedy(hub):
    with pytest.raises(ValueError, match="--data-dir or DYVEC_DATA"):
        dv.load_task("trec6")


def test_further_tasks_come_from_their_folders_with_each_input_once(site, publish):
    pairs = [("b", "first"), ("b", "second"), ("B", "upper"), ("c", "other")]
    for path in ("abstractive/synonym", "extractive/choose_last_of_3", "abstractive/antonym"):
        file = publish(path, pairs)
        assert source_files(file.stem) == []
        task = dv.load_task(file.stem)
        wanted = pairs if file.stem == "antonym" else [pairs[0], *pairs[2:]]
        assert sorted(task.train + task.test) == sorted(wanted)
        assert source_files(file.stem) == [site / "cache" / file.name]
    assert (len(named.PAPER_TASKS), len(set(named.NAMED_TASKS))) == (12, 25)


@pytest.mark.parametrize("name", ["synonym", "antonym"])
def test_a_folder_that_has_a_tasks_name(site, publish, monkeypatch, name):
    monkeypatch.chdir(site)
    publish(f"abstractive/{name}", [("x", "X"), ("y", "X")])
    (site / name).mkdir()
    assert dv.load_task(name).train[0].output == "X"
    frame("a").to_csv(site / name / "train.csv")
    with pytest.raises(ValueError, match=f"write ./{name}"):
        dv.load_task(name)
    assert dv.load_task(f"./{name}").train == dv.load_task(name, data_dir=".").train
    assert dv.load_task(f"./{name}").train == [("row 0", "a")]
