"""The commands that make a vector: ``fit`` and ``contrast``."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import dyvec_tl as dv
from dyvec_tl.cli import flags
from dyvec_tl.cli.terminal import print_table
from dyvec_tl.tasks.examples import as_triples


def configure_fit(parser: ArgumentParser) -> None:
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


def run_fit(options: Namespace) -> None:
    """Fit a vector on a few of a task's training rows."""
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

    dv.FitConfig.resolve(None, shots, **settings)  # A mistake is refused before the model loads.
    model = flags.model_from(options)
    with dv.show_progress():
        vector = dv.fit(
            model, shots, seed=options.seed, template=template, store=options.store, **settings
        )
    vector.save(options.out)
    title = f"Fitted in {vector.fit_seconds:.0f} s: {options.out}"
    print_table(vector.summary().items(), title=title)


def configure_contrast(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="FILE", required=True, help="where to save the vector")
    add("--layers", metavar="N", type=int, nargs="+", help="default: the middle block")
    flags.add_model(parser, for_vector=False)
    flags.add_template(parser)
    flags.add_task(parser)
    flags.add_store(parser)


def run_contrast(options: Namespace) -> None:
    """Make a steering vector from pairs of contrasting completions."""
    flags.check_output(options.out, options, [options.task])
    template, pairs = flags.template_from(options), as_triples(flags.task_from(options).train)
    model = flags.model_from(options)
    with dv.show_progress():
        vector = dv.contrast(model, pairs, options.layers, template=template, store=options.store)
    vector.save(options.out)
    print_table(vector.summary().items(), title=f"From the training pairs: {options.out}")
