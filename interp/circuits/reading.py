"""Where each head looks in a few real prompts. This describes the heads, and tests nothing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

import dyvec_tl as dv
from dyvec_tl.progress import track
from dyvec_tl.prompts import Tokens
from interp.analyses.influence import influence

PLACES = ("input", "answer", "format", "opening", "query")

_ROWS, _WRONG_ROWS = 6, 2
_LONGEST_PIECE = 16  # In tokens. A text may hold the replacement character itself.


class Prompt(NamedTuple):
    """One test row under plain ICL, cut into pieces of text that are each a token or a few.

    Attributes:
        pieces: Each one's text, its place among ``PLACES``, and its demonstration's number.
        effects: The log-probability that the right answer loses without each demonstration.
    """

    row: dv.Example
    prediction: str
    is_right: bool
    pieces: list[tuple[str, int, int | None]]
    attention: Float[Tensor, "layer head piece"]
    effects: list[float]


class Reading(NamedTuple):
    prompts: list[Prompt]
    shares: Float[Tensor, "row layer head place"]


@torch.no_grad()
def read_prompts(
    adapter: dv.Adapter, shots: dv.Shots, icl: dv.Evaluation, template: dv.Template
) -> Reading:
    """Read a few of the rows that ICL got right, and a few that it got wrong."""
    right, wrong = ([n for n, x in enumerate(icl.correct) if x == wanted] for wanted in (1, 0))
    numbers = right[: _ROWS - min(len(wrong), _WRONG_ROWS)]
    rows = [icl.rows[n] for n in (numbers + wrong)[:_ROWS]]
    # The evaluation stopped decoding each answer as soon as it was wrong.
    whole = dv.evaluate(adapter, dv.Prompted(template, None, tuple(shots)), rows)
    effects = influence(adapter, shots, rows, template=template).groupby("row")["effect"].agg(list)
    encoder, prompts, shares = adapter.encoder(template), [], []
    start, roles = encoder.shown(shots)[0], encoder.roles(shots)
    roles[:start] = [("opening", None)] * start
    for number, row in enumerate(track(rows, "Reading attention")):
        tokens = encoder.prompt(row.input, shots)
        own = (roles + [("query", None)] * len(tokens))[: len(tokens)]
        places = torch.tensor([PLACES.index(role) for role, _ in own])
        patterns = adapter.attention_patterns(torch.tensor([tokens], device=adapter.device), 1)
        weights = patterns[:, 0, :, 0].cpu()
        shares.append(_summed(weights, places, len(PLACES)))
        texts, owners = _pieces(encoder.tokenizer, tokens)
        last_tokens = dict(zip(owners, own, strict=True)).values()
        pairs = zip(texts, last_tokens, strict=True)
        pieces = [(text, PLACES.index(role), shot) for text, (role, shot) in pairs]
        attention = _summed(weights, torch.tensor(owners), len(pieces))
        answer = whole.predictions[number], whole.correct[number]
        prompts.append(Prompt(row, *answer, pieces, attention, effects[number]))
    return Reading(prompts, torch.stack(shares))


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
