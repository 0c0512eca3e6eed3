"""Data sets as they are published, reshaped into a table of inputs and outputs."""

import random
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from dyvec_tl.tasks import choices
from dyvec_tl.tasks.examples import Output
from dyvec_tl.tasks.tables import (
    HEADER_SEARCH_ROWS,
    MAX_TITLE_ROWS,
    USUAL_NAMES,
    ReadOptions,
    Table,
    cell_text,
    find_column,
    find_columns,
    is_list,
    output_text,
    plain_name,
)

_SPEAKERS = {"human": "user", "gpt": "assistant"}
_ANSWER_NAMES = ("answerkey", "answerindex", "answeridx", "correctanswer", "correct", "gold")


class _Row(NamedTuple):
    """A reshaped record, with any instruction of its own, and any turns that were left out."""

    input: str
    output: str
    instruction: str = ""
    earlier_turns: int = 0


def _chat(messages: Any) -> _Row:
    """The last exchange."""
    if not is_list(messages) or not all(isinstance(turn, dict) for turn in messages):
        raise ValueError(f"holds {messages!r:.40}, which isn't a list of turns")
    turns = []
    for turn in ({plain_name(key): value for key, value in t.items()} for t in messages):
        role, said = (
            plain_name(turn.get("role", turn.get("from"))),
            turn.get("content", turn.get("value")),
        )
        if said is not None and is_list(said):
            if not all(isinstance(part, dict) and "text" in part for part in said):
                raise ValueError(f"holds {said!r:.40}, which is not text")
            said = "\n".join(cell_text(part["text"]) for part in said)
        turns.append((_SPEAKERS.get(role, role), cell_text(said)))
    system = "\n".join(text for role, text in turns if role in ("system", "developer"))
    turns = [turn for turn in turns if turn[0] not in ("system", "developer")]
    roles = [role for role, _ in turns[-2:]]
    if roles == ["user", "assistant"]:
        return _Row(turns[-2][1], turns[-1][1], system, len(turns) - 2)
    if roles[-1:] == ["user"]:
        return _Row(turns[-1][1], "", system)
    raise ValueError(f"ends with the turns {roles}, but must end with a user's and the assistant's")


def _alpaca(instruction: Any, text: Any, output: Any) -> _Row:
    return _Row("\n".join(filter(None, map(cell_text, (instruction, text)))), output_text(output))


def _scored(question: Any, scores: Any) -> _Row:
    """BIG-bench often lists the right option first, so the question's text seeds a shuffle."""
    if not isinstance(scores, dict):
        raise ValueError(f"holds {scores!r:.40}, which doesn't give each option a score")
    given = {cell_text(text): float(score) for text, score in scores.items() if score is not None}
    options = random.Random(question := cell_text(question)).sample(sorted(given), len(given))
    choices.options_in([options])
    pairs = zip(ascii_uppercase, options, strict=False)
    best = [letter for letter, text in pairs if given[text] == max(given.values())]
    return _Row(choices.lettered(question, options), output_text(best))


def _contrast(prompt: Any, positive: Any, negative: Any) -> _Row:
    return _Row(
        cell_text(prompt), Output(cell_text(positive), negative=cell_text(negative) or None)
    )


LAYOUTS: dict[tuple[str, ...], Callable[..., _Row]] = {
    ("messages",): _chat,
    ("conversations",): _chat,
    ("instruction", "input", "output"): _alpaca,
    ("input", "targetscores"): _scored,
    ("question", "answermatchingbehavior", "answernotmatchingbehavior"): _contrast,
    ("prompt", "positive", "negative"): _contrast,
    ("prompt", "chosen", "rejected"): _contrast,
}
"""Each layout's columns, as ``plain_name`` spells them, and what makes a row of their cells."""


def reshaped(table: Table, options: ReadOptions) -> tuple[Table, ReadOptions]:
    """The table and the options to read it with. One in no known layout stays as it is."""
    is_named = bool(options.input_column) or options.output_column is not None
    for names, first in _headers(table, options):
        plain, body = (
            list(map(plain_name, names)),
            replace(table, names=names, rows=table.rows[first:]),
        )
        layout = next((key for key in LAYOUTS if _has(body, plain, key)), None)
        if layout and not is_named and not options.choices_column:
            return _in_layout(body, layout, first), ReadOptions()
        if (listed := _choice_columns(body, plain, options)) is not None:
            return _multiple_choice(body, listed, options, first), ReadOptions()
    if options.choices_column:
        find_column(
            table.source, next(iter(_headers(table, options)))[0], options.choices_column[0]
        )
        raise ValueError(
            f"{table.source} lacks some of the columns {list(options.choices_column)}."
        )
    return table, options


def is_known_header(row: Sequence[str]) -> bool:
    """Whether a row names the columns of one of the layouts."""
    return any(len(key) > 1 and set(key) <= set(map(plain_name, row)) for key in LAYOUTS)


def _headers(table: Table, options: ReadOptions) -> list[tuple[Sequence[str], int]]:
    """The names that the table's columns may have, each with the number of its first row."""
    if table.names is not None:
        return [(table.names, 0)]
    head = [[str(cell or "").strip() for cell in row] for row in table.rows[:HEADER_SEARCH_ROWS]]
    if not options.header:
        return [([str(n + 1) for n in range(max(map(len, head), default=0))], 0)]
    wide = [(row, n + 1) for n, row in enumerate(head) if sum(map(bool, row)) >= 2]
    return [*wide[: MAX_TITLE_ROWS + 1]] or [([], 0)]


def _has(table: Table, plain: list[str], layout: tuple[str, ...]) -> bool:
    if not set(layout) <= set(plain):
        return False
    return len(layout) > 1 or any(is_list(row[plain.index(layout[0])]) for row in table.rows[:50])


def _each_row(table: Table, first: int, make: Callable[[list[Any]], Any]) -> list[Any]:
    width, made = len(table.names or ()), []
    for number, row in enumerate(table.rows, first + 1):
        if not any(cell is not None and str(cell).strip() for cell in row):
            continue
        try:
            if any(map(cell_text, row[width:])):
                raise ValueError(f"has {len(row)} cells where {width} are expected")
            if tuple(map(str, row)) != tuple(table.names or ()):
                made.append(make([*row, *[None] * (width - len(row))]))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{table.source}, row {number}: {error}.") from None
    return made


def _with_other_columns(table: Table, used: Sequence[int]) -> tuple[list[str], list[int]]:
    """The names and places of the unused columns, which the reader may have to warn of."""
    others = [n for n in range(len(table.names or ())) if n not in used]
    usual = {*USUAL_NAMES["input"], *USUAL_NAMES["output"]}
    names = [(table.names or ())[n] for n in others]
    return [f"{name} (other)" if plain_name(name) in usual else name for name in names], others


def _in_layout(table: Table, layout: tuple[str, ...], first: int) -> Table:
    used = [list(map(plain_name, table.names or ())).index(name) for name in layout]
    names, others = _with_other_columns(table, used)
    found = _each_row(table, first, lambda row: (LAYOUTS[layout](*(row[n] for n in used)), row))
    instructions = {row.instruction for row, _ in found} - {""}
    if longer := sum(row.earlier_turns > 0 for row, _ in found):
        message = f"{longer} chats have earlier turns, and only each one's last exchange is read"
        warnings.warn(f"{table.source}: {message}.", stacklevel=2)
    if instructions:
        message = "the system messages aren't part of the inputs. To give one, use --instruction"
        warnings.warn(f"{table.source}: {message}.", stacklevel=2)
    rows = [[row.input, row.output, *(cells[n] for n in others)] for row, cells in found]
    instruction = instructions.pop() if len(instructions) == 1 else table.instruction
    return Table(
        table.source, rows, ["input", "output", *names], instruction, "targetscores" in layout
    )


def _choice_columns(table: Table, plain: list[str], options: ReadOptions) -> list[int] | None:
    """The columns that hold options. Unless they are named, they go by their usual names."""
    if options.choices_column:
        try:
            return [find_column("", table.names or (), name) for name in options.choices_column]
        except ValueError:
            return None
    if options.input_column:
        return None
    for prefix in ("", "option", "choice"):
        found = list(takewhile(plain.__contains__, (prefix + letter for letter in ascii_lowercase)))
        if len(found) >= 2 and set(plain) & {*USUAL_NAMES["input"], "prompt"}:
            return list(map(plain.index, found))
    for name in {"choices", "options"} & set(plain):
        cells = [row[plain.index(name)] for row in table.rows[:50] if len(row) == len(plain)]
        if any(is_list(cell) or str(cell).startswith(("[", "{")) for cell in cells):
            return [plain.index(name)]
    return None


def _multiple_choice(table: Table, listed: list[int], options: ReadOptions, first: int) -> Table:
    names = ["" if n in listed else name for n, name in enumerate(table.names or ())]
    known = [name for name in names if plain_name(name) in _ANSWER_NAMES]
    if (
        options.output_column is None
        and known
        and not set(map(plain_name, names)) & {*USUAL_NAMES["output"]}
    ):
        options = replace(options, output_column=known[0])
    columns = find_columns(replace(table, names=names), options)
    other_names, others = _with_other_columns(table, [*listed, *columns.inputs, columns.output])

    def read(row: list[Any]) -> tuple[str, str, choices.Options, list[Any]]:
        question = " ".join(cell_text(row[n]) for n in columns.inputs)
        found = choices.options_in([row[n] for n in listed])
        return question, cell_text(row[columns.output]), found, [row[n] for n in others]

    found = _each_row(table, first, read)
    letters = choices.letters(table.source, [row[1:3] for row in found], options.answer_form)
    rows = [
        [question.strip() and choices.lettered(question, list(given.values())), letter, *rest]
        for (question, _, given, rest), letter in zip(found, letters, strict=True)
    ]
    return Table(table.source, rows, ["input", "output", *other_names], table.instruction, True)
