"""Interventions that need no search, and giving each row of a batch its own."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.edits.applying import applying
from dyvec_tl.edits.calls import Positions
from dyvec_tl.edits.edit import Edit, Scalar, check_values
from dyvec_tl.edits.parts import Steer
from dyvec_tl.engine.store import StoreOption
from dyvec_tl.methods.intervention import Intervention
from dyvec_tl.methods.latents import Extractor
from dyvec_tl.methods.origin import Origin
from dyvec_tl.models import Model, adapt
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.models.heads import Heads, as_mask
from dyvec_tl.models.sites import Site
from dyvec_tl.prompts import Encoder, Template, Tokens, as_template, shared_start
from dyvec_tl.tasks.examples import Pairs, Shots, as_triples


def intervention(
    model: Model,
    site: Site = "sar",
    mask: Float[Tensor, "layer segment"] | Heads | None = None,
    latents: Float[Tensor, "layer d"] | None = None,
    alpha: Scalar = 0,
    beta: Scalar = 1,
    *,
    steer: Steer = "prompt",
    answer_latents: Float[Tensor, "layer d"] | None = None,
    template: Template | None = None,
    labels: Sequence[str] | None = None,
    shots: Pairs = (),
    tokenizer: Any = None,
) -> Intervention:
    """Make an intervention of one edit by hand. Under ``apply``, gradients reach its tensors.

    Args:
        mask: Gates between 0 and 1 or, at ``"aha"``, heads such as ``["L5H1"]``. The default is
            every layer, whole.
        latents: The default is zeros, which with ``alpha=0`` ablates the mask's positions.
        alpha: The weight of the original activation. 0 replaces it, and 1 keeps it.
        beta: The weight of the latents.
        steer: ``"prompt"`` edits the prompt's last token, ``"answer"`` the generated tokens, and
            ``"all"`` both.
        answer_latents: What to inject at generated tokens. It turns ``"prompt"`` into ``"all"``.
        labels: Makes it a classifier, for ``predict`` and ``evaluate``.
        shots: The examples that it stands for, which ``compare`` fits its baselines on.
    """
    adapter = adapt(model, tokenizer)
    shape = adapter.n_layers, adapter.width(site)
    mask = (
        torch.ones(shape[0], 1) if mask is None else as_mask(mask, shape[0], adapter.n_heads, site)
    )
    latents = torch.zeros(shape) if latents is None else torch.as_tensor(latents)
    check_values(mask, latents, answer_latents)
    # A float32 tensor stays the same object, so an optimiser's steps on it are followed.
    mask, latents = (part if part.requires_grad else part.float() for part in (mask, latents))
    steer = "all" if answer_latents is not None and steer == "prompt" else steer
    edit = Edit(site, mask, latents, alpha, beta, steer, answer_latents)
    return Intervention(
        (edit,), as_template(template), Shots(shots, labels), Fingerprint.of(adapter)
    )


def contrast(
    model: Model,
    pairs: Pairs,
    layers: Sequence[int] | None = None,
    *,
    template: Template | None = None,
    store: StoreOption = True,
    tokenizer: Any = None,
) -> Intervention:
    """Contrastive activation addition (Rimsky et al., 2024), which needs no labels and no search.

    The vector is the mean difference between the blocks' outputs on each positive completion and on
    its negative one, at the last token in which the two differ. For "(A)" and "(B)" that is the
    letter. It is added at the prompt's last token and at each generated token. Scale it, as in
    ``2 * vector`` or ``-vector``, to change its strength.

    Args:
        pairs: ``(prompt, positive, negative)`` triples, or the rows of a contrastive file.
        layers: The blocks to add it to. The default is the middle one.
        template: Writes each prompt as an input, and each completion as its output.
    """
    adapter, triples = adapt(model, tokenizer), as_triples(pairs)
    count = adapter.n_layers
    given: Any = [count // 2] if layers is None else layers
    chosen = list(given) if isinstance(given, Iterable) else [given]
    if not chosen or not all(isinstance(n, Integral) and -count <= int(n) < count for n in chosen):
        raise ValueError(f"layers={layers!r} must list some of the blocks 0 to {count - 1}.")
    extractor = Extractor(adapter, template, store)
    encoder = extractor.encoder
    texts = [text for triple in triples for text in _up_to_difference(encoder, *triple)]
    ends = extractor.at_ends(texts, "block")
    mask = torch.zeros(count, 1, device="cpu")
    mask[list(map(int, chosen))] = 1
    edit = Edit("block", mask, (ends[::2] - ends[1::2]).mean(0).cpu(), 1, 1, "all")
    settings = {"layers": mask.nonzero()[:, 0].tolist(), "pairs": len(triples)}
    origin, found = Origin().having_seen(text for text, *_ in triples), Fingerprint.of(adapter)
    return Intervention((edit,), encoder.template, Shots(), found, settings, origin)


def _up_to_difference(encoder: Encoder, text: str, positive: str, negative: str) -> list[Tokens]:
    """The prompt with each completion, without the ending that the completions share."""
    first, second = encoder.answer(text, positive), encoder.answer(text, negative)
    if first == second:
        raise ValueError(
            f"The two completions of {text[:40]!r} are the same, {positive[:40]!r}, so there is "
            "nothing to contrast. Leave that pair out."
        )
    shared = len(shared_start([first[:0:-1], second[:0:-1]]))
    return [encoder.prompt(text) + one[: len(one) - shared] for one in (first, second)]


@contextmanager
def apply_each(
    model: Model,
    interventions: Sequence[Intervention | None],
    *,
    positions: Positions | None = None,
    steer: Steer | None = None,
) -> Iterator[None]:
    """Like ``Intervention.apply``, with a different intervention for each row of the batch.

    Args:
        interventions: One for each row. ``None`` leaves a row unsteered.
        positions: As in ``Intervention.apply``.
        steer: Overrides every intervention's own ``steer``.
    """
    adapter, given = adapt(model), list(interventions)
    if not given or not all(one is None or isinstance(one, Intervention) for one in given):
        raise ValueError("apply_each takes a list with an intervention, or None, for each row.")
    for one in {(id(one.fingerprint), one.template.chat): one for one in given if one}.values():
        one._check_loosely(adapter)
    samples = [() if one is None else one._steering(steer) for one in given]
    with applying(adapter, samples, positions, by_row=True):
        yield
