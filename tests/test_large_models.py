"""What the paper's models need, as far as it can be tested without them or a GPU."""

import pytest
import tiny
import torch
import transformers
from conftest import assert_close, random_masks
from torch.utils._python_dispatch import TorchDispatchMode
from transformer_lens.model_bridge import TransformerBridge
from transformers.initialization import no_init_weights

import dyvec_tl as dv
from dyvec_tl.engine import memory
from dyvec_tl.engine.fused import FusedBackend


def llama(width, heads, mlp, key_heads=None):
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": 2}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": key_heads or heads}


SHAPES = {
    "LLaMA-2-7B and DeepSeek-7B": ("llama", llama(4096, 32, 11008)),
    "LLaMA-2-13B": ("llama", llama(5120, 40, 13824)),
    "Qwen2-7B": ("qwen2", llama(3584, 28, 18944, 4)),
    "GPT-J-6B": ("gptj", {"n_embd": 4096, "n_head": 16, "n_layer": 2, "rotary_dim": 64}),
}


@pytest.mark.parametrize("name", SHAPES)
def test_two_layers_of_the_papers_shapes(name):
    architecture, sizes = SHAPES[name]
    config = transformers.AutoConfig.for_model(architecture, vocab_size=tiny.VOCABULARY, **sizes)
    with no_init_weights():
        source = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    config.architectures = [type(source).__name__]
    # Tiling a block of noise is much quicker than drawing half a billion numbers.
    noise = 0.02 * torch.randn(100_003, generator=torch.Generator().manual_seed(0))
    for weight in source.parameters():
        weight.view(-1).copy_(noise.repeat(weight.numel() // len(noise) + 1)[: weight.numel()])
        weight += weight.ndim == 1
    model = TransformerBridge.boot_transformers(
        "shape", hf_model=source, tokenizer=tiny.tokenizer(), device="cpu"
    )
    shots, search = [("a", "b"), ("c", "d")], dv.search.Reinforce(steps=1, samples=2)
    vector = dv.fit(model, shots, search=search, strategies=[(0, 1)], objective="ce")
    assert vector.mask.shape == (2, config.num_attention_heads)
    scorer = dv.MaskScorer(model, shots[:1], vector.latents)
    with vector.apply(model):
        logits = model(vector.tokens(model, "a"))[0, -1]
    assert scorer.backend != "plain"
    assert_close(
        scorer(vector.mask[None], 0, 1)[0], -logits.log_softmax(-1)[scorer.targets[0]], 1e-3
    )


@pytest.mark.parametrize("where", [{"device": "cpu"}, {"device_map": {"": "cpu"}}])
def test_half_precision_is_loaded_without_a_second_copy(tmp_path, where):
    model = dv.load_model(tiny.save(tmp_path, "llama"), dtype="bfloat16", **where)
    weights = dv.adapt(model).parameters
    assert {weight.dtype for weight in weights} == {torch.bfloat16}
    assert sum(weight.numel() for weight in weights) == tiny.hugging_face("llama").num_parameters()


def test_batches_follow_the_free_memory(model, monkeypatch):
    sizes = []
    for free in (2**22, 2**25):
        monkeypatch.setattr(memory, "_free_bytes", lambda _, free=free: free)
        sizes.append(dv.MaskScorer(model, tiny.WORDS, torch.zeros(3, 32)).batch_size)
    assert sizes[1] == 8 * sizes[0]


def test_answering_goes_on_after_running_out_of_memory(model, classifier, monkeypatch):
    inputs = [row.input for row in dv.load_task("demo-sentiment").test]
    wanted, logits = classifier.predict(model, inputs), FusedBackend.predict

    def cramped(runner, injection):
        if len(runner.prompts) > 4:
            raise torch.OutOfMemoryError
        return logits(runner, injection)

    monkeypatch.setattr(FusedBackend, "predict", cramped)
    assert classifier.predict(model, inputs) == wanted


@pytest.mark.parametrize("name", dv.search.SEARCHES)
def test_no_search_reads_a_value_back_from_the_device(name):
    """Meta tensors have no values, so reading one raises."""
    problem = dv.search.Problem(
        lambda masks, runs: masks.sum((1, 2)), (3, 4), 6, torch.device("meta"), may_drop=True
    )
    steps = list(dv.search.SEARCHES[name](steps=4)(problem, torch.Generator()))
    assert steps[-1].masks.is_meta


def test_the_scorer_reads_no_value_back_either(model):
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    scorer, masks = dv.MaskScorer(model, tiny.WORDS, torch.ones(3, 32)), random_masks(4, 3, 4)
    with Watch():
        scorer(masks)
    assert "logsumexp" in seen
    assert not seen & {"_local_scalar_dense", "nonzero", "equal", "is_nonzero", "lift_fresh"}
