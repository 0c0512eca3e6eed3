"""Reading each row of a table as one value: its input, options, answers and negative."""

import re
from collections import Counter
from typing import Any

from dyvec_tl.tasks import chats, choices
from dyvec_tl.tasks.cells import MAX_CELL_LENGTH, cell_text, is_list
from dyvec_tl.tasks.examples import Example, Output
from dyvec_tl.tasks.names import plain_name
from dyvec_tl.tasks.roles import Roles
from dyvec_tl.tasks.tables import Column, Table

_TOTAL = re.compile(r"(grand|sub)?(totals?|sum)(\d.*)?")


def read_rows(
    table: Table, roles: Roles, dropped: Counter[str], form: str | None = None
) -> tuple[list[Example], str | None]:
    """The table's examples, and their answers' ``form``. Other rows are counted in ``dropped``."""
    with_chats = {column for column in roles.used if chats.holds_chats(column, not roles.input)}
    skipped, is_scored = _non_examples(table, roles), roles.choices == roles.output
    rows, offers = [], []
    for number in table.rows:
        try:
            options: choices.Options = {}
            answer = roles.output[0].cells.get(number)
            if roles.choices and answer is not None and number not in skipped:
                options, answer = choices.options_and_answer(roles.choices, number, answer)
            row = _example(roles, number, answer, with_chats)
            _check_texts([*(row or ()), *options.values()])
        except (ValueError, TypeError) as error:
            raise ValueError(f"{table.source}, row {number}: {error}.") from None
        if row is None or number in skipped:
            dropped[skipped.get(number, "two different prompts")] += 1
        elif not row.output or not (row.input or is_scored):
            dropped["no output" if row.input else "no input"] += 1
        else:
            rows.append(row)
            offers += [options] if options else []
    if roles.choices and rows:
        rows, form = choices.questions(table.source, rows, offers, "text" if is_scored else form)
    # Scored options often have the right one first.
    return list(map(choices.shuffled, rows)) if is_scored else rows, form


def _example(roles: Roles, number: int, answer: Any, with_chats: set[Column]) -> Example | None:
    """A row's input and output, or ``None`` if its two completions follow different chats."""
    parts = []
    for column in roles.input:
        cell = column.cells.get(number)
        if column in with_chats:
            parts.append(chats.transcript(chats.turns_in(cell)))
        else:
            parts.append(_joined(cell) if roles.is_named else cell_text(cell))
    text = roles.joiner.join(filter(None, parts))
    chat, output = _reply(answer, roles.output[0] in with_chats)
    for column in roles.negative:
        other_chat, negative = _reply(column.cells.get(number), column in with_chats)
        if negative and other_chat != chat:
            return None
        output = Output(output, getattr(output, "others", ()), negative or None)
    if chat:
        text = chat if text in chat else f"{text}\n{chat}"
    return Example(text, output)


def _joined(cell: Any) -> str:
    return " ".join(filter(None, map(_joined, cell))) if is_list(cell) else cell_text(cell)


def _check_texts(texts: list[str]) -> None:
    for text in texts:
        if len(text) > MAX_CELL_LENGTH:
            raise ValueError(
                f"a cell has {len(text):,} characters; the limit is {MAX_CELL_LENGTH:,}"
            )
        text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.


def _reply(cell: Any, is_chat: bool) -> tuple[str, str]:
    """Any chat before an output, and the output. A list holds all the answers that are right."""
    if is_chat:
        return chats.exchange(cell)
    if not is_list(cell):
        return "", cell_text(cell)
    first, *others = [text for text in map(cell_text, cell) if text] or [""]
    return "", Output(first, others)


def _non_examples(table: Table, roles: Roles) -> dict[int, str]:
    """The numbers of the rows that repeat the header or hold totals, with which they do."""
    output, last = roles.output[0], max(roles.output[0].cells, default=0)
    again = output.echoes if table.has_header_row else set()
    again = again and again.intersection(*(column.echoes for column in roles.used))
    found = dict.fromkeys(again, "the header again")
    first = next((column for column in table.columns if last in column.cells), None)
    if first and _TOTAL.fullmatch(plain_name(first.cells[last])):
        is_alone = all(list(c.texts.values()).count(c.texts[last]) == 1 for c in (first, output))
        if is_alone and plain_name(output.cells[last]).isdecimal():
            found[last] = "totals"
    return found
