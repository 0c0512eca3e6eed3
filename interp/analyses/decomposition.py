"""How much of in-context learning is a vector, and how much has to read the demonstrations."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, get_args

import pandas as pd
import torch

import dyvec_tl as dv
from dyvec_tl.methods.masked import Rest
from dyvec_tl.models.heads import Heads, head_pairs
from interp.analyses import arms
from interp.analyses.positions import Mapped, own_order

_SHARES = (0, 0.025, 0.05, 0.1, 0.2, 0.4, 1)


@torch.no_grad()
def decompose(
    model: Any,
    readers: dv.SharedMap | dv.MaskedICL | Heads,
    shots: arms.Rows,
    rows: arms.Rows,
    sizes: Iterable[int] | None = None,
    *,
    template: dv.Template | None = None,
    metric: arms.Metric = "accuracy",
    tokenizer: Any = None,
) -> pd.DataFrame:
    """The accuracy of masked ICL when only the first ``size`` heads read the demonstrations.

    There is a row for each ``size`` and each ``rest``. With ``rest="mean"``, size 0 is what the
    demonstrations' mean effect does alone, and a learned constant may do better. With all the
    heads, both are ICL. ``difference`` is the accuracy minus ICL's.

    Args:
        readers: A circuit or a map of reading heads, which rank all the heads, or your own heads,
            best first. Heads that aren't listed follow in a random order.
        sizes: The default runs from no head to all of them, mostly by doublings.
        template: The default is the one that the circuit or the map was found with.
        metric: Any other ``score`` of ``dv.evaluate``, to add ``value`` columns for.
    """
    adapter, rows, shots = dv.adapt(model, tokenizer), arms.examples(rows), dv.Shots(shots)
    order, own_size = _ranking(adapter, readers)
    total, cut = len(order), dict[Any, list[Any]]()
    given = [own_size, *(int(share * total) for share in _SHARES)] if sizes is None else list(sizes)
    if not given or not all(isinstance(size, Integral) and 0 <= size <= total for size in given):
        raise ValueError(f"sizes={sizes!r:.60} must list whole numbers from 0 to {total}.")
    template = template or getattr(readers, "template", None)
    for rest in get_args(Rest):
        if isinstance(readers, dv.SharedMap):
            method = readers.masked_icl(adapter, shots, rest=rest, template=template)
        else:
            method = dv.masked_icl(adapter, shots, [], rest=rest, template=template)
        for size in sorted(set(map(int, given))):
            cut[size, rest] = [method.replace(mask=order[:size])]
    lines = {"icl": [arms.few_shot(method)], "zero_shot": [arms.zero_shot(method)]}
    results = arms.score(adapter, {**cut, **lines}, rows, metric)
    table = pd.DataFrame(
        {"size": size, "rest": rest}
        | arms.accuracy(results[size, rest]).columns("accuracy", "")
        | arms.difference(results[size, rest], results["icl"][0]).columns("difference")
        | {f"{name}_accuracy": results[name][0].accuracy for name in lines}
        for size, rest in cut
    )
    if metric == "accuracy":
        return table
    values = pd.DataFrame(arms.values(results[arm], results["icl"][0]) for arm in cut)
    return table.join(values).assign(**{f"{name}_value": results[name][0].score for name in lines})


def _ranking(adapter: dv.Adapter, readers: Any) -> tuple[list[tuple[int, int]], int]:
    """Every head, best first, and how many of them are the readers' own."""
    shape, generator = (adapter.n_layers, adapter.n_heads), torch.Generator().manual_seed(0)
    if isinstance(readers, dv.Intervention) or getattr(readers, "kind", None) == "vector":
        raise ValueError("decompose needs a circuit, heads by name, or a map of reading heads.")
    if isinstance(readers, Mapped):
        readers.check(adapter)
        order = [divmod(n, shape[1]) for n in own_order(readers, generator).tolist()]
        return order, int(readers.mask.count_nonzero())
    own, drawn = (
        head_pairs(readers, *shape),
        torch.randperm(shape[0] * shape[1], generator=generator),
    )
    return list(dict.fromkeys([*own, *(divmod(n, shape[1]) for n in drawn.tolist())])), len(own)
