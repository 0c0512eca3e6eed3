"""What a back end predicts, in the forms that losses and answers read.

The built-in losses need only a few tokens' log-probabilities, and one dot product for ICL's. So
the fast back ends give final states, and never hold a logit for every token of the vocabulary.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dyvec_tl.models.weights import Linear, unembed_in_float32

_CPU_LOGITS = 2**19  # As many logits as stay in a processor's cache while they are summed.
_GPU_LOGITS = 2**26


class Teacher:
    """A distribution to imitate at each node."""

    def __init__(self, logits: Float[Tensor, "node vocab"]) -> None:
        self.log_probs = logits.float().log_softmax(-1)
        self.entropy = -(self.probs * self.log_probs.nan_to_num()).sum(-1)
        self._mean_row: tuple[Tensor, Tensor | float] | None = None

    @property
    def probs(self) -> Float[Tensor, "node vocab"]:
        return self.log_probs.exp()

    def mean_row(self, unembedding: Linear) -> tuple[Float[Tensor, "node d"], Tensor | float]:
        """The unembedding's weights and bias, averaged under the distribution."""
        if self._mean_row is None:
            weight, bias = unembedding.weight, unembedding.bias
            mean_bias = 0.0 if bias is None else self.probs @ bias.float()
            self._mean_row = unembed_in_float32(self.probs, weight.T, None), mean_bias
        return self._mean_row


class Predictions(ABC):
    """The next token's distribution at each node of each sample, in float32.

    Attributes:
        states: What enters the unembedding.
    """

    states: Float[Tensor, "sample node d"]

    @property
    @abstractmethod
    def logits(self) -> Float[Tensor, "sample node vocab"]: ...

    @abstractmethod
    def logits_at(self, nodes: list[int]) -> Float[Tensor, "sample node vocab"]:
        """The logits at only these nodes."""

    @abstractmethod
    def logits_of(self, tokens: Int[Tensor, " token"]) -> Float[Tensor, "sample node token"]:
        """Only these tokens' logits, at every node."""

    def log_probs(self, tokens: Int[Tensor, " token"]) -> Float[Tensor, "sample node token"]:
        """These tokens' log-probabilities, at every node."""
        return self.logits_of(tokens) - self._normaliser[..., None]

    @abstractmethod
    def divergence(self, teacher: Teacher) -> Float[Tensor, "sample node"]:
        """KL(teacher || this)."""

    def cross_entropy(self, tokens: Int[Tensor, " node"]) -> Float[Tensor, "sample node"]:
        """The loss of one token for each node."""
        return self._normaliser - self._logit_at(tokens)

    @property
    @abstractmethod
    def _normaliser(self) -> Float[Tensor, "sample node"]: ...

    @abstractmethod
    def _logit_at(self, tokens: Int[Tensor, " node"]) -> Float[Tensor, "sample node"]: ...


class FromLogits(Predictions):
    """A model's own logits, with whatever it does to them after the unembedding."""

    def __init__(self, states: Tensor, logits: Tensor) -> None:
        self.states, self._logits = states, logits.float()

    @property
    def logits(self) -> Tensor:
        return self._logits

    def logits_at(self, nodes: list[int]) -> Tensor:
        return self._logits[:, nodes]

    @cached_property
    def _normaliser(self) -> Float[Tensor, "sample node"]:
        parts = self._logits.split(1) if self._logits.is_cpu else [self._logits]
        return torch.cat([part.logsumexp(-1) for part in parts])

    def _logit_at(self, tokens: Tensor) -> Tensor:
        return self._logits.gather(-1, tokens[:, None].expand(len(self._logits), -1, 1))[..., 0]

    def logits_of(self, tokens: Tensor) -> Tensor:
        return self._logits.index_select(-1, tokens)

    def divergence(self, teacher: Teacher) -> Tensor:
        # Logits can be large beside their differences, so the normaliser is taken off first.
        parts, probs = zip(self._logits, self._normaliser[..., None], strict=True), teacher.probs
        expected = [((logits - total) * probs).sum(-1) for logits, total in parts]
        return -teacher.entropy - torch.stack(expected)


class FromStates(Predictions):
    """Final states, and the unembedding that would turn them into logits."""

    def __init__(self, states: Tensor, unembedding: Linear) -> None:
        self.states, self.unembedding = states, unembedding

    @cached_property
    def logits(self) -> Tensor:
        return self.unembedding.in_float32(self.states)

    def logits_at(self, nodes: list[int]) -> Tensor:
        return self.unembedding.in_float32(self.states[:, nodes])

    @cached_property
    def _normaliser(self) -> Float[Tensor, "sample node"]:
        """The log-sum-exp of the logits, taken over a part of the vocabulary at a time."""
        at_once = _CPU_LOGITS if self.states.is_cpu else _GPU_LOGITS
        step = max(1024, at_once // self.states.shape[:2].numel())
        starts = range(0, len(self.unembedding.weight), step)
        sums = [self.logits_of(slice(start, start + step)).logsumexp(-1) for start in starts]
        return torch.stack(sums).logsumexp(0)

    def logits_of(self, tokens: Tensor | slice) -> Float[Tensor, "sample node token"]:
        return self.unembedding.in_float32(self.states, tokens)

    def _logit_at(self, tokens: Tensor) -> Tensor:
        weight, bias = self.unembedding.weight, self.unembedding.bias
        logits = (self.states.float() * weight[tokens]).sum(-1)
        return logits if bias is None else logits + bias[tokens]

    def divergence(self, teacher: Teacher) -> Tensor:
        weight, bias = teacher.mean_row(self.unembedding)
        mean_logit = (self.states.float() * weight).sum(-1) + bias
        return self._normaliser - mean_logit - teacher.entropy


def check_finite(logits: Tensor, dtype: torch.dtype) -> None:
    """A model may rule a token out with minus infinity, but its best must be a number."""
    if not logits.amax(-1).isfinite().all():
        raise ValueError(
            f"The model's logits aren't finite in {dtype}. Try bfloat16, float32 or a weaker edit."
        )
