"""Options that several commands share, and what each group of them loads."""

import re
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dyvec_tl as dv
from dyvec_tl.files import check_distinct, check_writable
from dyvec_tl.prompts import Template
from dyvec_tl.search.config import SETTINGS, FitConfig
from dyvec_tl.tasks.choices import FORMS
from dyvec_tl.tasks.formats import READERS
from dyvec_tl.tasks.formats.text import check_size, read_text
from dyvec_tl.tasks.loading import load_task
from dyvec_tl.tasks.sources import source_files
from dyvec_tl.tasks.task import Task

if TYPE_CHECKING:
    from dyvec_tl.models.fingerprint import Fingerprint


_READING = [
    *("data_dir", "encoding", "delimiter", "sheet", "config", "split_seed"),
    *("input_column", "output_column", "choices_column", "negative_column", "ignore_column"),
    *("label_map", "classification", "answer_form"),
]
FIT_FLAGS = [name for name in SETTINGS if name not in ("seed", "template")]
"""The other two settings have flags that more commands share."""

_MODEL_FILE = re.compile(r"^(adapter_|pytorch_)?model\b|config|token|vocab|merges")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} must be a whole number, 1 or more")
    return int(text)


def check_output(path: str, options: Namespace, tasks: list[str], *inputs: str | None) -> None:
    """Refuse, before any work, a path that can't be written or that the command reads."""
    check_writable(path)
    task_files = [file for task in tasks for file in source_files(task, options.data_dir)]
    model_files = Path(options.model).expanduser().glob("*") if options.model else ()
    # A vector may be kept in its model's folder, and written again.
    weights = [file for file in model_files if _MODEL_FILE.search(file.name)]
    check_distinct(path, *task_files, *weights, *inputs)


def add_task(parser: ArgumentParser) -> None:
    """Add the task argument to ``parser``, with the flags for reading it."""
    parser.add_argument("task", help="a task's name, a file, a folder or a hub data set")
    add = parser.add_argument_group("reading the task").add_argument
    add("--data-dir", metavar="DIR", help="a folder of named tasks, used instead of downloading")
    add_repeatable = partial(add, metavar="COLUMN", action="append", default=[])
    add_repeatable("--input-column", help="a name, or a number from 1; repeat it to join columns")
    add("--output-column", metavar="COLUMN", help="a name, or a number from 1")
    add_repeatable("--choices-column", help="the column of options; repeat it for a column each")
    add("--negative-column", metavar="COLUMN", help="the completions to contrast with the outputs")
    add_repeatable("--ignore-column", help="a column to leave unread; repeat it for several")
    forms = "how the right option is named; without options, whether a cell is a list or text"
    add("--answer-form", choices=FORMS, help=f"{forms} (default: inferred)")
    add("--no-header", action="store_true", help="the first row is data")
    add("--label-map", metavar="MAP", type=_label_map, help="as in 0=negative,1=positive")
    add("--classification", action=BooleanOptionalAction, help="default: inferred")
    add("--encoding", default="utf-8", help="default: utf-8")
    add("--delimiter", metavar="CHARACTER", type=unescape, help=r"as in ';' or '\t'")
    add("--sheet", help="which sheet of a workbook")
    add("--config", help="which configuration of a hub data set")
    add("--split-seed", metavar="N", type=int, default=0, help="picks a single file's test rows")


def task_from(options: Namespace) -> Task:
    """Load the task as the parsed ``options`` of ``add_task`` say."""
    reading = {name: getattr(options, name) for name in _READING}
    return load_task(options.task, header=not options.no_header, **reading)


def read_lines(path: Path, encoding: str, flag: str = "--file") -> list[str]:
    """A plain text file's inputs, one on each line."""
    if path.suffix.lower() in READERS.keys() - {".txt"}:
        hint = " For a task's test rows, use `dyvec eval --predictions`." * (flag == "--file")
        raise ValueError(
            f"{path} is a table, but {flag} takes plain text with an input on each line.{hint}"
        )
    check_size(path, path.stat().st_size)
    return [line.strip() for line in read_text(path, encoding).removesuffix("\n").split("\n")]


def add_template(parser: ArgumentParser) -> None:
    add, default = parser.add_argument_group("the prompt").add_argument, Template()
    add("--template", type=unescape, default=default.format, help="default: %(default)r")
    add("--separator", type=unescape, default=default.separator, help="default: %(default)r")
    add("--instruction", type=unescape, default="", help="text before the first example")
    add("--turns", action="store_true", help="a chat whose turns hold just the input and output")
    add("--chat", action="store_true", help="a chat whose turns are written by --template")
    add("--multiline", action="store_true", help="an answer may have several lines")


def template_from(options: Namespace) -> Template:
    if options.turns and options.template != Template().format:
        raise ValueError("--turns has no template. To write the turns yourself, use --chat.")
    if options.turns:
        return Template.turns(options.instruction, multiline=options.multiline)
    given = options.template, options.separator, options.instruction
    return Template(*given, options.chat, options.multiline)


def add_model(parser: ArgumentParser, *, for_vector: bool, adjusts: bool = True) -> None:
    """Add the flags for loading a model to ``parser``.

    Args:
        for_vector: The command reads a vector, which names its model, so ``--model`` is optional.
        adjusts: Also add ``--rebind`` and ``--strength``, for a command that reads a vector.
    """
    add = parser.add_argument_group("the model").add_argument
    if for_vector:
        add("--model", help="default: the one that the vector names")
    else:
        add("--model", required=True, help="a hub id or a folder")
    if for_vector and adjusts:
        add("--rebind", action="store_true", help="accept a model that it wasn't fitted on")
        add("--strength", metavar="X", type=float, default=1.0, help="0 is the unsteered model")
    add("--revision", help="a branch, tag or commit on the hub, such as Pythia's step1000")
    add("--process-weights", action=BooleanOptionalAction, help="fold norms and centre weights")
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="default: bfloat16 on CUDA, else float32",
    )
    add("--device", help="as in cpu or cuda:1")
    add("--device-map", help="'auto' spreads the layers over all devices")


def model_from(options: Namespace, stored: "Fingerprint | None" = None) -> Any:
    """Load the model that the parsed ``options`` of ``add_model`` give.

    Args:
        stored: The model that a file names, which supplies whatever the flags leave out. Its
            revision is used only if ``--model`` names no other model.
    """
    from dyvec_tl.models.loading import load_model

    name, processed = (stored.name, stored.processed) if stored else ("", False)
    is_stored = options.model in (None, name)
    return load_model(
        options.model or name,
        revision=options.revision or (stored.revision if stored and is_stored else None),
        dtype=options.dtype,
        device=options.device,
        device_map=options.device_map,
        process_weights=processed if options.process_weights is None else options.process_weights,
    )


def vector_or_map(source: str) -> Any:
    """Load a vector or a stored map. A file that won't open gets the error of its own kind."""
    try:
        return dv.load_vector(source)
    except ValueError as as_vector:
        try:
            return dv.load_map(source)
        except ValueError as as_map:
            raise (as_map if "is a shared map" in str(as_vector) else as_vector) from None


def model_for(vector: "dv.Intervention", options: Namespace) -> tuple[Any, "dv.Intervention"]:
    model = model_from(options, vector.fingerprint)
    vector = vector.rebind(model) if options.rebind else vector
    return model, options.strength * vector


def add_settings(parser: ArgumentParser) -> None:
    """Add a flag for each setting in ``FitConfig``, which checks the flag's value."""
    add = parser.add_argument_group("the search").add_argument
    for name in FIT_FLAGS:
        flag, field = f"--{name.replace('_', '-')}", FitConfig.model_fields[name]
        how: dict[str, Any] = {"type": partial(_setting, name)}
        if field.annotation is bool:
            how = {"action": BooleanOptionalAction}
        if name == "strategies":
            flag, how = "--strategy", how | {"metavar": "ALPHA,BETA", "action": "extend"}
        if name == "heads":
            how = {"metavar": "HEAD", "nargs": "+", "action": "extend"}
        add(flag, dest=name, help=str(field.description).split("\n\n")[0], **how)


def settings_from(options: Namespace) -> dict[str, Any]:
    """The settings that were given as flags, as arguments for ``fit``."""
    given = {name: value for name in FIT_FLAGS if (value := vars(options).get(name)) is not None}
    if "heads" in given:  # A list that was copied from a finding has commas.
        given["heads"] = " ".join(given["heads"]).replace(",", " ").split()
    return given


def _setting(name: str, text: str) -> Any:
    value = [list(map(_number, text.split(",")))] if name == "strategies" else _number(text)
    try:
        return getattr(FitConfig(**{name: value}), name)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def _number(text: str) -> float | str:
    """A whole number, any other number, or else the text as it is."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def add_store(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("the activation store").add_mutually_exclusive_group()
    group.add_argument("--store", metavar="DIR", default=True, help="keep latents in this folder")
    group.add_argument("--no-store", dest="store", action="store_false", help="don't keep them")


def unescape(text: str) -> str:
    r"""Shells make a newline hard to type, so \n, \t and \\ stand for theirs."""
    return re.sub(r"\\([nt\\])", lambda found: {"n": "\n", "t": "\t"}.get(found[1], "\\"), text)


def _label_map(text: str) -> dict[str, str]:
    pairs = [entry.partition("=") for entry in text.split(",")]
    if not all(equals for _, equals, _ in pairs):
        raise ArgumentTypeError(f"{text!r} must look like 0=negative,1=positive")
    return {old.strip(): new for old, _, new in pairs}
