"""Whether the latents carry the task: the gates stay as they are, and the latents change."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import pandas as pd
import torch

import dyvec_tl as dv
from dyvec_tl.checks import check_count
from interp.analyses import arms, sources
from interp.analyses.positions import as_vector

_READ_ARMS = ("other-task", "zero-shot", "shuffled-labels")


@torch.no_grad()
def controls(
    model: Any,
    vector: dv.Intervention,
    rows: arms.TestRows,
    others: Iterable[dv.Task] | None = None,
    *,
    draws: int = 5,
    seed: int = 0,
    metric: arms.Metric = "accuracy",
    tokenizer: Any = None,
) -> pd.DataFrame:
    """Test whether the latents carry the task: keep the gates, and inject other latents.

    The arms are ``"own"``, ``"other-task"``, ``"noise"`` (as long as each position's latent),
    ``"zero-shot"`` (read from the shots' inputs alone), ``"shuffled-labels"`` (from the shots, with
    their outputs dealt out once at random) and ``"unsteered"``. Without shots, the two that need
    them are left out.

    ``difference`` is from the arm in ``against``. That is ``"own"``, unless the vector's latents
    aren't its shots' mean activations, as in a Function Vector or a sum. Then the arms that are
    read from prompts are set against ``"reread"``: the shots' latents, read in the same way.

    Args:
        others: The tasks for ``"other-task"``, which is their mean. The default is the demo tasks.
        draws: How many draws of noise to average.
        metric: What the ``value`` columns measure: any ``score`` of ``dv.evaluate``.
    """
    check_count("draws", draws, 2)
    adapter = dv.adapt(model, tokenizer)
    vector = as_vector(vector, adapter)
    rows = arms.examples(rows, vector)
    tasks = sources.other_tasks(others, [*vector.shots, *rows], "others")
    control = partial(sources.control, adapter, vector, seed=seed)
    generator = torch.Generator().manual_seed(seed)
    methods: dict[str, list[Any]] = {"own": [vector], **sources.reread(adapter, vector)}
    methods["other-task"] = [control("other-task", other=task) for task in tasks]
    methods["noise"] = [sources.with_noise(vector, generator) for _ in range(draws)]
    if len(vector.shots) > 1:
        methods |= {source: [control(source)] for source in ("zero-shot", "shuffled-labels")}
    methods["unsteered"] = [arms.zero_shot(vector)]

    against, coverings = dict.fromkeys(methods, "own"), {"other-task": arms.Covering.THESE_DRAWS}
    if "reread" in methods:  # Then the vector's own latents may be no more than a draw of noise.
        against |= dict.fromkeys(_READ_ARMS, "reread")
        coverings["noise"] = arms.Covering.ONE_MORE_DRAW
    return arms.arm_table(arms.score(adapter, methods, rows, metric), against, coverings)
