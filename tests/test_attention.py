"""Half precision, attention kernels, the patterns that we show, and a swap's two ends."""

import copy

import pytest
import tiny
import torch
import transformers
import transformers.modeling_flash_attention_utils as flash
from conftest import assert_close, on, random_masks
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import dyvec_tl as dv
from dyvec_tl.models import transformers_parts, weights

LLAMA = tiny.ARCHITECTURES["llama"]
TOKENS = torch.arange(5, 65, 5)[None]
RIVAL, ROWS = [(text, "a") for text, _ in tiny.WORDS], [("cold", "hot"), ("a long input", "up")]
LONGER = [(text, f"{text} and {text}") for text, _ in tiny.WORDS]


def adapted(model):
    return dv.adapt(model, tiny.tokenizer())


def with_large_scores(architecture, size):
    """A feature that isn't rotated adds one large number to all of each head's scores."""
    if architecture == "qwen2":
        model = tiny.hugging_face("qwen2", rope_theta=1e30)
        parts = [(b.self_attn.q_proj, b.self_attn.k_proj) for b in model.model.layers]
        features = [(p.weight[7::8], p.bias[7::8]) for pair in parts for p in pair]
    elif architecture == "gpt2":
        model = tiny.hugging_face("gpt2")
        parts = [block.attn.c_attn for block in model.transformer.h]
        features = [(p.weight[:, 7:64:8], p.bias[7:64:8]) for p in parts]
    else:
        model = tiny.hugging_face("gpt_neox")
        parts = [block.attention.query_key_value for block in model.gpt_neox.layers]
        features = [(p.weight[n::24], p.bias[n::24]) for p in parts for n in (7, 15)]
    for weight, bias in features:
        weight.detach().zero_()
        bias.detach().fill_(size)
    return model


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2", "gpt_neox"])
def test_a_loaded_model_rounds_no_more_than_transformers_default(architecture, tmp_path):
    (exact := with_large_scores(architecture, 64)).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    default = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    model = copy.deepcopy(dv.load_model(tmp_path, dtype="bfloat16"))

    def error(logits):
        return (logits.float() - exact(TOKENS).logits).std()

    assert error(model(TOKENS)) < 2 * error(default(TOKENS).logits)
    eager = copy.deepcopy(exact).bfloat16()
    assert error(eager(TOKENS).logits) > 4 * error(model(TOKENS))
    backend = dv.MaskScorer(model, tiny.WORDS, torch.ones(3, 32)).backend
    assert backend == ("cached" if architecture == "gpt_neox" else "fused")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_swap_runs_where_a_mask_changes_the_kernel(dtype):
    fused = functional.scaled_dot_product_attention

    class Switching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is not fused or (kwargs or {}).get("attn_mask") is None:
                return func(*args, **kwargs or {})
            with sdpa_kernel(SDPBackend.MATH):
                return func(*args, **kwargs)

    model = tiny.hugging_face("llama", hidden_size=64, num_key_value_heads=4).to(dtype)
    model.set_attn_implementation("sdpa")
    with Switching():
        check_ends(model, RIVAL, 0.3)


@pytest.fixture
def with_flash(monkeypatch):
    """Only flash-attn's kernel is replaced. transformers' code that reads the mask runs."""

    def kernel(q, k, v, causal=False, softmax_scale=None, **_):
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        options = {"is_causal": causal, "scale": softmax_scale, "enable_gqa": True}
        return functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)

    def unpad(*_):
        pytest.fail("Flash attention was given a mask.")

    monkeypatch.setattr(
        flash, "_lazy_imports", lambda *_, **__: (kernel, kernel, None, None, unpad)
    )
    monkeypatch.setattr(flash, "_upad_input", unpad)

    def make(architecture):
        model = tiny.hugging_face(architecture, **LLAMA)
        model.config._attn_implementation_internal = "flash_attention_2"
        return model

    return make


def test_flash_attention_gets_no_mask_and_loses_nothing(with_flash):
    model, eager, masks = (
        with_flash("olmo2"),
        tiny.hugging_face("olmo2", **LLAMA),
        random_masks(2, 3, 4),
    )
    ours, theirs = (
        dv.MaskScorer(adapted(m), tiny.WORDS, torch.ones(3, 32)) for m in (model, eager)
    )
    assert ours.backend == "cached"
    assert_close(ours(masks), theirs(masks), 1e-4)
    assert_close(*(dv.adapt(m).attention_patterns(TOKENS) for m in (model, eager)), 1e-5)
    check_ends(model, RIVAL)
    assert model.config._attn_implementation == "flash_attention_2"


@pytest.mark.parametrize("shape", [(70, 16), (16, 70)])
def test_the_unembedding_is_widened_in_parts_and_never_kept(shape, monkeypatch):
    monkeypatch.setattr(weights, "_WIDENED_CPU_ROWS", 32)
    generator, kept = torch.Generator().manual_seed(0), []
    weight = torch.randn(shape, generator=generator).bfloat16()
    states = torch.randn(2, 3, shape[1], generator=generator, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        got = weights.unembed_in_float32(states, weight, None)
    assert not kept
    assert_close(got, wanted := states @ weight.float().T, 1e-5)
    assert_close(*(torch.autograd.grad(x.sin().sum(), states)[0] for x in (got, wanted)), 1e-4)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gpt2", {}),
        ("llama", {}),
        ("mistral", {}),
        ("gptj", {}),
        ("bloom", {"hidden_size": 32, "n_layer": 3, "n_head": 4}),
    ],
)
@pytest.mark.parametrize("length", [1, 8, 12])  # 8 is a head's width too.
def test_patterns_are_the_models_own_under_any_kernel(architecture, settings, length):
    model, tokens = tiny.hugging_face(architecture, **settings), TOKENS[:, :length].repeat(2, 1)
    wanted = torch.stack(model(tokens, output_attentions=True).attentions)
    for kernel in ["eager", "sdpa"][: 1 + model._supports_sdpa]:
        model.set_attn_implementation(kernel)
        assert_close(dv.adapt(model).attention_patterns(tokens), wanted, 1e-5)
        assert_close(dv.adapt(model).attention_patterns(tokens, 3), wanted[..., -3:, :], 1e-5)


def test_patterns_are_finite_where_the_model_is_and_refused_where_it_isnt():
    exact = with_large_scores("qwen2", 300)
    half = copy.deepcopy(exact).half()
    with pytest.raises(ValueError, match="finite"):
        dv.adapt(half).attention_patterns(TOKENS)
    half.set_attn_implementation("sdpa")
    assert_close(*(dv.adapt(model).attention_patterns(TOKENS) for model in (half, exact)), 0.02)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_patterns_follow_a_users_hook(build, architecture):
    model, used = build(architecture), []

    def sharpen(pattern, hook):
        used.append((4 * pattern.log()).softmax(-1).roll(1, dims=1))
        return used[-1]

    with model.hooks(fwd_hooks=[("blocks.1.attn.hook_pattern", sharpen)]):
        patterns = dv.adapt(model).attention_patterns(on(model, TOKENS))
    assert_close(patterns[1], used[-1], 1e-6)


def check_ends(model, rival, within=1e-3):
    """A swap with all the heads or with none, against the model's own forward pass."""
    adapter = adapted(model)
    encoder = adapter.encoder()
    for gate, shown in [(1, tiny.WORDS), (0, rival)]:
        swap = dv.masked_icl(adapter, tiny.WORDS, torch.full((3, 4), gate), rival=rival)
        for (text, output), loss in zip(ROWS, dv.Scorer(adapter, ROWS)([swap])[0], strict=True):
            found = model(torch.tensor([encoder.prompt(text, shown)]))
            log_probs = getattr(found, "logits", found)[0, -1].float().log_softmax(-1)
            assert_close(loss, -log_probs[encoder.answer(text, output)[0]], within)


@pytest.mark.parametrize("make", [tiny.hugging_face, tiny.bridge])
@pytest.mark.parametrize(
    ("architecture", "stray"),
    [
        ("llama", {"sliding_window": 9}),
        ("gpt_neox", {"sliding_window": 9, "window_size": 5}),
        ("mistral", {"layer_types": ["full_attention"] * 3}),
    ],
)
def test_a_setting_that_the_architecture_ignores_is_ignored(make, architecture, stray):
    check_ends(make(architecture, **stray), LONGER)


@pytest.mark.parametrize("wrong", [3, 1000])
def test_a_window_that_we_misread_refuses_the_swap(wrong, monkeypatch):
    monkeypatch.setattr(transformers_parts, "windows", lambda _, layers: [20 + wrong] * layers)
    with pytest.raises(dv.NotApplicableError, match="by a rule that we don't know"):
        check_ends(tiny.hugging_face("gemma2", sliding_window=20), RIVAL)


@pytest.mark.filterwarnings("ignore::dyvec_tl.SlowPathWarning")
def test_angles_that_depend_on_length_give_both_ends_or_a_refusal():
    def changing_past(length):
        rope = {"rope_type": "longrope", "original_max_position_embeddings": length, "factor": 4.0}
        rope |= {"short_factor": [1.0] * 4, "long_factor": [2.0, 8.0, 16.0, 32.0]}
        return tiny.hugging_face("llama", rope_parameters=rope | {"rope_theta": 1e4})

    check_ends(changing_past(20), LONGER)
    check_ends(changing_past(200), LONGER)
    between = len(adapted(tiny.hugging_face()).encoder().prompt(ROWS[1][0], tiny.WORDS))
    with pytest.raises(dv.NotApplicableError, match="lie on both sides"):
        check_ends(changing_past(between), LONGER)
