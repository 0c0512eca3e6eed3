"""Fit a vector on a few of a task's training rows."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from dyvec_tl.cli import flags
from dyvec_tl.cli.terminal import print_table
from dyvec_tl.progress import show_progress
from dyvec_tl.prompts import Template


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="FILE", required=True, help="where to save the vector")
    add("--shots", metavar="N", type=int, default=8, help="how many examples (default: 8)")
    add("--seed", metavar="N", type=int, default=0, help="draws the shots and drives the search")
    add("--map", metavar="MAP", help="use a shared map with no search, or with --search refine it")
    add("--train", metavar="N", type=flags.positive, help="search on N more training rows too")
    add("--unlabelled", metavar="FILE", help="search on its lines too, as ICL answers them")
    flags.add_settings(parser)
    flags.add_model(parser, for_vector=False)
    flags.add_template(parser)
    flags.add_task(parser)
    flags.add_store(parser)


def execute(options: Namespace) -> None:
    flags.check_output(options.out, options, [options.task], options.map, options.unlabelled)
    settings, template = flags.settings_from(options), flags.template_from(options)
    task = flags.task_from(options)
    shots = task.sample(options.shots, options.seed)
    if options.train:
        others = task.besides(shots)
        if not 2 <= options.train <= len(others.train):
            raise ValueError(
                f"--train takes from 2 to {len(others.train)} rows, which is all that the task "
                "has besides its shots."
            )
        settings["train"] = others.sample(options.train, options.seed)
    if options.unlabelled:
        lines = flags.read_lines(Path(options.unlabelled), options.encoding, "--unlabelled")
        settings["unlabelled"] = [line for line in lines if line]
    if options.map and settings and not {"search", "recipe"} & settings.keys():
        raise ValueError(
            f"--map alone runs no search, so it can't use {min(settings)}. Add --search."
        )

    from dyvec_tl.fitting.fit import fit
    from dyvec_tl.methods.shared_map import load_map
    from dyvec_tl.search.config import FitConfig

    start = load_map(options.map) if options.map else None
    FitConfig.resolve(None, shots, start=start, **settings)  # A mistake is refused before loading.
    model = flags.model_from(options, start and start.fingerprint)
    common = {"template": None if template == Template() else template, "store": options.store}
    with show_progress():
        if start is not None and not settings:
            vector = start.vector(model, shots, **common)
            vector = replace(vector, origin=replace(vector.origin, seed=options.seed))
        else:
            vector = fit(model, shots, seed=options.seed, start=start, **settings, **common)
    vector.save(options.out)
    title = f"Fitted in {vector.fit_seconds:.0f} s: {options.out}"
    print_table(vector.summary().items(), title=title)
