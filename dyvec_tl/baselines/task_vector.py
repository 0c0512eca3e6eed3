"""Task Vector (Hendel et al., 2023)."""

from typing import Any

from dyvec_tl.baselines.layers import at_best_layer
from dyvec_tl.engine.extraction import extract_latents, leave_one_out
from dyvec_tl.engine.store import StoreOption
from dyvec_tl.models import Model, adapt
from dyvec_tl.prompts import Template, rotations
from dyvec_tl.tasks.examples import Pairs, Shots
from dyvec_tl.vector.intervention import Intervention, intervention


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

    The last shot is the dummy query or, with ``eqr``, every shot is in turn (Table 6). No shot
    helps to choose the layer with a latent for which it was the query: late layers would win by
    holding its answer.
    """
    adapter, shots = adapt(model, tokenizer), Shots(shots)
    prompts = rotations(shots) if eqr else rotations(shots)[-1:]
    latents = extract_latents(
        adapter, shots, "block", template=template, prompts=prompts, store=store
    )
    if eqr:
        vector, scored_on, scored_with = latents.mean(0), shots, leave_one_out(latents)
    else:
        vector, scored_on, scored_with = latents[0], shots[:-1], latents[0]
    everywhere = intervention(
        adapter, "block", None, vector, alpha=0, template=template, shots=shots
    )
    return at_best_layer(adapter, everywhere, scored_on, scored_with)
