"""Task Vector (Hendel et al., 2023)."""

from dyvec_tl.answering import Prompted
from dyvec_tl.baselines.layers import at_best_layer
from dyvec_tl.extraction import extract_latents, leave_one_out
from dyvec_tl.models import Model, lens_of
from dyvec_tl.prompts import Template, rotations
from dyvec_tl.store import StoreOption
from dyvec_tl.tasks.examples import Pairs, Shots


def task_vector(
    model: Model,
    shots: Pairs,
    *,
    eqr: bool = False,
    template: Template | None = None,
    store: StoreOption = True,
) -> Prompted:
    """Overwrite one block's last-token output with its value after the demonstrations.

    The last shot is the dummy query or, with ``eqr``, every shot is in turn (Table 6). No shot
    helps to choose the layer with a latent for which it was the query: late layers would win by
    holding its answer.
    """
    lens, shots = lens_of(model), Shots(shots)
    prompts = rotations(shots) if eqr else rotations(shots)[-1:]
    latents = extract_latents(lens, shots, "block", template=template, prompts=prompts, store=store)
    if eqr:
        return at_best_layer(lens, shots, template, latents.mean(0), 0, leave_one_out(latents))
    return at_best_layer(lens, shots[:-1], template, latents[0], 0, latents[0])
