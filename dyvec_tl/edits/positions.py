"""Which of a prompt's tokens an intervention edits."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool
from torch import Tensor

Positions = int | Sequence[int] | slice | Tensor
"""A column, one for each row, a slice of each row's real tokens, or a ``[batch, pos]`` mask."""


def choose_tokens(
    positions: Positions | None, real: Bool[Tensor, "batch pos"]
) -> Bool[Tensor, "batch pos"]:
    """The tokens to edit. The default is each row's last ``real`` one."""
    if positions is None:
        positions = slice(-1, None)
    if isinstance(positions, slice):
        return _sliced(positions, real)
    batch, length = real.shape
    given = torch.as_tensor(positions, device=real.device)
    if given.dtype == torch.bool:
        if given.shape not in ((batch, length), (1, length), (length,)):
            raise ValueError(
                f"The mask of positions has shape {list(given.shape)}, but the prompt has {batch} "
                f"rows of {length} tokens."
            )
        return given.expand(batch, length)
    columns = given.reshape(-1)
    is_mask = given.ndim > 1 and given.shape[-1] > 1
    outside = ((columns < -length) | (columns >= length)).any()
    if is_mask or given.is_floating_point() or len(columns) not in (1, batch) or outside:
        raise ValueError(
            f"positions={positions!r:.80} doesn't fit {batch} rows of {length} tokens; give one "
            "position, one for each row, a slice, or a mask of booleans."
        )
    chosen = torch.arange(length, device=real.device) == (columns % length)[:, None]
    return chosen.expand(batch, length)


def _sliced(part: slice, real: Tensor) -> Tensor:
    """Padding isn't counted, so a row is edited alike in any batch."""
    chosen = torch.zeros_like(real)
    for row, is_real in enumerate(real):
        chosen[row, is_real.nonzero()[:, 0][part]] = True
    return chosen
