"""A study's report: one HTML page that needs no other file, and its tables as CSV and LaTeX."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
import torch

from dyvec_tl.cli.terminal import printable
from dyvec_tl.files import StrPath, atomic_write, check_distinct, check_writable, write_csv
from interp.analyses.positions import GATE, LabelledMap
from interp.plots.grid import Grid
from interp.plots.maps import plot_map
from interp.plots.style import PALETTE, Figure, literal
from interp.studies import tables
from interp.studies.results import StudyResults, as_text, with_interval

_MOST_MAPS, _COLUMNS, _LONGEST_LABEL = 9, 3, 40
# How each file starts, in every release. A spreadsheet may have saved a CSV without its quotes.
_OPENINGS = {
    "report.html": r"<!doctype html>.*<title>DyVec study",
    "summary.tex": r"\\begin\{tabular\}\{l+\}\s+\\toprule",
    "summary.csv": r"\W*model\W+kind\W+shots\W+arm\W",
    "cells.csv": r"\W*model\W+task\W+shots\W+seed\W",
}
_LATEX = str.maketrans(
    {c: rf"\{c}" for c in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}", "`": r"\textasciigrave{}"}
)


def write_report(folder: StrPath, against: str | None = None) -> Path:
    """Write ``report.html``, ``summary.csv``, ``summary.tex`` and ``cells.csv`` into the folder.

    Args:
        folder: The study's folder.
        against: The arm to take differences from. The default is the first.
    """
    results, path = StudyResults.load(folder), Path(folder).expanduser()
    _check_files(path, results.study.tasks)
    summary = results.summary(against=against)
    against = against or results.study.first
    keys, cells, sections = ["model", "kind", "shots"], results.cells(), []
    for (model, kind, shots), group in summary.groupby(keys) if len(summary) else ():
        tasks = cells.loc[(cells["model"] == model) & (cells["kind"] == kind), "task"].unique()
        places = [{"model": model, "task": task, "shots": shots} for task in tasks]
        maps = plot_maps(results, places)
        sections.append(
            {
                "title": f"{model}: {kind}, {shots} shots",
                "table": tables.readable(group, against).drop(columns=keys),
                "figure": plot_summary(group, against).encoded(),
                "maps": maps and maps.encoded(),
                "errors": tables.errors(results, places),
            }
        )
    source = (Path(__file__).parent / "report.html.jinja").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True, finalize=_shown).render(
        results=results,
        fit={key: value for key, value in dict(results.study.fit).items() if value is not None},
        sections=sections,
        by_task=tables.readable(results.summary(by_task=True, against=against), against),
        problems=results.problems(),
        warnings=tables.warnings(results),
        undecided=tables.undecided(results, against),
        analyses={name: tables.analysis(results, name) for name in results.study.analyses},
        shows_paper=len(summary) and any(summary["paper"]),
    )
    latex = _latex(tables.readable(summary, against), results.notes)
    for name, text in {"report.html": page, "summary.tex": latex}.items():
        with atomic_write(path / name) as scratch:
            scratch.write_text(text, "utf-8")
    for name, table in {"summary.csv": summary, "cells.csv": cells}.items():
        values = as_text(table).astype(object).where(table.notna(), "")
        write_csv(path / name, [table.columns, *values.itertuples(index=False)])
    return path / "report.html"


def _check_files(folder: Path, tasks: list[str]) -> None:
    """Refuse, before anything is written, if a report's file name is taken by another file.

    Tasks are named relative to where the study ran, which may not be here, so the contents are
    looked at as well as the paths.
    """
    for name, opening in _OPENINGS.items():
        path = check_writable(folder / name)
        check_distinct(path, *tasks)
        if not path.exists():
            continue
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            start = file.read(1000).strip()
        if start and not re.match(opening, start, re.DOTALL):
            raise ValueError(
                f"The report would overwrite {path}, which isn't from an earlier report. Move it."
            )


def plot_summary(summary: pd.DataFrame, against: str) -> Figure:
    """Rows of ``StudyResults.summary``: each arm's accuracy, difference and fitting time."""
    figure, rows = Figure(10, 1 + 0.32 * len(summary)), range(len(summary))
    accuracy, difference, cost = figure.subplots(1, 3, sharey=True, width_ratios=(3, 3, 2))
    for axes, name, span in (accuracy, "accuracy", 100), (difference, "difference", 200):
        value, low, high = 100 * summary[with_interval(name)].to_numpy(float).T
        styles: Any = ["dotted" if width == span else "solid" for width in high - low]
        axes.hlines(rows, low, high, color=PALETTE[0], linestyles=styles)
        axes.plot(value, rows, "o", color=PALETTE[0])
    difference.axvline(0, color="grey", linewidth=1)
    cost.barh(rows, summary["fit_seconds"].fillna(0), 0.6, color=PALETTE[1])
    marks = ["* " if note else "" for note in summary["note"]]
    labels = [mark + literal(_short(arm)) for mark, arm in zip(marks, summary["arm"], strict=True)]
    accuracy.set_yticks(rows, labels)
    if any(marks):
        figure.supxlabel("* Lacks some cells, so isn't comparable with the others.", size="medium")
    accuracy.set(xlabel="accuracy (%)", ylabel="arm", ylim=(len(summary) - 0.5, -0.5))
    difference.set_xlabel(f"minus {literal(_short(against))} (points)")
    cost.set_xlabel("fitting time (s)")
    return figure


def plot_maps(results: StudyResults, places: list[dict[str, Any]]) -> Figure | None:
    """The mean map of each of the first few arms that choose their own positions."""
    means: dict[str, LabelledMap] = {}
    for name, arm in results.study.arms.items():
        given = dict(arm)
        if given.get("frozen") or given.get("transfer") or given.get("baseline") == "free":
            continue
        if len(means) < _MOST_MAPS and (mean := _mean_map(results, name, places)) is not None:
            means[name] = mean
    if not means:
        return None
    columns, rows = min(_COLUMNS, len(means)), math.ceil(len(means) / _COLUMNS)
    figure = Figure(4.4 * columns, 3.2 * rows)
    figure.set_layout_engine("constrained", h_pad=0.12)
    for number, (name, mean) in enumerate(means.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        plot_map(mean, f"mean {mean.label}", _short(name), ax=axes)
    return figure


def _mean_map(results: StudyResults, arm: str, places: list[dict[str, Any]]) -> LabelledMap | None:
    """The arm's mean effects or, unless all its cells have effects, its mean gates."""
    vectors = [vector for place in places for _, vector in results.vectors(arm, **place)]
    if vectors and all(vector.effects is not None for vector in vectors):
        grids = list(map(Grid.of, vectors))
    else:
        masks = (found for place in places for found in results.masks(arm, **place))
        grids = [Grid(mask, unit, GATE) for _, mask, unit in masks]
    if len({(grid.values.shape, grid.unit) for grid in grids}) != 1:
        return None
    mean = torch.stack([grid.values for grid in grids]).mean(0)
    return LabelledMap.of(mean, grids[0].label, grids[0].unit)


def _short(name: str) -> str:
    text = printable(name)
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def _shown(value: object) -> object:
    """What the page prints for a value. Only the template's own macros give HTML."""
    return value if hasattr(value, "__html__") else printable(value)


def _latex_text(text: str) -> str:
    escaped = printable(text).translate(_LATEX)
    return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens would join into a dash.


def _latex(table: pd.DataFrame, notes: Iterable[str]) -> str:
    """A booktabs table. pandas' escaping leaves <, >, | and a row's leading [ to LaTeX."""
    head, *body = (
        " & ".join(map(_latex_text, row)) + r" \\"
        for row in [table.columns, *table.itertuples(index=False)]
    )
    opening = rf"\begin{{tabular}}{{{'l' * max(1, table.shape[1])}}}"
    lines = [opening, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    lines += [rf"\par{{\footnotesize {_latex_text(note)}}}" for note in notes]
    return "\n".join(lines) + "\n"
