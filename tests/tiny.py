"""Tiny random models of each architecture, and a tokenizer for them, made without a network."""

from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer
from transformer_lens.model_bridge import TransformerBridge

HAS_HOOKED = version("transformer-lens").startswith("3.")
FIXTURES = Path(__file__).parent / "fixtures"
VOCABULARY, CONTEXT = 512, 256

WORDS = [("hot", "cold"), ("early in the day", "late"), ("big", "quite small"), ("up", "down")]
REVIEWS = [
    ("The soup was rich", "positive"),
    ("Dull", "negative"),
    ("I love it", "positive"),
    ("A complete waste of money", "negative"),
]
LABELS = ("negative", "positive")

_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
}
_GPT2 = {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": CONTEXT}
ARCHITECTURES = {
    "gpt2": _GPT2,
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 12},
    "gemma": _LLAMA | {"head_dim": 12},
    "gemma2": _LLAMA
    | {"head_dim": 12, "query_pre_attn_scalar": 12, "final_logit_softcapping": 3.0},
    "mistral": _LLAMA | {"sliding_window": 6},
    "gptj": _GPT2 | {"rotary_dim": 4},
    "gpt_neox": {k: v for k, v in _LLAMA.items() if k != "num_key_value_heads"},
}
CHAT = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(_tokenizer_folder().name)


@cache
def _tokenizer_folder():
    """TransformerLens 3.9 takes only a tokenizer that was loaded from somewhere."""
    folder = files("dyvec_tl.tasks") / "demo"
    text = [
        (folder / name).read_text().replace(",", " ") for name in ("antonym.csv", "sentiment.csv")
    ]
    bpe = ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<|start|>", "<|end|>"]
    bpe.train_from_iterator(text, VOCABULARY, special_tokens=special, show_progress=False)
    ends = dict.fromkeys(("bos_token", "eos_token", "pad_token"), special[0])
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, chat_template=CHAT, **ends
    )
    made.save_pretrained((saved := TemporaryDirectory()).name)
    return saved


def hugging_face(architecture="gpt2", seed=0, **changes):
    """Its weights are large enough, and its norms and biases uneven enough, for errors to show."""
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    settings = {"vocab_size": VOCABULARY} | ids | ARCHITECTURES.get(architecture, {}) | changes
    config = transformers.AutoConfig.for_model(architecture, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    config.architectures = [type(model).__name__]
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            noise = 0.15 * torch.randn(weight.shape, generator=generator)
            weight.copy_(noise + weight if weight.ndim == 1 else noise)
    return model.eval()


def bridge(architecture="gpt2", seed=0, dtype=torch.float32, **changes):
    source = hugging_face(architecture, seed, **changes).to(dtype)
    return TransformerBridge.boot_transformers(
        "tiny", hf_model=source, tokenizer=tokenizer(), dtype=dtype, device="cpu"
    ).eval()


def moved(model, device):
    """``Module.to`` can't give a parameter a pretend device, so there the weights are replaced."""
    if not device.startswith("pretend"):
        return model.to(device)
    for module in torch.nn.Module.modules(model):
        for key, weight in module._parameters.items():
            if weight is not None:
                module._parameters[key] = torch.nn.Parameter(weight.detach().to(device))
        for key, buffer in module._buffers.items():
            module._buffers[key] = buffer if buffer is None else buffer.to(device)
    model.cfg.device = device
    return model


def save(folder, architecture="gpt2", seed=0):
    hugging_face(architecture, seed).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def hooked(architecture="gpt2", process=False):
    """The same weights as a real ``HookedTransformer``."""
    from transformer_lens import HookedTransformer, HookedTransformerConfig
    from transformer_lens.pretrained import weight_conversions

    source = hugging_face(architecture)
    rms = {
        "normalization_type": "RMS",
        "final_rms": True,
        "gated_mlp": True,
        "d_mlp": 48,
        "eps": 1e-6,
    }
    rotary = {"positional_embedding_type": "rotary"}
    llama = rms | rotary | {"n_key_value_heads": 2, "act_fn": "silu"}
    gemma = llama | {"d_head": 12, "act_fn": "gelu_pytorch_tanh"}
    parallel = rotary | {"parallel_attn_mlp": True}
    converter, settings = {
        "gpt2": ("gpt2", {}),
        "llama": ("llama", llama),
        "qwen2": ("qwen2", llama),
        "qwen3": ("qwen3", llama | {"d_head": 12, "use_qk_norm": True}),
        "gemma": ("gemma", gemma),
        "gemma2": (
            "gemma",
            gemma
            | {
                "use_normalization_before_and_after": True,
                "attn_scores_soft_cap": 50.0,
                "output_logits_soft_cap": 3.0,
            },
        ),
        "mistral": (
            "mistral",
            llama | {"use_local_attn": True, "window_size": 6, "attn_types": ["local"] * 3},
        ),
        "gptj": ("gptj", parallel | {"rotary_dim": 4, "rotary_adjacent_pairs": True}),
        "gpt_neox": ("neox", parallel | {"rotary_dim": 2, "d_mlp": 48, "act_fn": "gelu"}),
    }[architecture]
    shape = {"n_layers": 3, "d_model": 32, "n_heads": 4, "d_head": 8, "act_fn": "gelu_new"}
    config = HookedTransformerConfig(
        **shape | settings,
        n_ctx=CONTEXT,
        d_vocab=VOCABULARY,
        device="cpu",
        original_architecture=type(source).__name__,
    )
    weights = getattr(weight_conversions, f"convert_{converter}_weights")(source, config)
    if process:
        config.normalization_type += "Pre"
    model = HookedTransformer(config, tokenizer())
    steps = ("fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases")
    model.load_and_process_state_dict(weights, **dict.fromkeys(steps, process))
    return model.eval()
