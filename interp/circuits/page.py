"""A circuit as one HTML page, with its data and its script inside it."""

import math
from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd

from dyvec_tl.files import without_folders
from interp.circuits import summary
from interp.circuits.reading import PLACES, Prompt
from interp.circuits.trial import DIRECTIONS
from interp.circuits.verdict import heads_read_writers

_MOST_WEIGHTS = 100_000  # Over all heads and rows. Each takes about 8 bytes, so the page is small.
_SHOWN_SHOTS, _SHOWN_WRITERS = 2, 12


def render(circuit: Any) -> str:
    """The page of a ``Circuit``."""
    folder, swap, table = files("interp.circuits"), circuit.swap, circuit.table
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["percent"] = summary.percent
    evidence = {arm["arm"]: arm for arm in circuit.evidence.to_dict("records")}
    prompts = [(swap.template, swap.shots), (swap.masking.template, swap.masking.rival)]
    return environment.from_string((folder / "page.html.jinja").read_text("utf-8")).render(
        circuit=circuit,
        task=without_folders(circuit.task),
        model=without_folders(swap.fingerprint.name) or "your model",
        directions=DIRECTIONS,
        measures=summary.measures(circuit),
        evidence=evidence,
        names=summary.arm_names(circuit),
        main_arms=summary.main_arms(circuit),
        role_arms=[arm for arm in evidence if arm.endswith("tokens only")],
        writer_arms=[arm for arm in evidence if "writers" in arm or "components" in arm],
        prompts=[(template, shots[:_SHOWN_SHOTS], len(shots)) for template, shots in prompts],
        heads=table[table["chosen"]].to_dict("records"),
        writers=_writers(circuit.writers),
        are_read=heads_read_writers(circuit.evidence),
        has_scores=swap.probs is not None,
        curve=_placed(circuit.curve),
        data=_data(circuit) if table["tested"].any() else None,
        script=(folder / "page.js").read_text("utf-8"),
    )


def _writers(table: pd.DataFrame | None) -> dict[str, Any] | None:
    """The strongest writers in the order in which they run, and what the others amount to."""
    if table is None or (chosen := table[table["chosen"]]).empty:
        return None
    shown = chosen[:_SHOWN_WRITERS]
    in_order = sorted(zip(shown["layer"], shown["name"], strict=True))  # "L5H1" precedes "MLP5".
    return {
        "names": [name for _, name in in_order],
        "others": len(chosen) - len(shown),
        "share": shown["score"].sum() / chosen["score"].sum(),
    }


def _data(circuit: Any) -> dict[str, Any]:
    """What the script draws: every head, in the model's order, and where each one looks."""
    table, prompts = circuit.table.sort_values(["layer", "head"]), circuit._prompts
    heads = table[["score", "chosen", "tested", "alone", "without", "writes"]].round(4)
    kept = max(1, _MOST_WEIGHTS // (len(table) * len(prompts)))
    answers = circuit.answers.to_dict("records")
    return {
        "width": circuit.swap.mask.shape[1],
        "first": int(table.index.get_loc(circuit.table["tested"].idxmax())),
        "heads": heads.astype(object).where(heads.notna(), None).to_dict("list"),
        "places": PLACES,
        "rows": [_row(*pair, kept) for pair in zip(prompts, answers, strict=True)],
    }


def _row(prompt: Prompt, answers: dict[str, str], kept: int) -> dict[str, Any]:
    """Each head keeps its largest weights, as a piece's number and then thousandths."""
    top = prompt.attention.flatten(0, 1).topk(min(kept, len(prompt.pieces)))
    heads = zip(top.indices.tolist(), (1000 * top.values).round().int().tolist(), strict=True)
    weights = [[n for pair in zip(*head, strict=True) if pair[1] for n in pair] for head in heads]
    # Rounding the running total makes each head's shares add up.
    totals = (100 * prompt.shares.flatten(0, 1).cumsum(1)).round().int()
    return {
        "answer": answers.get("output"),
        "prediction": answers["task"],
        "pieces": prompt.pieces,
        "effects": [round(effect, 2) for effect in prompt.effects],
        "weights": weights,
        "shares": totals.diff(prepend=0 * totals[:, :1]).tolist(),
    }


def _placed(curve: pd.DataFrame) -> list[dict[str, Any]]:
    """Each size with its place from 0 to 1 on a log scale, and whether its label has room."""
    points, last = [], math.inf
    for point in reversed(curve.to_dict("records")):
        place = math.log1p(point["size"]) / math.log1p(curve["size"].max())
        last = place if last - place > 0.06 else last
        points.append(point | {"place": place, "is_named": last == place})
    return points[::-1]
