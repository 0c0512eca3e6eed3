"""What each demonstration does for each row's answer."""

from itertools import chain
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

import dyvec_tl as dv
from dyvec_tl.engine.backend import answer_nodes
from dyvec_tl.engine.core import Engine
from dyvec_tl.engine.scoring import scored_tokens
from dyvec_tl.prompts import Encoder, shared_start
from dyvec_tl.prompts.template import as_template
from interp.analyses import arms

_ROWS_AT_ONCE = 4


@torch.no_grad()
def influence(
    model: Any,
    shots: arms.Rows,
    rows: arms.TestRows,
    *,
    template: dv.Template | None = None,
    tokenizer: Any = None,
) -> pd.DataFrame:
    """Delete each demonstration in turn, and run ICL again.

    The table has a line for each ``row`` and each ``demonstration``, both counted from 0. Its
    ``effect`` is the log-probability, in nats, that the right answer loses when that demonstration
    is deleted. A demonstration that misleads the model has a negative effect.

    Args:
        shots: The demonstrations, in the prompt's order.
    """
    adapter, shots = dv.adapt(model, tokenizer), dv.Shots(shots)
    icl = dv.Prompted(as_template(template), shots.labels, tuple(shots))
    rows = dv.Shots(arms.examples(rows, icl), shots.labels)
    if not shots:
        raise ValueError("There are no demonstrations to delete.")

    encoder, shown = adapter.encoder(template), list(shots)
    prompts = [shown, *([*shown[:n], *shown[n + 1 :]] for n in range(len(shown)))]
    # A hook may take a prompt's last token for the query's, so under one each row runs by itself.
    size = 1 if adapter.user_hooks() else _ROWS_AT_ONCE
    groups = (rows[start : start + size] for start in range(0, len(rows), size))
    log_probs = torch.cat([_log_probs(adapter, encoder, prompts, group) for group in groups], 1)
    effects = log_probs[0] - log_probs[1:]
    places = pd.MultiIndex.from_product(map(range, effects.T.shape), names=["row", "demonstration"])
    return pd.DataFrame({"effect": effects.T.flatten().tolist()}, places).reset_index()


def _log_probs(
    adapter: dv.Adapter, encoder: Encoder, prompts: list[list[dv.Example]], rows: dv.Shots
) -> Float[Tensor, "prompt row"]:
    """The rows run as continuations of each prompt, so that its demonstrations run only once."""
    answers, prefixes, paths = scored_tokens(encoder, rows, whole_answers=True), [], []
    pairs = list(zip(rows, answers, strict=True))
    for shown in prompts:
        own = [encoder.prompt(row.input, shown, len(answer) - 1) for row, answer in pairs]
        prefixes.append(prefix := shared_start(own))
        paths.append([one[len(prefix) :] + x for one, x in zip(own, answers, strict=True)])
    engine = Engine(adapter, prefixes, max(len(path) for own in paths for path in own) - 1)

    def work(batch: list[int]) -> Tensor:
        along = [answer_nodes(n, path) for n, one in enumerate(batch) for path in paths[one]]
        backend, scored = engine.prepare(batch, chain(*along)), answers * len(batch)
        ends = [x for nodes, own in zip(along, scored, strict=True) for x in nodes[-len(own) :]]
        (logits,) = backend.predict().logits_at([backend.nodes[node] for node in ends])
        found = logits.log_softmax(-1)[[*range(len(ends))], list(chain(*scored))].cpu()
        return torch.stack([x.sum() for x in found.split(list(map(len, scored)))]).view(
            len(batch), -1
        )

    return torch.stack(engine.map(work, sum(map(len, paths[0])), "Deleting demonstrations"))
