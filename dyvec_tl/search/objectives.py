"""What a search minimises."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, get_args

from jaxtyping import Float, Int
from torch import Tensor

from dyvec_tl.engine.predictions import Predictions, Teacher
from dyvec_tl.engine.scoring import NodeLoss

LossName = Literal["ce", "centred", "kl", "kl+ce"]
LogProbs = Float[Tensor, "sample token vocab"]

_CENTRED_WEIGHT = 4


class Targets(NamedTuple):
    """At each scored token, what the example says and what ICL predicts.

    Attributes:
        tokens: The right token at each scored place.
        icl_log_probs: ICL's log-probabilities there.
    """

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
        skip_copies: Don't train on a query to which ICL only gives back the input, unless most of
            the shots' own answers repeat their inputs too.
    """

    loss: LossName | Loss = "ce"
    leave_one_out: bool = False
    whole_answers: bool = False
    sampled_queries: int = 0
    skip_copies: bool = False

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


def node_loss(objective: Objective, teacher: Teacher | None) -> NodeLoss:
    """The loss on one batch, for which ``teacher`` holds ICL's predictions if it needs them."""
    if not objective.needs_icl:
        return centred_ce if objective.loss == "centred" else Predictions.cross_entropy
    assert teacher is not None
    if callable(objective.loss):
        return partial(_users_own, objective.loss, teacher)
    return partial(kl_and_ce if objective.loss == "kl+ce" else kl_to_icl, teacher)


def centred_ce(predictions: Predictions, tokens: Tensor) -> Float[Tensor, "sample token"]:
    """Cross-entropy, plus a larger one among the labels with each one's mean score taken away.

    Most positions move every shot towards one label, and that swamps what they do to tell shots
    apart. The second term sees only the latter. The centring is Batch Calibration's (Zhou et al.,
    2024), used here to train and not to predict.
    """
    scores = predictions.log_probs(tokens)  # A column for each scored token, so labels repeat.
    centred = scores - scores.mean(1, keepdim=True)
    repeats = (tokens[:, None] == tokens).sum(1)
    among_labels = (centred - repeats.log()).logsumexp(-1) - centred.diagonal(dim1=1, dim2=2)
    return _CENTRED_WEIGHT * among_labels - scores.diagonal(dim1=1, dim2=2)


def kl_to_icl(icl: Teacher, predictions: Predictions, tokens: Tensor) -> Tensor:
    return predictions.divergence(icl)


def kl_and_ce(icl: Teacher, predictions: Predictions, tokens: Tensor) -> Tensor:
    """KL alone copies ICL's doubts, and an imperfect copy of a close call is often wrong."""
    return (predictions.divergence(icl) + predictions.cross_entropy(tokens)) / 2


def _users_own(loss: Loss, icl: Teacher, predictions: Predictions, tokens: Tensor) -> Tensor:
    return loss(predictions.logits.log_softmax(-1), Targets(tokens, icl.log_probs))
