"""What kind of head each one is: its induction score and its indirect effect."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

import dyvec_tl as dv
from dyvec_tl.methods.latents import mean_latents
from dyvec_tl.methods.steering import swap_or_itself
from dyvec_tl.models.heads import Heads, as_mask, head_name
from interp.analyses import arms
from interp.analyses.positions import (
    Map,
    Mapped,
    shuffled_within_layers,
    sites_of,
    strongest_columns,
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
        | arms.mean(induction[None, :, layer, head], (0.0, 1.0)).columns("induction")
        | arms.mean(indirect[None, :, layer, head], (-1.0, 1.0)).columns("indirect_effect")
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
    """Whether a circuit's heads are induction heads, or the heads of a vector.

    There is a row for each ``kind`` of head, with how many ``heads`` are of that kind, and how many
    of those are ``shared`` with ``readers``. ``chance`` and ``p_value`` come from shuffling
    ``readers`` within each layer. ``share_of_map`` is how much of ``readers`` is shared.

    Args:
        readers: A circuit, a swap, or heads by name.
        vector: A vector at the ``"aha"`` site, or more heads, to compare with as well. A dense
            vector's heads are the tenth with the largest effects.
    """
    adapter, generator = dv.adapt(model, tokenizer), torch.Generator().manual_seed(seed)
    for given in map(swap_or_itself, (readers, vector)):
        if isinstance(given, Mapped):
            given.check(adapter)
    shape = adapter.n_layers, adapter.n_heads
    own = head_mask(readers, shape)
    kinds = {} if vector is None else {"vector heads": head_mask(vector, shape)}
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


def has_heads(vector: Mapped) -> bool:
    return "aha" in sites_of(vector) or _listed_heads(vector) is not None


def head_mask(given: Mapped | Heads, shape: tuple[int, int]) -> Map:
    """1 for each head that is listed, or is among the ``heads`` of a circuit, a swap or a vector.

    A dense vector edits every head, so its heads are those of largest effect.
    """
    heads: Any = swap_or_itself(given)
    if isinstance(vector := heads, Mapped):
        if not has_heads(vector):
            raise ValueError("The vector chooses no heads, as one at 'aha' does.")
        if (own := (vector.fingerprint.n_layers, vector.fingerprint.n_heads)) != tuple(shape):
            raise ValueError(f"The heads are from a model with {own} of them, not {tuple(shape)}.")
        strongest = strongest_columns(vector)
        if strongest is not None and strongest.shape == own:
            return strongest
        heads = _listed_heads(vector) or vector.heads
    return (as_mask(heads, *shape) > 0).float()


def _listed_heads(vector: Mapped) -> list[tuple[int, int]] | None:
    """A Function Vector's, which it reads and doesn't edit. MTV's setting is only a count."""
    listed = vector.settings.get("heads") if isinstance(vector, dv.Intervention) else None
    return list(map(tuple, listed)) if isinstance(listed, Sequence) else None
