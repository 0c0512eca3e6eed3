"""``make demo``: a vector, the map of its effects, and the circuit that those effects fall on."""

import argparse
import multiprocessing
import textwrap
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

import dyvec_tl as dv
import interp

_TASK, _DRAWS, _ROWS, _CIRCUIT_ROWS = "demo-past-tense", 3, 30, 16
_FOLDER = Path("runs")
_VECTOR = _FOLDER / "past-tense.safetensors"


def load(name: str) -> tuple[object, dv.Task]:
    """The vectors and the circuit run side by side, so each takes half of the cores."""
    import torch
    import transformers

    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    transformers.logging.disable_progress_bar()
    return dv.load_model(name), dv.load_task(_TASK)


def fit_vectors(name: str) -> str:
    """Save the first draw's vector, and describe how all the draws do."""
    model, task = load(name)
    vectors = [dv.fit(model, task.sample(8, seed), site="aha", seed=seed) for seed in range(_DRAWS)]
    vectors[0].save(_VECTOR)
    results = [dv.compare(model, vector, task.test[:_ROWS], against=["icl"]) for vector in vectors]
    lines = [str(results[0]), "", "Both depend on which shots were drawn. Over three draws:"]
    for method, label in {"dyvec": "the vector", "icl": "ICL"}.items():
        each = [result[method].accuracy for result in results]
        lines.append(f"  {label:<11}{fmean(each):.0%}  ({', '.join(f'{x:.0%}' for x in each)})")
    return "\n".join(lines)


def draw(vector: dv.Intervention, found: interp.Circuit, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.9), layout="constrained")
    left, right = figure.subplots(1, 2)
    interp.plot_map(vector, title="The vector's effects", circuit=found, ax=left)
    interp.plot_circuit(found, ax=right)
    right.set_title("The circuit's scores, found with no vector", fontsize="medium")
    figure.savefig(path, dpi=110)


def say(text: str) -> None:
    print(f"\n{textwrap.fill(text, 100)}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.demo", description=__doc__)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--picture", type=Path, default=_FOLDER / "effects.png")
    options, page = parser.parse_args(), _FOLDER / "circuit.html"
    _FOLDER.mkdir(exist_ok=True)
    say(f"Fitting vectors for the past tense on {options.model}, and finding its circuit...")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        fitting = pool.submit(fit_vectors, options.model)
        model, task = load(options.model)
        with dv.show_progress():
            found = interp.circuit(model, task, writers=True, limit=_CIRCUIT_ROWS)
        say("1. A vector from 8 model-written examples does the task with no demonstrations.")
        print(fitting.result())

    say("2. The circuit is found with no vector, and is tested with yet another draw of shots.")
    print(found)
    found.save(page)
    if found.heads:
        from interp.analyses.positions import effects_of

        vector = dv.load_vector(_VECTOR)
        effects = effects_of(vector).flatten()
        largest = [
            divmod(n, found.mask.shape[1]) for n in effects.topk(len(found.heads)).indices.tolist()
        ]
        shared = sum(bool(found.mask[head]) for head in largest)
        say(f"3. Of the vector's {len(largest)} strongest heads, {shared} are in the circuit.")
        draw(vector, found, options.picture)
        print(f"{options.picture} sets the vector's effects beside the circuit.")
    print(f"{page} shows the whole mechanism, and the vector is {_VECTOR}.")


if __name__ == "__main__":
    main()
