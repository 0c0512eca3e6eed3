"""The plain back end: whole prompts, with no cache and no padding. It suits any causal model."""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from dyvec_tl.edits.attention import Hidden, hiding
from dyvec_tl.edits.batch import EditBatch, Editor, Places
from dyvec_tl.edits.parts import ANSWER, LAST, QUERY
from dyvec_tl.engine.backend import UNEDITED, Backend, Choose, Edits, Finished, Node, answer_nodes
from dyvec_tl.engine.memory import token_budget
from dyvec_tl.engine.predictions import FromLogits, Predictions
from dyvec_tl.models.patching import own_pass


class PlainBackend(Backend):
    name = "plain"

    @property
    def capacity(self) -> int:
        return max(1, token_budget(self.adapter) // sum(map(len, self.prompts)) * 4)

    def predict(self, edits: Edits = UNEDITED) -> Predictions:
        states: dict[Node, Tensor] = {}
        logits: dict[Node, Tensor] = {}
        for node in sorted(self.nodes, key=lambda node: -len(node.path)):
            if node not in logits:
                along, found = [*answer_nodes(*node[:2]), node], self._follow(node, edits)
                states |= zip(along, found.states.unbind(1), strict=True)
                logits |= zip(along, found.logits.unbind(1), strict=True)
        return FromLogits(
            torch.stack([states[node] for node in self.nodes], dim=1),
            torch.stack([logits[node] for node in self.nodes], dim=1),
        )

    def decode(self, edits: EditBatch, finished: Finished, choose: Choose) -> list[list[int]]:
        answers: list[list[int]] = [[] for _ in self.prompts]
        for prompt, answer in enumerate(answers):
            while not answer or not finished(prompt, answer):
                logits = self._follow(Node(prompt, tuple(answer)), edits).logits
                answer.append(int(choose(logits[:, -1])))
        return answers

    def _follow(self, node: Node, edits: Edits) -> Predictions:
        """The predictions from the prompt's last token to ``node``, in a row for each sample."""
        adapter, samples, prompt = self.adapter, len(edits), self.prompts[node.prompt]
        tokens = torch.tensor(prompt + node.path, device=adapter.device).repeat(samples, 1)
        (first, start), last = self.spans[node.prompt], len(prompt) - 1
        parts = [QUERY] * (last - start) + [LAST] + [ANSWER] * len(node.path)
        part, depths = torch.tensor(parts * samples, device=adapter.device), len(parts)
        keep = torch.arange(tokens.numel()).view_as(tokens)[:, last:].flatten()
        sample = torch.arange(len(part), device=adapter.device) // depths
        places = Places(sample, torch.full_like(part, node.prompt), part)

        def edit_tail(editor: Editor, layer: int, act: Tensor) -> Tensor:
            tail = editor(layer, act[:, start:].flatten(0, 1))
            return torch.cat([act[:, :start], tail.unflatten(0, (samples, depths))], dim=1)

        with ExitStack() as stack:
            stack.enter_context(own_pass(prompt_length=len(prompt)))
            for site, editor in edits.editors(places).items():
                stack.enter_context(adapter.visiting(site, partial(edit_tail, editor)))
            if edits.reading is not None:
                place = torch.arange(tokens.shape[1], device=adapter.device)
                keys = (place >= start)[None, :, None] & (place >= first) & (place < start)
                hidden = Hidden(keys, places.of(edits.reading)[::depths, None])
                stack.enter_context(hiding(adapter, lambda _: hidden))
            output = adapter.run(tokens, keep)
        return FromLogits(*(part.to(adapter.device).unflatten(0, (samples, -1)) for part in output))
