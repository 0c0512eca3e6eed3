"""What a stronger or a weaker vector gains on its task, and costs on ordinary text."""

from collections.abc import Iterable
from importlib.resources import files
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

import dyvec_tl as dv
from interp.analyses import arms
from interp.analyses.positions import check

_PROSE = dv.Template("{input} {output}")


@torch.no_grad()
def strength_sweep(
    model: Any,
    vector: dv.Intervention,
    rows: arms.Rows,
    strengths: Iterable[float] = (0, 0.25, 0.5, 1, 1.5, 2, 3),
    *,
    texts: Iterable[str] | None = None,
    tokenizer: Any = None,
) -> pd.DataFrame:
    """The accuracy of ``strength * vector``, and its ``harm`` to ordinary text.

    Each text is cut at its middle word, and the vector edits the last token before the cut.
    ``text_loss`` is the cross-entropy of the next word's start, in nats, and ``harm`` is its rise
    over the unsteered model's.

    Args:
        texts: The default is 40 model-written English sentences.
    """
    adapter, rows, strengths = dv.adapt(model, tokenizer), arms.examples(rows), list(strengths)
    check(vector, adapter)
    if not strengths:
        raise ValueError("strengths must list at least one number.")
    scaled = {strength: [strength * vector] for strength in strengths}
    unsteered, *steered = _text_losses(adapter, [one for (one,) in scaled.values()], texts)
    results = arms.score(adapter, scaled, rows)
    return pd.DataFrame(
        {"strength": float(strength)}
        | arms.accuracy(results[strength]).columns("accuracy", "")
        | {"text_loss": float(losses.mean())}
        | arms.mean((losses - unsteered)[None]).columns("harm")
        for strength, losses in zip(scaled, steered, strict=True)
    )


def _text_losses(
    adapter: dv.Adapter, vectors: list[dv.Intervention], texts: Iterable[str] | None
) -> Float[Tensor, "vector text"]:
    """The unsteered model's come first."""
    if texts is None:
        lines = (files("interp.analyses") / "ordinary.txt").read_text("utf-8").splitlines()
        texts = [line for line in lines if not line.startswith("#")]
    split = [text.split() for text in ([texts] if isinstance(texts, str) else texts)]
    if not split or min(map(len, split)) < 2:
        raise ValueError("texts must list one or more texts, each of at least two words.")
    cuts = [(" ".join(words[: len(words) // 2]), words[len(words) // 2]) for words in split]
    return dv.Scorer(adapter, cuts, template=_PROSE)([None, *vectors])
