"""The ``dyvec`` command. Each module imports torch only when it runs, so help is instant."""

from collections.abc import Sequence
from importlib.metadata import version

from dyvec_tl.cli import contrast, data, evaluate, fit, inspect, predict, store
from dyvec_tl.cli.terminal import Parser, run


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="dyvec",
        description="Turn a few examples into a vector that makes a frozen model do the task.",
    )
    parser.add_argument("--version", action="version", version=version("dyvec-tl"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    modules = {
        "fit": fit,
        "contrast": contrast,
        "eval": evaluate,
        "predict": predict,
        "inspect": inspect,
        "data": data,
        "store": store,
    }
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
        command.set_defaults(handler=module.execute)
    return run(parser, arguments)
