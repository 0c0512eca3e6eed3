"""Telling the columns that a task may need from those that are plainly ids or tags."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice, takewhile
from statistics import mean
from string import ascii_lowercase

from dyvec_tl.tasks.cells import is_list, unpacked
from dyvec_tl.tasks.names import ID, INPUT_PART, RECORD, TAG, is_split, plain_name, words_in
from dyvec_tl.tasks.tables import Column

_ANSWERS = re.compile("(answer|solution)s?$")
_SAMPLE_ROWS = 2000
_PHRASE_WORDS, _PASSAGE_WORDS = 3, 8
_NOISE = 0.05  # In so small a share of the rows, a second output for an input is a slip.
# A word has no digits, unlike a code or a date. Two or three characters make a Chinese or Thai one.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]{2,3}|(?<!\S)[^\s\d/@_]+(?!\S)")


def is_id(column: Column) -> bool:
    """Whether a column is named like an id, or holds nothing but the name of its table's split."""
    if is_split(column.first) and len(set(map(plain_name, column.cells.values()))) == 1:
        return True
    return bool(ID.fullmatch(" ".join(words_in(column.name)))) and not column.name.isdecimal()


def is_record(column: Column) -> bool:
    """Whether a column, or the object that holds it, is named like a record about the row."""
    nouns = [word for name in column.name.split(".") for word in words_in(name)[-1:]]
    is_document = column.plain == "source" and len(str(column.first).split()) > 2 * _PASSAGE_WORDS
    return is_id(column) or (not is_document and any(map(RECORD.fullmatch, nouns)))


def _is_tag(column: Column) -> bool:
    return any(TAG.fullmatch(word) or RECORD.fullmatch(word) for word in words_in(column.name))


def series(columns: Sequence[Column]) -> dict[str, list[Column]]:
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


def possible_options(free: Sequence[Column], output: Column) -> list[Column]:
    """Columns without an option's usual name, among which the outputs might be choosing."""
    plainly_not = {c for c in free if is_record(c) or _is_tag(c) or not c.cells}
    unknown = [c for c in free if c not in plainly_not or _ANSWERS.search(c.plain)]
    answers = set(map(plain_name, islice(output.cells.values(), _SAMPLE_ROWS)))
    groups = [([c], len(unpacked(c.first))) for c in unknown if is_list(unpacked(c.first))]
    groups += [(run, len(run)) for run in series(unknown).values()]
    groups += [(unknown, len(unknown))] if str(output.first).isupper() else []
    for group, count in groups:
        if 2 <= count <= 26 and answers <= {*ascii_lowercase[:count], *map(str, range(count + 1))}:
            return group
    return []


def output_likeness(column: Column) -> tuple[bool, ...]:
    """Orders columns for a suggestion: an output is named like one, or has few values."""
    is_named = bool(re.search("label|answer|output|class", column.plain))
    values = len(set(column.texts.values()))
    is_few = values <= len(column.cells) / 4
    return values > 1, not is_id(column), is_named, not is_record(column), is_few


def needed(
    free: Sequence[Column], inputs: Sequence[Column], output: Column, is_named: bool
) -> list[Column]:
    """The ``free`` columns that may belong in the input.

    Args:
        is_named: The user named the inputs, so a column is needed only if the rows prove it.
    """
    found: list[Column] = []
    if not (unknown := [column for column in free if not is_record(column)]):
        return found
    texts = {n: " ".join(c.texts.get(n, "") for c in inputs).strip() for n in output.cells}
    clashes = _clashes(zip(texts.values(), output.texts.values(), strict=True)) if inputs else 0
    for column in unknown:
        rows = [(texts[n], cell, output.texts[n]) for n, cell in column.texts.items() if n in texts]
        values = {cell.casefold() for _, cell, _ in rows}
        if not values or (len(values) == 1 and len(rows) == len(texts)):
            continue
        left = _clashes(((text, cell), answer) for text, cell, answer in rows)
        settles = 2 * len(rows) > len(texts) and clashes > max(_NOISE * len(texts), 2 * left)
        is_varied = len(values) > len(texts) / 2
        if settles or (not is_named and _is_text(column, rows[:_SAMPLE_ROWS], is_varied)):
            found.append(column)
    return found


def _clashes(pairs: Iterable[tuple[Hashable, str]]) -> int:
    """How many outputs there are beyond one for each input."""
    distinct = set(pairs)
    return len(distinct) - len(dict(distinct))


def _is_text(column: Column, rows: Sequence[tuple[str, str, str]], is_varied: bool) -> bool:
    """Whether a column is named like a part of an input, or has words that the input lacks."""
    words = mean(sum(any(map(str.isalpha, w)) for w in _WORD.findall(cell)) for _, cell, _ in rows)
    if words >= _PHRASE_WORDS and all(cell in text for text, cell, _ in rows):
        return False
    fewest = _PASSAGE_WORDS if not is_varied else _PHRASE_WORDS if _is_tag(column) else 0.5
    noun = "".join(words_in(column.name)[-1:])
    name = noun if noun[1:] and not _is_tag(column) else column.plain
    return words >= fewest or bool(INPUT_PART.fullmatch(name))
