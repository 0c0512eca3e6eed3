"""The ``circuit`` command."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import dyvec_tl as dv
import interp
from dyvec_tl.cli import flags
from dyvec_tl.cli.terminal import printable
from dyvec_tl.files import check_writable


def configure_circuit(parser: ArgumentParser) -> None:
    add = parser.add_argument
    outputs = "the page, as .html, or the whole circuit, as .safetensors; repeat it for both"
    add("--out", metavar="FILE", type=Path, action="append", required=True, help=outputs)
    rival = parser.add_mutually_exclusive_group().add_argument
    rival("--rival", choices=("first word", "last word", "constant", "flipped"), help="a rule")
    rival("--rival-task", metavar="TASK", help="another task, as the rival")
    add("--rival-instruction", metavar="TEXT", type=flags.unescape, help="or system message")
    add("--inputs", action="store_true", help="the task is plain text, with an input on each line")
    add(
        "--heads",
        metavar="HEAD",
        nargs="+",
        help="test these, or a saved circuit's, with no search",
    )
    add("--writers", action="store_true", help="also find the components that write the task")
    add("--shots", metavar="N", type=int, help="default: 8, or fewer for a small task")
    add("--limit", metavar="N", type=flags.positive, default=50, help="test rows (default: 50)")
    add("--seed", metavar="N", type=int, default=0)
    flags.add_model(parser, for_vector=False)
    flags.add_task(parser)
    flags.add_template(parser)


def find_circuit(options: Namespace) -> None:
    """Find the few heads that decide between two prompts, and write a page that shows them."""
    _check_outputs(options)
    template = flags.template_from(options)
    how: dict[str, Any] = {key: vars(options)[key] for key in ("shots", "limit", "seed", "writers")}
    how |= {"rival": options.rival, "template": template, "heads": _heads(options.heads)}
    if options.rival_task:
        how["rival"] = dv.load_task(options.rival_task, data_dir=options.data_dir)
    if options.rival_instruction is not None:
        key = "rival_template" if how["rival"] else "rival"
        how[key] = replace(template, instruction=options.rival_instruction)
    task = _task(options)
    model = flags.model_from(options)
    with dv.show_progress():
        found = interp.circuit(model, task, **how)
    print(found, end="\n\n")
    for path in options.out:
        found.save(path)
        print(printable(path))


def _check_outputs(options: Namespace) -> None:
    from interp.circuits.result import check_suffix

    tasks = [] if options.inputs else [options.task]
    for path in options.out:
        suffix, target = check_suffix(path), check_writable(path).resolve()
        inputs = options.task, *(options.heads or ())
        flags.check_output(path, options, [*tasks, *filter(None, [options.rival_task])], *inputs)
        if target.exists() and target.suffix.lower() != suffix:
            raise ValueError(f"--out {path} is a link to {target}, which it would overwrite.")


def _task(options: Namespace) -> dv.Task | list[str]:
    if not options.inputs:
        return flags.task_from(options)
    if options.rival_instruction is None or options.rival or options.rival_task:
        raise ValueError(
            "Plain inputs have no answers, so their only rival is --rival-instruction."
        )
    return list(filter(None, flags.read_lines(Path(options.task), options.encoding, "--inputs")))


def _heads(given: list[str] | None) -> Any:
    if given and len(given) == 1 and given[0].endswith(".safetensors"):
        return interp.load_circuit(given[0])
    return given and [name for part in given for name in part.split(",") if name]
