"""A circuit's evidence in plain words, for the terminal and for the page."""

import math
from typing import Any

import pandas as pd

from interp.circuits.trial import DIRECTIONS

_MAIN_ARMS = ("ICL", "chosen heads", "next heads", "other heads", "no heads")


def arm_names(circuit: Any) -> dict[str, str]:
    """What each arm is, for someone who hasn't read the docs."""
    size = int(circuit.table["tested"].sum())
    counts = size, min(size, len(circuit.table) - size)
    heads, others = ("1 head" if count == 1 else f"{count} heads" for count in counts)
    return {
        "ICL": "All heads (the whole prompt)",
        "chosen heads": f"The {heads} {'of the circuit' if circuit.heads else 'tested'}",
        "next heads": f"The next best {others}",
        "other heads": f"{others} at random",
        "no heads": "None (the other prompt)",
        "zero-shot": "None (no demonstrations)",
        "input tokens only": "The circuit, on input tokens only",
        "answer tokens only": "The circuit, on answer tokens only",
        "format tokens only": "The circuit, on format tokens only",
        "all components": "Every head and MLP writes",
        "chosen writers": "The best writers",
        "other components": "As many others, at random",
        "writers, read by the chosen heads": "The writers, read by the circuit only",
        "writers, read by the other heads": "The writers, read by all other heads",
    }


def main_arms(circuit: Any) -> list[str]:
    """Those that the finding rests on. Zero-shot matters only if it stopped the search."""
    wanted = [*_MAIN_ARMS, *([] if circuit.table["tested"].any() else ["zero-shot"])]
    return [arm for arm in wanted if arm in set(circuit.evidence["arm"])]


def measures(circuit: Any) -> dict[str, list[str]]:
    """What was measured on each side. With no heads tested, the gap's shares are only 0 and 1."""
    has_gap = circuit.table["tested"].any()
    found = {
        side: ["accuracy"] * bool(circuit.evidence[f"{side}_accuracy"].notna().any())
        + ["recovered"] * bool(has_gap)
        for side in DIRECTIONS
    }
    return {side: own for side, own in found.items() if own}


def as_text(circuit: Any) -> str:
    """The main arms, with a column for each measure that was taken."""
    arms, names = circuit.evidence.set_index("arm"), arm_names(circuit)
    arms = arms.loc[main_arms(circuit)]
    table = {"Heads that read the prompt": [names[arm] for arm in arms.index]}
    for side, own in measures(circuit).items():
        for measure in own:
            heading = {"accuracy": "right", "recovered": "gap closed"}[measure]
            table[f"{side.capitalize()}: {heading}"] = list(map(percent, arms[f"{side}_{measure}"]))
    if len(table) == 1:
        return ""
    table["Test rows"] = arms["rows"].tolist()
    frame = pd.DataFrame(table).set_index("Heads that read the prompt")
    return frame.rename_axis(index=None, columns=frame.index.name).to_string()


def percent(share: float) -> str:
    return "" if math.isnan(share) else f"{round(100 * share)}%"
