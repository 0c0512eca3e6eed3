"""A task's labels: renaming them, spelling each one way, and refusing those that are no classes."""

import re
import shlex
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from itertools import chain
from typing import Any

from dyvec_tl.tasks.cells import is_placeholder, number_of, whole_number
from dyvec_tl.tasks.choices import letters_of, relabelled
from dyvec_tl.tasks.examples import Example, Splits, reworded, texts_of
from dyvec_tl.tasks.task import looks_like_classification

_NO_OUTPUT = re.compile(r"NaN|#(N/A|(REF|VALUE|DIV/0|NUM|NULL)!|NAME\?)")
_NO_LABEL = re.compile(r"nan|null|<na>", re.I)
_MAX_CHECKED = 20  # Among more classes, rare and similar names are to be expected.


def labelled(
    name: str,
    splits: Splits,
    label_map: Mapping[Any, str],
    classification: bool | None,
    dropped: Counter[str],
) -> tuple[Splits, tuple[str, ...] | None]:
    """The rows with their final outputs, and the labels if the task is classification."""
    given = {str(old): str(new).strip() for old, new in label_map.items()}
    if letters := letters_of(chain(*splits)):
        words = dict(zip(letters, letters, strict=True)) | _mapped(letters, given)
        if len(set(words.values()) - {""}) < len(letters):
            raise ValueError(f"--label-map must give each of {list(letters)} a word of its own.")
        splits = [[relabelled(row, words) for row in rows] for rows in splits] if given else splits
        _check_variety(name, splits, given)
        return splits, None if classification is False else tuple(words.values())
    outputs = {text for row in chain(*splits) for text in texts_of(row.output)}
    chosen = _mapped(outputs, given)
    words = {old: "" for old in outputs if _NO_OUTPUT.fullmatch(old)} | chosen
    as_classes = {old: "" for old in outputs if _NO_LABEL.fullmatch(old)}
    if len(set(map(whole_number, outputs))) < len(outputs):
        as_classes = {old: whole_number(old) for old in outputs} | as_classes
    found = _reworded(splits, as_classes | words)
    if classification is None:
        classification = looks_like_classification(found[0])
    if not classification:
        found = _reworded(splits, words)
    if not all(found):
        raise ValueError(f"{name} has no training or no test row with an output.")
    if classification and found[1:]:
        found[1] = _labelled_test_rows(name, found[0], found[1])
        _check_variety(name, found, given)
    dropped["no output"] += sum(map(len, splits)) - sum(map(len, found))
    return found, _classes(name, found, given) if classification else None


def _mapped(outputs: Collection[str], given: dict[str, str]) -> dict[str, str]:
    """The label map's word for each output that it names. It may write ``1`` for ``1.0``."""
    if not given:
        return {}
    loose = {whole_number(old): new for old, new in given.items()}
    words = {old: given.get(old, loose[n]) for old in outputs if (n := whole_number(old)) in loose}
    left = [old for old in outputs if old not in words and old not in given.values()]
    # With both an idle entry and an output left over, the map is probably off by one.
    is_idle = loose.keys() - set(map(whole_number, words))
    if not words or (is_idle and not all(map(is_placeholder, left))):
        raise ValueError(
            f"--label-map {given} must give words for outputs such as {sorted(outputs)[:8]}."
        )
    return words


def _reworded(splits: Splits, words: Mapping[str, str]) -> Splits:
    """The rows with new words for their outputs, and without those whose word is empty."""
    if not words:
        return list(splits)
    new = ((Example(text, reworded(old, words)) for text, old in rows) for rows in splits)
    return [[row for row in rows if row.output] for rows in new]


def _labelled_test_rows(name: str, train: list[Example], test: list[Example]) -> list[Example]:
    """A classification task's given test rows, without those whose label is withheld."""
    known = {row.output for row in train}
    kept = [row for row in test if row.output in known or not is_placeholder(row.output)]
    tested = {row.output for row in kept}
    if not tested & known:
        raise ValueError(
            f"{name}: the test rows' labels, such as {sorted(tested)[:6]}, are none of the "
            f"training rows', such as {sorted(known)[:6]}. Check that both have the same columns, "
            "and match the labels with --label-map, or pass --no-classification."
        )
    if unseen := sorted(tested - known):
        warnings.warn(f"{name}: no training row has the test labels {unseen[:8]}.", stacklevel=4)
    return kept


def _check_variety(name: str, splits: Splits, given: dict[str, str]) -> None:
    """Refuse given test rows that all have one label, unless that may well be chance."""
    train, test = splits[0], list(chain(*splits[1:]))
    if len(test) < 10 or len(labels := {str(row.output) for row in test}) > 1:
        return
    label = labels.pop()
    chance = (sum(row.output == label for row in train) / len(train)) ** len(test)
    if chance < 0.001 and label not in given.values():
        raise ValueError(
            f"{name}: every test row has the label {label!r}, which may hide the true ones. Remove "
            f"those rows or, if they are right, pass {_argument(given | {label: label})}."
        )


def _classes(name: str, splits: Splits, given: dict[str, str]) -> tuple[str, ...]:
    """The labels, unless one that the label map doesn't vouch for looks like no class."""
    counts = Counter(row.output for row in chain(*splits))
    if len(counts) < 2:
        raise ValueError(f"{name} has only the label {min(counts)!r}, so it isn't classification.")
    usual = {_form(label): label for label, _ in reversed(counts.most_common())}
    meant = {label: usual[_form(label)] for label in counts.keys() - given.values()}
    if len(counts) <= _MAX_CHECKED:
        meant = {label: _meant(spelling, counts) for label, spelling in meant.items()}
    if slips := {label: other for label, other in meant.items() if other != label}:
        raise ValueError(
            f"{name}: the labels {sorted(slips)} look like slips or missing values. To merge them "
            f"or leave their rows out, pass {_argument(given | slips)}. To keep them as classes, "
            f"pass {_argument(given | {label: label for label in slips})}."
        )
    return tuple(sorted(counts))


def _form(label: str) -> object:
    """What is left of a label without its case, its spacing, its notation or a final full stop."""
    folded = unicodedata.normalize("NFKC", label).casefold()
    return number_of(label) or re.sub(r"\s|(?<=\w)[-_](?=\w)|(?<=\w)[.!]$", "", folded)


def _meant(label: str, counts: Counter[str]) -> str:
    """The label that a slip stands for, nothing for a missing value, or else the label itself."""
    others = [other for other in counts if other != label and not is_placeholder(other)]
    common = [other for other in others if counts[other] >= 3 * counts[label]]
    is_rare = len(others) >= 2 and common == others
    # A word among class numbers, or a number among words, is out of place.
    kinds = [number_of(other) is None for other in others]
    is_foreign = len(others) >= 2 and set(kinds) == {number_of(label) is not None}
    if is_placeholder(label):
        is_off_scale = label == "-1" and "2" in counts and "-2" not in counts
        return "" if is_rare or is_foreign or is_off_scale else label
    if counts[label] > 2:
        return label
    alike = [] if re.search(r"\d", label) else get_close_matches(label, common, cutoff=0.75)
    return alike[0] if alike else "" if is_rare and is_foreign else label


def _argument(words: Mapping[str, str]) -> str:
    flag = shlex.quote(",".join(f"{old}={new}" for old, new in sorted(words.items())))
    return f"`--label-map={flag}` (in Python, `label_map={dict(sorted(words.items()))}`)"
