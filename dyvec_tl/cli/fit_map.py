"""Learn one map on several tasks, so that a new task needs no search."""

from argparse import ArgumentParser, Namespace

from dyvec_tl.cli import flags
from dyvec_tl.cli.terminal import print_table
from dyvec_tl.progress import show_progress

_COUNTS = {
    "shots": "in each draw (default: 8)",
    "draws": "of shots, for each task (default: 3)",
    "rows": "of each task, to train on (default: 24)",
    "folds": "for the accuracy on tasks left out; 0 skips it (default: 3)",
    "seed": "draws the shots and rows, and drives the search (default: 0)",
}


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="FILE", required=True, help="where to save the map")
    for name, meaning in _COUNTS.items():
        add(f"--{name}", metavar="N", type=int, help=meaning)
    add("--sparsity", metavar="X", type=float, help="the weight of the mean gate in the loss")
    add("--kind", choices=("vector", "readers"), help="readers: the heads that read demonstrations")
    add("--rest", choices=("hidden", "mean"), help="what the other heads get (default: hidden)")
    flags.add_settings(
        parser,
        ("site", "segments", "search", "steps", "budget", "answer_latents"),
        site="where in a block to inject (default: aha)",
        segments="a divisor of the site's width (default: one for each head)",
        search="any but paper (default: soft)",
        budget="how many positions to keep, or what fraction of them (default: 0.1)",
    )
    flags.add_model(parser, for_vector=False)
    flags.add_template(parser)
    flags.add_task(parser, several=True)
    flags.add_store(parser)


def execute(options: Namespace) -> None:
    flags.check_output(options.out, options, options.task)
    template = flags.template_from(options)
    tasks = [flags.task_from(options, name) for name in options.task]
    given = {name: getattr(options, name) for name in (*_COUNTS, "sparsity", "kind", "rest")}
    settings = flags.settings_from(options) | {k: v for k, v in given.items() if v is not None}

    from dyvec_tl.fitting.maps import check_tasks, fit_map

    check_tasks(tasks)
    model = flags.model_from(options)
    with show_progress():
        found = fit_map(model, tasks, template=template, store=options.store, **settings)
    found.save(options.out)
    print_table(
        found.summary().items(), title=f"Fitted in {found.fit_seconds:.0f} s: {options.out}"
    )
    if found.held_out:
        rows = [
            (t.task, t.rows, f"{t.accuracy:.0%}", f"{t.icl_accuracy:.0%}") for t in found.held_out
        ]
        print_table(rows, ("task", "rows", "the map", "ICL"), "Under a map fitted without the task")
