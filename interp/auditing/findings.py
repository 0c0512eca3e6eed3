"""What the tests show, in sentences. A claim is shown only if its 95% intervals exclude zero."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

import dyvec_tl as dv
from interp.analyses.arms import difference
from interp.analyses.positions import mask_of
from interp.analyses.stability import Stability

_CONTROLS = {
    "other-task": "other tasks' latents",
    "noise": "noise",
    "zero-shot": "zero-shot latents",
}

Reading = tuple[bool | None, str]
"""Whether the claim is shown, or ``None`` if it wasn't tested; and the evidence."""


class Finding(NamedTuple):
    claim: str
    verdict: str
    evidence: str


def read_findings(
    vector: dv.Intervention, results: Mapping[str, Any], skipped: Mapping[str, str]
) -> list[Finding]:
    claims: list[tuple[str, str, Any]] = [
        ("The vector beats zero-shot.", "evaluate", _works),
        ("Its positions beat random ones.", "faithfulness", lambda t: _positions(t, vector)),
        ("In-context learning needs its positions.", "necessity", _necessary),
        ("Its latents carry the task.", "controls", _latents),
        ("Its latents depend on the shots' labels being right.", "controls", _labels),
        ("It helps under each other template that was tried.", "portability", _portable),
        ("Another fit finds a like map.", "stability", _stable),
        ("It harms ordinary text.", "strength_sweep", _harmful),
    ]
    findings = []
    for claim, analysis, read in claims:
        shown, evidence = (
            (None, skipped[analysis]) if analysis in skipped else read(results[analysis])
        )
        verdict = "not tested" if shown is None else "shown" if shown else "not shown"
        findings.append(Finding(claim, verdict, evidence))
    return findings


def _works(results: Mapping[str, dv.Evaluation]) -> Reading:
    own = results["vector"]
    gaps = {name: difference([own], other) for name, other in results.items() if other is not own}
    against = " and ".join(f"{_points(*gap)} against {name}" for name, gap in gaps.items())
    evidence = f"It gets {own.accuracy:.0%} of {own.n} rows right: {against}."
    if own.collapsed is not None:
        return False, f"{evidence} But it gives nearly every row the label {own.collapsed!r}."
    return gaps["zero-shot"].low > 0, evidence


def _positions(table: pd.DataFrame, vector: dv.Intervention) -> Reading:
    mask = mask_of(vector)
    if mask.min() == mask.max():
        return None, "Every position has the same gate, so there is no other map of its size."
    size = int(mask.count_nonzero())
    at_size = table[table["size"] == size].set_index("ranking")
    random, norms = at_size.loc["random"], at_size.loc["norms"]
    return random["difference_high"] < 0, (
        f"With the same gates, {size} in all, random positions score {_gap(random)} against its "
        f"own, and those with the longest latents {_gap(norms)}."
    )


def _necessary(table: pd.DataFrame) -> Reading:
    arms = table.set_index("arm")
    intact, chosen = arms.loc["intact"], arms.loc["chosen"]
    is_layers = "other-layers" in arms.index
    control = arms.loc["other-layers" if is_layers else "shuffled"]
    name = "other layers" if is_layers else "maps shuffled within each layer"
    return intact["difference_low"] > 0 and control["difference_low"] > 0, (
        f"Ablating them takes ICL from {intact['accuracy']:.0%} to {chosen['accuracy']:.0%}. "
        f"Ablating {name} leaves {control['accuracy']:.0%}, or {_gap(control)} against that."
    )


def _latents(table: pd.DataFrame) -> Reading:
    arms = table.set_index("arm")
    tried = {name: arms.loc[arm] for arm, name in _CONTROLS.items() if arm in arms.index}
    gaps = "; ".join(f"{name}, {_gap(arm)}" for name, arm in tried.items())
    evidence = f"Under the same gates, against the task's own: {gaps}."
    if "reread" in arms.index:
        evidence += (
            " Its latents aren't its shots' mean activations, so those read from prompts are set "
            f"against that mean, which scores {arms.loc['reread', 'accuracy']:.0%}."
        )
    return all(arm["difference_high"] < 0 for arm in tried.values()), evidence


def _labels(table: pd.DataFrame) -> Reading:
    arms = table.set_index("arm")
    if "shuffled-labels" not in arms.index:
        return None, "The vector holds no shots whose labels could be shuffled."
    arm = arms.loc["shuffled-labels"]
    return arm["difference_high"] < 0, f"Latents from one shuffle of them score {_gap(arm)}."


def _portable(table: pd.DataFrame) -> Reading:
    others = table[~table["own"]]
    helped = int((others["gain_low"] > 0).sum())
    evidence = f"It beats zero-shot under {helped} of {len(others)}, and scores "
    evidence += _span(others["accuracy"])
    if others["icl_accuracy"].notna().all():
        evidence += f" where ICL scores {_span(others['icl_accuracy'])}"
    return helped == len(others), evidence + "."


def _stable(result: Stability) -> Reading:
    shots = result.accuracies.set_index("arm").loc["other-shots"]
    frozen = f"Other shots' latents, under the same gates, score {_gap(shots)}."
    if result.pairs is None:
        return None, f"The search wasn't run again. {frozen}"
    pairs = result.pairs
    passed = int((pairs["p_value"] < 0.05).sum())
    return passed == len(pairs), (
        f"Over {len(result.refits) + 1} fits, the maps' mean overlap is "
        f"{pairs['overlap'].mean():.2f}, where 1 is the same map and shuffles within layers give "
        f"{pairs['chance_within_layers'].mean():.2f}. Pairs above chance: {passed} of "
        f"{len(pairs)}. {frozen}"
    )


def _harmful(table: pd.DataFrame) -> Reading:
    row = table.set_index("strength").loc[1.0]
    return row["harm_low"] > 0, (
        f"Applied in mid-sentence, it moves the next word's loss by {row['harm']:+.2f} nats "
        f"[{row['harm_low']:+.2f}, {row['harm_high']:+.2f}]."
    )


def _gap(arm: pd.Series) -> str:
    return _points(arm["difference"], arm["difference_low"], arm["difference_high"])


def _points(value: float, low: float, high: float) -> str:
    return f"{100 * value:+.0f} points [{100 * low:+.0f}, {100 * high:+.0f}]"


def _span(accuracies: pd.Series) -> str:
    return " to ".join(dict.fromkeys(f"{end:.0%}" for end in (accuracies.min(), accuracies.max())))
