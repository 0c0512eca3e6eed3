"""An audit as one HTML page, with its figures inside it."""

from collections.abc import Iterator
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
import pandas as pd

from dyvec_tl.cli.terminal import printable
from dyvec_tl.files import without_folders
from interp.analyses import arms
from interp.analyses.heads import has_heads
from interp.analyses.positions import EFFECT, labelled, sites_of, summed_by_head
from interp.analyses.stability import Stability
from interp.auditing.findings import CONTRADICTED, SHOWN
from interp.plots.evidence import (
    plot_controls,
    plot_faithfulness,
    plot_gain,
    plot_necessity,
    plot_placement,
    plot_portability,
    plot_stability,
    plot_strength,
)
from interp.plots.maps import plot_heads, plot_map
from interp.plots.readings import plot_logit_lens
from interp.plots.style import Figure

_SECTION_OF = {
    "gain": "evaluate",
    "positions": "placement",
    "necessity": "necessity",
    "latents": "controls",
    "labels": "controls",
    "templates": "portability",
    "stability": "stability",
    "harm": "strength_sweep",
}
_SECTIONS = {
    "evaluate": (
        "Gain",
        "The method beside zero-shot, which is the model with no demonstrations, and beside "
        "in-context learning (ICL), which has the shots in its prompt.",
    ),
    "faithfulness": (
        "Faithfulness",
        "Only each ranking's first positions are injected: the vector's own, those with the "
        "longest latents, random ones, or a dense vector's of largest effect. After MIB (Mueller "
        "et al., 2025).",
    ),
    "placement": (
        "Placement",
        "The same gates on positions that the mask doesn't use, drawn at random seven times. A "
        "dense vector is cut to the tenth of its columns with the largest effects, or to others.",
    ),
    "necessity": (
        "Necessity",
        "In few-shot prompts, the last token's activations at the chosen positions are set to "
        "their mean over other tasks, after Yin and Steinhardt (2025). A swap's heads get its "
        "rival's prompt instead. A fall below the arm that ablates everything is damage.",
    ),
    "controls": ("Controls", "The gates stay as they are, and only the latents change."),
    "attribution_map": (
        "Attribution",
        "How many nats each position takes off the loss, by integrated gradients over the gates. "
        "It is an estimate, and has no interval. After EAP-IG (Hanna et al., 2024).",
    ),
    "stability": (
        "Stability",
        "Latents from other shots under the same gates, and any further fits. Sparse masks are "
        "compared at equal size, and dense vectors by their effects. After arXiv 2510.00845.",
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
    name: str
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
        task=without_folders(audit.task.name),
        model=without_folders(audit.vector.fingerprint.name),
        audit=audit,
        findings=[(row, _news(row), _SECTION_OF[row.test]) for row in audit.findings.itertuples()],
        sections=list(_sections(audit)),
    )


def _news(finding: Any) -> str:
    """Whether a verdict is good or bad for the method. To be shown to harm is bad."""
    if finding.verdict not in (SHOWN, CONTRADICTED):
        return finding.verdict.replace(" ", "-")
    return "good" if (finding.verdict == SHOWN) != (finding.test == "harm") else "bad"


def _sections(audit: Any) -> Iterator[Section]:
    vector = audit.vector
    maps = [plot_map(vector.at(site)).encoded(100) for site in sites_of(vector)]
    facts = pd.DataFrame(vector.summary().items(), columns=["setting", "value"])
    text = (
        "A dark position is in the mask."
        if getattr(vector, "effects", None) is None
        else "A position's effect is how much it took off the loss in the fit. Blue helps."
    )
    yield Section("map", "Where it acts", text, maps, [facts])
    results = audit.results | {"evaluate": _gains(audit.results["evaluate"])}
    for name, (title, text) in _SECTIONS.items():
        if name in audit.skipped:
            yield Section(name, f"{title} (not run)", audit.skipped[name], [], [])
        elif isinstance(result := results[name], pd.DataFrame) and result.empty:
            yield Section(name, title, "The vector injects nothing.", [], [])
        else:
            image = _figure(name, result, vector).encoded(100)
            yield Section(name, title, text, [image], _tables(result))


def _gains(results: dict[str, Any]) -> pd.DataFrame:
    """A table of the three methods, on the metric that the verdicts rest on."""
    metric = [*results["vector"].scores][-1]
    names = {"vector": "the audited method"}
    scored = {names.get(name, name): [result.by(metric)] for name, result in results.items()}
    return arms.arm_table(scored, dict.fromkeys(scored, "zero-shot"))


def _figure(name: str, result: Any, vector: Any) -> Figure:
    if name == "attribution_map":
        if vector.effects is None:
            return plot_map(result, within=vector)
        summed = labelled(summed_by_head(result, vector), EFFECT, vector)
        return plot_map(summed, title="Effects on the test rows")
    if name == "head_scores":
        return plot_heads(result, vector if has_heads(vector) else None)
    plots: dict[str, Any] = {
        "evaluate": plot_gain,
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
