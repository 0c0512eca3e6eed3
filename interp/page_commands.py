"""The commands that each write one picture or page: ``map`` and ``audit``."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import dyvec_tl as dv
import interp
from dyvec_tl.cli import flags
from dyvec_tl.cli.terminal import printable
from dyvec_tl.files import atomic_write, check_distinct, check_writable, without_folders

_FORMATS = ("png", "svg", "pdf", "html")
_KINDS = {"effects": "Effects", "mask": "Gates", "probs": "Probabilities", "norms": "Latent norms"}
_SOURCE = "the file or hub id of a vector, or of a stored map"


def configure_map(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("vector", help=_SOURCE)
    add("--out", metavar="FILE", type=Path, required=True, help=".png, .svg, .pdf or .html")
    kinds = "default: effects, or the mask's gates if the vector has no effects"
    add("--kind", choices=_KINDS, help=kinds)
    add("--circuit", metavar="FILE", help="a saved circuit, whose heads are marked")
    add("--site", help="which one to draw, for a sum over several sites")


def draw_map(options: Namespace) -> None:
    """Draw where a vector acts: its effects, by layer and head."""
    from interp.analyses.positions import sites_of

    form = options.out.suffix.lower().removeprefix(".")
    if form not in _FORMATS:
        raise ValueError(
            f"Can't tell the format of {options.out}; end it with .{', .'.join(_FORMATS)}."
        )
    check_distinct(options.out, options.vector, options.circuit)
    vector = flags.vector_or_map(options.vector)
    sites = sites_of(vector)
    site = options.site or sites[0]
    if site not in sites or (len(sites) > 1 and not options.site):
        raise ValueError(f"The vector edits {' and '.join(sites)}; give --site one of those.")
    vector = vector.at(site) if len(sites) > 1 else vector
    circuit = options.circuit and interp.load_circuit(options.circuit)
    has_effects = getattr(vector, "effects", None) is not None
    kind: Any = options.kind or ("effects" if has_effects else "mask")
    # The vector itself is drawn with its effects summed into the heads' columns.
    values = vector if kind == "effects" and has_effects else interp.position_map(vector, kind)
    name = printable(without_folders(vector.fingerprint.name))
    drawing = values, "", f"{_KINDS[kind]} at {site.upper()}, in {name}"
    with atomic_write(options.out) as scratch:
        if form == "html":
            interp.explore_map(*drawing, circuit=circuit).write_html(scratch)
        else:
            interp.plot_map(*drawing, circuit=circuit).savefig(scratch, format=form, dpi=130)
    print(printable(options.out))


def configure_audit(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("vector", help=_SOURCE)
    add("--out", metavar="FILE", type=Path, required=True, help="the page, as .html")
    add("--limit", metavar="N", type=int, help="use a seeded sample of N test rows")
    add("--others", action="extend", nargs="+", metavar="TASK", help="default: the demo tasks")
    add("--refits", metavar="N", type=int, help="more fits, for stability (default: 1 if it can)")
    add("--metric", default="log-prob", help="what the verdicts rest on (default: log-prob)")
    add("--seed", metavar="N", type=int, default=0)
    flags.add_model(parser, for_vector=True, adjusts=False)
    flags.add_task(parser)


def run_audit(options: Namespace) -> None:
    """Test a vector on a task, and write one page of what is and isn't shown."""
    _check_page(options, options.vector, *(options.others or ()))
    vector, task = flags.vector_or_map(options.vector), flags.task_from(options)
    others = options.others and [
        dv.load_task(name, data_dir=options.data_dir) for name in options.others
    ]
    found = interp.audit(
        flags.model_from(options, vector.fingerprint),
        vector,
        task,
        others=others,
        on_step=lambda name: print(f"Running {name}", file=sys.stderr),
        **{key: vars(options)[key] for key in ("limit", "refits", "seed", "metric")},
    )
    print(found)  # Before the page, so that a failed write doesn't lose the findings.
    found.save(options.out)
    print(printable(options.out))


def _check_page(options: Namespace, *inputs: str | None) -> None:
    """No input that is found in a folder ends with .html, but a link with that name may be one."""
    if options.out.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--out {options.out} must end with .html.")
    check_writable(options.out)
    check_distinct(options.out, options.task, *inputs)
    target = options.out.expanduser().resolve()
    if target.exists() and target.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--out {options.out} is a link to {target}, which it would overwrite.")
