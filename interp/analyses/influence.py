"""What each demonstration does for each row's answer."""

from typing import Any

import pandas as pd
import torch

import dyvec_tl as dv
from dyvec_tl.progress import track
from interp.analyses import arms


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
    icl = dv.Prompted(template or dv.Template(), shots.labels, tuple(shots))
    rows = dv.Shots(arms.examples(rows, icl), shots.labels)
    if not shots:
        raise ValueError("There are no demonstrations to delete.")

    def losses(shown: list[dv.Example]) -> torch.Tensor:
        how: dict[str, Any] = {"template": template, "demonstrations": [shown] * len(rows)}
        return dv.Scorer(adapter, rows, whole_answers=True, **how)([None])[0].cpu()

    numbers = track(range(len(shots)), "Deleting demonstrations")
    effects = torch.stack([losses([*shots[:n], *shots[n + 1 :]]) for n in numbers])
    effects -= losses(list(shots))
    places = pd.MultiIndex.from_product(map(range, effects.T.shape), names=["row", "demonstration"])
    return pd.DataFrame({"effect": effects.T.flatten().tolist()}, places).reset_index()
