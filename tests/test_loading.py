"""Models as researchers keep them: on a hub's branches, in folders, and from inference mode."""

import copy

import huggingface_hub
import pytest
import tiny
import torch
import transformers
from conftest import assert_close, quick_fit, random_masks
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import dyvec_tl as dv

TOKENS = torch.tensor([[0, 50, 60, 70, 80]])


def add_word(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["zorblet"])
    tokenizer.save_pretrained(folder)
    return tokenizer.convert_tokens_to_ids("zorblet")


@pytest.fixture
def branches(tmp_path, monkeypatch):
    """An offline hub cache, whose one repository has other weights on each branch."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, folders = tmp_path / "models--lab--tiny", {}
    (repository / "refs").mkdir(parents=True)
    for seed, branch in enumerate(["main", "step8"]):
        (repository / "refs" / branch).write_text(commit := str(seed) * 40)
        folders[branch] = tiny.save(repository / "snapshots" / commit, "llama", seed)
    return folders


def test_a_branch_has_its_own_weights_and_tokenizer_and_files_record_it(branches, tmp_path):
    word = add_word(branches["step8"])
    model = dv.load_model("lab/tiny", revision="step8")
    assert_close(model(TOKENS), tiny.hugging_face("llama", seed=1)(TOKENS).logits, 1e-4)
    assert word in dv.adapt(model).encoder().prompt("zorblet")
    dv.intervention(model).save(tmp_path / "v")
    stored = dv.load_vector(tmp_path / "v")
    assert (stored.fingerprint.name, stored.fingerprint.revision) == ("lab/tiny", "step8")
    stored.check(dv.load_model(branches["step8"]))
    with pytest.raises(ValueError, match=r"\(lab/tiny at step8\) than this one \(lab/tiny\)"):
        stored.check(dv.load_model("lab/tiny"))
    assert dv.load_vector(tiny.FIXTURES / "vector-v4.safetensors").fingerprint.revision is None


def test_a_revision_that_doesnt_exist_is_refused(branches):
    with pytest.raises(ValueError, match="at the revision 'step9'"):
        dv.load_model("lab/tiny", revision="step9")
    with pytest.raises(ValueError, match="must name a branch"):
        dv.load_model("lab/tiny", revision=8)
    with pytest.raises(ValueError, match="is a folder"):
        dv.load_model(branches["main"], revision="step8")


def test_each_model_keeps_the_tokenizer_that_was_saved_with_it(tmp_path):
    def tokens(model):
        return dv.adapt(model).encoder().prompt("zorblet")

    first = AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path))
    before, word = tokens(first), add_word(tmp_path)
    assert word in tokens(AutoModelForCausalLM.from_pretrained(tmp_path))
    assert tokens(first) == before
    first.resize_token_embeddings(word + 1, mean_resizing=False)
    assert word in tokens(first)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_folder_of_lora_weights_loads_as_in_transformers(architecture, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path / "base", architecture))
    with torch.random.fork_rng(devices=[]):
        tuned = get_peft_model(base, LoraConfig(r=2, init_lora_weights=False)).eval()
    tuned.save_pretrained(folder := tmp_path / "tuned")
    model = dv.load_model(folder)
    assert_close(model(TOKENS), tuned(TOKENS).logits, 1e-4)
    assert dv.adapt(model).name == str(folder)
    tiny.tokenizer().save_pretrained(folder)
    word = add_word(folder)
    assert word in dv.adapt(dv.load_model(folder)).encoder().prompt("zorblet")


def test_an_architecture_with_no_bridge_loads_as_a_plain_model(tmp_path):
    plain = tiny.hugging_face("helium", **tiny.ARCHITECTURES["llama"], head_dim=8)
    plain.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="a plain Hugging Face model"):
        model = dv.load_model(tmp_path)
    wanted = dv.extract_latents(plain, tiny.WORDS, tokenizer=tiny.tokenizer())
    assert_close(dv.extract_latents(model, tiny.WORDS), wanted, 1e-5)


def losses_and_gradients(model):
    adapter, masks = dv.adapt(model, tiny.tokenizer()), random_masks(2, 3, 4).requires_grad_()
    found = []
    for backend in (None, "cached", "plain"):
        losses = dv.MaskScorer(adapter, tiny.WORDS, torch.ones(3, 32), backend=backend)(masks)
        found += [losses, torch.autograd.grad(losses.sum(), masks)[0].flatten()]
    return torch.cat(found)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gptj"])
def test_weights_from_inference_mode_pass_gradients_and_stay_as_they_are(build, architecture):
    with torch.inference_mode():
        made = [build(architecture), copy.deepcopy(tiny.hugging_face(architecture))]
    cast = tiny.hugging_face(architecture).double()
    with torch.inference_mode():
        made.append(cast.float())
    wanted = losses_and_gradients(tiny.hugging_face(architecture))
    for model in made:
        before = [(weight, weight.requires_grad) for weight in model.parameters()]
        assert_close(losses_and_gradients(model), wanted, 1e-3)
        quick_fit(model, tiny.WORDS, search=dv.search.Soft(steps=1), tokenizer=tiny.tokenizer())
        for weight, (same, flag) in zip(model.parameters(), before, strict=True):
            assert weight is same
            assert weight.requires_grad == flag
