"""How much work goes into one forward pass."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from dyvec_tl.models import Adapter
from dyvec_tl.models.adapter import is_out_of_memory

T = TypeVar("T")

# On a CPU, matrix products are at full speed by a few hundred rows, and more only spill the cache.
_CPU_TOKENS = 512
_CPU_CACHE_BYTES = 2**29
_MAX_GPU_TOKENS = 8192


def token_budget(adapter: Adapter) -> int:
    """How many tokens a pass may unembed, and keep activations of for a backward pass."""
    free = _free_bytes(adapter)
    if free is None:
        return _CPU_TOKENS
    activations = 30 * adapter.n_layers * adapter.d_model * adapter.dtype.itemsize
    logits = 4 * adapter.d_vocab * torch.float32.itemsize
    # A power of two, so that small changes in free memory don't change the batches.
    fits = max(1, free // 2 // (activations + logits))
    return min(_MAX_GPU_TOKENS, 1 << (fits.bit_length() - 1))


def cache_budget(adapter: Adapter) -> int:
    """How many tokens' keys and values a batch may hold."""
    free = _free_bytes(adapter)
    grouped = adapter.config.get("n_key_value_heads") or adapter.config.get("num_key_value_heads")
    heads = grouped or adapter.n_heads
    per_token = 2 * adapter.n_layers * heads * adapter.d_head * adapter.dtype.itemsize
    return max(1, (_CPU_CACHE_BYTES if free is None else free // 4) // per_token)


class Batcher:
    """Cuts work into batches, which stay half the size after each out-of-memory error."""

    def __init__(self) -> None:
        self.limit: int | None = None

    def map(self, work: Callable[[slice], T], total: int, size: int) -> Sequence[T]:
        results, start = [], 0
        while start < total:
            size = min(size, self.limit or size)
            stop = min(total, start + size)
            try:
                results.append(work(slice(start, stop)))
                start = stop
            except RuntimeError as error:
                if stop - start == 1 or not is_out_of_memory(error):
                    raise
                self.limit = (stop - start) // 2
        return results


def _free_bytes(adapter: Adapter) -> int | None:
    """What is left on the fullest of the model's CUDA devices, if it has any."""
    cuda = torch.cuda
    devices = {p.device for p in adapter.parameters if p.is_cuda}
    free = [
        cuda.mem_get_info(d)[0] + cuda.memory_reserved(d) - cuda.memory_allocated(d)
        for d in devices
    ]
    return min(free, default=None)
