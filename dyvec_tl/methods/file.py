"""An intervention's file: each edit's tensors, and everything else as JSON in the metadata."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict
from torch import Tensor

from dyvec_tl.edits.edit import Edit, check_values
from dyvec_tl.files import StrPath
from dyvec_tl.methods import container
from dyvec_tl.methods.origin import Origin
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.prompts import Template
from dyvec_tl.search.base import Curve
from dyvec_tl.search.options import Steer

FORMAT_VERSION = 3


class _Model(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")


class _Edit(_Model):
    site: str
    alpha: float
    beta: float
    steer: Steer


class _Fit(_Model):
    search: dict[str, Any]
    seed: int
    history: tuple[Curve, ...]
    fit_seconds: float | None
    config: dict[str, Any] | None = None


class Settings(_Model):
    edits: list[_Edit]
    template: Template
    labels: tuple[str, ...] | None
    shots: list[tuple[str, str]]
    fingerprint: Fingerprint
    settings: dict[str, Any] = {}
    origin: Origin = Origin()
    fit: _Fit | None = None


def describe_edit(edit: Edit) -> _Edit:
    alpha, beta = (x if isinstance(x, float) else x.item() for x in (edit.alpha, edit.beta))
    return _Edit(site=edit.site, alpha=alpha, beta=beta, steer=edit.steer)


def write(path: StrPath, settings: Settings, edits: Sequence[Edit], probs: Tensor | None) -> None:
    tensors = {} if probs is None else {"probs": probs}
    for n, edit in enumerate(edits):
        check_values(None, edit.latents, edit.answer_latents)
        tensors |= {f"edits.{n}.{name}": tensor for name, tensor in edit.tensors.items()}
    contents = container.Contents(FORMAT_VERSION, settings.model_dump_json(), tensors)
    container.write(path, container.VECTOR, contents)


def parse(contents: container.Contents) -> tuple[Settings, list[Edit]]:
    """The settings and the edits in a file of any version."""
    fields, tensors = json.loads(contents.settings), contents.tensors
    if contents.version == 1:  # One edit, whose settings and the fit's stood beside the others.
        fields |= {"edits": [dict(fields)], "fit": dict(fields)}
        tensors = {f"edits.0.{name}": tensors[name] for name in ("mask", "latents")}
    if contents.version < 3:
        for holder in (fields, (fields.get("fit") or {}).get("config")):
            if holder:
                holder["template"] = holder["template"] | {"own_opening": False}
    settings = Settings(**fields)
    edits = []
    for n, edit in enumerate(settings.edits):
        answer = tensors.get(f"edits.{n}.answer_latents")
        mask, latents = tensors[f"edits.{n}.mask"], tensors[f"edits.{n}.latents"]
        edits.append(Edit(mask=mask, latents=latents, answer_latents=answer, **dict(edit)))
    return settings, edits
