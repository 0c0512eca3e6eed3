"""A control for the search: would any mask of that size have done?"""

import torch

from dyvec_tl.vector import DyVec


def random_mask(vector: DyVec, *, seed: int = 0) -> DyVec:
    """The vector's latents and strategy, with its mask's values dealt to random positions."""
    order = torch.randperm(vector.mask.numel(), generator=torch.Generator().manual_seed(seed))
    return vector.replace(mask=vector.mask.flatten()[order].view_as(vector.mask))
