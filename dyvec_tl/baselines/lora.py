"""LoRA (Hu et al., 2022) on the attention projections, after the paper's Appendix E.

peft can't wrap a ``HookedTransformer``, and wrapping a Bridge rewrites it for good. So peft adapts
stand-ins that output zero, and hooks add each adapter's output to the real projection's.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dyvec_tl.engine.answering import Answer, Predictor
from dyvec_tl.errors import NotApplicableError
from dyvec_tl.evaluation.methods import Prompted
from dyvec_tl.models import Adapter, Model, adapt
from dyvec_tl.progress import track
from dyvec_tl.prompts import Template, Tokens, check_reachable
from dyvec_tl.tasks.examples import Pairs, Shots

_BATCH, _DROPOUT, _WARM_UP = 4, 0.2, 0.2
_FEWEST_STEPS = 60


@dataclass(frozen=True, eq=False)
class Lora(Predictor):
    template: Template
    labels: tuple[str, ...] | None
    adapters: nn.ModuleDict
    shots: Shots

    def answer(self, model: Model, inputs: Sequence[str], max_new_tokens: int) -> list[Answer]:
        adapter = adapt(model)
        with adapted(adapter, self.adapters):
            return Prompted(self.template, self.labels).answer(adapter, inputs, max_new_tokens)


def lora(
    model: Model,
    shots: Pairs,
    *,
    rank: int = 8,
    epochs: int | None = None,
    rate: float = 3e-4,
    template: Template | None = None,
    seed: int = 0,
    tokenizer: Any = None,
) -> Lora:
    """Train adapters on the shots' answers. The model's own weights and modules are untouched.

    Args:
        rank: The adapters' rank.
        epochs: The number of passes over the shots. The default is 10, or as many as make 60 steps.
        rate: The learning rate.
    """
    adapter, shots = adapt(model, tokenizer), Shots(shots)
    check_reachable(encoder := adapter.encoder(template), shots, "shots")
    answers = [encoder.answer(*shot, ended=True) for shot in shots]
    prompts = [
        encoder.prompt(s.input, room=len(a) - 1) for s, a in zip(shots, answers, strict=True)
    ]
    epochs = enough_epochs(len(shots)) if epochs is None else epochs
    cuda = sorted({p.device.index for p in adapter.parameters if p.is_cuda})
    # peft's initial weights and dropout draw on the global generators.
    with torch.random.fork_rng(cuda), torch.enable_grad():
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[i] for i in cuda),
        ):
            generator.manual_seed(seed)
        updates = _make_updates(adapter, rank)
        with adapted(adapter, updates):
            _train(adapter, updates, list(zip(prompts, answers, strict=True)), epochs, rate)
    return Lora(encoder.template, shots.labels, updates.eval().requires_grad_(False), shots)


def enough_epochs(rows: int) -> int:
    """Ten, or more if so few rows would give too few steps to learn in."""
    return max(10, math.ceil(_FEWEST_STEPS / math.ceil(rows / _BATCH)))


@contextmanager
def adapted(adapter: Adapter, updates: nn.ModuleDict) -> Iterator[None]:
    """Add the adapters' outputs to their projections' inside the block."""

    def add(name: str, source: Tensor, output: Tensor) -> Tensor:
        return output + updates[name](source.flatten(2).float()).view(output.shape).to(output)

    with _projection_hooks(adapter, add):
        yield


class _Zero(nn.Linear):
    """A linear layer with a shape and a device, but no weights to store or multiply by."""

    def __init__(self, source: Tensor, output: Tensor) -> None:
        super().__init__(source[0, 0].numel(), output[0, 0].numel(), bias=False, device="meta")
        zeros = torch.zeros((), device=source.device).expand(self.weight.shape)
        self.weight = nn.Parameter(zeros, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return x.new_zeros(*x.shape[:-1], self.out_features)


def _make_updates(adapter: Adapter, rank: int) -> nn.ModuleDict:
    try:
        from peft import LoraConfig, inject_adapter_in_model
    except ImportError:
        raise NotApplicableError("LoRA needs peft, which the 'lora' extra installs.") from None
    updates = nn.ModuleDict()

    def measure(name: str, source: Tensor, output: Tensor) -> None:
        updates[name] = _Zero(source, output)

    with _projection_hooks(adapter, measure), torch.no_grad():
        adapter.run(torch.zeros(1, 1, dtype=torch.long, device=adapter.device), torch.tensor([0]))
    parts = [set(adapter.projections(layer)) for layer in range(adapter.n_layers)]
    are_whole = all(found in (set("qkvo"), {"qkv", "o"}) for found in parts)
    if not are_whole or len(updates) != sum(map(len, parts)):
        raise NotApplicableError("This model doesn't expose q, k, v and o projections to adapt.")
    config = LoraConfig(
        r=rank, lora_alpha=2 * rank, lora_dropout=_DROPOUT, target_modules=[*updates]
    )
    return inject_adapter_in_model(config, updates).train()


@contextmanager
def _projection_hooks(adapter: Adapter, hook: Any) -> Iterator[None]:
    """Call ``hook(name, input, output)`` at every attention projection."""
    inputs: dict[str, Tensor] = {}

    def before(name: str, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        inputs[name] = args[0] if args else kwargs["query_input"]

    def after(name: str, _: nn.Module, args: Any, output: Tensor) -> Tensor | None:
        return hook(name, inputs.pop(name), output)

    with ExitStack() as stack:
        for layer in range(adapter.n_layers):
            for part, (entry, exit_) in adapter.projections(layer).items():
                name = f"{part}{layer}"
                first = entry.register_forward_pre_hook(partial(before, name), with_kwargs=True)
                stack.callback(first.remove)
                stack.callback(exit_.register_forward_hook(partial(after, name)).remove)
        yield


def _train(
    adapter: Adapter,
    updates: nn.Module,
    rows: list[tuple[Tokens, Tokens]],
    epochs: int,
    rate: float,
) -> None:
    from transformers import get_cosine_schedule_with_warmup

    weights = [p for p in updates.parameters() if p.requires_grad]
    steps = [batch for _ in range(epochs) for batch in torch.randperm(len(rows)).split(_BATCH)]
    optimiser = torch.optim.AdamW(weights, lr=rate, betas=(0.9, 0.98), weight_decay=0.001)
    schedule = get_cosine_schedule_with_warmup(optimiser, int(_WARM_UP * len(steps)), len(steps))
    for batch in track(steps, "LoRA"):
        optimiser.zero_grad()
        _answer_loss(adapter, [rows[row] for row in batch]).backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        schedule.step()


def _answer_loss(adapter: Adapter, rows: list[tuple[Tokens, Tokens]]) -> Tensor:
    """Cross-entropy on the answers. Padding comes after them, where they can't see it."""
    sequences = [torch.tensor(prompt + answer[:-1]) for prompt, answer in rows]
    tokens = nn.utils.rnn.pad_sequence(sequences, batch_first=True).to(adapter.device)
    keep = [
        row * tokens.shape[1] + len(prompt) - 1 + depth
        for row, (prompt, answer) in enumerate(rows)
        for depth in range(len(answer))
    ]
    logits = adapter.run(tokens, torch.tensor(keep)).logits.float()
    targets = torch.tensor([token for _, answer in rows for token in answer], device=logits.device)
    return nn.functional.cross_entropy(logits, targets)
