"""Show what a vector or a shared map holds."""

from argparse import ArgumentParser, Namespace
from typing import Any

from safetensors import safe_open

from dyvec_tl.cli.terminal import print_json, print_table

_SHADES = "·░▒▓█"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("vector", help="a vector's file or hub id, or a shared map's file")
    parser.add_argument(
        "--json", action="store_true", help="print its settings, mask and effects as JSON"
    )


def execute(options: Namespace) -> None:
    from dyvec_tl.methods import container, dyvec, hub

    try:
        vector = dyvec.load_vector(options.vector)
    except container.OtherKindError:
        _show_map(options)
        return
    if options.json:
        with safe_open(hub.locate(options.vector, hub.VECTOR_FILE, None), "pt") as file:
            print_json(
                {"format_version": int(file.metadata()["format_version"])} | _as_data(vector)
            )
        return
    template = repr(vector.template.format) + (" as a chat" if vector.template.chat else "")
    print_table([*vector.summary().items(), ("template", template)])
    if vector.shots:
        print_table(vector.shots, ("shot", "answer"))
    if queries := getattr(vector, "search", {}).get("held_out", {}).get("queries"):
        title = "Held-out queries, which the model wrote"
        print_table([list(row.values()) for row in queries], ("query", "ICL", "the vector"), title)
    for edit in vector.edits:
        _draw(edit.mask, vector.effects, edit.site, vector.fingerprint)


def _show_map(options: Namespace) -> None:
    from dyvec_tl.methods.shared_map import describe, load_map

    shared = load_map(options.vector)
    if options.json:
        print_json(describe(shared) | {"mask": shared.mask.tolist()})
        return
    print_table(shared.summary().items())
    _draw(shared.mask, None, shared.site, shared.fingerprint)


def _as_data(vector: Any) -> dict[str, Any]:
    """The file's settings, with each edit's mask, and the effects."""
    from dyvec_tl.methods.vector_file import describe

    data = describe(vector).model_dump(mode="json")
    for described, edit in zip(data["edits"], vector.edits, strict=True):
        described |= {"segments": edit.mask.shape[1], "mask": edit.mask.tolist()}
    return data | {"effects": None if vector.effects is None else vector.effects.tolist()}


def _draw(mask: Any, effects: Any, site: Any, model: Any) -> None:
    from dyvec_tl.methods.display import Picture

    picture = Picture.of(mask, effects, site, model)
    levels = (4 * picture.shades).round().int().tolist()
    lines = ["".join(_SHADES[level] if level >= 0 else "-" for level in row) for row in levels]
    rows = [(n, line, f"{picture.totals[n]:.3g}") for n, line in enumerate(lines)]
    legend = f"{_SHADES[-1]} is {picture.scale}"
    legend += ", and - raises the loss" if "-" in "".join(lines) else ""
    print_table(rows, ("layer", "map", "total"), f"{picture.caption}. {legend}.")
