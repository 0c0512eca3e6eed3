"""Making identical fits once, across arms and, through the store, across studies."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import dyvec_tl as dv


class Reuse:
    """The fits that were made on one model. A timed study shares only its maps."""

    def __init__(self, model_digest: str, timed: bool) -> None:
        self._model, self._timed = model_digest, timed
        self._store = dv.ActivationStore.default()
        self._vectors: dict[str, Any] = {}
        self._maps: dict[str, Any] = {}

    def next_cell(self) -> None:
        self._vectors.clear()

    def vector(self, make: Callable[[], Any], *inputs: object) -> Any:
        return make() if self._timed else self._once(self._vectors, make, dv.load_vector, inputs)

    def map(self, make: Callable[[], dv.SharedMap], *inputs: object) -> dv.SharedMap:
        return self._once(self._maps, make, dv.load_map, inputs)

    def _once(self, held: dict[str, Any], make: Any, load: Any, inputs: object) -> Any:
        key = json.dumps([_code(), self._model, inputs], default=_plain, sort_keys=True)
        path = self._store and self._store.path_for(key)
        if key not in held and path and path.is_file():
            with suppress(OSError, ValueError):  # A damaged entry is made again.
                held[key] = load(path)
        if key not in held:
            held[key] = make()
            if path:
                with suppress(OSError, ValueError):  # Extraction has warned of such a store.
                    held[key].save(path)
        return held[key]


@cache
def _code() -> list[str]:
    """The library's source too, since a clone changes its searches without a new version."""
    files = sorted(Path(dv.__file__).parent.rglob("*.py"))
    source = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    return [source, *map(version, ("torch", "transformer-lens", "transformers"))]


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return hashlib.sha256(value.float().cpu().numpy().tobytes()).hexdigest()
    if isinstance(value, dv.FitConfig):
        return value.to_dict()
    if isinstance(value, dv.SharedMap):
        return value.mask
    return vars(value) if isinstance(value, dv.Template) else list(value)
