"""Extracting latents from prompts with demonstrations: Exhaustive Query Rotation (Eq. 4 to 6)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.checks import check_choice
from dyvec_tl.engine.backend import Recorder, answer_nodes
from dyvec_tl.engine.core import Engine
from dyvec_tl.engine.store import ModelStore, StoreOption
from dyvec_tl.models import Adapter, Model, adapt
from dyvec_tl.models.products import precise_products
from dyvec_tl.models.sites import Site
from dyvec_tl.prompts import Template, Tokens
from dyvec_tl.tasks.examples import Example, Pairs, Prompt, Shots


def rotations(shots: Sequence[Example]) -> list[Prompt]:
    """Prompt n asks shot n, after all the other shots in their own order (Eq. 4)."""
    if len(shots) < 2:
        raise ValueError(
            f"Got {len(shots)} shots, but at least 2 are needed: one query, one demonstration."
        )
    return [([*shots[:n], *shots[n + 1 :]], shot) for n, shot in enumerate(shots)]


def mean_latents(latents: Float[Tensor, "prompt ... layer d"]) -> Float[Tensor, "... layer d"]:
    """A task's latents, which are the mean over its prompts (Eq. 6)."""
    return latents.mean(0)


def leave_one_out(
    latents: Float[Tensor, "prompt ... layer d"],
) -> Float[Tensor, "shot ... layer d"]:
    """For each shot, the mean of the rotations in which it isn't the query."""
    return (latents.sum(0) - latents) / (len(latents) - 1)


def extract_latents(
    model: Model,
    shots: Pairs,
    site: Site = "sar",
    *,
    template: Template | None = None,
    prompts: Sequence[Prompt] | None = None,
    shots_per_prompt: int | None = None,
    at: Literal["prompt", "answer", "both"] = "prompt",
    store: StoreOption = True,
    tokenizer: Any = None,
) -> Float[Tensor, "prompt *part layer d"]:
    """Read the last token's activations in every layer, for each rotation (Eq. 4 and 5).

    Prompt n has shot n as its query, and the mean over prompts is Eq. 6. The result is float32.

    Args:
        prompts: ``(demonstrations, query example)`` pairs to read in place of the rotations.
        shots_per_prompt: Rotate within groups of this many shots, as ``fit`` does.
        at: ``"answer"`` gives answer latents: the mean over the tokens of the query's answer.
            ``"both"`` reads both kinds in one pass, and stacks them on a second axis.
    """
    check_choice("at", at, Literal["prompt", "answer", "both"])
    extractor = Extractor(adapt(model, tokenizer), template, store)
    if prompts is not None:
        latents = extractor.extract(prompts, site, answers=at != "prompt").latents
    else:
        latents = extractor.rotated(Shots(shots), site, shots_per_prompt, at != "prompt")
    return latents if at == "both" else latents[:, -1]


@dataclass(frozen=True, eq=False)
class Extracted:
    """What a model made of some prompts.

    Attributes:
        latents: At each prompt's last token and, if asked for, averaged over its answer's tokens.
        logits: For each prompt that has scored tokens, the logits that predict them.
    """

    latents: Float[Tensor, "prompt part layer d"]
    logits: list[Float[Tensor, "depth vocab"]]


class Extractor:
    """Takes latents and ICL's logits from the store or, failing that, from the model."""

    def __init__(self, adapter: Adapter, template: Template | None, store: StoreOption) -> None:
        self.adapter, self.encoder = adapter, adapter.encoder(template)
        self.store = ModelStore(store, adapter)

    def rotated(
        self, shots: Shots, site: Site, shots_per_prompt: int | None = None, answers: bool = False
    ) -> Float[Tensor, "prompt part layer d"]:
        """The latents of every rotation, within groups of ``shots_per_prompt`` shots."""
        groups = map(rotations, shots.in_groups(shots_per_prompt))
        return torch.cat([self.extract(group, site, answers=answers).latents for group in groups])

    def at_ends(self, texts: Sequence[Tokens], site: Site) -> Float[Tensor, "text layer d"]:
        """The latents at the last token of each of these texts."""
        return self._fetch([_Asked(tokens, site, (), ()) for tokens in texts]).latents[:, 0]

    def extract(
        self,
        prompts: Sequence[Prompt],
        site: Site | None,
        scored: Sequence[Tokens] | None = None,
        answers: bool = False,
    ) -> Extracted:
        """The latents at ``site``, if one is given, and the logits of any ``scored`` tokens."""
        if not prompts:
            raise ValueError("There are no prompts to read latents from.")
        pairs = zip(prompts, scored or [()] * len(prompts), strict=True)
        return self._fetch([self._asked(prompt, site, tokens, answers) for prompt, tokens in pairs])

    def _asked(self, prompt: Prompt, site: Site | None, scored: Tokens, answers: bool) -> "_Asked":
        shown, query = prompt
        answer = self.encoder.answer(*query) if answers else ()
        tokens = self.encoder.prompt(query[0], shown, max(len(answer), len(scored) - 1))
        return _Asked(tokens, site, scored, answer)

    def _fetch(self, asked: list["_Asked"]) -> Extracted:
        found = {key: self.store.get(*key) for one in asked for key in one.keys.values()}
        missing = [one for one in asked if any(found[key] is None for key in one.keys.values())]
        missing = list(dict.fromkeys(missing))
        for one, parts in zip(missing, _run(self.adapter, missing), strict=True):
            for name, key in one.keys.items():
                if found[key] is None:
                    found[key] = parts[name]
                    self.store.put(parts[name], *key)

        def each(name: str) -> list[Tensor]:
            tensors: list[Any] = [found[one.keys[name]] for one in asked if name in one.keys]
            return [tensor.to(self.adapter.device) for tensor in tensors]

        latents = each("latents")
        return Extracted(torch.stack(latents) if latents else torch.empty(0), each("logits"))


class _Asked(NamedTuple):
    prompt: Tokens
    site: Site | None
    scored: Tokens
    answer: Tokens

    @property
    def keys(self) -> dict[str, tuple[Any, ...]]:
        """The store's key for each thing that is wanted of the prompt."""
        read = self.site, self.prompt, self.answer
        keys: dict[str, Any] = {"latents": read} if self.site else {}
        return keys | ({"logits": ("logits", self.prompt, self.scored)} if self.scored else {})


@torch.no_grad()
def _run(adapter: Adapter, asked: list[_Asked]) -> list[dict[str, Tensor]]:
    if not asked:
        return []
    site, longest = asked[0].site, max(max(len(one.scored), len(one.answer) + 1) for one in asked)
    if site:
        adapter.width(site)  # It refuses a site that the model lacks.
    # A user's hook may count positions, so it has to see whole prompts.
    name: Any = "plain" if site and adapter.user_hooks() else None
    engine = Engine(adapter, [one.prompt for one in asked], longest - 1, filter(None, [site]), name)

    def work(batch: list[int]) -> list[dict[str, Tensor]]:
        scored = [answer_nodes(row, asked[n].scored) for row, n in enumerate(batch)]
        read = [answer_nodes(row, (*asked[n].answer, 0)) for row, n in enumerate(batch)]
        backend, recorder = engine.prepare(batch, chain(*scored, *read)), Recorder(site)
        with precise_products():  # This pass is short, and its activations are the ones we keep.
            predictions = backend.predict(recorder)
        found = [dict[str, Tensor]() for _ in batch]
        if wanted := [backend.nodes[node] for path in scored for node in path]:
            logits = predictions.logits_at(wanted)[0].split(list(map(len, scored)))
            found = [{"logits": own} for own in logits]
        if site is None:
            return found
        latents = recorder.means(len(batch), 1 + bool(asked[0].answer))
        if not latents.isfinite().all():
            raise ValueError(
                f"The latents aren't finite in {adapter.dtype}; try bfloat16 or float32."
            )
        return [parts | {"latents": own} for parts, own in zip(found, latents, strict=True)]

    return engine.map(work, longest, "Reading prompts")
