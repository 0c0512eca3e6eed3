"""What a vector's file and a map's have in common: tensors, JSON settings and a checksum."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from dyvec_tl.files import StrPath, atomic_write
from dyvec_tl.models.state import digest

VECTOR, MAP = "dyvec", "dyvec-map"
_KINDS = {VECTOR: ("DyVec vector", "load_vector"), MAP: ("shared map", "load_map")}


class Contents(NamedTuple):
    version: int
    settings: str
    tensors: dict[str, Tensor]


class OtherKindError(ValueError):
    """A vector's file was opened as a map's, or a map's as a vector's."""


def write(path: StrPath, kind: str, contents: Contents) -> None:
    tensors = {
        name: tensor.detach().to("cpu", torch.float32, copy=True).contiguous()
        for name, tensor in sorted(contents.tensors.items())
    }
    metadata = {
        "format": kind,
        "format_version": str(contents.version),
        "settings": contents.settings,
        "checksum": digest(tensors.values(), contents.settings),
    }
    with atomic_write(path) as scratch:
        scratch.write_bytes(save(tensors, metadata))


def read(path: Path, kind: str, versions: Collection[int]) -> Contents:
    try:
        with safe_open(path, framework="pt") as opened:
            metadata = opened.metadata() or {}
            version = _version(path, metadata, kind, versions)
            tensors = {name: opened.get_tensor(name).clone() for name in sorted(opened.keys())}
    except (SafetensorError, OSError) as error:
        raise ValueError(f"{path} is damaged, or isn't a safetensors file: {error}") from error
    settings = metadata.get("settings", "")
    if metadata.get("checksum") != digest(tensors.values(), settings):
        raise ValueError(f"{path} is damaged: its contents don't match its checksum.")
    return Contents(version, settings, tensors)


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    """Report contents that make no sense as damage to the file."""
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{path} is damaged: {problem['loc']}: {problem['msg']}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _version(path: Path, metadata: Mapping[str, str], kind: str, versions: Collection[int]) -> int:
    found, wanted = metadata.get("format"), _KINDS[kind][0]
    if found not in _KINDS:
        raise ValueError(f"{path} is a safetensors file, but not a {wanted}.")
    if found != kind:
        name, loader = _KINDS[found]
        raise OtherKindError(f"{path} is a {name}, not a {wanted}. {loader} opens it.")
    if (version := metadata.get("format_version")) not in [str(n) for n in versions]:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{max(versions)}. Upgrade dyvec-tl."
        )
    return int(str(version))
