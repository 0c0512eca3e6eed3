"""A circuit as one HTML page, with its data and its script inside it."""

import math
from importlib.resources import files
from pathlib import PurePath
from typing import Any

import jinja2
import pandas as pd

from interp.circuits.reading import PLACES, Prompt
from interp.circuits.search import DIRECTIONS

_MOST_WEIGHTS = 100_000  # Over all heads and rows. Each takes about 8 bytes, so the page is small.


def render(circuit: Any) -> str:
    """The page of a ``Circuit``."""
    folder, (prompts, shares) = files("interp.circuits"), circuit._reading
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    table = circuit.table.sort_values(["layer", "head"])
    kept = max(1, _MOST_WEIGHTS // (len(table) * len(prompts)))
    data = {
        "width": circuit.mask.shape[1],
        "scores": table["score"].fillna(0).round(4).tolist(),
        "chosen": table["chosen"].astype(int).tolist(),
        "places": PLACES,
        "rows": [_row(prompt, kept) for prompt in prompts],
        "shares": (100 * shares).round().int().flatten(1, 2).tolist(),
    }
    return environment.from_string((folder / "page.html.jinja").read_text("utf-8")).render(
        circuit=circuit,
        task=PurePath(circuit.task).name,
        model=PurePath(circuit.fingerprint.name).name,
        directions=DIRECTIONS,
        curve=_placed(circuit.curve),
        kept=kept if kept < max(len(prompt.pieces) for prompt in prompts) else None,
        data=data,
        script=(folder / "page.js").read_text("utf-8"),
    )


def _row(prompt: Prompt, kept: int) -> dict[str, Any]:
    """Each head keeps its largest weights, as a piece's number and then thousandths."""
    top = prompt.attention.flatten(0, 1).topk(min(kept, len(prompt.pieces)))
    heads = zip(top.indices.tolist(), (1000 * top.values).round().int().tolist(), strict=True)
    weights = [[n for pair in zip(*head, strict=True) if pair[1] for n in pair] for head in heads]
    return {
        "answer": prompt.row.output,
        "prediction": prompt.prediction,
        "isRight": prompt.is_right,
        "pieces": prompt.pieces,
        "effects": [round(effect, 2) for effect in prompt.effects],
        "weights": weights,
    }


def _placed(curve: pd.DataFrame) -> list[dict[str, Any]]:
    """Each size with its place from 0 to 1 on a log scale, and whether its label has room."""
    points, last = [], math.inf
    for point in reversed(curve.to_dict("records")):
        place = math.log1p(point["size"]) / math.log1p(curve["size"].max())
        last = place if last - place > 0.06 else last
        points.append(point | {"place": place, "is_named": last == place})
    return points
