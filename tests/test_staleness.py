"""A model that changes, or that runs code of its own, never gives a stale or inexact result."""

import datetime
import io
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import tiny
import torch
import transformers
from conftest import assert_close, quick_fit, random_masks
from tokenizers.processors import TemplateProcessing

import dyvec_tl as dv
import interp
from dyvec_tl.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::dyvec_tl.SlowPathWarning")


class Wrapped(torch.nn.Module):
    def __init__(self, block):
        super().__init__()
        self.inner, self.control = block, SimpleNamespace(push=0.0)

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs) + self.control.push * torch.arange(32)


def adapted(model):
    return dv.adapt(model, tiny.tokenizer())


def test_a_wrapped_block_works_and_its_hidden_state_is_noticed(tmp_path):
    model = tiny.hugging_face("llama")
    before = dv.extract_latents(adapted(model), tiny.WORDS)
    model.model.layers[1] = wrapped = Wrapped(model.model.layers[1])
    assert_close(dv.extract_latents(adapted(model), tiny.WORDS, store=tmp_path), before, 1e-4)
    scorer = dv.Scorer(adapted(model), tiny.WORDS)
    wrapped.control.push = 0.3
    after = dv.extract_latents(adapted(model), tiny.WORDS, store=tmp_path)
    assert (after - before).abs().max() > 0.1
    assert_close(scorer([None]), dv.Scorer(adapted(model), tiny.WORDS)([None]), 1e-5)


def test_autocast_leaves_nothing_behind(tmp_path):
    model = adapted(tiny.hugging_face("llama"))
    wanted = dv.extract_latents(model, tiny.WORDS)
    with torch.autocast("cpu", torch.bfloat16):
        assert (dv.extract_latents(model, tiny.WORDS, store=tmp_path) - wanted).abs().max() > 1e-3
    assert_close(dv.extract_latents(model, tiny.WORDS, store=tmp_path), wanted, 1e-5)
    assert dv.MaskScorer(model, tiny.WORDS, wanted.mean(0)).backend == "fused"


def test_angles_that_depend_on_length_change_no_digest_and_no_neighbour():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 24}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [2.0, 8.0, 16.0, 32.0], "factor": 4.0}
    model = adapted(tiny.hugging_face("llama", rope_parameters=rope))
    method, digest = dv.Prompted(dv.Template(), tiny.LABELS), dv.model_digest(model)
    alone, together = (
        method.answer(model, texts, 1)[-1] for texts in (["a b"], ["x y " * 20, "a b"])
    )
    assert together.label_log_probs == pytest.approx(alone.label_log_probs, abs=1e-4)
    model.model(torch.ones(1, 50, dtype=torch.long))
    assert dv.model_digest(model) == digest


def test_the_fused_back_end_takes_only_what_it_knows():
    def attention(*args, **kwargs):
        return transformers.models.llama.modeling_llama.eager_attention_forward(*args, **kwargs)

    transformers.AttentionInterface.register("ours", attention)
    custom = tiny.hugging_face("llama")
    custom.config._attn_implementation = "ours"
    scaled = tiny.hugging_face(scale_attn_by_inverse_layer_idx=True).bfloat16()
    for model, reason in [(custom, "custom attention"), (scaled, "scaled in another way")]:
        with pytest.raises(ValueError, match=reason):
            dv.MaskScorer(adapted(model), tiny.WORDS, torch.zeros(3, 32), backend="fused")


@pytest.mark.skipif(not tiny.HAS_HOOKED, reason="HookedTransformer ends with TransformerLens 3")
def test_a_partly_rotated_hooked_transformer_falls_back():
    from transformer_lens import HookedTransformer

    config = tiny.hooked("llama").cfg
    config.rotary_dim = 4
    model = HookedTransformer(config, tiny.tokenizer())
    assert dv.MaskScorer(model, tiny.WORDS, torch.zeros(3, 32)).backend == "cached"


def test_a_chat_prompt_is_the_same_on_another_day(monkeypatch):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}" + tiny.CHAT
    model, prompts = dv.adapt(tiny.hugging_face(), tokenizer), set()
    for day in (1, 2):
        clock = mock.Mock(now=lambda day=day: datetime.datetime(2030, 1, day))
        monkeypatch.setattr(transformers.utils.chat_template_utils, "datetime", clock)
        prompts.add(model.encoder(dv.Template(chat=True)).prompt("a"))
    assert len(prompts) == 1


def test_a_tokenizers_own_opening_is_kept_but_not_forced_on_stored_vectors():
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = "<|start|>"
    model = dv.adapt(tiny.hugging_face(), tokenizer)
    assert model.encoder().prompt("a")[0] == 0
    opener = [("<|start|>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<|start|> $A", special_tokens=opener
    )
    assert model.encoder().prompt("a")[:2] == (1, tokenizer("Q").input_ids[1])
    stored = dv.load_vector(tiny.FIXTURES / "vector-v1.safetensors")
    assert model.encoder(stored.template).prompt("a")[0] == 0


def test_packed_prompts_are_refused_and_left_padding_is_not():
    model = tiny.hugging_face("llama")
    vector, tokens = dv.intervention(adapted(model)), torch.arange(1, 7)[None]
    apart = torch.block_diag(torch.ones(3, 3), torch.ones(3, 3)).tril().bool()[None, None]
    with vector.apply(model):
        for packed in ({"position_ids": torch.arange(6)[None] % 3}, {"attention_mask": apart}):
            with pytest.raises(ValueError, match="packs several prompts"):
                model(tokens, **packed)
        real, places = torch.tensor([[0, 0, 1, 1, 1, 1]]), torch.tensor([[1, 1, 0, 1, 2, 3]])
        padded = model(tokens, attention_mask=real, position_ids=places).logits[0, -1]
        assert_close(padded, model(tokens[:, 2:]).logits[0, -1], 1e-4)


def test_whatever_is_derived_from_a_vector_remembers_its_rows(model, tmp_path):
    train = [(f"row {n}", "up") for n in range(6)]
    a, b = quick_fit(model, tiny.WORDS, train=train), quick_fit(model, tiny.REVIEWS)
    (b - 0.5 * a).gated(torch.ones(3, 1)).save(tmp_path / "v")
    stored = dv.load_vector(tmp_path / "v")
    free = dv.baselines.free_vector(model, tiny.WORDS, train=train, steps=1)
    for derived, rows in [
        (stored, train),
        (stored, tiny.WORDS),
        (a.transfer(model, tiny.REVIEWS), tiny.WORDS),
        (free, train),
    ]:
        with pytest.warns(UserWarning, match="also occur in the shots or the training rows"):
            dv.evaluate(model, derived, rows)
    edited = a.replace(mask=random_masks(3, 4))
    assert ("score" in a.search, "score" in edited.search, "edited" in edited.summary()) == (
        1,
        0,
        1,
    )


def test_held_out_shots_give_no_latents(model):
    shots = dv.load_task("demo-antonym").sample(28)
    vector = quick_fit(model, shots, shots_per_prompt=4)
    assert len(vector.read_shots) == 28 - vector.search["held_out"]["rows"] == 24
    wanted = dv.extract_latents(model, vector.read_shots, shots_per_prompt=4).mean(0)
    assert_close(vector.latents, wanted, 1e-5)


def test_a_warm_up_that_fails_is_warned_of_and_recorded(model):
    with (
        mock.patch("torch.autograd.grad", side_effect=torch.OutOfMemoryError("no room")),
        pytest.warns(UserWarning, match=r"no warm-up.*no room"),
    ):
        vector = dv.fit(model, tiny.REVIEWS, labels=tiny.LABELS, steps=4)
    assert vector.config.search.warm_up == 0
    assert dv.fit(model, vector.shots, config=vector.config) == vector


def test_a_layer_that_passes_no_gradient_is_refused():
    class Frozen(torch.nn.Linear):
        @torch.no_grad()
        def forward(self, x):
            return super().forward(x)

    model = tiny.hugging_face("llama")
    model.model.layers[1].mlp.down_proj.__class__ = Frozen
    with pytest.raises(ValueError, match="No gradient crosses the model's Frozen"):
        interp.attribution_map(adapted(model), dv.intervention(adapted(model), shots=tiny.WORDS))


def test_a_download_that_breaks_is_one_clear_error():
    broken = mock.patch("huggingface_hub.hf_hub_download", side_effect=EOFError("cut short"))
    with broken, pytest.raises(ValueError, match="cut short"):
        dv.load_vector("lab/vector")


def test_an_answer_that_the_terminal_cant_encode_is_spelled_out(
    model_folder, tmp_path, monkeypatch
):
    dv.intervention(dv.load_model(model_folder), labels=["好", "坏"]).save(tmp_path / "v")
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["predict", str(tmp_path / "v"), "tea"]) == 0
    out.flush()
    assert out.buffer.getvalue().strip() in (rb"\u597d", rb"\u574f")


@pytest.fixture
def run(model_folder, tmp_path):
    def study(arms, **changes):
        fit = {"search": "soft", "steps": 1, "objective": "ce"} | changes.pop("fit", {})
        given = {"models": [model_folder], "tasks": ["demo-sentiment"], "seeds": 1, "limit": 4}
        made = interp.Study(name="s", shots=[2], fit=fit, arms={"v": {}} | arms, **given | changes)
        return interp.run_study(made, tmp_path / "out")

    return study


def test_a_mistyped_arm_never_locks_the_folder(run, tmp_path):
    run({})
    manifest = (tmp_path / "out" / "study.json").read_text()
    with pytest.raises(ValueError, match=r"'quick' can't run.*'rat'"):
        run({"quick": {"config": {"rat": 0.2}}})
    assert (tmp_path / "out" / "study.json").read_text() == manifest
    (reason,) = run({"fine": {"segments": 7}}).problems()["reason"]
    assert "divide" in reason  # Only the model can show this mistake.
    assert run({"fine": {"segments": 8}}).cells()["arm"].tolist() == ["v", "fine"]
