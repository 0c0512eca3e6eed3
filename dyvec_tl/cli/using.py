"""The commands that run a vector: ``eval`` and ``predict``."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

import dyvec_tl as dv
from dyvec_tl.cli import flags
from dyvec_tl.cli.terminal import print_json, print_table, printable


def configure_evaluate(parser: ArgumentParser) -> None:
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


def run_evaluate(options: Namespace) -> None:
    """Score a vector on a task's test rows, beside baselines."""
    from dyvec_tl.baselines.compare import check_predictions_path, named_methods
    from dyvec_tl.evaluation.rows import fair_test
    from dyvec_tl.evaluation.scores import named_scores

    names, vector = named_methods(options.against), dv.load_vector(options.vector)
    if options.predictions:
        check_predictions_path(options.predictions)
        flags.check_output(options.predictions, options, [options.task], options.vector)
    task = flags.task_from(options)
    if options.instruction:
        task, names["instruction"] = replace(task, instruction=options.instruction), "instruction"
    named_scores(options.score)
    task = fair_test(task, [vector], options.limit)
    model, vector = flags.model_for(vector, options)
    with dv.show_progress():
        comparison = dv.compare(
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


def _print(comparison: "dv.Comparison", show: int | None) -> None:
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


def configure_predict(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("vector", help="a vector's file or hub id")
    add("text", nargs="*", default=[], help="the inputs")
    add("--file", type=Path, help="a text file with an input on each line")
    add("--encoding", default="utf-8", help="the file's encoding (default: utf-8)")
    add("--json", action="store_true", help="print each input with its prediction")
    flags.add_model(parser, for_vector=True)


def run_predict(options: Namespace) -> None:
    """Answer inputs with a vector, one answer a line."""
    if bool(options.text) == bool(options.file):
        raise ValueError("Give the inputs either as arguments or in a --file.")
    inputs = options.text or flags.read_lines(options.file, options.encoding)
    model, vector = flags.model_for(dv.load_vector(options.vector), options)
    with dv.show_progress():
        answers = iter(vector.predict(model, [text for text in inputs if text or options.text]))
    # A file's blank line gets a blank one, so that the answers line up with it.
    predictions = [next(answers) if text or options.text else "" for text in inputs]
    if options.json:
        pairs = zip(inputs, predictions, strict=True)
        print_json([{"input": text, "prediction": answer} for text, answer in pairs])
    else:
        print(*map(printable, predictions), sep="\n")
