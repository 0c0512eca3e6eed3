"""Reading latents from prompts with demonstrations: Exhaustive Query Rotation (Eq. 4 to 6)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.engine.backend import Node, Recorder, answer_nodes
from dyvec_tl.engine.core import Engine
from dyvec_tl.engine.store import ModelStore, StoreOption
from dyvec_tl.models import Adapter, Model, adapt
from dyvec_tl.progress import track
from dyvec_tl.prompts import Prompt, Template, Tokens, in_groups, rotations
from dyvec_tl.sites import Site
from dyvec_tl.tasks.examples import Pairs, Shots


@dataclass(frozen=True, eq=False)
class Reading:
    """What a model made of some prompts."""

    latents: Float[Tensor, "prompt layer d"]
    logits: list[Float[Tensor, "depth vocab"]]
    """For each prompt that came with an answer, the logits that predict the answer's tokens."""


def extract_latents(
    model: Model,
    shots: Pairs,
    site: Site = "sar",
    *,
    template: Template | None = None,
    prompts: Sequence[Prompt] | None = None,
    shots_per_prompt: int | None = None,
    store: StoreOption = True,
    tokenizer: Any = None,
) -> Float[Tensor, "prompt layer d"]:
    """The last token's latents in every layer, for each rotation of the shots (Eq. 4 and 5).

    Prompt n has shot n as its query, and the mean over prompts is Eq. 6. The result is float32.

    Args:
        prompts: ``(demonstrations, query example)`` pairs to read in place of the rotations.
        shots_per_prompt: Rotate within groups of this many shots, as ``fit`` does.
    """
    adapter = adapt(model, tokenizer)
    encoder = adapter.encoder(template)
    kept, found = ModelStore(store, adapter), []
    groups = (
        [prompts]
        if prompts is not None
        else map(rotations, in_groups(Shots(shots), shots_per_prompt))
    )
    for group in groups:
        tokens = [encoder.prompt(query[0], demonstrations) for demonstrations, query in group]
        found.append(read(adapter, tokens, site, kept).latents)
    return torch.cat(found)


def leave_one_out(latents: Float[Tensor, "prompt layer d"]) -> Float[Tensor, "shot layer d"]:
    """For each shot, the mean of the rotations in which it isn't the query."""
    return (latents.sum(0) - latents) / (len(latents) - 1)


def read(
    adapter: Adapter,
    prompts: Sequence[Tokens],
    site: Site,
    store: ModelStore,
    answers: Sequence[Tokens] | None = None,
) -> Reading:
    """Read each prompt from the store or, failing that, from the model."""
    adapter.width(site)
    if not prompts:
        raise ValueError("There are no prompts to read latents from.")
    asked = list(zip(prompts, answers or [()] * len(prompts), strict=True))
    latents: dict[Tokens, Tensor] = {}
    logits: dict[tuple[Tokens, Tokens], Tensor] = {}
    for prompt, answer in dict.fromkeys(asked):
        if (stored := store.get(site, prompt)) is not None:
            latents[prompt] = stored.to(adapter.device)
        if answer and (stored := store.get("logits", prompt, answer)) is not None:
            logits[prompt, answer] = stored.to(adapter.device)
    missing = [
        (prompt, answer)
        for prompt, answer in dict.fromkeys(asked)
        if prompt not in latents or (answer and (prompt, answer) not in logits)
    ]
    for (prompt, answer), new_latents, new_logits in _run(adapter, missing, site):
        if not new_latents.isfinite().all():
            raise ValueError(
                f"The latents aren't finite in {adapter.dtype}; try bfloat16 or float32."
            )
        if prompt not in latents:
            latents[prompt] = new_latents
            store.put(new_latents, site, prompt)
        if answer:
            logits[prompt, answer] = new_logits
            store.put(new_logits, "logits", prompt, answer)
    stacked = torch.stack([latents[prompt] for prompt in prompts])
    return Reading(stacked, [logits[prompt, answer] for prompt, answer in asked if answer])


@torch.no_grad()
def _run(
    adapter: Adapter, asked: list[tuple[Tokens, Tokens]], site: Site
) -> Iterator[tuple[tuple[Tokens, Tokens], Tensor, Tensor]]:
    if not asked:
        return
    longest = max(1, *(len(answer) for _, answer in asked))
    # A user's hook may count positions, so it has to see whole prompts.
    backend_name: Any = "plain" if adapter.user_hooks() else None
    engine = Engine(adapter, [prompt for prompt, _ in asked], longest - 1, [site], backend_name)
    for batch in track(list(engine.batches(longest)), "Extracting latents"):
        paths = [answer_nodes(row, asked[n][1]) for row, n in enumerate(batch)]
        nodes = [node for row, path in enumerate(paths) for node in path or [Node(row)]]
        backend, recorder = engine.prepare(batch, nodes), Recorder(site, adapter.n_layers)
        predictions, latents = backend.predict(recorder), recorder.latents()
        for row, (n, path) in enumerate(zip(batch, paths, strict=True)):
            places = [backend.nodes[node] for node in path]
            yield asked[n], latents[row], predictions.logits[0, places] if path else torch.empty(0)
