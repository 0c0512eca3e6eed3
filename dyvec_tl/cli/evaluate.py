"""Score a vector on a task's test rows, beside baselines."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from typing import TYPE_CHECKING

from dyvec_tl.cli import flags
from dyvec_tl.cli.terminal import print_json, print_table, printable
from dyvec_tl.progress import show_progress

if TYPE_CHECKING:
    from dyvec_tl.baselines.compare import Comparison


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("vector", help="a vector's file or hub id")
    add(
        "--against",
        metavar="NAMES",
        default="",
        help="all, or some of: zero-shot, icl, calibrated-icl, tv, tv-eqr, "
        "fv, mtv, lora, probe, random-mask, majority, free, instruction",
    )
    add("--instruction", metavar="TEXT", help="the task in words, for --against instruction")
    add("--score", metavar="NAME", help="also token-f1, json, log-prob, logit-difference or kl")
    add("--limit", metavar="N", type=flags.positive, help="score a seeded sample of N test rows")
    add("--oracle", action="store_true", help="also give TV and FV at the test rows' best layer")
    add("--show", metavar="N", type=flags.positive, help="print the first N rows' predictions")
    add("--predictions", metavar="FILE", help="save every prediction, as .csv or .jsonl")
    add("--json", action="store_true", help="print the results as JSON")
    flags.add_model(parser, for_vector=True)
    flags.add_task(parser)
    flags.add_store(parser)


def execute(options: Namespace) -> None:
    from dyvec_tl.baselines.compare import check_predictions_path, compare, named_methods
    from dyvec_tl.evaluation.rows import fair_test
    from dyvec_tl.evaluation.scores import named_scores
    from dyvec_tl.methods.dyvec import load_vector

    names, vector = named_methods(options.against), load_vector(options.vector)
    if options.predictions:
        check_predictions_path(options.predictions)
        flags.check_output(options.predictions, options, [options.task], options.vector)
    task = flags.task_from(options)
    if options.instruction:
        task, names = (
            replace(task, instruction=options.instruction),
            names | {"instruction": "instruction"},
        )
    named_scores(options.score)
    task = fair_test(task, [vector], options.limit)
    model, vector = flags.model_for(vector, options)
    with show_progress():
        comparison = compare(
            model,
            vector,
            task,
            names,
            score=options.score,
            oracle=options.oracle,
            store=options.store,
        )
    if options.json:
        print_json(comparison.to_dict())
    else:
        _print(comparison, options.show)
    if options.predictions:
        comparison.save_predictions(options.predictions)


def _print(comparison: "Comparison", show: int | None) -> None:
    scores, costs = comparison.tables()
    title = f"Per cent, on {comparison['dyvec'].n} rows"
    print_table(scores.itertuples(), ["method", *scores], title)
    print_table(costs.itertuples(), ["method", *costs], "Cost")
    if (table := comparison["dyvec"].confusion) is not None:
        print_table(table.itertuples(), ["true", *table], "What dyvec answered")
    if show:
        first = comparison.predictions().head(show)
        print_table(first.itertuples(index=False), list(first), "Predictions")
    for note in comparison.notes():
        print(printable(note))
