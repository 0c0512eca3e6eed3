"""``fit``: from shots to a vector."""

import dataclasses
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.edits.edit import Edit
from dyvec_tl.edits.segments import count_positions
from dyvec_tl.engine.store import StoreOption
from dyvec_tl.errors import NoGradientError, NotApplicableError
from dyvec_tl.fitting.more_data import MoreData
from dyvec_tl.fitting.selection import run_search, training_set
from dyvec_tl.fitting.training import TrainingSet
from dyvec_tl.fitting.verdict import against_icl, shortfall, warn_if_far_behind
from dyvec_tl.methods.dyvec import DyVec, FitRecord
from dyvec_tl.methods.latents import Extractor, rotations
from dyvec_tl.models import Adapter, Model, adapt
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.models.sites import Site
from dyvec_tl.search.base import Circumstances, Search
from dyvec_tl.search.config import FitConfig
from dyvec_tl.search.names import describe
from dyvec_tl.search.recipes import steering
from dyvec_tl.search.reinforce import Reinforce
from dyvec_tl.tasks.examples import Pairs, Shots

_MOST_OF_THE_HEADS = 0.6


@torch.inference_mode(False)
def fit(
    model: Model,
    shots: Pairs,
    site: Site | None = None,
    segments: int | None = None,
    search: str | Search | None = None,
    seed: int | None = None,
    *,
    train: Pairs | None = None,
    unlabelled: Iterable[str] | None = None,
    labels: Sequence[str] | None = None,
    config: FitConfig | None = None,
    latents: Float[Tensor, "*prompt layer d"] | None = None,
    store: StoreOption = True,
    tokenizer: Any = None,
    **settings: Any,
) -> DyVec:
    """Fit a vector: extract the shots' latents, and search for where and how to inject them.

    With no settings, this is the paper's method: latents from EQR at SAR, a binary mask, and a
    search that ends in REINFORCE.

    Args:
        shots: The ``(input, output)`` examples to learn from. At least two are needed.
        settings: Any field of ``FitConfig``, such as ``recipe``, ``steps`` or ``template``. So are
            ``site``, ``segments``, ``search`` and ``seed``.
        train: More labelled rows for the search to train on. The latents still come from the shots.
        unlabelled: Real inputs without answers. ICL answers them, and they replace the queries that
            the model would otherwise write for itself.
        labels: Makes plain pairs a classification task. ``task.sample`` carries its own.
        config: A ``FitConfig``, which supplies every setting that isn't given here.
        latents: Latents to inject in place of the shots' own, for controls and ablations. The fit
            then has no answer latents, unless ``answer_latents`` is true or is a tensor of them.
    """
    settings |= {"site": site, "segments": segments, "search": search, "seed": seed}
    given = {name: value for name, value in settings.items() if value is not None}
    began, adapter, shots = time.perf_counter(), adapt(model, tokenizer), Shots(shots, labels)
    rotations(shots[:2])  # It refuses fewer than two shots.
    more = MoreData.checked(shots, train, unlabelled)
    if isinstance(answer_latents := given.get("answer_latents"), Tensor):
        if latents is None or latents.shape != answer_latents.shape:
            raise ValueError("A tensor of answer_latents needs latents= of the same shape.")
        given["answer_latents"] = True
    elif latents is not None:  # Or the shots' own answer latents would leak into a control.
        given.setdefault("answer_latents", False)
    configure = partial(_configure, adapter, shots, more, base := config, latents)
    config = configure(given)
    if latents is not None:
        latents = _checked(adapter, config, latents, answer_latents)
    extractor = Extractor(adapter, config.template, store)
    training = training_set(extractor, config, shots, more, latents)
    search_with = partial(_searched, adapter, shots, more, training)
    try:
        vector = search_with(config)
    except NoGradientError as error:
        if not isinstance(config.search, Reinforce):
            raise
        warnings.warn(
            f"REINFORCE goes on with no warm-up, which needs gradients. {error}", stacklevel=3
        )
        cold = Reinforce.named(Circumstances(config.classification, has_gradient=False))
        if base is not None or isinstance(given.get("search"), Reinforce):
            cold = dataclasses.replace(config.search, warm_up=0)
        vector = search_with(configure(given | {"search": cold, "strategies": config.strategies}))
    if given.get("recipe") == "map" and "budget" not in given and latents is None:
        vector = _with_enough_heads(vector, search_with, extractor)
    elif latents is None:  # A control is expected to lose.
        warn_if_far_behind(vector)
    record = dataclasses.replace(vector.fit, fit_seconds=time.perf_counter() - began)
    return dataclasses.replace(vector, fit=record)


def _searched(
    adapter: Adapter,
    shots: Shots,
    more: MoreData,
    training: TrainingSet,
    config: FitConfig,
) -> DyVec:
    """The vector that the search ends on, with how it does on any held-out rows."""
    found = run_search(config, shots, training)
    trace, choice = found.trace, found.choice
    mask, probs, (alpha, beta) = trace.at(choice.step, choice.run)
    _check_budget(mask, config.budget)
    facts = {
        "name": describe(config.search)["name"],
        "selection": "loss" if training.held_out is None else "held-out",
        "noise_seed": found.noise_seed,
        "chosen_step": choice.step,
        "score": choice.score,
    }
    last, *answer = training.latents
    vector = DyVec(
        (Edit(config.site, mask, last, alpha, beta, config.steer, *answer),),
        config.template,
        shots,
        Fingerprint.of(adapter),
        origin=more.origin(config, training),
        fit=FitRecord(probs.to("cpu", torch.float32), facts, trace.curves(), config=config),
    )
    if training.held_out is not None:
        with suppress(NotApplicableError):  # A row that is too long for ICL mustn't lose the fit.
            facts["held_out"] = against_icl(adapter, vector, training.held_out)
    return vector


def _with_enough_heads(
    vector: DyVec, search_with: Callable[[FitConfig], DyVec], extractor: Extractor
) -> DyVec:
    """Double a sparse mask's budget until the vector does its task, or else refuse."""
    while fault := shortfall(extractor, vector):
        if (budget := vector.config.budget) >= _MOST_OF_THE_HEADS:
            raise NotApplicableError(
                f"No sparse mask does this task. With a budget of {budget:.0%} of the positions, "
                f"{fault}. Leave out recipe='map' for finer gates, or pass budget= to get such a "
                "mask all the same."
            )
        vector = search_with(vector.config.replace(budget=2 * budget))
    return vector


def _configure(
    adapter: Adapter,
    shots: Shots,
    more: MoreData,
    config: FitConfig | None,
    latents: Tensor | None,
    given: dict[str, Any],
) -> FitConfig:
    needs = () if latents is None else ("latents",)
    needs += tuple(name for name, rows in vars(more).items() if rows)
    if config is not None:
        if "recipe" in given:
            raise ValueError("Pass config= or recipe=, not both.")
        if missing := [name for name in config.needs if name not in needs]:
            name = missing[0] if "=" in missing[0] else f"{missing[0]}="
            raise ValueError(
                f"This config's fit was also given {name}, which a config doesn't hold. Pass that "
                "again, or use config.replace(needs=()) to fit without it."
            )
        given = config.given | given | steering(dict(config), given)
    config = FitConfig.resolve(adapter, shots, **given | vars(more) | {"needs": needs})
    if config.selection == "held-out" and not (
        config.objective.sampled_queries or config.has_more_data(len(shots))
    ):
        raise ValueError("selection='held-out' needs more shots than shots_per_prompt.")
    return config


def _checked(adapter: Adapter, config: FitConfig, *given: Any) -> Float[Tensor, "*prompt part l d"]:
    parts = [part for part in given if isinstance(part, Tensor)]
    wanted, shape = (adapter.n_layers, adapter.width(config.site)), given[0].shape
    if len(shape) > 3 or shape[-2:] != wanted or not all(part.isfinite().all() for part in parts):
        raise ValueError(
            f"The latents have shape {list(shape)}, but the {config.site!r} site "
            f"needs finite ones of {list(wanted)}, or one such for each prompt."
        )
    return torch.stack([part.detach().to(adapter.device, torch.float32) for part in parts], -3)


def _check_budget(mask: Tensor, budget: float | None) -> None:
    used = int(mask.count_nonzero())
    if budget is not None and used > count_positions(budget, mask.numel()):
        raise ValueError(f"The search ignored budget={budget}: its mask uses {used} positions.")
