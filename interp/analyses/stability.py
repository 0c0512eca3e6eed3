"""Whether other shots and other seeds give the same result (arXiv 2510.00845)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch

import dyvec_tl as dv
from dyvec_tl.checks import check_count
from dyvec_tl.edits.segments import widen
from interp.analyses import arms, sources
from interp.analyses.overlaps import compare_masks
from interp.analyses.positions import (
    Map,
    Mapped,
    check,
    common_columns,
    mask_of,
    own_order,
    unit_of,
)
from interp.circuits.result import Circuit

Fit = Callable[[dv.Shots, int], arms.Steered]


@dataclass(frozen=True, eq=False, repr=False)
class Stability:
    """What ``stability`` found.

    Attributes:
        accuracies: A row for each arm: ``"own"``, ``"other-shots"`` (their latents under the same
            gates), and each refit.
        pairs: ``overlap``'s table for the vector and its refits, all cut to the smallest's size.
            ``None`` without refits, as ``share`` is.
        share: The fraction of those masks that hold each position.
        refits: The refitted vectors, by the names of their arms.
        unit: What a column of ``share`` is.
    """

    accuracies: pd.DataFrame
    pairs: pd.DataFrame | None
    share: Map | None
    refits: dict[str, arms.Steered]
    unit: str = "segment"

    def __repr__(self) -> str:
        return "\n\n".join(repr(table) for table in self._tables())

    def _repr_html_(self) -> str:
        return "".join(table.to_html() for table in self._tables())

    def _tables(self) -> list[pd.DataFrame]:
        return [table.round(3) for table in (self.accuracies, self.pairs) if table is not None]


def stability(
    model: Any,
    vector: Mapped,
    task: dv.Task,
    rows: arms.Rows | None = None,
    *,
    refits: int | None = None,
    fit: Fit | None = None,
    draws: int = 3,
    seed: int = 0,
    metric: arms.Metric = "accuracy",
    tokenizer: Any = None,
) -> Stability:
    """Test whether other shots give the same accuracy, and whether refits give the same mask.

    Args:
        vector: A vector, masked ICL or a circuit. A shared map or a list of heads gets 8 shots.
        rows: The default is the task's test rows.
        refits: How many more fits. Each has a new seed, and every other one, from the first, has
            new shots. The default is 2, or 0 if there is no fit to repeat.
        fit: Makes a vector from shots and a seed. The default repeats the vector's ``config``.
        draws: How many other sets of shots to read latents from, or to give masked ICL.
        metric: What the ``value`` columns measure: any ``score`` of ``dv.evaluate``.
    """
    if not isinstance(task, dv.Task):
        raise ValueError(f"task must be a dv.Task to draw shots from, not {task!r:.60}.")
    adapter, rows = dv.adapt(model, tokenizer), arms.examples(task.test if rows is None else rows)
    method = sources.for_task(adapter, vector, task, seed)
    check(method, adapter, takes_readers=True)
    fit = fit or own_fit(adapter, method)
    refits = (2 if fit else 0) if refits is None else refits
    check_count("refits", refits, 0)
    check_count("draws", draws, 2)
    if refits and fit is None:
        raise ValueError("This vector holds no fit that can be repeated. Pass fit=, or refits=0.")

    fresh = _fresh_shots(method, task, max(draws, refits), seed)
    first_seed, again = 1 + seed + method.seed, {}
    for number in range(refits):
        assert fit is not None
        keeps_shots = number % 2 == 1 and bool(method.shots)
        name = f"seed {first_seed + number}, {'same' if keeps_shots else 'new'} shots"
        again[name] = fit(method.shots if keeps_shots else fresh[number], first_seed + number)

    methods = {"own": [method]}
    if isinstance(method, dv.Intervention):
        methods |= sources.reread(adapter, method)
    methods["other-shots"] = [_with_shots(adapter, method, shots) for shots in fresh[:draws]]
    methods |= {name: [refit] for name, refit in again.items()}
    against = dict.fromkeys(methods, "own")
    if "reread" in methods:
        against["other-shots"] = "reread"
    accuracies = arms.arm_table(arms.score(adapter, methods, rows, metric), against)
    if not again:
        return Stability(accuracies, None, None, again)
    named = {"own": method, **again}
    masks = _at_equal_size(named, torch.Generator().manual_seed(seed))
    columns = common_columns(*masks.values())
    share = torch.stack([widen(mask, columns) for mask in masks.values()]).mean(0)
    unit = unit_of(method) if columns == method.segments else "segment"
    return Stability(accuracies, compare_masks(named, masks, seed), share, again, unit)


def _with_shots(adapter: dv.Adapter, method: arms.Steered, shots: dv.Shots) -> arms.Steered:
    if isinstance(method, dv.Intervention):
        return sources.with_latents(method, sources.read(adapter, method, shots))
    if isinstance(method, Circuit):
        return method.masked_icl(adapter, shots)
    how: dict[str, Any] = {"rest": method.rest}
    if method.masking.rival:  # Only its demonstrations are known of the rival, so they stay.
        how = {"rival": method.masking.rival, "roles": method.masking.roles}
    return dv.masked_icl(adapter, shots, method.mask, template=method.template, **how)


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
