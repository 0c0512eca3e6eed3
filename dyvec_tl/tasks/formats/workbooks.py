"""Excel workbooks."""

import datetime
import re
import zipfile
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from dyvec_tl.tasks.formats.text import check_size
from dyvec_tl.tasks.names import in_order
from dyvec_tl.tasks.tables import Parts, ReadOptions, from_grid, header_row

_FIXED_POINT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")


def read_workbook(path: Path, options: ReadOptions) -> Parts:
    sheets = _sheets(path)
    if options.sheet is not None and options.sheet not in sheets:
        raise ValueError(f"{path} has no sheet {options.sheet!r}; choose from {list(sheets)}.")
    filled = {name: rows for name, rows in sheets.items() if any(map(any, rows))}
    if not filled or options.sheet not in (None, *filled):
        raise ValueError(f"{path} is empty.")
    parts: Parts = {
        name: partial(from_grid, f"{path} (sheet {name})", rows, options)
        for name, rows in filled.items()
    }
    if options.sheet is None and in_order(parts):
        return parts
    # A sheet of notes has no header with a column's usual name.
    headers = {name: rows[header_row(rows, options)] for name, rows in filled.items()}
    tables = [name for name in filled if options.count_names(headers[name])] or list(filled)
    if options.sheet is None and len(tables) > 1:
        raise ValueError(f"{path} has the sheets {list(filled)}. Choose one with --sheet.")
    return {"train": parts[options.sheet or tables[0]]}


def _sheets(path: Path) -> dict[str, list[list[str]]]:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            check_size(path, sum(member.file_size for member in archive.infolist()))
        with closing(load_workbook(path, read_only=True, data_only=True)) as book:
            sheets = {}
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs record too small a size.
                sheets[sheet.title] = [list(map(_shown, row)) for row in sheet.iter_rows()]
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
