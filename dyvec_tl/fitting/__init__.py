"""``fit``: from shots to a vector."""

import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.fitting import defaults
from dyvec_tl.fitting.objectives import Loss, Objective
from dyvec_tl.fitting.selection import Choice, Runs, Trace, best, cross_validate
from dyvec_tl.fitting.training import Setup, TrainingSet
from dyvec_tl.injection import Steer
from dyvec_tl.models import Model, Site, lens_of
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.prompts import Template, rotations
from dyvec_tl.search import Search
from dyvec_tl.store import Shelf, StoreOption
from dyvec_tl.tasks.examples import Pairs, Shots
from dyvec_tl.vector import DyVec


@torch.inference_mode(False)
def fit(
    model: Model,
    shots: Pairs,
    site: Site = "sar",
    segments: int | Literal["auto"] | None = None,
    search: str | Search = "reinforce",
    seed: int = 0,
    *,
    labels: Sequence[str] | None = None,
    strategies: Sequence[tuple[float, float]] | None = None,
    objective: str | Objective | Loss | None = None,
    selection: defaults.Selection | None = None,
    budget: int | None = None,
    steer: Steer = "prompt",
    template: Template | None = None,
    latents: Float[Tensor, "*prompt layer d"] | None = None,
    store: StoreOption = True,
) -> DyVec:
    """Extract the shots' latents, and search for where and how to inject them.

    Args:
        shots: ``(input, output)`` pairs, at least two.
        site: ``"sar"``, attention's output, or ``"aha"``, its concatenated heads.
        segments: A divisor of the site's width, or ``"auto"`` to choose on held-out examples.
            The default is the number of heads, or 64 times that for the gradient searches.
        search: ``"reinforce"``, ``"paper"``, ``"gradient"``, ``"soft"`` or a search object.
        labels: Makes plain pairs a classification task. ``task.sample`` carries its own.
        strategies: The ``(alpha, beta)`` pairs to try. The default is Table 14's six, or two of
            them for the gradient searches.
        objective: An ``Objective``, or a loss for one. The default is ``"centred"`` for
            classification, and ``"kl+ce"`` on sampled queries for open answers.
        selection: How the strategy and the stopping step are chosen: by training ``"loss"``, on
            ``"held-out"`` sampled queries, or by ``"cv"`` over the shots.
        budget: The most positions that the mask may use.
        steer: ``"all"`` edits each token of an answer, as well as the prompt's last.
        latents: Inject these, in place of the shots' own. For controls and ablations.
    """
    start, lens, shots = time.perf_counter(), lens_of(model), Shots(shots, labels)
    rotations(shots)
    if site not in ("sar", "aha"):
        raise ValueError(f"site={site!r} is unknown; choose 'sar' or 'aha'.")
    search = defaults.search(search, budget, shots)
    objective = defaults.objective(objective, search, shots)
    options = defaults.segments(segments, search, lens.width(site), lens.n_heads)
    selection = defaults.selection(selection, objective, choosing_segments=len(options) > 1)
    if selection == "cv" and latents is not None:
        raise ValueError(
            "Cross-validation extracts latents for each fold, so it can't be given any."
        )
    grid = torch.tensor(defaults.strategies(strategies, search, shots), device=lens.device)

    setup = Setup(lens, lens.encoder(template), site, steer, objective, Shelf(store, lens))
    runs = Runs(search, budget, seed)
    training = setup.training_set(shots, seed, selection == "held-out", latents)
    if selection == "held-out" and training.held_out is None:  # The model wrote too few queries.
        selection = "cv" if len(options) > 1 else "loss"
    if selection == "cv":
        chosen, choice = cross_validate(setup, runs, shots, grid, options)
        trace = runs.trace(training, grid[[choice.run]], chosen, stop=choice.step + 1)
        choice = Choice(choice.score, len(trace.steps) - 1, 0)
    else:
        tried = [_search(runs, training, grid, option) for option in options]
        trace, choice = min(tried, key=lambda outcome: outcome[1].score)

    mask, probs, (alpha, beta) = trace.at(choice)
    if budget is not None and (used := int(mask.count_nonzero())) > budget:
        raise ValueError(f"The search ignored budget={budget}: its mask uses {used} positions.")
    settings = _describe(search) | {
        "objective": _describe(objective),
        "selection": selection,
        "budget": budget,
        "chosen_step": choice.step,
        "score": choice.score,
    }
    return DyVec(
        training.latents,
        mask,
        probs,
        alpha,
        beta,
        site,
        steer,
        setup.encoder.template,
        shots,
        Fingerprint.of(lens),
        settings,
        seed,
        trace.curves(),
        time.perf_counter() - start,
    )


def _search(runs: Runs, training: TrainingSet, grid: Tensor, segments: int) -> tuple[Trace, Choice]:
    trace = runs.trace(training, grid, segments)
    if training.held_out is None:
        return trace, trace.by_training_loss(training)
    return trace, best(trace.checkpoints(training.held_out))


def _describe(thing: Any) -> dict[str, Any]:
    """A search's or an objective's name and settings, as values that JSON keeps as they are."""

    def plain(value: Any) -> Any:
        is_plain = value is None or type(value) in (bool, int, str)
        if is_plain or (type(value) is float and math.isfinite(value)):
            return value
        return getattr(value, "__name__", None) or repr(value)

    fields = vars(thing) if dataclasses.is_dataclass(thing) else {}
    name = getattr(thing, "__name__", type(thing).__name__).lower()
    named = {} if isinstance(thing, Objective) else {"name": name}
    return named | {key: plain(value) for key, value in fields.items()}
