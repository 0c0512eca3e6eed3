"""Accounting for every column: finding its use, or showing that the task can do without it."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from statistics import mean
from string import ascii_lowercase

from dyvec_tl.tasks import names
from dyvec_tl.tasks.cells import is_list, unpacked
from dyvec_tl.tasks.examples import Example
from dyvec_tl.tasks.tables import Column, ReadOptions, Table, listed, walk

_OPTION_LIST = re.compile(r".*(choices|options|endings|candidates)")
_OPTION = re.compile(r"|op|opt|option|choice|ans|answer|ending|sol|solution|alternative")
_WRONG_OPTION = re.compile(r"(distractor|(incorrect|wrong)(answer)?)\d")
_PHRASE_WORDS, _PASSAGE_WORDS = 3, 8
# A word has no digits, unlike a code or a date. Two or three characters make a Chinese or Thai one.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]{2,3}|(?<!\S)[^\s\d/@_]+(?!\S)")


@dataclass
class Uses:
    """The columns that are put to each use.

    Attributes:
        joiner: What goes between the parts of an input.
    """

    input: list[Column] = field(default_factory=list)
    output: list[Column] = field(default_factory=list)
    choices: list[Column] = field(default_factory=list)
    negative: list[Column] = field(default_factory=list)
    ignore: list[Column] = field(default_factory=list)
    joiner: str = " "

    @property
    def read(self) -> list[Column]:
        return [*self.input, *self.choices, *self.output, *self.negative]

    def free(self, table: Table) -> list[Column]:
        """The columns that have no use yet, and lie within none that has."""
        return list(walk(table.columns, {*self.read, *self.ignore}))


def find_uses(table: Table, options: ReadOptions) -> Uses:
    """The uses that the user gave, and the others by the columns' usual names."""
    uses = Uses()
    for use, given in options.columns.items():
        setattr(uses, use, list(map(table.find, given)))
    if set(uses.input) & set(uses.output):
        raise ValueError(f"{table.source}: the input and the output can't be the same column.")
    if not options.header and not uses.read and [c.name for c in table.columns] == ["1", "2"]:
        uses.input, uses.output = [table.columns[0]], [table.columns[1]]
    return _by_usual_names(table, uses)


def check_uses(table: Table, uses: Uses, options: ReadOptions) -> None:
    """Refuse a table whose input or output is unclear, or whose header may be a row of data."""
    if len(uses.output) != 1 or not (uses.input or uses.output[0].holds_chats()):
        if len(list(walk(table.columns))) < 2:
            raise ValueError(
                f"{table.source} has no row with two cells, for an input and an output."
            )
        hint = " If the first row is data, pass --no-header." * table.has_header_row
        raise table.refusal(f"can't tell which columns are the input and the output.{hint}")
    output = uses.output[0]
    is_named = output.plain in names.KNOWN or output.name in options.columns.get("output", ())
    is_number = output.name.isdecimal() and not table.columns[-1].name.isdecimal()
    repeats = (column.echoes for column in table.columns if column is not output)
    if table.has_header_row and not is_named and (is_number or output.echoes.difference(*repeats)):
        raise ValueError(
            f"{table.source}: the first row's {output.name!r} looks like an output. If that row is "
            "data, pass --no-header. If it is a header, give --output-column by name."
        )


def same_uses(table: Table, first: Table, trained: Uses, options: ReadOptions) -> Uses | None:
    """A held-out table's uses, by the training table's names, or ``None`` if it has no outputs."""
    old, new = ({column.plain: column for column in walk(t.columns)} for t in (first, table))
    missing = {column for column in trained.read if column.plain not in new}
    # A column that the training table lacks may be the output under another name.
    added = [name for name in new.keys() - old if name in names.KNOWN or not new[name].is_record]
    if missing - {*trained.output, *trained.negative, *trained.choices[2:]} or (missing and added):
        raise ValueError(
            f"{table.source} has the columns {listed(table.columns)}, but the training rows are "
            f"read from {listed(trained.read)}. Give both the same names, and the same columns."
        )
    if trained.output[0] in missing:
        return None
    same = {column: new[column.plain] for column in old.values() if column.plain in new}
    if list(old) == list(new):  # Columns that share a name are told apart by their places.
        same |= dict(zip(first.columns, table.columns, strict=False))
    uses = replace(trained)
    for use in options.columns:
        setattr(uses, use, [same[c] for c in getattr(trained, use) if c in same])
    if not options.columns["choices"]:  # The test questions may have more options.
        uses.choices = []
    return _by_usual_names(table, uses)


def _by_usual_names(table: Table, uses: Uses) -> Uses:
    """Fill the uses that are still empty with the columns that have their usual names."""

    def called(*wanted: str) -> list[Column]:
        free = [c for c in uses.free(table) if not c.fields or c.plain in names.SCORED_OPTIONS]
        return [column for name in wanted for column in free if column.plain == name]

    pairs = [name for name, negative in names.NEGATIVES.items() if called(negative)]
    # Beside a text and its label, "positive" and "negative" may be counts of words.
    certain = [name for name in pairs if name != "positive" or called("prompt")]
    uses.output = uses.output or called(*names.SCORED_OPTIONS, *certain)[:1]
    if uses.output and uses.output[0].plain in names.SCORED_OPTIONS:
        uses.choices, uses.ignore = uses.output, uses.ignore + called("target")
    uses.choices = uses.choices or _usual_options(uses.free(table))
    keys = names.RIGHT_OPTIONS if uses.choices or called("answers") else ()
    others = [*keys, *names.OTHER_OUTPUTS, *pairs]
    chats = [column for column in called(*names.CHATS) if column.holds_chats()]
    uses.output = uses.output or chats + called(*names.OUTPUTS) or called(*others)[:1]
    if uses.output and uses.output[0].plain in pairs:
        uses.negative = uses.negative or called(names.NEGATIVES[uses.output[0].plain])
    if wrong := [column for column in uses.free(table) if _WRONG_OPTION.fullmatch(column.plain)]:
        uses.choices = uses.choices or uses.output[:1] + wrong
    if not uses.input and called("instruction") and called("input", "context"):
        uses.input, uses.joiner = called("instruction", "input", "context"), "\n"
        uses.ignore = uses.ignore + called("text")  # Alpaca's whole prompt, with the answer.
    uses.input = uses.input or called(*names.INPUTS, *names.OTHER_INPUTS)[:1]
    rest = [column for column in uses.free(table) if not (column.fields or column.is_id)]
    if len(rest) == 1 and uses.input and not uses.output:
        uses.output = rest
    rest = [column for column in rest if not column.holds_numbers] or rest
    if len(rest) == 1 and uses.output and not uses.input and not uses.output[0].holds_chats():
        uses.input = rest
    return uses


def _usual_options(free: Sequence[Column]) -> list[Column]:
    """The column that lists the options, or the columns that are named like one option each."""
    for column in free:
        cell = unpacked(column.first) if _OPTION_LIST.fullmatch(column.plain) else None
        if is_list(cell) or isinstance(cell, dict):
            return [column]
    return next((run for stem, run in _series(free).items() if _OPTION.fullmatch(stem)), [])


def _series(columns: Sequence[Column]) -> dict[str, list[Column]]:
    """Columns such as ``op1, op2`` or ``answerA, answerB``, in order under their common stem."""
    groups: dict[str, dict[str, Column]] = defaultdict(dict)
    for column in columns:
        if found := re.fullmatch(r"(.*\D)(\d{1,2})|(.*)([a-z])", column.plain):
            groups[found[1] or found[3]][found[2] or found[4]] = column
    runs = {}
    for stem, group in groups.items():
        for marks in (ascii_lowercase, map(str, range(0 if "0" in group else 1, 100))):
            if len(run := list(takewhile(group.__contains__, marks))) >= 2:
                runs[stem] = [group[mark] for mark in run]
    return runs


def check_leftovers(
    table: Table, uses: Uses, rows: Mapping[int, Example], options: ReadOptions
) -> None:
    """Refuse a column that may be a part of the input, the options or the true output."""
    free = [c for c in uses.free(table) if c.cells and not c.fields]
    for number, column in enumerate(table.columns[1:], 2):
        is_extra = column.holds_numbers and column.cells.keys() >= rows.keys()
        if column in free and not column.name and not is_extra:
            raise ValueError(
                f"{table.source}: column {number} has no name, but holds {column.first!r:.40}. Put "
                f"quotes around a cell that spilled into it, or pass --ignore-column {number}."
            )
    check_told_apart(table, free, rows)
    varied = [c for c in free if len(set(c.texts.values())) > 1 or len(c.cells) < len(rows)]
    worded = [column for column in varied if not column.holds_numbers]
    needed = [] if uses.choices else _possible_options(worded, uses.output[0])
    if not options.columns["input"]:
        needed += [c for c in worded if c not in needed and _may_be_input(c, rows)]
    if not options.columns["output"]:
        needed += [c for c in varied if c not in needed and _may_be_output(c, uses)]
    if needed:
        raise table.refusal(
            f"the task may need {listed(needed)}, which would be left unread beside "
            f"{listed(uses.read)}."
        )


def check_told_apart(table: Table, free: list[Column], rows: Mapping[int, Example]) -> None:
    """Refuse a column, whatever its name, that differs between an input's different outputs."""
    by_input = defaultdict(list)
    for number, row in rows.items() if free else ():
        by_input[row.input].append(number)
    disputed = [group for group in by_input.values() if len({rows[n].output for n in group}) > 1]
    telling = [
        column
        for column in free
        if any(len({column.texts.get(n) for n in group}) > 1 for group in disputed)
        and not _names_its_row(column)
    ]
    if telling:
        raise table.refusal(
            f"the task may need {listed(telling)}, which would be left unread, to tell apart rows "
            "that have one input and different outputs."
        )


def _names_its_row(column: Column) -> bool:
    """Whether a column is a code for each row. It tells any rows apart, and so shows nothing."""
    is_unique = len(set(column.texts.values())) == len(column.cells)
    return column.is_id and is_unique and _mean_words(column) < 0.5


def _mean_words(column: Column) -> float:
    cells = map(_WORD.findall, column.sample.values())
    return mean(sum(any(map(str.isalpha, word)) for word in cell) for cell in cells)


def _possible_options(free: list[Column], output: Column) -> list[Column]:
    """Columns without an option's usual name, among which the outputs might be choosing."""
    unknown = [c for c in free if not c.is_tag or re.search("(answer|solution)s?$", c.plain)]
    answers = set(map(names.plain_name, output.sample.values()))
    groups = [([c], len(unpacked(c.first))) for c in unknown if is_list(unpacked(c.first))]
    groups += [(run, len(run)) for run in _series(unknown).values()]
    groups += [(unknown, len(unknown))] if str(output.first).isupper() else []
    for group, count in groups:
        if 2 <= count <= 26 and answers <= {*ascii_lowercase[:count], *map(str, range(count + 1))}:
            return group
    return []


def _may_be_input(column: Column, rows: Mapping[int, Example]) -> bool:
    """Whether a column is named like a part of an input, or has words that the input lacks."""
    words, noun = _mean_words(column), column.noun
    is_document = column.plain == "source" and words > 2 * _PASSAGE_WORDS
    if column.is_record and not (is_document or noun in names.PASSAGES):
        return False
    cells = [(cell, rows[n].input) for n, cell in column.sample.items() if n in rows]
    if words >= _PHRASE_WORDS and all(cell in text for cell, text in cells):
        return False
    is_varied = len({text.casefold() for text in column.texts.values()}) > len(rows) / 2
    fewest = _PASSAGE_WORDS if not is_varied else _PHRASE_WORDS if column.is_tag else 0.5
    name = noun if noun[1:] and not column.is_tag else column.plain
    return words >= fewest or bool(names.INPUT_PART.fullmatch(name))


def _may_be_output(column: Column, uses: Uses) -> bool:
    """Whether a column may hold classes that judge the output, as a stance does its target."""
    output = uses.output[0]
    if output.plain not in ("target", "answer", "response") or uses.choices:
        return False
    pairs = {(text, output.texts.get(n)) for n, text in column.texts.items()}
    classes, outputs = map(set, zip(*pairs, strict=True))
    # A column that matches the output one to one only spells it in another way.
    if len(classes) == len(pairs) == len(outputs) or len(classes) > len(column.cells) / 2:
        return False
    is_topic = output.plain == "target" and not output.holds_numbers
    if names.VERDICT.fullmatch(column.noun):
        return is_topic or not column.holds_numbers
    is_usual_pair = any(part.plain == "input" for part in uses.input)
    return is_topic and not (is_usual_pair or column.holds_numbers or column.is_tag)
