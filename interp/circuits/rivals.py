"""A rival is another task on the same inputs, whose demonstrations the other heads read."""

import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from statistics import fmean
from typing import Any

import dyvec_tl as dv
from dyvec_tl.models.heads import Heads
from dyvec_tl.tasks.examples import accepted
from interp.analyses import arms

RivalOption = Callable[[str], str] | dv.Task | str | None

_DIFFERENT, _DONE_WELL = 0.8, 0.65  # Shares of the rows.


@dataclass(frozen=True)
class Rival:
    """What the rival is, in words, and its answer to each of the task's rows.

    Attributes:
        task: A rival that is a task of its own. It may have no answer for some inputs.
    """

    name: str
    answer: Callable[[dv.Example], Any]
    task: dv.Task | None = None

    def of(self, rows: Sequence[dv.Example]) -> dv.Shots:
        """The rows with the rival's answers or, if it has none for them, as many of its own."""
        if self.task and not self.answers_all(rows):
            return dv.Shots(list(self.task.sample(min(len(rows), len(self.task.train)))))
        return dv.Shots((row.input, self.answer(row)) for row in rows)

    def answers_all(self, rows: Sequence[dv.Example]) -> bool:
        return all(self.answer(row) is not None for row in rows)

    def differs(self, rows: Sequence[dv.Example]) -> float:
        """The share of the rows on which the rival's answer is wrong for the task."""
        pairs = zip(rows, self.of(rows), strict=False)
        return fmean(a.input != b.input or b.output not in accepted(a.output) for a, b in pairs)


def _words(row: dv.Example) -> list[str]:
    words = (part.strip(string.punctuation) for part in row.input.split())
    return [word for word in words if word] or ["none"]


_RULES = {
    "first word": Rival("repeating the input's first word", lambda row: _words(row)[0]),
    "last word": Rival("repeating the input's last word", lambda row: _words(row)[-1]),
    "constant": Rival("always answering 'table'", lambda _: "table"),
}


def given_rival(option: RivalOption, task: dv.Task) -> Rival:
    """The rival that a user asked for."""
    if isinstance(option, dv.Task):
        known = dict([*option.train, *option.test])
        return Rival(f"the task {PurePath(option.name).name}", lambda r: known.get(r.input), option)
    if callable(option):
        return Rival("your function of the input", lambda row: option(row.input))
    if option == "flipped":
        labels = dv.Shots((), task.labels).require_labels()
        following = dict(zip(labels, [*labels[1:], labels[0]], strict=True))
        return Rival("the task with flipped labels", lambda row: following[row.output])
    if isinstance(option, str) and option in _RULES:
        return _RULES[option]
    raise ValueError(
        f"rival={option!r:.60} must be a function of the input, a task, or one of "
        f"{', '.join(map(repr, [*_RULES, 'flipped']))}."
    )


def choose_rival(
    adapter: dv.Adapter,
    shots: Sequence[dv.Example],
    rows: Sequence[dv.Example],
    template: dv.Template,
) -> Rival:
    """The first rule that differs from the task and that the model does well, or else the best."""
    differences, accuracies = {one: one.differs([*shots, *rows]) for one in _RULES.values()}, {}
    for rival, share in differences.items():
        if share >= min(_DIFFERENT, max(differences.values())):
            icl = dv.Prompted(template, None, tuple(rival.of(shots)))
            accuracies[rival] = arms.score(adapter, {"": [icl]}, rival.of(rows))[""][0].accuracy
            if accuracies[rival] >= _DONE_WELL:
                break
    return max(accuracies, key=accuracies.__getitem__)


def swap_for(
    adapter: dv.Adapter, shots: dv.Shots, heads: Heads, template: dv.Template
) -> dv.MaskedICL:
    """A swap against the default rival, which half of the shots choose with the others as rows."""
    half = len(shots) // 2
    rival = choose_rival(adapter, shots[:half], shots[half:], template)
    return dv.masked_icl(adapter, shots, heads, rival=rival.of(shots), template=template)
