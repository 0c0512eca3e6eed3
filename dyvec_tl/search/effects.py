"""Sharing out a fall in loss among the gates that caused it."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.checks import check_count


@torch.inference_mode(False)
@torch.enable_grad()
def integrated_gradients(
    loss: Callable[[Tensor], Float[Tensor, ""]],
    gates: Float[Tensor, "*gate"],
    steps: int,
    *,
    at_once: bool = False,
) -> Float[Tensor, "*gate"]:
    """Return each gate's share of the fall in ``loss``, as all gates rise from 0 to ``gates``.

    The method is integrated gradients (Sundararajan et al., 2017). A gate that helps has a share
    above 0, and a shut gate has none. The shares add up to ``loss(0) - loss(gates)``, more nearly
    with more ``steps``.

    Args:
        steps: How many gradients to average, at the midpoints of equal parts of the path.
        at_once: Give ``loss`` all the midpoints together, along a new first axis, and take their
            summed loss from it. On a few short rows, that is much faster than a pass for each.
    """
    check_count("steps", steps)
    gates = gates.detach().clone()  # A tensor that was made in inference mode takes no gradient.
    path = torch.stack([gates * (step + 0.5) / steps for step in range(steps)])

    def slope(at: Tensor) -> Tensor:
        return torch.autograd.grad(loss(at.requires_grad_()), at)[0]

    slopes = slope(path) if at_once else torch.stack([slope(point.clone()) for point in path])
    return -gates * slopes.mean(0)
