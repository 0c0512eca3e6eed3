"""What a search minimises."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from jaxtyping import Float, Int
from torch import Tensor

LogProbs = Float[Tensor, "sample token vocab"]


class Targets(NamedTuple):
    """At each scored token, what the example says and what ICL predicts."""

    tokens: Int[Tensor, " token"]
    icl_log_probs: Float[Tensor, "token vocab"]


Loss = Callable[[LogProbs, Targets], Float[Tensor, "sample token"]]


@dataclass(frozen=True)
class Objective:
    """A loss, and the examples and tokens that it covers.

    Attributes:
        loss: ``"ce"`` for cross-entropy on the answers, ``"kl"`` for the divergence from ICL's own
            distribution (after LIVE), or a function of the log-probabilities and ``Targets``.
        leave_one_out: Score each shot with the mean of the rotations in which it isn't the query.
        whole_answers: Score every token of an answer, not only its first.
        sampled_queries: Also train on up to this many queries that the model itself writes and
            answers, given the shots as a prompt.
    """

    loss: Literal["ce", "kl"] | Loss = "ce"
    leave_one_out: bool = False
    whole_answers: bool = False
    sampled_queries: int = 0

    def __post_init__(self) -> None:
        if self.loss not in ("ce", "kl") and not callable(self.loss):
            raise ValueError(f"The objective {self.loss!r} is unknown; choose 'ce' or 'kl'.")
        if self.sampled_queries < 0:
            raise ValueError(f"sampled_queries={self.sampled_queries} can't be negative.")


def kl_to_icl(log_probs: LogProbs, targets: Targets) -> Float[Tensor, "sample token"]:
    """KL(ICL || the injected model)."""
    icl = targets.icl_log_probs
    return (icl.exp() * (icl - log_probs)).sum(-1)
