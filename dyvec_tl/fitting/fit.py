"""``fit``: from shots to a vector."""

import dataclasses
import time
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.edits.edit import Edit, count_positions
from dyvec_tl.engine.store import StoreOption
from dyvec_tl.errors import NoGradientError, NotApplicableError
from dyvec_tl.fitting.batches import TrainingSet
from dyvec_tl.fitting.more_data import MoreData
from dyvec_tl.fitting.selection import Outcome, run_search, training_set
from dyvec_tl.fitting.verdict import against_icl, effects_of, warn_if_far_behind
from dyvec_tl.methods.dyvec import DyVec, FitRecord
from dyvec_tl.methods.latents import Extractor, rotations
from dyvec_tl.models import Adapter, Model, adapt
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.models.heads import Heads
from dyvec_tl.models.sites import Site
from dyvec_tl.search.base import Search
from dyvec_tl.search.config import FitConfig
from dyvec_tl.search.defaults import Kind, as_search, overridden
from dyvec_tl.search.names import describe
from dyvec_tl.search.reinforce import Reinforce
from dyvec_tl.tasks.examples import Pairs, Shots


@torch.inference_mode(False)
def fit(
    model: Model,
    shots: Pairs,
    site: Site | None = None,
    segments: int | None = None,
    search: str | Search | None = None,
    seed: int | None = None,
    *,
    heads: Heads | None = None,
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
    search that ends in REINFORCE. The fit also measures the vector's ``effects``.

    Args:
        shots: The ``(input, output)`` examples to learn from. At least two are needed.
        settings: Any field of ``FitConfig``, such as ``budget``, ``steps`` or ``template``. So are
            ``site``, ``segments``, ``search`` and ``seed``.
        heads: Fit at the ``"aha"`` site, with every gate outside these heads shut. They may be
            names such as ``"L5H1"``, ``(layer, head)`` pairs, or a circuit.
        train: More labelled rows for the search to train on. The latents still come from the shots.
        unlabelled: Real inputs without answers. ICL answers them, and they replace the queries that
            the model would otherwise write for itself.
        labels: Makes plain pairs a classification task. ``task.sample`` carries its own.
        config: A ``FitConfig``, which supplies every setting that isn't given here.
        latents: Latents to inject in place of the shots' own, for controls and ablations. The fit
            then has no answer latents, unless ``answer_latents`` is true or is a tensor of them.
    """
    began, adapter, shots = time.perf_counter(), adapt(model, tokenizer), Shots(shots, labels)
    rotations(shots[:2])  # It refuses fewer than two shots.
    more = MoreData.checked(shots, train, unlabelled)
    if fingerprint := getattr(heads, "fingerprint", None):
        _check_same_model(adapter, fingerprint)

    settings |= {"site": site, "segments": segments, "search": search, "seed": seed, "heads": heads}
    given = {name: value for name, value in settings.items() if value is not None}
    answer_latents = given.get("answer_latents", False)
    if latents is not None or isinstance(answer_latents, Tensor):
        # Unless they are asked for, the shots' own answer latents mustn't leak into a control.
        given["answer_latents"] = isinstance(answer_latents, Tensor) or answer_latents
    request = _requested(config, given, more, has_latents=latents is not None)
    config = _resolved(adapter, shots, more, request)

    injected = _own_latents(adapter, config.site, latents, answer_latents)
    training = training_set(
        Extractor(adapter, config.template, store), config, shots, more, injected
    )

    try:
        found = run_search(config, shots, training)
    except NoGradientError as error:
        if not isinstance(config.search, Reinforce):
            raise
        warnings.warn(
            f"REINFORCE goes on with no warm-up, which needs gradients. {error}", stacklevel=3
        )
        config = _resolved(adapter, shots, more, _without_warm_up(request, config))
        found = run_search(config, shots, training)

    vector = _recorded(adapter, shots, more, config, training, found)
    if latents is None:  # A control is expected to lose.
        warn_if_far_behind(vector)
    record = dataclasses.replace(vector.fit, fit_seconds=time.perf_counter() - began)
    return dataclasses.replace(vector, fit=record)


def _requested(
    config: FitConfig | None, given: dict[str, Any], more: MoreData, has_latents: bool
) -> dict[str, Any]:
    """The settings that the user asked for: those of ``config``, overridden by those ``given``."""
    passed = {"latents": has_latents, "train": more.train, "unlabelled": more.unlabelled}
    needs = tuple(name for name, value in passed.items() if value)
    if config is None:
        return given | {"needs": needs}
    if missing := [name for name in config.needs if name not in needs]:
        name = missing[0] if "=" in missing[0] else f"{missing[0]}="
        remedy = "this release no longer has. Use"
        if missing[0] in passed:
            remedy = "a config doesn't hold. Pass that again, or use"
        raise ValueError(
            f"This config's fit was also given {name}, which {remedy} config.replace(needs=()) to "
            "fit without it."
        )
    return overridden(config.given, given) | {"needs": needs}


def _resolved(adapter: Adapter, shots: Shots, more: MoreData, request: dict[str, Any]) -> FitConfig:
    config = FitConfig.resolve(
        adapter, shots, train=more.train, unlabelled=more.unlabelled, **request
    )
    if config.selection == "held-out" and not (
        config.objective.sampled_queries or config.has_more_data(len(shots))
    ):
        raise ValueError("selection='held-out' needs more shots than shots_per_prompt.")
    return config


def _without_warm_up(request: dict[str, Any], config: FitConfig) -> dict[str, Any]:
    """The request for a search by sampling alone, on the batches that were made for ``config``."""
    if isinstance(request.get("search"), Reinforce):
        search = dataclasses.replace(config.search, warm_up=0)
    else:
        search = as_search("reinforce", Kind(config.classification, has_gradient=False))
    kept = ("strategies", "objective", "answer_latents", "steer")
    return request | {"search": search} | {name: getattr(config, name) for name in kept}


def _recorded(
    adapter: Adapter,
    shots: Shots,
    more: MoreData,
    config: FitConfig,
    training: TrainingSet,
    found: Outcome,
) -> DyVec:
    """The vector that the search ended on, with its effects and its score on held-out rows."""
    trace, choice = found.trace, found.choice
    mask, probs, (alpha, beta) = trace.at(choice.step, choice.run)
    _check_budget(mask, config.budget)
    lacks_rows = config.selection == "held-out" and training.held_out is None
    facts = {
        "name": describe(config.search)["name"],
        "selection": "loss" if lacks_rows else config.selection,
        "noise_seed": found.noise_seed,
        "chosen_step": choice.step,
        "score": choice.score,
    }
    last, *answer = training.latents
    edit = Edit(config.site, mask, last, alpha, beta, config.steer, *answer)
    effects = effects_of(mask, choice.run, training.true_answers)
    probs = probs.to("cpu", torch.float32)
    record = FitRecord(probs, facts, trace.curves(), config=config, effects=effects)
    origin, fingerprint = more.origin(config, training), Fingerprint.of(adapter)
    vector = DyVec((edit,), config.template, shots, fingerprint, origin=origin, fit=record)
    with suppress(NotApplicableError):  # A row that is too long for ICL mustn't lose the fit.
        if training.held_out and (figure := against_icl(adapter, vector, training.held_out)):
            facts["held_out"] = figure
    return vector


def _own_latents(
    adapter: Adapter, site: Site, latents: Tensor | None, answer_latents: Tensor | bool
) -> Float[Tensor, "*prompt part layer d"] | None:
    """The latents that the user gave, if any. Answer latents are their second part."""
    parts = [latents]
    if isinstance(answer_latents, Tensor):
        if latents is None or latents.shape != answer_latents.shape:
            raise ValueError("A tensor of answer_latents needs latents= of the same shape.")
        parts.append(answer_latents)
    if latents is None:
        return None
    wanted, shape = (adapter.n_layers, adapter.width(site)), latents.shape
    given = [part.detach().to(adapter.device, torch.float32) for part in parts if part is not None]
    if len(shape) > 3 or shape[-2:] != wanted or not all(part.isfinite().all() for part in given):
        raise ValueError(
            f"The latents have shape {list(shape)}, but the {site!r} site "
            f"needs finite ones of {list(wanted)}, or one such for each prompt."
        )
    return torch.stack(given, -3)


def _check_same_model(adapter: Adapter, wanted: Fingerprint) -> None:
    if reason := wanted.mismatch(Fingerprint.of(adapter)):
        raise ValueError(
            f"These heads were found in another model ({wanted.full_name}): {reason}. To use them "
            "all the same, pass their names, as in heads=found.heads."
        )


def _check_budget(mask: Tensor, budget: float | None) -> None:
    used = int(mask.count_nonzero())
    if budget is not None and used > count_positions(budget, mask.numel()):
        raise ValueError(f"The search ignored budget={budget}: its mask uses {used} positions.")
