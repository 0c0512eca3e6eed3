"""Show how a task is read."""

from argparse import ArgumentParser, Namespace
from collections import Counter

from dyvec_tl.cli.flags import add_task, add_template, task_from, template_from
from dyvec_tl.cli.terminal import print_json, print_table, printable
from dyvec_tl.tasks.sources import DEMO_TASKS


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the training and test rows")
    add_task(parser)
    add_template(parser)


def execute(options: Namespace) -> None:
    template, task = template_from(options), task_from(options)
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
