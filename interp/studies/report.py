"""A study's report: one HTML page that needs no other file, and its tables as CSV and LaTeX."""

import base64
import math
import re
from collections.abc import Iterable
from pathlib import Path

import jinja2
import pandas as pd

from dyvec_tl.cli.terminal import printable
from dyvec_tl.files import StrPath, atomic_write, write_csv
from interp.plots.style import PALETTE, Figure, literal
from interp.studies import details
from interp.studies.outputs import check_report_files
from interp.studies.results import StudyResults, as_text
from interp.studies.sizes import plot_sizes

_LATEX = str.maketrans(
    {c: rf"\{c}" for c in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}", "`": r"\textasciigrave{}"}
)
_LONGEST_LABEL = 40


def write_report(folder: StrPath, against: str | None = None) -> Path:
    """Write ``report.html``, ``summary.csv``, ``summary.tex`` and ``cells.csv`` into the folder.

    Args:
        folder: The study's folder.
        against: The arm to take differences from. The default is the first.
    """
    results, path = StudyResults.load(folder), Path(folder).expanduser()
    check_report_files(path, results.study.tasks)
    summary = results.summary(against=against)
    against = against or next(iter(results.study.arms))
    keys, cells, sections = ["model", "kind", "shots"], results.cells(), []
    for (model, kind, shots), group in summary.groupby(keys) if len(summary) else ():
        sizes = plot_sizes(results.study, group, cells[cells["model"] == model])
        tasks = cells.loc[(cells["model"] == model) & (cells["kind"] == kind), "task"].unique()
        places = [{"model": model, "task": task, "shots": shots} for task in tasks]
        maps = details.plot_masks(results, places)
        sections.append(
            {
                "title": f"{model}: {kind}, {shots} shots",
                "table": readable(group, against).drop(columns=keys),
                "figure": _encoded(plot_summary(group, against)),
                "sizes": sizes and _encoded(sizes),
                "maps": maps and _encoded(maps),
                "errors": details.errors(results, places),
            }
        )
    source = (Path(__file__).parent / "report.html.jinja").read_text("utf-8")
    page = jinja2.Template(source, autoescape=True, finalize=_shown).render(
        results=results,
        sections=sections,
        by_task=readable(results.summary(by_task=True, against=against), against),
        problems=results.problems(),
        undecided=details.undecided(results, against),
        analyses={name: details.analysis(results, name) for name in results.study.analyses},
        shows_paper=len(summary) and any(summary["paper"]),
    )
    texts = {"report.html": page, "summary.tex": _latex(readable(summary, against), results.notes)}
    for name, text in texts.items():
        with atomic_write(path / name) as scratch:
            scratch.write_text(text, "utf-8")
    for name, table in {"summary.csv": summary, "cells.csv": cells}.items():
        values = as_text(table).astype(object).where(table.notna(), "")
        write_csv(path / name, [table.columns, *values.itertuples(index=False)])
    return path / "report.html"


def readable(summary: pd.DataFrame, against: str) -> pd.DataFrame:
    """A summary as text, in per cent, without the columns that are empty."""

    def number(value: float, scale: int = 1, sign: str = "") -> str:
        return "" if pd.isna(value) else f"{scale * value:{sign}.1f}"

    def estimate(value: float, low: float, high: float, sign: str = "") -> str:
        ends = "" if pd.isna(low) else f" [{number(low, 100, sign)}, {number(high, 100, sign)}]"
        return number(value, 100, sign) + ends

    def score(row: dict[str, float], name: str, sign: str = "") -> str:
        value, low, high = (row.get(name + end, math.nan) for end in ("", "_low", "_high"))
        ends = "" if pd.isna(low) else f" [{low:{sign}.3f}, {high:{sign}.3f}]"
        return "" if pd.isna(value) else f"{value:{sign}.3f}{ends}"

    rows = [
        {key: str(row[key]) for key in ("model", "kind", "task", "shots", "arm") if key in row}
        | {
            "accuracy [95%]": estimate(row["accuracy"], row["low"], row["high"]),
            f"minus {against} [95%]": estimate(
                row["difference"], row["difference_low"], row["difference_high"], "+"
            ),
            "score [95%]": score(row, "score"),
            f"score minus {against} [95%]": score(row, "score_difference", "+"),
            "balanced": number(row["balanced_accuracy"], 100),
            "collapsed": f"{row['collapsed']} of {row['cells']}",
            "fit (s)": number(row["fit_seconds"]),
            "ms a row": number(row["ms_per_row"]),
            "paper": row["paper"],
            "note": row["note"],
        }
        for row in summary.to_dict("records")
    ]
    table = pd.DataFrame(rows)
    return table.loc[:, (table != "").any()]


def plot_summary(summary: pd.DataFrame, against: str) -> Figure:
    """Rows of ``StudyResults.summary``: each arm's accuracy, difference and fitting time."""
    figure, rows = Figure(10, 1 + 0.32 * len(summary)), range(len(summary))
    accuracy, difference, cost = figure.subplots(1, 3, sharey=True, width_ratios=(3, 3, 2))
    for axes, columns in (
        (accuracy, ["accuracy", "low", "high"]),
        (difference, ["difference", "difference_low", "difference_high"]),
    ):
        value, low, high = 100 * summary[columns].to_numpy(float).T
        axes.hlines(rows, low, high, color=PALETTE[0])
        axes.plot(value, rows, "o", color=PALETTE[0])
    difference.axvline(0, color="grey", linewidth=1)
    cost.barh(rows, summary["fit_seconds"].fillna(0), 0.6, color=PALETTE[1])
    marks = ["* " if note else "" for note in summary["note"]]
    labels = [mark + _label(arm) for mark, arm in zip(marks, summary["arm"], strict=True)]
    accuracy.set_yticks(rows, labels)
    if any(marks):
        figure.supxlabel("* Lacks some cells, so isn't comparable with the others.", size="medium")
    accuracy.set(xlabel="accuracy (%)", ylabel="arm", ylim=(len(summary) - 0.5, -0.5))
    difference.set_xlabel(f"minus {_label(against)} (points)")
    cost.set_xlabel("fitting time (s)")
    return figure


def _encoded(figure: Figure) -> str:
    return base64.b64encode(figure._repr_png_()).decode()


def _label(name: str) -> str:
    text = printable(name)
    return literal(text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…")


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
