"""The on-disk activation store: a cache of what each prompt's forward pass gave."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import platformdirs
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from dyvec_tl.files import StrPath, atomic_write
from dyvec_tl.models import Lens
from dyvec_tl.models.fingerprint import digest

_VARIABLE = "DYVEC_STORE"
_ENTRY = re.compile(r"[0-9a-f]{32}\.activation")


@dataclass(frozen=True)
class ActivationStore:
    """A folder of latents and ICL logits, with a file for each model, site and prompt.

    Any function that extracts latents takes ``store=``: a store or a folder, ``False`` for none,
    or ``True`` for the default one.
    """

    path: Path

    def __init__(self, path: StrPath) -> None:
        object.__setattr__(self, "path", Path(path).expanduser())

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
        return sum(entry.stat().st_size for entry in self._entries())

    def clear(self) -> None:
        """Delete the entries, and nothing else that is in the folder."""
        for entry in self._entries():
            entry.unlink(missing_ok=True)

    def _entries(self) -> Iterator[Path]:
        return (path for path in self.path.glob("*") if _ENTRY.fullmatch(path.name))


StoreOption = ActivationStore | StrPath | bool | None


class Shelf:
    """The part of a store that belongs to a model's weights and settings as they are now."""

    def __init__(self, store: StoreOption, lens: Lens) -> None:
        if isinstance(store, str | os.PathLike):
            store = ActivationStore(store)
        elif not isinstance(store, ActivationStore):
            store = ActivationStore.default() if store else None
        # What a hook does can't be part of a key.
        self._folder = store.path if store and not lens.user_hooks() else None
        self._model = _model_key(lens) if self._folder else ""

    def get(self, *key: object) -> Tensor | None:
        """The entry for ``key``, unless it is missing or damaged."""
        if self._folder is None:
            return None
        path = self._folder / self._name(key)
        try:
            ((checksum, value),) = load(path.read_bytes()).items()
        except (OSError, SafetensorError, ValueError, KeyError):
            return None
        return value if checksum == digest([value], path.name) else None

    def put(self, value: Tensor, *key: object) -> None:
        if self._folder is None:
            return
        path = self._folder / self._name(key)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as scratch:
                scratch.write_bytes(save({digest([value], path.name): value.cpu().contiguous()}))
        except (OSError, ValueError) as error:
            warnings.warn(f"Carrying on without the activation store: {error}", stacklevel=2)
            self._folder = None

    def fetch(self, compute: Callable[[], Tensor], *key: object) -> Tensor:
        """The entry for ``key``, computed and stored if need be."""
        if (value := self.get(*key)) is None:
            self.put(value := compute(), *key)
        return value

    def _name(self, key: tuple[object, ...]) -> str:
        return xxhash.xxh3_128_hexdigest(repr((self._model, key)).encode()) + ".activation"


def _model_key(lens: Lens) -> str:
    """Every weight and buffer, the settings, and the code that runs them."""
    buffers = [b for module in lens.modules for b in module._buffers.values() if b is not None]
    simple = (bool, int, float, str, list, dict)
    settings = sorted((k, repr(v)) for k, v in lens.settings.items() if isinstance(v, simple))
    classes = [type(module).__name__ for module in lens.modules]
    code = version("transformer-lens"), version("transformers")
    return digest([*lens.parameters, *buffers], repr((settings, classes, code)))
