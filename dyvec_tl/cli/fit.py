"""Fit a vector on a few of a task's training rows."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from dyvec_tl.cli import flags
from dyvec_tl.cli.terminal import print_table
from dyvec_tl.progress import show_progress


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="FILE", required=True, help="where to save the vector")
    add("--shots", metavar="N", type=int, default=8, help="how many examples (default: 8)")
    add("--seed", metavar="N", type=int, default=0, help="draws the shots and drives the search")
    add("--train", metavar="N", type=flags.positive, help="search on N more training rows too")
    add("--unlabelled", metavar="FILE", help="search on its lines too, as ICL answers them")
    flags.add_settings(parser)
    flags.add_model(parser, for_vector=False)
    flags.add_template(parser)
    flags.add_task(parser)
    flags.add_store(parser)


def execute(options: Namespace) -> None:
    flags.check_output(options.out, options, [options.task], options.unlabelled)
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

    from dyvec_tl.fitting.fit import fit
    from dyvec_tl.search.config import FitConfig

    FitConfig.resolve(None, shots, **settings)  # A mistake is refused before the model loads.
    model = flags.model_from(options)
    with show_progress():
        vector = fit(
            model, shots, seed=options.seed, template=template, store=options.store, **settings
        )
    vector.save(options.out)
    title = f"Fitted in {vector.fit_seconds:.0f} s: {options.out}"
    print_table(vector.summary().items(), title=title)
