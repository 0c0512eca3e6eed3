"""Hooks that edit every call that a user makes inside a block."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dyvec_tl.edits.batch import EditBatch, Editor, Places
from dyvec_tl.edits.calls import CallTracker, Pass, Positions
from dyvec_tl.edits.edit import Edit
from dyvec_tl.edits.parts import ANSWER, LAST, PARTS
from dyvec_tl.models import Adapter
from dyvec_tl.models.sites import Site

# The blocks that are open on each model, by its first layer, which its wrappers share.
_open: WeakKeyDictionary[Any, list[list[Edit]]] = WeakKeyDictionary()


def applied_edits(adapter: Adapter) -> list[Edit]:
    """The changes of the ``apply`` blocks that are open on the model."""
    return [edit for block in _open.get(adapter.blocks[0], []) for edit in block]


@contextmanager
def applying(
    adapter: Adapter,
    samples: Sequence[Sequence[Edit]],
    positions: Positions | None,
    *,
    by_row: bool = False,
) -> Iterator[None]:
    """Edit every row by the one sample or, with ``by_row``, each row by its own."""
    edits = [edit for sample in samples for edit in sample]
    sites = list(dict.fromkeys(edit.site for edit in edits))
    expected = {(site, layer) for site in sites for layer in range(adapter.n_layers)}

    def check_fired(finished: Pass) -> None:
        if silent := expected - finished.fired:
            raise ValueError(
                f"The vector's hook in layer {min(silent)[1]} never fired. If reset_hooks() "
                "removed it, enter vector.apply again."
            )

    steers_answers = any(edit.steer != "prompt" for edit in edits)
    tracker = CallTracker(adapter, positions, steers_answers, check_fired)

    def plan(current: Pass, act: Tensor) -> tuple[Tensor, Tensor, dict[Site, Editor]]:
        """The rows and the columns of one pass that are edited, and how."""
        prompts = tracker.prompt_rows(len(act))
        if by_row and prompts != len(samples):
            raise ValueError(
                f"apply_each got {len(samples)} vectors for a batch of {prompts} rows."
            )
        chosen, in_answer = tracker.select(current, act)
        # Built anew for each pass, so that each has its own graph and the tensors' present values.
        batch = EditBatch.of(samples, act.device)
        rows, columns = (chosen | in_answer).nonzero(as_tuple=True)
        part = torch.where(in_answer, ANSWER, LAST)[rows, columns]
        sample = rows // (len(act) // prompts) if by_row else 0
        kinds = torch.arange(len(samples) * len(PARTS), device=act.device)
        places = Places(kinds // len(PARTS), torch.zeros_like(kinds), kinds % len(PARTS))
        return rows, columns, batch.editors(places, sample * len(PARTS) + part)

    def edit(site: Site, layer: int, act: Tensor) -> Tensor:
        current = tracker.current
        current.fired.add((site, layer))
        current.plan = current.plan or plan(current, act)
        rows, columns, editors = current.plan
        where = rows.to(act.device), columns.to(act.device)
        return act.index_put(where, editors[site](layer, act[where]))

    with ExitStack() as stack:
        for site in sites:
            stack.enter_context(adapter.hooks(site, partial(edit, site)))
        stack.enter_context(tracker.watching())
        blocks = _open.setdefault(adapter.blocks[0], [])
        blocks.append(edits)
        stack.callback(blocks.pop)
        yield
