"""Sharing vectors on the Hugging Face hub."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import huggingface_hub

from dyvec_tl.files import HUB_ID, StrPath
from dyvec_tl.vector.display import summary

if TYPE_CHECKING:
    from dyvec_tl.vector.core import DyVec

_FILE_NAME = "vector.safetensors"


def locate(source: StrPath) -> Path:
    """The file at ``source``, or a download of the one in the repository of that name."""
    path = Path(source).expanduser()
    if path.is_file():
        return path
    is_local = path.suffix == ".safetensors" or path.parent.is_dir()
    if is_local or not isinstance(source, str) or not HUB_ID.fullmatch(source):
        raise ValueError(f"There is no vector file at {source}. Make one with `dyvec fit`.")
    try:
        return Path(huggingface_hub.hf_hub_download(source, _FILE_NAME))
    except (OSError, ValueError) as error:
        reason = str(error).split("\n")[0]
        raise ValueError(f"{source} is neither a file nor a vector on the hub: {reason}") from error


def push(vector: "DyVec", repo: str, private: bool | None, token: str | None) -> str:
    api = huggingface_hub.HfApi(token=token)
    repo = api.create_repo(repo, private=private, exist_ok=True).repo_id
    with TemporaryDirectory() as folder:
        vector.save(Path(folder, _FILE_NAME))
        Path(folder, "README.md").write_text(_card(vector, repo), encoding="utf-8")
        commit = api.upload_folder(repo_id=repo, folder_path=folder, commit_message="Add a vector")
    return commit.commit_url


def _card(vector: "DyVec", repo: str) -> str:
    model = vector.fingerprint
    base = model.name if HUB_ID.fullmatch(model.name) else None
    data = huggingface_hub.ModelCardData(library_name="dyvec-tl", tags=["dyvec"], base_model=base)
    # As JSON in an indented block, users' text can't become Markdown or HTML.
    facts = [
        f"{name}: {json.dumps(text, ensure_ascii=False)}" for name, text in summary(vector).items()
    ]
    shots = [json.dumps(shot, ensure_ascii=False) for shot in vector.shots]
    usage = [
        "import dyvec_tl as dv",
        f"vector = dv.load_vector({repo!r})",
        f"model = dv.load_model({model.name!r}, process_weights={model.processed})",
        f"vector.predict(model, [{vector.shots[0].input!r}])",
    ]
    sections = {"Settings": facts, "Use": usage, "The examples that it was fitted on": shots}
    body = "".join(
        f"\n## {title}\n\n" + "".join(f"    {line}\n" for line in lines)
        for title, lines in sections.items()
    )
    return (
        f"---\n{data.to_yaml()}\n---\n\n# A DyVec vector\n\nInjected into its frozen model, this "
        f"vector stands in for a few-shot prompt (Cai et al., 2025, arXiv 2505.20318).\n{body}"
    )
