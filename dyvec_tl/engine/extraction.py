"""Reading latents from prompts with demonstrations: Exhaustive Query Rotation (Eq. 4 to 6)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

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
    reader = Reader(adapter, template, ModelStore(store, adapter))
    if prompts is not None:
        return reader.read(prompts, site).latents
    return reader.rotations(Shots(shots), site, shots_per_prompt)


def leave_one_out(latents: Float[Tensor, "prompt layer d"]) -> Float[Tensor, "shot layer d"]:
    """For each shot, the mean of the rotations in which it isn't the query."""
    return (latents.sum(0) - latents) / (len(latents) - 1)


class Reader:
    """Reads few-shot prompts from the store or, failing that, from the model."""

    def __init__(self, adapter: Adapter, template: Template | None, store: ModelStore) -> None:
        self.adapter, self.encoder, self.store = adapter, adapter.encoder(template), store

    def rotations(
        self, shots: Shots, site: Site, shots_per_prompt: int | None = None
    ) -> Float[Tensor, "prompt layer d"]:
        """The latents of every rotation, within groups of ``shots_per_prompt`` shots."""
        groups = in_groups(shots, shots_per_prompt)
        return torch.cat([self.read(rotations(group), site).latents for group in groups])

    def read(
        self, prompts: Sequence[Prompt], site: Site | None, scored: Sequence[Tokens] | None = None
    ) -> Reading:
        """The latents at ``site``, if one is given, and the logits of any ``scored`` tokens."""
        if not prompts:
            raise ValueError("There are no prompts to read latents from.")
        asked = [
            _Asked(self.encoder.prompt(query[0], shown, max(0, len(tokens) - 1)), site, tokens)
            for (shown, query), tokens in zip(prompts, scored or [()] * len(prompts), strict=True)
        ]
        found = {key: self.store.get(*key) for one in asked for key in one.keys.values()}
        missing = [one for one in asked if any(found[key] is None for key in one.keys.values())]
        for one, parts in _run(self.adapter, list(dict.fromkeys(missing))):
            for name, key in one.keys.items():
                if found[key] is None:
                    found[key] = parts[name]
                    self.store.put(parts[name], *key)

        def each(name: str) -> list[Tensor]:
            tensors: list[Any] = [found[one.keys[name]] for one in asked if name in one.keys]
            return [tensor.to(self.adapter.device) for tensor in tensors]

        return Reading(torch.stack(each("latents")) if site else torch.empty(0), each("logits"))


class _Asked(NamedTuple):
    prompt: Tokens
    site: Site | None
    scored: Tokens

    @property
    def keys(self) -> dict[str, tuple[Any, ...]]:
        """The store's key for each thing that is wanted of the prompt."""
        keys: dict[str, Any] = {"latents": (self.site, self.prompt)} if self.site else {}
        return keys | ({"logits": ("logits", self.prompt, self.scored)} if self.scored else {})


@torch.no_grad()
def _run(adapter: Adapter, asked: list[_Asked]) -> Iterator[tuple[_Asked, dict[str, Tensor]]]:
    if not asked:
        return
    site, longest = asked[0].site, max(1, *(len(one.scored) for one in asked))
    if site:
        adapter.width(site)  # It refuses a site that the model lacks.
    # A user's hook may count positions, so it has to see whole prompts.
    name: Any = "plain" if site and adapter.user_hooks() else None
    engine = Engine(adapter, [one.prompt for one in asked], longest - 1, filter(None, [site]), name)
    for batch in track(list(engine.batches(longest)), "Reading prompts"):
        paths = [answer_nodes(row, asked[n].scored) or [Node(row)] for row, n in enumerate(batch)]
        backend, recorder = engine.prepare(batch, chain(*paths)), Recorder(site, adapter.n_layers)
        predictions, latents = backend.predict(recorder), recorder.latents()
        for row, (n, path) in enumerate(zip(batch, paths, strict=True)):
            parts = {"latents": latents[row]} if site else {}
            if site and not latents[row].isfinite().all():
                raise ValueError(
                    f"The latents aren't finite in {adapter.dtype}; try bfloat16 or float32."
                )
            if asked[n].scored:
                parts["logits"] = predictions.logits[0, [backend.nodes[node] for node in path]]
            yield asked[n], parts
