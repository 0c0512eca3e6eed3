"""Masked ICL against an attention mask for each head, and maps of reading heads."""

from dataclasses import replace
from pathlib import Path

import planted
import pytest
import tiny
import torch
from conftest import assert_close, random_masks
from planted import OTHERS, TASK, TASK_HEAD
from reference import Reference

import dyvec_tl as dv
import interp
from dyvec_tl.cli import main
from dyvec_tl.edits.batch import EditBatch
from dyvec_tl.engine.backend import Node, answer_nodes
from dyvec_tl.engine.core import Engine
from dyvec_tl.engine.fused import FusedBackend
from interp.cli import main as interp_main

MASK, SHOTS = random_masks(3, 4, seed=1), tiny.WORDS
ROWS = [("a", "quite small"), ("a much longer input than that", "up"), ("cold", "hot")]
RESTS = ["hidden", "mean"]


def right_answers(reference, rest, mask=MASK):
    """Each row's log-probability, and its first three greedy tokens."""
    means, log_probs, texts = reference.mean_effects(SHOTS) if rest == "mean" else None, [], []
    for query, output in ROWS:
        prompt, span = reference.encode(query, SHOTS), reference.span(query, SHOTS)
        answer, last = reference.answer_tokens(query, output + "\n"), len(prompt) - 1
        logits = reference.masked_logits(prompt + answer[:-1], span, mask, means, last)[last:]
        log_probs.append(logits.log_softmax(-1)[range(len(answer)), answer].sum())
        for _ in range(3):
            prompt.append(
                int(reference.masked_logits(prompt, span, mask, means, last)[-1].argmax())
            )
        texts.append(prompt[-3:])
    return torch.stack(log_probs).detach(), texts


@pytest.mark.parametrize("rest", RESTS)
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_every_path_equals_an_attention_mask_for_each_head(build, architecture, rest):
    reference = Reference(tiny.hugging_face(architecture), tiny.tokenizer())
    wanted, generated = right_answers(reference, rest)
    plain = tiny.hugging_face(architecture)
    if architecture not in ("gptj", "gemma2"):
        plain.set_attn_implementation("sdpa")
    for model in (build(architecture), plain):
        adapter = dv.adapt(model, tiny.tokenizer())
        method = dv.masked_icl(adapter, SHOTS, MASK, rest=rest)
        assert_close(-dv.Scorer(adapter, ROWS, whole_answers=True)([method])[0], wanted, 1e-3)
        texts = [adapter.encoder().read(tokens)[0] for tokens in generated]
        assert method.predict(adapter, [x for x, _ in ROWS], max_new_tokens=3) == texts
        tokens = method.tokens(adapter, ROWS[1][0])
        with method.apply(model):
            new = model.generate(tokens, max_new_tokens=3, do_sample=False)[0, tokens.shape[1] :]
        assert new.tolist() == generated[1][: len(new)]


@pytest.mark.parametrize("rest", RESTS)
def test_a_mask_of_ones_is_icl(model, rest):
    shots = dv.Shots(tiny.REVIEWS, tiny.LABELS)
    methods = [
        dv.masked_icl(model, shots, torch.ones(3, 4), rest=rest),
        dv.baselines.icl(model, shots),
    ]
    masked, icl = (m.answer(model, ["Fine", "A long dull day"], 1) for m in methods)
    for got, wanted in zip(masked, icl, strict=True):
        assert got.label_log_probs == pytest.approx(wanted.label_log_probs, abs=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("rest", RESTS)
def test_a_padded_batch_gives_each_row_its_own_logits(model, rest, side):
    method = dv.masked_icl(model, SHOTS, MASK, rest=rest)
    rows = [method.tokens(model, text)[0] for text, _ in ROWS]
    tokens, real = (
        torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_side=side)
        for parts in (rows, list(map(torch.ones_like, rows)))
    )
    with method.apply(model):
        together, cache = model.run_with_cache(tokens, attention_mask=real)
        for row, logits, is_real in zip(rows, together, real.bool(), strict=True):
            assert_close(logits[is_real], model(row[None])[0], 1e-3)
    start, stop = Reference(tiny.hugging_face(), tiny.tokenizer()).span(ROWS[1][0], SHOTS)
    on_demonstrations = cache["blocks.1.attn.hook_pattern"][1, :, -1, start:stop].sum(-1)
    assert (on_demonstrations > 0).tolist() == MASK[1].bool().tolist()


@pytest.mark.parametrize("rest", RESTS)
def test_soft_gates_have_one_gradient_on_every_path(model, rest):
    mask = (0.2 + 0.6 * MASK).requires_grad_()
    method, scorer = dv.masked_icl(model, SHOTS, mask, rest=rest), dv.Scorer(model, ROWS[2:])
    (fused,) = torch.autograd.grad(scorer([method]).sum(), mask)
    with method.apply(model):
        log_probs = model(method.tokens(model, ROWS[2][0]))[0, -1].log_softmax(-1)
    first = dv.adapt(model).encoder().answer(*ROWS[2])[0]
    assert_close(torch.autograd.grad(-log_probs[first], mask)[0], fused, 1e-3)
    with dv.adapt(model).hooks("mlp", lambda *_: None):
        assert_close(torch.autograd.grad(scorer([method]).sum(), mask)[0], fused, 1e-3)
    step = 0.01 * fused.sign()
    up, down = scorer([method.replace(mask=mask.detach() + s) for s in (step, -step)])[:, 0]
    assert float(up - down) == pytest.approx(2 * float((step * fused).sum()), rel=0.02)


@pytest.mark.parametrize(
    ("template", "opening", "query"),
    [
        (dv.Template(), "", "Q: hot\nA:"),
        (dv.Template("{input} = {output}", "\n", "Flip it."), "Flip it.\n", "hot ="),
        (dv.Template(chat=True), "", "<|start|>user\nQ: hot\nA:<|end|>\n<|start|>assistant\n"),
        (
            dv.Template.turns("Flip it."),
            "<|start|>system\nFlip it.<|end|>\n",
            "<|start|>user\nhot<|end|>\n<|start|>assistant\n",
        ),
    ],
)
def test_the_opening_and_the_query_stay_visible_and_nothing_else(model, template, opening, query):
    encoder = dv.adapt(model).encoder(template)
    prompt = encoder.prompt("hot", SHOTS)
    start, stop = encoder.shown(SHOTS)[0], len(encoder.shown(SHOTS)[1])
    parts = [encoder.tokenizer.decode(list(part)) for part in (prompt[:start], prompt[stop:])]
    assert parts == ["<|endoftext|>" + opening, query]
    method = dv.masked_icl(model, SHOTS, MASK, template=template)
    reference = Reference(tiny.hugging_face("llama"), tiny.tokenizer())
    with method.apply(model):
        logits = model(method.tokens(model, "hot"))[0]
    assert_close(logits, reference.masked_logits(list(prompt), (start, stop), MASK), 1e-3)


def test_the_demonstrations_run_once_for_all_rows_and_masks(model, monkeypatch):
    method, fill, filled = dv.masked_icl(model, SHOTS, MASK), FusedBackend._fill, []
    adapter = dv.adapt(model)
    dv.evaluate(adapter, method, ROWS)
    monkeypatch.setattr(
        FusedBackend, "_fill", lambda *given: filled.append(len(given[2].row)) or fill(*given)
    )
    dv.evaluate_each(
        adapter, {n: method.replace(mask=random_masks(3, 4, seed=n)) for n in range(3)}, ROWS
    )
    assert filled == [len(adapter.encoder().shown(SHOTS)[1])]


def test_what_cant_be_exact_is_refused(model):
    method = dv.masked_icl(model, SHOTS, MASK)
    with method.apply(model):
        with pytest.raises(ValueError, match="doesn't begin with the method's demonstrations"):
            model(dv.intervention(model).tokens(model, "hot"))
        with pytest.raises(ValueError, match="already applied"):
            method.predict(model, ["hot"])
    with pytest.raises(ValueError, match="a gate for each head"):
        dv.masked_icl(model, SHOTS, torch.ones(3, 2))

    class Mixing(torch.nn.Module):
        def forward(self, x):
            return x.cumsum(1)

    leaky = tiny.hugging_face("llama")
    leaky.model.layers[0].mlp = Mixing()
    with pytest.raises(dv.NotApplicableError, match="another path than attention"):
        dv.masked_icl(leaky, SHOTS, MASK, tokenizer=tiny.tokenizer())


@pytest.fixture(scope="module")
def planted_model():
    return dv.adapt(planted.model(), planted.tokenizer())


@pytest.fixture(scope="module")
def readers(planted_model):
    options = {"budget": 2, "steps": 12, "shots": 3, "draws": 1, "rows": 4}
    return dv.fit_map(planted_model, [TASK, *OTHERS], kind="readers", **options)


def test_the_map_finds_the_head_that_reads(readers):
    assert torch.equal(readers.top(1).mask, planted.mask(TASK_HEAD))
    assert (readers.mask.sum(), readers.rest) == (2, "hidden")
    assert [task.accuracy for task in readers.held_out] == [1, 1, 1]


@pytest.mark.parametrize("search", ["soft", "gradient", "reinforce"])
def test_every_search_learns_reading_heads_on_both_kinds_of_task(model, search, tmp_path):
    tasks = list(map(dv.load_task, ["demo-antonym", "demo-sentiment"]))
    options = {"budget": 3, "steps": 2, "shots": 2, "draws": 2, "rows": 2, "folds": 0}
    found = dv.fit_map(model, tasks, search=search, kind="readers", rest="mean", **options)
    found.save(tmp_path / "m")
    assert dv.load_map(tmp_path / "m", kind="readers") == found
    assert (found.mask.sum(), found.masked_icl(model, SHOTS).rest) == (3, "mean")
    for call in (lambda: found.vector(model, SHOTS), lambda: dv.fit(model, SHOTS, start=found)):
        with pytest.raises(ValueError, match=r"masked_icl|for vectors"):
            call()


def test_renamed_labels_keep_the_classes():
    task = dv.load_task("demo-topics")
    renamed = task.renamed(3)
    pairs = {(a.output, b.output) for a, b in zip(task.test, renamed.test, strict=True)}
    assert len(pairs) == len({new for _, new in pairs} - set(task.labels)) == 4


def test_decompose_shows_that_the_planted_task_is_a_vector(planted_model, readers):
    table = interp.decompose(planted_model, readers, TASK.sample(4), TASK.test, sizes=[0, 1, 24])
    found = table.set_index(["rest", "size"])["accuracy"]
    assert (found["hidden"].tolist(), found["mean"].tolist()) == ([0, 1, 1], [1, 1, 1])
    axes = interp.plot_decomposition(table).axes[0]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["24", "1", "0"]


def test_the_analyses_tell_the_reading_head_from_another(planted_model, readers):
    method = readers.top(1).masked_icl(planted_model, TASK.sample(4))
    table = interp.necessity(planted_model, method, TASK.test).set_index("arm")
    floors = {"all": 0, "no-demonstrations": 0}
    assert table["accuracy"].to_dict() == {"intact": 1, "chosen": 0, "shuffled": 1} | floors
    curve = interp.faithfulness(planted_model, method, TASK.test, [0, 1, 24], draws=2)
    assert curve[curve["ranking"] == "own"]["accuracy"].tolist() == [0, 1, 1]
    assert interp.stability(planted_model, readers, TASK).accuracies["accuracy"].tolist() == [1, 1]
    assert dv.compare(planted_model, method, TASK, "zero-shot,icl")["dyvec"].accuracy == 1

    verdicts = interp.audit(planted_model, method, TASK).findings.set_index("test")["verdict"]
    assert verdicts[:4].tolist() == ["shown", "shown", "shown", "not tested"]
    wrong = interp.audit(planted_model, method.replace(mask=planted.mask(planted.DECOY)), TASK)
    assert "shown" not in set(wrong.findings["verdict"])


def test_heads_are_compared_with_induction_heads_and_a_vectors():
    model = dv.adapt(planted.with_a_head_that_looks_back(3, 49), planted.tokenizer())
    readers, vector = (
        dv.intervention(model, "aha", planted.mask(*heads))
        for heads in ([(0, 3), (1, 1)], [(2, 2)])
    )
    table = interp.compare_heads(model, readers, vector).set_index("kind")
    assert table.loc["induction heads", ["heads", "shared", "share_of_map"]].tolist() == [1, 1, 0.5]
    assert table.loc["induction heads", "chance"] == pytest.approx(1 / 8, abs=0.03)
    assert table.loc["vector heads", ["shared", "p_value"]].tolist() == [0, 1]


def test_the_commands(model_folder, tmp_path, capsys):
    path, where = str(tmp_path / "m"), ["--model", model_folder]
    quick = ["--steps=2", "--shots=2", "--draws=1", "--rows=2", "--folds=0", "--budget=3"]
    command = ["fit-map", "demo-antonym", "demo-capitalize", "--kind=readers", "--rest=mean"]
    assert main([*command, *where, *quick, "--out", path]) == 0
    assert interp_main(["map", path, "--out", str(tmp_path / "m.png")]) == 0
    page = tmp_path / "audit.html"
    assert interp_main(["audit", path, "demo-gerund", "--limit=3", "--out", str(page)]) == 0
    assert "Masked ICL beats zero-shot" in page.read_text()
    assert "induction heads are reading heads" in capsys.readouterr().out


def test_map_format_version_2_opens_whole(model):
    stored = dv.load_map(Path(__file__).parent / "fixtures" / "map-v2.safetensors")
    assert (stored.kind, stored.rest, stored.mask.sum()) == ("readers", "mean", 3)
    assert torch.equal(stored.masked_icl(model, SHOTS).mask, stored.mask)
    assert stored != replace(stored, rest="hidden")


@pytest.mark.parametrize(
    "name", ["gpt2", *(f"SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))]
)
def test_the_shipped_maps_are_a_fifth_of_the_heads(name):
    shipped = dv.load_map(name, kind="readers")
    assert shipped.fingerprint.name.endswith(name)
    assert shipped.mask.sum() == shipped.mask.numel() // 5
    assert not {"sst2", "trec6"} & set(shipped.tasks)
    assert bool(shipped.template.instruction) == ("1.7B" in name)  # It holds that model's sink.


@pytest.mark.parametrize("backend", ["fused", "cached"])
@pytest.mark.parametrize("is_masked", [False, True])
def test_other_nodes_on_kept_prefixes_equal_whole_prompts(model, vector, backend, is_masked):
    adapter, shots = dv.adapt(model), dv.Shots(tiny.WORDS)
    method = dv.masked_icl(model, shots, random_masks(3, 4), rest="mean") if is_masked else vector
    question = method.question if is_masked else dv.baselines.icl(model, shots).question
    prompts, spans = question.prompts(
        adapter.encoder(), ["a", "two words", "b c d e", "f"], [0] * 4
    )
    first = [*answer_nodes(0, (5, 6, 7)), Node(1), Node(2), Node(3)]
    later = [*answer_nodes(3, (9, 8, 0)), *answer_nodes(1, (4, 0))]
    edits, sites = EditBatch.of([method.edits], adapter.device), [method.site]
    kept = Engine(adapter, prompts, 3, sites, backend, spans).prepare(range(4), first)
    plain = Engine(adapter, prompts, 3, sites, "plain", spans).prepare(range(4), later)
    assert_close(kept.with_nodes(later).predict(edits).logits, plain.predict(edits).logits, 1e-4)


def sink_model(place):
    """Every head attends to the token at ``place``, whatever it is."""
    plain = tiny.hugging_face("gpt2")
    with torch.no_grad():
        plain.transformer.wpe.weight[place, 0] = 100
        for block in plain.transformer.h:
            block.attn.c_attn.weight[:, :64] = 0
            block.attn.c_attn.weight[0, 32:64], block.attn.c_attn.bias[:32] = 1, 1
    return dv.adapt(plain, tiny.tokenizer())


@pytest.mark.parametrize("place", [0, 1, 20, 41])
def test_a_sink_stays_visible_wherever_it_is(place):
    """So heads that read nothing but their sink lose nothing with the demonstrations."""
    model = sink_model(place)
    methods = [
        dv.masked_icl(model, SHOTS, gates) for gates in (torch.zeros(3, 4), torch.ones(3, 4))
    ]
    assert methods[0].masking.sinks == ((place,) if place else ())
    blind, icl = dv.Scorer(model, ROWS)(methods)
    assert_close(blind, icl, 1e-3)
    with methods[0].apply(model):
        logits = model.model(tokens := methods[0].tokens(model, "a")).logits[0, -1]
    assert_close(logits, model.model(tokens).logits[0, -1], 1e-3)


def test_a_map_from_before_sinks_were_kept_still_hides_them():
    model, old = sink_model(20), dv.load_map(tiny.FIXTURES / "map-v2.safetensors")
    assert old.rebind(model).masked_icl(model, SHOTS).masking.sinks == ()
    tasks = [dv.load_task(name) for name in ("demo-antonym", "demo-gerund")]
    new = dv.fit_map(model, tasks, kind="readers", shots=2, rows=2, draws=1, steps=1, folds=0)
    assert new.masked_icl(model, SHOTS, rest="mean").masking.sinks == (20,)
