"""A rival is the other prompt of a swap: another task on the same inputs, or another template."""

import string
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import fmean

import xxhash

import dyvec_tl as dv
from dyvec_tl.files import without_folders
from dyvec_tl.tasks.examples import accepted

RivalOption = Callable[[str], str] | dv.Task | dv.Template | str | None

_DIFFERENT, _DONE_WELL = 0.8, 0.65  # Shares of the rows.
_SPARE_ROWS = 64
_RULES = {
    "first word": "repeating the input's first word",
    "last word": "repeating the input's last word",
    "constant": "always answering 'table'",
    "flipped": "the task with flipped labels",
}


@dataclass(frozen=True)
class Rival:
    """What the rival is, in words, and how it answers the task's rows.

    Attributes:
        rule: One of the built-in rules, or ``"template"`` for a rival that has the task's own shots
            and no right answers.
        labels: The labels that ``"flipped"`` goes through.
        function: The answer to an input, if there is one.
        answers: What a file keeps of that function: its answer to each input, by the input's hash.
        spare: For a rival that is a task, rows of its own to show if it can't answer the task's.
    """

    name: str
    rule: str | None = None
    labels: tuple[str, ...] = ()
    function: Callable[[str], str | None] | None = None
    answers: Mapping[str, str] = field(default_factory=dict)
    spare: tuple[tuple[str, str], ...] = ()

    def answer(self, row: dv.Example) -> str | None:
        if self.rule is None:
            return self.function(row.input) if self.function else self.answers.get(_hash(row.input))
        if self.rule == "flipped":
            return self.labels[(self.labels.index(row.output) + 1) % len(self.labels)]
        parts = (part.strip(string.punctuation) for part in row.input.split())
        words = [word for word in parts if word] or ["none"]
        by_rule = {"first word": words[0], "last word": words[-1], "constant": "table"}
        return by_rule.get(self.rule, row.output)

    def answers_all(self, rows: Sequence[dv.Example]) -> bool:
        return all(self.answer(row) is not None for row in rows)

    def of(self, rows: Sequence[dv.Example]) -> dv.Shots:
        """The rows with the rival's answers or, if it has none for them, as many of its own."""
        answers = list(map(self.answer, rows))
        if None in answers and self.spare:
            return dv.Shots(self.spare[: len(rows)])
        if None in answers and self.function is None:
            raise ValueError(
                f"The rival was {self.name}, and its file has no answer for "
                f"{rows[answers.index(None)].input[:40]!r}. Give the rival's demonstrations "
                "yourself, with dv.masked_icl(model, shots, found.heads, rival=...)."
            )
        return dv.Shots(zip((row.input for row in rows), answers, strict=True))  # type: ignore[arg-type]

    def differs(self, rows: Sequence[dv.Example]) -> float:
        """The share of the rows on which the rival's answer is wrong for the task."""
        pairs = zip(rows, self.of(rows), strict=False)
        return fmean(a.input != b.input or b.output not in accepted(a.output) for a, b in pairs)

    def as_data(self, inputs: Sequence[str]) -> "Rival":
        """The rival with its answers to these inputs in place of its function."""
        answers = dict(self.answers)
        for text in inputs if self.function else ():
            with suppress(Exception):  # A function that fails on an unused row mustn't stop a save.
                if isinstance(answer := self.answer(dv.Example(text, "")), str):
                    answers[_hash(text)] = answer
        return replace(self, function=None, answers=answers)


def given_rival(option: RivalOption, task: dv.Task) -> Rival:
    """The rival that a user asked for."""
    if isinstance(option, dv.Template):
        return Rival(describe(option), "template")
    if isinstance(option, dv.Task):
        known, name = dict([*option.train, *option.test]), without_folders(option.name)
        count = min(_SPARE_ROWS, len(option.train))
        spare = option.sample(count) if count > 1 else option.train
        return Rival(f"the task {name}", function=known.get, spare=tuple(spare))
    if callable(option):
        name = getattr(option, "__name__", "<lambda>")
        return Rival(f"your function {'of the input' if '<' in name else name}", function=option)
    if isinstance(option, str) and option in _RULES:
        labels = dv.Shots((), task.labels).require_labels() if option == "flipped" else ()
        return Rival(_RULES[option], option, labels)
    raise ValueError(
        f"rival={option!r:.60} must be a function of the input, a task, a dv.Template, or one of "
        f"{', '.join(map(repr, _RULES))}."
    )


def choose_rival(
    adapter: dv.Adapter,
    shots: Sequence[dv.Example],
    rows: Sequence[dv.Example],
    template: dv.Template,
) -> Rival:
    """The first rule that differs from the task and that the model does well, or else the best."""
    rivals = {rule: Rival(name, rule) for rule, name in _RULES.items() if rule != "flipped"}
    differences = {rule: rival.differs([*shots, *rows]) for rule, rival in rivals.items()}
    accuracies = {}
    for rule, rival in rivals.items():
        if differences[rule] >= min(_DIFFERENT, max(differences.values())):
            icl = {rule: dv.Prompted(template, None, tuple(rival.of(shots)))}
            results = dv.evaluate_each(adapter, icl, rival.of(rows), stop_when_wrong=True)
            accuracies[rule] = results[rule].accuracy
            if accuracies[rule] >= _DONE_WELL:
                break
    return rivals[max(accuracies, key=accuracies.__getitem__)]


def describe(template: dv.Template) -> str:
    """A prompt that has no name goes by what sets it apart."""
    if template.instruction:
        return f"“{template.instruction}”"
    is_usual = template.format in (dv.Template().format, dv.Template.turns().format)
    return "no instruction" if is_usual else f"“{template.format}”"


def _hash(text: str) -> str:
    """Unlike ``input_hash``, this tells cases apart, as a function may."""
    return xxhash.xxh3_64_hexdigest(text.encode("utf-8", "surrogatepass"))
