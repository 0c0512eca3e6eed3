"""``fit``: from shots to a vector."""

import time
from collections.abc import Sequence
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.config import FitConfig, describe, segment_options
from dyvec_tl.engine.store import ModelStore, StoreOption
from dyvec_tl.fitting.selection import Choice, best, cross_validate
from dyvec_tl.fitting.tracing import SearchRunner, Trace, noise_seed
from dyvec_tl.fitting.training import TrainingSet, TrainingSetBuilder
from dyvec_tl.interventions.segments import count_positions
from dyvec_tl.models import Adapter, Model, adapt
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.objectives import Loss, Objective
from dyvec_tl.options import Precision, Selection, Steer
from dyvec_tl.prompts import Template, rotations
from dyvec_tl.prompts.reachability import warn_of_unreachable
from dyvec_tl.search import Search
from dyvec_tl.sites import Site
from dyvec_tl.tasks.examples import Pairs, Shots
from dyvec_tl.vector.dyvec import DyVec
from dyvec_tl.vector.shared_map import SharedMap


@torch.inference_mode(False)
def fit(
    model: Model,
    shots: Pairs,
    site: Site | None = None,
    segments: int | Literal["auto"] | None = None,
    search: str | Search | None = None,
    seed: int | None = None,
    *,
    labels: Sequence[str] | None = None,
    steps: int | None = None,
    strategies: Sequence[tuple[float, float]] | None = None,
    objective: str | Objective | Loss | None = None,
    selection: Selection | None = None,
    budget: float | None = None,
    steer: Steer | None = None,
    precision: Precision | None = None,
    template: Template | None = None,
    config: FitConfig | None = None,
    start: SharedMap | None = None,
    latents: Float[Tensor, "*prompt layer d"] | None = None,
    store: StoreOption = True,
    tokenizer: Any = None,
) -> DyVec:
    """Extract the shots' latents, and search for where and how to inject them.

    Args:
        shots: ``(input, output)`` pairs, at least two.
        site: ``"sar"`` (the default), ``"aha"``, ``"mlp"`` or ``"block"``.
        segments: A divisor of the site's width, or ``"auto"`` to choose on held-out examples.
            The default is the number of heads, or 64 times that for the gradient searches.
        search: ``"reinforce"`` (the default), ``"paper"``, ``"gradient"``, ``"soft"`` or a search
            object.
        seed: The default is 0.
        labels: Makes plain pairs a classification task. ``task.sample`` carries its own.
        steps: The search's number of steps.
        strategies: The ``(alpha, beta)`` pairs to try. The default is Table 14's six, or two of
            them for the gradient searches.
        objective: An ``Objective``, or a loss for one. The default is ``"centred"`` for
            classification, and ``"kl+ce"`` on sampled queries for open answers.
        selection: How the strategy and the stopping step are chosen: by training ``"loss"``, on
            ``"held-out"`` sampled queries, or by ``"cv"`` over the shots.
        budget: The most positions that the mask may use, or below 1 a fraction of them all.
        steer: ``"all"`` edits each token of an answer, as well as the prompt's last.
        precision: Whether the search ranks its masks by ``"exact"`` losses or by a quicker
            ``"draft"``. Selection and every number that the vector keeps are exact either way.
        config: Take every setting that isn't given here from this.
        start: Refine this map. Its site, segments, strategy and template become the defaults.
        latents: Inject these, in place of the shots' own. For controls and ablations.
    """
    began, adapter, shots = time.perf_counter(), adapt(model, tokenizer), Shots(shots, labels)
    rotations(shots)
    settings = {
        "site": site,
        "segments": segments,
        "search": search,
        "steps": steps,
        "strategies": strategies,
        "objective": objective,
        "selection": selection,
        "budget": budget,
        "steer": steer,
        "precision": precision,
        "seed": seed,
        "template": template,
    }
    given = {name: value for name, value in settings.items() if value is not None}
    config = _configure(adapter, shots, given, config, start, latents)
    options = segment_options(config.segments, adapter.width(config.site), adapter.n_heads)
    builder = TrainingSetBuilder(adapter, config, ModelStore(store, adapter))
    warn_of_unreachable(builder.encoder, shots, "shots")
    noise = noise_seed(config.seed, config.site, shots)
    runner = SearchRunner(config, noise, None if start is None else start.mask)
    grid = torch.tensor(config.strategies, device=adapter.device)

    used = config.selection
    training = builder.build(shots, hold_out=used == "held-out", given=latents)
    if used == "held-out" and training.held_out is None:  # The model wrote too few queries.
        used = "cv" if len(options) > 1 and latents is None else "loss"
    if used == "cv":
        chosen, choice = cross_validate(builder, runner, shots, grid, options)
        trace = runner.trace(training, grid[[choice.run]], chosen, stop=choice.step + 1)
        choice = Choice(choice.score, len(trace.steps) - 1, 0)
    else:
        tried = [_search(runner, training, grid, option) for option in options]
        trace, choice = min(tried, key=lambda outcome: outcome[1].score)

    mask, probs, (alpha, beta) = trace.at(choice.step, choice.run)
    _check_budget(mask, config.budget)
    record = describe(config.search) | {
        "objective": describe(config.objective),
        "selection": used,
        "budget": config.budget,
        "precision": "draft" if runner.drafts(training) else "exact",
        "noise_seed": noise,
        "chosen_step": choice.step,
        "score": choice.score,
    }
    return DyVec(
        training.latents,
        mask,
        probs,
        alpha,
        beta,
        config.site,
        config.steer,
        config.template,
        shots,
        Fingerprint.of(adapter),
        record,
        config.seed,
        trace.curves(),
        time.perf_counter() - began,
        config,
    )


def _configure(
    adapter: Adapter,
    shots: Shots,
    given: dict[str, Any],
    config: FitConfig | None,
    start: SharedMap | None,
    latents: Tensor | None,
) -> FitConfig:
    needs = tuple(name for name, x in (("latents", latents), ("start", start)) if x is not None)
    if start is not None and not isinstance(start, SharedMap):
        raise ValueError(f"start= takes a SharedMap, as load_map gives, not {start!r:.60}.")
    if config is not None:
        if missing := [name for name in config.needs if name not in needs]:
            raise ValueError(
                f"This config's fit was also given {missing[0]}=. Pass that again, or use "
                "config.replace(needs=())."
            )
        config = config.replace(classification=bool(shots.labels), needs=needs, **given)
    else:
        inherited: dict[str, Any] = {}
        if start is not None:
            inherited = {name: getattr(start, name) for name in ("site", "segments", "template")}
            inherited |= {"strategies": [(start.alpha, start.beta)], "steer": start.steer}
        config = FitConfig.resolve(adapter, shots, **inherited | given).replace(needs=needs)
    if config.selection == "cv" and latents is not None:
        raise ValueError(
            "Cross-validation extracts latents for each fold, so it can't be given any."
        )
    if start is not None:
        start.check(adapter)
        if (
            config.site != start.site
            or config.segments == "auto"
            or config.segments % start.segments
        ):
            raise ValueError(
                f"The map is for site={start.site!r} and {start.segments} segments. A fit that "
                "starts from it needs that site, and a multiple of those segments."
            )
    return config


def _search(
    runner: SearchRunner, training: TrainingSet, grid: Tensor, segments: int
) -> tuple[Trace, Choice]:
    trace = runner.trace(training, grid, segments)
    if training.held_out is not None:
        return trace, best(trace.scored([training.held_out], trace.checkpoints()))
    if len(training.batches) > 1:  # Then the steps' own losses are on different examples.
        return trace, best(trace.scored(training.batches, trace.candidates()[-1:]))
    return trace, best(trace.by_own_losses())


def _check_budget(mask: Tensor, budget: float | None) -> None:
    used = int(mask.count_nonzero())
    if budget is not None and used > count_positions(budget, mask.numel()):
        raise ValueError(f"The search ignored budget={budget}: its mask uses {used} positions.")
