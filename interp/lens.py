"""The logit lens: which tokens the injected segments point to."""

from typing import Any

import pandas as pd
import torch

import dyvec_tl as dv


@torch.no_grad()
def logit_lens(model: Any, vector: dv.DyVec, top: int = 5) -> pd.DataFrame:
    """The ``top`` tokens that each layer's injected segments promote, read straight off.

    The segments go through the final norm and the unembedding, less what their biases give alone.
    That is their direct effect: it leaves out all that later layers make of them.
    """
    vector.check(model)
    width = vector.latents.shape[1] // vector.segments
    injected = vector.beta * vector.latents * vector.mask.repeat_interleave(width, dim=1)
    rows = []
    for layer in injected.any(1).nonzero()[:, 0].tolist():
        written = injected[layer]
        if vector.site == "aha":
            weights = model.blocks[layer].attn.W_O.flatten(0, 1)
            written = written.to(weights) @ weights
        pair = torch.stack([written, torch.zeros_like(written)]).to(model.W_U)
        logits, bias = model.unembed(model.ln_final(pair[None]))[0].float()
        best = (logits - bias - (logits - bias).mean()).topk(top)
        for rank, (logit, token) in enumerate(
            zip(*(part.tolist() for part in best), strict=True), 1
        ):
            rows.append((layer, rank, model.tokenizer.decode([token]), token, logit))
    return pd.DataFrame(rows, columns=["layer", "rank", "token", "token_id", "logit"])
