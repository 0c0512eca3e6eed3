"""An intervention's file: each edit's tensors, and everything else as JSON in the metadata."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict
from torch import Tensor

from dyvec_tl.edits.edit import Edit, check_values
from dyvec_tl.edits.parts import Steer
from dyvec_tl.files import StrPath
from dyvec_tl.methods import container
from dyvec_tl.methods.origin import Origin
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.prompts import Template
from dyvec_tl.search.base import Curve


class _Model(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants", from_attributes=True)


class _Edit(_Model):
    site: str
    alpha: float
    beta: float
    steer: Steer


class _Fit(_Model):
    search: dict[str, Any]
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


def describe(vector: Any) -> Settings:
    """All of an intervention but its tensors."""
    parts = vars(vector) | {"labels": vector.labels}
    if fit := parts.get("fit"):
        parts["fit"] = vars(fit) | {"config": fit.config and fit.config.to_dict()}
    return Settings(**parts)


def write(path: StrPath, vector: Any) -> None:
    tensors = {"probs": vector.probs} if hasattr(vector, "probs") else {}
    if vector.effects is not None:
        tensors["effects"] = vector.effects
    for n, edit in enumerate(vector.edits):
        check_values(None, edit.latents, edit.answer_latents)
        tensors |= {f"edits.{n}.{name}": tensor for name, tensor in edit.tensors.items()}
    container.write(path, container.VECTOR, describe(vector).model_dump_json(), tensors)


def read_edits(settings: Settings, tensors: Mapping[str, Tensor]) -> tuple[Edit, ...]:
    return tuple(
        Edit(
            mask=tensors[f"edits.{n}.mask"],
            latents=tensors[f"edits.{n}.latents"],
            answer_latents=tensors.get(f"edits.{n}.answer_latents"),
            **dict(edit),
        )
        for n, edit in enumerate(settings.edits)
    )
