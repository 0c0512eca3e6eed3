"""The plain back end: whole prompts, with no cache and no padding. It suits any causal model."""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from dyvec_tl.edits.attention import Hidden, hiding
from dyvec_tl.edits.batch import EditBatch, Editor, Places
from dyvec_tl.edits.parts import ANSWER, LAST, QUERY
from dyvec_tl.engine.backend import (
    UNEDITED,
    Backend,
    Choose,
    Edits,
    Finished,
    Node,
    Recorder,
    answer_nodes,
)
from dyvec_tl.engine.memory import token_budget
from dyvec_tl.engine.predictions import FromLogits, Predictions
from dyvec_tl.models.adapter import Layout
from dyvec_tl.models.patching import own_pass
from dyvec_tl.prompts.question import BOTH, CHOSEN, OTHERS, View

_NO_PART = -1


class PlainBackend(Backend):
    name = "plain"

    @property
    def capacity(self) -> int:
        return max(1, token_budget(self.adapter) // sum(map(len, self.prompts)) * 4)

    def predict(self, edits: Edits = UNEDITED) -> Predictions:
        """A user's hook may edit the last column, so under one each node ends a pass of its own."""
        states: dict[Node, Tensor] = {}
        logits: dict[Node, Tensor] = {}
        is_alone = bool(self.adapter.user_hooks())
        for node in sorted(self.nodes, key=lambda node: -len(node.path)):
            if node not in logits:
                along = [node] if is_alone else [*answer_nodes(*node[:2]), node]
                found = self._follow(node, edits, len(along))
                states |= zip(along, found.states.unbind(1), strict=True)
                logits |= zip(along, found.logits.unbind(1), strict=True)
        return FromLogits(
            torch.stack([states[node] for node in self.nodes], dim=1),
            torch.stack([logits[node] for node in self.nodes], dim=1),
        )

    def decode(self, edits: EditBatch, finished: Finished, choose: Choose) -> list[list[int]]:
        answers: list[list[int]] = [[] for _ in self.prompts]
        for prompt in (node.prompt for node in self.nodes):
            while not (answer := answers[prompt]) or not finished(prompt, answer):
                logits = self._follow(Node(prompt, tuple(answer)), edits, 1).logits
                answer.append(int(choose(logits[:, 0])))
        return answers

    def _follow(self, node: Node, edits: Edits, kept: int) -> Predictions:
        """The predictions at the last ``kept`` tokens up to ``node``, in a row for each sample."""
        adapter, samples, prompt = self.adapter, len(edits), self.prompts[node.prompt]
        tokens = torch.tensor(prompt + node.path, device=adapter.device).repeat(samples, 1)
        view = self.views[node.prompt]
        parts = [QUERY] * (len(prompt) - 1 - view.stop) + [LAST] + [ANSWER] * len(node.path)
        if isinstance(edits, Recorder) and kept <= len(node.path):  # Other passes record the rest.
            parts[:-kept] = [_NO_PART] * (len(parts) - kept)
        part, depths = torch.tensor(parts * samples, device=adapter.device), len(parts)
        keep = torch.arange(tokens.numel()).view_as(tokens)[:, -kept:].flatten()
        sample = torch.arange(len(part), device=adapter.device) // depths
        places = Places(sample, torch.full_like(part, node.prompt), part)

        def edit_tail(editor: Editor, layer: int, act: Tensor) -> Tensor:
            tail = editor(layer, act[:, view.stop :].flatten(0, 1))
            return torch.cat([act[:, : view.stop], tail.unflatten(0, (samples, depths))], dim=1)

        with ExitStack() as stack:
            stack.enter_context(own_pass(prompt_length=len(prompt)))
            for site, editor in edits.editors(places).items():
                stack.enter_context(adapter.visiting(site, partial(edit_tail, editor)))
            if view.sides:
                gates = torch.ones(1, adapter.n_layers, adapter.n_heads, device=adapter.device)
                gates = gates if edits.reading is None else places.of(edits.reading)[::depths]
                hidden = Hidden(gates[:, None], *_hidden_keys(view, tokens))
                stack.enter_context(hiding(adapter, hidden))
            if view.rival:
                output, _ = adapter.resume(tokens, [], keep, _side_by_side(view, tokens))
            else:
                output = adapter.run(tokens, keep)
        return FromLogits(*(part.to(adapter.device).unflatten(0, (samples, -1)) for part in output))


def _hidden_keys(view: View, tokens: Tensor) -> list[Tensor]:
    """What each token can't attend to: in the other heads, and in the chosen ones."""
    sides = tokens.new_tensor([*view.sides, *[BOTH] * (tokens.shape[1] - view.stop)])
    follows = torch.arange(len(sides), device=tokens.device)[None, :, None] >= view.stop
    return [follows & (sides & side == 0) for side in (OTHERS, CHOSEN)]


def _side_by_side(view: View, tokens: Tensor) -> Layout:
    """A swap's two prompts are in one row, and neither sees the other."""
    indices = range(tokens.shape[1])
    index, first, position = tokens.new_tensor(
        [[*indices], [*map(view.first_seen, indices)], [*map(view.position, indices)]]
    )
    visible = (index <= index[:, None]) & (index >= first[:, None])
    return Layout(position.expand_as(tokens), visible.expand(len(tokens), -1, -1))
