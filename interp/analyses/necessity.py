"""Whether in-context learning needs a vector's positions (Yin and Steinhardt, 2025)."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd
import torch

import dyvec_tl as dv
from dyvec_tl.checks import check_count
from interp.analyses import arms, sources
from interp.analyses.positions import (
    Map,
    as_method,
    is_whole_layers,
    mask_of,
    moved_to_unused,
    sites_of,
)

Ablating = Callable[[Mapping[str, Map]], Any]
"""From a mask for each site to few-shot ICL with those positions ablated."""


@torch.no_grad()
def necessity(
    model: Any,
    vector: arms.Steered,
    rows: arms.TestRows,
    reference: Iterable[dv.Task] | None = None,
    *,
    draws: int = 5,
    seed: int = 0,
    metric: arms.Metric = "accuracy",
    tokenizer: Any = None,
) -> pd.DataFrame:
    """Test whether in-context learning needs the vector's positions, by ablating them in ICL.

    For a vector, an ablation sets the last token's activations to their mean over other tasks. For
    a circuit or a swap, it gives those heads the rival's prompt. A soft gate ablates in part.

    The arms ablate nothing (``"intact"``), the vector's positions (``"chosen"``), as many positions
    that it doesn't use, in the nearest layers (``"shuffled"``), or every position (``"all"``). A
    mask of whole layers also gets ``"other-layers"``. ``difference`` is each arm's accuracy minus
    that of ``"chosen"``. A fall below ``"all"`` is damage and not evidence, and so is any fall on a
    task that the arm ``"no-demonstrations"`` does as well as ``"intact"``. A swap between two
    instructions has no demonstrations to leave out, and so lacks that arm.

    Args:
        reference: The tasks to take the mean over. The default is the demo tasks. The vector's own
            is left out, since its mean is the vector's latents.
        draws: How many shuffled masks to average.
        metric: What the ``value`` columns measure: any ``score`` of ``dv.evaluate``.
    """
    check_count("draws", draws, 2)
    adapter = dv.adapt(model, tokenizer)
    vector = as_method(vector, adapter)
    rows = arms.examples(rows, vector)
    if not (vector.shots or arms.is_instructed(vector)):
        raise ValueError("Necessity needs few-shot prompts; give dv.intervention its shots=.")
    masks = {site: mask_of(vector.at(site)) for site in sites_of(vector)}
    generator = torch.Generator().manual_seed(seed)
    if isinstance(vector, dv.MaskedICL):
        ablating = _swapping(vector)
    else:
        tasks = sources.other_tasks(reference, [*vector.shots, *rows], "reference")
        ablating = _setting_to_mean(adapter, vector, tasks, seed)

    def shuffled() -> dict[str, Map]:
        return {site: moved_to_unused(mask, generator) for site, mask in masks.items()}

    methods = {
        "intact": [arms.few_shot(vector)],
        "chosen": [ablating(masks)],
        "shuffled": [ablating(shuffled()) for _ in range(draws)],
    }
    if all(map(is_whole_layers, masks.values())) and adapter.n_layers > 1:
        shifts = 1 + torch.randperm(adapter.n_layers - 1, generator=generator)[:draws]
        methods["other-layers"] = [
            ablating({site: mask.roll(shift, 0) for site, mask in masks.items()})
            for shift in shifts.tolist()
        ]
    methods["all"] = [ablating({site: torch.ones_like(mask) for site, mask in masks.items()})]
    if vector.shots:
        methods["no-demonstrations"] = [arms.zero_shot(vector)]
    results, against = arms.score(adapter, methods, rows, metric), dict.fromkeys(methods, "chosen")
    coverings = dict.fromkeys(("shuffled", "other-layers"), arms.Covering.ONE_MORE_DRAW)
    return arms.arm_table(results, against, coverings)


def _swapping(swap: dv.MaskedICL) -> Ablating:
    return lambda chosen: swap.replace(mask=1 - chosen["aha"])


def _setting_to_mean(
    adapter: dv.Adapter, vector: dv.Intervention, tasks: list[dv.Task], seed: int
) -> Ablating:
    each = [sources.read(adapter, vector, sources.shots_like(vector, task, seed)) for task in tasks]
    means = {site: torch.stack([latents[site] for latents in each]).mean(0) for site in each[0]}
    steers = {edit.steer for edit in vector.edits}
    steer: Any = steers.pop() if len(steers) == 1 else "all"

    def ablating(chosen: Mapping[str, Map]) -> dv.Prompted:
        edits = [
            dv.Edit(site, mask, means[site][0], 0, 1, steer, *means[site][1:])
            for site, mask in chosen.items()
        ]
        return arms.few_shot(vector, vector.with_edits(edits))

    return ablating
