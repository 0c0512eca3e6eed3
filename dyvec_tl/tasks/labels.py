"""A task's labels: renaming them, spelling each one way, and noticing those that aren't classes."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from dyvec_tl.tasks.examples import Example
from dyvec_tl.tasks.tables import plain_name

Splits = list[list[Example]]

_NUMBER = re.compile(r"[+-]?(\d{1,30}(\.\d*)?|\.\d+)([eE][+-]?\d{1,2})?", re.ASCII)
_PLACEHOLDER = re.compile(
    r"-1|-100|[-?_]+|n/?a|nan|-?inf(inity)?|null|none|unk(nown)?|hidden|unlabell?ed|tbd|todo", re.I
)
_ALWAYS_MISSING = re.compile(r"nan|-?inf(inity)?|null|#[A-Z/0]+[!?]|#N/A", re.I)
_FEW_ROWS = 3  # Beside classes that all have this many, a class of one row is likely a slip.
_MANY_ROWS = 10  # So many test rows of one class are no accident.


def number_of(text: str) -> Decimal | None:
    return Decimal(text) if _NUMBER.fullmatch(text) else None


def whole_number(text: str) -> str:
    """``1`` for ``1.0`` or ``1e0``, as programs write a whole float. Other text stays as it is."""
    number = None if text.lstrip("+-").isdecimal() else number_of(text)
    return str(int(number)) if number is not None and number == int(number) else text


def is_placeholder(output: str) -> bool:
    """Whether data sets write this where a label is withheld."""
    return bool(_PLACEHOLDER.fullmatch(whole_number(output)))


def relabelled(splits: Splits, label_map: Mapping[Any, str]) -> Splits:
    given = {str(old): str(new).strip() for old, new in label_map.items()}
    if not given:
        return splits
    loose = {whole_number(old): new for old, new in given.items()}
    outputs = _outputs(splits)
    words = {old: loose[whole_number(old)] for old in outputs if whole_number(old) in loose}
    words |= {old: given[old] for old in outputs & given.keys()}
    if not words or not all(given.values()):
        raise ValueError(
            f"--label-map {given} must give words for outputs such as {sorted(outputs)[:8]}."
        )
    if left := sorted(outputs - words.keys() - set(given.values())):
        warnings.warn(f"The label map leaves {left[:8]} as they are.", stacklevel=3)
    return _renamed(splits, words)


def spelled_one_way(splits: Splits) -> Splits:
    """The rows, with one label for a whole number that they spell as both ``1`` and ``1.0``."""
    outputs = _outputs(splits)
    spellings = Counter(map(whole_number, outputs))
    if max(spellings.values()) == 1:
        return splits
    return _renamed(splits, {output: whole_number(output) for output in outputs})


def labelled_test_rows(
    name: str, train: Sequence[Example], test: Sequence[Example], dropped: Counter[str]
) -> list[Example]:
    """A classification task's given test rows, without those whose label is withheld."""
    known = {row.output for row in train}
    kept = [row for row in test if row.output in known or not is_placeholder(row.output)]
    dropped["no output"] += len(test) - len(kept)
    tested = {row.output for row in kept}
    if not tested & known:
        raise ValueError(
            f"{name}: the test rows' labels, such as {sorted(tested)[:6]}, are none of the "
            f"training rows', such as {sorted(known)[:6]}. Check that both have the same columns, "
            "and match the labels with --label-map, or pass --no-classification."
        )
    if unseen := sorted(tested - known):
        warnings.warn(f"{name}: no training row has the test labels {unseen[:8]}.", stacklevel=3)
    if len(tested) == 1 < len(known) and len(kept) >= _MANY_ROWS:
        warnings.warn(
            f"{name}: every test row has the label {kept[0].output!r}. If that hides the true "
            "ones, accuracy means nothing: leave those rows out.",
            stacklevel=3,
        )
    return kept


def labels_of(name: str, rows: Sequence[Example]) -> tuple[str, ...]:
    counts = Counter(row.output for row in rows)
    labels = tuple(sorted(counts))
    if len(labels) < 2:
        raise ValueError(f"{name} has only the label {labels[0]!r}, so it isn't classification.")
    alike = _alike(labels)
    if alike:
        warnings.warn(
            f"{name}: the labels {alike[:8]} differ only in case, spacing, punctuation or "
            "notation, and count as different classes. To merge them, use --label-map.",
            stacklevel=3,
        )
    if strays := [label for label in _strays(counts) if label not in alike]:
        warnings.warn(
            f"{name}: the labels {strays[:8]} count as classes, but look like missing values "
            "or slips. If so, delete their rows, or merge them with --label-map.",
            stacklevel=3,
        )
    return labels


def warn_of_totals(source: str, rows: Sequence[Example]) -> None:
    """Warn if the last row looks like a spreadsheet's sum of the others."""
    last = rows[-1]
    is_named = plain_name(last.input) in ("total", "totals", "grandtotal", "sum")
    if is_named and number_of(last.output) is not None:
        warnings.warn(
            f"{source}: the last row, {tuple(last)}, is read as an example. If it holds totals, "
            "delete it.",
            stacklevel=4,
        )


def _alike(labels: Sequence[str]) -> list[str]:
    groups = defaultdict(list)
    for label in labels:
        number = number_of(label)
        groups[plain_name(label) if number is None else str(number.normalize())].append(label)
    return sorted(label for form, group in groups.items() if form and group[1:] for label in group)


def _strays(counts: Counter[str]) -> list[str]:
    strays = set(filter(_ALWAYS_MISSING.fullmatch, counts))
    common = {label for label, count in counts.items() if count > 1}
    if len(common) >= 2 and all(counts[label] >= _FEW_ROWS for label in common):
        strays |= counts.keys() - common
    # A word among class numbers, or a negative number among words, marks a missing label.
    marks = set(filter(is_placeholder, counts))
    kinds = {number_of(label) is None for label in counts.keys() - marks}
    strays |= {mark for mark in marks if kinds == {number_of(mark) is not None}}
    if {"-1", "2"} <= counts.keys() and "-2" not in counts:  # Not a scale around zero.
        strays.add("-1")
    return sorted(strays)


def _outputs(splits: Splits) -> set[str]:
    return {row.output for rows in splits for row in rows}


def _renamed(splits: Splits, words: Mapping[str, str]) -> Splits:
    return [[Example(text, words.get(old, old)) for text, old in rows] for rows in splits]
