"""What the commands share: one-line errors, and output in which users' text stays text."""

import argparse
import io
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Commands = dict[str, tuple[Callable[..., None], Callable[[argparse.Namespace], None]]]
"""By name, what adds a command's flags, and what runs it. The latter's docstring is its help."""

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_QUIET = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "DATASETS_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
}


class Parser(argparse.ArgumentParser):
    """Reports a wrong argument as one line."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def run(parser: Parser, commands: Commands, arguments: Sequence[str] | None) -> int:
    """Parse ``arguments`` with ``parser``, run one of the ``commands``, and return its status."""
    choices = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, (configure, handler) in commands.items():
        command = choices.add_parser(name, help=handler.__doc__, description=handler.__doc__)
        configure(command)
        command.set_defaults(handler=handler)
    for variable, value in _QUIET.items():
        if not (sys.stderr.isatty() and "PROGRESS" in variable):
            os.environ.setdefault(variable, value)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a character of an answer.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
        try:
            options = parser.parse_args(arguments)
            if "handler" not in options:
                parser.print_help()
            else:
                options.handler(options)
            return 0
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        except (ValueError, OSError) as error:
            _say(f"error: {error}")
            return 2
        except KeyboardInterrupt:
            _say("interrupted")
            return 130


def printable(text: object) -> str:
    """Return ``text`` on one line, with anything that a terminal would act on spelled out."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))


def print_json(data: Any) -> None:
    """Print ``data`` as JSON, on one line."""
    print(json.dumps(data))


def print_table(
    rows: Iterable[Sequence[object]], header: Sequence[object] = (), title: str = ""
) -> None:
    """Print a table with a ``title``. With no ``header``, the rows are names and values."""
    table = Table(
        box=box.SIMPLE_HEAD if header else None,
        show_header=bool(header),
        show_edge=False,
        pad_edge=False,
    )
    body = [[Text(printable(cell)) for cell in row] for row in rows]
    for name in header or ("", ""):
        table.add_column(Text(printable(name)), overflow="fold")
    for row in body:
        table.add_row(*row)
    console = Console(width=None if sys.stdout.isatty() else 200)
    if title:
        console.print(Text(printable(title), style="bold"))
    console.print(table)
    console.print()


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr)
