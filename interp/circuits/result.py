"""``Circuit``: the heads that decide a task, with the evidence."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from itertools import product
from typing import Any

import pandas as pd
import torch

import dyvec_tl as dv
from dyvec_tl.cli.terminal import printable
from dyvec_tl.files import StrPath, atomic_write
from dyvec_tl.models.heads import head_name
from interp.analyses.arms import Rows
from interp.circuits.page import render
from interp.circuits.reading import PLACES, Reading
from interp.circuits.rivals import Rival


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Circuit(dv.MaskedICL):
    """What ``circuit`` found. It is the swap that was tested, so every analysis takes it.

    Attributes:
        task: The task's name.
        finding: The result in a few sentences, or why no circuit is claimed.
        evidence: Each arm's accuracy on test rows with fresh shots, in each direction, with 95%
            intervals.
        curve: The accuracies at each ``size`` that was tried, on the training rows that chose it.
    """

    task: str
    finding: str
    evidence: pd.DataFrame
    curve: pd.DataFrame
    _rival: Rival
    _reading: Reading

    @property
    def swap(self) -> dv.MaskedICL:
        """The swap that was tested."""
        return self._copy(self.edits)

    @property
    def rival(self) -> str:
        """What the rival was, in words."""
        return self._rival.name

    @property
    def heads(self) -> list[str]:
        """The names of the heads that decide, best first. There are none if no circuit is shown."""
        table = self.table
        return table.loc[table["chosen"], "name"].tolist()

    @property
    def table(self) -> pd.DataFrame:
        """A row for every head, best first, with its ``score`` and whether it was ``chosen``.

        The scores add up to 1. The last columns are the head's attention from the last token under
        plain ICL: to each role of the demonstrations, to the prompt's opening and to the query.
        """
        scores = torch.full_like(self.mask, torch.nan) if self.probs is None else self.probs
        shares = self._reading.shares.mean(0).tolist()
        table = pd.DataFrame(
            {"name": head_name(layer, head), "layer": layer, "head": head}
            | {"score": float(scores[layer, head]), "chosen": bool(self.mask[layer, head])}
            | dict(zip(PLACES, shares[layer][head], strict=True))
            for layer, head in product(*map(range, self.mask.shape))
        )
        return table.sort_values("score", ascending=False, kind="stable", ignore_index=True)

    def masked_icl(self, model: Any, shots: Rows, *, tokenizer: Any = None) -> dv.MaskedICL:
        """Make a swap in which these heads read the shots, and the others read the rival's."""
        if not self.mask.any():
            raise dv.NotApplicableError(self.finding)
        self.check(adapter := dv.adapt(model, tokenizer))
        shots = dv.Shots(shots)
        rival = self._rival.of(shots)
        method = dv.masked_icl(adapter, shots, self.mask, rival=rival, template=self.template)
        return dataclasses.replace(method, probs=self.probs, origin=self.origin)

    def to_html(self) -> str:
        """One page, which needs no other file, no network and no kernel."""
        return render(self)

    def save(self, path: StrPath) -> None:
        """Write the page. If that fails, a file already at ``path`` is kept."""
        with atomic_write(path) as scratch:
            scratch.write_text(self.to_html(), encoding="utf-8", errors="backslashreplace")

    def __repr__(self) -> str:
        return printable(self.finding)

    def _repr_html_(self) -> str:
        """A frame keeps the page's styles and script apart from the notebook's and each other's."""
        style, page = "width: 100%; height: 60rem; border: 0", escape(self.to_html())
        return f'<iframe title="Circuit" style="{style}" srcdoc="{page}"></iframe>'

    def _copy(self, edits: Iterable[Any], **changes: Any) -> Any:
        """A changed swap is plain masked ICL, since the evidence isn't about it."""
        own = {one.name: getattr(self, one.name) for one in dataclasses.fields(dv.MaskedICL)}
        return dv.MaskedICL(**own)._copy(edits, **changes)
