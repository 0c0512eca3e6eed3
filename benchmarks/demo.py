"""``make demo``: a vector beside ICL, and the heads that decide the same task, with their page."""

import argparse
import textwrap
from pathlib import Path

import transformers

import dyvec_tl as dv
import interp


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.demo", description=__doc__)
    parser.add_argument("--model", default="gpt2")
    name, folder = parser.parse_args().model, Path("runs")
    folder.mkdir(exist_ok=True)
    transformers.logging.disable_progress_bar()
    model, task = dv.load_model(name), dv.load_task("demo-past-tense")

    print(f"Fitting a vector for {name} from 8 model-written examples of the past tense...\n")
    with dv.show_progress():
        vector = dv.fit(model, task.sample(8))
    vector.save(saved := folder / "past-tense.safetensors")
    print(dv.compare(model, vector, task, against=["zero-shot", "icl"]))

    print("\nFinding the heads that decide this task...\n")
    with dv.show_progress():
        found = interp.circuit(model, task)
    found.save(page := folder / "circuit.html")
    print(textwrap.fill(found.finding, 100))
    print(f"\nThe vector is {saved}. Open {page} to see where each head looks.")


if __name__ == "__main__":
    main()
