"""``fit``: from shots to a vector."""

import dataclasses
import time
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.edits.segments import count_positions
from dyvec_tl.engine.store import ModelStore, StoreOption
from dyvec_tl.fitting.more_data import MoreData
from dyvec_tl.fitting.selection import run_search
from dyvec_tl.fitting.tracing import Trace
from dyvec_tl.fitting.verdict import against_icl, warn_if_far_behind
from dyvec_tl.methods.dyvec import DyVec
from dyvec_tl.methods.origin import Origin
from dyvec_tl.methods.shared_map import SharedMap
from dyvec_tl.models import Adapter, Model, adapt
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.models.sites import Site
from dyvec_tl.prompts import Template, rotations
from dyvec_tl.search import Reinforce, Search
from dyvec_tl.search.config import SETTINGS, FitConfig, describe
from dyvec_tl.search.objectives import Loss, Objective
from dyvec_tl.search.options import Precision, Recipe, Selection, Steer
from dyvec_tl.tasks.examples import Pairs, Shots
from dyvec_tl.tasks.task import input_hash


@torch.inference_mode(False)
def fit(
    model: Model,
    shots: Pairs,
    site: Site | None = None,
    segments: int | Literal["auto"] | None = None,
    search: str | Search | None = None,
    seed: int | None = None,
    *,
    recipe: Recipe | None = None,
    train: Pairs | None = None,
    unlabelled: Iterable[str] | None = None,
    shots_per_prompt: int | None = None,
    labels: Sequence[str] | None = None,
    steps: int | None = None,
    strategies: Sequence[tuple[float, float]] | None = None,
    objective: str | Objective | Loss | None = None,
    selection: Selection | None = None,
    budget: float | None = None,
    steer: Steer | None = None,
    answer_latents: bool | Float[Tensor, "*prompt layer d"] | None = None,
    precision: Precision | None = None,
    template: Template | None = None,
    config: FitConfig | None = None,
    start: SharedMap | None = None,
    latents: Float[Tensor, "*prompt layer d"] | None = None,
    store: StoreOption = True,
    tokenizer: Any = None,
) -> DyVec:
    """Fit a vector: extract the shots' latents, and search for where and how to inject them.

    For the most accurate settings, pass ``recipe="best"``. With no options, this is the paper's
    method with a quicker search.

    Args:
        shots: The ``(input, output)`` examples to learn from. At least two are needed.
        site: Where in each block to read and inject: ``"sar"`` (attention's output, the default),
            ``"aha"`` (the heads' outputs), ``"mlp"`` or ``"block"``.
        segments: How many segments to cut each layer's latent into. Give a divisor of the site's
            width, or ``"auto"`` to choose on held-out examples. The default is the number of heads,
            or 64 times that for the gradient searches.
        search: ``"reinforce"`` (the default), ``"paper"``, ``"gradient"``, ``"soft"``,
            ``"annealed"`` or a search object.
        seed: Seeds the search. The default is 0.
        recipe: ``"best"`` gives the most accurate settings for this kind of task. ``"map"`` gives a
            sparse binary mask of heads, found by gradients and then by REINFORCE. Any other
            argument overrides the recipe.
        train: More labelled rows for the search to train on. The latents still come from the shots.
        unlabelled: Real inputs without answers. ICL answers them, and they replace the queries that
            the model would otherwise write for itself.
        shots_per_prompt: Rotate within groups of this many shots, and train on all of them.
        labels: Makes plain pairs a classification task. ``task.sample`` carries its own.
        steps: The search's number of steps.
        strategies: The ``(alpha, beta)`` pairs to try. The default is Table 14's six, or two of
            them for the gradient searches.
        objective: An ``Objective``, or a loss for one. The default is ``"centred"`` for
            classification, and ``"kl+ce"`` on sampled queries for open answers.
        selection: How the strategy and the stopping step are chosen: by training ``"loss"``, on
            ``"held-out"`` rows or sampled queries, or by ``"cv"`` over the shots.
        budget: The most positions that the mask may use, or below 1 a fraction of them all.
        steer: Which tokens to edit: ``"prompt"`` (the prompt's last token, the default),
            ``"answer"`` (each generated token) or ``"all"`` (both).
        answer_latents: ``True`` reads a second set of latents from the shots' answers, and injects
            those at each generated token, under the same mask. A tensor gives them, as ``latents``
            does.
        precision: Whether the search ranks its masks by ``"exact"`` losses or by a quicker
            ``"draft"``. Selection and every number that the vector keeps are exact either way.
        config: A ``FitConfig``, which supplies every setting that isn't given here.
        start: A shared map to refine. Its site, segments, strategy and template become the
            defaults.
        latents: Latents to inject in place of the shots' own, for controls and ablations. The fit
            then has no answer latents, unless you ask for them.
    """
    given = {name: v for name, v in locals().items() if name in SETTINGS and v is not None}
    began, adapter, shots = time.perf_counter(), adapt(model, tokenizer), Shots(shots, labels)
    rotations(shots[:2])
    more = MoreData.checked(shots, train, unlabelled)
    if isinstance(answer_latents, Tensor):
        if latents is None or latents.shape != answer_latents.shape:
            raise ValueError("A tensor of answer_latents needs latents= of the same shape.")
        given["answer_latents"] = True
    elif latents is not None:  # Or the shots' own answer latents would leak into a control.
        given.setdefault("answer_latents", False)
    config = _configure(adapter, shots, more, given, config, start, latents)
    if latents is not None:
        latents = _checked(adapter, config, latents, answer_latents)
    kept, first_mask = ModelStore(store, adapter), None if start is None else start.mask
    found = run_search(adapter, config, kept, shots, more, latents, first_mask)
    training, trace, choice = found.training, found.trace, found.choice

    mask, probs, (alpha, beta) = trace.at(choice.step, choice.run)
    _check_budget(mask, config.budget)
    config = _as_it_ran(config, trace)
    record = describe(config.search) | {
        "objective": describe(config.objective),
        "selection": found.selection,
        "budget": config.budget,
        "precision": "draft" if found.runner.draft else "exact",
        "noise_seed": found.runner.noise_seed,
        "chosen_step": choice.step,
        "score": choice.score,
    }
    if training.unread:
        record["held_out_shots"] = list(training.unread)
    if more.inputs:
        record["more_data"] = {"train": len(more.train), "unlabelled": len(more.unlabelled)}
        record["input_hashes"] = " ".join(sorted(set(map(input_hash, more.inputs))))
    vector = DyVec(
        training.latents[0],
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
        config=config,
        origin=Origin(tasks=start.tasks if start else ()),
        answer_latents=training.latents[1] if config.answer_latents else None,
    )
    if training.held_out is not None:
        record = record | {"held_out": against_icl(adapter, vector, training.held_out)}
    vector = dataclasses.replace(vector, search=record, fit_seconds=time.perf_counter() - began)
    if latents is None:  # A control is expected to lose.
        warn_if_far_behind(vector)
    return vector


def _configure(
    adapter: Adapter,
    shots: Shots,
    more: MoreData,
    given: dict[str, Any],
    config: FitConfig | None,
    start: SharedMap | None,
    latents: Tensor | None,
) -> FitConfig:
    needs = tuple(name for name, x in (("latents", latents), ("start", start)) if x is not None)
    needs += tuple(name for name, rows in vars(more).items() if rows)
    if start is not None and not (isinstance(start, SharedMap) and start.kind == "vector"):
        raise ValueError(f"start= takes a SharedMap for vectors, not {start!r:.60}.")
    if config is not None:
        if "recipe" in given:
            raise ValueError("Pass config= or recipe=, not both.")
        if missing := [name for name in config.needs if name not in needs]:
            raise ValueError(
                f"This config's fit was also given {missing[0]}=. Pass that again, or use "
                "config.replace(needs=())."
            )
        config = config.replace(classification=bool(shots.labels), needs=needs, **given)
    else:
        config = FitConfig.resolve(adapter, shots, start=start, **given | vars(more))
        config = config.replace(needs=needs)
    if config.selection == "cv" and config.has_more_data(len(shots)):
        raise ValueError("With more rows than the prompt's, use selection='held-out', not 'cv'.")
    if config.selection == "held-out" and not (
        config.objective.sampled_queries or config.has_more_data(len(shots))
    ):
        raise ValueError("selection='held-out' needs more shots than shots_per_prompt; try 'cv'.")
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


def _checked(adapter: Adapter, config: FitConfig, *given: Any) -> Float[Tensor, "*prompt part l d"]:
    parts = [part for part in given if isinstance(part, Tensor)]
    wanted, shape = (adapter.n_layers, adapter.width(config.site)), given[0].shape
    if len(shape) > 3 or shape[-2:] != wanted or not all(part.isfinite().all() for part in parts):
        raise ValueError(
            f"The latents have shape {list(shape)}, but the {config.site!r} site "
            f"needs finite ones of {list(wanted)}, or one such for each prompt."
        )
    return torch.stack([part.detach().to(adapter.device, torch.float32) for part in parts], -3)


def _as_it_ran(config: FitConfig, trace: Trace) -> FitConfig:
    """The config, with a warm-up that was cut short as long as it really was."""
    if not isinstance(search := config.search, Reinforce):
        return config
    # Only a refined map's first step is both a warm-up step and a candidate.
    taken = max((n + 1 for n, step in enumerate(trace.steps) if not step.candidate), default=0)
    if max(taken, trace.is_refining) >= min(int(search.warm_up * search.steps), len(trace.steps)):
        return config
    return config.replace(warm_up=taken and (taken + 0.5) / search.steps)


def _check_budget(mask: Tensor, budget: float | None) -> None:
    used = int(mask.count_nonzero())
    if budget is not None and used > count_positions(budget, mask.numel()):
        raise ValueError(f"The search ignored budget={budget}: its mask uses {used} positions.")
