"""Task Vector (Hendel et al., 2023)."""

from typing import Any

import torch

from dyvec_tl.baselines.layers import at_best_layer
from dyvec_tl.engine.store import StoreOption
from dyvec_tl.methods.by_hand import intervention
from dyvec_tl.methods.intervention import Intervention
from dyvec_tl.methods.latents import extract_latents, leave_one_out, mean_latents, rotations
from dyvec_tl.models import Model, adapt
from dyvec_tl.prompts import Template
from dyvec_tl.tasks.examples import Pairs, Shots


def task_vector(
    model: Model,
    shots: Pairs,
    *,
    eqr: bool = False,
    template: Template | None = None,
    store: StoreOption = True,
    tokenizer: Any = None,
) -> Intervention:
    """Overwrite one block's last-token output with its value after the demonstrations.

    That is the mean over the last two shots as dummy queries or, with ``eqr``, over them all
    (Table 6). No shot helps to choose the layer with a latent for which it was the query: late
    layers would win by holding its answer.
    """
    adapter, shots = adapt(model, tokenizer), Shots(shots)
    prompts = rotations(shots) if eqr else rotations(shots)[-2:]
    latents = extract_latents(
        adapter, shots, "block", template=template, prompts=prompts, store=store
    )
    vector = mean_latents(latents)
    not_queries = vector.expand(len(shots) - len(latents), -1, -1)
    everywhere = intervention(
        adapter, "block", None, vector, alpha=0, template=template, shots=shots
    )
    return at_best_layer(
        adapter, everywhere, shots, torch.cat([not_queries, leave_one_out(latents)])
    )
