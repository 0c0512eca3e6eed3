"""From whatever a user names to its tables."""

import os
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from dyvec_tl.files import HUB_ID, StrPath
from dyvec_tl.tasks import named
from dyvec_tl.tasks.formats import READERS, read_file
from dyvec_tl.tasks.formats.records import from_frame
from dyvec_tl.tasks.names import in_order, is_split, plain_name, words_in
from dyvec_tl.tasks.tables import Parts, ReadOptions, Table, from_rows

_DEMO_FOLDER = Path(__file__).parent / "demo"
_DEMO_PATHS = {
    f"demo-{path.stem}": path
    for path in [*_DEMO_FOLDER.glob("*.csv"), *(f.parent for f in _DEMO_FOLDER.glob("*/test.csv"))]
}
DEMO_TASKS = tuple(sorted(_DEMO_PATHS))

_NOT_DATA = ("readme", "license", "licence", "notice", "datasetinfo", "datasetinfos")


def find_parts(
    source: Any,
    name: str,
    options: ReadOptions,
    data_dir: StrPath | None,
    config: str | None,
    dropped: Counter[str],
) -> Parts:
    """A source's tables, under the names of their splits."""
    if not isinstance(source, str | os.PathLike):
        return _in_memory(name, source)
    given, path = Path(source).expanduser(), _local_path(source, data_dir)
    if _split_files(given) and name and not (path and path.resolve() == given.resolve()):
        raise ValueError(
            f"{name!r} is both a named task and a folder here. For the folder, write ./{name}. "
            "For the named task, rename the folder."
        )
    if name in DEMO_TASKS:
        options = ReadOptions()
    if path is not None:
        is_file = path.exists() and not path.is_dir()
        return read_file(path, options) if is_file else _folder(path, options)
    if isinstance(source, str) and name in named.NAMED_TASKS:
        task = named.fetch(name)
        dropped.update(task["dropped"])
        read = partial(from_rows, name, ["input", "output"])
        return {side: partial(read, task[side]) for side in ("train", "test")}
    is_local = given.suffix.lower() in READERS or given.parent.is_dir()
    if isinstance(source, str) and HUB_ID.fullmatch(name) and not is_local:
        try:
            return _in_memory(name, named.load_from_hub(name, config))
        except OSError as error:
            raise ValueError(
                f"{name!r} is neither a file here nor a hub data set that can be loaded: {error}"
            ) from error
    raise ValueError(
        f"There is no file, folder or task called {name!r}. The named tasks are "
        f"{', '.join(DEMO_TASKS + named.NAMED_TASKS)}."
    )


def source_files(source: Any, data_dir: StrPath | None = None) -> list[Path]:
    """The local files that ``load_task`` would read, found without reading or downloading any.

    For a folder these are its training file and all its held-out files.
    """
    if not isinstance(source, str | os.PathLike):
        return []
    path = _local_path(source, data_dir)
    if path is None and isinstance(source, str) and source in named.NAMED_TASKS:
        path = named.cached_file(source)
    if path is None or not path.exists():
        return []
    return _split_files(path) if path.is_dir() else [path]


def _local_path(source: StrPath, data_dir: StrPath | None) -> Path | None:
    """The file or folder that a name stands for, unless it has to be downloaded."""
    name, path = str(source), Path(source).expanduser()
    if name in DEMO_TASKS:
        return _DEMO_PATHS[name]
    is_named = isinstance(source, str) and name in named.NAMED_TASKS
    if name and path.exists() and not is_named:
        return path
    if data_dir := data_dir or os.environ.get("DYVEC_DATA"):
        folder = Path(data_dir, name).expanduser()
        if is_named or folder.is_dir():
            return folder
    return None


def _files(folder: Path) -> list[Path]:
    """What a folder holds, without the hidden files and the locks of open workbooks."""
    return [path for path in sorted(folder.glob("*")) if not path.name.startswith((".", "~$"))]


def _split_files(folder: Path) -> list[Path]:
    files = [path for path in _files(folder) if path.suffix.lower() in READERS]
    stems = in_order(dict.fromkeys(path.stem.lower() for path in files))
    return [path for stem in stems for path in files if path.stem.lower() == stem]


def _folder(folder: Path, options: ReadOptions) -> Parts:
    if not (files := _split_files(folder)):
        raise ValueError(f"{folder} isn't a folder with a training file, such as train.jsonl.")

    def read(path: Path) -> Table:
        if twins := [f for f in files if f != path and f.stem.lower() == path.stem.lower()]:
            raise ValueError(f"{folder} has both {path.name} and {twins[0].name}; keep one.")
        parts = read_file(path, options)
        if len(in_order(parts)) > 1:
            raise ValueError(f"{path} has splits of its own, so load it in place of its folder.")
        return parts[in_order(parts)[0]]()

    data = filter(_may_hold_rows, _files(folder))
    return {path.stem if path in files else path.name: partial(read, path) for path in data}


def _may_hold_rows(path: Path) -> bool:
    is_data = path.suffix.lower() in READERS and plain_name(path.stem) not in _NOT_DATA
    return is_data or any(map(is_split, words_in(path.name)))


def _in_memory(name: str, data: Any) -> Parts:
    if not isinstance(data, Mapping) or not data:
        return {"train": partial(from_frame, name, data)}
    if len(data) == 1:
        return _in_memory(name, next(iter(data.values())))
    if not in_order(data):
        raise ValueError(f"{name} has no train split, only {list(data)}. Pass one of them.")
    return {str(key): partial(from_frame, f"{name} ({key})", data[key]) for key in data}
