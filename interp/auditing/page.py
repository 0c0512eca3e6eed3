"""An audit as one HTML page, with its figures inside it."""

import base64
import io
from collections.abc import Iterator
from importlib.resources import files
from pathlib import PurePath
from typing import Any, NamedTuple

import jinja2
import pandas as pd

from dyvec_tl.cli.terminal import printable
from interp.analyses.heads import chosen_heads
from interp.analyses.positions import sites_of
from interp.analyses.stability import Stability
from interp.plots.evidence import (
    plot_controls,
    plot_faithfulness,
    plot_necessity,
    plot_placement,
    plot_portability,
    plot_stability,
    plot_strength,
)
from interp.plots.maps import plot_heads, plot_map
from interp.plots.readings import plot_logit_lens
from interp.plots.style import Figure

_SECTIONS = {
    "faithfulness": (
        "Faithfulness",
        "Only each ranking's first positions are injected: the vector's own, those with the "
        "longest latents, or random ones. After MIB (Mueller et al., 2025).",
    ),
    "placement": (
        "Placement",
        "The same gates on positions that the mask doesn't use, drawn at random seven times. A "
        "draw that does worse than zero-shot counts as zero-shot.",
    ),
    "necessity": (
        "Necessity",
        "In few-shot prompts, the last token's activations at the chosen positions are set to "
        "their mean over other tasks, after Yin and Steinhardt (2025). Reading heads get a rival "
        "task's demonstrations instead. A fall below the arm that ablates everything is damage.",
    ),
    "controls": ("Controls", "The gates stay as they are, and only the latents change."),
    "attribution_map": (
        "Attribution",
        "How many nats each position takes off the loss, by integrated gradients over the gates. "
        "It is an estimate, and has no interval. After EAP-IG (Hanna et al., 2024).",
    ),
    "stability": (
        "Stability",
        "Latents from other shots under the same gates, and any further fits, whose masks are "
        "compared at equal size. After arXiv 2510.00845.",
    ),
    "portability": (
        "Portability",
        "The same edits under other, model-written templates. After Todd et al. (2024).",
    ),
    "strength_sweep": (
        "Strength",
        "The vector times a number: on the task, and in the middle of model-written sentences.",
    ),
    "head_scores": (
        "Heads",
        "Induction scores (Olsson et al., 2022), and indirect effects on this task (Todd et al., "
        "2024). Heads are outlined if the vector chooses any.",
    ),
    "logit_lens": (
        "Logit lens",
        "The tokens that each layer's injected latents promote directly, beside the best of 19 "
        "draws of noise of the same lengths.",
    ),
}


class Section(NamedTuple):
    title: str
    text: str
    images: list[str]
    tables: list[pd.DataFrame]


def render(audit: Any) -> str:
    """The page of an ``Audit``."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=printable
    )
    source = (files("interp.auditing") / "page.html.jinja").read_text("utf-8")
    return environment.from_string(source).render(
        task=PurePath(audit.task.name).name,
        model=PurePath(audit.vector.fingerprint.name).name,
        audit=audit,
        sections=list(_sections(audit)),
    )


def _sections(audit: Any) -> Iterator[Section]:
    vector = audit.vector
    maps = [plot_map(vector.at(site), title=site.upper()) for site in sites_of(vector)]
    facts = pd.DataFrame(vector.summary().items(), columns=["setting", "value"])
    yield Section("The mask", "Dark positions are in the mask.", list(map(_encoded, maps)), [facts])
    for name, (title, text) in _SECTIONS.items():
        if name in audit.skipped:
            yield Section(title, f"Not run. {audit.skipped[name]}", [], [])
        elif isinstance(result := audit.results[name], pd.DataFrame) and result.empty:
            yield Section(title, "The vector injects nothing.", [], [])
        else:
            yield Section(title, text, [_encoded(_figure(name, result, vector))], _tables(result))


def _figure(name: str, result: Any, vector: Any) -> Figure:
    if name == "attribution_map":
        return plot_map(result, within=vector)
    if name == "head_scores":
        return plot_heads(result, None if chosen_heads(vector) is None else vector)
    plots: dict[str, Any] = {
        "faithfulness": plot_faithfulness,
        "placement": plot_placement,
        "necessity": plot_necessity,
        "controls": plot_controls,
        "stability": plot_stability,
        "portability": plot_portability,
        "strength_sweep": plot_strength,
        "logit_lens": plot_logit_lens,
    }
    return plots[name](result)


def _tables(result: Any) -> list[pd.DataFrame]:
    parts = [result.accuracies, result.pairs] if isinstance(result, Stability) else [result]
    return [part.map(_cell) for part in parts if isinstance(part, pd.DataFrame)]


def _cell(value: object) -> str:
    if isinstance(value, float):
        return "" if pd.isna(value) else f"{value:.3f}"
    return str(value)


def _encoded(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return base64.b64encode(buffer.getvalue()).decode()
