"""Whether in-context learning needs a vector's positions (Yin and Steinhardt, 2025)."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
import torch

import dyvec_tl as dv
from dyvec_tl.checks import check_count
from interp.analyses import arms, sources
from interp.analyses.positions import (
    Map,
    check,
    is_whole_layers,
    mask_of,
    shuffled_within_layers,
    sites_of,
)


@torch.no_grad()
def necessity(
    model: Any,
    vector: dv.Intervention,
    rows: arms.Rows,
    reference: Iterable[dv.Task] | None = None,
    *,
    draws: int = 5,
    seed: int = 0,
    tokenizer: Any = None,
) -> pd.DataFrame:
    """Few-shot accuracy when the last token's activations are set to their mean over other tasks.

    The arms ablate nothing (``"intact"``), the vector's positions (``"chosen"``), and its map
    shuffled within each layer (``"shuffled"``). That can't move a map of whole layers, which also
    gets ``"other-layers"``. A soft gate ablates in part. ``difference`` is from ``"chosen"``.

    Args:
        reference: The tasks to take the mean over. The default is the demo tasks. The vector's own
            is left out, since its mean is the vector's latents.
        draws: How many shuffled maps to average.
    """
    check_count("draws", draws, 2)
    adapter, rows = dv.adapt(model, tokenizer), arms.examples(rows)
    check(vector, adapter)
    if not vector.shots:
        raise ValueError("Necessity needs few-shot prompts; give dv.intervention its shots=.")
    tasks = sources.other_tasks(reference, [*vector.shots, *rows], "reference")
    each = [sources.read(adapter, vector, sources.shots_like(vector, task, seed)) for task in tasks]
    masks = {site: mask_of(vector.at(site)) for site in sites_of(vector)}
    means = {site: torch.stack([latents[site] for latents in each]).mean(0) for site in masks}
    steer: Any = "all" if any(edit.steer == "all" for edit in vector.edits) else "prompt"
    generator = torch.Generator().manual_seed(seed)

    def ablating(chosen: Mapping[str, Map]) -> dv.Prompted:
        edits = [dv.Edit(site, mask, means[site], 0, 1, steer) for site, mask in chosen.items()]
        return arms.few_shot(vector, vector.with_edits(edits))

    def shuffled() -> dict[str, Map]:
        return {site: shuffled_within_layers(mask, generator) for site, mask in masks.items()}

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
    return arms.arm_table(arms.score(adapter, methods, rows), dict.fromkeys(methods, "chosen"))
