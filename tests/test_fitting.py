import re
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import planted
import pytest
import tiny
import torch
from conftest import assert_close, quick_fit, random_masks
from reference import edit_of

import dyvec_tl as dv
from dyvec_tl.fitting import batches, verdict
from dyvec_tl.fitting.queries import sample_examples
from dyvec_tl.methods.display import pooled
from dyvec_tl.search import Gradient, Paper, Reinforce, Soft, Step, round_probs

QUICK = [Reinforce(steps=3, samples=4), Paper(steps=3), Gradient(steps=3), Soft(steps=3)]
MASK = random_masks(3, 4)
INVENTED = [dv.Example(f"word {n}", ["yes", "no way"][n % 2]) for n in range(24)]


def fixed(problem, generator):
    """A search that only reports the loss of one mask."""
    masks = MASK.expand(problem.n_runs, -1, -1)
    yield Step(problem.runs, masks, masks, problem.loss(masks, problem.runs))


@pytest.fixture
def invented(monkeypatch):
    """A random model writes no usable queries of its own."""
    monkeypatch.setattr(batches, "sample_examples", lambda *_: INVENTED)


@pytest.mark.parametrize("search", QUICK)
def test_the_same_seed_gives_the_same_vector(model, search):
    first, again, other = (dv.fit(model, tiny.WORDS, search=search, seed=s) for s in (1, 1, 2))
    assert first == again
    assert isinstance(search, Soft) or first.history != other.history
    assert isinstance(search, Soft) or set(first.mask.unique().tolist()) <= {0, 1}
    betas = (1,) if isinstance(search, Gradient | Soft) else (1, 2, 4)
    assert [(c.alpha, c.beta) for c in first.history] == [(a, b) for a in (0, 1) for b in betas]


@pytest.mark.parametrize("search", QUICK[:2])
def test_the_papers_rules_pick_the_mask_and_the_strategy(model, reference, search):
    vector = dv.fit(model, tiny.REVIEWS, search=search, labels=tiny.LABELS, objective="ce")
    assert torch.equal(vector.mask, round_probs(vector.probs[None])[0])
    ends = [min(c.losses[-1:] if isinstance(search, Paper) else c.losses) for c in vector.history]
    assert reference.loss(tiny.REVIEWS, edit_of(vector)).item() == pytest.approx(
        min(ends), abs=1e-3
    )


@pytest.mark.parametrize("whole", [False, True])
@torch.no_grad()
def test_kl_with_leave_one_out_latents_is_the_references(model, reference, whole):
    latents, total = reference.latents(tiny.WORDS, "sar"), 0
    for n, (x, y) in enumerate(tiny.WORDS):
        rest = [m for m in range(4) if m != n]
        path = reference.answer_tokens(x, y) if whole else []
        icl = reference.logits(reference.encode(x, [tiny.WORDS[m] for m in rest]) + path)
        edit = ("sar", latents[rest].mean(0), MASK, 0, 2)
        ours = reference.logits(reference.encode(x) + path, edit, [-1 - len(path)])
        pair = (torch.distributions.Categorical(logits=z[-1 - len(path) :]) for z in (icl, ours))
        total += torch.distributions.kl_divergence(*pair).sum().item()
    objective = dv.Objective("kl", leave_one_out=True, whole_answers=whole)
    vector = quick_fit(model, tiny.WORDS, search=fixed, segments=4, objective=objective)
    assert vector.search["score"] == pytest.approx(total / 4, abs=1e-3)
    assert_close(vector.latents, latents.mean(0), 1e-4)


@torch.no_grad()
def test_the_centred_loss_is_the_references(model, reference):
    shots = [*tiny.REVIEWS, ("one more", tiny.LABELS[0])]  # The classes are uneven.
    options = {"search": fixed, "segments": 4, "labels": tiny.LABELS, "objective": "centred"}
    vector = quick_fit(model, shots, **options)
    logits = torch.stack(
        [reference.logits(reference.encode(x), edit_of(vector))[-1] for x, _ in shots]
    )
    scores = logits[:, [reference.answer_tokens("a", label)[0] for label in tiny.LABELS]]
    right = torch.tensor([tiny.LABELS.index(y) for _, y in shots])
    unbiased = torch.nn.functional.cross_entropy(scores - scores.mean(0), right)
    wanted = reference.loss(shots, edit_of(vector)) + 4 * unbiased
    assert vector.search["score"] == pytest.approx(wanted.item(), abs=1e-3)


def test_kl_with_cross_entropy_is_their_mean(model):
    def score(loss):
        objective = dv.Objective(loss, whole_answers=True)
        vector = quick_fit(model, tiny.WORDS, search=fixed, segments=4, objective=objective)
        return vector.search["score"]

    assert score("kl+ce") == pytest.approx((score("kl") + score("ce")) / 2, abs=1e-4)


def test_both_ways_of_asking_for_losses_take_the_batches_in_turn(model, invented):
    def apart(problem, generator):
        for _ in range(2):
            yield from fixed(problem, generator)
            batch = problem.next_examples()
            losses = batch.losses(MASK.expand(1, batch.size, -1, -1), problem.runs)
            yield Step(problem.runs, MASK[None], MASK[None], losses.mean(1))

    def together(problem, generator):
        for _ in range(4):
            yield from fixed(problem, generator)

    one, other = (
        quick_fit(model, tiny.WORDS, search=s, segments=4, objective=None)
        for s in (apart, together)
    )
    assert one.history[0].losses == pytest.approx(other.history[0].losses, abs=1e-4)
    assert len({round(loss, 3) for loss in one.history[0].losses}) == 3


@torch.no_grad()
def test_held_out_queries_are_scored_against_icl_and_never_trained_on(model, reference, invented):
    objective = dv.Objective("kl", sampled_queries=24)

    def repeated(problem, generator):
        for _ in range(4):
            yield from fixed(problem, generator)

    vector = quick_fit(model, tiny.WORDS, search=repeated, segments=4, objective=objective)

    def kl(x):
        logits = (
            reference.logits(reference.encode(x, tiny.WORDS)),
            reference.logits(reference.encode(x), edit_of(vector)),
        )
        return torch.distributions.kl_divergence(
            *(torch.distributions.Categorical(logits=z[-1]) for z in logits)
        ).item()

    batches = [sum(kl(x) for x, _ in INVENTED[n::3]) / 8 for n in range(3)]
    losses = vector.history[0].losses
    assert losses[1:] == pytest.approx([*batches[:2], losses[0]], abs=1e-3)
    assert (vector.search["selection"], vector.search["score"]) == (
        "held-out",
        pytest.approx(batches[2], abs=1e-3),
    )


@pytest.mark.parametrize("search", [QUICK[0], *QUICK[2:]])
def test_a_budget_holds(model, search, invented):
    assert dv.fit(model, tiny.WORDS, search=search, budget=3).mask.count_nonzero() <= 3


@pytest.mark.parametrize("search", ["reinforce", QUICK[0], *QUICK[2:]])
def test_every_gate_outside_the_heads_is_shut(model, reference, search):
    options = {"search": search, "steps": 3, "objective": "ce", "labels": tiny.LABELS}
    vector = dv.fit(model, tiny.REVIEWS, heads=["L2H0", (1, 3), "L0H1"], **options)
    assert (vector.site, vector.config.heads) == ("aha", ("L0H1", "L1H3", "L2H0"))
    assert set() < set(vector.heads) <= set(vector.config.heads)
    wanted = reference.loss(tiny.REVIEWS, edit_of(vector)).item()
    assert vector.search["score"] == pytest.approx(wanted, abs=1e-3)
    again = dv.fit(model, vector.shots, config=dv.FitConfig.from_dict(vector.config.to_dict()))
    assert again == vector


def test_heads_and_a_budget_hold_together(model):
    vector = dv.fit(model, tiny.WORDS, heads=["L1H1", "L2H2"], segments=32, budget=3, steps=4)
    assert 0 < vector.mask.count_nonzero() <= 3
    assert set(vector.heads) <= {"L1H1", "L2H2"}


def test_heads_that_were_found_in_another_model_are_refused(model):
    found = SimpleNamespace(heads=["L1H1"], fingerprint=dv.intervention(model).fingerprint)
    assert quick_fit(model, tiny.WORDS, heads=found).config.heads == ("L1H1",)
    with pytest.raises(ValueError, match="found in another model"):
        quick_fit(tiny.bridge("llama", seed=1), tiny.WORDS, heads=found)


def test_the_planted_head_has_the_effect_and_is_enough_for_a_vector():
    model, shots = dv.adapt(planted.model(), planted.tokenizer()), planted.TASK.sample(4)
    by_head = pooled(dv.fit(model, shots, "aha").effects, planted.HEADS, "sum")
    assert by_head[planted.TASK_HEAD] > 0.8 * by_head.abs().sum()
    for head, wanted in [(planted.TASK_HEAD, 1), (planted.DECOY, 0)]:
        with warnings.catch_warnings(action="ignore"):
            vector = dv.fit(model, shots, heads=[head])
        assert dv.evaluate(model, vector, planted.TASK.test).accuracy == wanted


@pytest.mark.parametrize(
    ("shots", "options"),
    [
        (dv.Shots(tiny.REVIEWS, tiny.LABELS), {}),
        (tiny.WORDS, {"search": "soft", "strategies": [(1, 0.01), (0, 2)]}),
        (tiny.WORDS, {"search": "paper", "site": "aha"}),
    ],
)
def test_effects_are_the_references_integrated_gradients(model, reference, shots, options):
    vector = dv.fit(model, shots, steps=3, **options)
    site, latents, mask, *strategy = edit_of(vector)
    wanted = torch.zeros_like(mask)
    for share in (0.1, 0.3, 0.5, 0.7, 0.9):
        gates = (share * mask).requires_grad_()
        loss = reference.loss(list(shots), (site, latents, gates, *strategy))
        wanted -= mask * torch.autograd.grad(loss, gates)[0] / 5
    assert wanted.abs().max() > 0.01
    assert_close(vector.effects, wanted, 1e-4)


def test_a_model_that_gives_no_gradient_has_no_effects(model):
    with mock.patch("torch.autograd.grad", side_effect=RuntimeError("not implemented")):
        assert quick_fit(model, tiny.WORDS).effects is None


@pytest.mark.filterwarnings("ignore:The vector is far")
def test_the_held_out_figure_gives_no_credit_for_copying(model, monkeypatch):
    def copying(adapter, methods, rows, stop_when_wrong):
        correct = [row.input == row.output for row in rows]
        predictions, accuracy = [row.input for row in rows], sum(correct) / len(rows)
        return {
            "vector": SimpleNamespace(correct=correct, accuracy=accuracy, predictions=predictions)
        }

    queries = [dv.Example(x, x if n < 15 else y) for n, (x, y) in enumerate(INVENTED)]
    monkeypatch.setattr(batches, "sample_examples", lambda *_: queries)
    monkeypatch.setattr(verdict, "score_methods", copying)
    vector = quick_fit(model, tiny.WORDS, objective=None)
    assert "0 of 3 held-out" in vector.summary()["held out"]
    assert "not counting 5" in vector.summary()["held out"]
    echoes = quick_fit(model, [(x, x) for x, _ in tiny.WORDS], objective=None)
    assert "5 of 8 held-out" in echoes.summary()["held out"]


@pytest.mark.filterwarnings("ignore:The vector is far")
@pytest.mark.parametrize("sparse", [{"budget": 0.25}, {"heads": ["L1H1", "L2H0"]}])
def test_a_sparse_fit_learns_no_copying_and_is_chosen_on_true_answers(
    model, reference, monkeypatch, sparse
):
    def fitted(queries, **options):
        monkeypatch.setattr(batches, "sample_examples", lambda *_: queries)
        return dv.fit(model, tiny.WORDS, steps=4, **sparse | options)

    vector = fitted([*(dv.Example(f"same {n}", f"same {n}") for n in range(16)), *INVENTED])
    assert vector == fitted(INVENTED)
    assert [len(curve.losses) for curve in vector.history] == [4] * 3
    assert (vector.search["selection"], vector.search["held_out"]["rows"]) == ("shots", 8)
    wanted = reference.loss(tiny.WORDS, edit_of(vector)).item()
    assert vector.search["score"] == pytest.approx(wanted, abs=1e-3)


@pytest.mark.real
def test_gpt2_writes_queries_and_learns_the_task(gpt2):
    task, adapter = dv.load_task("demo-capitalize"), dv.adapt(gpt2)
    shots = task.sample(8)
    written = sample_examples(
        adapter, adapter.encoder(None), shots, 8, torch.Generator().manual_seed(0)
    )
    assert len({x for x, _ in written} - {x for x, _ in shots}) == len(written) >= 4
    comparison = dv.compare(gpt2, dv.fit(gpt2, shots, search="soft"), task, "zero-shot")
    assert comparison["dyvec"].minus(comparison["zero-shot"]).interval[0] > 0.3


def test_the_plug_ins_in_the_docs_run(model):
    text = (Path(__file__).parents[1] / "docs" / "fitting.md").read_text()
    names = {"model": model, "shots": dv.Shots(tiny.REVIEWS, tiny.LABELS)}
    exec(re.findall(r"```python\n(.*?)```", text.split("## Your own")[1], re.S)[0], names)
    vector = names["vector"]
    assert (vector.search["name"], vector.config.objective.loss.__name__) == ("hill_climb", "brier")
    assert vector.search["score"] < min(curve.losses[0] for curve in vector.history)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shots": tiny.WORDS[:1]}, "at least 2"),
        ({"shots": ["ab", "cd"]}, "pair of strings"),
        ({"shots": [("a " * 200, "b")] * 2}, "context holds 256"),
        ({"selection": "cv"}, "loss, held-out"),
        ({"precision": "draft"}, "no setting 'precision'"),
        ({"segments": "auto"}, "whole number"),
        ({"labels": ["cold", "late"]}, "aren't among the labels"),
        ({"segments": 5}, "divisors: 1, 2, 4, 8, 16, 32"),
        ({"site": "head"}, "sar, aha, mlp, block"),
        ({"search": "best"}, "reinforce, paper, gradient, soft"),
        ({"search": "paper", "objective": "kl"}, "as printed"),
        ({"search": fixed, "segments": 4, "budget": 1}, "ignored budget"),
        ({"search": Reinforce(per_example=True), "objective": "centred"}, "under one mask"),
        ({"strategies": [1, 2]}, "pairs"),
        ({"objective": "mse"}, "ce, centred, kl"),
        ({"selection": "held-out"}, "sampled_queries"),
        ({"template": "{input} {output}"}, "must be a Template"),
        ({"heads": []}, "lists no heads"),
        ({"heads": 3}, "such as 'L5H1'"),
        ({"heads": ["L1"]}, "such as 'L5H1'"),
        ({"heads": ["L3H0"]}, "from 'L0H0' to 'L2H3'"),
        ({"heads": ["L1H0"], "site": "sar"}, "Only site='aha'"),
        ({"heads": ["L1H0"], "segments": 2}, "cut across heads"),
        ({"heads": ["L1H0"], "search": "paper"}, "as printed"),
        ({"model": "gpt2"}, "load_model"),
    ],
)
def test_bad_input_names_its_cause(model, options, message):
    with pytest.raises(ValueError, match=message):
        quick_fit(**{"model": model, "shots": tiny.WORDS} | options)
