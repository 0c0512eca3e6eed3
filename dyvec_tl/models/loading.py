"""Loading a model by name."""

import subprocess
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dyvec_tl.models.adapter import Model, is_out_of_memory
from dyvec_tl.models.attention import with_float32_scores
from dyvec_tl.models.patching import shadowing
from dyvec_tl.prompts.tokens import load_tokenizer, saved_tokenizer

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_ADAPTER_CONFIG = "adapter_config.json"
_CONFIGS = ("config.json", _ADAPTER_CONFIG)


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

    A folder of LoRA weights is merged into its base model. If TransformerLens has no bridge for
    the model, you get the plain Hugging Face model, with a warning.

    Args:
        name: A hub id or a folder.
        revision: A branch, tag or commit of the hub's repository, such as Pythia's ``"step1000"``.
        dtype: The weights are read straight into this type. The default is bfloat16 on a CUDA
            device that has it, and float32 elsewhere.
        device: The default is CUDA if there is one, else the CPU.
        process_weights: Fold the norms and centre the weights, as ``HookedTransformer`` does.
        device_map: Spread the layers over several devices, as in ``transformers``: ``"auto"``.
    """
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
    source = str(folder.resolve()) if any((folder / f).is_file() for f in _CONFIGS) else str(name)
    if revision is not None and not (isinstance(revision, str) and revision):
        raise ValueError(f"revision={revision!r} must name a branch, a tag or a commit, as text.")
    if revision is not None and Path(source).is_dir():
        raise ValueError(f"{str(name)!r} is a folder, so it has no revision {revision!r}.")
    try:
        model = _load(source, revision, precision, place, device_map)
    except (OSError, ValueError, ImportError) as error:
        reason = textwrap.shorten(str(error), 600)
        what = f"{str(name)!r} at the revision {revision!r}" if revision else repr(str(name))
        raise ValueError(
            f"Can't load the model {what}; give a hub id or a model's folder. {reason}"
        ) from error
    if process_weights and not hasattr(model, "enable_compatibility_mode"):
        raise ValueError(f"{str(name)!r} has no bridge, so its weights can't be processed.")
    if process_weights:
        model.enable_compatibility_mode(disable_warnings=True)
        # TransformerLens 3.9 makes the biases that processing adds in float32, and then can't run.
        for weight in model.parameters():
            if weight.dtype == torch.float32:
                weight.data = weight.data.to(precision)
    model.__dict__["revision"] = revision  # Neither transformers nor TransformerLens keeps it.
    return model.eval()


def _load(
    source: str, revision: str | None, dtype: torch.dtype, device: torch.device, device_map: Any
) -> Model:
    from transformers import AutoModelForCausalLM

    where = {"device": device} if device_map is None else {"device_map": device_map}
    plainly = {"dtype": dtype, "device_map": device_map or {"": device}}
    if Path(source, _ADAPTER_CONFIG).is_file():
        merged = _merged(source, **plainly)
        has_own = Path(source, "tokenizer_config.json").is_file()
        tokenizer = load_tokenizer(source if has_own else merged.name_or_path)
        return _bridge(source, None, dtype=dtype, hf_model=merged, tokenizer=tokenizer)
    try:
        return _bridge(source, revision, dtype=dtype, **where)
    except Exception as error:  # It can fail in any way on a checkpoint that it doesn't expect.
        is_missing = isinstance(error, OSError) and not Path(source).is_dir()
        if is_missing or is_out_of_memory(error):
            raise
        reason = textwrap.shorten(str(error), 80)
    model = AutoModelForCausalLM.from_pretrained(source, revision=revision, **plainly)
    message = (
        f"TransformerLens can't load {source!r}, so it is a plain Hugging Face model: {reason}"
    )
    warnings.warn(message, stacklevel=3)
    return model


def _bridge(source: str, revision: str | None, **options: Any) -> Model:
    from transformer_lens.model_bridge import TransformerBridge

    with _no_installs():
        model = TransformerBridge.boot_transformers(source, revision=revision, **options)
    for block in getattr(model, "blocks", ()):
        if (attention := block._modules.get("attn")) is not None:
            vars(attention)["forward"] = partial(with_float32_scores, attention.forward)
    if revision is not None:  # A prompt's first token depends on the tokenizer as it was saved.
        saved_tokenizer(model.tokenizer, model.tokenizer.name_or_path, revision)
    return model


def _merged(folder: str, **options: Any) -> Model:
    """A Bridge around adapters that aren't merged gives wrong logits."""
    try:
        from peft import AutoPeftModelForCausalLM
    except ImportError as error:
        raise ValueError("It holds an adapter, which needs the peft package.") from error
    tuned = AutoPeftModelForCausalLM.from_pretrained(folder, **options)
    if tuned.active_peft_config.is_prompt_learning:
        raise ValueError("Its adapter adds virtual tokens, so positions can't be followed.")
    return tuned.merge_and_unload()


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
