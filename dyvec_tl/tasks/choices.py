"""Multiple choice: options become lettered lines of the input, and the answer becomes a letter."""

import random
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from dyvec_tl.tasks.cells import cell_text, is_list, is_placeholder, unpacked, whole_number
from dyvec_tl.tasks.examples import Example, Output, reworded, texts_of
from dyvec_tl.tasks.names import SCORED_OPTIONS
from dyvec_tl.tasks.tables import Column

LETTERS = tuple(ascii_uppercase)
_OPTION_FORMS = ("letter", "text", "index-0", "index-1")
FORMS = (*_OPTION_FORMS, "list")
"""How an answer may name its option, or that a cell spells out a list of answers."""

Options = dict[str, str]
"""Each option's text, under the label that its file gives it, or else under its letter."""

_LETTER = re.compile(r"[(\[（]?([A-Za-z])[)\]）.:]?")  # noqa: RUF001
_LETTERED = re.compile(r"[(\[（]?([A-Za-z]) ?[)\]）.:．、]\s*(\S.*)", re.S)  # noqa: RUF001
_NAMED = re.compile(rf"(?:\w+ )?{_LETTER.pattern}")  # As in "b", "(B)" or "Sentence B".
_MARK = re.compile(r"""\b([A-Za-z])(?:[)\].:]| ?["'])[\s"']*""")
_CITES_LETTERS = re.compile(r"\b[A-E]\)? (and|n?or|&) \(?[A-E]\b")


def lettered(question: str, options: Sequence[str], labels: Sequence[str] = LETTERS) -> str:
    """The question, and then a line for each option."""
    # A later line of an option is indented if it would pass for another option.
    texts = [re.sub(r"\n(?=[A-Z]\. )", "\n ", text) for text in options]
    lines = [f"{label}. {text}" for label, text in zip(labels, texts, strict=False)]
    return "\n".join([question, *lines]).strip()


def parsed(text: str, labels: Sequence[str] = LETTERS) -> tuple[str, list[str]]:
    """The question and the options that ``lettered`` joined. Any other text has no options."""
    question, found, rest = f"\n{text}".rpartition(f"\n{labels[0]}. ")
    if not found:
        return text, []
    parts = re.split(rf"\n({'|'.join(map(re.escape, labels))})\. ", rest)
    marks, options = parts[1::2], parts[::2]
    is_in_order = marks and marks == list(labels[1 : len(options)])
    return (question[1:], options) if is_in_order else (text, [])


def offered(text: str, labels: Sequence[str]) -> tuple[str, ...]:
    """The labels that a question offers, or all of them if the text isn't a lettered question.

    Args:
        labels: The task's labels, in their order, which is the order of a question's options.
    """
    options = parsed(text, labels)[1] if labels else []
    own = tuple(label for label, option in zip(labels, options, strict=False) if option)
    return own or tuple(labels)


def letters_of(rows: Iterable[Example]) -> tuple[str, ...]:
    """Every letter that the rows offer, or none unless each is a question answered by a letter."""
    most = 0
    for text, output in rows:
        count = len(parsed(text)[1])
        if output not in LETTERS[:count]:
            return ()
        most = max(most, count)
    return LETTERS[:most]


def relabelled(row: Example, words: Mapping[str, str]) -> Example:
    """A row with new labels, in its options too. ``words`` has all the old labels, in order."""
    question, options = parsed(row.input, list(words))
    text = lettered(question, options, list(words.values())) if options else row.input
    return Example(text, reworded(row.output, words))


def arranged(row: Example, shuffle: bool) -> Example:
    """A question whose options keep any letters that it gives them. Others may be shuffled."""
    question, options = parsed(row.input)
    order = _own_order(question, options)
    if not order and shuffle and not any(map(_CITES_LETTERS.search, options)):
        by_text = sorted(range(len(options)), key=options.__getitem__)
        order = random.Random(question).sample(by_text, len(options))
    if not order:
        return row
    output = reworded(row.output, {LETTERS[old]: LETTERS[new] for new, old in enumerate(order)})
    if isinstance(output, Output):
        first, *others = sorted([str(output), *output.others])
        output = Output(first, others, output.negative)
    return Example(lettered(question, [options[n] for n in order]), output)


def _own_order(question: str, options: list[str]) -> list[int]:
    """The options' places by letter, if each is a letter or follows one in the question."""
    places = {m[1].upper(): n for n, m in enumerate(map(_NAMED.fullmatch, options)) if m}
    for mark in _MARK.finditer(question):
        if quoted := [text for text in options if text and question.startswith(text, mark.end())]:
            places.setdefault(mark[1].upper(), options.index(max(quoted, key=len)))
    order = [places.get(letter, -1) for letter in LETTERS[: len(options)]]
    return order if sorted(order) == list(range(len(options))) else []


def options_and_answer(listed: list[Column], number: int, answer: Any) -> tuple[Options, Any]:
    """A row's options, and its answer or its list of answers. A withheld answer is empty."""
    cells = [column.cells.get(number) for column in listed]
    if listed[0].plain in SCORED_OPTIONS:
        scores = _scores_in(unpacked(answer))
        return _options_in(list(scores)), [t for t in scores if scores[t] == max(scores.values())]
    options = _options_in(cells if cells[1:] else unpacked(cells[0]))
    if not is_list(answer) and (text := cell_text(answer)) not in options.values():
        # An answer such as "choice2" is the name of its option's column.
        names = [column.name for column in listed] if text[1:] else []
        answer = LETTERS[names.index(text)] if text in names else text
        answer = "" if is_placeholder(text) else unpacked(answer)
    marks = list(map(cell_text, answer)) if is_list(answer) else []
    if len(marks) == len(options) and set(marks) <= {"0", "1"}:  # A mark for each option.
        answer = [label for label, mark in zip(options, marks, strict=True) if mark == "1"]
    return options, answer


def _scores_in(cell: Any) -> dict[str, float]:
    """Each option's score, from an object that gives those, or that lists choices and labels."""
    if not isinstance(cell, dict):
        raise ValueError(f"holds {cell!r:.40}, which doesn't give each option a score")
    if is_list(cell.get("labels")):
        cell = dict(zip(cell.get("choices", ()), cell["labels"], strict=True))
    return {cell_text(text): float(score) for text, score in cell.items() if score is not None}


def _options_in(cell: Any) -> Options:
    """The options in a list, or in an object that gives each one a label."""
    if is_list(cell) and all(isinstance(item, dict) and "text" in item for item in cell):
        cell = {item.get("label", n): item["text"] for n, item in enumerate(cell)}
    elif isinstance(cell, dict) and {"text", "label"} <= cell.keys():
        cell = dict(zip(cell["label"], cell["text"], strict=True))
    if not (is_list(cell) or isinstance(cell, dict)) or not 2 <= len(cell) <= len(LETTERS):
        raise ValueError(
            f"holds {cell!r:.40}, which isn't a list of 2 to 26 options. If each option has a "
            "column of its own, repeat --choices-column for each"
        )
    pairs = cell.items() if isinstance(cell, dict) else zip(LETTERS, cell, strict=False)
    options = {cell_text(label): cell_text(text) for label, text in pairs}
    found = [_LETTERED.fullmatch(text) for text in options.values() if text]
    own = {match[1].upper(): match[2] for match in found if match}
    if sorted(own) == list(LETTERS[: len(found)]):  # Each option begins with its own letter.
        options = own
    if set(options) <= set(LETTERS):
        options = dict(sorted(options.items()))
    while options and not options[last := next(reversed(options))]:
        del options[last]
    if len(options) < 2:
        raise ValueError("has fewer than two options")
    return options


def _letter(answer: str, options: Options, form: str) -> str:
    """The letter of the option that an answer names. It is a ``ValueError`` if there is none."""
    texts = list(options.values())
    if form == "text":
        found = _LETTERED.fullmatch(answer)
        place = texts.index(found[2] if found and answer not in texts else answer)
    elif form == "letter":
        labels = list(options) if answer in options or set(options) <= set(LETTERS) else LETTERS
        found = _LETTER.fullmatch(answer)
        place = labels.index(found[1].upper() if found and answer not in options else answer)
    else:
        place = int(whole_number(answer)) - (form == "index-1")
    if not 0 <= place < len(texts) or not texts[place]:
        raise ValueError(answer)
    return LETTERS[place]


def questions(
    source: str, rows: list[Example], offers: list[Options], form: str | None
) -> tuple[list[Example], str]:
    """The rows with lettered options, and the one form in which all their answers name options."""
    readings: dict[str, list[dict[str, str]]] = {}
    for name in [form] if form in _OPTION_FORMS else _OPTION_FORMS:
        found = readings[name] = []
        with suppress(ValueError):
            for row, options in zip(rows, offers, strict=True):
                found.append({a: _letter(a, options, name) for a in texts_of(row.output)})
    whole = [name for name, found in readings.items() if len(found) == len(rows)]
    if not whole:
        n = max(map(len, readings.values()))
        raise ValueError(
            f"{source}: the answer {rows[n].output[:40]!r} names none of its options, "
            f"{list(offers[n].values())!r:.120}. The answers must all be letters, all be indexes, "
            "or all be the options' texts. If those aren't options, use --ignore-column."
        )
    if any(readings[name] != readings[whole[0]] for name in whole):
        raise ValueError(
            f"{source}: the answers could be read as {' or '.join(whole)}, which pick different "
            "options. Choose with --answer-form; index-0 counts the options from 0."
        )
    made = []
    for (text, output), options, letters in zip(rows, offers, readings[whole[0]], strict=True):
        if parsed(text)[1] != list(options.values()):  # Some questions list their options already.
            text = lettered(text, list(options.values()))
        made.append(Example(text, reworded(output, letters)))
    return made, whole[0]
