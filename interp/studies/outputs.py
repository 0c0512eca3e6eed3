"""Keeping a report from replacing a file that isn't an earlier report's."""

import re
from pathlib import Path

from dyvec_tl.files import check_distinct, check_writable

# How each file starts, in every release. A spreadsheet may have saved a CSV without its quotes.
_OPENINGS = {
    "report.html": r"<!doctype html>.*<title>DyVec study",
    "summary.tex": r"\\begin\{tabular\}\{l+\}\s+\\toprule",
    "summary.csv": r"\W*model\W+kind\W+shots\W+arm\W",
    "cells.csv": r"\W*model\W+task\W+shots\W+seed\W",
}


def check_report_files(folder: Path, tasks: list[str]) -> None:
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
