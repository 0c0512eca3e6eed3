"""The ``dyvec`` command. A command imports torch only when it runs, so help is instant."""

from collections.abc import Sequence
from importlib.metadata import version

from dyvec_tl.cli import making, showing, using
from dyvec_tl.cli.terminal import Commands, Parser, run

_COMMANDS: Commands = {
    "fit": (making.configure_fit, making.run_fit),
    "contrast": (making.configure_contrast, making.run_contrast),
    "eval": (using.configure_evaluate, using.run_evaluate),
    "predict": (using.configure_predict, using.run_predict),
    "inspect": (showing.configure_inspect, showing.run_inspect),
    "data": (showing.configure_data, showing.run_data),
    "store": (showing.configure_store, showing.run_store),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="dyvec",
        description="Turn a few examples into a vector that makes a frozen model do the task.",
    )
    parser.add_argument("--version", action="version", version=version("dyvec-tl"))
    return run(parser, _COMMANDS, arguments)
