"""What a stronger or a weaker vector gains on its task, and costs on ordinary text."""

import warnings
from collections.abc import Iterable
from importlib.resources import files
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

import dyvec_tl as dv
from dyvec_tl.evaluation.rows import listed
from interp.analyses import arms
from interp.analyses.positions import as_vector

_PROSE = dv.Template("{input} {output}")


@torch.no_grad()
def strength_sweep(
    model: Any,
    vector: dv.Intervention,
    rows: arms.TestRows,
    strengths: Iterable[float] = (0, 0.25, 0.5, 1, 1.5, 2, 3),
    *,
    texts: Iterable[str] | None = None,
    metric: arms.Metric = "accuracy",
    tokenizer: Any = None,
) -> pd.DataFrame:
    """The accuracy of ``strength * vector``, and its ``harm`` to ordinary text.

    Each text is cut at its middle word, and the vector edits the last token before the cut.
    ``text_loss`` is the cross-entropy of the next word's start, in nats, and ``harm`` is its rise
    over the unsteered model's.

    ``difference`` and ``value_difference`` are from strength 1 if that is tried, or else from the
    first strength.

    Args:
        rows: Test rows, or contrastive pairs as for ``dv.contrast``. For pairs, ``accuracy`` is the
            share whose positive completion is the likelier, and ``value`` is by how many nats.
        strengths: The multiples of the vector to try.
        texts: The default is 40 model-written English sentences.
        metric: What the ``value`` columns measure: any ``score`` of ``dv.evaluate``.
    """
    adapter, strengths = dv.adapt(model, tokenizer), list(strengths)
    vector = as_vector(vector, adapter)
    rows = _listed(arms.examples(rows, vector) if isinstance(rows, dv.Task) else rows)
    if not strengths:
        raise ValueError("strengths must list at least one number.")
    scaled = {strength: [strength * vector] for strength in strengths}
    unsteered, *steered = _text_losses(adapter, [one for (one,) in scaled.values()], texts)
    results = _scored(adapter, scaled, rows, metric)
    (usual,) = results.get(1, results[strengths[0]])
    return pd.DataFrame(
        {"strength": float(strength)}
        | arms.accuracy(results[strength]).columns("accuracy", "")
        | {"text_loss": float(losses.mean())}
        | (arms.mean((losses - unsteered)[None]) if strength else arms.NONE).columns("harm")
        | arms.difference(results[strength], usual).columns("difference")
        | arms.values(results[strength], usual)
        for strength, losses in zip(scaled, steered, strict=True)
    )


@torch.no_grad()
def choose_strength(
    model: Any,
    vector: dv.Intervention,
    rows: arms.TestRows | None = None,
    strengths: Iterable[float] = (0.5, 0.75, 1, 1.25, 1.5, 2, 3),
    *,
    metric: arms.Metric = "log-prob",
    tokenizer: Any = None,
) -> dv.Intervention:
    """Return the multiple of the vector that scores best on ``rows``.

    The chosen number is in the result's ``settings["strength"]``.

    Args:
        rows: Training rows or contrastive pairs, and never test rows. A task gives its training
            rows. The default is the shots.
        strengths: The multiples to try.
        metric: Any ``score`` of ``dv.evaluate``. A tie goes to the strength that is nearest to 1.
    """
    adapter, strengths = dv.adapt(model, tokenizer), sorted(strengths, key=lambda x: abs(x - 1))
    vector = as_vector(vector, adapter)
    rows = rows.train if isinstance(rows, dv.Task) else rows
    if not strengths:
        raise ValueError("strengths must list at least one number.")
    scaled = {strength: [strength * vector] for strength in strengths}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\d+ of \d+ test inputs")  # They aren't test rows.
        given = arms.rows_or_shots(vector, None) if rows is None else _listed(rows)
        results = _scored(adapter, scaled, given, metric)
    best = max(strengths, key=lambda x: arms.sign_of(metric) * results[x][0].score)
    seen = vector.origin.having_seen(row[0] for row in given)
    context = vector.template, vector.shots, vector.fingerprint
    settings = {**vector.settings, "strength": best}
    return dv.Intervention(scaled[best][0].edits, *context, settings, seen)


def _listed(rows: arms.Rows) -> list[Any]:
    """The rows as triples if they are contrastive pairs, and otherwise as examples."""
    given = list(rows)
    if given and all(len(row) == 3 for row in given):
        return given
    found = arms.examples(given)
    triples = [(*row, getattr(row.output, "negative", None)) for row in found]
    return triples if all(negative for *_, negative in triples) else found


def _scored(
    adapter: dv.Adapter, scaled: dict[float, list[Any]], rows: list[Any], metric: arms.Metric
) -> dict[float, list[dv.Evaluation]]:
    if len(rows[0]) == 2:
        return arms.score(adapter, scaled, rows, metric)
    vectors, positives = [one for (one,) in scaled.values()], [dv.Example(*r[:2]) for r in rows]
    listed(positives, vectors[:1])
    both = [(row[0], one) for row in rows for one in row[1:]]
    losses = dv.Scorer(adapter, both, whole_answers=True)(vectors).unflatten(1, (-1, 2))
    results = {}
    for strength, gaps in zip(scaled, losses.diff()[..., 0].tolist(), strict=True):
        chosen = [row[1 if gap > 0 else 2] for row, gap in zip(rows, gaps, strict=True)]
        results[strength] = [dv.Evaluation(positives, chosen, None, scores={"preference": gaps})]
    return results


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
    return dv.Scorer(adapter, list(dict.fromkeys(cuts)), template=_PROSE)([None, *vectors])
