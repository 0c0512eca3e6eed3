"""``Circuit``: the heads that decide between two prompts, with the evidence, and its file."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

import dyvec_tl as dv
from dyvec_tl.cli.terminal import printable
from dyvec_tl.files import StrPath, atomic_write
from interp.circuits import file, page, summary
from interp.circuits.reading import Prompt
from interp.circuits.rivals import Rival


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Circuit:
    """What ``circuit`` found. Whatever takes a swap takes a circuit, and uses its ``swap``.

    A circuit also has its swap's attributes, such as ``mask``, ``shots`` and ``run_with_cache``.

    Attributes:
        swap: The swap that was tested. With no circuit, its mask is empty.
        task: The task's name.
        finding: The result in a sentence, or why no circuit is claimed and what to try.
        evidence: Each arm's accuracy and its share of the gap, on test rows with fresh shots, in
            each direction and with 95% intervals. With no right answers, an accuracy is NaN.
        curve: The same for each ``size`` that was tried, on the training rows that chose it.
        table: A row for every head, best first, with its ``score``, and whether it was ``tested``
            and then ``chosen``. For a chosen head, ``alone`` is the share of the task's gap that it
            closes by itself, ``without`` is the share that the others close, and ``writes`` lists
            the tokens that it promotes. The last columns share out its attention.
        answers: The model's answers to a few test inputs: under the ``task``'s prompt and the
            ``rival``'s, and when only the heads read one of them (``task_swap``, ``rival_swap``).
        writers: A row for every head and MLP, with its ``score`` as a writer and whether it was
            ``chosen``. It is ``None`` if no writers were looked for.
        writers_finding: What was found about the writers, in a sentence or two.
    """

    swap: dv.MaskedICL
    task: str
    finding: str
    evidence: pd.DataFrame
    curve: pd.DataFrame
    table: pd.DataFrame
    answers: pd.DataFrame
    writers: pd.DataFrame | None
    writers_finding: str | None
    _rival: Rival
    _prompts: Sequence[Prompt]
    _inputs: Sequence[str] = ()  # A file keeps a rival function's answers to these.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "swap" or not hasattr(self.swap, name):
            raise AttributeError(f"A circuit has no attribute {name!r}.")
        return getattr(self.swap, name)

    @property
    def rival(self) -> str:
        """What the rival was, in words."""
        return self._rival.name

    @property
    def heads(self) -> list[str]:
        """The names of the heads that decide, best first. There are none if no circuit is shown."""
        return self.table.loc[self.table["chosen"], "name"].tolist()

    def masked_icl(
        self, model: Any, shots: Iterable[Sequence[str]] = (), *, tokenizer: Any = None
    ) -> dv.MaskedICL:
        """Make a swap in which these heads read the shots, and the others read the rival's."""
        if not self.heads:
            raise dv.NotApplicableError(self.finding)
        swap, shots = self.swap, dv.Shots(shots)
        swap.check(adapter := dv.adapt(model, tokenizer))
        own = swap.masking.template if swap.masking.template != swap.template else None
        how: dict[str, Any] = {"rival": self._rival.of(shots), "rival_template": own}
        method = dv.masked_icl(adapter, shots, swap.mask, template=swap.template, **how)
        origin = swap.origin.having_seen((), method.origin)
        return dataclasses.replace(method, probs=swap.probs, origin=origin)

    def to_html(self) -> str:
        """One page, which needs no other file, no network and no kernel."""
        return page.render(self)

    def save(self, path: StrPath) -> None:
        """Write the whole result as ``.safetensors``, or its page as ``.html``.

        If that fails, a file already at ``path`` is kept.
        """
        if check_suffix(path) == ".safetensors":
            file.write(path, vars(self) | {"_rival": self._rival.as_data(self._inputs)})
            return
        with atomic_write(path) as scratch:
            scratch.write_text(self.to_html(), encoding="utf-8", errors="backslashreplace")

    def __repr__(self) -> str:
        sentences = [printable(text) for text in (self.finding, self.writers_finding) if text]
        return "\n\n".join(filter(None, [sentences[0], summary.as_text(self), *sentences[1:]]))

    def _repr_html_(self) -> str:
        """A frame keeps the page's styles and script apart from the notebook's and each other's."""
        style, whole = "width: 100%; height: 60rem; border: 0", escape(self.to_html())
        return f'<iframe title="Circuit" style="{style}" srcdoc="{whole}"></iframe>'


def load_circuit(path: StrPath) -> Circuit:
    """Open the circuit that was saved at ``path``. That runs no code, and needs no model."""
    if not Path(path).expanduser().is_file():
        raise ValueError(f"There is no circuit file at {path}. Make one with found.save(...).")
    if Path(path).suffix.lower() in (".html", ".htm"):
        raise ValueError(f"{path} is a circuit's page. Only its .safetensors file can be opened.")
    return Circuit(**file.read(Path(path).expanduser()))


def check_suffix(path: StrPath) -> str:
    if (suffix := Path(path).suffix.lower()) not in (".safetensors", ".html", ".htm"):
        raise ValueError(
            f"Can't tell what to write to {path}. End it with .safetensors for the whole circuit, "
            "or with .html for its page."
        )
    return suffix
