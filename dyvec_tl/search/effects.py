"""Sharing out a fall in loss among the gates that caused it."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.checks import check_count


@torch.inference_mode(False)
@torch.enable_grad()
def integrated_gradients(
    loss: Callable[[Float[Tensor, "*gate"]], Float[Tensor, ""]],
    gates: Float[Tensor, "*gate"],
    steps: int,
) -> Float[Tensor, "*gate"]:
    """Return each gate's share of the fall in ``loss``, as all gates rise from 0 to ``gates``.

    The method is integrated gradients (Sundararajan et al., 2017). A gate that helps has a share
    above 0, and a shut gate has none. The shares add up to ``loss(0) - loss(gates)``, more nearly
    with more ``steps``.

    Args:
        steps: How many gradients to average, at the midpoints of equal parts of the path.
    """
    check_count("steps", steps)
    gates = gates.detach().clone()  # A tensor that was made in inference mode takes no gradient.
    slopes = torch.zeros_like(gates)
    for step in range(steps):
        partway = (gates * (step + 0.5) / steps).requires_grad_()
        slopes += torch.autograd.grad(loss(partway), partway)[0]
    return -gates * slopes / steps
