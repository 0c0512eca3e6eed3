"""A verdict on each of the paper's claims, from the folders of a study in ``studies/``."""

import argparse
import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import interp

MARGIN = 5
"""The largest difference, in points, that counts as small."""


class Claim(NamedTuple):
    """That the arm ``ahead`` beats ``behind`` or, if ``is_level``, loses under the margin to it.

    Attributes:
        paper: The paper's own difference in points, with its source.
    """

    text: str
    ahead: str
    behind: str
    shots: int = 8
    is_level: bool = False
    paper: str = "None given"
    kind: str = "classification"


def _paper(ahead: float, behind: float, source: str) -> str:
    return f"{ahead - behind:+.1f} ({source})"


_level = partial(Claim, is_level=True)
_on_words = partial(Claim, kind="open answers")

# Each of the paper's accuracies is a mean over the models and tasks of its table.
CLAIMS = (
    Claim("DyVec beats 4-shot ICL", "dyvec", "icl", 4, paper=_paper(55.51, 51.17, "Table 3")),
    Claim("DyVec beats 8-shot ICL", "dyvec", "icl", paper=_paper(60.93, 56.13, "Table 3")),
    _level(
        "DyVec keeps up with 16-shot ICL", "dyvec", "icl", 16, paper=_paper(65.11, 65.04, "Table 3")
    ),
    Claim("DyVec beats Task Vector", "dyvec", "tv", paper=_paper(59.64, 33.71, "Table 4")),
    Claim(
        "DyVec beats Task Vector with EQR's latents",
        "dyvec",
        "tv-eqr",
        paper=_paper(60.48, 28.74, "Table 6, LLaMA"),
    ),
    Claim("DyVec beats Function Vector", "dyvec", "fv", paper=_paper(59.64, 43.82, "Table 4")),
    Claim("DyVec beats MTV", "dyvec", "mtv"),
    Claim("DyVec beats LoRA", "dyvec", "lora", paper=_paper(60.93, 46.31, "Table 3")),
    Claim("DyVec beats a linear probe", "dyvec", "probe", paper=_paper(60.93, 55.08, "Table 3")),
    Claim("A learned mask beats a random one", "dyvec", "random-mask"),
    Claim(
        "SAR is a better source than AHA",
        "dyvec",
        "aha",
        paper=_paper(64.81, 61.89, "Table 5, at S = H"),
    ),
    Claim("H segments beat whole layers", "S=H", "S=1", paper=_paper(64.76, 53.22, "Table 8")),
    Claim(
        "Finer segments, 16H, beat H", "dyvec", "S=H", paper=_paper(66.42, 64.76, "Table 8, for 2H")
    ),
    Claim(
        "EQR beats one random prompt",
        "dyvec",
        "random-1",
        paper=_paper(60.48, 55.72, "Table 11, LLaMA"),
    ),
    Claim(
        "EQR beats 50 random prompts",
        "dyvec",
        "random-50",
        paper=_paper(60.48, 48.75, "Table 11, LLaMA"),
    ),
    Claim(
        "EQR beats 100 random prompts",
        "dyvec",
        "random-100",
        paper=_paper(60.48, 42.57, "Table 11, LLaMA"),
    ),
    Claim("EQR beats a partial shuffle", "dyvec", "partial", paper=_paper(61.63, 58.81, "Table 7")),
    Claim("EQR beats a full shuffle", "dyvec", "full", paper=_paper(61.63, 56.84, "Table 7")),
    _level(
        "A mask works with 4 other examples' latents",
        "other-4",
        "dyvec",
        paper=_paper(57.18, 60.93, "Table 13"),
    ),
    _level("A mask works with 8 other examples' latents", "other-8", "dyvec"),
    _level(
        "A mask works with 16 other examples' latents",
        "other-16",
        "dyvec",
        paper=_paper(56.49, 60.93, "Table 13"),
    ),
    Claim("A fit needs this task's latents", "dyvec", "other-task"),
    Claim("A fit needs latents from demonstrations", "dyvec", "zero-shot-latents"),
    Claim("A fit needs latents from the right labels", "dyvec", "shuffled-labels"),
)
WORD_CLAIMS = (
    _on_words(
        "On word tasks, DyVec keeps up with ICL",
        "dyvec",
        "icl",
        is_level=True,
        paper=_paper(86.70, 90.31, "Table 12"),
    ),
    _on_words("On word tasks, DyVec beats Task Vector", "dyvec", "tv"),
    _on_words("On word tasks, DyVec beats Function Vector", "dyvec", "fv"),
)
CAUTIONS = """\
The paper's figures are differences between means over each table's models, which have 6 to 13
billion parameters. Tables 5, 7 and 8 cover only nhsd, ade and ag_news. Many of the cells behind
Table 3 are at chance level, which is what a vector that gives one label scores. The paper chooses
TV's and FV's layer on the test rows. Of Table 11 only LLaMA's rows are used, since its EQR rows for
Qwen and DeepSeek repeat Table 2's ICL rows. Table 7's EQR rows are Table 2's for 4 shots."""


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
            yield f"| {claim.text} | 0 | | {claim.paper} | Unmeasured |"
            continue
        mean, low, high = (100 * row[f"difference{end}"] for end in ("", "_low", "_high"))
        cells = f"{row['cells']} ({row['note']})" if row["note"] else row["cells"]
        figure = f"{mean:+.1f} [{low:+.1f}, {high:+.1f}]"
        found = verdict(low, high, claim.is_level)
        yield f"| {claim.text} | {cells} | {figure} | {claim.paper} | {found} |"


def _comparisons(results: interp.StudyResults, claim: Claim) -> list[dict]:
    if not results.records or not {claim.ahead, claim.behind} <= results.study.arms.keys():
        return []
    rows = results.summary(against=claim.behind).to_dict("records")
    paired = [row for row in rows if not math.isnan(row["difference"])]
    wanted = claim.ahead, claim.shots, claim.kind
    found = [row for row in paired if (row["arm"], row["shots"], row["kind"]) == wanted]
    if len(found) > 1:
        raise ValueError("A verdict is for one model, and this study has more.")
    return found


def commonest_share(predictions: pd.DataFrame) -> float:
    """The share of a cell's rows that get its commonest answer, as a mean over the cells."""
    cells = predictions.groupby(["model", "task", "shots", "seed"])["prediction"]
    return float(cells.agg(lambda answers: answers.value_counts(normalize=True).max()).mean())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verdicts", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    studies = list(map(interp.StudyResults.load, parser.parse_args().folders))
    print("| Claim | Cells | Difference | In the paper | Verdict |\n|---|---|---|---|---|")
    print(*table(studies, [*CLAIMS, *WORD_CLAIMS]), "", CAUTIONS, sep="\n")
    for results in studies:
        columns = ["kind", "shots", "arm", "cells", "accuracy", "balanced_accuracy", "collapsed"]
        summary = results.summary()[columns]
        shares = [
            commonest_share(results.predictions(arm, shots=shots))
            for shots, arm in zip(summary["shots"], summary["arm"], strict=True)
        ]
        print("", summary.assign(commonest=shares).round(3).to_string(index=False), sep="\n")


if __name__ == "__main__":
    main()
