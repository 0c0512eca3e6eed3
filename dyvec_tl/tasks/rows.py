"""Reading each row of a table as one value: its input, options, answers and negative."""

import re
from collections import Counter
from typing import Any

from dyvec_tl.tasks import choices
from dyvec_tl.tasks.cells import MAX_CELL_LENGTH, cell_text, is_chat, is_list, unpacked
from dyvec_tl.tasks.columns import Uses
from dyvec_tl.tasks.examples import Example, Output
from dyvec_tl.tasks.names import ANSWER_LISTS, plain_name
from dyvec_tl.tasks.tables import Column, Table

_TOTAL = re.compile(r"(grand|sub)?(totals?|sum)(\d.*)?")
_WITH_LIST = re.compile(r"""\[\s*(['"]|-?[\d.]+,)""")
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant):")
_SPEAKERS = {"human": "user", "gpt": "assistant", "developer": "system"}


def read_rows(
    table: Table, uses: Uses, dropped: Counter[str], form: str | None, joins_lists: bool = False
) -> tuple[dict[int, Example], str | None]:
    """The examples under their rows' numbers, and their answers' ``form``.

    Args:
        dropped: Counts the other rows.
        joins_lists: Whether an input may be a list of texts, as it may if the user named it.
    """
    with_chats = {column for column in uses.read if column.holds_chats(not uses.input)}
    skipped, is_scored = _non_examples(table, uses), uses.choices == uses.output
    if not (form or uses.choices or uses.output[0] in with_chats):
        form = _open_form(table, uses)
    rows, offers = {}, []
    for number in table.rows:
        try:
            options: choices.Options = {}
            answers = [column.cells.get(number) for column in uses.output + uses.negative]
            if uses.choices and answers[0] is not None and number not in skipped:
                options, answers[0] = choices.options_and_answer(uses.choices, number, answers[0])
            elif form == "list":
                answers = list(map(unpacked, answers))
            text = _input(uses, number, with_chats, joins_lists)
            row = _example(text, answers, uses, with_chats)
            _check_texts([*(row or ()), *options.values()])
        except (ValueError, TypeError) as error:
            raise ValueError(f"{table.source}, row {number}: {error}.") from None
        if row is None or number in skipped:
            dropped[skipped.get(number, "two different prompts")] += 1
        elif not row.output or not (row.input or is_scored):
            dropped["no output" if row.input else "no input"] += 1
        else:
            rows[number] = row
            offers += [options] if options else []
    if uses.choices and rows:
        form = "text" if is_scored else form
        asked, form = choices.questions(table.source, list(rows.values()), offers, form)
        # Scored options often have the right one first.
        rows = {n: choices.arranged(row, is_scored) for n, row in zip(rows, asked, strict=True)}
    return rows, form


def _open_form(table: Table, uses: Uses) -> str:
    """Whether an output that spells a list is one answer's ``"text"``, or a ``"list"`` of them."""
    output = uses.output[0]
    if output.noun in ANSWER_LISTS:
        return "list"
    spelled = [text for n, text in output.sample.items() if isinstance(output.cells[n], str)]
    spelled = [text for text in spelled if is_list(unpacked(text))]
    # A model may well be asked for JSON, or to turn one list into another.
    is_json = not (re.search("answer|label", output.plain) or any("'" in t[:2] for t in spelled))
    has_lists = any(_WITH_LIST.search(str(c.first)) for c in uses.input)
    if len(spelled) <= len(output.sample) / 10 or is_json or has_lists:
        return "text"
    raise ValueError(
        f"{table.source}: {output.name!r} holds lists, such as {spelled[0]!r:.60}. If any item of "
        "a list is a right answer, pass --answer-form list. If the whole cell is the answer, pass "
        "--answer-form text."
    )


def _input(uses: Uses, number: int, with_chats: set[Column], joins_lists: bool) -> str:
    parts = []
    for column in uses.input:
        cell = column.cells.get(number)
        if column in with_chats:
            parts.append(_transcript(_turns_in(cell)))
        else:
            parts.append(_joined(cell) if joins_lists else cell_text(cell))
    return uses.joiner.join(filter(None, parts))


def _example(text: str, answers: list[Any], uses: Uses, with_chats: set[Column]) -> Example | None:
    """A row's input and output, or ``None`` if its two completions follow different chats."""
    chat, output = _reply(answers[0], uses.output[0] in with_chats)
    for column, cell in zip(uses.negative, answers[1:], strict=True):
        other_chat, negative = _reply(cell, column in with_chats)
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


def _reply(cell: Any, holds_chat: bool) -> tuple[str, str]:
    """Any chat before an output, and the output. A list holds all the answers that are right."""
    if holds_chat:
        turns = _turns_in(cell)
        reply = turns.pop()[1] if turns and turns[-1][0] == "assistant" else ""
        return _transcript(turns), reply
    if not is_list(cell):
        return "", cell_text(cell)
    first, *others = [text for text in map(cell_text, cell) if text] or [""]
    return "", Output(first, others)


def _non_examples(table: Table, uses: Uses) -> dict[int, str]:
    """The numbers of the rows that repeat the header or hold totals, with which they do."""
    output, last = uses.output[0], max(uses.output[0].cells, default=0)
    again = output.echoes if table.has_header_row else set()
    again = again and again.intersection(*(column.echoes for column in uses.read))
    found = dict.fromkeys(again, "the header again")
    first = next((column for column in table.columns if last in column.cells), None)
    if first and _TOTAL.fullmatch(plain_name(first.cells[last])):
        is_alone = all(list(c.texts.values()).count(c.texts[last]) == 1 for c in (first, output))
        if is_alone and plain_name(output.cells[last]).isdecimal():
            found[last] = "totals"
    return found


def _turns_in(cell: Any) -> list[tuple[str, str]]:
    """Each turn's speaker and text, from a list or from lines of ``Human:`` and ``Assistant:``."""
    if not is_chat(turns := unpacked(cell)):
        before, *parts = _SPEAKER.split(cell_text(cell))
        if before:
            raise ValueError(f"holds {before!r:.40}, which isn't a list of turns")
        turns = [{"role": parts[n], "content": parts[n + 1]} for n in range(0, len(parts), 2)]
    found = []
    for turn in ({plain_name(key): value for key, value in given.items()} for given in turns):
        speaker = plain_name(turn.get("role", turn.get("from")))
        said: Any = turn.get("content", turn.get("value"))
        parts = said if is_list(said) else [said]
        texts = [part.get("text", part) if isinstance(part, dict) else part for part in parts]
        found.append((_SPEAKERS.get(speaker, speaker), "\n".join(map(cell_text, texts))))
    return found


def _transcript(turns: list[tuple[str, str]]) -> str:
    """Turns as one input: the system message, and then the others, each under its speaker."""
    system = [text for speaker, text in turns if speaker == "system" and text]
    said = [(speaker, text) for speaker, text in turns if speaker != "system"]
    if not said or not all(text for _, text in said):  # A call of a tool has no text.
        return ""
    lines = [text if len(said) == 1 else f"{speaker.title()}: {text}" for speaker, text in said]
    return "\n".join(system + lines)
