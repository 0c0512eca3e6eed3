"""A circuit's file: its mask, scores and attention as tensors, and everything else as JSON."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import BaseModel, ConfigDict

import dyvec_tl as dv
from dyvec_tl.edits.edit import HeadMask
from dyvec_tl.files import StrPath
from dyvec_tl.methods import container
from dyvec_tl.methods.origin import Origin
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.prompts.question import Masking
from interp.circuits.reading import Prompt
from interp.circuits.rivals import Rival

_TEXTS = ("task", "finding", "writers_finding")
_TABLES = ("evidence", "curve", "table", "answers", "writers")


class _Settings(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    task: str
    finding: str
    writers_finding: str | None
    tables: dict[str, dict[str, list[Any]]]
    template: dv.Template
    shots: list[tuple[str, str]]
    masking: Masking
    fingerprint: Fingerprint
    origin: Origin
    rival: Rival
    prompts: list[tuple[list[tuple[str, int, int | None]], list[float]]]


def write(path: StrPath, fields: Mapping[str, Any]) -> None:
    """Write a ``Circuit``'s fields, whose rival has to be plain data."""
    swap, prompts = fields["swap"], fields["_prompts"]
    settings = _Settings(
        **{name: fields[name] for name in _TEXTS},
        tables={name: fields[name].to_dict("list") for name in _TABLES if fields[name] is not None},
        **{name: getattr(swap, name) for name in ("template", "shots", "masking")},
        fingerprint=swap.fingerprint,
        origin=swap.origin,
        rival=fields["_rival"],
        prompts=[(prompt.pieces, prompt.effects) for prompt in prompts],
    )
    tensors = {"mask": swap.mask} | ({} if swap.probs is None else {"scores": swap.probs})
    tensors |= {f"attention.{n}": prompt.attention for n, prompt in enumerate(prompts)}
    container.write(path, container.CIRCUIT, settings.model_dump_json(), tensors)


def read(path: Path) -> dict[str, Any]:
    """The fields that ``write`` was given."""
    with container.opening(path, container.CIRCUIT) as (fields, tensors):
        stored = _Settings(**fields)
        swap = dv.MaskedICL(
            (HeadMask(tensors["mask"]),),
            stored.template,
            dv.Shots(stored.shots),
            stored.fingerprint,
            origin=stored.origin,
            probs=tensors.get("scores"),
            masking=stored.masking,
        )
        tables = {name: pd.DataFrame(columns) for name, columns in stored.tables.items()}
        prompts = [Prompt(*one, tensors[f"attention.{n}"]) for n, one in enumerate(stored.prompts)]
        texts = {name: getattr(stored, name) for name in _TEXTS}
        parts = {"swap": swap, "writers": None, "_rival": stored.rival, "_prompts": prompts}
        return parts | texts | tables
