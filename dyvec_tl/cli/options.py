"""Options that several commands share, and what each group of them loads."""

import re
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from typing import TYPE_CHECKING, Any

from dyvec_tl.prompts import Template
from dyvec_tl.tasks.loading import load_task
from dyvec_tl.tasks.task import Task

if TYPE_CHECKING:
    from dyvec_tl.vector import DyVec


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} must be a whole number, 1 or more")
    return int(text)


def add_task(parser: ArgumentParser) -> None:
    parser.add_argument("task", help="a task's name, a file, a folder or a hub data set")
    add = parser.add_argument_group("reading the task").add_argument
    add("--data-dir", metavar="DIR", help="a folder of named tasks, used instead of downloading")
    add(
        "--input-column",
        metavar="COLUMN",
        action="append",
        default=[],
        help="a name, or a number from 1; repeat it to join columns",
    )
    add("--output-column", metavar="COLUMN", help="a name, or a number from 1")
    add("--no-header", action="store_true", help="the first row is data")
    add("--label-map", metavar="MAP", type=_label_map, help="as in 0=negative,1=positive")
    add("--classification", action=BooleanOptionalAction, help="default: inferred")
    add("--encoding", default="utf-8", help="default: utf-8")
    add("--delimiter", metavar="CHARACTER", type=_unescape, help=r"as in ';' or '\t'")
    add("--sheet", help="which sheet of a workbook")
    add("--config", help="which configuration of a hub data set")
    add("--split-seed", metavar="N", type=int, default=0, help="picks a single file's test rows")


def task_from(options: Namespace) -> Task:
    return load_task(
        options.task,
        data_dir=options.data_dir,
        input_column=options.input_column,
        output_column=options.output_column,
        header=not options.no_header,
        label_map=options.label_map,
        classification=options.classification,
        encoding=options.encoding,
        delimiter=options.delimiter,
        sheet=options.sheet,
        config=options.config,
        split_seed=options.split_seed,
    )


def add_template(parser: ArgumentParser) -> None:
    add, default = parser.add_argument_group("the prompt").add_argument, Template()
    add("--template", type=_unescape, default=default.format, help="default: %(default)r")
    add("--separator", type=_unescape, default=default.separator, help="default: %(default)r")
    add("--instruction", type=_unescape, default="", help="text before the first example")
    add("--chat", action="store_true", help="use the model's chat template")


def template_from(options: Namespace) -> Template:
    return Template(options.template, options.separator, options.instruction, options.chat)


def add_model(parser: ArgumentParser, *, for_vector: bool) -> None:
    add = parser.add_argument_group("the model").add_argument
    if for_vector:
        add("--model", help="default: the one that the vector names")
        add("--rebind", action="store_true", help="accept a model that it wasn't fitted on")
    else:
        add("--model", required=True, help="a hub id or a folder")
    add("--process-weights", action=BooleanOptionalAction, help="fold norms and centre weights")
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="default: bfloat16 on CUDA, else float32",
    )
    add("--device", help="as in cpu or cuda:1")
    add("--device-map", help="'auto' spreads the layers over all devices")


def model_from(options: Namespace, name: str = "", processed: bool = False) -> Any:
    from dyvec_tl.models.loading import load_model

    return load_model(
        options.model or name,
        dtype=options.dtype,
        device=options.device,
        device_map=options.device_map,
        process_weights=processed if options.process_weights is None else options.process_weights,
    )


def model_for(vector: "DyVec", options: Namespace) -> tuple[Any, "DyVec"]:
    model = model_from(options, vector.fingerprint.name, vector.fingerprint.processed)
    return model, vector.rebind(model) if options.rebind else vector


def add_store(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("the activation store").add_mutually_exclusive_group()
    group.add_argument("--store", metavar="DIR", default=True, help="keep latents in this folder")
    group.add_argument("--no-store", dest="store", action="store_false", help="don't keep them")


def _unescape(text: str) -> str:
    r"""Shells make a newline hard to type, so \n, \t and \\ stand for theirs."""
    return re.sub(r"\\([nt\\])", lambda found: {"n": "\n", "t": "\t"}.get(found[1], "\\"), text)


def _label_map(text: str) -> dict[str, str]:
    pairs = [entry.partition("=") for entry in text.split(",")]
    if not all(equals for _, equals, _ in pairs):
        raise ArgumentTypeError(f"{text!r} must look like 0=negative,1=positive")
    return {old.strip(): new for old, _, new in pairs}
