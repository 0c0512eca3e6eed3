"""What the heads look at and write, and a few real answers. This describes, and tests nothing."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

import dyvec_tl as dv
from dyvec_tl.models.weights import unembed_in_float32
from dyvec_tl.progress import track
from dyvec_tl.prompts.tokens import Tokens, changed_part
from interp.analyses.influence import influence
from interp.analyses.lens import require_linear_heads, through_norm
from interp.circuits.evidence import Evidence
from interp.circuits.trial import DIRECTIONS, RIVAL, SIDES, TASK, Trial, opening_heads

PLACES = ("input", "answer", "format", "opening", "query", "instruction")

_ROWS, _WRONG_ROWS = 4, 1
_ANSWER_TOKENS = 16
_LONGEST_PIECE = 16  # In tokens. A text may hold the replacement character itself.
_NOISE_DRAWS, _MOST_TOKENS = 199, 5  # Noise beats all those draws for one head in 200.


class Prompt(NamedTuple):
    """One test row under the task's prompt, cut into pieces of text that are a token or a few.

    Attributes:
        pieces: Each one's text, its place among ``PLACES``, and its demonstration's number.
        effects: The log-probability that the right answer loses without each demonstration.
        attention: Each head's attention from the last token.
    """

    pieces: list[tuple[str, int, int | None]]
    effects: list[float]
    attention: Float[Tensor, "layer head piece"]

    @property
    def shares(self) -> Float[Tensor, "layer head place"]:
        places = torch.tensor([place for _, place, _ in self.pieces])
        return _summed(self.attention, places, len(PLACES))


def sample_answers(evidence: Evidence, heads: Tensor | None) -> pd.DataFrame:
    """The model's answers to a few test rows, under each prompt and under any swap.

    Among labelled rows, most are ones that the model gets right and one is one that it gets wrong.
    """
    trial, icl = evidence.trial, evidence["ICL"][TASK].answers
    texts = list(trial.rows[TASK])
    if icl is not None:
        right, wrong = (
            [x for x, y in zip(texts, icl.correct, strict=True) if y == z] for z in (1, 0)
        )
        texts = right[: _ROWS - min(len(wrong), _WRONG_ROWS)] + wrong
    texts = texts[:_ROWS]
    table: dict[str, list[str]] = {"input": texts}
    if icl is not None:
        table["output"] = [str(trial.rows[TASK][text]) for text in texts]
    settings = {DIRECTIONS[side]: (side, trial.ends[side]) for side in SIDES}
    for side in () if heads is None else SIDES:
        assert heads is not None
        settings[f"{DIRECTIONS[side]}_swap"] = side, opening_heads(trial, side, heads[None])[0]
    for name, (side, setting) in track(settings.items(), "Decoding a few answers"):
        encoder = trial.encoders[side]
        longest = max(len(encoder.answer(x, trial.answers[TASK][x] or "a")) for x in texts)
        limit = max(_ANSWER_TOKENS, longest + 2)
        read = map(encoder.read, trial.generate(side, setting, texts, limit))
        table[name] = [text if has_ended else f"{text}…" for text, has_ended in read]
    return pd.DataFrame(table)


@torch.no_grad()
def read_prompts(trial: Trial, texts: Sequence[str], with_effects: bool) -> list[Prompt]:
    """Where every head looks in the task's prompt for each of these inputs."""
    adapter, encoder, shots = trial.adapter, trial.encoders[TASK], trial.shots[TASK]
    effects: Sequence[list[float]] = [[]] * len(texts)
    if shots and with_effects:
        rows = [(text, trial.rows[TASK][text]) for text in texts]
        table = influence(adapter, shots, rows, template=encoder.template)
        effects = table.groupby("row")["effect"].agg(list).tolist()
    places, prompts = _places(trial), []
    for text, own_effects in zip(track(texts, "Reading attention"), effects, strict=True):
        tokens = encoder.prompt(text, shots)
        patterns = adapter.attention_patterns(torch.tensor([tokens], device=adapter.device), 1)
        parts, owners = _pieces(encoder.tokenizer, tokens)
        own = (places + [("query", None)] * len(tokens))[: len(tokens)]
        pairs = zip(parts, dict(zip(owners, own, strict=True)).values(), strict=True)
        pieces = [(part, PLACES.index(place), shot) for part, (place, shot) in pairs]
        attention = _summed(patterns[:, 0, :, 0].cpu(), torch.tensor(owners), len(pieces))
        prompts.append(Prompt(pieces, own_effects, attention))
    return prompts


@torch.no_grad()
def written_tokens(
    trial: Trial, heads: Tensor, seed: int
) -> dict[tuple[int, int], list[str]] | None:
    """The tokens that each head's task-minus-rival output promotes more than noise promotes any.

    The output is the last token's, as a mean over the test rows, and the noise is as long as it.
    Where a norm follows the heads, their direct effect can't be read, and the result is ``None``.
    """
    adapter, generator = trial.adapter, torch.Generator().manual_seed(seed)
    try:
        if not isinstance(adapter.inspection.sites["sar"], str):
            require_linear_heads(adapter, torch.arange(1, 6, device=adapter.device)[None])
    except dv.NotApplicableError:
        return None
    outputs = trial.head_outputs.unflatten(-1, (adapter.n_heads, -1))
    found, scale = {}, torch.ones(1, adapter.d_model).cumsum(1)  # Any state's scale will do.
    for layer, head in heads.nonzero().tolist():
        output = outputs[TASK, layer, head] - outputs[RIVAL, layer, head]
        noise = torch.randn(_NOISE_DRAWS, len(output), generator=generator)
        noise *= output.norm() / noise.norm(dim=1, keepdim=True)
        normed = through_norm(adapter, adapter.output_weights(layer)[head].cpu().float(), scale)
        effects = unembed_in_float32(normed.to(adapter.device), adapter.unembedding, None).cpu()
        logits = torch.cat([output[None], noise]) @ (effects - effects.mean(1, keepdim=True))
        values, tokens = logits[0].topk(min(_MOST_TOKENS, logits.shape[1]))
        promoted = tokens[values > logits[1:].max()].tolist()
        found[layer, head] = [adapter.tokenizer.decode([token]) for token in promoted]
    return found


def _places(trial: Trial) -> list[tuple[str, int | None]]:
    """Each of the prefix's tokens' place, and its demonstration's number if it is part of one."""
    encoder, shots = trial.encoders[TASK], trial.shots[TASK]
    start, ends = (
        encoder.shown(shots)[0],
        [len(encoder.shown(shots[: n + 1])[1]) for n in range(len(shots))],
    )
    places: list[tuple[str, int | None]] = [
        (role, bisect_right(ends[:-1], index) if shots else None)
        for index, (role, _) in enumerate(encoder.roles(shots))
    ]
    places[:start] = [("opening", None)] * start
    if encoder.template.instruction:  # Its tokens are those that change when it does.
        templates = [replace(encoder.template, instruction=text) for text in "az"]
        versions = [
            one.prompt("a", shots) for one in (encoder, *map(trial.adapter.encoder, templates))
        ]
        part = changed_part(versions)
        places[part.start : part.stop] = [("instruction", None)] * len(part)
    return places


def _summed(weights: Tensor, groups: Tensor, count: int) -> Float[Tensor, "layer head group"]:
    return torch.zeros(*weights.shape[:2], count).index_add(2, groups, weights)


def _pieces(tokenizer: Any, tokens: Tokens) -> tuple[list[str], list[int]]:
    """The prompt's text in pieces that hold whole characters, and each token's piece."""

    def decode(part: Sequence[int]) -> str:
        return tokenizer.decode(part, clean_up_tokenization_spaces=False)

    texts, owners, previous, start = list[str](), [], 0, 0
    for stop in range(1, len(tokens) + 1):
        owners.append(len(texts))
        # Some tokenizers drop a text's first space, so each piece is decoded after the last.
        text = decode(tokens[previous:stop])[len(decode(tokens[previous:start])) :]
        if text[-1:] != "\ufffd" or stop in (len(tokens), start + _LONGEST_PIECE):
            texts.append(text)
            previous, start = start, stop
    return texts, owners
