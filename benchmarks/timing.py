"""Timing contenders in turn, so that a change in the machine's speed falls on all alike."""

import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median

import torch


def interleave(
    contenders: Mapping[str, Callable[[], object]], rounds: int
) -> dict[str, list[float]]:
    """Each contender's seconds in each round."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            contenders[name]()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def peak_gigabytes(status: str | None = None) -> float:
    """The most memory that a process has held, from its Linux status. The default is this one."""
    status = Path("/proc/self/status").read_text() if status is None else status
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e9


def report(what: str, numerators: list[float], denominators: list[float], scale: float = 1) -> None:
    """Print the median of the rounds' ratios, and their range."""
    ratios = [scale * a / b for a, b in zip(numerators, denominators, strict=True)]
    print(f"  {what}: {median(ratios):.3g} [{min(ratios):.3g}, {max(ratios):.3g}]", flush=True)


def require_equal(what: str, got: torch.Tensor, wanted: torch.Tensor, within: float = 1e-3) -> None:
    if not (error := float((got.cpu() - wanted.cpu()).abs().max())) <= within:
        raise SystemExit(
            f"{what} differs from the plain result by {error:.2g}, so nothing is timed."
        )
