"""Whether other shots and other seeds give the same result (arXiv 2510.00845)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

import dyvec_tl as dv
from dyvec_tl.checks import check_count
from dyvec_tl.edits.edit import widen
from dyvec_tl.models.heads import Heads
from interp.analyses import arms, overlaps, sources
from interp.analyses.positions import (
    Map,
    Mapped,
    are_judged_by_effects,
    as_method,
    common_columns,
    labelled,
    mask_of,
    own_order,
    summed_by_head,
)
from interp.circuits.finding import circuit

Fit = Callable[[dv.Shots, int], arms.Steered]

NOISE_FIT = "fit to noise"


@dataclass(frozen=True, eq=False, repr=False)
class Stability:
    """What ``stability`` found.

    Attributes:
        accuracies: A row for each arm: ``"own"``, ``"other-shots"`` (their latents under the same
            gates), each refit, and any ``"fit to noise"``.
        pairs: ``overlap``'s table for the vector and its refits, or ``None`` without refits. Sparse
            masks are all cut to the smallest's size. For dense vectors, ``noise_overlap`` and
            ``noise_correlation`` are the higher of the two vectors' with the fit to noise.
        share: The fraction of those masks that hold each position. For dense vectors it is each
            column's share of the effects above 0, as a mean over the fits.
        refits: The refitted vectors, by the names of their arms.
        control: For a dense vector, the same search on latents of noise.
    """

    accuracies: pd.DataFrame
    pairs: pd.DataFrame | None = None
    share: Map | None = None
    refits: dict[str, arms.Steered] = field(default_factory=dict)
    control: dv.DyVec | None = None

    def __repr__(self) -> str:
        return "\n\n".join(repr(table) for table in self._tables())

    def _repr_html_(self) -> str:
        return "".join(table.to_html() for table in self._tables())

    def _tables(self) -> list[pd.DataFrame]:
        return [table.round(3) for table in (self.accuracies, self.pairs) if table is not None]


def stability(
    model: Any,
    vector: Mapped | Heads,
    task: dv.Task,
    rows: arms.TestRows | None = None,
    *,
    refits: int | None = None,
    fit: Fit | None = None,
    draws: int = 3,
    seed: int = 0,
    metric: arms.Metric = "accuracy",
    tokenizer: Any = None,
) -> Stability:
    """Test whether other shots give the same accuracy, and whether refits act in the same places.

    A sparse vector's places are its gates. A dense vector's are its effects, and one more fit, to
    latents of noise, shows how much of their agreement the search would give any latents.

    Args:
        vector: A vector, a circuit, a swap or a list of heads.
        rows: The default is the task's test rows.
        refits: How many more fits. Each has a new seed, and every other one, from the first, has
            new shots. The default is 2, or 0 if there is no fit to repeat.
        fit: Makes a vector from shots and a seed. The default repeats the vector's ``config``.
        draws: How many other sets of shots to read latents from, or to give a swap.
        metric: What the ``value`` columns measure: any ``score`` of ``dv.evaluate``.
    """
    adapter = dv.adapt(model, tokenizer)
    given = for_task(adapter, vector, task, seed)
    method = as_method(given, adapter)
    fit = fit or own_fit(adapter, method)
    refits = (2 if fit else 0) if refits is None else refits
    check_count("refits", refits, 0)
    check_count("draws", draws, 2)
    if refits and fit is None:
        raise ValueError("This vector holds no fit that can be repeated. Pass fit=, or refits=0.")

    fresh = _fresh_shots(method, task, max(draws, refits), seed)
    shown = dv.Prompted(method.template, None, tuple(shot for shots in fresh for shot in shots))
    rows = arms.examples(task if rows is None else rows, method, shown)
    first_seed, again = 1 + seed + method.seed, {}
    for number in range(refits):
        assert fit is not None
        keeps_shots = number % 2 == 1 and bool(method.shots)
        name = f"seed {first_seed + number}, {'same' if keeps_shots else 'new'} shots"
        again[name] = fit(method.shots if keeps_shots else fresh[number], first_seed + number)
    fits, control = {"own": method, **again}, None
    have_effects = all(one.effects is not None for one in fits.values())
    by_effects = bool(again) and have_effects and are_judged_by_effects(fits.values())
    if by_effects and isinstance(method, dv.DyVec) and own_fit(adapter, method):
        control = fit_to_noise(adapter, method, first_seed + refits)

    methods: dict[str, list[Any]] = {"own": [method]}
    if isinstance(method, dv.Intervention):
        methods |= sources.reread(adapter, method)
    methods["other-shots"] = [_with_shots(adapter, given, shots) for shots in fresh[:draws]]
    methods |= {name: [refit] for name, refit in again.items()}
    if control is not None:
        methods[NOISE_FIT] = [control]
    against = dict.fromkeys(methods, "own")
    if "reread" in methods:
        against["other-shots"] = "reread"
    accuracies = arms.arm_table(arms.score(adapter, methods, rows, metric), against)
    if not again:
        return Stability(accuracies)
    pairs, share = _of_effects(fits, control, seed) if by_effects else _of_gates(fits, seed)
    return Stability(accuracies, pairs, share, again, control)


def for_task(adapter: dv.Adapter, given: Any, task: dv.Task, seed: int) -> Any:
    """Something that can be run on the task's shots. A list of heads or a stored map gets some."""
    if not isinstance(task, dv.Task):
        raise ValueError(f"task must be a dv.Task, as dv.load_task gives, not {task!r:.60}.")
    is_stored = isinstance(given, dv.SharedMap)
    if is_stored and given.kind == "vector":
        return given.vector(adapter, task.sample(min(8, len(task.train)), seed))
    if is_stored or isinstance(given, list | tuple | set):
        # Heads that fail the circuit's own test are still the ones to judge.
        return circuit(adapter, task, heads=given, seed=seed).swap.replace(mask=given)
    if arms.is_instructed(as_method(given, adapter)):
        raise dv.NotApplicableError(
            "This swap has no demonstrations, so there are no other shots to try and no zero-shot "
            "to beat. Test its heads with interp.circuit(..., heads=), necessity or faithfulness."
        )
    return given


def fit_to_noise(adapter: dv.Adapter, vector: dv.DyVec, seed: int) -> dv.DyVec:
    """The vector's fit again, on Gaussian latents that are as long as its own at each position."""
    noisy = sources.with_noise(vector, torch.Generator().manual_seed(seed))
    given: dict[str, Any] = {"latents": noisy.latents, "answer_latents": noisy.answer_latents}
    return dv.fit(adapter, vector.shots, config=vector.config, seed=seed, **given)


def _of_effects(
    fits: Mapping[str, Any], control: dv.DyVec | None, seed: int
) -> tuple[pd.DataFrame, Map]:
    shares = {name: overlaps.shares_of(summed_by_head(x.effects, x)) for name, x in fits.items()}
    controls = {} if control is None or control.effects is None else {NOISE_FIT: control}
    table = overlaps.compare({**fits, **controls}, seed)
    is_control = table["second"] == NOISE_FIT
    pairs, with_noise = (
        table[~is_control].reset_index(drop=True),
        table[is_control].set_index("first"),
    )
    for column in ("overlap", "correlation"):
        each = [pairs[side].map(with_noise[column]) for side in ("first", "second")]
        pairs[f"noise_{column}"] = np.maximum(*each)
    return pairs, labelled(_mean_map(shares), "mean share of the effects", fits["own"])


def _of_gates(fits: Mapping[str, arms.Steered], seed: int) -> tuple[pd.DataFrame, Map]:
    masks = _at_equal_size(fits, torch.Generator().manual_seed(seed))
    share = labelled(_mean_map(masks), "share of the masks", fits["own"])
    return overlaps.compare(fits, seed, masks), share


def _mean_map(maps: Mapping[str, Map]) -> Map:
    columns = common_columns(*maps.values())
    return torch.stack([widen(one, columns) for one in maps.values()]).mean(0)


def _with_shots(adapter: dv.Adapter, given: Any, shots: dv.Shots) -> arms.Steered:
    if isinstance(given, dv.Intervention):
        return sources.with_latents(given, sources.read(adapter, given, shots))
    if not isinstance(given, dv.MaskedICL):  # A circuit can answer new shots as its rival does.
        return given.masked_icl(adapter, shots)
    masking = given.masking
    if masking.rival == tuple(given.shots):  # The rival is another template on the same shots.
        masking = masking._replace(rival=tuple(shots))
    return replace(given, shots=shots, masking=masking)


def own_fit(adapter: dv.Adapter, vector: arms.Steered) -> Fit | None:
    """The vector's fit, if its record is enough to repeat it."""
    config = vector.config if isinstance(vector, dv.DyVec) else None
    if config is None or config.needs:
        return None
    return lambda shots, seed: dv.fit(
        adapter, shots, config=config, seed=seed, template=vector.template
    )


def _fresh_shots(vector: arms.Steered, task: dv.Task, count: int, seed: int) -> list[dv.Shots]:
    """Draws that aren't the vector's own, which one of these seeds may well have given."""
    drawn = [sources.shots_like(vector, task, seed + n) for n in range(1, count + 2)]
    drawn.sort(key=lambda shots: set(shots) == set(vector.shots))
    return [dv.Shots(list(shots), vector.labels) for shots in drawn[:count]]


def _at_equal_size(named: Mapping[str, arms.Steered], generator: torch.Generator) -> dict[str, Map]:
    """Each one's first positions, as a binary mask. Soft gates count for their sum."""
    fraction = min(float(mask_of(vector).mean()) for vector in named.values())
    masks = {}
    for name, vector in named.items():
        mask = torch.zeros_like(mask_of(vector))
        mask.view(-1)[own_order(vector, generator)[: max(1, round(fraction * mask.numel()))]] = 1
        masks[name] = mask
    return masks
