"""A free vector (after arXiv 2509.24169): what a search with fine gates could find unaided."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from dyvec_tl.engine.store import StoreOption
from dyvec_tl.fitting.more_data import MoreData
from dyvec_tl.fitting.selection import run_search, training_set
from dyvec_tl.methods.by_hand import intervention
from dyvec_tl.methods.intervention import Intervention
from dyvec_tl.methods.latents import Extractor, extract_latents
from dyvec_tl.models import Model, adapt
from dyvec_tl.models.sites import Site
from dyvec_tl.prompts import Template
from dyvec_tl.search import Problem, Step
from dyvec_tl.search.config import FitConfig
from dyvec_tl.search.descent import Descent
from dyvec_tl.tasks.examples import Pairs, Shots


@dataclass(frozen=True)
class _Unbounded(Descent):
    def __call__(self, problem: Problem, generator: torch.Generator) -> Iterator[Step]:
        return self._descend(problem, problem.full(0), torch.clone)


@torch.inference_mode(False)
def free_vector(
    model: Model,
    shots: Pairs,
    site: Site = "sar",
    *,
    train: Pairs | None = None,
    unlabelled: Iterable[str] | None = None,
    shots_per_prompt: int | None = None,
    steps: int | None = None,
    rate: float = 0.3,
    template: Template | None = None,
    seed: int = 0,
    store: StoreOption = True,
    tokenizer: Any = None,
) -> Intervention:
    """Learn an unconstrained vector in every layer, from zero, with no use of the latents.

    The objective, steps, optimiser and selection are those of ``search="soft"``.

    Args:
        train: More labelled rows, as in ``fit``.
        unlabelled: Inputs for ICL to answer, as in ``fit``.
        shots_per_prompt: As in ``fit``.
        steps: The number of gradient steps.
        rate: Adam's first step, in units of a layer's mean absolute activation. That unit is all
            that the method takes from the latents.
    """
    adapter, shots = adapt(model, tokenizer), Shots(shots)
    more, width = MoreData.checked(shots, train, unlabelled), adapter.width(site)
    soft = FitConfig.resolve(
        adapter,
        shots,
        site=site,
        segments=width,
        search="soft",
        steps=steps,
        strategies=[(1, 1)],
        seed=seed,
        template=template,
        shots_per_prompt=shots_per_prompt,
        train=more.train,
        unlabelled=more.unlabelled,
    )
    config = soft.replace(search=_Unbounded(soft.search.steps, rate))
    first = shots.in_groups(shots_per_prompt)[0]
    latents = extract_latents(adapter, first, site, template=template, store=store)
    units = latents.abs().mean((0, 2))[:, None].expand(-1, width)
    training = training_set(Extractor(adapter, template, store), config, shots, more, units[None])
    found = run_search(config, shots, training)
    learned = found.trace.at(found.choice.step, found.choice.run)[0] * units
    made = intervention(adapter, site, None, learned.cpu(), 1, template=template, shots=shots)
    return replace(made, origin=more.origin(config, training))
