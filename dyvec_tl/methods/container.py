"""What a vector's file and a map's have in common: tensors, JSON settings and a checksum."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from dyvec_tl.files import StrPath, atomic_write
from dyvec_tl.methods import migrations
from dyvec_tl.models.state import digest


class Format(NamedTuple):
    """A kind of file: its name in the metadata and in messages, what opens it, and its history."""

    key: str
    name: str
    loader: str
    migrations: list[migrations.Migration]

    @property
    def version(self) -> int:
        return len(self.migrations) + 1


VECTOR = Format("dyvec", "DyVec vector", "load_vector", migrations.VECTORS)
MAP = Format("dyvec-map", "shared map", "load_map", migrations.MAPS)
CIRCUIT = Format("dyvec-circuit", "circuit", "interp.load_circuit", [])


def write(path: StrPath, kind: Format, settings: str, tensors: Mapping[str, Tensor]) -> None:
    stored = {
        name: tensor.detach().to("cpu", torch.float32, copy=True).contiguous()
        for name, tensor in sorted(tensors.items())
    }
    metadata = {
        "format": kind.key,
        "format_version": str(kind.version),
        "settings": settings,
        "checksum": digest(stored.values(), settings),
    }
    with atomic_write(path) as scratch:
        scratch.write_bytes(save(stored, metadata))


@contextmanager
def opening(path: Path, kind: Format) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """Yield a file's settings and tensors in today's format.

    If they make no sense to the block, that is reported as damage to the file.
    """
    try:
        with safe_open(path, framework="pt") as opened:
            metadata = opened.metadata() or {}
            version = _version(path, metadata, kind)
            tensors = {name: opened.get_tensor(name).clone() for name in sorted(opened.keys())}
    except (SafetensorError, OSError) as error:
        raise ValueError(f"{path} is damaged, or isn't a safetensors file: {error}") from error
    settings = metadata.get("settings", "")
    if metadata.get("checksum") != digest(tensors.values(), settings):
        raise ValueError(f"{path} is damaged: its contents don't match its checksum.")
    try:
        fields = json.loads(settings)
        for migrate in kind.migrations[version - 1 :]:
            migrate(fields, tensors)
        yield fields, tensors
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{path} is damaged: {problem['loc']}: {problem['msg']}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _version(path: Path, metadata: Mapping[str, str], kind: Format) -> int:
    found = {one.key: one for one in (VECTOR, MAP, CIRCUIT)}.get(metadata.get("format", ""))
    if found is None:
        raise ValueError(f"{path} is a safetensors file, but not a {kind.name}.")
    if found != kind:
        raise ValueError(f"{path} is a {found.name}, not a {kind.name}. {found.loader} opens it.")
    if (version := metadata.get("format_version", "")) not in map(str, range(1, kind.version + 1)):
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{kind.version}. Upgrade dyvec-tl."
        )
    return int(version)
