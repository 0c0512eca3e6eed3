"""A verdict on each of the paper's claims, from the folders of a study in ``studies/``."""

import argparse
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import interp

MARGIN = 5
"""The largest difference, in points, that counts as small."""


class Claim(NamedTuple):
    """That the arm ``ahead`` beats ``behind`` or, if ``is_level``, loses under the margin to it."""

    text: str
    ahead: str
    behind: str
    shots: int = 8
    is_level: bool = False


CLAIMS = (
    Claim("DyVec beats 4-shot ICL", "dyvec", "icl", 4),
    Claim("DyVec beats 8-shot ICL", "dyvec", "icl"),
    Claim("DyVec keeps up with 16-shot ICL", "dyvec", "icl", 16, is_level=True),
    Claim("DyVec beats Task Vector", "dyvec", "tv"),
    Claim("DyVec beats Task Vector with EQR's latents", "dyvec", "tv-eqr"),
    Claim("DyVec beats Function Vector", "dyvec", "fv"),
    Claim("DyVec beats MTV", "dyvec", "mtv"),
    Claim("DyVec beats LoRA", "dyvec", "lora"),
    Claim("DyVec beats a linear probe", "dyvec", "probe"),
    Claim("A learned mask beats a random one", "dyvec", "random-mask"),
    Claim("SAR is a better source than AHA", "dyvec", "aha"),
    Claim("H segments beat whole layers", "S=H", "S=1"),
    Claim("Finer segments, 16H, beat H", "dyvec", "S=H"),
    Claim("EQR beats one random prompt", "dyvec", "random-1"),
    Claim("EQR beats 50 random prompts", "dyvec", "random-50"),
    Claim("EQR beats 100 random prompts", "dyvec", "random-100"),
    Claim("EQR beats a partial shuffle", "dyvec", "partial"),
    Claim("EQR beats a full shuffle", "dyvec", "full"),
    Claim("A mask works with 4 other examples' latents", "other-4", "dyvec", is_level=True),
    Claim("A mask works with 8 other examples' latents", "other-8", "dyvec", is_level=True),
    Claim("A mask works with 16 other examples' latents", "other-16", "dyvec", is_level=True),
    Claim("The gates need this task's latents", "dyvec", "other-task"),
    Claim("The gates need latents from demonstrations", "dyvec", "zero-shot-latents"),
    Claim("The gates need latents from the right labels", "dyvec", "shuffled-labels"),
)


def verdict(low: float, high: float, is_level: bool = False) -> str:
    """What a 95% interval for the difference, in points, says of a claim."""
    needed = -MARGIN if is_level else 0
    if low > needed:
        return "Holds"
    if high < needed:
        return "Doesn't hold"
    if not is_level and high <= MARGIN:
        what, size = ("effect", max(high, -low)) if low >= -MARGIN else ("gain", high)
        return f"Any {what} is under {math.ceil(size)} points"
    return "Undecided"


def table(studies: Sequence[interp.StudyResults], claims: Sequence[Claim]) -> Iterator[str]:
    """Markdown rows. A claim's figure comes from the first study that has both of its arms."""
    for claim in claims:
        row = next((row for study in studies for row in _comparisons(study, claim)), None)
        if row is None:
            yield f"| {claim.text} | 0 | | Unmeasured |"
            continue
        mean, low, high = (100 * row[f"difference{end}"] for end in ("", "_low", "_high"))
        cells = f"{row['cells']} ({row['note']})" if row["note"] else row["cells"]
        figure = f"{mean:+.1f} [{low:+.1f}, {high:+.1f}]"
        yield f"| {claim.text} | {cells} | {figure} | {verdict(low, high, claim.is_level)} |"


def _comparisons(results: interp.StudyResults, claim: Claim) -> list[dict]:
    if not results.records or not {claim.ahead, claim.behind} <= results.study.arms.keys():
        return []
    rows = results.summary(against=claim.behind).to_dict("records")
    paired = [row for row in rows if not math.isnan(row["difference"])]
    found = [row for row in paired if (row["arm"], row["shots"]) == (claim.ahead, claim.shots)]
    if len(found) > 1:
        raise ValueError("A verdict is for one model and one kind of task; this study has more.")
    return found


def commonest_share(predictions: pd.DataFrame) -> float:
    """The share of a cell's rows that get its commonest answer, as a mean over the cells."""
    cells = predictions.groupby(["model", "task", "shots", "seed"])["prediction"]
    return float(cells.agg(lambda answers: answers.value_counts(normalize=True).max()).mean())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verdicts", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    studies = list(map(interp.StudyResults.load, parser.parse_args().folders))
    print("| Claim | Cells | Difference | Verdict |\n|---|---|---|---|")
    print(*table(studies, CLAIMS), sep="\n")
    for results in studies:
        columns = ["shots", "arm", "cells", "accuracy", "balanced_accuracy", "collapsed"]
        summary = results.summary()[columns]
        shares = [
            commonest_share(results.predictions(arm, shots=shots))
            for shots, arm in zip(summary["shots"], summary["arm"], strict=True)
        ]
        print("", summary.assign(commonest=shares).round(3).to_string(index=False), sep="\n")


if __name__ == "__main__":
    main()
