"""Latents from other prompts and tasks, and the test that puts them in place of a vector's own."""

import random
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

import dyvec_tl as dv
from dyvec_tl.checks import check_count
from dyvec_tl.edits.edit import widen
from dyvec_tl.methods.latents import mean_latents
from dyvec_tl.tasks.examples import shuffle_outputs
from interp.analyses import arms
from interp.analyses.positions import as_vector, noise_like, plain, sites_of

_READ_ARMS = ("other-task", "zero-shot", "shuffled-labels")
Latents = Mapping[str, Float[Tensor, "part layer d"]]
"""For each site: the latents, and then the answer latents if the vector has any there."""

_DEMO_TASKS = ("demo-antonym", "demo-capitalize", "demo-present-past", "demo-sentiment")
_SAME_TASK = 0.8  # The share of their common inputs on which two tasks give the same output.
_SAME_LATENTS = 0.05  # A relative error that half precision stays within.


@torch.no_grad()
def controls(
    model: Any,
    vector: dv.Intervention,
    rows: arms.TestRows,
    others: Iterable[dv.Task] | None = None,
    *,
    draws: int = 5,
    seed: int = 0,
    metric: arms.Metric = "accuracy",
    tokenizer: Any = None,
) -> pd.DataFrame:
    """Test whether the latents carry the task: keep the gates, and inject other latents.

    The arms are ``"own"``, ``"other-task"``, ``"noise"`` (as long as each position's latent),
    ``"zero-shot"`` (read from the shots' inputs alone), ``"shuffled-labels"`` (from the shots, with
    their outputs dealt out once at random) and ``"unsteered"``. Without shots, the two that need
    them are left out.

    ``difference`` is from the arm in ``against``. That is ``"own"``, unless the vector's latents
    aren't its shots' mean activations, as in a Function Vector or a sum. Then the arms that are
    read from prompts are set against ``"reread"``: the shots' latents, read in the same way.

    Args:
        others: The tasks for ``"other-task"``, which is their mean. The default is the demo tasks.
        draws: How many draws of noise to average.
        metric: What the ``value`` columns measure: any ``score`` of ``dv.evaluate``.
    """
    check_count("draws", draws, 2)
    adapter = dv.adapt(model, tokenizer)
    vector = as_vector(vector, adapter)
    rows = arms.examples(rows, vector)
    tasks = other_tasks(others, [*vector.shots, *rows], "others")
    controlled = partial(control, adapter, vector, seed=seed)
    generator = torch.Generator().manual_seed(seed)
    methods: dict[str, list[Any]] = {"own": [vector], **reread(adapter, vector)}
    methods["other-task"] = [controlled("other-task", other=task) for task in tasks]
    methods["noise"] = [with_noise(vector, generator) for _ in range(draws)]
    if len(vector.shots) > 1:
        methods |= {source: [controlled(source)] for source in ("zero-shot", "shuffled-labels")}
    methods["unsteered"] = [arms.zero_shot(vector)]

    against, coverings = dict.fromkeys(methods, "own"), {"other-task": arms.Covering.THESE_DRAWS}
    if "reread" in methods:  # Then the vector's own latents may be no more than a draw of noise.
        against |= dict.fromkeys(_READ_ARMS, "reread")
        coverings["noise"] = arms.Covering.ONE_MORE_DRAW
    return arms.arm_table(arms.score(adapter, methods, rows, metric), against, coverings)


def as_tasks(tasks: Iterable[dv.Task], name: str) -> list[dv.Task]:
    found = [tasks] if isinstance(tasks, dv.Task | str) else list(tasks)
    if not found or not all(isinstance(task, dv.Task) for task in found):
        raise ValueError(f"{name} must list one or more tasks, as dv.load_task gives them.")
    return found  # type: ignore[return-value]


def other_tasks(
    given: Iterable[dv.Task] | None, own: Sequence[dv.Example], name: str
) -> list[dv.Task]:
    """The tasks, or else the demo tasks, without any that answers as the ``own`` rows do."""
    tasks = list(map(dv.load_task, _DEMO_TASKS)) if given is None else as_tasks(given, name)
    same = [task for task in tasks if is_same_task(task, own)]
    if given is None:  # Another data set of the same labels shares no inputs, but is no control.
        outputs = {row.output.casefold() for row in own}
        same += [task for task in tasks if task.labels and outputs <= set(task.labels)]
    if all(task in same for task in tasks):
        raise ValueError(f"{name} holds only the vector's own task. It needs other tasks.")
    if same and given is not None:
        message = f"{same[0].name!r} is the vector's own task, so it is left out of {name}."
        warnings.warn(message, stacklevel=3)
    return [task for task in tasks if task not in same]


def shots_like(vector: dv.Intervention | dv.MaskedICL, task: dv.Task, seed: int) -> dv.Shots:
    """As many of the task's rows as the vector has shots, or 8 if it has none."""
    return task.sample(min(max(len(vector.shots) or 8, 2), len(task.train)), seed)


def read(
    adapter: dv.Adapter,
    vector: dv.Intervention,
    shots: Sequence[dv.Example],
    source: str = "eqr",
    seed: int = 0,
    store: bool = True,
) -> Latents:
    """The mean latents at the vector's sites, from the prompts that ``source`` makes of the shots.

    The controls and the studies both read here. ``docs/studies.md`` says what each source is.
    """
    rng, size = random.Random(seed), vector.shots_per_prompt
    shots = _mislabelled(shots, rng) if source == "shuffled-labels" else shots
    options: dict[str, Any] = {
        "template": vector.template,
        "shots_per_prompt": size,
        "store": store,
    }
    options["prompts"] = _prompts(source, shots if source == "zero-shot" else shots[:size], rng)
    answering = {edit.site for edit in vector.edits if edit.answer_latents is not None}

    def mean(site: str) -> Tensor:
        at: Any = "both" if site in answering else "prompt"
        latents = plain(mean_latents(dv.extract_latents(adapter, shots, site, at=at, **options)))
        return latents if at == "both" else latents[None]

    return {site: mean(site) for site in sites_of(vector)}


def control(
    adapter: dv.Adapter,
    vector: dv.Intervention,
    source: str,
    seed: int,
    other: dv.Task | None = None,
    store: bool = True,
) -> dv.Intervention:
    """The vector's gates and strategy, with the latents of ``source``."""
    if source == "noise":
        return with_noise(vector, torch.Generator().manual_seed(seed))
    shots = (
        shots_like(vector, other, seed) if other and source == "other-task" else vector.read_shots
    )
    return with_latents(vector, read(adapter, vector, shots, source, seed, store))


def with_noise(vector: dv.Intervention, generator: torch.Generator) -> dv.Intervention:
    def noisy(edit: dv.Edit) -> dv.Edit:
        parts = [noise_like(part, edit.mask.shape[1], generator) for part in _parts(edit)]
        return edit.with_latents(parts)

    return vector.with_edits(map(noisy, vector.edits))


def with_latents(vector: dv.Intervention, latents: Latents) -> dv.Intervention:
    return vector.with_edits(edit.with_latents(latents[edit.site]) for edit in vector.edits)


def _parts(edit: dv.Edit) -> list[Tensor]:
    return [plain(part) for part in (edit.latents, edit.answer_latents) if part is not None]


def reread(adapter: dv.Adapter, vector: dv.Intervention) -> dict[str, list[dv.Intervention]]:
    """The arm with its shots' mean latents, if those aren't what the vector injects.

    A Function Vector's latents, say, are of another kind and size than ``read`` gives. Other
    prompts' latents would lose to them for that reason alone, so they are compared with this arm.
    """
    if len(vector.shots) < 2:
        return {}
    latents = read(adapter, vector, vector.read_shots)
    for edit in vector.edits:
        gates = widen(plain(edit.mask), edit.latents.shape[1])
        for own, read_anew in zip(_parts(edit), latents[edit.site], strict=False):
            if (gates * (read_anew - own)).norm() > _SAME_LATENTS * (gates * own).norm():
                return {"reread": [with_latents(vector, latents)]}
    return {}


def _prompts(source: str, shots: Sequence[dv.Example], rng: random.Random) -> list[Any] | None:
    """``None`` stands for the rotations."""

    def shuffled(items: Sequence[dv.Example]) -> list[dv.Example]:
        return rng.sample(list(items), len(items))

    if source == "zero-shot":
        return [([], shot) for shot in shots]
    if source == "partial":
        return [(shuffled(shown), query) for shown, query in dv.rotations(shots)]
    if source == "full" or source.startswith("random-"):
        count = len(shots) if source == "full" else int(source.removeprefix("random-"))
        return [(order[:-1], order[-1]) for order in (shuffled(shots) for _ in range(count))]
    return None


def _mislabelled(shots: Sequence[dv.Example], rng: random.Random) -> list[dv.Example]:
    """A shuffle that changes something, which with few shots a first try may not."""
    dealt = list(shots)
    while dealt == list(shots) and len({shot.output for shot in shots}) > 1:
        dealt = shuffle_outputs(shots, rng)
    return dealt


def is_same_task(task: dv.Task, own: Sequence[dv.Example]) -> bool:
    rows = {*task.train, *task.test}
    inputs = {row.input for row in rows}
    common = {row for row in own if row.input in inputs}
    return len(common) > 1 and len(common & rows) > _SAME_TASK * len(common)
