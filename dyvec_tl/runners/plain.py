"""The slow runner: whole prompts, with no cache and no padding. It suits any causal model."""

from contextlib import ExitStack

import torch
from torch import Tensor

from dyvec_tl.injection import Injection
from dyvec_tl.runners.base import Choose, Finished, Node, Runner, answer_nodes, greedy
from dyvec_tl.runners.memory import token_budget


class PlainRunner(Runner):
    @property
    def capacity(self) -> int:
        return max(1, token_budget(self.lens) // sum(map(len, self.prompts)) * 4)

    def logits(self, injection: Injection | None) -> Tensor:
        found: dict[Node, Tensor] = {}
        for node in sorted(self.nodes, key=lambda node: -len(node.path)):
            if node not in found:
                along = [*answer_nodes(*node), node]
                found |= zip(along, self._follow(node, injection).unbind(1), strict=True)
        return torch.stack([found[node] for node in self.nodes], dim=1)

    def decode(
        self, injection: Injection | None, finished: Finished, choose: Choose = greedy
    ) -> list[list[int]]:
        answers: list[list[int]] = [[] for _ in self.prompts]
        for prompt, answer in enumerate(answers):
            while not answer or not finished(prompt, answer):
                logits = self._follow(Node(prompt, tuple(answer)), injection)
                answer.append(int(choose(logits[:, -1])))
        return answers

    def _follow(self, node: Node, injection: Injection | None) -> Tensor:
        """The logits from the prompt's last token to ``node``: ``[sample, depth, vocab]``."""
        lens, samples = self.lens, len(injection) if injection else 1
        tokens = torch.tensor(self.prompts[node.prompt] + node.path, device=lens.device)
        depth = torch.arange(len(node.path) + 1, device=lens.device)[None]
        start = len(tokens) - depth.shape[1]
        keep = torch.arange(samples * len(tokens)).view(samples, -1)[:, start:]
        with ExitStack() as stack:
            if injection:
                edit_tail = injection.hook(torch.full_like(depth, node.prompt), depth)

                def edit(layer: int, act: Tensor) -> Tensor:
                    tail = edit_tail(layer, act[:, start:].flatten(0, 1)[None])
                    assert tail is not None
                    return torch.cat([act[:, :start], tail.view(samples, -1, act.shape[-1])], 1)

                stack.enter_context(lens.visiting(injection.site, edit))
            logits = lens.run(tokens.repeat(samples, 1), keep.flatten())
        return logits.view(samples, depth.shape[1], -1)
