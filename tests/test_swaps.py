"""Swapping prompts between heads, against plain attention with a mask for each head."""

import pytest
import tiny
import torch
from conftest import assert_close, random_masks
from reference import Reference

import dyvec_tl as dv
from dyvec_tl.edits.batch import EditBatch
from dyvec_tl.engine.backend import Node, answer_nodes
from dyvec_tl.engine.core import Engine

MASK, SHOTS = random_masks(3, 4, seed=1), tiny.WORDS
SHORTER = [(text, "a") for text, _ in SHOTS]
LONGER = [(text, f"{text} and {text} again") for text, _ in SHOTS]
ROWS = [("a", "quite small"), ("a much longer input than that", "up"), ("cold", "hot")]


def reference_losses(reference, rival, roles=None):
    losses = []
    for query, output in ROWS:
        answer = reference.answer_tokens(query, output + "\n")
        tail = reference.encode(query)[1:] + answer[:-1]
        logits = reference.swapped_logits(SHOTS, rival, tail, MASK, roles)[-len(answer) :]
        losses.append(-logits.log_softmax(-1)[range(len(answer)), answer].sum())
    return torch.stack(losses).detach()


@pytest.mark.parametrize(("rival", "roles"), [(SHORTER, None), (LONGER, ["answer"])])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_every_path_equals_plain_attention(build, architecture, rival, roles):
    reference = Reference(tiny.hugging_face(architecture), tiny.tokenizer())
    wanted, plain = reference_losses(reference, rival, roles), tiny.hugging_face(architecture)
    if architecture not in ("gptj", "gemma2"):
        plain.set_attn_implementation("sdpa")
    tail = reference.encode(ROWS[1][0])[1:]
    for _ in range(3):
        tail.append(int(reference.swapped_logits(SHOTS, rival, tail, MASK, roles)[-1].argmax()))
    for model in (build(architecture), plain):
        adapter = dv.adapt(model, tiny.tokenizer())
        method = dv.masked_icl(adapter, SHOTS, MASK, rival=rival, roles=roles)
        for backend in (None, "cached", "plain"):
            scorer = dv.Scorer(adapter, ROWS, whole_answers=True, backend=backend)
            assert_close(scorer([method])[0], wanted, 1e-3)
        answers = method.predict(adapter, [text for text, _ in ROWS], max_new_tokens=3)
        assert answers[1] == adapter.encoder().read(tail[-3:])[0]


@pytest.mark.parametrize("roles", [["input"], ["format"], ["input", "answer"]])
def test_each_role_takes_its_own_tokens(model, reference, roles):
    method = dv.masked_icl(model, SHOTS, MASK, rival=LONGER, roles=roles)
    losses = dv.Scorer(model, ROWS, whole_answers=True)([method])[0]
    assert_close(losses, reference_losses(reference, LONGER, roles), 1e-3)


@pytest.mark.parametrize("rival", [SHORTER, LONGER[:3]])
@pytest.mark.parametrize(
    ("architecture", "template"),
    [
        ("gpt2", dv.Template()),
        ("llama", dv.Template()),
        ("llama", dv.Template.turns("Flip it.")),
        ("llama", dv.Template("{input}={output}", ", ")),
    ],
)
def test_ones_are_icl_on_the_task_and_zeros_on_the_rival(build, architecture, template, rival):
    model = build(architecture)

    def losses(method, shown=None):
        contexts = shown and [shown] * len(ROWS)
        scorer = dv.Scorer(
            model, ROWS, template=template, whole_answers=True, demonstrations=contexts
        )
        return scorer([method])

    swap = dv.masked_icl(model, SHOTS, torch.ones(3, 4), rival=rival, template=template)
    assert_close(losses(swap), losses(None, SHOTS), 1e-3)
    assert_close(losses(swap.replace(mask=[])), losses(None, rival), 1e-3)
    every_role = dv.masked_icl(
        model, SHOTS, MASK, rival=rival, roles=["input", "answer", "format"], template=template
    )
    assert_close(losses(every_role), losses(swap.replace(mask=MASK)), 1e-5)


PROMPTS = {
    "system messages": (
        (dv.Template.turns("Be kind."), dv.Template.turns("Flip each of the words.")),
        "<|start|>system\n{}<|end|>\n",
        "<|start|>user\ncold<|end|>\n<|start|>assistant\n",
    ),
    "instructions": (
        (dv.Template(instruction="Flip each of the words."), dv.Template(instruction="Be kind.")),
        "{}\n\n",
        "Q: cold\nA:",
    ),
}


def encoded(text):
    return tiny.tokenizer()(text, add_special_tokens=False).input_ids


@pytest.mark.parametrize("kind", PROMPTS)
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gpt_neox"])
def test_two_instructions_with_no_shots_equal_plain_attention(build, architecture, kind):
    (own, rival), opening, query = PROMPTS[kind]
    model, reference = build(architecture), Reference(tiny.hugging_face(architecture), None)
    prefixes = [encoded("<|endoftext|>" + opening.format(t.instruction)) for t in (own, rival)]
    tail = encoded(query)
    swap = dv.masked_icl(model, [], MASK, template=own, rival=rival)
    for mask in (MASK, 1 - MASK):
        wanted = reference.swap(*prefixes, tail, mask)
        logits, _ = swap.replace(mask=mask).run_with_cache(model, "cold")
        assert_close(logits[0].log_softmax(-1), wanted.log_softmax(-1), 1e-3)
        first = dv.adapt(model).encoder(own).answer("cold", "hot")[0]
        for backend in (None, "plain"):
            loss = dv.Scorer(model, ROWS[2:], backend=backend)([swap.replace(mask=mask)])
            assert_close(loss[0, 0], -wanted[-1].log_softmax(-1)[first], 1e-3)
    for gate, prefix in zip((1, 0), prefixes, strict=True):
        logits, _ = swap.replace(mask=torch.full((3, 4), gate)).run_with_cache(model, "cold")
        wanted = reference.logits(prefix + tail)[-len(tail) :]
        assert_close(logits[0].log_softmax(-1), wanted.log_softmax(-1), 1e-3)


@pytest.mark.parametrize(
    ("options", "template", "shown"),
    [
        ({"rival": dv.Template("Flip {input}\nA: {output}")}, "rival", SHOTS),
        (
            {"rival": [], "rival_template": dv.Template(instruction="Flip it.")},
            "rival_template",
            [],
        ),
    ],
)
def test_a_rival_may_mix_a_template_with_demonstrations(model, options, template, shown):
    swap = dv.masked_icl(model, SHOTS, [], **options)
    how = {"template": options[template], "demonstrations": [shown] * len(ROWS)}
    assert_close(dv.Scorer(model, ROWS)([swap]), dv.Scorer(model, ROWS, **how)([None]), 1e-3)


def test_the_cache_holds_the_querys_activations_under_their_hook_names(model, reference):
    tail, seen = reference.encode("cold")[1:], []
    with reference.hooks("aha", lambda _, z: (seen.append(z[0, -len(tail) :]), z)[1]):
        reference.swapped_logits(SHOTS, LONGER, tail, MASK)
    for adapter in (dv.adapt(model), dv.adapt(tiny.hugging_face("llama"), tiny.tokenizer())):
        swap = dv.masked_icl(adapter, SHOTS, MASK, rival=LONGER)
        _, cache = swap.run_with_cache(adapter, "cold")
        assert_close(cache["blocks.2.attn.hook_z"][0], seen[2].view(len(tail), 4, 8), 1e-4)
        assert cache["blocks.0.hook_resid_post"].shape == (1, len(tail), 32)
        assert not adapter.user_hooks()
    pattern = swap.run_with_cache(model, "cold")[1]["pattern", 1][0, :, -1]
    on_rival = pattern[:, : len(reference.with_roles(LONGER)[0])].sum(-1)
    assert (on_rival == 0).tolist() == MASK[1].bool().tolist()


def test_masks_that_share_their_first_layers_score_as_they_do_alone(model):
    swap = dv.masked_icl(model, SHOTS, [], rival=LONGER)
    heads = [["L0H1", "L2H2"], ["L1H0", "L2H2"], ["L2H0"], ["L2H3"], []]
    swaps = [swap.replace(mask=one) for one in heads]
    wanted = dv.Scorer(model, ROWS, backend="plain")(swaps)
    assert_close(dv.Scorer(model, ROWS)(swaps), wanted, 1e-3)


@pytest.mark.parametrize("backend", ["fused", "cached"])
@pytest.mark.parametrize("is_swap", [False, True])
def test_other_nodes_on_kept_prefixes_equal_whole_prompts(model, vector, backend, is_swap):
    adapter = dv.adapt(model)
    method = dv.masked_icl(model, SHOTS, MASK, rival=SHORTER) if is_swap else vector
    question = method.question if is_swap else dv.baselines.icl(model, SHOTS).question
    inputs = ["a", "two words", "b c d e", "f"]
    prompts, views = question.prompts(adapter.encoder(), inputs, [0] * 4)
    first = [*answer_nodes(0, (5, 6, 7)), Node(1), Node(2), Node(3)]
    later = [*answer_nodes(3, (9, 8, 0)), *answer_nodes(1, (4, 0))]
    edits, sites = EditBatch.of([method.edits], adapter.device), [method.site]
    kept = Engine(adapter, prompts, 3, sites, backend, views).prepare(range(4), first)
    plain = Engine(adapter, prompts, 3, sites, "plain", views).prepare(range(4), later)
    assert_close(kept.with_nodes(later).predict(edits).logits, plain.predict(edits).logits, 1e-4)


def test_a_model_whose_tokens_mix_outside_attention_is_refused():
    class Mixing(torch.nn.Module):
        def forward(self, x):
            return x.cumsum(1)

    leaky = tiny.hugging_face("llama")
    leaky.model.layers[0].mlp = Mixing()
    with pytest.raises(dv.NotApplicableError, match="another path than attention"):
        dv.masked_icl(leaky, SHOTS, MASK, rival=SHORTER, tokenizer=tiny.tokenizer())


def test_pythias_family_takes_the_fused_back_end_in_a_swap():
    reference = Reference(plain := tiny.hugging_face("gpt_neox"), tiny.tokenizer())
    for model in (tiny.bridge("gpt_neox"), dv.adapt(plain, tiny.tokenizer())):
        swap = dv.masked_icl(model, SHOTS, MASK, rival=LONGER)
        losses = dv.Scorer(model, ROWS, whole_answers=True, backend="fused")([swap])[0]
        assert_close(losses, reference_losses(reference, LONGER), 1e-3)


def test_a_chats_roles_are_its_turns_texts(model):
    encoder = dv.adapt(model).encoder(dv.Template.turns("Flip it."))
    tokens, roles = encoder.shown(SHOTS)[1], encoder.roles(SHOTS)
    for number, shot in enumerate(SHOTS):
        for role, text in zip(("input", "answer"), shot, strict=True):
            own = [t for t, its in zip(tokens, roles, strict=True) if its == (role, number)]
            assert encoder.tokenizer.decode(own) == text


def test_gradients_agree_on_every_path_and_with_a_small_step(model):
    mask = (0.2 + 0.6 * MASK).requires_grad_()
    method = dv.masked_icl(model, SHOTS, mask, rival=SHORTER)
    fused, *others = (
        torch.autograd.grad(dv.Scorer(model, ROWS, backend=backend)([method]).sum(), mask)[0]
        for backend in ("fused", "cached", "plain")
    )
    for other in others:
        assert_close(other, fused, 1e-3)
    step = 0.01 * fused.sign()
    moved = [method.replace(mask=mask.detach() + change) for change in (step, -step)]
    up, down = dv.Scorer(model, ROWS)(moved).sum(1)
    assert float(up - down) == pytest.approx(2 * float((step * fused).sum()), rel=0.02)


def test_swaps_with_other_rivals_or_roles_are_told_apart_in_one_call(model):
    methods = {
        name: dv.masked_icl(model, SHOTS, MASK, **options)
        for name, options in {
            "instructed": {"rival": dv.Template(instruction="Flip it.")},
            "shorter": {"rival": SHORTER},
            "longer": {"rival": LONGER},
            "answers": {"rival": LONGER, "roles": ["answer"]},
        }.items()
    }
    together = dv.evaluate_each(model, methods, ROWS, score="log-prob")
    alone = [
        dv.evaluate(model, method, ROWS, score="log-prob").score for method in methods.values()
    ]
    assert [result.score for result in together.values()] == pytest.approx(alone, abs=1e-4)
    assert len({round(score, 2) for score in alone}) == len(set(methods.values())) == 4


def test_heads_go_by_name(model):
    method = dv.masked_icl(model, SHOTS, ["L2H1", (0, 3), "l2h1"], rival=SHORTER)
    assert method.heads == ["L0H3", "L2H1"]
    assert method.mask.nonzero().tolist() == [[0, 3], [2, 1]]
    assert "L0H3, L2H1" in repr(method)
    vector = dv.intervention(model, "aha", method.heads)
    assert vector.replace(mask=[(1, 0)]).heads == ["L1H0"]
    assert vector.gated(["L2H1"]).heads == ["L2H1"]
    for wrong in (["L3H0"], ["5.1"], [(0, 1, 2)], [(-1, 0)]):
        with pytest.raises(ValueError, match="'L0H0' to 'L2H3'"):
            method.replace(mask=wrong)
    with pytest.raises(ValueError, match="Only the 'aha' site has heads"):
        dv.intervention(model, "sar", ["L0H1"])


def test_what_a_swap_cant_do_is_refused_with_the_reason(model):
    swap = dv.masked_icl(model, SHOTS, MASK, rival=SHORTER)
    with pytest.raises(ValueError, match="two prompts"), swap.apply(model):
        pass
    for options, message in [
        ({}, "needs rival=.*mere damage"),
        ({"rival": "Flip it."}, "dv.Template"),
        ({"rival": dv.Template("Q: {input}\nB: {output}")}, "differ only before the input"),
        ({"rival": dv.Template.turns()}, "differ only before the input"),
        ({"rival": SHORTER, "roles": ["label"]}, "input, answer, format"),
        ({"rival": []}, "at least one"),
        ({"rival": [("a " * 300, "b")]}, "context holds"),
    ]:
        with pytest.raises(ValueError, match=message):
            dv.masked_icl(model, SHOTS, MASK, **options)
    bloom = tiny.bridge("bloom", hidden_size=32, n_layer=3, n_head=4)
    with pytest.raises(dv.NotApplicableError, match="ALiBi"):
        dv.masked_icl(bloom, SHOTS, MASK, rival=SHORTER)
