"""Make a steering vector from pairs of contrasting completions."""

from argparse import ArgumentParser, Namespace

from dyvec_tl.cli import flags
from dyvec_tl.cli.terminal import print_table
from dyvec_tl.progress import show_progress
from dyvec_tl.tasks.examples import as_triples


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="FILE", required=True, help="where to save the vector")
    add("--layers", metavar="N", type=int, nargs="+", help="default: the middle block")
    flags.add_model(parser, for_vector=False)
    flags.add_template(parser)
    flags.add_task(parser)
    flags.add_store(parser)


def execute(options: Namespace) -> None:
    flags.check_output(options.out, options, [options.task])
    template, pairs = flags.template_from(options), as_triples(flags.task_from(options).train)

    from dyvec_tl.methods.by_hand import contrast

    model = flags.model_from(options)
    with show_progress():
        vector = contrast(model, pairs, options.layers, template=template, store=options.store)
    vector.save(options.out)
    print_table(vector.summary().items(), title=f"From the training pairs: {options.out}")
