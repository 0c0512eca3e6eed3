"""A control for the search: would any mask of that size have done?"""

from dataclasses import replace
from typing import TypeVar

import torch

from dyvec_tl.methods.steering import Steering, swap_or_itself

V = TypeVar("V", bound=Steering)


def random_mask(vector: V, *, seed: int = 0) -> V:
    """Return the vector with its gates shuffled over all the positions.

    In a sum, masks of one shape get the same shuffle, so edits that shared positions still do.
    """
    vector, edits = swap_or_itself(vector), []
    for edit in vector.edits:
        generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(edit.mask.numel(), generator=generator, device="cpu")
        edits.append(replace(edit, mask=edit.mask.flatten()[order].view_as(edit.mask)))
    return vector._copy(edits)
