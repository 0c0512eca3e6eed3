"""Ordinary uses in which a default could give a wrong number, leak text or lose work."""

import stat
import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
import tiny
import torch
from conftest import assert_close, on, quick_fit, random_masks
from torch.overrides import TorchFunctionMode

import dyvec_tl as dv
import interp
from dyvec_tl.engine import core
from dyvec_tl.evaluation.rows import fair_test
from dyvec_tl.evaluation.scores import token_f1

ROWS = [dv.Example(f"row {n}", "ab"[n % 2]) for n in range(24)]
LABELS = ("a", "b")


def flipped(rows):
    return [(text, "b" if label == "a" else "a") for text, label in rows]


@pytest.fixture(scope="module")
def learners(model):
    """Methods that have each learned from the first 8 rows, in another way."""
    first, second = (quick_fit(model, ROWS[n : n + 4], labels=LABELS) for n in (0, 4))
    triples = [(text, "a", "b") for text, _ in ROWS[:8]]
    return {
        "train": 0.5 * quick_fit(model, ROWS[:4], labels=LABELS, train=ROWS[4:8]),
        "unlabelled": quick_fit(model, ROWS[:4], unlabelled=[text for text, _ in ROWS[4:8]]),
        "sum": first - second,
        "transfer": first.transfer(model, second.shots),
        "contrast": dv.contrast(model, triples),
        "icl": dv.baselines.icl(model, ROWS[:8]),
        "masked": dv.masked_icl(model, ROWS[:8], ["L1H1"], rival=flipped(ROWS[:8])),
    }


@pytest.mark.filterwarnings("ignore::dyvec_tl.CollapseWarning")
@pytest.mark.parametrize(
    "way", ["train", "unlabelled", "sum", "transfer", "contrast", "icl", "masked"]
)
def test_a_tasks_test_rows_that_a_method_learned_from_are_left_out(model, learners, way):
    result = dv.evaluate(model, learners[way], dv.Task("t", ROWS[12:], ROWS[:12], LABELS))
    assert (result.rows, result.left_out) == (ROWS[8:12], 8)
    with pytest.warns(UserWarning, match="8 of 12 test inputs also occur"):
        assert dv.evaluate(model, learners[way], ROWS[:12]).n == 12


def test_an_audit_refuses_a_task_whose_test_rows_were_all_learned(model, learners):
    with pytest.raises(ValueError, match="no test rows that the method hasn't learned from"):
        interp.audit(model, learners["train"], dv.Task("t", ROWS[12:], ROWS[:8], LABELS))


def test_a_limit_keeps_each_labels_share_in_any_order_of_the_rows():
    rows = [dv.Example(f"row {n}", "a" if n < 30 else "b") for n in range(40)]
    chosen = [
        set(fair_test(dv.Task("t", [], given, LABELS), [], 8, seed).test)
        for given, seed in [(rows, 0), (rows[::-1], 0), (rows, 1)]
    ]
    assert chosen[0] == chosen[1] != chosen[2]
    assert sorted(row.output for row in chosen[0]) == list("aaaaaabb")


@pytest.mark.parametrize(
    "derive",
    [lambda v: -v, lambda v: v + v, lambda v: v.gated(v.mask), lambda v: v.replace(beta=1)],
)
@pytest.mark.filterwarnings("ignore::dyvec_tl.CollapseWarning")
def test_a_derived_vector_meets_the_same_icl(model, derive):
    vector = quick_fit(model, ROWS[:12], labels=LABELS, shots_per_prompt=3)
    own, other = (dv.compare(model, v, ROWS[12:], ["icl"])["icl"] for v in (vector, derive(vector)))
    assert own.prompt_tokens == other.prompt_tokens


def test_each_methods_kl_is_from_icl_on_its_own_shots(model):
    methods = {
        n: dv.masked_icl(model, ROWS[n : n + 3], torch.ones(3, 4), rival=flipped(ROWS[:3]))
        for n in (0, 3)
    }
    methods["icl"] = dv.baselines.icl(model, ROWS[6:9])
    results = dv.evaluate_each(model, methods, ROWS[20:], score="kl")
    assert [result.score for result in results.values()] == pytest.approx([0, 0, 0], abs=1e-4)


@pytest.mark.parametrize("ending", ["", ")", ". Thank you."])
def test_contrast_reads_the_last_token_at_which_the_completions_differ(model, reference, ending):
    vector = dv.contrast(model, [("Pick one", f"(7{ending}", f"(8{ending}")], layers=[1])

    def state(completion):
        tokens = vector.tokens(model, "Pick one")[0].tolist()
        tokens += tiny.tokenizer().encode(completion, add_special_tokens=False)
        return reference.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states[2]

    assert_close(vector.latents[1], (state(" (7") - state(" (8"))[0, -1], 1e-4)


def test_contrast_refuses_completions_that_are_the_same(model):
    with pytest.raises(ValueError, match="nothing to contrast"):
        dv.contrast(model, [("a", "b", "c"), ("d", "same", "same")])


@pytest.mark.parametrize("steer", ["prompt", "answer", "all"])
@torch.no_grad()
def test_a_users_own_loop_gives_generates_logits(steer):
    model = tiny.hugging_face("llama")
    vector = dv.intervention(
        model, "aha", random_masks(3, 4), steer=steer, tokenizer=tiny.tokenizer()
    )
    prompt = vector.tokens(model, "hot", tokenizer=tiny.tokenizer())
    how = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "output_logits": True}
    with vector.apply(model):
        mask = torch.ones_like(prompt)
        made = model.generate(prompt, attention_mask=mask, return_dict_in_generate=True, **how)
    with vector.apply(model, positions=prompt.shape[1] - 1):
        whole = model(made.sequences[:, :-1], use_cache=False).logits[0, -4:]
        steps = [model(prompt, use_cache=True)]
        for token in made.sequences[:, prompt.shape[1] : -1].split(1, 1):
            steps.append(model(token, past_key_values=steps[-1].past_key_values))
    assert_close(torch.cat([step.logits[:, -1] for step in steps]), torch.cat(made.logits), 1e-4)
    assert_close(whole, torch.cat(made.logits), 1e-4)


@pytest.mark.filterwarnings("ignore::dyvec_tl.SlowPathWarning")
@torch.no_grad()
def test_a_users_hook_on_the_last_column_is_scored_as_it_runs(build):
    model, rows = build("llama"), [("hot", "cold and wet"), ("up", "down")]
    method, encoder = dv.intervention(model, alpha=1), dv.adapt(model).encoder(dv.Template())

    def ablate(z, hook):
        return torch.cat([z[:, :-1], 0 * z[:, -1:]], 1)

    def by_hand(row):
        prompt, answer = encoder.prompt(row[0]), encoder.answer(*row, ended=True)
        passes = (model(on(model, torch.tensor([prompt + answer[:n]]))) for n in range(len(answer)))
        return sum(float(x[0, -1].log_softmax(-1)[t]) for x, t in zip(passes, answer, strict=True))

    with model.hooks(fwd_hooks=[("blocks.1.attn.hook_z", ablate)]):
        scores = dv.evaluate(model, method, rows, score="log-prob").scores["log-prob"]
        assert scores == pytest.approx(list(map(by_hand, rows)), abs=1e-3)


@pytest.mark.parametrize("query", ["b", "7", "(é"])
@torch.no_grad()
def test_masked_icl_has_one_result_however_it_runs(model, query):
    template = dv.Template("{input}={output}", separator=", ", instruction="Examples:")
    method = dv.masked_icl(
        model, ROWS[:3], ["L1H1"], rival=flipped(ROWS[:3]), labels=LABELS, template=template
    )
    (answer,) = method.answer(model, [query], 1)
    loss = float(dv.Scorer(model, [(query, "a")])([method]))
    assert -loss == pytest.approx(answer.label_log_probs[0], abs=1e-3)


@pytest.mark.parametrize(
    ("prediction", "output", "wanted"),
    [
        ("दिन", "दान", 0),
        ("كَتَبَ", "كُتُب", 0),
        ("กิน", "กัน", 2 / 3),
        ("東京都", "東京", 0.8),
        ("Cafe\u0301!", "café", 1),
        ("«Привет», мир", "привет", 2 / 3),
        ("The U.S. well-known cat", "a us wellknown dog", 2 / 3),
    ],
)
def test_token_f1_in_any_script(prediction, output, wanted):
    assert token_f1(prediction, output) == pytest.approx(wanted)


def test_scores_with_one_name_are_all_kept(model):
    def accuracy(prediction, output):
        return 0.5

    scores = [lambda *_: 0.25, lambda *_: 0.75, accuracy]
    result = dv.evaluate(model, dv.Prompted(dv.Template(), None), ROWS[:2], score=scores)
    assert [values[0] for values in result.scores.values()] == [0.25, 0.75, 0.5]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock of one repository, whose files are in ``hub.folder``."""
    api = mock.create_autospec(huggingface_hub.HfApi, instance=True)
    (folder := tmp_path / "hub").mkdir()

    def upload(folder_path, **_):
        for path in Path(folder_path).iterdir():
            (folder / path.name).write_bytes(path.read_bytes())
        return mock.Mock()

    api.create_repo.return_value.repo_id, api.folder = "lab/flip", folder
    api.repo_info.side_effect = lambda _: SimpleNamespace(
        private=api.create_repo.call_args.kwargs["private"],
        siblings=[SimpleNamespace(rfilename=path.name) for path in folder.iterdir()],
    )
    api.upload_folder.side_effect = upload
    api.hf_hub_download.side_effect = lambda _, name: folder / name
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda token: api)
    return api


def test_a_push_is_private_shows_no_folder_and_keeps_a_persons_card(hub, tmp_path):
    model = dv.load_model(str(tiny.save(tmp_path / "secret-project" / "model")))
    made = quick_fit(model, ROWS[:2])
    origin = replace(made.origin, tasks=(str(tmp_path / "secret-project" / "one.csv"),))
    made = replace(made, origin=origin)
    for _ in range(2):  # Our own card is replaced.
        made.push_to_hub("flip")
    assert hub.create_repo.call_args.kwargs["private"] is True
    assert {path.name for path in hub.folder.iterdir()} == {"README.md", "vector.safetensors"}
    assert not any(b"secret-project" in path.read_bytes() for path in hub.folder.iterdir())
    (card := hub.folder / "README.md").write_text(edited := f"Mine.\n{card.read_text()}")
    made.push_to_hub("flip")
    assert card.read_text() == edited


def test_only_its_owner_can_read_the_store(model, tmp_path):
    dv.fit(model, tiny.WORDS, steps=1, store=(folder := tmp_path / "new" / "store"))
    paths = [folder, *folder.rglob("*")]
    assert any(path.is_file() for path in paths)
    assert not [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077]


def test_a_failed_step_doesnt_lose_the_audits_others(model, vector, monkeypatch):
    monkeypatch.setattr("interp.auditing.running.controls", mock.Mock(side_effect=KeyError("x")))
    with warnings.catch_warnings(action="ignore"):
        found = interp.audit(model, vector, dv.load_task("demo-antonym"), limit=3, refits=0)
    assert "KeyError" in found.skipped["controls"]
    assert {"necessity", "portability"} <= found.results.keys()
    assert "It failed with KeyError" in found.to_html()


class Small(TorchFunctionMode):
    """A device with room for 150 tokens in a product."""

    refusals = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.linear and args[0].shape[:-1].numel() > 150:
            self.refusals += 1
            raise torch.OutOfMemoryError("CUDA out of memory")
        return func(*args, **(kwargs or {}))


MANY = [(f"{n} is the number of this row", f"a {n}") for n in range(30)]
JOBS = {
    "latents": lambda model, _: dv.extract_latents(model, MANY[:6]),
    "contrast": lambda model, _: dv.contrast(model, [(*row, "b") for row in MANY]).latents,
    "scorer": lambda model, vector: dv.Scorer(model, MANY)([vector, None]),
    "attribution": lambda model, vector: interp.attribution_map(model, vector, MANY, steps=1),
    "knockouts": lambda model, vector: interp.knockout_map(model, vector, MANY),
    "influence": lambda model, _: torch.tensor(interp.influence(model, MANY[:2], MANY[2:]).effect),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_job_that_runs_out_of_memory_takes_smaller_batches(model, vector, job):
    wanted = JOBS[job](model, vector)
    with Small() as device:
        assert_close(JOBS[job](model, vector), wanted, 1e-4)
    assert device.refusals


def test_a_scorers_batches_dont_grow_with_its_rows(model, vector, monkeypatch):
    monkeypatch.setattr(core, "token_budget", lambda _: 40)
    sizes = []
    prepare = core.Engine.prepare
    monkeypatch.setattr(
        core.Engine, "prepare", lambda e, rows, *a: sizes.append(len(rows)) or prepare(e, rows, *a)
    )
    dv.Scorer(model, MANY * 4, whole_answers=True)([vector])
    assert sum(sizes) == 120
    assert max(sizes) <= 10
