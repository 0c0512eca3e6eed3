"""The ``dyvec-interp`` command."""

from collections.abc import Sequence
from typing import Any

from dyvec_tl.cli.terminal import Parser, run
from interp import circuit_command, page_commands, study_commands


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="dyvec-interp", description="Find a task's heads, test a vector, and run ablations."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, handler: Any) -> Any:
        chosen = commands.add_parser(name, help=handler.__doc__, description=handler.__doc__)
        chosen.set_defaults(handler=handler)
        return chosen

    circuit_command.configure_circuit(command("circuit", circuit_command.find_circuit))
    page_commands.configure_map(command("map", page_commands.draw_map))
    page_commands.configure_audit(command("audit", page_commands.run_audit))
    study_commands.configure_study(command("study", study_commands.run_study))
    study_commands.configure_report(command("report", study_commands.write_report))
    return run(parser, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
