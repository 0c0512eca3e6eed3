"""Show what a vector holds."""

from argparse import ArgumentParser, Namespace

from dyvec_tl.terminal import print_json, print_table

_SHADES = "·░▒▓█"
_MAX_COLUMNS = 64


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("vector", help="a vector's file or hub id")
    parser.add_argument("--json", action="store_true", help="print its settings and mask as JSON")


def execute(options: Namespace) -> None:
    from dyvec_tl.vector import display, file, load_vector

    vector = load_vector(options.vector)
    if options.json:
        settings = file.describe(vars(vector)).model_dump(mode="json")
        basics = {"format_version": file.FORMAT_VERSION, "model": vector.fingerprint.name}
        print_json(basics | {"segments": vector.segments, "mask": vector.mask.tolist()} | settings)
        return
    template = repr(vector.template.format) + (" as a chat" if vector.template.chat else "")
    print_table([*display.summary(vector).items(), ("template", template)])
    print_table(vector.shots, ("shot", "answer"))
    rows = []
    for layer, gates in enumerate(vector.mask):
        columns = gates.tensor_split(min(len(gates), _MAX_COLUMNS))
        shades = "".join(_SHADES[round(4 * float(column.mean()))] for column in columns)
        rows.append((layer, shades, f"{gates.sum():.3g}"))
    print_table(rows, ("layer", "segments", "total"))
