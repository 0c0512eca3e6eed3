"""The shots and rows that a circuit is chosen on, and the others that it is tested on."""

import random
from collections.abc import Iterable, Sequence
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

import dyvec_tl as dv
from dyvec_tl.evaluation.rows import fair_test, sampled
from dyvec_tl.tasks.task import input_key

FIRST_ROWS = 16
"""How many of the test rows the arms get that describe a circuit, and don't decide on it."""

_FIRST_SAMPLES = (4, FIRST_ROWS)
_DRAWS, _ROWS_PER_DRAW = 3, 8
_LONG_INPUT, _LONG_ROWS_PER_DRAW = 40, 6  # In characters. Each such row costs more.
_FEWEST_INPUTS, _TRAINING_SHARE = 6, 0.4


class Draw(NamedTuple):
    """One prompt's demonstrations, and some rows to ask after them."""

    shots: Sequence[dv.Example]
    rows: Sequence[dv.Example]


class Split(NamedTuple):
    """The draws that the heads are chosen on, and fresh shots with the test rows."""

    searching: list[Draw]
    testing: Draw

    @property
    def draws(self) -> list[Draw]:
        return [*self.searching, self.testing]

    @property
    def training_rows(self) -> list[dv.Example]:
        rows = (row for draw in self.searching for row in (*draw.shots, *draw.rows))
        return [*rows, *self.testing.shots]

    @property
    def all_rows(self) -> list[dv.Example]:
        return [*self.training_rows, *self.testing.rows]


def task_of_inputs(inputs: Any, name: str, seed: int) -> dv.Task:
    """Plain inputs as a task whose outputs are empty. Copies of an input count once."""
    texts = [] if isinstance(inputs, str) or not isinstance(inputs, Iterable) else list(inputs)
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise ValueError(
            "task must be a dv.Task, as dv.load_task gives, or a list of inputs as strings, not "
            f"{inputs!r:.60}."
        )
    rows = [dv.Example(text, "") for _, text in sorted({input_key(x): x for x in texts}.items())]
    if len(rows) < _FEWEST_INPUTS:
        raise ValueError(
            f"There are {len(rows)} different inputs, but a circuit needs {_FEWEST_INPUTS}: some "
            "to choose the heads on, and others to test them. About 40 is a good number."
        )
    random.Random(seed).shuffle(rows)
    count = min(2 * _ROWS_PER_DRAW, round(_TRAINING_SHARE * len(rows)))
    return dv.Task(name, rows[:count], rows[count:])


def split(task: dv.Task, shots: int, seed: int) -> Split:
    """Draw the shots and the training rows. ``with_test_rows`` adds the rest."""
    if len(task.train) < max(3 * shots, 2):
        raise ValueError(
            f"{task.name} has {len(task.train)} training rows, but a circuit with {shots} shots "
            f"needs {max(3 * shots, 2)}: two sets of shots, and rows to choose the heads on."
        )
    is_long = fmean(len(row.input) for row in task.train) > _LONG_INPUT
    size = _LONG_ROWS_PER_DRAW if is_long else _ROWS_PER_DRAW
    if shots:
        searching, fresh = _draw_shots(task, shots, size, seed)
    else:  # Every draw would have the same prompt, so there is one.
        searching, fresh = [Draw((), _shuffled(task.train, seed)[: 2 * size])], ()
    return Split(searching, Draw(fresh, ()))


def with_test_rows(
    drawn: Split, task: dv.Task, learned: Sequence[Any], limit: int, seed: int
) -> Split:
    """Add test rows that none of the ``learned`` methods holds.

    Some arms and the page take only the first few, so those are a fair sample too.
    """
    rows = fair_test(task, learned, limit, seed).test
    samples = (sampled(rows, size, seed, by_label=bool(task.labels)) for size in _FIRST_SAMPLES)
    ordered = list(dict.fromkeys(chain(*samples, rows)))
    return drawn._replace(testing=Draw(drawn.testing.shots, ordered))


def _draw_shots(
    task: dv.Task, shots: int, size: int, seed: int
) -> tuple[list[Draw], Sequence[dv.Example]]:
    """Answers are decoded freely, so the shots leave their labels behind."""
    first = task.sample(shots, seed)
    fresh = task.besides(first).sample(shots, seed)
    others, generator = task.besides(fresh), random.Random(seed)
    prompts = [first, *(others.sample(shots, generator.getrandbits(32)) for _ in range(_DRAWS - 1))]
    # The fresh shots come last, so they serve as the search's queries only if rows are scarce.
    pool, draws = [*_shuffled(others.train, seed), *fresh], []
    for shown in prompts:
        known = {input_key(shot.input) for shot in shown}
        rows = [row for row in pool if input_key(row.input) not in known][:size]
        pool = [*(row for row in pool if row not in rows), *rows]
        draws.append(Draw(tuple(shown), rows))
    return draws, tuple(fresh)


def _shuffled(rows: Sequence[dv.Example], seed: int) -> list[dv.Example]:
    return random.Random(seed).sample(list(rows), len(rows))
