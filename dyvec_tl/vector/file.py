"""The vector's file: three tensors, and everything else as JSON in the metadata."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from dyvec_tl.files import StrPath, atomic_write
from dyvec_tl.injection import Steer
from dyvec_tl.models.fingerprint import Fingerprint, digest
from dyvec_tl.prompts import Template
from dyvec_tl.search.base import Curve
from dyvec_tl.tasks.examples import Shots

FORMAT_VERSION = 1
TENSORS = ("latents", "mask", "probs")


class _Settings(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    site: Literal["sar", "aha"]
    alpha: float
    beta: float
    steer: Steer
    template: Template
    labels: tuple[str, ...] | None
    shots: list[tuple[str, str]]
    search: dict[str, Any]
    seed: int
    fingerprint: Fingerprint
    history: tuple[Curve, ...]
    fit_seconds: float | None


def describe(fields: Mapping[str, Any]) -> _Settings:
    """A vector's fields, other than its tensors, as plain data."""
    return _Settings(**fields, labels=fields["shots"].labels)


def write(path: StrPath, fields: Mapping[str, Any]) -> None:
    tensors = {name: fields[name].contiguous() for name in TENSORS}
    settings = describe(fields).model_dump_json()
    metadata = {
        "format": "dyvec",
        "format_version": str(FORMAT_VERSION),
        "settings": settings,
        "checksum": digest(tensors.values(), settings),
    }
    with atomic_write(path) as scratch:
        scratch.write_bytes(save(tensors, metadata))


def read(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, framework="pt") as opened:
            metadata = opened.metadata() or {}
            _check_format(path, metadata)
            tensors = {name: opened.get_tensor(name).clone() for name in TENSORS}
    except (SafetensorError, OSError) as error:
        raise ValueError(f"{path} is damaged, or isn't a safetensors file: {error}") from error
    settings = metadata.get("settings", "")
    if metadata.get("checksum") != digest(tensors.values(), settings):
        raise ValueError(f"{path} is damaged: its contents don't match its checksum.")
    try:
        fields = dict(_Settings.model_validate_json(settings))
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{path} is damaged: {problem['loc']}: {problem['msg']}.") from error
    fields["shots"] = Shots(fields["shots"], fields.pop("labels"))
    return fields | tensors


def _check_format(path: Path, metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != "dyvec":
        raise ValueError(f"{path} is a safetensors file, but not a DyVec vector.")
    if (found := metadata.get("format_version")) != str(FORMAT_VERSION):
        raise ValueError(
            f"{path} has format version {found}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade dyvec-tl."
        )
