"""Any model class, any architecture: the right site and the right identity, or a refusal."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
import transformers
from conftest import assert_close, on, quick_fit
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from reference import Reference, edit_of

import dyvec_tl as dv
from dyvec_tl.models.sites import SITES
from dyvec_tl.models.state import digest

pytestmark = pytest.mark.filterwarnings("ignore::dyvec_tl.CollapseWarning")
LLAMA = tiny.ARCHITECTURES["llama"]
SHOTS, ROWS = dv.Shots(tiny.REVIEWS, tiny.LABELS), dv.load_task("demo-sentiment").test[:6]
TOKENS = torch.tensor([[0, 50, 60, 70, 80]])


def with_lora(model):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
        return get_peft_model(model, config).eval()


@pytest.mark.filterwarnings("ignore::dyvec_tl.SlowPathWarning")
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_each_site_of_a_plain_model_is_the_references(architecture):
    plain, tokenizer = tiny.hugging_face(architecture), tiny.tokenizer()
    reference = Reference(tiny.hugging_face(architecture), tokenizer)
    for site in SITES:
        vector = quick_fit(plain, tiny.WORDS, site=site, tokenizer=tokenizer)
        assert_close(vector.latents, reference.latents(tiny.WORDS, site).mean(0), 1e-4)
        wanted = reference.loss(tiny.WORDS, edit_of(vector)).item()
        assert vector.search["score"] == pytest.approx(wanted, abs=1e-3)


def test_a_peft_model_is_its_merged_self_and_is_left_as_it_was():
    tuned, tokenizer = with_lora(tiny.hugging_face("llama")).train(), tiny.tokenizer()
    merged = copy.deepcopy(tuned).merge_and_unload().eval()

    def state():
        flags = [weight.requires_grad for weight in tuned.parameters()]
        attributes = [set(vars(module)) for module in tuned.modules()]
        hooks = dv.adapt(tuned).user_hooks()
        return digest(tuned.state_dict().values()), flags, attributes, tuned.training, hooks

    tuned(TOKENS)
    before, found = state(), []
    for model in (tuned, merged):
        vector = quick_fit(model, SHOTS, tokenizer=tokenizer)
        table = dv.compare(model, vector, ROWS, "icl,probe", tokenizer=tokenizer)
        weights = dv.adapt(model).output_weights(1)
        found.append((vector.latents, weights, table.predictions().to_dict()))
    assert state() == before
    assert_close(found[0][0], found[1][0], 1e-4)
    assert_close(found[0][1], found[1][1], 1e-5)
    assert found[0][2] == found[1][2]


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_every_baseline_runs_on_a_plain_model(architecture, tmp_path, monkeypatch):
    monkeypatch.setitem(dv.baselines.multimodal_task_vector.__kwdefaults__, "steps", 2)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path, architecture))
    vector, bridge = quick_fit(plain, SHOTS), tiny.bridge(architecture)
    ours, theirs = (dv.compare(model, vector, ROWS, "all") for model in (plain, bridge))
    assert not ours.skipped
    assert ours.predictions().drop(columns="lora").equals(theirs.predictions().drop(columns="lora"))


def test_models_that_cant_be_followed_are_refused():
    with pytest.raises(ValueError, match="pass tokenizer="):
        quick_fit(tiny.hugging_face(), tiny.WORDS)
    prompted = get_peft_model(
        tiny.hugging_face(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(ValueError, match="virtual tokens"):
        dv.adapt(prompted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("granite", LLAMA | {"residual_multiplier": 0.25}),
        ("olmo2", LLAMA),
        ("glm4", LLAMA | {"head_dim": 8}),
        ("cohere", LLAMA),
        ("mixtral", LLAMA | {"num_local_experts": 2}),
        ("bloom", {"hidden_size": 32, "n_layer": 3, "n_head": 4}),
        ("falcon", {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}),
    ],
)
def test_sar_and_mlp_are_what_joins_the_stream(architecture, settings, dtype):
    """Replacing both in one block makes its output its input plus the two latents."""
    model = tiny.hugging_face(architecture, **settings).to(dtype)
    second = torch.eye(3)[1, :, None]
    latents = torch.randn(2, 3, 32, generator=torch.Generator().manual_seed(0))
    both = dv.intervention(model, "sar", second, latents[0]) + dv.intervention(
        model, "mlp", second, latents[1]
    )
    with both.apply(model):
        states = model(TOKENS, output_hidden_states=True).hidden_states
    joined = (states[2] - states[1])[0, -1].float()
    assert_close(joined, latents.sum(0)[1], 1e-4 if dtype == torch.float32 else 0.25)


def test_a_site_that_doesnt_join_the_stream_is_refused_before_the_search():
    model = tiny.hugging_face("llama")
    attention = model.model.layers[1].self_attn
    forward = attention.forward
    attention.forward = lambda *args, **kwargs: (forward(*args, **kwargs)[0].tanh(), None)
    with pytest.raises(ValueError, match=r"no usable 'sar' site: in layer 1.*It does have 'aha'"):
        quick_fit(model, tiny.WORDS, search=lambda *_: 1 / 0, tokenizer=tiny.tokenizer())


@pytest.mark.filterwarnings("ignore::dyvec_tl.SlowPathWarning")
def test_layers_of_another_kind_leave_the_sites_that_all_have():
    model = tiny.hugging_face("lfm2", **LLAMA, layer_types=["conv", "full_attention", "conv"])
    options = {"tokenizer": tiny.tokenizer()}
    with pytest.raises(ValueError, match="layer 0 has no place"):
        quick_fit(model, tiny.WORDS, **options)
    vector = quick_fit(model, tiny.WORDS, site="block", **options)
    reference = Reference(model, tiny.tokenizer())
    reference.projection = ""
    wanted = reference.loss(tiny.WORDS, edit_of(vector))
    assert vector.search["score"] == pytest.approx(wanted.item(), abs=1e-3)


def test_a_compiled_model_is_edited(vector, reference):
    compiled = torch.compile(tiny.hugging_face("llama"), backend="eager")
    with torch.no_grad():
        compiled(TOKENS)
        with vector.apply(compiled):
            logits = compiled(TOKENS).logits[0]
    assert_close(logits, reference.logits(TOKENS[0].tolist(), edit_of(vector)), 1e-3)


def test_a_multimodal_model_loads_with_no_install_and_fits(tmp_path, monkeypatch):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3}
    vision |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    text = LLAMA | {"head_dim": 8, "vocab_size": tiny.VOCABULARY}
    ids = {"image_token_index": 511, "boi_token_index": 510, "eoi_token_index": 509}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, **ids
    )
    plain = transformers.Gemma3ForConditionalGeneration(config).eval()
    plain.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    commands = []
    monkeypatch.setitem(sys.modules, "torchvision", None)
    monkeypatch.setattr(subprocess, "check_call", lambda command, **_: commands.append(command))
    bridge = dv.load_model(tmp_path)
    assert commands == []
    latents = [
        dv.extract_latents(m, tiny.WORDS, tokenizer=tiny.tokenizer()) for m in (plain, bridge)
    ]
    assert_close(*latents, 1e-4)


def test_the_fingerprint_sees_more_than_weights(classifier):
    reordered = tiny.hugging_face("llama")
    down = reordered.model.layers[0].mlp.down_proj.weight
    down.data = down.data.flip(0)
    others = [
        reordered,
        tiny.hugging_face("llama", hidden_act="relu"),
        tiny.hugging_face("llama", rope_parameters={"rope_type": "default", "rope_theta": 10.0}),
    ]
    for other in others:
        with pytest.raises(ValueError, match="other logits"):
            classifier.predict(other, "a", tokenizer=tiny.tokenizer())
    other = tiny.tokenizer().train_new_from_iterator(["other words"], tiny.VOCABULARY)
    with pytest.raises(ValueError, match="tokenizer differs"):
        classifier.predict(tiny.hugging_face("llama"), "a", tokenizer=other)


def test_a_chat_vector_needs_its_chat_template(model):
    vector = dv.intervention(model, template=dv.Template(chat=True), labels=tiny.LABELS)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "Be brief." + tiny.CHAT
    with pytest.raises(ValueError, match="chat template differs"):
        vector.predict(model, "a", tokenizer=tokenizer)
    assert vector.replace(template=dv.Template()).predict(model, "a", tokenizer=tokenizer)


def test_switching_an_adapter_is_noticed_everywhere(reference, tmp_path):
    tuned, options = with_lora(tiny.hugging_face("llama")), {"tokenizer": tiny.tokenizer()}
    vector = quick_fit(tuned, tiny.WORDS, store=tmp_path, **options)
    scorer, on = dv.MaskScorer(tuned, tiny.WORDS, vector.latents, **options), dv.model_digest(tuned)
    with tuned.disable_adapter():
        assert dv.model_digest(tuned) != on
        latents = dv.extract_latents(tuned, tiny.WORDS, store=tmp_path, **options)
        assert_close(latents, reference.latents(tiny.WORDS, "sar"), 1e-4)
        assert_close(
            scorer(vector.mask[None], 0, 2)[0], reference.loss(tiny.WORDS, edit_of(vector)), 1e-3
        )
        with pytest.raises(ValueError, match="an adapter"):
            vector.check(tuned)
    vector.check(tuned)


def test_using_a_model_leaves_its_digest_as_it_was(build):
    model = build("gpt2")
    before = dv.model_digest(model)
    model.run_with_cache(on(model, TOKENS))
    model.generate(TOKENS, max_new_tokens=2, verbose=False)
    quick_fit(model, tiny.WORDS)
    assert dv.model_digest(model) == before == dv.model_digest(build("gpt2"))


def test_overflow_is_refused_and_never_scored(classifier):
    model = tiny.hugging_face("llama")
    for weight in model.model.layers[-1].mlp.parameters():
        weight.data *= 200
    options = {"tokenizer": tiny.tokenizer()}
    vector, half = classifier.rebind(model.half(), **options), model
    for call in (
        lambda: vector.predict(half, "a", **options),
        lambda: dv.evaluate(half, dv.baselines.icl(half, tiny.WORDS), [("a", "b")], **options),
        lambda: dv.baselines.task_vector(half, SHOTS, **options),
        lambda: quick_fit(half, SHOTS, **options),
    ):
        with pytest.raises(ValueError, match="finite"):
            call()


def test_a_list_of_pairs_means_heads_however_many_there_are(model):
    pairs, names = [[0, 1], [1, 0], [1, 1]], ["L0H1", "L1H0", "L1H1"]
    for given in (pairs, list(np.array(pairs)), list(torch.tensor(pairs)), np.array(names)):
        assert list(dv.intervention(model, "aha", given).heads) == names
    for gates in ([[0.0, 1.0], [1, 0], [1, 1]], [[0, 1, 0, 0]] * 3, torch.tensor(pairs)):
        assert dv.intervention(model, "aha", gates).mask.equal(torch.as_tensor(gates).float())


def test_only_the_same_edit_is_refused_inside_its_own_apply(model):
    first = dv.intervention(model, "aha", ["L0H0"])
    others = [
        dv.intervention(model, "aha", ["L2H3"]),
        dv.intervention(model, "sar", first.mask),
        dv.intervention(model, "aha", ["L0H0"], alpha=0.5),
        dv.intervention(model, "aha", ["L0H0"], steer="answer"),
    ]
    wanted = dv.Scorer(model, tiny.WORDS)([first + others[0]])
    with first.apply(model):
        assert_close(dv.Scorer(model, tiny.WORDS)(others)[:1], wanted, 1e-4)
        for other in others:
            other.predict(model, "hot", max_new_tokens=1)
        with pytest.raises(ValueError, match="already applied"):
            first.predict(model, "hot")
        with pytest.raises(ValueError, match="already applied"):
            dv.Scorer(model, tiny.WORDS)([first + others[0]])
