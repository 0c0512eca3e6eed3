"""Hooks that edit every call that a user makes inside a block."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool
from torch import Tensor

from dyvec_tl.edits.attention import Hidden, hiding
from dyvec_tl.edits.batch import EditBatch, Editor, Places
from dyvec_tl.edits.calls import CallTracker, Pass
from dyvec_tl.edits.edit import Change
from dyvec_tl.edits.parts import ANSWER, LAST, PARTS, QUERY
from dyvec_tl.edits.positions import Positions
from dyvec_tl.models import Adapter
from dyvec_tl.models.patching import OWN_PASS
from dyvec_tl.models.sites import Site
from dyvec_tl.prompts import Tokens
from dyvec_tl.prompts.question import BOTH, View

# The blocks that are open on each model, by its first layer, which its wrappers share.
_open: WeakKeyDictionary[Any, list[list[Change]]] = WeakKeyDictionary()


class _Plan(NamedTuple):
    """The tokens of one pass that are edited, and how."""

    rows: Tensor
    columns: Tensor
    editors: dict[Site, Editor]
    hidden: Hidden | None


def applied_edits(adapter: Adapter) -> list[Change]:
    """The changes of the ``apply`` blocks that are open on the model."""
    return [edit for block in _open.get(adapter.blocks[0], []) for edit in block]


@contextmanager
def applying(
    adapter: Adapter,
    samples: Sequence[Sequence[Change]],
    positions: Positions | None,
    *,
    by_row: bool = False,
    shown: tuple[Tokens, View] | None = None,
) -> Iterator[None]:
    """Edit every row by the one sample or, with ``by_row``, each row by its own.

    Args:
        shown: For masked ICL, a few-shot prompt and what the heads see of it.
    """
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
    ends_prompt = positions is not None and steers_answers

    def make_plan(current: Pass, act: Tensor) -> _Plan:
        prompts = tracker.prompt_rows(len(act))
        if by_row and prompts != len(samples):
            raise ValueError(
                f"apply_each got {len(samples)} vectors for a batch of {prompts} rows."
            )
        chosen, in_answer = tracker.select(current, act, ends_prompt)
        # Built anew for each pass, so that each has its own graph and the tensors' present values.
        batch, edited, hidden = EditBatch.of(samples, act.device), chosen | in_answer, None
        if shown is not None and batch.reading is not None:
            edited, keys = _find_demonstrations(tracker, current, act, *shown)
            hidden = Hidden(batch.reading, edited[:, :, None] & keys[:, None])
        rows, columns = edited.nonzero(as_tuple=True)
        part = torch.where(in_answer, ANSWER, torch.where(chosen, LAST, QUERY))[rows, columns]
        sample = rows // (len(act) // prompts) if by_row else 0
        kinds = torch.arange(len(samples) * len(PARTS), device=act.device)
        places = Places(kinds // len(PARTS), torch.zeros_like(kinds), kinds % len(PARTS))
        return _Plan(rows, columns, batch.editors(places, sample * len(PARTS) + part), hidden)

    def plan(act: Tensor) -> Any:
        current = tracker.current
        current.plan = current.plan or make_plan(current, act)
        return current.plan

    def hide(act: Tensor) -> Hidden | None:
        return None if OWN_PASS.get().hooks_are_off else plan(act).hidden

    def edit(site: Site, layer: int, act: Tensor) -> Tensor:
        tracker.current.fired.add((site, layer))
        rows, columns, editors, _ = plan(act)
        if site not in editors:
            return act
        where = rows.to(act.device), columns.to(act.device)
        return act.index_put(where, editors[site](layer, act[where]))

    with ExitStack() as stack:
        for site in sites:
            stack.enter_context(adapter.hooks(site, partial(edit, site)))
        if shown is not None:
            stack.enter_context(hiding(adapter, hide))
        stack.enter_context(tracker.watching())
        blocks = _open.setdefault(adapter.blocks[0], [])
        blocks.append(edits)
        stack.callback(blocks.pop)
        yield


def _find_demonstrations(
    tracker: CallTracker, current: Pass, act: Tensor, prompt: Tokens, view: View
) -> tuple[Bool[Tensor, "batch pos"], Bool[Tensor, "batch key"]]:
    """The pass's tokens that follow the demonstrations, and the keys that can be hidden."""
    real = tracker.real_tokens(current, len(act), current.end)
    place = real.cumsum(1) - 1
    for first, tokens in tracker.known_tokens(current):
        shown = list(prompt[first : view.stop])
        if tokens[: len(shown)] != shown or len(tokens) == len(shown):
            raise ValueError(
                "A row of this call doesn't begin with the method's demonstrations. Build each row "
                "with method.tokens, and pass an attention_mask if the rows are padded."
            )
    follows = (real & (place >= view.stop))[:, current.offset :]
    is_hidden = torch.tensor([*view.sides, BOTH], device="cpu") != BOTH
    is_shown = real & is_hidden[place.clamp(0, view.stop)]
    return follows.to(act.device), is_shown.to(act.device)
