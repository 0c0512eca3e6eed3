"""Giving each column of a table its role, or refusing with the arguments that would."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from dyvec_tl.tasks import leftovers, names
from dyvec_tl.tasks.cells import is_list, unpacked
from dyvec_tl.tasks.chats import holds_chats
from dyvec_tl.tasks.tables import Column, ColumnName, ReadOptions, Table, listed, walk

_OPTION_LIST = re.compile(r".*(choices|options|endings|candidates)")
_OPTION = re.compile(r"|op|opt|option|choice|ans|answer|ending|sol|solution|alternative")
_WRONG_OPTION = re.compile(r"(distractor|(incorrect|wrong)(answer)?)\d")


@dataclass
class Roles:
    """The columns in each role.

    Attributes:
        joiner: What goes between the parts of an input.
        is_named: Whether the user named the input's columns.
    """

    input: list[Column] = field(default_factory=list)
    output: list[Column] = field(default_factory=list)
    choices: list[Column] = field(default_factory=list)
    negative: list[Column] = field(default_factory=list)
    ignore: list[Column] = field(default_factory=list)
    joiner: str = " "
    is_named: bool = False

    @property
    def used(self) -> list[Column]:
        return [*self.input, *self.choices, *self.output, *self.negative]

    def free(self, table: Table) -> list[Column]:
        """The columns that have no role yet, and lie within none that has."""
        return list(walk(table.columns, {*self.used, *self.ignore}))


def find_roles(table: Table, options: ReadOptions) -> Roles:
    """The columns' roles, if they are clear and no column that the task may need is left over."""
    roles = by_usual_names(table, given_roles(table, options))
    is_clear = len(roles.output) == 1 and (roles.input or holds_chats(roles.output[0]))
    if not is_clear and len(list(walk(table.columns))) < 2:
        raise ValueError(f"{table.source} has no row with two cells, for an input and an output.")
    free = [column for column in roles.free(table) if not column.fields]
    rivals = reversed(roles.output or free or table.columns)
    output = roles.output[0] if is_clear else max(rivals, key=leftovers.output_likeness)
    _check_header(table, output, options)
    free = [column for column in [*free, *roles.output] if column is not output]
    for number, column in enumerate(table.columns[1:], 2):
        if column.cells and not column.name and column in free:
            raise ValueError(
                f"{table.source}: column {number} has no name, but holds {column.first!r:.40}. Put "
                f"quotes around a cell that spilled into it, or pass --ignore-column {number}."
            )
    choices = [] if roles.choices or not roles.input else leftovers.possible_options(free, output)
    free = [column for column in free if column not in choices]
    more = leftovers.needed(free, roles.input, output, roles.is_named)
    if is_clear and not choices and not more:
        return roles
    wanted = set(roles.input + more or free[:1] or roles.choices)
    inputs = [column for column in walk(table.columns) if column in wanted]
    inputs.sort(key=lambda column: column.plain == "question")  # It follows its passage.
    advice = _arguments(table, input=inputs, choices=choices, output=[output])
    if is_clear:
        raise ValueError(
            f"{table.source}: the task may need {listed(choices + more)}, which would be left "
            f"unread. If it does, pass {advice}. If it doesn't, pass "
            f"{_arguments(table, ignore=[*roles.ignore, *choices, *more])}."
        )
    hint = " If the first row is data, pass --no-header." if table.has_header_row else ""
    raise ValueError(
        f"{table.source}: can't tell which columns are the input and the output among "
        f"{listed(list(walk(table.columns)))}. The likeliest reading is {advice}.{hint}"
    )


def given_roles(table: Table, options: ReadOptions) -> Roles:
    """The roles that the user gave. Without a header, two columns are the input and the output."""
    roles = Roles(is_named=bool(options.columns.get("input")))
    for role, given in options.columns.items():
        setattr(roles, role, list(map(table.find, given)))
    if set(roles.input) & set(roles.output):
        raise ValueError(f"{table.source}: the input and the output can't be the same column.")
    if not options.header and not roles.used and [c.name for c in table.columns] == ["1", "2"]:
        roles.input, roles.output = [table.columns[0]], [table.columns[1]]
    return roles


def by_usual_names(table: Table, roles: Roles) -> Roles:
    """Fill the roles that are still empty with the columns that have their usual names."""

    def called(*wanted: str) -> list[Column]:
        free = [c for c in roles.free(table) if not c.fields or c.plain in names.SCORED_OPTIONS]
        return [column for name in wanted for column in free if column.plain == name]

    pairs = [name for name, negative in names.NEGATIVES.items() if called(negative)]
    # Beside a text and its label, "positive" and "negative" may be counts of words.
    certain = [name for name in pairs if name != "positive" or called("prompt")]
    roles.output = roles.output or called(*names.SCORED_OPTIONS, *certain)[:1]
    if roles.output and roles.output[0].plain in names.SCORED_OPTIONS:
        roles.choices, roles.ignore = roles.output, roles.ignore + called("target")
    roles.choices = roles.choices or _usual_options(roles.free(table))
    keys = names.RIGHT_OPTIONS if roles.choices or called("answers") else ()
    others = [*keys, *names.OTHER_OUTPUTS, *pairs]
    chats = list(filter(holds_chats, called(*names.CHATS)))
    roles.output = roles.output or chats + called(*names.OUTPUTS) or called(*others)[:1]
    if roles.output and roles.output[0].plain in pairs:
        roles.negative = roles.negative or called(names.NEGATIVES[roles.output[0].plain])
    if wrong := [column for column in roles.free(table) if _WRONG_OPTION.fullmatch(column.plain)]:
        roles.choices = roles.choices or roles.output[:1] + wrong
    if not roles.input and called("instruction") and called("input", "context"):
        roles.input, roles.joiner = called("instruction", "input", "context"), "\n"
        roles.ignore = roles.ignore + called("text")  # Alpaca's whole prompt, with the answer.
    roles.input = roles.input or called(*names.INPUTS, *names.OTHER_INPUTS)[:1]
    rest = [c for c in roles.free(table) if not (c.fields or leftovers.is_id(c))]
    if len(rest) == 1 and roles.input and not roles.output:
        roles.output = rest
    if len(rest) == 1 and roles.output and not roles.input and not holds_chats(roles.output[0]):
        roles.input = rest
    return roles


def _usual_options(free: Sequence[Column]) -> list[Column]:
    """The column that lists the options, or the columns that are named like one option each."""
    for column in free:
        cell = unpacked(column.first) if _OPTION_LIST.fullmatch(column.plain) else None
        if is_list(cell) or isinstance(cell, dict):
            return [column]
    series = leftovers.series(free)
    return next((series[stem] for stem in series if _OPTION.fullmatch(stem)), [])


def _check_header(table: Table, output: Column, options: ReadOptions) -> None:
    """Refuse a header whose name for the output looks like an output, unless the user gave it."""
    is_named = output.plain in names.KNOWN or output.name in options.columns.get("output", ())
    is_number = output.name.isdecimal() and not table.columns[-1].name.isdecimal()
    repeats = (column.echoes for column in table.columns if column is not output)
    if table.has_header_row and not is_named and (is_number or output.echoes.difference(*repeats)):
        raise ValueError(
            f"{table.source}: the first row's {output.name!r} looks like an output. If that row is "
            "data, pass --no-header. If it is a header, give --output-column by name."
        )


def _arguments(table: Table, **roles: Sequence[Column]) -> str:
    """The flags that give columns these roles, and the same as arguments of ``load_task``."""
    counts = Counter(column.name for column in table.columns)
    # A name that is blank, long or repeated gives way to the column's number.
    numbers: dict[Column, ColumnName] = {
        column: number
        for number, column in enumerate(table.columns, 1)
        if counts[column.name] > 1 or not re.fullmatch(r"\w.{,39}", column.name)
    }
    flags, python = [], []
    for role, columns in roles.items():
        if given := [numbers.get(column, column.name) for column in columns]:
            flags += [f"--{role}-column {shlex.quote(str(name))}" for name in given]
            python += [f"{role}_column={given if given[1:] else given[0]!r}"]
    return f"`{' '.join(flags)}` (in Python, `{', '.join(python)}`)"
