"""The rule behind the published verdicts, and the commands behind the figures."""

import re
import subprocess
from pathlib import Path

import pandas as pd
import pytest

import interp
from benchmarks.verdicts import CLAIMS, WORD_CLAIMS, Claim, commonest_share, table, verdict

ROOT = Path(__file__).parents[1]

STUDIES = ROOT / "benchmarks" / "studies"


@pytest.mark.parametrize(
    ("low", "high", "is_level", "wanted"),
    [
        (0.1, 9, False, "Holds"),
        (-9, -0.1, False, "Doesn't hold"),
        (-3.2, 1, False, "Any effect is under 4 points"),
        (-8, 1.5, False, "Any gain is under 2 points"),
        (-1, 5.1, False, "Undecided"),
        (-4.9, -1, True, "Holds"),
        (-9, -5.1, True, "Doesn't hold"),
        (-6, 2, True, "Undecided"),
        (float("nan"), float("nan"), False, "Undecided"),
    ],
)
def test_the_rule(low, high, is_level, wanted):
    assert verdict(low, high, is_level) == wanted


def results(**right):
    """Two seeds in which each arm answers its first so many of 100 rows."""
    arms = {name: {} for name in right}
    study = interp.Study(name="s", models=["m"], tasks=["t"], seeds=2, arms=arms)
    facts = dict.fromkeys(["inference_seconds", "balanced_accuracy", "prompt_tokens"])
    facts |= {"fit_seconds": 0, "collapsed": False}
    scores = {name: facts | {"correct": ("1" * n).ljust(100, "0")} for name, n in right.items()}
    cell = {"model": "m", "task": "t", "shots": 8, "classification": True, "arms": scores}
    return interp.StudyResults(study, [cell | {"seed": seed} for seed in (0, 1)], 0)


def test_a_claim_is_judged_in_its_own_direction_and_study():
    studies = [results(a=80, b=50), results(a=80, c=80)]
    claims = [Claim("1", "a", "b", paper="+4.8"), Claim("2", "b", "a"), Claim("3", "c", "a")]
    claims += [Claim("4", "b", "c"), Claim("5", "a", "b", 4)]
    assert list(table(studies, [*claims, Claim("6", "a", "b", kind="open answers")])) == [
        "| 1 | 2 | +30.0 [+20.9, +39.1] | +4.8 | Holds |",
        "| 2 | 2 | -30.0 [-39.1, -20.9] | None given | Doesn't hold |",
        "| 3 | 2 | +0.0 [-3.0, +3.0] | None given | Any effect is under 3 points |",
        *(f"| {number} | 0 | | None given | Unmeasured |" for number in "456"),
    ]


def test_an_arm_that_has_not_run_is_unmeasured():
    study = results(a=80, b=50)
    for record in study.records:
        record["arms"] = {"a": record["arms"]["a"]}
    assert list(table([study], [Claim("1", "a", "b")])) == ["| 1 | 0 | | None given | Unmeasured |"]


def test_the_commonest_answer_is_counted_in_each_cell_alone():
    rows = {"seed": [0, 0, 1, 1, 1, 1], "prediction": list("aabbba")}
    predictions = pd.DataFrame({"model": "m", "task": "t", "shots": 8} | rows)
    assert commonest_share(predictions) == (1 + 3 / 4) / 2


@pytest.mark.parametrize(("name", "claims"), [("claims", CLAIMS), ("words", WORD_CLAIMS)])
def test_every_arm_serves_a_claim_and_fits_its_own_gates_to_other_latents(name, claims):
    arms = interp.load_study(STUDIES / f"{name}.toml").arms
    assert {arm for claim in claims for arm in (claim.ahead, claim.behind)} == arms.keys()
    assert all(arm.kind == "fitted" for arm in arms.values() if arm.latents != "eqr")


def make(*arguments):
    command = ["make", "results", "--old-file=.venv/installed-for-tests", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_make_results_resumes_and_keeps_no_failure_as_done(tmp_path):
    options = f"RESULTS={tmp_path}", "ONLY=a b", f"run.a=echo 1 | tee -a {tmp_path}/calls"
    assert make(*options, "run.b=echo half && false").returncode
    assert not make(*options, "run.b=echo 2").returncode
    assert [(tmp_path / name).read_text() for name in ("calls", "b.txt")] == ["1\n", "2\n"]


def test_the_docs_name_every_result_and_no_other(tmp_path):
    text = "".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    named = set(re.findall(r"ONLY=([a-z][\w-]*)", text))
    targets = (ROOT / "benchmarks" / "results.mk").read_text("utf-8")
    assert named == set(re.findall(r"^run\.([\w-]+) =", targets, re.MULTILINE))
    names = " ".join(named)
    assert not make("--dry-run", f"RESULTS={tmp_path}", f"ONLY={names}").returncode
    assert "no result called" in make("--dry-run", "ONLY=nothing").stderr
