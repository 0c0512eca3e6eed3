"""The on-disk activation store: a cache of what each prompt's forward pass gave."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import platformdirs
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from dyvec_tl.files import StrPath, atomic_write
from dyvec_tl.models import Adapter
from dyvec_tl.models.fingerprint import store_digest
from dyvec_tl.models.state import digest

_VARIABLE, _LIMIT_VARIABLE = "DYVEC_STORE", "DYVEC_STORE_GB"
_DEFAULT_GIGABYTES = 5
_ENTRY = re.compile(r"[0-9a-f]{32}\.activation")


@dataclass(frozen=True)
class ActivationStore:
    """A folder of latents and ICL logits, with a file for each model, site and prompt.

    Any function that extracts latents takes ``store=``: a store or a folder, ``False`` for none,
    or ``True`` for the default one.

    Args:
        path: The store's folder.
        max_bytes: Past this size, the entries that were used longest ago are dropped. The default
            is ``DYVEC_STORE_GB`` gigabytes, or 5.
    """

    path: Path
    max_bytes: int

    def __init__(self, path: StrPath, max_bytes: int | None = None) -> None:
        object.__setattr__(self, "path", Path(path).expanduser())
        object.__setattr__(self, "max_bytes", _default_limit() if max_bytes is None else max_bytes)

    @classmethod
    def default(cls) -> "ActivationStore | None":
        """The folder in ``DYVEC_STORE``, else the user's cache; none if the variable is ``off``."""
        setting = os.environ.get(_VARIABLE, "")
        if setting.lower() == "off":
            return None
        return cls(setting or platformdirs.user_cache_path("dyvec") / "activations")

    def count(self) -> int:
        """The number of entries."""
        return sum(1 for _ in self._entries())

    def size(self) -> int:
        """The entries' total size, in bytes."""
        return sum(size for _, size, _ in self._by_age())

    def clear(self) -> None:
        """Delete the entries, and nothing else that is in the folder."""
        for entry in self._entries():
            entry.unlink(missing_ok=True)

    def path_for(self, key: str) -> Path:
        """Return a path for a file of your own, which the store counts and drops like an entry.

        Args:
            key: Any text that identifies the file.
        """
        return self.path / f"{xxhash.xxh3_128_hexdigest(key.encode())}.activation"

    def _trim(self) -> int:
        """Drop the oldest entries of a store that is over its limit, and return its size."""
        entries = self._by_age()
        size = sum(size for _, size, _ in entries)
        # Going a tenth under the limit spares the next writes a look at every file.
        wanted = size if size <= self.max_bytes else 0.9 * self.max_bytes
        for _, freed, path in entries:
            if size > wanted:
                path.unlink(missing_ok=True)
                size -= freed
        return size

    def _by_age(self) -> list[tuple[int, int, Path]]:
        found = []
        for path in self._entries():
            with suppress(FileNotFoundError):  # Another process has dropped it.
                status = path.stat()
                found.append((status.st_mtime_ns, status.st_size, path))
        return sorted(found)

    def _entries(self) -> Iterator[Path]:
        return (path for path in self.path.glob("*") if _ENTRY.fullmatch(path.name))


StoreOption = ActivationStore | StrPath | bool | None


class ModelStore:
    """The part of a store that belongs to a model's weights and settings as they are now."""

    def __init__(self, store: StoreOption, adapter: Adapter) -> None:
        if isinstance(store, str | os.PathLike):
            store = ActivationStore(store)
        elif not isinstance(store, ActivationStore):
            store = ActivationStore.default() if store else None
        # What a hook does can't be part of a key.
        self._store = store if store and not adapter.refresh()[1] else None
        self._model = _model_key(adapter) if self._store else ""
        self._size: int | None = None

    def get(self, *key: object) -> Tensor | None:
        """The entry for ``key``, unless it is missing or damaged."""
        if self._store is None:
            return None
        path = self._store.path_for(self._key(key))
        try:
            ((checksum, value),) = load(path.read_bytes()).items()
        except (OSError, SafetensorError, ValueError, KeyError):
            return None
        with suppress(OSError):
            os.utime(path)
        return value if checksum == digest([value], path.name) else None

    def put(self, value: Tensor, *key: object) -> None:
        if self._store is None:
            return
        path = self._store.path_for(self._key(key))
        data = save({digest([value], path.name): value.cpu().contiguous()})
        try:
            self._store.path.mkdir(0o700, parents=True, exist_ok=True)
            with atomic_write(path) as scratch:
                scratch.chmod(0o600)  # An entry may hold queries that resemble the user's shots.
                scratch.write_bytes(data)
            if self._size is None or self._size + len(data) > self._store.max_bytes:
                self._size = self._store._trim()
            else:
                self._size += len(data)
        except (OSError, ValueError) as error:
            warnings.warn(f"Carrying on without the activation store: {error}", stacklevel=2)
            self._store = None

    def fetch(self, compute: Callable[[], Tensor], *key: object) -> Tensor:
        """The entry for ``key``, computed and stored if need be."""
        if (value := self.get(*key)) is None:
            self.put(value := compute(), *key)
        return value

    def _key(self, key: tuple[object, ...]) -> str:
        return repr((self._model, key))


def _model_key(adapter: Adapter) -> str:
    """The model, and the code that runs it."""
    code = [version(name) for name in ("dyvec-tl", "transformer-lens", "transformers")]
    return f"{store_digest(adapter)}{code}"


def _default_limit() -> int:
    setting = os.environ.get(_LIMIT_VARIABLE) or str(_DEFAULT_GIGABYTES)
    if not re.fullmatch(r"\d*\.?\d+", setting):
        raise ValueError(f"{_LIMIT_VARIABLE}={setting} must be a number of gigabytes, such as 20.")
    return round(float(setting) * 1e9)
