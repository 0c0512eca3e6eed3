"""The ``dyvec-interp`` command."""

from collections.abc import Sequence

from dyvec_tl.cli.terminal import Commands, Parser, run
from interp import circuit_command, page_commands, study_commands

_COMMANDS: Commands = {
    "circuit": (circuit_command.configure_circuit, circuit_command.find_circuit),
    "map": (page_commands.configure_map, page_commands.draw_map),
    "audit": (page_commands.configure_audit, page_commands.run_audit),
    "study": (study_commands.configure_study, study_commands.run_study),
    "report": (study_commands.configure_report, study_commands.write_report),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="dyvec-interp", description="Find a task's heads, test a vector, and run ablations."
    )
    return run(parser, _COMMANDS, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
