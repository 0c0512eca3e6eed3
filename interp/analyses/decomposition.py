"""How much of in-context learning is a vector, and how much has to read the demonstrations."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import pandas as pd
import torch

import dyvec_tl as dv
from interp.analyses import arms

_SHARES = (0, 0.025, 0.05, 0.1, 0.2, 0.4, 1)


@torch.no_grad()
def decompose(
    model: Any,
    readers: dv.SharedMap,
    shots: arms.Rows,
    rows: arms.Rows,
    sizes: Iterable[int] | None = None,
    *,
    template: dv.Template | None = None,
    metric: arms.Metric = "accuracy",
    tokenizer: Any = None,
) -> pd.DataFrame:
    """The accuracy of masked ICL when only the map's first ``size`` heads read the demonstrations.

    There is a row for each ``size`` and each ``rest``. With ``rest="mean"``, size 0 is what the
    demonstrations' mean effect does alone, and a learned constant may do better. With all the
    heads, both are ICL. ``difference`` is the accuracy minus ICL's.

    Args:
        readers: A map of reading heads, whose ``probs`` rank all the heads.
        sizes: The default runs from no head to all of them, mostly by doublings.
        template: The default is the one that the map was learned with.
        metric: What the ``value`` columns measure: any ``score`` of ``dv.evaluate``.
    """
    if not isinstance(readers, dv.SharedMap) or readers.kind != "readers":
        raise ValueError(
            "decompose needs a map of reading heads, as load_map(kind='readers') gives."
        )
    adapter, rows, total = dv.adapt(model, tokenizer), arms.examples(rows), readers.mask.numel()
    given = [int(share * total) for share in _SHARES] if sizes is None else list(sizes)
    if not given or not all(isinstance(size, Integral) and 0 <= size <= total for size in given):
        raise ValueError(f"sizes={sizes!r:.60} must list whole numbers from 0 to {total}.")
    shots, cut = dv.Shots(shots), dict[Any, list[Any]]()
    for rest in ("hidden", "mean"):
        method = readers.masked_icl(adapter, shots, rest=rest, template=template)
        for size in sorted(set(map(int, given))):
            cut[size, rest] = [method.replace(mask=readers.top(size).mask)]
    lines = {"icl": [arms.few_shot(method)], "zero_shot": [arms.zero_shot(method)]}
    results = arms.score(adapter, {**cut, **lines}, rows, metric)
    levels = {f"{name}_accuracy": results[name][0].accuracy for name in lines}
    levels |= {f"{name}_value": results[name][0].score for name in lines}
    return pd.DataFrame(
        {"size": size, "rest": rest}
        | arms.accuracy(results[size, rest]).columns("accuracy", "")
        | arms.difference(results[size, rest], results["icl"][0]).columns("difference")
        | arms.values(results[size, rest], results["icl"][0])
        | levels
        for size, rest in cut
    )
