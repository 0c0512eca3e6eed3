"""A tiny gpt2 whose weights are set by hand, so that the right map is known.

Head (0, 0) copies the latest input. ``TASK_HEAD`` attends to the demonstrations' outputs, and
reports which task they belong to. The answer is the token that matches both; with no task, the
model ends the line. ``DECOY`` has the longest latents, and writes nothing.
"""

from functools import cache
from itertools import product
from string import ascii_lowercase

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

import dyvec_tl as dv

TASK_HEAD, DECOY = (1, 2), (1, 0)
LAYERS, HEADS, D_HEAD, CONTEXT = 3, 8, 24, 256
WIDTH = HEADS * D_HEAD

_INPUTS = [f"in{letter}" for letter in ascii_lowercase[:24]]
_OUTPUTS = {name: [name + word[2:] for word in _INPUTS] for name in ("red", "tan", "sky")}
TASK, *OTHERS = (
    dv.Task(name, rows[:10], rows[10:])
    for name, outputs in _OUTPUTS.items()
    for rows in [list(map(dv.Example, _INPUTS, outputs))]
)

# The residual stream. Its first two dimensions are large constants, so that norms are linear.
_IS_INPUT, _IS_OUTPUT, _POSITION = 2, 3, 4
_KIND, _TASK, _WORD, _COPIED = slice(5, 8), slice(8, 11), slice(11, 35), slice(35, 59)
_OWN_WORD, _RIGHT_KIND = slice(59, 83), slice(83, 86)
_CONSTANT = 1000.0


@cache
def tokenizer():
    words = [*_INPUTS, *(word for outputs in _OUTPUTS.values() for word in outputs)]
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(
        [f" {word}" for word in words],
        600,
        1,
        special_tokens=["<|endoftext|>"],
        show_progress=False,
    )
    ends = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<|endoftext|>")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, **ends)


@torch.no_grad()
def model(checks_labels=False):
    """With ``checks_labels``, the task's head counts only outputs that match their input."""
    made = _blank()
    embed, unembed = made.transformer.wte.weight, made.lm_head.weight
    made.transformer.wpe.weight[:, _POSITION] = torch.arange(CONTEXT) / CONTEXT
    for number, word in enumerate(_INPUTS):
        embed[_token(f" {word}"), [_IS_INPUT, _WORD.start + number]] = 1
        for task, outputs in enumerate(_OUTPUTS.values()):
            token = _token(f" {outputs[number]}")
            embed[token, [_IS_OUTPUT, _KIND.start + task]] = 1
            unembed[token, [_COPIED.start + number, _TASK.start + task]] = 10
    unembed[_token("\n"), [0, _IS_OUTPUT]] = torch.tensor([16 / _CONSTANT, 100])

    _attend(made, (0, 0), {_IS_INPUT: 80, _POSITION: 2 * CONTEXT}, _WORD, _COPIED)
    _attend(made, TASK_HEAD, {_IS_OUTPUT: 30}, _RIGHT_KIND if checks_labels else _KIND, _TASK)
    if checks_labels:  # A neuron for each output fires if the latest input is that output's own.
        mlp = made.transformer.h[0].mlp
        for neuron, (task, number) in enumerate(product(range(3), range(24))):
            embed[_token(f" {[*_OUTPUTS.values()][task][number]}"), _OWN_WORD.start + number] = 1
            parts = [_KIND.start + task, _OWN_WORD.start + number, _COPIED.start + number]
            mlp.c_fc.weight[[*parts, -1], neuron] = torch.tensor([20.0, 20, 20, -60])
            mlp.c_fc.bias[neuron] = -50
            mlp.c_proj.weight[neuron, _RIGHT_KIND.start + task] = 0.1
    _, _, values = made.transformer.h[DECOY[0]].attn.c_attn.bias.view(3, HEADS, D_HEAD)
    values[DECOY[1]] = 5
    return made


@torch.no_grad()
def with_a_head_that_looks_back(head, distance):
    """In layer 0, each token attends to the one ``distance`` before it."""
    made, places = _blank(), torch.arange(CONTEXT)
    rates = torch.linspace(0.2, 2.9, D_HEAD // 2)
    made.transformer.wpe.weight[:, 2 : 2 + D_HEAD] = torch.view_as_real(
        torch.polar(torch.ones(1), places[:, None] * rates)
    ).flatten(1)
    turns = [torch.tensor([[t.cos(), -t.sin()], [t.sin(), t.cos()]]) for t in distance * rates]
    weights = made.transformer.h[0].attn.c_attn.weight.view(WIDTH, 3, HEADS, D_HEAD)
    weights[2 : 2 + D_HEAD, 0, head] = 100 * torch.block_diag(*turns)
    weights[2 : 2 + D_HEAD, 1, head] = torch.eye(D_HEAD)
    return made


def mask(*heads):
    gates = torch.zeros(LAYERS, HEADS)
    for head in heads:
        gates[head] = 1
    return gates


def _blank():
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer()),
        n_embd=WIDTH,
        n_layer=LAYERS,
        n_head=HEADS,
        n_inner=72,
        n_positions=CONTEXT,
        tie_word_embeddings=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    made = transformers.GPT2LMHeadModel(config).eval()
    for name, weight in made.named_parameters():
        is_gain = "ln_" in name and name.endswith("weight")
        weight.fill_(_CONSTANT * (2 / WIDTH) ** 0.5 if is_gain else 0)
    made.transformer.wte.weight[:, :2] = torch.tensor([_CONSTANT, -_CONSTANT])
    return made


def _attend(made, head, scores, source, target):
    """Every query attends by the keys' ``scores``, and moves ``source`` to ``target``."""
    attention, size = made.transformer.h[head[0]].attn, source.stop - source.start
    weights = attention.c_attn.weight.view(WIDTH, 3, HEADS, D_HEAD)[:, :, head[1]]
    attention.c_attn.bias.view(3, HEADS, D_HEAD)[0, head[1], 0] = D_HEAD**0.5
    for dimension, score in scores.items():
        weights[dimension, 1, 0] = score
    weights[source, 2, :size] = torch.eye(size)
    # The last dimension is always 0, so taking it away undoes the norm's centring.
    weights[-1] = -weights.sum(0)
    attention.c_proj.weight.view(HEADS, D_HEAD, WIDTH)[head[1], :size, target] = torch.eye(size)


def _token(text):
    (token,) = tokenizer()(text, add_special_tokens=False).input_ids
    return token
