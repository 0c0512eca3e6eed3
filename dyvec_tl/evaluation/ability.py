"""Whether a model does a task from its demonstrations. A circuit and the audit share this rule."""

import re
from collections import Counter
from dataclasses import replace
from typing import Literal, NamedTuple

from dyvec_tl.evaluation.intervals import accuracy_interval, paired_difference
from dyvec_tl.evaluation.results import Evaluation
from dyvec_tl.tasks.examples import accepted

_POOR = 0.25  # ICL that gets fewer of the rows right than this leaves little to explain.
_CLEAR_LEAD = 0.35  # If the rows can't rule out a lead of this size, there are too few of them.
_FEWEST_ROWS = 10


class Shortcoming(NamedTuple):
    """Why ICL isn't shown to do a task, and what to try next, each in a sentence or two."""

    cause: Literal["weak ICL", "too few rows", "strong zero-shot"]
    reason: str
    advice: str


def shortcoming(icl: Evaluation, zero_shot: Evaluation | None = None) -> Shortcoming | None:
    """Why the model isn't shown to do the task, or to need its demonstrations, if it isn't.

    ICL has to get a quarter of the rows right. It also has to beat the best constant answer and
    any ``zero_shot``, each by more than the 95% interval.
    """
    right, n = sum(icl.correct), icl.n
    constant = max(Counter(row.output for row in icl.rows).values()) / n
    facts = f"With its prompt, the model gets {right} of {n} test rows right"
    too_few = f"There are too few test rows to show that the model does the task. {facts}"
    low, high = accuracy_interval(right, n)
    if constant == 1:
        reason = f"The test rows all have one answer, so they can't show the task. {facts}."
        return Shortcoming("too few rows", reason, "Try more test rows, with other answers.")
    if icl.accuracy < _POOR or low <= constant:
        is_surely_weak = high <= 0.5 or (n >= _FEWEST_ROWS and high <= constant + _CLEAR_LEAD)
        if right == n or not is_surely_weak:
            return Shortcoming("too few rows", f"{too_few}.", "Try more test rows.")
        return Shortcoming(
            "weak ICL",
            f"The model can barely do this task. {facts}, and the best constant answer gets "
            f"{round(constant * n)}.",
            "Try a larger model, more shots or an easier task.",
        )
    if zero_shot is None:
        return None
    unprompted = leniently(zero_shot).correct
    lead = paired_difference(icl.correct, unprompted)
    without = f"and with no demonstrations {sum(unprompted)} of its answers begin rightly"
    if lead.interval[0] > 0:
        return None
    if sum(unprompted) < right / 2:
        return Shortcoming("too few rows", f"{too_few}, {without}.", "Try more test rows.")
    return Shortcoming(
        "strong zero-shot",
        f"The task isn't shown to need demonstrations. {facts}, {without}.",
        "Try a task that the model can't guess, such as this one with renamed labels.",
    )


def leniently(result: Evaluation) -> Evaluation:
    """Count an answer that begins rightly, since only demonstrations show where it should end."""
    pairs = zip(result.predictions, result.rows, strict=True)
    return replace(result, predictions=[right_start(text, row.output) for text, row in pairs])


def right_start(prediction: str, output: str) -> str:
    """The accepted answer that ``prediction`` begins with, or else the whole prediction."""
    answers = "|".join(map(re.escape, accepted(output)))
    start = re.match(rf"({answers})(?!\w)", prediction)
    return start[0] if start else prediction


def could_be_right(start: str, output: str) -> bool:
    """Whether an answer that begins with ``start`` may yet be an accepted one."""
    # A character that isn't whole yet decodes as U+FFFD, and so may its bytes before it.
    return "\ufffd" in start or any(one.startswith(start) for one in accepted(output))
