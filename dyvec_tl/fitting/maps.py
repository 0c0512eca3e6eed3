"""``fit_map``: one sparse mask, learned on several tasks at once."""

import dataclasses
import math
import random
import time
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from dyvec_tl.checks import check_choice, check_count
from dyvec_tl.edits.segments import check_segments, count_positions, nearest_divisor
from dyvec_tl.engine.store import StoreOption
from dyvec_tl.errors import NotApplicableError
from dyvec_tl.evaluation.evaluate import score_methods
from dyvec_tl.evaluation.methods import Prompted
from dyvec_tl.fitting.batches import BatchBuilder
from dyvec_tl.fitting.map_data import Draw, MixedBatch, draw_from, reader_steps, vector_steps
from dyvec_tl.fitting.tracing import Runner, noise_seed
from dyvec_tl.methods.latents import Extractor
from dyvec_tl.methods.masked import Rest
from dyvec_tl.methods.origin import Origin
from dyvec_tl.methods.shared_map import HeldOutTask, MapKind, SharedMap
from dyvec_tl.models import Adapter, Model, adapt
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.models.sites import Site
from dyvec_tl.progress import track
from dyvec_tl.prompts import Template
from dyvec_tl.search import Annealed, Gradient, Paper, Reinforce, Search, Soft
from dyvec_tl.search.base import Circumstances, top_positions
from dyvec_tl.search.config import as_strategies
from dyvec_tl.search.names import as_search, describe
from dyvec_tl.search.objectives import Objective
from dyvec_tl.tasks.examples import Shots
from dyvec_tl.tasks.task import Task

_SEARCHES: dict[str, Search] = {
    "soft": Soft(steps=32, rate=0.6),
    "gradient": Gradient(steps=32, rate=0.6),
    "reinforce": Reinforce(steps=60, samples=8, rate=0.6, per_example=True, decay=True),
}
_ANNEALED = {"vector": Annealed(steps=64), "readers": Annealed(steps=128, nested=True)}


@torch.inference_mode(False)
def fit_map(
    model: Model,
    tasks: Sequence[Task],
    site: Site = "aha",
    segments: int | None = None,
    search: str | Search = "soft",
    seed: int = 0,
    *,
    kind: MapKind = "vector",
    rest: Rest | None = None,
    answer_latents: bool = False,
    budget: float = 0.1,
    sparsity: float = 6.0,
    steps: int | None = None,
    strategy: tuple[float, float] = (1, 1),
    shots: int = 8,
    draws: int = 3,
    rows: int = 24,
    whole_answers: bool = False,
    folds: int = 3,
    template: Template | None = None,
    store: StoreOption = True,
    tokenizer: Any = None,
) -> SharedMap:
    """Learn one sparse mask from the training rows of several tasks, for use on new tasks.

    Args:
        tasks: Two or more tasks. A map carries over to new tasks of the same kind.
        site: Where in each block the latents are injected, as in ``fit``.
        segments: A divisor of the site's width. The default is the number of heads.
        search: ``"soft"``, ``"annealed"``, ``"gradient"``, ``"reinforce"`` or a search object.
        kind: ``"vector"`` learns where to inject each task's latents. ``"readers"`` learns which
            heads must attend to the demonstrations, as in ``masked_icl``.
        rest: For reading heads, what the other heads get of the demonstrations: nothing
            (``"hidden"``, the default) or their mean effect (``"mean"``).
        answer_latents: Give the map's vectors answer latents. Such a map, like a map of reading
            heads, imitates ICL on whole answers, and for it ``"soft"`` means ``"annealed"``.
        budget: How many positions the map keeps. A number below 1 is a fraction of all the
            positions.
        sparsity: The weight of the mean gate in the loss. The annealed search has no use for it.
        steps: The search's number of steps.
        strategy: The ``(alpha, beta)`` to inject with. The default adds the latents, which did
            better on tasks left out than ``(0, 1)``, which replaces the activations.
        shots: How many examples each draw of shots has. A task gives at most half of its rows, and
            no more than fit the model's context.
        draws: How many sets of shots to draw from each task.
        rows: How many other rows of each task to train on.
        whole_answers: Score every token of an answer, not only its first.
        folds: To estimate the accuracy on new tasks, the tasks are split into this many groups, and
            each group is scored under a map that is fitted without it. Each fold costs one more
            fit, and 0 skips the estimate.
    """
    began, adapter, tasks = time.perf_counter(), adapt(model, tokenizer), check_tasks(tasks)
    width, extractor = adapter.width(site), Extractor(adapter, template, store)
    segments = nearest_divisor(width, adapter.n_heads) if segments is None else segments
    check_segments(width, segments)
    shape = adapter.n_layers, int(segments)
    size = min(count_positions(budget, math.prod(shape)), math.prod(shape))
    _check_kind(kind, rest, answer_latents, (site, shape[1]) == ("aha", adapter.n_heads))
    imitates, ((alpha, beta),) = answer_latents or kind == "readers", as_strategies([strategy])
    if search == "annealed" or (imitates and search == "soft"):
        search = _ANNEALED[kind]
    search = _map_search(search, steps)
    loss: Any = "kl" if kind == "readers" else "kl+ce" if answer_latents else "ce"
    objective = Objective(loss, whole_answers=whole_answers or imitates)
    counts = {"shots": check_count("shots", shots, 2)}
    counts |= {"draws": check_count("draws", draws), "rows": check_count("rows", rows)}
    left_out = _deal(len(tasks), folds and check_count("folds", folds, 2), seed)
    if not 0 <= sparsity < math.inf:
        raise ValueError(f"sparsity={sparsity!r} must be a number, 0 or more.")

    sparsity = 0.0 if isinstance(search, Annealed) else sparsity
    settings = {"search": describe(search), "seed": seed, "budget": size, "sparsity": sparsity}
    settings |= counts | {"whole_answers": objective.whole_answers, "folds": len(left_out) - 1}
    blank = SharedMap(
        torch.zeros(shape),
        torch.zeros(shape),
        alpha,
        beta,
        site,
        "all" if imitates else "prompt",
        extractor.encoder.template,
        Fingerprint.of(adapter),
        tuple(task.name for task in tasks),
        settings,
        kind=kind,
        rest=rest or "hidden" if kind == "readers" else None,
        answer_latents=answer_latents,
    )

    drawn = [
        draw_from(extractor, task, blank, seed=seed, **counts)
        for task in track(tasks, "Reading the tasks")
    ]
    seen = (x for each in drawn for one in each for x, _ in one.whole([*one.shots, *one.rows]))
    blank = dataclasses.replace(blank, inputs=Origin().having_seen(seen).inputs)
    strategies = torch.tensor([(alpha, beta)] * len(left_out), device=adapter.device)
    if kind == "readers":
        turns = reader_steps(extractor, drawn, objective, seed)
    else:
        turns = vector_steps(
            BatchBuilder(extractor, site, blank.steer, objective, strategies), drawn
        )
    used = ~left_out.to(adapter.device)
    batches = [MixedBatch(parts, used[:, numbers], sparsity) for parts, numbers in turns]
    noise = noise_seed(seed, site, [shot for draws in drawn for shot in draws[0].shots])
    limit = size if isinstance(search, Reinforce | Annealed) else None
    runner = Runner(search, noise, strategies, shape, limit)
    trace = runner.trace(batches, may_drop=False)
    if not trace.steps or not trace.steps[-1].losses.isfinite().all():
        raise ValueError("The search ended on no finite loss. Try float32, or a smaller beta.")
    probs = trace.steps[-1].probs.cpu()
    masks, held_out = top_positions(probs, size), []
    for task, run in track(left_out.T.nonzero().tolist(), "Scoring tasks left out"):
        fold = dataclasses.replace(blank, mask=masks[run])
        make = fold.vector if kind == "vector" else fold.masked_icl
        try:
            held_out.append(_score(adapter, tasks[task], partial(make, store=store), drawn[task]))
        except NotApplicableError as error:  # A prompt that is too long mustn't lose the map.
            warnings.warn(f"The map has no estimate for {tasks[task].name}. {error}", stacklevel=3)
    return dataclasses.replace(
        blank,
        mask=masks[0],
        probs=probs[0],
        held_out=tuple(held_out),
        history=trace.curves()[:1],
        fit_seconds=time.perf_counter() - began,
    )


def _check_kind(kind: MapKind, rest: Rest | None, answer_latents: bool, is_heads: bool) -> None:
    check_choice("kind", kind, MapKind)
    check_choice("rest", rest or "hidden", Rest)
    if kind == "vector" and rest is not None:
        raise ValueError("rest is a setting of reading heads, so it needs kind='readers'.")
    if kind == "readers" and (answer_latents or not is_heads):
        raise ValueError(
            "A map of reading heads has one gate for each head, and no latents. Leave out site, "
            "segments and answer_latents."
        )


def check_tasks(given: Sequence[Task]) -> list[Task]:
    tasks: list[Any] = [given] if isinstance(given, Task | str) else list(given)
    if not all(isinstance(task, Task) for task in tasks):
        raise ValueError("fit_map takes a list of tasks, as dyvec_tl.load_task gives them.")
    if len(tasks) < 2:
        raise ValueError(
            f"A shared map needs at least two tasks, and got {len(tasks)}. On one, the mask can "
            "hold that task's answers, and shows nothing about its latents; use fit for that."
        )
    ((rows, copies),) = Counter(frozenset(task.train) for task in tasks).most_common(1)
    if copies > 1:
        name = next(task.name for task in tasks if frozenset(task.train) == rows)
        raise ValueError(
            f"The task {name!r} is given twice, but a shared map needs different tasks."
        )
    if small := [task for task in tasks if len(task.train) < 4]:
        raise ValueError(f"{small[0].name} has {len(small[0].train)} training rows; 4 are needed.")
    return tasks


def _map_search(given: str | Search, steps: int | None) -> Search:
    named = _SEARCHES.get(given, given) if isinstance(given, str) else given
    search = as_search(named, Circumstances(classification=False))
    if isinstance(search, Paper):
        raise ValueError(
            "The 'paper' search stays as printed, for one task and with no budget. Use 'reinforce'."
        )
    return search if steps is None else dataclasses.replace(search, steps=steps)


def _deal(n_tasks: int, folds: int, seed: int) -> Bool[Tensor, "run task"]:
    """Which tasks each run leaves out. The first run is the map itself, and leaves out none."""
    folds, order = min(folds, n_tasks), random.Random(seed).sample(range(n_tasks), n_tasks)
    left_out = torch.zeros(1 + folds, n_tasks, dtype=torch.bool)
    for fold in range(folds):
        left_out[1 + fold, order[fold::folds]] = True
    return left_out


def _score(adapter: Adapter, task: Task, make: Any, draws: list[Draw]) -> HeldOutTask:
    """The draws' rows may have been shortened for the search, but are scored whole."""
    first, *_ = draws = [draw for draw in draws if draw.shots.labels == task.labels]
    vector = make(adapter, Shots(first.whole(first.shots), task.labels))
    drawn = (row for draw in draws for row in draw.whole(draw.rows))
    rows = [row for row in dict.fromkeys(drawn) if row not in vector.shots]
    methods: dict[str, Any] = {
        "map": vector,
        "icl": Prompted(vector.template, vector.labels, tuple(vector.shots)),
    }
    results = score_methods(adapter, methods, rows, stop_when_wrong=True)
    return HeldOutTask(task.name, len(rows), results["map"].accuracy, results["icl"].accuracy)
