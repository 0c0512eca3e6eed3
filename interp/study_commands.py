"""The commands that run a study and report on it: ``study`` and ``report``."""

import sys
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import interp
from dyvec_tl.cli.terminal import print_table, printable
from interp.studies.definition import STUDIES

_TRIAL_ROWS = 16


def configure_study(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("study", help=f"a TOML file, or one of {', '.join(STUDIES)}")
    add("--out", metavar="DIR", required=True, help="the study's folder")
    add("--model", action="append", help="repeatable; the built-in default is the paper's models")
    add("--revision", action="append", help="the models' branch, tag or commit; repeatable")
    add("--tasks", action="extend", nargs="+", metavar="TASK")
    add("--shots", action="extend", nargs="+", metavar="N", type=int)
    add("--seeds", metavar="N", type=int, help="how many")
    add("--limit", metavar="N", type=int, help="test rows a task, as a seeded sample")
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


def configure_report(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", help="a study's folder")
    add("--against", metavar="ARM", help="the arm to take differences from (default: the first)")


def run_study(options: Namespace) -> None:
    """Run a study, resume it, or add to it."""
    from interp.studies.planning import overridden_defaults

    fit = {key: value for key in ("search", "steps") if (value := vars(options)[key]) is not None}
    study = interp.load_study(
        options.study,
        arms=_listed(options.arms),
        models=_listed(options.model),
        revision=options.revision,
        tasks=_listed(options.tasks),
        fit=fit,
        **{key: vars(options)[key] for key in ("shots", "seeds", "limit", "dtype", "protocol")},
    )
    if unused := [key for key in overridden_defaults(study) if key in fit]:
        raise ValueError(
            f"--{unused[0]} would have no effect, since every arm that is fitted gives its own. "
            "Leave it out, or change the arms."
        )
    if options.dry_run:
        return _dry_run(study, options)
    where = ("workers", "scheduler", "data_dir", "device", "device_map")
    results = interp.run_study(
        study, options.out, on_cell=_announce, **{k: vars(options)[k] for k in where}
    )
    _print(results, None)
    if not any(study.first in record.get("arms", ()) for record in results.records):
        reason = results.problems()["reason"][0]
        raise ValueError(f"Every cell failed in the arm {study.first!r}, the first with {reason}")


def _dry_run(study: Any, options: Namespace) -> None:
    from interp.studies.cells import release_model
    from interp.studies.planning import plan

    placement = {"device": options.device, "device_map": options.device_map}
    to_run, kinds = plan(study, options.out, options.data_dir, placement).to_run, defaultdict(list)
    print(f"{len(to_run)} of {study.cell_count} cells to run.", flush=True)
    for job in to_run:
        kinds[job.cell.model, bool(job.task.labels), job.parts].append(job)
    try:
        minutes = sum(len(jobs) * _trial_seconds(jobs[0]) for jobs in kinds.values()) / 60
    finally:
        release_model()
    if to_run:
        print(f"About {minutes:.1f} minutes in one process, by a trial of a cell of each kind.")


def _trial_seconds(job: Any) -> float:
    """About how long the job takes, from its fits and a few of its test rows."""
    from interp.studies.cells import run_cell

    if error := run_cell(replace(job, parts=())).error:
        raise ValueError(error)
    rows = job.task.test[:_TRIAL_ROWS]
    outcome = run_cell(replace(job, task=replace(job.task, test=rows)))
    seconds = outcome.scoring_seconds * len(job.task.test) / len(rows)
    for part, record in outcome.records.items():
        if "failed" in record:
            raise ValueError(f"{part.name!r} failed in its trial, with {record['failed']}")
        if part.kind == "arms" and "result" in record:
            seconds += record["result"]["fit_seconds"]
    return seconds


def write_report(options: Namespace) -> None:
    """Write a study's report.html, and its tables as CSV and LaTeX."""
    page = interp.write_report(options.folder, options.against)
    _print(interp.StudyResults.load(options.folder), options.against)
    print(printable(page))


def _print(results: Any, against: str | None) -> None:
    from interp.studies.tables import readable, undecided

    summary = readable(results.summary(against=against), against or results.study.first)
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
    if failed := record.get("failed"):
        outcome += "".join(f", but {name} failed: {reason}" for name, reason in failed.items())
    print(printable(f"[{number}/{total}] {cell}: {outcome}"), file=sys.stderr)


def _listed(values: list[str] | None) -> list[str] | None:
    """Names given with spaces or with commas between them. A file's name may hold a comma."""
    parts = ([value] if Path(value).exists() else value.split(",") for value in values or ())
    return [name for part in parts for name in part] or None
