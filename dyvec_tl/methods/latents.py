"""Reading latents from prompts with demonstrations: Exhaustive Query Rotation (Eq. 4 to 6)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from dyvec_tl.checks import check_choice
from dyvec_tl.edits.batch import PARTS
from dyvec_tl.engine.backend import Recorder, answer_nodes
from dyvec_tl.engine.core import Engine
from dyvec_tl.engine.store import ModelStore, StoreOption
from dyvec_tl.models import Adapter, Model, adapt
from dyvec_tl.models.sites import Site
from dyvec_tl.progress import track
from dyvec_tl.prompts import Prompt, Span, Template, Tokens, in_groups, rotations
from dyvec_tl.tasks.examples import Example, Pairs, Shots


@dataclass(frozen=True, eq=False)
class Reading:
    """What a model made of some prompts."""

    latents: Float[Tensor, "prompt part layer d"]
    """At each prompt's last token and, if it was asked for, averaged over its answer's tokens."""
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
    adapter = adapt(model, tokenizer)
    reader = Reader(adapter, template, ModelStore(store, adapter))
    if prompts is not None:
        latents = reader.read(prompts, site, answers=at != "prompt").latents
    else:
        latents = reader.rotations(Shots(shots), site, shots_per_prompt, at != "prompt")
    return latents if at == "both" else latents[:, -1]


def leave_one_out(
    latents: Float[Tensor, "prompt ... layer d"],
) -> Float[Tensor, "shot ... layer d"]:
    """For each shot, the mean of the rotations in which it isn't the query."""
    return (latents.sum(0) - latents) / (len(latents) - 1)


class Reader:
    """Reads few-shot prompts from the store or, failing that, from the model."""

    def __init__(self, adapter: Adapter, template: Template | None, store: ModelStore) -> None:
        self.adapter, self.encoder, self.store = adapter, adapter.encoder(template), store

    def rotations(
        self, shots: Shots, site: Site, shots_per_prompt: int | None = None, answers: bool = False
    ) -> Float[Tensor, "prompt part layer d"]:
        """The latents of every rotation, within groups of ``shots_per_prompt`` shots."""
        groups = map(rotations, in_groups(shots, shots_per_prompt))
        return torch.cat([self.read(group, site, answers=answers).latents for group in groups])

    def mean_effects(self, shots: Shots) -> Float[Tensor, "3 layer d"]:
        """What the demonstrations add to each head's output in unmasked ICL, as in ``HeadMask``."""
        asked = []
        for shown, query in rotations(shots):
            one = self._asked((shown, query), "aha", (), True)
            asked.append(one._replace(span=self.encoder.spans([one.prompt], shown)[0]))
        return self._fetch(asked).latents.mean(0)

    def completions(self, rows: Pairs, site: Site) -> Float[Tensor, "row layer d"]:
        """The latents at the last token of each row's output, with no demonstrations."""
        whole = [self._asked(((), Example(*row)), site, (), True) for row in rows]
        return self._fetch([_Asked(a.prompt + a.answer, site, (), ()) for a in whole]).latents[:, 0]

    def read(
        self,
        prompts: Sequence[Prompt],
        site: Site | None,
        scored: Sequence[Tokens] | None = None,
        answers: bool = False,
    ) -> Reading:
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

    def _fetch(self, asked: list["_Asked"]) -> Reading:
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

        latents = each("latents")
        return Reading(torch.stack(latents) if latents else torch.empty(0), each("logits"))


class _Asked(NamedTuple):
    prompt: Tokens
    site: Site | None
    scored: Tokens
    answer: Tokens
    span: Span | None = None

    @property
    def keys(self) -> dict[str, tuple[Any, ...]]:
        """The store's key for each thing that is wanted of the prompt."""
        read = self.site, self.prompt, self.answer, self.span
        keys: dict[str, Any] = {"latents": read} if self.site else {}
        return keys | ({"logits": ("logits", self.prompt, self.scored)} if self.scored else {})


@torch.no_grad()
def _run(adapter: Adapter, asked: list[_Asked]) -> Iterator[tuple[_Asked, dict[str, Tensor]]]:
    if not asked:
        return
    site, longest = asked[0].site, max(max(len(one.scored), len(one.answer) + 1) for one in asked)
    if site:
        adapter.width(site)  # It refuses a site that the model lacks.
    # A user's hook may count positions, so it has to see whole prompts.
    name: Any = "plain" if site and adapter.user_hooks() else None
    spans, prompts = [one.span for one in asked if one.span] or None, [one.prompt for one in asked]
    engine = Engine(adapter, prompts, longest - 1, filter(None, [site]), name, spans)
    for batch in track(list(engine.batches(longest)), "Reading prompts"):
        scored = [answer_nodes(row, asked[n].scored) for row, n in enumerate(batch)]
        read = [answer_nodes(row, (*asked[n].answer, 0)) for row, n in enumerate(batch)]
        backend, recorder = engine.prepare(batch, chain(*scored, *read)), Recorder(site)
        predictions = backend.predict(recorder)
        if spans:
            closed = torch.zeros(1, 1, adapter.n_layers, adapter.n_heads, device=adapter.device)
            backend.predict(recorder := Recorder(site, closed, following=recorder))
        if site:
            latents = recorder.means(len(batch), len(PARTS) if spans else 1 + bool(asked[0].answer))
            if not latents.isfinite().all():
                raise ValueError(
                    f"The latents aren't finite in {adapter.dtype}; try bfloat16 or float32."
                )
        for row, (n, path) in enumerate(zip(batch, scored, strict=True)):
            parts = {"latents": latents[row]} if site else {}
            if path:
                parts["logits"] = predictions.logits[0, [backend.nodes[node] for node in path]]
            yield asked[n], parts
