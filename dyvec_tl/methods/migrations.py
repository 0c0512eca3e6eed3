"""From the files of vectors and maps in each earlier format version to today's.

Each step changes a file's settings and tensors in place, from one version to the next.
``docs/formats.md`` says what each version holds.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

Fields = dict[str, Any]
Tensors = dict[str, Tensor]
Migration = Callable[[Fields, Tensors], None]


def _vector_1(fields: Fields, tensors: Tensors) -> None:
    """There was one edit, whose settings and the fit's stood beside the others."""
    fields |= {"edits": [dict(fields)], "fit": dict(fields)}
    for name in ("mask", "latents"):
        tensors[f"edits.0.{name}"] = tensors.pop(name)


def _vector_2(fields: Fields, tensors: Tensors) -> None:
    """Every prompt opened with the end-of-text token."""
    for holder in filter(None, (fields, (fields.get("fit") or {}).get("config"))):
        holder["template"] = holder["template"] | {"own_opening": False}


def _vector_3(fields: Fields, tensors: Tensors) -> None:
    """The fit's record held parts of the origin, and a config could have three more options."""
    if (fit := fields.get("fit")) is None:
        return
    record, config, origin = fit["search"], fit.get("config") or {}, fields.setdefault("origin", {})
    hashes = {*origin.get("inputs", ()), *record.pop("input_hashes", "").split()}
    origin |= {"inputs": sorted(hashes), "seed": fit["seed"]}
    origin["tasks"] = origin.get("tasks") or record.pop("tasks", ())
    origin["shots_per_prompt"] = config.get("shots_per_prompt")
    origin["unread"] = record.pop("held_out_shots", ())
    # The file counted these rows, but didn't say which hashes were theirs.
    origin |= {kind: ["unknown"] * count for kind, count in record.pop("more_data", {}).items()}
    successors = {
        ("precision", "draft"): None,
        ("selection", "cv"): "loss",
        ("segments", "auto"): tensors["edits.0.mask"].shape[1],
    }
    for (name, removed), successor in successors.items():
        if config.get(name) == removed:  # The config alone would not repeat this fit.
            config |= {name: successor, "needs": [*config.get("needs", ()), f"{name}={removed}"]}
    config.pop("precision", None)


def _vector_4(fields: Fields, tensors: Tensors) -> None:
    """There were no effects, and a config had no ``heads``. Both are optional, so nothing moves."""


def _map_1(fields: Fields, tensors: Tensors) -> None:
    """Every map was for vectors without answer latents, and opened prompts as vector 2 did."""
    fields["template"] |= {"own_opening": False}
    fields.update(kind="vector", rest=None, answer_latents=False)


def _map_2(fields: Fields, tensors: Tensors) -> None:
    """A head that didn't read lost any sinks among the demonstrations too, and still does."""
    fields.update(keeps_sinks=False, inputs=[])


VECTORS: list[Migration] = [_vector_1, _vector_2, _vector_3, _vector_4]
MAPS: list[Migration] = [_map_1, _map_2]
