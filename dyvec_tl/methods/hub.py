"""Sharing vectors on the Hugging Face hub."""

import json
import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import huggingface_hub

from dyvec_tl.files import HUB_ID, StrPath
from dyvec_tl.models.fingerprint import Fingerprint
from dyvec_tl.models.state import digest

VECTOR_FILE, MAP_FILE = "vector.safetensors", "map.safetensors"
_REMEDIES = {
    VECTOR_FILE: "Make one with `dyvec fit`.",
    MAP_FILE: "No maps ship with the library. For a sparse vector, pass heads= or budget= to fit.",
}
_SIGNATURE = "\n<!-- dyvec-tl card "


def locate(source: StrPath, file_name: str, revision: str | None) -> Path:
    """The file at ``source``, or a download of the one in the repository of that name."""
    path, what = Path(source).expanduser(), Path(file_name).stem
    if path.is_file():
        if revision is not None:
            raise ValueError(f"{source} is a file here, so it has no revision {revision!r}.")
        return path
    is_local = path.suffix == ".safetensors" or path.parent.is_dir()
    if is_local or not isinstance(source, str) or not HUB_ID.fullmatch(source):
        raise ValueError(f"There is no {what} file at {source}. {_REMEDIES[file_name]}")
    pinned = {} if revision is None else {"revision": revision}
    try:
        return Path(huggingface_hub.hf_hub_download(source, file_name, **pinned))  # type: ignore[call-overload]
    except Exception as error:  # The hub's HTTP client has errors of its own, of no common kind.
        # The hub's errors give the status on their first line, and the reason further down.
        reason = textwrap.shorten(str(error), 600)
        raise ValueError(f"{source} is neither a file nor a {what} on the hub: {reason}") from error


def push(
    save: Callable[[Path], None],
    card: Callable[[str], str],
    repo: str,
    private: bool | None,
    token: str | None,
) -> str:
    """Upload the vector that ``save`` writes, and the card for the repository's full name."""
    api = huggingface_hub.HfApi(token=token)
    repo = api.create_repo(repo, private=private is not False, exist_ok=True).repo_id
    found = api.repo_info(repo)  # create_repo leaves a repository that exists as it is.
    if private is not False and not found.private:
        raise ValueError(
            f"{repo} exists and is public, so nothing was uploaded. Pass private=False to publish "
            "there, or choose another name."
        )
    card_name = "README.md"
    if card_name in [file.rfilename for file in getattr(found, "siblings", None) or ()]:
        old = Path(api.hf_hub_download(repo, card_name)).read_text("utf-8", "replace")
        if old != _signed(old.rpartition(_SIGNATURE)[0]):
            card_name = "vector.md"
    with TemporaryDirectory() as folder:
        save(Path(folder, VECTOR_FILE))
        Path(folder, card_name).write_text(_signed(card(repo)), encoding="utf-8", newline="\n")
        commit = api.upload_folder(repo_id=repo, folder_path=folder, commit_message="Add a vector")
    return commit.commit_url


def _signed(text: str) -> str:
    """A card ends with its own hash, so that one which a person wrote or edited isn't replaced."""
    return f"{text}{_SIGNATURE}{digest([], text)} -->\n"


def card(model: Fingerprint, facts: Mapping[str, str], usage: list[str]) -> str:
    base = model.name if HUB_ID.fullmatch(model.name) else None
    data = huggingface_hub.ModelCardData(library_name="dyvec-tl", tags=["dyvec"], base_model=base)
    settings = [f"{name}: {json.dumps(text, ensure_ascii=False)}" for name, text in facts.items()]
    revision = f", revision={model.revision!r}" if model.revision else ""
    loading = f"model = dv.load_model({model.name!r}{revision}, process_weights={model.processed})"
    return (
        f"---\n{data.to_yaml()}\n---\n\n# A DyVec vector\n\nInjected into its frozen model, this "
        "vector stands in for a few-shot prompt (Cai et al., 2025, arXiv 2505.20318).\n"
        + section("Settings", settings)
        + section("Use", ["import dyvec_tl as dv", loading, *usage])
    )


def section(title: str, lines: list[str]) -> str:
    """As JSON in an indented block, users' text can't become Markdown or HTML."""
    return f"\n## {title}\n\n" + "".join(f"    {line}\n" for line in lines)
