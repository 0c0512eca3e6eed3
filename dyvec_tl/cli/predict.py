"""Answer inputs with a vector, one answer a line."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from dyvec_tl.cli import flags
from dyvec_tl.cli.terminal import print_json, printable
from dyvec_tl.progress import show_progress


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("vector", help="a vector's file or hub id")
    add("text", nargs="*", default=[], help="the inputs")
    add("--file", type=Path, help="a text file with an input on each line")
    add("--encoding", default="utf-8", help="the file's encoding (default: utf-8)")
    add("--json", action="store_true", help="print each input with its prediction")
    flags.add_model(parser, for_vector=True)


def execute(options: Namespace) -> None:
    if bool(options.text) == bool(options.file):
        raise ValueError("Give the inputs either as arguments or in a --file.")
    inputs = options.text or flags.read_lines(options.file, options.encoding)

    from dyvec_tl.methods.dyvec import load_vector

    model, vector = flags.model_for(load_vector(options.vector), options)
    with show_progress():
        answers = iter(vector.predict(model, [text for text in inputs if text or options.text]))
    # A file's blank line gets a blank one, so that the answers line up with it.
    predictions = [next(answers) if text or options.text else "" for text in inputs]
    if options.json:
        pairs = zip(inputs, predictions, strict=True)
        print_json([{"input": text, "prediction": answer} for text, answer in pairs])
    else:
        print(*map(printable, predictions), sep="\n")
