"""The shots, masks and prompts that every contender gets."""

from functools import cached_property

import torch
from torch import Tensor

import dyvec_tl as dv

ALPHA, BETA = 1, 2
_LONGEST = 70


class Workload:
    """Eight shots of a task, drawn so that the longest prompt is as near 70 tokens as it gets."""

    def __init__(self, model_name: str, model: object, task: dv.Task, rounds: int) -> None:
        self.model_name, self.model, self.task, self.rounds = model_name, model, task, rounds
        self.device = next(model.parameters()).device
        self.shots = min(
            (task.sample(8, seed) for seed in range(20)),
            key=lambda shots: abs(max(len(self.encode(x)) for x, _ in shots) - _LONGEST),
        )
        self.tokens, self.attention = self.batch([self.encode(x) for x, _ in self.shots])
        firsts = [self.encode(x, answer=f" {y}")[len(self.encode(x))] for x, y in self.shots]
        self.targets = torch.tensor(firsts, device=self.device)

    @cached_property
    def latents(self) -> Tensor:
        return dv.extract_latents(self.model, self.shots, store=False).mean(0)

    def masks(self, n: int, segments: int | None = None) -> Tensor:
        shape = n, self.model.cfg.n_layers, segments or self.model.cfg.n_heads
        return (
            (torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.5)
            .float()
            .to(self.device)
        )

    def shifts(self, masks: Tensor) -> Tensor:
        """What each mask adds to each layer, given that alpha is 1: ``[sample, layer, d]``."""
        width = self.latents.shape[1] // masks.shape[2]
        return BETA * self.latents * masks.repeat_interleave(width, dim=2)

    def loss(self, logits: Tensor) -> Tensor:
        """Each mask's loss, from the logits of whole batches of shots, one after another."""
        last = logits[:, -1].float().unflatten(0, (-1, len(self.shots))).log_softmax(-1)
        return -last[:, range(len(self.shots)), self.targets].mean(1)

    def encode(self, query: str, demonstrations: object = (), answer: str = "") -> list[int]:
        text = "<|endoftext|>" + dv.Template().render(query, demonstrations) + answer
        return self.model.tokenizer(text, add_special_tokens=False)["input_ids"]

    def batch(self, rows: list[list[int]]) -> tuple[Tensor, Tensor]:
        """Left-padded tokens, and their attention mask."""
        tensors = [torch.tensor(row, device=self.device) for row in rows]
        tokens, attention = (
            torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_side="left")
            for parts in (tensors, list(map(torch.ones_like, tensors)))
        )
        return tokens, attention
