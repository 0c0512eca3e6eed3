"""Fit a vector on a few of a task's training rows."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

from dyvec_tl.cli import options as shared
from dyvec_tl.files import check_writable
from dyvec_tl.progress import show_progress
from dyvec_tl.terminal import print_table


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="FILE", required=True, help="where to save the vector")
    add("--shots", metavar="N", type=int, default=8, help="how many examples (default: 8)")
    add("--seed", metavar="N", type=int, default=0, help="draws the shots and drives the search")
    add = parser.add_argument_group("the search").add_argument
    add("--site", choices=("sar", "aha"), default="sar", help="attention's output, or its heads")
    add("--segments", metavar="S", type=_segments, help="a divisor of the site's width, or auto")
    add("--search", choices=("reinforce", "paper", "gradient", "soft"), default="reinforce")
    add("--steps", metavar="N", type=shared.positive, help="default: the search's own")
    add("--strategy", metavar="ALPHA,BETA", type=_strategy, action="append", help="repeatable")
    add("--objective", choices=("ce", "centred", "kl", "kl+ce"), help="what the search minimises")
    add("--selection", choices=("loss", "held-out", "cv"), help="how to pick among the strategies")
    add("--budget", metavar="N", type=shared.positive, help="inject at most this many positions")
    add("--steer", choices=("prompt", "all"), default="prompt", help="all: new tokens too")
    shared.add_model(parser, for_vector=False)
    shared.add_template(parser)
    shared.add_task(parser)
    shared.add_store(parser)


def execute(options: Namespace) -> None:
    check_writable(options.out)
    template = shared.template_from(options)
    shots = shared.task_from(options).sample(options.shots, options.seed)

    from dyvec_tl.fitting import fit
    from dyvec_tl.search import by_name
    from dyvec_tl.vector.display import summary

    changes = {"steps": options.steps} if options.steps else {}
    model = shared.model_from(options)
    with show_progress():
        vector = fit(
            model,
            shots,
            site=options.site,
            segments=options.segments,
            search=by_name(options.search, classification=bool(shots.labels), **changes),
            strategies=options.strategy,
            objective=options.objective,
            selection=options.selection,
            budget=options.budget,
            steer=options.steer,
            template=template,
            seed=options.seed,
            store=options.store,
        )
    vector.save(options.out)
    print_table(
        summary(vector).items(), title=f"Fitted in {vector.fit_seconds:.0f} s: {options.out}"
    )


def _segments(text: str) -> int | str:
    try:
        return text if text == "auto" else int(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} must be a whole number, or auto") from None


def _strategy(text: str) -> tuple[float, float]:
    try:
        alpha, beta = map(float, text.split(","))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} must be two numbers, as in 0,1") from None
    return alpha, beta
