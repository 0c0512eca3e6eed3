"""Each baseline against a plain, slow version of itself."""

import random
import sys
from functools import partial

import pytest
import tiny
import torch
from conftest import assert_close, random_masks
from reference import Reference
from sklearn.linear_model import LogisticRegression

import dyvec_tl as dv
from dyvec_tl.baselines.lora import _answer_loss, adapted, enough_epochs
from dyvec_tl.models.state import digest

pytestmark = pytest.mark.filterwarnings("ignore::dyvec_tl.CollapseWarning")
SHOTS = dv.Shots(tiny.REVIEWS, tiny.LABELS)
ROWS = dv.load_task("demo-sentiment").test[:10]
INPUTS = [row.input for row in ROWS]


def assert_answers_as(method, model, reference, edit):
    (answer,) = method.answer(model, INPUTS[:1], 1)
    wanted = reference.label_scores(INPUTS[0], tiny.LABELS, edit)
    assert answer.label_log_probs == pytest.approx(wanted.tolist(), abs=1e-3)


def loss_among_labels(reference, shot, edit, labels=tiny.LABELS):
    each = torch.stack([reference.loss([(shot.input, label)], edit) for label in labels])
    return -(-each).log_softmax(0)[labels.index(shot.output)]


@torch.no_grad()
def best_block(reference, shots, latents, alpha):
    """The layer with the lowest loss among any labels, where each shot has its own latent."""

    def loss(shot, edit):
        if not shots.labels:
            return reference.loss([shot], edit)
        return loss_among_labels(reference, shot, edit, shots.labels)

    losses = [
        sum(
            loss(shot, ("block", latent, mask[:, None], alpha, 1))
            for shot, latent in zip(shots, latents, strict=True)
        )
        for mask in torch.eye(3)
    ]
    return torch.eye(3)[torch.stack(losses).argmin(), :, None]


def others(latents):
    return [torch.cat([latents[:n], latents[n + 1 :]]).mean(0) for n in range(len(latents))]


def test_calibrated_icl(model, reference):
    def probs(text):
        return reference.label_scores(text, tiny.LABELS, demonstrations=SHOTS).double().exp()

    prior = sum(map(probs, ["N/A", "", "[MASK]"])) / 3
    wanted = [tiny.LABELS[(probs(text) / prior).argmax()] for text in INPUTS]
    method = dv.baselines.calibrated_icl(model, SHOTS)
    assert dv.evaluate(model, method, ROWS).predictions == wanted
    assert wanted != dv.evaluate(model, dv.baselines.icl(model, SHOTS), ROWS).predictions


@pytest.mark.parametrize("eqr", [False, True])
@pytest.mark.parametrize("shots", [SHOTS, dv.Shots(tiny.REVIEWS), SHOTS[::-1]])
def test_task_vector(model, reference, shots, eqr):
    latents = reference.latents(shots, "block")[0 if eqr else -2 :]
    vector = latents.mean(0)
    scored_with = [vector] * (4 - len(latents)) + others(latents)
    (edit,) = dv.baselines.task_vector(model, shots, eqr=eqr).edits
    assert (edit.site, edit.alpha, edit.beta) == ("block", 0, 1)
    assert_close(edit.latents, vector, 1e-4)
    assert torch.equal(edit.mask, best_block(reference, shots, scored_with, 0))


@pytest.mark.real
def test_a_task_vector_isnt_put_where_it_only_copies_a_label(gpt2):
    shots = dv.load_task("demo-topics").sample(8)
    assert dv.baselines.task_vector(gpt2, shots).settings["layer"] < 11


def test_the_oracle_takes_the_best_layer_on_the_rows(model, reference):
    latent = reference.latents(tiny.REVIEWS, "block")[-2:].mean(0)
    accuracies = [
        sum(
            tiny.LABELS[
                reference.label_scores(
                    x, tiny.LABELS, ("block", latent, mask[:, None], 0, 1)
                ).argmax()
            ]
            == y
            for x, y in ROWS
        )
        / 10
        for mask in torch.eye(3)
    ]
    best = dv.baselines.oracle(model, dv.baselines.task_vector(model, SHOTS), ROWS)
    assert best.settings["layer"] == accuracies.index(max(accuracies))


@torch.no_grad()
def test_function_vector(model, reference):
    z, rng, effects = reference.latents(tiny.REVIEWS, "aha"), random.Random(0), torch.zeros(12)
    for n, (x, y) in enumerate(tiny.REVIEWS):
        inputs, outputs = zip(*tiny.REVIEWS[:n], *tiny.REVIEWS[n + 1 :], strict=True)
        prompt = reference.encode(x, list(zip(inputs, rng.sample(outputs, 3), strict=True)))
        first = reference.answer_tokens(x, y)[:1]
        for head, mask in enumerate(torch.eye(12)):
            patched = reference.log_prob(prompt, first, ("aha", z.mean(0), mask.view(3, 4), 0, 1))
            effects[head] += (patched.exp() - reference.log_prob(prompt, first).exp()) / 4
    got = dv.baselines.indirect_effects(model, SHOTS, z.mean(0))
    assert_close(got.flatten(), effects, 1e-3 * effects.abs().max().item())

    chosen = (effects >= effects.topk(3).values[-1]).view(3, 4).repeat_interleave(8, 1)
    outputs = [
        block.self_attn.o_proj((z * chosen)[:, i]) for i, block in enumerate(reference.blocks)
    ]
    vectors = sum(outputs)[:, None].expand(-1, 3, -1)
    edit = ("block", vectors.mean(0), best_block(reference, SHOTS, others(vectors), 1), 1, 1)
    assert_answers_as(dv.baselines.function_vector(model, SHOTS, heads=3), model, reference, edit)


@pytest.mark.parametrize("among_labels", [False, True])
def test_multimodal_task_vector(model, reference, among_labels):
    means, generator = (
        reference.latents(tiny.REVIEWS, "aha").mean(0),
        torch.Generator().manual_seed(0),
    )
    logits = torch.full((3, 4), -1.0, requires_grad=True)
    optimiser = torch.optim.Adam([logits], lr=0.1)

    def loss(shots, mask):
        edit = "aha", means, mask, 0, 1
        if not among_labels:
            return reference.loss(shots, edit)
        return sum(loss_among_labels(reference, shot, edit) for shot in shots)

    def draw(n, shots):
        policy = torch.distributions.Bernoulli(logits.sigmoid().clamp(0.001, 0.999))
        masks = (torch.rand(n, 3, 4, generator=generator) < policy.probs).float()
        with torch.no_grad():
            losses = torch.stack([loss(shots, mask) for mask in masks])
        return masks, losses, policy.log_prob(masks).sum((1, 2))

    for step in range(12):
        _, losses, log_probs = draw(6, [SHOTS[step % 4]])
        optimiser.zero_grad()
        ((losses - losses.mean()) / losses.std() * log_probs).sum().backward()
        optimiser.step()
    masks, losses, _ = draw(10, SHOTS)
    method = dv.baselines.multimodal_task_vector(
        model, SHOTS, steps=12, samples=6, among_labels=among_labels
    )
    assert_answers_as(method, model, reference, ("aha", means, masks[losses.argmin()], 0, 1))


@torch.no_grad()
def test_mtv_scores_whole_labels_if_two_begin_alike(model, reference, monkeypatch):
    labels, masks, found = ("quite small", "quite big", "down"), random_masks(2, 3, 4), []
    shots = dv.Shots(list(zip(INPUTS, labels, strict=False)), labels)

    def choose(loss, *_):
        found.append(loss(masks, 0))
        return masks[0]

    module = sys.modules[dv.baselines.multimodal_task_vector.__module__]
    monkeypatch.setattr(module, "choose_heads", choose)
    dv.baselines.multimodal_task_vector(model, shots)
    means, prompt = reference.latents(list(shots), "aha").mean(0), reference.encode(INPUTS[0])
    answers = [reference.answer_tokens(INPUTS[0], label) for label in labels]
    starts = list({answer[0] for answer in answers})
    assert len(starts) < len(labels)
    for mask, loss in zip(masks, found[0], strict=True):
        edit = "aha", means, mask, 0, 1
        any_label = reference.logits(prompt, edit)[-1].log_softmax(-1)[starts].logsumexp(0)
        assert_close(loss, any_label - reference.log_prob(prompt, answers[0], edit), 1e-3)


@pytest.mark.filterwarnings("ignore::dyvec_tl.SlowPathWarning")
@pytest.mark.parametrize("architecture", ["llama", "mistral"])
@torch.no_grad()
def test_probe(build, architecture):
    model, reference = (
        build(architecture),
        Reference(tiny.hugging_face(architecture), tiny.tokenizer()),
    )

    def states(texts):
        runs = [reference.model.model(torch.tensor([reference.encode(x)])) for x in texts]
        return torch.stack([run.last_hidden_state[0, -1] for run in runs])

    seen = states([x for x, _ in SHOTS])
    mean, spread = seen.mean(0), seen.std(0, correction=0)
    plain = LogisticRegression().fit((seen - mean) / spread, [y for _, y in SHOTS])
    wanted = list(plain.predict((states(INPUTS) - mean) / spread))
    assert dv.evaluate(model, dv.baselines.probe(model, SHOTS), ROWS).predictions == wanted
    assert len(set(wanted)) == 2


def test_the_probes_penalty_shrinks_its_weights(model):
    weak, strong = (dv.baselines.probe(model, SHOTS, penalty=p).classifier[-1] for p in (1, 1000))
    assert abs(strong.coef_).sum() < abs(weak.coef_).sum() / 10
    with pytest.raises(ValueError, match="penalty=0 must be a positive"):
        dv.baselines.probe(model, SHOTS, penalty=0)


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2", "gptj"])
def test_lora_equals_peft_on_the_plain_model(build, architecture):
    from peft import LoraConfig, inject_adapter_in_model

    model, plain = build(architecture), tiny.hugging_face(architecture)
    method = dv.baselines.lora(model, SHOTS, epochs=3, rate=0.03)
    targets = ["q_proj", "k_proj", "v_proj", "o_proj", "out_proj"]
    inject_adapter_in_model(LoraConfig(r=8, lora_alpha=16, target_modules=targets), plain)
    for name, module in plain.named_modules():
        if name.endswith(tuple(targets)):
            ours = method.adapters[name.split(".")[-1][0] + name.split(".")[2]]
            module.lora_A.load_state_dict(ours.lora_A.state_dict())
            module.lora_B.load_state_dict(ours.lora_B.state_dict())
    assert_answers_as(method, model, Reference(plain, tiny.tokenizer()), None)


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox"])
def test_lora_learns_and_leaves_the_model_as_it_was(build, architecture):
    adapter = dv.adapt(build(architecture))
    encoder = adapter.encoder(None)
    rows = [(encoder.prompt(x), encoder.answer(x, y)) for x, y in SHOTS]
    before = (
        digest(adapter.parameters),
        torch.get_rng_state().tolist(),
        _answer_loss(adapter, rows).item(),
    )
    method = dv.baselines.lora(adapter.model, SHOTS, rate=0.03)
    with adapted(adapter, method.adapters):
        assert _answer_loss(adapter, rows) < before[2] - 0.5
    after = (
        digest(adapter.parameters),
        torch.get_rng_state().tolist(),
        _answer_loss(adapter, rows).item(),
    )
    assert after == before
    assert not adapter.user_hooks()


def test_a_baseline_is_the_same_by_name_and_when_called(model, classifier):
    assert [enough_epochs(rows) for rows in (4, 8, 9, 16, 256)] == [60, 30, 20, 15, 10]
    named = dv.baselines.by_name("lora", model, classifier).adapters.state_dict()
    wanted = dv.baselines.lora(model, classifier.shots).adapters.state_dict()
    assert all(named[key].equal(wanted[key]) for key in wanted)
    probes = dv.baselines.by_name("probe", model, classifier), dv.baselines.probe(model, SHOTS)
    assert [probe.classifier[-1].C for probe in probes] == [10_000] * 2


def test_by_name_mtv_learns_from_the_loss_among_the_labels(model, classifier, monkeypatch):
    short = partial(dv.baselines.multimodal_task_vector, steps=12, samples=6)
    monkeypatch.setattr("dyvec_tl.baselines.names.multimodal_task_vector", short)
    named = dv.baselines.by_name("mtv", model, classifier)
    assert named == short(model, classifier.shots)
    assert named != short(model, classifier.shots, among_labels=False)


def test_lora_is_skipped_without_its_extra(model, classifier, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "'lora' extra" in dv.compare(model, classifier, ROWS, "lora").skipped["lora"]


def test_a_random_mask_has_the_same_size(vector):
    control = dv.baselines.random_mask(vector)
    assert control.mask.sum() == vector.mask.sum()
    assert control != vector == control.replace(mask=vector.mask)


def test_majority_reads_the_training_rows_not_the_test_rows(model, classifier):
    train = [dv.Example("a", "positive")] * 3 + [dv.Example("b", "negative")]
    task = dv.Task("skewed", train, [dv.Example("c", "negative")], tiny.LABELS)
    assert dv.compare(model, classifier, task, "majority")["majority"].predictions == ["positive"]


@pytest.mark.parametrize("name", ["tv", "tv-eqr", "fv", "mtv", "random-mask"])
def test_a_baseline_that_edits_is_an_intervention(model, classifier, name, tmp_path, monkeypatch):
    monkeypatch.setitem(dv.baselines.multimodal_task_vector.__kwdefaults__, "steps", 2)
    method = dv.baselines.by_name(name, model, classifier)
    method.save(tmp_path / "v")
    loaded = dv.load_vector(tmp_path / "v")
    assert (loaded, loaded.settings.get("layer")) == (method, method.settings.get("layer"))
    with loaded.apply(model):
        logits = model(loaded.tokens(model, INPUTS[0]))
    assert logits[0, -1].argmax() == method.answer(model, INPUTS[:1], 1)[0].first_token
    assert loaded._repr_html_().count("opacity=") == method.mask.sum()


def test_function_vector_takes_given_heads(model):
    chosen = dv.baselines.function_vector(model, SHOTS, heads=3)
    assert dv.baselines.function_vector(model, SHOTS, heads=chosen.settings["heads"]) == chosen
    with pytest.raises(ValueError, match="'L0H0' to 'L2H3'"):
        dv.baselines.function_vector(model, SHOTS, heads=[(3, 0)])


@pytest.mark.parametrize(
    "name", ["zero-shot", "icl", "calibrated-icl", "probe", "lora", "majority"]
)
def test_every_baseline_predicts_as_it_is_evaluated(model, classifier, name, monkeypatch):
    monkeypatch.setitem(dv.baselines.lora.__kwdefaults__, "epochs", 1)
    method = dv.baselines.by_name(name, model, classifier)
    wanted = dv.evaluate(model, method, ROWS).predictions
    assert method.predict(model, iter(INPUTS)) == wanted
    assert (method.predict(model, INPUTS[0]), method.predict(model, [])) == (wanted[:1], [])
