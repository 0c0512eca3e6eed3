"""The ``dyvec-interp`` command."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import interp
from dyvec_tl.cli.terminal import Parser, print_table, printable, run
from interp import vector_commands
from interp.studies.checks import overridden_defaults
from interp.studies.definition import STUDIES


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="dyvec-interp", description="See what a vector learned, test it, and run ablations."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, handler: Any) -> Any:
        chosen = commands.add_parser(name, help=handler.__doc__, description=handler.__doc__)
        chosen.set_defaults(handler=handler)
        return chosen

    vector_commands.configure_map(command("map", vector_commands.draw_map))
    vector_commands.configure_audit(command("audit", vector_commands.run_audit))

    add = command("study", _study).add_argument
    add("study", help=f"a TOML file, or one of {', '.join(STUDIES)}")
    add("--out", metavar="DIR", required=True, help="the study's folder")
    add("--model", action="append", help="repeatable; the built-in default is the paper's models")
    add("--tasks", action="extend", nargs="+", metavar="TASK")
    add("--shots", action="extend", nargs="+", metavar="N", type=int)
    add("--seeds", metavar="N", type=int, help="how many")
    add("--limit", metavar="N", type=int, help="test rows a task")
    add("--arms", action="extend", nargs="+", metavar="ARM", help="run only these, and the first")
    add("--search", help="for the arms that don't name their own")
    add("--steps", metavar="N", type=int, help="for the arms that don't give their own")
    add("--protocol", choices=("ours", "paper"), help="paper: decode freely, with oracle layers")
    add("--dry-run", action="store_true", help="count the cells left, and estimate their time")
    add("--data-dir", metavar="DIR", help="a folder of named tasks, used instead of downloading")
    add("--dtype", help="float32, bfloat16 or float16")
    add("--device")
    add("--device-map", help="'auto' spreads the layers over all devices")
    add("--workers", metavar="N", type=int, help="start a local Dask cluster")
    add("--scheduler", metavar="ADDRESS", help="use a running Dask cluster")

    add = command("report", _report).add_argument
    add("folder", help="a study's folder")
    add("--against", metavar="ARM", help="the arm to take differences from (default: the first)")
    return run(parser, arguments)


def _study(options: Namespace) -> None:
    """Run a study, resume it, or add to it."""
    from interp.studies.folder import has_cells, protect_inputs

    fit = {key: value for key in ("search", "steps") if (value := vars(options)[key]) is not None}
    study = interp.load_study(
        options.study,
        arms=_listed(options.arms),
        models=_listed(options.model),
        tasks=_listed(options.tasks),
        fit=fit,
        **{key: vars(options)[key] for key in ("shots", "seeds", "limit", "dtype", "protocol")},
    )
    unused = [key for key in overridden_defaults(study) if key in fit]
    if unused and not has_cells(options.out):
        raise ValueError(
            f"--{unused[0]} would have no effect, since every arm that is fitted gives its own. "
            "Leave it out, or change the arms."
        )
    protect_inputs(options.out, [options.study])
    if options.dry_run:
        return _dry_run(study, options)
    where = ("workers", "scheduler", "data_dir", "device", "device_map")
    results = interp.run_study(
        study, options.out, on_cell=_announce, **{k: vars(options)[k] for k in where}
    )
    if all("error" in record for record in results.records):
        raise ValueError(f"Every cell failed, the first with {results.records[0]['error']}")
    _print(results, None)


def _dry_run(study: Any, options: Namespace) -> None:
    from interp.studies.planning import plan
    from interp.studies.running import estimated_seconds

    placement = {"device": options.device, "device_map": options.device_map}
    todo = plan(study, options.out, options.data_dir, placement)
    print(f"{len(todo.to_run)} of {study.cell_count} cells to run.", flush=True)
    if todo.to_run:
        minutes = estimated_seconds(todo) / 60
        print(f"About {minutes:.1f} minutes in one process, by a trial of a cell of each kind.")


def _report(options: Namespace) -> None:
    """Write a study's report.html, and its tables as CSV and LaTeX."""
    page = interp.write_report(options.folder, options.against)
    _print(interp.StudyResults.load(options.folder), options.against)
    print(printable(page))


def _print(results: Any, against: str | None) -> None:
    from interp.studies.details import undecided
    from interp.studies.report import readable

    summary = readable(results.summary(against=against), against or next(iter(results.study.arms)))
    for title, table in {
        results.study.name: summary,
        "Undecided differences": undecided(results, against),
        "Failed or skipped": results.problems(),
    }.items():
        if len(table):
            print_table(table.itertuples(index=False), list(table), title)
    for note in results.notes:
        print(printable(note))


def _announce(record: dict[str, Any], number: int, total: int) -> None:
    cell = "{model}, {task}, {shots} shots, seed {seed}".format(**record)
    outcome = f"failed: {record['error']}" if "error" in record else "done"
    print(printable(f"[{number}/{total}] {cell}: {outcome}"), file=sys.stderr)


def _listed(values: list[str] | None) -> list[str] | None:
    """Names given with spaces or with commas between them. A file's name may hold a comma."""
    parts = ([value] if Path(value).exists() else value.split(",") for value in values or ())
    return [name for part in parts for name in part] or None


if __name__ == "__main__":
    raise SystemExit(main())
