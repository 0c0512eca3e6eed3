"""An intervention's file: each edit's tensors, and everything else as JSON in the metadata."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict

from dyvec_tl.config import FitConfig
from dyvec_tl.files import StrPath
from dyvec_tl.interventions.edits import Edit
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.options import Steer
from dyvec_tl.prompts import Template
from dyvec_tl.search.base import Curve
from dyvec_tl.tasks.examples import Shots
from dyvec_tl.vector import container, hub
from dyvec_tl.vector.dyvec import DyVec
from dyvec_tl.vector.intervention import Intervention, check_values

FORMAT_VERSION = 2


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


class _Settings(_Model):
    edits: list[_Edit]
    template: Template
    labels: tuple[str, ...] | None
    shots: list[tuple[str, str]]
    fingerprint: Fingerprint
    settings: dict[str, Any] = {}
    fit: _Fit | None = None


def describe(vector: Intervention) -> _Settings:
    """All but its tensors, as plain data."""
    fit = None
    if isinstance(vector, DyVec):
        config = vector.config.to_dict() if vector.config else None
        fit = _Fit.model_validate(vars(vector) | {"config": config})
    edits = [
        _Edit(site=e.site, alpha=_number(e.alpha), beta=_number(e.beta), steer=e.steer)
        for e in vector.edits
    ]
    return _Settings.model_validate(
        vars(vector) | {"edits": edits, "labels": vector.labels, "fit": fit}
    )


def write_vector(path: StrPath, vector: Intervention) -> None:
    tensors = {"probs": vector.probs} if isinstance(vector, DyVec) else {}
    for n, edit in enumerate(vector.edits):
        check_values(None, edit.latents)
        tensors |= {f"edits.{n}.mask": edit.mask, f"edits.{n}.latents": edit.latents}
    contents = container.Contents(FORMAT_VERSION, describe(vector).model_dump_json(), tensors)
    container.write(path, container.VECTOR, contents)


def load_vector(source: StrPath, *, revision: str | None = None) -> Intervention:
    """Open an intervention's file, or download one by its hub id. A fitted one is a ``DyVec``.

    Args:
        revision: A branch, a tag or a commit of the hub's repository.
    """
    return read_vector(source, revision)[0]


def read_vector(source: StrPath, revision: str | None = None) -> tuple[Intervention, int]:
    """The intervention, and the version of its file."""
    path = hub.locate(source, hub.VECTOR_FILE, revision)
    version, text, tensors = container.read(path, container.VECTOR, range(1, FORMAT_VERSION + 1))
    with container.naming_damage(path):
        fields = json.loads(text)
        if version == 1:  # One edit, whose settings and the fit's stood beside all the others.
            fields |= {"edits": [dict(fields)], "fit": dict(fields)}
            tensors |= {f"edits.0.{name}": tensors[name] for name in ("mask", "latents")}
        stored = _Settings(**fields)
        edits = [
            Edit(
                mask=tensors[f"edits.{n}.mask"], latents=tensors[f"edits.{n}.latents"], **dict(edit)
            )
            for n, edit in enumerate(stored.edits)
        ]
        context = stored.template, Shots(stored.shots, stored.labels), stored.fingerprint
        if stored.fit is None:
            return Intervention(edits, *context, stored.settings), version
        (edit,) = edits
        record = dict(stored.fit)
        record["config"] = record["config"] and FitConfig.from_dict(record["config"])
        parts = edit.latents, edit.mask, tensors["probs"], float(edit.alpha), float(edit.beta)
        return DyVec(*parts, edit.site, edit.steer, *context, **record), version


def _number(value: Any) -> float:
    return value if isinstance(value, float) else value.item()
