"""What a search minimises."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from jaxtyping import Float, Int
from torch import Tensor

from dyvec_tl.scoring import cross_entropy

LogProbs = Float[Tensor, "sample token vocab"]
LossName = Literal["ce", "centred", "kl", "kl+ce"]

_CENTRED_WEIGHT = 4


class Targets(NamedTuple):
    """At each scored token, what the example says and what ICL predicts."""

    tokens: Int[Tensor, " token"]
    icl_log_probs: Float[Tensor, "token vocab"]


Loss = Callable[[LogProbs, Targets], Float[Tensor, "sample token"]]


@dataclass(frozen=True)
class Objective:
    """A loss, and the examples and tokens that it covers.

    Attributes:
        loss: ``"ce"`` for cross-entropy on the answers, ``"centred"`` for that and a term that
            ignores label bias, ``"kl"`` for the divergence from ICL's own distribution (after
            LIVE), ``"kl+ce"`` for the mean of ``"kl"`` and ``"ce"``, or a function of the
            log-probabilities and ``Targets``.
        leave_one_out: Score each shot with the mean of the rotations in which it isn't the query.
        whole_answers: Score every token of an answer, not only its first.
        sampled_queries: Also train on up to this many queries that the model itself writes and
            answers, given the shots as a prompt.
    """

    loss: LossName | Loss = "ce"
    leave_one_out: bool = False
    whole_answers: bool = False
    sampled_queries: int = 0

    def __post_init__(self) -> None:
        if self.loss not in get_args(LossName) and not callable(self.loss):
            names = ", ".join(get_args(LossName))
            raise ValueError(f"The objective {self.loss!r} is unknown; choose one of {names}.")
        if self.sampled_queries < 0:
            raise ValueError(f"sampled_queries={self.sampled_queries} can't be negative.")

    @property
    def needs_icl(self) -> bool:
        """Whether the loss reads ICL's predictions."""
        return self.loss not in ("ce", "centred")


def centred_ce(log_probs: LogProbs, tokens: Tensor) -> Float[Tensor, "sample token"]:
    """Cross-entropy, plus a larger one among the labels with each one's mean score taken away.

    Most positions move every shot towards one label, and that swamps what they do to tell shots
    apart. The second term sees only the latter. The centring is Batch Calibration's (Zhou et al.,
    2024), used here to train and not to predict.
    """
    scores = log_probs[..., tokens]  # A column for each scored token, so labels repeat.
    centred = scores - scores.mean(1, keepdim=True)
    repeats = (tokens[:, None] == tokens).sum(1)
    among_labels = (centred - repeats.log()).logsumexp(-1) - centred.diagonal(dim1=1, dim2=2)
    return cross_entropy(log_probs, tokens) + _CENTRED_WEIGHT * among_labels


def kl_to_icl(log_probs: LogProbs, targets: Targets) -> Float[Tensor, "sample token"]:
    """KL(ICL || the injected model)."""
    icl = targets.icl_log_probs
    return (icl.exp() * (icl - log_probs)).sum(-1)


def kl_and_ce(log_probs: LogProbs, targets: Targets) -> Float[Tensor, "sample token"]:
    """KL alone copies ICL's doubts, and an imperfect copy of a close call is often wrong."""
    return (kl_to_icl(log_probs, targets) + cross_entropy(log_probs, targets.tokens)) / 2


IMITATIONS: dict[str, Loss] = {"kl": kl_to_icl, "kl+ce": kl_and_ce}
