"""``make demo``: three tasks and three methods, each beside ICL, and one picture."""

import argparse
import warnings
from pathlib import Path

import transformers

import dyvec_tl as dv
import interp
from dyvec_tl.cli.terminal import print_table


def percent(value: float, interval: tuple[float, float], sign: str = "") -> str:
    return "{} [{}, {}]".format(*(f"{100 * number:{sign}.0f}" for number in (value, *interval)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.demo", description=__doc__)
    parser.add_argument("--model", default="gpt2", help="one that maps ship for")
    name, folder = parser.parse_args().model, Path("runs")
    folder.mkdir(exist_ok=True)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore", dv.CollapseWarning)  # The last lines say it instead.
    model, readers = dv.load_model(name), dv.load_map(name, kind="readers")
    shown = [
        ("demo-past-tense", "a fitted vector", lambda s: dv.fit(model, s, recipe="best")),
        ("demo-topics", "a fitted vector", lambda s: dv.fit(model, s, recipe="best")),
        ("demo-gerund", "a shared map's vector", lambda s: dv.load_map(name).vector(model, s)),
        ("demo-gerund", "a fifth of the heads reading", lambda s: readers.masked_icl(model, s)),
    ]
    table, remarks = [], []
    for task_name, method_name, make in shown:
        print(f"Running {method_name} on {task_name}...", flush=True)
        task = dv.load_task(task_name)
        method = make(shots := task.sample(8))
        if isinstance(method, dv.Intervention):
            method.save(folder / f"{task_name}.safetensors")
        against = ["zero-shot", "icl", *["calibrated-icl"] * bool(task.labels)]
        found = dv.compare(model, method, task, against)
        own, icl, gap = found["dyvec"], found["icl"], found["dyvec"].minus(found["icl"])
        numbers = [f"{100 * result.accuracy:.0f}" for result in (own, found["zero-shot"], icl)]
        table.append([task_name, method_name, *numbers, percent(gap.value, gap.interval, "+")])
        if task.labels:
            label = max(task.labels, key=icl.predictions.count)
            remarks.append(
                f"On {task_name}, ICL answers {label!r} for {icl.predictions.count(label)} of "
                f"{icl.n} rows, though {sum(row.output == label for row in icl.rows)} have that "
                f"label. Without that bias, calibrated ICL scores "
                f"{found['calibrated-icl'].accuracy:.0%}, which is the fairer rival."
            )
    print("Drawing accuracy against the number of reading heads...\n", flush=True)
    curve = interp.decompose(model, readers, shots, task.test[:40])
    interp.plot_decomposition(curve).savefig(picture := folder / "decomposition.png", dpi=130)
    header = ["task", "method", "accuracy", "zero-shot", "ICL", "minus ICL [95%]"]
    print_table(table, header, f"{name}, 8 shots, per cent of 100 model-written test rows")
    print(*remarks, f"The picture is {picture}.", sep="\n")


if __name__ == "__main__":
    main()
