"""Loading a model by name."""

import subprocess
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from dyvec_tl.models.adapter import Model
from dyvec_tl.models.patching import shadowing

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_model(
    name: str | Path,
    *,
    revision: str | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    process_weights: bool = False,
    device_map: str | dict[str, Any] | None = None,
) -> Model:
    """Load a causal model from the Hugging Face hub or a folder, as a ``TransformerBridge``.

    Args:
        name: A hub id or a folder.
        revision: A branch, tag or commit of the hub's repository, such as Pythia's ``"step1000"``.
        dtype: The weights are read straight into this type. The default is bfloat16 on a CUDA
            device that has it, and float32 elsewhere.
        device: The default is CUDA if there is one, else the CPU.
        process_weights: Fold the norms and centre the weights, as ``HookedTransformer`` does.
        device_map: Spread the layers over several devices, as in ``transformers``: ``"auto"``.
    """
    from transformer_lens.model_bridge import TransformerBridge

    if device is not None and device_map is not None:
        raise ValueError("Give either a device or a device_map, not both.")
    place = _device(device)
    if dtype is None:
        half = place.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = torch.bfloat16 if half else torch.float32
    if isinstance(dtype, str) and dtype not in _DTYPES:
        raise ValueError(f"dtype={dtype!r} is unknown; choose one of {', '.join(_DTYPES)}.")
    precision = _DTYPES[dtype] if isinstance(dtype, str) else dtype
    folder = Path(name).expanduser()
    source = str(folder.resolve()) if (folder / "config.json").is_file() else str(name)
    if revision is not None and Path(source).is_dir():
        raise ValueError(f"{str(name)!r} is a folder, so it has no revision {revision!r}.")
    where = {"device": place} if device_map is None else {"device_map": device_map}
    try:
        with _no_installs():
            model = TransformerBridge.boot_transformers(
                source, revision=revision, dtype=precision, **where
            )
    except (OSError, ValueError) as error:
        reason = textwrap.shorten(str(error), 600)
        raise ValueError(
            f"Can't load the model {str(name)!r}; give a hub id or a model's folder. {reason}"
        ) from error
    if process_weights:
        model.enable_compatibility_mode(disable_warnings=True)
        # TransformerLens 3.9 makes the biases that processing adds in float32, and then can't run.
        for weight in model.parameters():
            if weight.dtype == torch.float32:
                weight.data = weight.data.to(precision)
    vars(model)["revision"] = revision  # Neither transformers nor TransformerLens keeps it.
    return model.eval()


def _device(device: torch.device | str | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).split("\n")[0]
        raise ValueError(f"device={device!r} isn't available here: {reason}") from error


@contextmanager
def _no_installs() -> Iterator[None]:
    """For a multimodal model, TransformerLens installs torchvision, which can replace torch.

    It wants that only for images, and carries on without it if the command fails.
    """
    check_call = subprocess.check_call

    def unless_installing(command: Any, *args: Any, **kwargs: Any) -> int:
        if "install" in command:
            raise OSError("dyvec-tl installs no packages")
        return check_call(command, *args, **kwargs)

    with shadowing(subprocess, "check_call", unless_installing):
        yield
