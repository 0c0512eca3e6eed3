"""What the tests show, in sentences, each of which names the two things that it compares.

``docs/analysis.md`` gives the rule for each verdict.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import dyvec_tl as dv
from dyvec_tl.evaluation.ability import shortcoming
from dyvec_tl.evaluation.intervals import BOUNDS, student
from interp.analyses import arms
from interp.analyses.positions import mask_of, strongest_columns
from interp.analyses.stability import Stability

SHOWN, CONTRADICTED, NOT_SHOWN, NOT_TESTED = "shown", "contradicted", "not shown", "not tested"
_ABOVE_NOISE = 0.2  # How much more two fits' effects must correlate than with a fit to noise.
# A difference has to pass this much, plus this share of the gain over zero-shot, to count.
_SMALLEST, _SMALLEST_SHARE = 0.01, 0.05
_NATS = ("log-prob", "logit-difference", "kl")
_METRICS = {
    "log-prob": "the answer's log-probability",
    "logit-difference": "the logit difference",
    "kl": "the KL divergence from ICL",
    "first-token": "first-token accuracy",
    "token-f1": "token F1",
    "json": "JSON equality",
}
_CONTROLS = {
    "other-task": "Other tasks' latents",
    "noise": "Noise",
    "zero-shot": "Zero-shot latents",
}

Reading = tuple[str, str]
"""A verdict, and the evidence for it."""


class Finding(NamedTuple):
    claim: str
    verdict: str
    evidence: str
    test: str


class _UntestedError(Exception):
    """Why a claim has no verdict."""


class Findings:
    """Reads one audit's results."""

    def __init__(
        self,
        vector: arms.Steered,
        task: dv.Task,
        results: Mapping[str, Any],
        skipped: Mapping[str, str],
    ) -> None:
        self.vector, self.task, self.results, self.skipped = vector, task, results, skipped
        self.name = "the swap" if isinstance(vector, dv.MaskedICL) else "the vector"
        self.columns = strongest_columns(vector)
        found = results["evaluate"]
        self.metric = [*found["vector"].scores][-1]
        self.scored = {name: result.by(self.metric) for name, result in found.items()}

    def all(self) -> list[Finding]:
        name, on = _opening(self.name), f"on {_METRICS.get(self.metric, self.metric)}"
        places = "the mask's positions" if self.columns is None else "the columns of largest effect"
        repeats = (
            "Refitting selects more of the same positions than chance does."
            if self.columns is None
            else "Refitting puts the effects in the same places, and fitting to noise doesn't."
        )
        claims: dict[str, tuple[str, Callable[[], Reading]]] = {
            "gain": (f"{name} beats zero-shot {on}.", self._gain),
            "positions": (f"{_opening(places)} beat random ones {on}.", self._positions),
            "necessity": (
                f"In-context learning needs {places} more than others, {on}.",
                self._necessity,
            ),
            "latents": (f"The task's own latents beat control latents {on}.", self._latents),
            "labels": (
                f"Latents from the right labels beat those from shuffled ones {on}.",
                self._labels,
            ),
            "templates": (
                f"{name} beats the unsteered model {on} under each other template that was tried.",
                self._templates,
            ),
            "stability": (repeats, self._stable),
            "harm": (f"{name} harms ordinary text, compared with the unsteered model.", self._harm),
        }
        return [Finding(claim, *_attempt(read), test) for test, (claim, read) in claims.items()]

    def _gain(self) -> Reading:
        own, zero_shot = self.scored["vector"], self.scored["zero-shot"]
        self._require_varied_rows()
        gaps = {
            other: arms.values([own], result)
            for other, result in self.scored.items()
            if other != "vector"
        }
        evidence = " ".join(
            self._compared(self.name, other, row, own.accuracy, self.scored[other].accuracy)
            for other, row in gaps.items()
        )
        verdict = self._decide([(gaps["zero-shot"], 1)], "ICL" if "ICL" in gaps else "vector")
        if verdict != SHOWN:
            return verdict, evidence
        if doubt := self._doubt(own):
            return NOT_SHOWN, f"{evidence} {doubt}"
        if self.metric in _NATS and not arms.difference([own], zero_shot).low > 0:
            evidence += (
                f" This doesn't show that {self.name} does the task: its accuracy isn't clearly "
                "above zero-shot's."
            )
        return SHOWN, evidence

    def _doubt(self, own: dv.Evaluation) -> str | None:
        """A way to gain on zero-shot without the task, which the results don't rule out."""
        if own.collapsed is not None:
            return f"But {self.name} gives nearly every row the label {own.collapsed!r}."
        if own.labels and not _separates_labels(own):
            return "But its scores aren't shown to favour each row's label over other rows' labels."
        controls = self._table("controls") if "controls" in self.results else pd.DataFrame()
        if "reread" in controls.index and self._decide([(controls.loc["noise"], -1)]) != SHOWN:
            return "But noise of the same length isn't shown to gain less than its latents do."
        return None

    def _positions(self) -> Reading:
        table = self._table("placement")
        if self.columns is None:
            size = int(mask_of(self.vector).count_nonzero())
            names = "as many other positions at random", f"the mask's {size:,}"
        else:
            size = int(self.columns.sum())
            names = (
                "the vector cut to as many other columns",
                f"the same cut to its {size} of largest effect",
            )
        evidence = self._against(*names, table.loc["elsewhere"], table)
        if "floored" in table.index:
            floored = describe_gap(self.metric, table.loc["floored"])
            evidence += (
                " Some draws do worse than zero-shot, which is mere damage. The verdict counts "
                f"those as zero-shot, which gives {floored}."
            )
        decisive = table.loc["floored" if "floored" in table.index else "elsewhere"]
        return self._if_it_gains(self._decide([(decisive, -1)]), evidence)

    def _necessity(self) -> Reading:
        table = self._table("necessity")
        self._require_sparse()
        self._require_varied_rows()
        is_layers = "other-layers" in table.index
        intact, control = (
            table.loc["intact"],
            table.loc["other-layers" if is_layers else "shuffled"],
        )
        others = "other layers" if is_layers else "other positions of the nearest layers"
        ablated = "ICL with the mask's positions ablated"
        if self.columns is not None:
            others = "other layers" if is_layers else "other columns of the nearest layers"
            ablated = f"ICL with the {int(self.columns.sum())} columns of largest effect ablated"
        evidence = self._against("intact ICL", ablated, intact, table)
        evidence += " " + self._against(f"ICL with {others} ablated", ablated, control, table)
        verdict = self._decide([(intact, 1), (control, 1)], "ICL")
        results = self.results["evaluate"]
        if self._decide([(table.loc["all"], 1)], "ICL") == SHOWN:
            everything = self._against("ICL with all ablated", ablated, table.loc["all"], table)
            return NOT_SHOWN, f"{evidence} {everything} A fall below that is damage."
        lacking = shortcoming(results["ICL"], results["zero-shot"])
        if verdict == SHOWN and lacking and lacking.cause == "strong zero-shot":
            return NOT_SHOWN, f"{evidence} But the task isn't shown to need demonstrations."
        return verdict, evidence

    def _latents(self) -> Reading:
        table = self._own_latents()
        tried = {name: table.loc[arm] for arm, name in _CONTROLS.items()}
        said = [self._against(name, "the task's own", row, table) for name, row in tried.items()]
        return self._if_it_gains(self._decide((row, -1) for row in tried.values()), " ".join(said))

    def _labels(self) -> Reading:
        table, known = self._own_latents(), {*self.task.train, *self.task.test}
        inputs = {row.input for row in known}
        if wrong := [
            shot for shot in self.vector.shots if shot.input in inputs and shot not in known
        ]:
            raise _UntestedError(
                f"The task gives other outputs than {len(wrong)} of the shots have."
            )
        row = table.loc["shuffled-labels"]
        evidence = self._against("latents from one shuffle", "the right labels'", row, table)
        return self._if_it_gains(self._decide([(row, -1)]), evidence)

    def _templates(self) -> Reading:
        table = self._result("portability")
        self._require_varied_rows()
        others = table[~table["own"]]
        verdicts = [self._decide([(row, 1)]) for _, row in others.iterrows()]
        evidence = (
            f"{_opening(self.name)} beats the unsteered model under {verdicts.count(SHOWN)} of "
            f"{len(others)} templates, and loses to it under {verdicts.count(CONTRADICTED)}. Its "
            f"accuracy there is {_span(others['accuracy'])}, against the unsteered model's "
            f"{_span(others['zero_shot_accuracy'])}"
        )
        if others["icl_accuracy"].notna().all():
            evidence += f" and ICL's {_span(others['icl_accuracy'])}"
        verdict = self._decide((row, 1) for _, row in others.iterrows())
        return self._if_it_gains(verdict, evidence + ".")

    def _stable(self) -> Reading:
        result: Stability = self._result("stability")
        table = result.accuracies.set_index("arm")
        frozen = self._against("other shots", "these shots", table.loc["other-shots"], table)
        frozen = f"Under the same gates, {frozen[0].lower()}{frozen[1:]}"
        if (pairs := result.pairs) is None:
            return NOT_TESTED, f"The search wasn't run again. {frozen}"
        if "noise_correlation" in pairs:
            verdict, evidence = _effects_repeat(pairs)
            return verdict, f"{evidence} {frozen}"
        self._require_sparse()
        passed = int((pairs["p_value"] < 0.05).sum())
        return SHOWN if passed == len(pairs) else NOT_SHOWN, (
            f"The {len(result.refits) + 1} fits' masks have a mean Jaccard overlap of "
            f"{pairs['overlap'].mean():.2f}, against {pairs['chance_within_layers'].mean():.2f} "
            f"for masks shuffled within layers. {passed} of {len(pairs)} pairs are above "
            f"chance. {frozen}"
        )

    def _harm(self) -> Reading:
        row = self._result("strength_sweep").set_index("strength").loc[1.0]
        low, high = row["harm_low"], row["harm_high"]
        interval = f"[{low:+.2f}, {high:+.2f}]" if math.isfinite(low) else "in every sentence"
        return _verdict([(low, high)], _SMALLEST), (
            f"In mid-sentence, the next word's loss with {self.name} minus its loss without is "
            f"{row['harm']:+.2f} nats {interval}."
        )

    def _if_it_gains(self, verdict: str, evidence: str) -> Reading:
        """To beat a control says little, if the method is no better than no method."""
        self._require_varied_rows()
        if verdict == SHOWN and self._gain()[0] != SHOWN:
            return NOT_SHOWN, f"{evidence} But {self.name} isn't shown to beat zero-shot."
        return verdict, evidence

    def _decide(self, rows: Iterable[tuple[Any, int]], gainer: str = "vector") -> str:
        """The verdict on differences that each support the claim if they have their sign."""
        gain = abs(self.scored[gainer].score - self.scored["zero-shot"].score)
        signed = [(row, sign * arms.sign_of(self.metric)) for row, sign in rows]
        ends = [
            (s * row["value_difference_low"], s * row["value_difference_high"]) for row, s in signed
        ]
        return _verdict(ends, _SMALLEST + _SMALLEST_SHARE * gain)

    def _against(self, first: str, second: str, row: pd.Series, table: pd.DataFrame) -> str:
        accuracies = row["accuracy"], table.loc[row["against"], "accuracy"]
        return self._compared(first, second, row, *accuracies)

    def _compared(self, first: str, second: str, row: Any, ours: float, theirs: float) -> str:
        gap = describe_gap(self.metric, row)
        accuracy = f"with accuracy {ours:.0%} against {theirs:.0%}"
        return f"{_opening(first)} minus {second}: {gap}, {accuracy}."

    def _result(self, analysis: str) -> Any:
        if analysis in self.skipped:
            raise _UntestedError(self.skipped[analysis])
        return self.results[analysis]

    def _table(self, analysis: str) -> pd.DataFrame:
        return self._result(analysis).set_index("arm")

    def _own_latents(self) -> pd.DataFrame:
        table = self._table("controls")
        if "shuffled-labels" not in table.index:
            raise _UntestedError("The vector holds no shots to read control latents from.")
        if "reread" in table.index:
            raise _UntestedError(
                "The vector's latents aren't its shots' mean activations, so latents that are read "
                "from other prompts are no like-for-like control for them."
            )
        return table

    def _require_sparse(self) -> None:
        if "placement" in self.skipped:
            raise _UntestedError(self.skipped["placement"])

    def _require_varied_rows(self) -> None:
        if len({row.output for row in self.task.test}) == 1:
            raise _UntestedError(
                "All the test rows have the same label, so a constant answer would pass."
            )


def too_dense(vector: arms.Steered) -> str | None:
    """Why no test of where the mask lies could mean anything, if that is so."""
    columns = strongest_columns(vector)
    if columns is not None:
        return None if columns.any() else "None of the vector's positions has an effect above 0."
    mask = mask_of(vector)
    if not (used := int(mask.count_nonzero())):
        return "The mask is empty, so there is no other mask of its size."
    if 2 * used <= mask.numel():
        return None
    return (
        f"The mask is dense: it uses {used:,} of {mask.numel():,} positions, so there aren't as "
        "many others to compare them with. It has no effects to be judged by instead, which only "
        "an unedited fit has. Fit it again, or give the fit a budget."
    )


def _effects_repeat(pairs: pd.DataFrame) -> Reading:
    """At SAR the effects fill whole layers, so the shuffle that counts is over all positions."""
    evidence = f"Two fits' effects correlate by {pairs['correlation'].mean():.2f}"
    if pairs["noise_correlation"].isna().any():
        return NOT_SHOWN, f"{evidence}, but no fit to noise gave effects to compare that with."
    lead = pairs["correlation"] - pairs["noise_correlation"]
    passed = int(((pairs["p_anywhere"] < 0.05) & (lead > _ABOVE_NOISE)).sum())
    return SHOWN if passed == len(pairs) else NOT_SHOWN, (
        f"{evidence}, against {pairs['noise_correlation'].mean():.2f} with a fit to latents of "
        f"noise. {passed} of {len(pairs)} pairs of fits are clearly above both that and chance."
    )


def describe_gap(metric: str, row: Any) -> str:
    value, low, high = (row[f"value_difference{end}"] for end in ("", "_low", "_high"))
    if math.isinf(low) and math.isinf(high):  # No rows differ, so there is no spread to go by.
        return f"{value:+.2f}{' nats' * (metric in _NATS)} on every row"
    if BOUNDS.get(metric) == (0, 1):
        return f"{100 * value:+.0f} points [{100 * low:+.0f}, {100 * high:+.0f}]"
    return f"{value:+.2f}{' nats' * (metric in _NATS)} [{low:+.2f}, {high:+.2f}]"


def _attempt(read: Callable[[], Reading]) -> Reading:
    try:
        return read()
    except _UntestedError as reason:
        return NOT_TESTED, str(reason)


def _verdict(intervals: Iterable[tuple[float, float]], margin: float) -> str:
    ends = np.sort(list(intervals), axis=1)
    if (ends[:, 1] < -margin).any():
        return CONTRADICTED
    return SHOWN if (ends[:, 0] > margin).all() else NOT_SHOWN


def _separates_labels(result: dv.Evaluation) -> bool:
    """Whether each row's own label scores higher than it does on other rows, as no bias can."""
    assert result.labels
    # A question may lack some options, whose scores are minus infinity.
    scores = np.ma.masked_invalid(np.array(result.label_log_probs))
    scores -= scores.mean(1, keepdims=True)
    scores -= scores.mean(0)
    own = scores[range(result.n), [result.labels.index(row.output) for row in result.rows]]
    return bool(student(own.tolist()).interval[0] > 1e-4)


def _opening(name: str) -> str:
    return name[0].upper() + name[1:]


def _span(accuracies: pd.Series) -> str:
    return " to ".join(dict.fromkeys(f"{end:.0%}" for end in (accuracies.min(), accuracies.max())))
