"""Fits on more rows than a prompt holds."""

import gc
import warnings

import pytest
import tiny
import torch
from conftest import assert_close, quick_fit, random_masks
from reference import edit_of

import dyvec_tl as dv
import interp
from dyvec_tl.cli import main
from dyvec_tl.fitting import more_data, verdict
from dyvec_tl.fitting.batches import Batch, BatchBuilder
from dyvec_tl.search import Reinforce, Soft, Step

pytestmark = pytest.mark.filterwarnings("ignore::dyvec_tl.CollapseWarning")

TASK = dv.load_task("demo-sentiment")
SHOTS = TASK.sample(4)
ROWS = TASK.besides(SHOTS).sample(40)
MASK = random_masks(3, 4)


def numbered(count):
    return [dv.Example(f"word {n}", tiny.LABELS[n % 2]) for n in range(count)]


@pytest.fixture
def seen(monkeypatch):
    """The rows of each batch that a fit makes, after its shots'."""
    batches, make = [], BatchBuilder.rows

    def record(self, groups, prompt, latents):
        batches.extend(groups)
        return make(self, groups, prompt, latents)

    monkeypatch.setattr(BatchBuilder, "rows", record)
    return batches


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "fast"}, "no setting 'recipe'"),
        ({"train": TASK}, r"Pass its \.train"),
        ({"train": []}, "train= is empty"),
        ({"train": [("Fine", "neutral")]}, "neutral"),
        ({"unlabelled": "Fine"}, "not one string"),
        ({"unlabelled": [("Fine", "positive")]}, "inputs as text"),
        ({"shots_per_prompt": 1}, "2 or more"),
        ({"train": ROWS, "search": "paper"}, "one prompt"),
    ],
)
def test_bad_data_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        dv.fit(model, SHOTS, **options)


def test_selection_is_on_rows_that_the_search_never_saw(model, reference, seen):
    vector = dv.fit(model, SHOTS, search=Soft(steps=8), objective="ce", train=[*ROWS, *SHOTS])
    held, *trained = seen
    assert len(held) == 8
    assert sorted(row for rows in seen for row in rows) == sorted(ROWS)
    assert all(len(rows) == 16 for rows in trained)
    wanted = reference.loss(held, edit_of(vector)).item()
    assert vector.search["score"] == pytest.approx(wanted, abs=1e-3)
    assert_close(vector.latents, dv.extract_latents(model, SHOTS).mean(0), 1e-5)

    icl = dv.evaluate(model, dv.baselines.icl(model, SHOTS), held)
    with pytest.warns(UserWarning, match="8 of 8 test inputs .* training rows"):
        own = dv.evaluate(model, vector, held)
    found = vector.search["held_out"]
    assert (found["accuracy"], found["icl_accuracy"]) == (own.accuracy, icl.accuracy)
    assert "on 8 held-out rows" in vector.summary()["held out"]
    assert "held out" not in vector.replace(beta=9).summary()


def test_a_saved_vector_knows_its_training_rows_without_holding_them(model, tmp_path):
    vector = quick_fit(model, SHOTS, train=ROWS)
    vector.save(tmp_path / "v")
    assert ROWS[0].input.encode() not in (tmp_path / "v").read_bytes()
    loaded = dv.load_vector(tmp_path / "v")
    assert loaded == vector == dv.fit(model, SHOTS, config=loaded.config, train=ROWS)
    with pytest.raises(ValueError, match="also given train="):
        dv.fit(model, SHOTS, config=loaded.config)
    with pytest.warns(UserWarning, match="1 of 4 test inputs"):
        dv.evaluate(model, loaded, [ROWS[0], *TASK.test[:3]])
    assert "more data than" in dv.compare(model, loaded, TASK.test[:4], "probe").skipped["probe"]


def test_a_search_that_stops_gaining_is_stopped(model):
    def stuck(problem, generator):
        masks = MASK.expand(problem.n_runs, -1, -1)
        for _ in range(500):
            yield Step(problem.runs, masks, masks, problem.loss(masks, problem.runs))

    vector = dv.fit(model, SHOTS, search=stuck, strategies=[(0, 1)], train=ROWS)
    assert len(vector.history[0].losses) == 4 * 8


def test_only_a_few_batches_are_alive_at_once(model):
    alive = []

    def counting(problem, generator):
        masks = MASK.expand(problem.n_runs, -1, -1)
        for _ in range(30):
            yield Step(problem.runs, masks, masks, problem.loss(masks, problem.runs))
        gc.collect()
        alive.append(sum(type(thing) is Batch for thing in gc.get_objects()))

    dv.fit(
        model, SHOTS, search=counting, strategies=[(0, 1)], train=numbered(300), selection="loss"
    )
    assert 0 < alive[0] <= more_data._KEPT_BATCHES + 2


def test_a_batch_is_made_once_if_a_few_hundred_rows_are_revisited(model, seen):
    dv.fit(model, SHOTS, search=Soft(steps=32), train=numbered(224), selection="loss")
    assert sorted(row for batch in seen for row in batch) == sorted(numbered(224))


def test_unlabelled_inputs_get_icls_answers(model, seen):
    inputs = [x for x, _ in ROWS[:6]]
    quick_fit(model, SHOTS, search=Soft(steps=4), unlabelled=inputs)
    rows = [row for batch in seen for row in batch]
    assert {row.input for row in rows} == set(inputs)
    assert dv.evaluate(model, dv.baselines.icl(model, SHOTS), rows).accuracy == 1


def test_icl_that_gives_one_label_is_calibrated_before_it_teaches(model, seen):
    with warnings.catch_warnings(action="ignore"):
        vector = quick_fit(model, SHOTS, search=Soft(steps=4), unlabelled=[x for x, _ in ROWS])
        rows = list({row for batch in seen for row in batch})
        icl = dv.evaluate(model, dv.baselines.icl(model, SHOTS), rows)
    assert len(set(icl.predictions)) == 1
    scores = torch.tensor(icl.label_log_probs)
    wanted = (scores - scores.mean(0)).argmax(1).tolist()
    assert [SHOTS.labels.index(row.output) for row in rows] == wanted
    assert "ICL's answer to" in vector.summary()["held out"]


def test_shots_that_overflow_the_context_are_read_in_groups(model):
    with pytest.raises(dv.NotApplicableError, match="shots_per_prompt"):
        quick_fit(model, ROWS)
    vector = quick_fit(model, ROWS, shots_per_prompt=4)
    read = vector.read_shots
    groups = [*(read[n : n + 4] for n in range(0, 28, 4)), read[28:]]
    each = [dv.extract_latents(model, group) for group in groups]
    assert len(read) == 33
    assert_close(vector.latents, torch.cat(each).mean(0), 1e-5)
    assert dv.baselines.by_name("icl", model, vector).demonstrations == tuple(ROWS[:4])
    assert set(interp.controls(model, vector, TASK.test[:4], draws=2)["arm"]) >= {"own", "noise"}
    assert "chosen" in set(interp.necessity(model, vector, TASK.test[:4], draws=2)["arm"])


@pytest.mark.parametrize(("right", "is_warned"), [(0, True), (7, False)])
def test_a_vector_far_behind_icl_gets_a_remedy(model, monkeypatch, right, is_warned):
    def scores(adapter, methods, rows, stop_when_wrong):
        class Result:
            def __init__(self, count):
                self.correct, self.accuracy = [n < count for n in range(8)], count / 8

        return {"vector": Result(right), "icl": Result(8)}

    monkeypatch.setattr(verdict, "score_methods", scores)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        quick_fit(model, SHOTS, search=Reinforce(steps=1, samples=2), train=ROWS)
    said = [str(warning.message) for warning in caught if "far behind" in str(warning.message)]
    assert ["train=" in text for text in said] == [True] * is_warned


def test_the_free_vector_learns_what_no_gate_could(model, reference):
    free = dv.baselines.free_vector(model, SHOTS)
    assert reference.loss(SHOTS, edit_of(free)) < reference.loss(SHOTS, None) - 1
    signs = free.latents.sign() * dv.extract_latents(model, SHOTS).mean(0).sign().cpu()
    assert 0.25 < (signs < 0).float().mean() < 0.75


def test_the_flags(model_folder, tmp_path, capsys):
    inputs, out = tmp_path / "inputs.txt", tmp_path / "v"
    inputs.write_text("\ufeffFine\r\n\r\nAwful\r\n")
    command = ["fit", "demo-sentiment", "--model", model_folder, "--shots", "4", "--steps", "2"]
    more = ["--search", "soft", "--train", "20", "--unlabelled", str(inputs)]
    assert main([*command, *more, "--out", str(out)]) == 0
    assert dv.load_vector(out).summary()["more data"] == "20 rows, 2 unlabelled inputs"
    assert "held-out rows" in capsys.readouterr().out
    assert main([*command, *more, "--out", str(inputs)]) == 2
    assert main([*command, "--train", "999", "--out", str(out)]) == 2
    assert "besides its shots" in capsys.readouterr().err


def test_a_studys_baseline_gets_the_same_rows_as_its_vector(model_folder, tmp_path, monkeypatch):
    given, fit, probe = {}, dv.fit, dv.baselines.probe
    monkeypatch.setattr(
        dv, "fit", lambda m, shots, **o: given.update(o, shots=shots) or fit(m, shots, **o)
    )
    monkeypatch.setattr(
        "dyvec_tl.baselines.names.probe",
        lambda m, rows, **o: given.update(o, p=rows) or probe(m, rows, **o),
    )
    (tmp_path / "s.toml").write_text(f"""
        models = ["{model_folder}"]
        tasks = ["demo-sentiment"]
        shots = [4]
        seeds = 1
        limit = 8
        arms.v = {{ search = "soft", steps = 2, train = 20, unlabelled = 6 }}
        arms.probe = {{ baseline = "probe", train = 20 }}
        arms.free = {{ baseline = "free", train = 6 }}
        arms.large = {{ train = 5000 }}
    """)
    results = interp.run_study(interp.load_study(tmp_path / "s.toml"), tmp_path / "out")
    assert list(given["p"]) == [*given["shots"], *given["train"]]
    assert len({*given["unlabelled"], *(row.input for row in given["p"])}) == 4 + 20 + 6
    assert set(results.cells()["arm"]) == {"v", "probe", "free"}


@pytest.mark.filterwarnings("ignore:ICL answers", "ignore:The vector is far")
@pytest.mark.parametrize("labelled", [0, 6, 20])
def test_no_held_out_input_is_trained_on(model, seen, labelled):
    more = {"train": ROWS[:labelled] or None, "unlabelled": [x for x, _ in ROWS[labelled:]]}
    vector = quick_fit(model, SHOTS, search=Soft(steps=8), **more)
    held, *trained = ({row.input for row in rows} for rows in seen)
    assert len(held) == vector.search["held_out"]["rows"] >= 4
    assert set().union(*trained) == {row.input for row in ROWS} - held
