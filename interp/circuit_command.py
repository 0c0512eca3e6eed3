"""The ``circuit`` command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import dyvec_tl as dv
import interp
from dyvec_tl.cli import flags
from dyvec_tl.cli.terminal import print_table, printable
from interp.page_commands import check_page


def configure_circuit(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="FILE", type=Path, required=True, help="the page, as .html")
    rival = parser.add_mutually_exclusive_group().add_argument
    rival("--rival", choices=("first word", "last word", "constant", "flipped"), help="a rule")
    rival("--rival-task", metavar="TASK", help="another task, as the rival")
    add("--shots", metavar="N", type=flags.positive, help="default: 8, or fewer for a small task")
    add("--limit", metavar="N", type=flags.positive, default=50, help="test rows (default: 50)")
    add("--seed", metavar="N", type=int, default=0)
    flags.add_model(parser, for_vector=False)
    flags.add_task(parser)
    flags.add_template(parser)


def find_circuit(options: Namespace) -> None:
    """Find the few heads that decide a task, and write a page that shows them."""
    check_page(options, options.rival_task)
    task, template, rival = flags.task_from(options), flags.template_from(options), options.rival
    if options.rival_task:
        rival = dv.load_task(options.rival_task, data_dir=options.data_dir)
    model = flags.model_from(options)
    with dv.show_progress():
        how = {key: vars(options)[key] for key in ("shots", "limit", "seed")}
        found = interp.circuit(model, task, rival=rival, template=template, **how)
    print(found, end="\n\n")
    cells = [
        [arm, *("{:.0%} [{:.0%}, {:.0%}]".format(*part) for part in (numbers[:3], numbers[3:]))]
        for arm, *numbers in found.evidence.itertuples(index=False)
    ]
    print_table(cells, ["arm", "on the task", "on the rival"])
    found.save(options.out)
    print(printable(options.out))
