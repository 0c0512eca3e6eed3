"""Checking what ``circuit`` was asked, and settling its two prompts and their rows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

import dyvec_tl as dv
from dyvec_tl.checks import check_count
from dyvec_tl.methods.origin import Origin
from dyvec_tl.models.heads import head_pairs
from dyvec_tl.progress import track
from dyvec_tl.prompts import check_reachable
from dyvec_tl.prompts.template import as_template
from interp.circuits import rivals, rows
from interp.circuits.rivals import Rival, RivalOption
from interp.circuits.rows import Draw, Split
from interp.circuits.trial import Trial

_SHOTS = 8


@dataclass(frozen=True, eq=False)
class Request:
    """The task and its rival, each with its template, its shots and its rows.

    Attributes:
        heads: The heads to test, if some were given.
        origin: Every input that the circuit, or one that gave its heads, is chosen on.
    """

    adapter: dv.Adapter
    task: dv.Task
    rival: Rival
    templates: tuple[dv.Template, dv.Template]
    splits: tuple[Split, Split]
    heads: list[tuple[int, int]]
    origin: Origin

    @classmethod
    def checked(
        cls,
        adapter: dv.Adapter,
        task: Any,
        rival: RivalOption,
        *,
        template: dv.Template | None,
        rival_template: dv.Template | None,
        heads: Any,
        shots: int | None,
        limit: int,
        seed: int,
    ) -> Self:
        """The request for these arguments of ``circuit``."""
        seed, limit = check_count("seed", seed, -math.inf), check_count("limit", limit)
        given = [] if heads is None else _given_heads(adapter, heads)
        if isinstance(rival, dv.Template):
            if rival_template is not None:
                raise ValueError("The rival is a template already, so leave rival_template= out.")
            rival_template = rival
        templates = as_template(template), as_template(rival_template or template)
        if not isinstance(task, dv.Task):
            task, shots = _task_of_inputs(task, templates[0], rival, shots, seed), 0
        drawn = rows.split(task, _count_shots(task, shots, rival_template is not None), seed)
        if rival is None:
            against = rivals.choose_rival(adapter, *drawn.searching[0], templates[1])
        else:
            against = rivals.given_rival(rival, task)
        learned = [heads] if hasattr(heads, "origin") else []
        splits = _sides(drawn, task, against, rival, learned, limit, seed)
        _check_rows(adapter, splits, templates, against)
        seen = (row.input for split in splits for row in split.training_rows)
        origin = Origin(seed=seed).having_seen(seen, getattr(heads, "origin", None))
        return cls(adapter, task, against, templates, splits, given, origin)

    def search_trials(self) -> list[Trial]:
        pairs = list(zip(*(split.searching for split in self.splits), strict=True))
        return [
            self._trial(own, other, False) for own, other in track(pairs, "Running the prompts")
        ]

    def test_trial(self) -> Trial:
        return self._trial(self.splits[0].testing, self.splits[1].testing, decodes=True)

    def _trial(self, own: Draw, other: Draw, decodes: bool) -> Trial:
        how: dict[str, Any] = dict(zip(("template", "rival_template"), self.templates, strict=True))
        swap = dv.masked_icl(self.adapter, own.shots, [], rival=other.shots, **how)
        return Trial(self.adapter, swap, [dict(own.rows), dict(other.rows)], decodes)


def _task_of_inputs(
    inputs: Any, template: dv.Template, rival: RivalOption, shots: int | None, seed: int
) -> dv.Task:
    task = rows.task_of_inputs(inputs, rivals.describe(template), seed)
    if shots or not isinstance(rival, dv.Template):
        raise ValueError(
            "Plain inputs have no answers to demonstrate. Leave shots= out and give a dv.Template "
            "as the rival, such as one with another instruction, or else pass a dv.Task."
        )
    return task


def _given_heads(adapter: dv.Adapter, heads: Any) -> list[tuple[int, int]]:
    if hasattr(heads, "check"):
        heads.check(adapter)
    if isinstance(heads, Tensor):
        if (
            heads.shape != (adapter.n_layers, adapter.n_heads)
            or (heads * (1 - heads.float())).any()
        ):
            raise ValueError(
                "heads= takes names, pairs, or a [layer, head] mask of zeros and ones."
            )
        heads = heads.nonzero().tolist()
    if not (pairs := head_pairs(heads, adapter.n_layers, adapter.n_heads)):
        raise ValueError("heads= lists no heads. Leave it out to search for them.")
    return pairs


def _count_shots(task: dv.Task, shots: int | None, has_template: bool) -> int:
    count = max(2, min(_SHOTS, len(task.train) // 3)) if shots is None else shots
    if check_count("shots", count, 0) == 1 or not (count or has_template):
        raise ValueError(
            f"shots={shots} must be 2 or more. It may be 0 if the rival has a template of its own."
        )
    return count


def _sides(
    drawn: Split,
    task: dv.Task,
    rival: Rival,
    given: RivalOption,
    learned: list[Any],
    limit: int,
    seed: int,
) -> tuple[Split, Split]:
    """Each side's shots and rows. Neither side is tested on an input that either has seen."""

    def tested(split: Split, source: dv.Task, *others: Split) -> Split:
        seen = tuple(row for one in (split, *others) for row in one.training_rows)
        methods = [dv.Prompted(dv.Template(), None, seen), *learned]
        return rows.with_test_rows(split, source, methods, limit, seed)

    own = tested(drawn, task)
    if not isinstance(given, dv.Task) or rival.answers_all(own.all_rows):
        return own, _answered_by(rival, own)
    other = rows.split(given, len(drawn.testing.shots), seed)
    return tested(drawn, task, other), tested(other, given, drawn)


def _answered_by(rival: Rival, own: Split) -> Split:
    """The task's shots and rows, with the rival's answers. A template has no right answers."""

    def answered(draw: Draw) -> Draw:
        if rival.rule == "template":
            return Draw(draw.shots, [dv.Example(row.input, "") for row in draw.rows])
        return Draw(rival.of(draw.shots), rival.of(draw.rows))

    return Split(list(map(answered, own.searching)), answered(own.testing))


def _check_rows(
    adapter: dv.Adapter, sides: Iterable[Split], templates: Iterable[dv.Template], rival: Rival
) -> None:
    """Refuse a rival that is the task, and answers that could never be scored right."""
    (own, other), (template, rivals_template) = sides, templates
    labelled = [dv.Shots(row for row in one.all_rows if row.output) for one in (own, other)]
    check_reachable(adapter.encoder(template), labelled[0], "rows")
    check_reachable(adapter.encoder(rivals_template), labelled[1], "of the rival's rows")
    if rival.rule == "template" and template == rivals_template:
        raise ValueError("The rival is the task's own template. It has to be another prompt.")
    if rival.rule != "template" and not rival.differs(own.all_rows):
        raise ValueError("The rival gives the task's own answers. It has to be another task.")
