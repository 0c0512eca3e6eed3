"""Excel workbooks."""

import datetime
import re
import warnings
import zipfile
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from dyvec_tl.tasks.formats.text import check_size
from dyvec_tl.tasks.splits import in_order, mentions_split, warn_of_unread
from dyvec_tl.tasks.tables import ReadOptions, Table, find_columns

_FIXED_POINT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")


def read_workbook(path: Path, options: ReadOptions) -> list[Table]:
    sheets = _sheets(path)
    if options.sheet is not None:
        if options.sheet not in sheets:
            raise ValueError(f"{path} has no sheet {options.sheet!r}; choose from {list(sheets)}.")
        return [sheets[options.sheet]]
    filled = {name: table for name, table in sheets.items() if any(map(any, table.rows))}
    if not filled:
        raise ValueError(f"{path} is empty.")
    chosen = in_order(filled)
    if len(chosen) < 2:
        chosen = [_only_table(path, filled, options)]
    data = [name for name, table in sheets.items() if mentions_split(name) or _has_rows(table)]
    warn_of_unread(path, data, chosen)
    return [filled[name] for name in chosen]


def _has_rows(sheet: Table) -> bool:
    """Whether a sheet holds a table, and not just notes."""
    return sum(sum(map(bool, row)) >= 2 for row in sheet.rows) >= 2


def _only_table(path: Path, filled: dict[str, Table], options: ReadOptions) -> str:
    usable = []
    for name, table in filled.items():
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):
            find_columns(table, options)
            usable.append(name)
    if len(usable) != 1 and len(filled) > 1:
        raise ValueError(f"{path} has the sheets {list(filled)}. Choose one with --sheet.")
    return (usable or list(filled))[0]


def _sheets(path: Path) -> dict[str, Table]:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            check_size(path, sum(member.file_size for member in archive.infolist()))
        with closing(load_workbook(path, read_only=True, data_only=True)) as book:
            sheets = {}
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs record too small a size.
                rows = [[_shown(cell) for cell in row] for row in sheet.iter_rows()]
                sheets[sheet.title] = Table(f"{path} (sheet {sheet.title})", rows)
            return sheets
    except (zipfile.BadZipFile, KeyError, ParseError, OSError) as error:
        raise ValueError(
            f"{path} isn't a readable xlsx workbook ({error}). Save it again."
        ) from None


def _shown(cell: Any) -> str:
    """A cell as the spreadsheet shows it, so that 007 and 1.50 keep their zeros."""
    from openpyxl.utils.escape import unescape

    value = None if cell.data_type == "e" else cell.value  # An error, such as #N/A, is no value.
    if value is None or isinstance(value, str):
        return unescape(value or "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return str(value)
    if fixed := _FIXED_POINT.fullmatch(cell.number_format or ""):
        thousands, digits, decimals, percent = fixed.groups("")
        width = len(digits) + (len(decimals) + 1 if decimals else 0) + len(percent)
        return f"{value:0{width}{',' if thousands else ''}.{len(decimals)}{percent or 'f'}}"
    return f"{value:.15g}" if isinstance(value, float) else str(value)
