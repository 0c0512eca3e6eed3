"""The commands that load no model, and show a vector, a task or the store."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from typing import Any

from rich.filesize import decimal
from safetensors import safe_open

import dyvec_tl as dv
from dyvec_tl.cli import flags
from dyvec_tl.cli.terminal import print_json, print_table, printable
from dyvec_tl.tasks.sources import DEMO_TASKS

_SHADES = "·░▒▓█"


def configure_inspect(parser: ArgumentParser) -> None:
    parser.add_argument("vector", help="a vector's file or hub id, or a shared map's file")
    parser.add_argument(
        "--json", action="store_true", help="print its settings, mask and effects as JSON"
    )


def run_inspect(options: Namespace) -> None:
    """Show what a vector or a shared map holds."""
    from dyvec_tl.methods import hub

    if isinstance(vector := flags.vector_or_map(options.vector), dv.SharedMap):
        _show_map(vector, options.json)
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


def _show_map(shared: "dv.SharedMap", as_json: bool) -> None:
    from dyvec_tl.methods.shared_map import describe

    if as_json:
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


def configure_data(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the training and test rows")
    flags.add_task(parser)
    flags.add_template(parser)


def run_data(options: Namespace) -> None:
    """Show how a task is read."""
    template, task = flags.template_from(options), flags.task_from(options)
    if options.json:
        print_json({"train": task.train, "test": task.test})
        return
    kind = "classification" if task.labels else "open answers"
    if options.classification is None:
        kind += f" (inferred; --{'no-' if task.labels else ''}classification overrides it)"
    dropped = "; ".join(f"{count} ({why})" for why, count in task.dropped.items())
    facts = {
        "task": task.name + (" (model-written)" if task.name in DEMO_TASKS else ""),
        "input column": task.columns[0],
        "output column": task.columns[1],
        "rows": f"{len(task.train)} train, {len(task.test)} test",
        "dropped": dropped or "none",
        "kind": kind,
    }
    if shared := len(task.train) - len(task.besides(task.test).train):
        facts["overlap"] = f"{shared} training rows have the input of a test row"
    print_table(facts.items())
    if task.labels:
        train, test = (Counter(row.output for row in rows) for rows in (task.train, task.test))
        counts = [(label, train[label], test[label]) for label in task.labels]
        print_table(counts, ("label", "train", "test"))
    print("A prompt, before the chat markup:" if template.chat else "A prompt:")
    *demonstrations, query = task.train[:3]
    for line in template.render(query.input, demonstrations).split("\n"):
        print("   ", printable(line))


def configure_store(parser: ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="delete its entries")
    parser.add_argument("--store", metavar="DIR", help="this store instead of the default one")


def run_store(options: Namespace) -> None:
    """Show or clear the activation store. DYVEC_STORE moves it, or turns it off."""
    store = dv.ActivationStore(options.store) if options.store else dv.ActivationStore.default()
    if store is None:
        print("The store is off, since DYVEC_STORE=off.")
        return
    if options.clear:
        store.clear()
    size = f"{decimal(store.size())}, of at most {decimal(store.max_bytes)}"
    print_table([("folder", store.path), ("entries", store.count()), ("size", size)])
