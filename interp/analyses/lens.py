"""What a vector writes directly: the tokens that it promotes, and its own term in a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

import dyvec_tl as dv
from dyvec_tl.checks import check_choice, check_count
from dyvec_tl.edits.edit import widen
from interp.analyses.arms import TestRows, rows_or_shots
from interp.analyses.positions import as_vector, plain, site_of, sites_of
from interp.analyses.sources import with_noise

_NOISE_DRAWS = 19  # So that noise beats them all one time in twenty.
_COLUMNS = ["layer", "rank", "token", "token_id", "logit", "noise_logit", "noise_high"]


@torch.no_grad()
def logit_lens(
    model: Any,
    vector: dv.Intervention,
    top: int = 5,
    *,
    rows: TestRows | None = None,
    at: Literal["prompt", "answer"] = "prompt",
    seed: int = 0,
    tokenizer: Any = None,
) -> pd.DataFrame:
    """The ``top`` tokens that each layer's injected latents promote, read straight off.

    ``logit`` is their direct effect, above the vocabulary's mean and before any cap or scale on the
    logits. The final norm is held at its scale in a steered run on each of ``rows``, or else of the
    shots. It leaves out what the vector removes, and all that later layers make of it.

    Any direction promotes some tokens. ``noise_logit`` is the mean logit at the same rank for
    Gaussian latents of the same lengths, and ``noise_high`` is the highest of its 19 draws.

    Args:
        at: ``"answer"`` reads what is injected at generated tokens, such as the answer latents.
    """
    adapter = dv.adapt(model, tokenizer)
    vector = as_vector(vector, adapter)
    check_count("top", top)
    top, generator = min(top, adapter.d_vocab), torch.Generator().manual_seed(seed)
    prompts = [vector.tokens(adapter, row.input) for row in rows_or_shots(vector, rows)]
    if "aha" in sites_of(vector):
        require_linear_heads(adapter, prompts[0])
    finals = torch.stack([_final_state(adapter, vector, tokens) for tokens in prompts])
    vector = _injected_at(vector, at)
    noises = [with_noise(vector, generator) for _ in range(_NOISE_DRAWS)]
    written, unembedding = _written(adapter, [vector, *noises]), adapter.unembedding.float()
    table = []
    for layer in written[0].any(-1).nonzero()[:, 0].tolist():
        normed = through_norm(adapter, written[:, layer], finals)
        logits = normed.to(unembedding) @ unembedding.T
        values, tokens = (logits - logits.mean(-1, keepdim=True)).topk(top)
        for rank, token in enumerate(tokens[0].tolist()):
            real, noise = values[0, rank], values[1:, rank]
            numbers = map(float, (real, noise.mean(), noise.max()))
            table.append((layer, rank + 1, adapter.tokenizer.decode([token]), token, *numbers))
    return pd.DataFrame(table, columns=_COLUMNS)


@torch.no_grad()
def own_term(
    model: Any,
    vector: dv.Intervention,
    tokens: Int[Tensor, "batch pos"],
    *,
    site: str | None = None,
    tokenizer: Any = None,
) -> Float[Tensor, "layer batch pos d"]:
    """The displacement at the vector's site, in a run on unpadded ``tokens`` under ``apply``.

    A SAR vector edits attention's output after the heads are summed. So the heads' results, as
    TransformerLens's ``stack_head_results`` gives them, add up to ``attn_out`` only with this term
    and the bias.

    Args:
        site: Which of a sum's sites. All its edits are applied either way.
    """
    adapter = dv.adapt(model, tokenizer)
    vector = as_vector(vector, adapter)
    site = site_of(vector) if site is None else site
    if site not in sites_of(vector):
        raise ValueError(f"The intervention has no edit at {site!r}.")
    if not isinstance(tokens, Tensor) or tokens.ndim != 2:
        raise ValueError("tokens must be a [batch, pos] tensor, as vector.tokens gives.")
    # Hooks run in the order in which they are added.
    with (
        recording(adapter, site) as before,
        vector.apply(adapter),
        recording(adapter, site) as after,
    ):
        run(adapter, tokens)
    return torch.stack(after) - torch.stack(before)


@contextmanager
def recording(adapter: dv.Adapter, site: str) -> Iterator[list[Float[Tensor, "batch pos d"]]]:
    """Collect each layer's activation in one pass."""
    seen: list[Tensor] = []

    def keep(_: int, act: Tensor) -> None:
        seen.append(act.to(adapter.device, torch.float32, copy=True))

    with adapter.hooks(site, keep):
        yield seen


def run(adapter: dv.Adapter, tokens: Int[Tensor, "batch pos"]) -> None:
    """A pass for its hooks alone, which unembeds only one token."""
    adapter.run(tokens.to(adapter.device), torch.tensor([0]))


def _injected_at(vector: dv.Intervention, at: str) -> dv.Intervention:
    check_choice("at", at, Literal["prompt", "answer"])

    def there(edit: dv.Edit) -> dv.Edit:
        latents = (
            edit.latents if at == "prompt" or edit.answer_latents is None else edit.answer_latents
        )
        mask = edit.mask * (edit.steer in (at, "all"))
        return replace(edit, mask=mask, latents=latents, answer_latents=None)

    return vector.with_edits(map(there, vector.edits))


def _final_state(
    adapter: dv.Adapter, vector: dv.Intervention, tokens: Tensor
) -> Float[Tensor, " d_model"]:
    with vector.apply(adapter), recording(adapter, "block") as blocks:
        run(adapter, tokens)
    return blocks[-1][0, -1].cpu()


def _written(
    adapter: dv.Adapter, vectors: list[dv.Intervention]
) -> Float[Tensor, "vector layer d_model"]:
    """What each layer injects that reaches the final norm. The vectors differ only in latents."""

    def added(site: str) -> Tensor:
        total = torch.zeros(len(vectors), adapter.n_layers, vectors[0].fingerprint.width(site))
        for number, vector in enumerate(vectors):
            for edit in (edit for edit in vector.edits if edit.site == site):
                gates = widen(plain(edit.mask), total.shape[-1])
                total[number] += gates * plain(edit.beta * edit.latents)
        return total

    def kept(site: str) -> Tensor:
        share = torch.ones(adapter.n_layers, adapter.d_model)
        for edit in (edit for edit in vectors[0].edits if edit.site == site):
            share += widen(plain(edit.mask * (edit.alpha - 1)), adapter.d_model)
        return share

    heads, attention = added("aha"), added("sar")
    for layer in heads[0].any(-1).nonzero()[:, 0].tolist():
        weights = plain(adapter.output_weights(layer)).flatten(0, 1)
        attention[:, layer] += kept("sar")[layer] * (heads[:, layer] @ weights)
    written = kept("block") * (attention + added("mlp")) + added("block")
    # An edit to a block's output scales, or erases, all that the layers below it wrote.
    for layer, share in enumerate(kept("block")):
        written[:, :layer] *= share
    return written


def through_norm(
    adapter: dv.Adapter,
    written: Float[Tensor, "vector d_model"],
    finals: Float[Tensor, "prompt d_model"],
) -> Float[Tensor, "vector d_model"]:
    """The final norm's linear part, at each real state's scale, averaged over the prompts.

    A vector that is stretched to a real state's length is divided by that state's scale. So the
    model's own norm does the work, whatever its weights and epsilon.
    """

    def norm(states: Tensor) -> Tensor:
        given = torch.cat([states, torch.zeros_like(states[:1])]).to(adapter.unembedding)
        normed = plain(adapter.final_norm(given[None])[0])
        return normed[:-1] - normed[-1]

    if norm(torch.ones_like(written[:1])).abs().max() < 1e-4:  # It takes the mean away.
        written, finals = (x - x.mean(-1, keepdim=True) for x in (written, finals))
    lengths = written.norm(dim=-1, keepdim=True).clamp_min(1e-12)
    stretches = [final.norm() / lengths for final in finals]
    return torch.stack([norm(written * stretch) / stretch for stretch in stretches]).mean(0)


def require_linear_heads(adapter: dv.Adapter, tokens: Tensor) -> None:
    with recording(adapter, "aha") as heads, recording(adapter, "sar") as outputs:
        run(adapter, tokens)
    weights = plain(adapter.output_weights(0)).flatten(0, 1)
    # Differences between tokens leave the bias out.
    expected, found = plain(heads[0][0]).diff(dim=0) @ weights, plain(outputs[0][0]).diff(dim=0)
    if (expected - found).norm() > 0.1 * found.norm():
        raise dv.NotApplicableError(
            f"In {adapter.name} a norm or a scale lies between the heads and the residual stream, "
            "so an 'aha' vector's direct effect can't be read off. A 'sar' vector's can."
        )
