"""What kind of head each one is: its induction score and its indirect effect."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

import dyvec_tl as dv
from dyvec_tl.edits.segments import widen
from dyvec_tl.methods.latents import mean_latents
from dyvec_tl.models.heads import Heads, as_mask, head_name
from interp.analyses import arms
from interp.analyses.positions import (
    Mapped,
    common_columns,
    mask_of,
    shuffled_within_layers,
    sites_of,
)
from interp.analyses.sources import as_tasks

_LENGTH, _SEQUENCES = 50, 4
_INDUCTION = 0.2  # A head with a higher induction score counts as an induction head.
_SHUFFLES = 999


@torch.no_grad()
def head_scores(
    model: Any,
    tasks: Iterable[dv.Task],
    *,
    shots: int = 8,
    template: dv.Template | None = None,
    seed: int = 0,
    tokenizer: Any = None,
) -> pd.DataFrame:
    """Measure each head's induction score and causal indirect effect. No vector is involved.

    ``induction`` is its attention, in 50 random tokens given twice, to the token after the earlier
    occurrence (Olsson et al., 2022). Its interval is over four such sequences. ``indirect_effect``
    is the mean of ``baselines.indirect_effects`` (Todd et al., 2024). Its interval is over the
    tasks, and is NaN for one.

    Args:
        tasks: The tasks to measure the indirect effects on.
        shots: How many examples to draw from each task.
    """
    adapter, effects = dv.adapt(model, tokenizer), []
    for task in as_tasks(tasks, "tasks"):
        drawn = task.sample(min(shots, len(task.train)), seed)
        means = mean_latents(dv.extract_latents(adapter, drawn, "aha", template=template))
        found = dv.baselines.indirect_effects(adapter, drawn, means, template=template, seed=seed)
        effects.append(found.cpu())
    generator = torch.Generator().manual_seed(seed)
    induction = torch.stack([_induction(adapter, generator) for _ in range(_SEQUENCES)])
    indirect = torch.stack(effects)
    return pd.DataFrame(
        {"name": head_name(layer, head), "layer": layer, "head": head}
        | arms.mean(induction[None, :, layer, head]).columns("induction")
        | arms.mean(indirect[None, :, layer, head]).columns("indirect_effect")
        for layer in range(adapter.n_layers)
        for head in range(adapter.n_heads)
    )


@torch.no_grad()
def compare_heads(
    model: Any,
    readers: Mapped | Heads,
    vector: Mapped | Heads | None = None,
    *,
    seed: int = 0,
    tokenizer: Any = None,
) -> pd.DataFrame:
    """Whether a map's heads are induction heads, or the heads of another map.

    There is a row for each ``kind`` of head, with how many ``heads`` are of that kind, and how many
    of those are ``shared`` with ``readers``. ``chance`` and ``p_value`` come from shuffling the map
    within each layer. ``share_of_map`` is how much of ``readers`` the shared heads make up.

    Args:
        readers: A circuit, a map of heads, or heads by name.
        vector: A vector or a map at the ``"aha"`` site, to compare with as well.
    """
    adapter, generator = dv.adapt(model, tokenizer), torch.Generator().manual_seed(seed)

    def heads_of(given: Mapped | Heads) -> Tensor:
        if not isinstance(given, Mapped):
            return as_mask(given, adapter.n_layers, adapter.n_heads).float()
        if (gates := chosen_heads(given)) is None:
            raise ValueError("The vector chooses no heads, as one at 'aha' does.")
        given.check(adapter)
        return (gates >= 0.5).float()

    own, kinds = heads_of(readers), {} if vector is None else {"vector heads": heads_of(vector)}
    induction = torch.stack([_induction(adapter, generator) for _ in range(_SEQUENCES)]).mean(0)
    kinds["induction heads"] = (induction > _INDUCTION).float()
    shuffles = torch.stack([shuffled_within_layers(own, generator) for _ in range(_SHUFFLES)])
    table = []
    for kind, heads in kinds.items():
        shared, null = int((own * heads).sum()), (shuffles * heads).sum((1, 2))
        p_value = (1 + int((null >= shared).sum())) / (1 + _SHUFFLES)
        share = shared / max(1, int(own.sum()))
        table.append((kind, int(heads.sum()), shared, float(null.mean()), p_value, share))
    columns = ["kind", "heads", "shared", "chance", "p_value", "share_of_map"]
    return pd.DataFrame(table, columns=columns)


def _induction(adapter: dv.Adapter, generator: torch.Generator) -> Float[Tensor, "layer head"]:
    tokenizer = adapter.tokenizer
    order = torch.randperm(min(len(tokenizer), adapter.d_vocab), generator=generator)
    ordinary = order[~torch.isin(order, torch.tensor(tokenizer.all_special_ids))]
    once = ordinary[: min(_LENGTH, (adapter.context - 1) // 2)].tolist()
    start = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    tokens = torch.tensor([start + once + once], device=adapter.device)
    patterns = adapter.attention_patterns(tokens)[:, 0].cpu()
    repeats = torch.arange(len(start) + len(once), tokens.shape[1])
    return patterns[:, :, repeats, repeats - len(once) + 1].mean(-1)


def chosen_heads(vector: Mapped) -> Float[Tensor, "layer head"] | None:
    """Each head's mean gate, or a Function Vector's heads. ``None`` if it chooses no heads."""
    heads = torch.zeros(vector.fingerprint.n_layers, vector.fingerprint.n_heads)
    listed = vector.settings.get("heads") if isinstance(vector, dv.Intervention) else None
    if isinstance(listed, Sequence):  # MTV's is a count, and its heads are in its mask.
        for layer, head in listed:
            heads[layer, head] = 1
        return heads
    if "aha" not in sites_of(vector):
        return None
    mask = mask_of(vector.at("aha") if isinstance(vector, dv.Intervention) else vector)
    return widen(mask, common_columns(mask, heads)).view(*heads.shape, -1).mean(-1)
