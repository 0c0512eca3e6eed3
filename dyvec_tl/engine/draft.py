"""Draft scoring. A search has to rank masks, and needn't know each loss to five digits."""

from dataclasses import replace
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from dyvec_tl.engine.predictions import FromStates, Predictions
from dyvec_tl.models.weights import Layer, Linear, Weights, activation_named

_SHORTLIST = 2048
_PROBES = 16
_FLATTENING = 0.6
_NARROWEST = 256  # Below this width, converting the activations costs more than 8 bits save.


class Drafter:
    """A model's exact weights, and what draft scoring makes of them when it first needs to."""

    def __init__(self, exact: Weights) -> None:
        self.exact = exact

    @property
    def uses_eight_bits(self) -> bool:
        """Decided by the kind of processor and not by a timing, so that a fit can be repeated."""
        embedding = self.exact.embedding
        has_kernels = torch.backends.mkldnn.is_available() and hasattr(
            torch.ops.onednn, "qlinear_prepack"
        )
        is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        is_suited = embedding.dtype == torch.float32 and embedding.shape[1] >= _NARROWEST
        return embedding.is_cpu and is_x86 and has_kernels and is_suited

    @cached_property
    def quick(self) -> Weights:
        """The weights for passes that need no gradient."""
        if not self.uses_eight_bits:
            return self.exact
        blocks = [
            replace(
                block,
                qkv=(EightBitLinear(*block.qkv),),
                out=EightBitLinear(block.out),
                up=(EightBitLinear(*block.up),),
                down=EightBitLinear(block.down),
            )
            for block in self.exact.blocks
        ]
        # GELU's two forms differ by less than 8 bits show, and torch's kernel for this is quicker.
        is_gelu = self.exact.activation is activation_named("gelu_new")
        activation = activation_named("gelu") if is_gelu else self.exact.activation
        return replace(self.exact, blocks=blocks, activation=activation)

    @cached_property
    def _log_noise(self) -> Float[Tensor, " vocab"]:
        weight = self.exact.unembedding.weight
        noise = torch.rand(len(weight), generator=torch.Generator().manual_seed(0), device="cpu")
        return (1 - noise).log().to(weight.device)

    def predictions(self, states: Tensor, targets: Tensor) -> Predictions:
        unembedding = self.exact.unembedding
        is_worth_it = len(unembedding.weight) > 2 * _SHORTLIST and len(states) >= 2
        if not is_worth_it:
            return FromStates(states, unembedding)
        return Shortlisted(states, unembedding, targets, self._log_noise)


class Shortlisted(FromStates):
    """Predictions whose normaliser is estimated from a shortlist of the vocabulary.

    The list is drawn anew in each call, from the full distributions of a few means of the samples'
    own states. It holds the targets, the likely tokens, and a random sample of the others, each of
    which stands for as many as it was drawn from (priority sampling; Duffield, Lund and Thorup,
    2007). So probability that a search moves outside the likely tokens still counts against it.
    """

    def __init__(
        self, states: Tensor, unembedding: Linear, targets: Int[Tensor, " node"], log_noise: Tensor
    ) -> None:
        super().__init__(states, unembedding)
        self._targets, self._log_noise = targets, log_noise

    def normalise(self) -> Tensor:
        with torch.no_grad():
            samples, nodes, _ = self.states.shape
            groups = max(1, min(_PROBES // nodes, samples // 8))
            probes = torch.cat([part.mean(0) for part in self.states.tensor_split(groups)])
            # With so few probes, the product is quicker this way round.
            weight, bias = self.unembedding.weight, self.unembedding.bias
            logits = (weight @ probes.T).T.float().contiguous()
            log_probs = (logits if bias is None else logits + bias).log_softmax(-1)
            # Flattened, since a single sample's distribution strays from its group's.
            importance = (_FLATTENING * log_probs.amax(0)).index_fill(0, self._targets, torch.inf)
            priority, tokens = (importance - self._log_noise).topk(_SHORTLIST + 1)
            log_weights = (priority[-1] - importance[tokens[:-1]]).clamp(min=0)
        return (self.logits_of(tokens[:-1]) + log_weights).logsumexp(-1)


class EightBitLinear:
    """Linear layers side by side, with weights rounded by channel and activations by token.

    The weights use 7 of their bits, since without VNNI two products are summed in 16.
    """

    def __init__(self, *layers: Layer) -> None:
        linears = [layer for layer in layers if isinstance(layer, Linear)]
        weight = torch.cat([linear.weight.flatten(0, -2) for linear in linears])
        biases = [
            torch.zeros(linear.weight.shape[:-1]) if linear.bias is None else linear.bias
            for linear in linears
        ]
        self._scales = weight.abs().amax(1).clamp(min=1e-12) / 63
        rounded = (weight / self._scales[:, None]).round_().to(torch.int8)
        self._packed = torch.ops.onednn.qlinear_prepack(rounded, None)
        self._zeros = torch.zeros(len(weight), dtype=torch.long)
        # What the lowest level adds to each output, and the bias.
        bias = torch.cat([part.flatten() for part in biases])
        self._offsets = torch.stack([rounded.sum(1) * self._scales, bias])

    def __call__(self, x: Float[Tensor, "token d_in"]) -> Float[Tensor, "token d_out"]:
        low = x.amin(1, keepdim=True)
        step = (x.amax(1, keepdim=True) - low).clamp_(min=1e-12) / 255
        levels = (x - (low - step / 2)).div_(step).to(torch.uint8)
        product = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, self._packed, self._scales, self._zeros, None,
            1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip
        return product.mul_(step).addmm_(torch.cat([low, torch.ones_like(low)], 1), self._offsets)
