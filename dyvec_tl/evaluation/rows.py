"""Which of a task's test rows make a fair test."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from dyvec_tl.checks import check_count
from dyvec_tl.engine.answering import examples_of
from dyvec_tl.methods.steering import swap_or_itself
from dyvec_tl.models import Adapter
from dyvec_tl.prompts import check_reachable
from dyvec_tl.tasks.examples import Example, Pairs, Shots, as_examples
from dyvec_tl.tasks.task import Task, input_hash

LEARNED = "test rows that a method learned from"
REPEATED = "test rows that repeat an input"
"""The reasons under which ``Task.dropped`` counts them."""


def fair_test(task: Task, methods: Iterable[Any], limit: int | None = None, seed: int = 0) -> Task:
    """The task with at most ``limit`` test rows, one for each input that no method learned from."""
    known = _learned_inputs(methods)
    fresh = [row for row in task.test if input_hash(row.input) not in known]
    if not fresh:
        reason = "that the method hasn't learned from" if task.test else "to evaluate on"
        raise ValueError(f"{task.name} has no test rows {reason}. Give it other test rows.")
    rows = _one_for_each_input(fresh)
    left_out = Counter({LEARNED: len(task.test) - len(fresh), REPEATED: len(fresh) - len(rows)})
    rows = rows if limit is None else sampled(rows, limit, seed, by_label=bool(task.labels))
    return replace(task, test=rows, dropped=dict(Counter(task.dropped) + left_out))


def _one_for_each_input(rows: Iterable[Example]) -> list[Example]:
    """Of the rows that share an input, the one whose output most of them give.

    A hash breaks ties, so that neither the rows' order nor the labels' spelling favours a label.
    """

    def commonest(copies: list[Example]) -> Example:
        votes = Counter(row.output for row in copies)
        return max(copies, key=lambda row: (votes[row.output], input_hash(" ".join(row)), row))

    by_input = defaultdict(list)
    for row in rows:
        by_input[input_hash(row.input)].append(row)
    return [commonest(copies) if copies[1:] else copies[0] for copies in by_input.values()]


def sampled(rows: Sequence[Example], limit: int, seed: int, by_label: bool) -> list[Example]:
    """A seeded sample, in the rows' own order, that keeps each label's share.

    The draw doesn't depend on the rows' order, and a larger limit keeps a smaller one's rows.
    """
    classes = [row.output if by_label else "" for row in rows]
    sizes, drawn, turns = Counter(classes), Counter[str](), {}
    for n in sorted(range(len(rows)), key=lambda n: input_hash(f"{seed} {rows[n].input}")):
        turns[n] = drawn[classes[n]] / sizes[classes[n]]
        drawn[classes[n]] += 1
    chosen = sorted(turns, key=turns.__getitem__)[: check_count("limit", limit)]
    return [rows[n] for n in sorted(chosen)]


def rows_to_score(
    adapter: Adapter, given: Task | Pairs, methods: Collection[Any]
) -> tuple[list[Example], int]:
    """The rows, and how many were left out. Rows that a user lists are scored as they are given."""
    if isinstance(given, Task):
        task = fair_test(given, methods)
        rows, left_out = task.test, sum(task.dropped.get(why, 0) for why in (LEARNED, REPEATED))
    else:
        rows, left_out = listed(given, methods), 0
    for template, labels in {(one.template, one.labels and tuple(one.labels)) for one in methods}:
        _check_labels(rows, labels)
        encoder = adapter.encoder(template)
        try:
            check_reachable(encoder, Shots(() if labels else rows), "rows")
        except ValueError as error:
            if isinstance(given, Task):
                raise
            warnings.warn(str(error), stacklevel=3)
    return rows, left_out


def listed(given: Pairs, methods: Iterable[Any]) -> list[Example]:
    if not (rows := as_examples(given)):
        raise ValueError("There are no rows to evaluate on.")
    known = _learned_inputs(methods)
    if leaked := [row for row in rows if input_hash(row.input) in known]:
        warnings.warn(
            f"{len(leaked)} of {len(rows)} test inputs also occur in the shots or the training "
            f"rows, such as {leaked[0].input[:40]!r}. That overlap can inflate accuracy. Pass the "
            "task in place of its rows to leave them out.",
            stacklevel=3,
        )
    return rows


def _check_labels(rows: list[Example], labels: tuple[str, ...] | None) -> None:
    if labels and (unknown := sorted({row.output for row in rows} - set(labels))):
        message = f"The rows' outputs {unknown[:6]} aren't among the labels {list(labels)}"
        if not any(row.output in labels for row in rows):
            raise ValueError(f"{message}. Is this the right task, with the same label map?")
        warnings.warn(f"{message}, so those rows count as wrong.", stacklevel=4)


def _learned_inputs(methods: Iterable[Any]) -> set[str]:
    known: set[str] = set()
    for method in map(swap_or_itself, methods):
        known |= {input_hash(text) for text, _ in examples_of(method)}
        for one in (method, getattr(method, "intervention", None)):
            known |= getattr(getattr(one, "origin", None), "hashes", set())
    return known
