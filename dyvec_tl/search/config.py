"""``FitConfig``: the settings of a fit, from which its arguments, flags and study keys follow.

Only the methods import torch, so that asking a command for help is quick.
"""

import math
import sys
from collections.abc import Sized
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, StrictBool, ValidationError

from dyvec_tl.checks import check_budget, check_choice, check_count
from dyvec_tl.edits.parts import Steer
from dyvec_tl.models.sites import check_site
from dyvec_tl.prompts import Template, as_template
from dyvec_tl.tasks.examples import Pairs, Shots

Strategies = tuple[tuple[float, float], ...]
Selection = Literal["loss", "held-out", "shots"]


def as_strategies(given: Any) -> Strategies:
    try:
        pairs = [(alpha, beta) for alpha, beta in given]
    except (TypeError, ValueError):
        pairs = []
    numbers = [one for pair in pairs for one in pair if hasattr(one, "__float__")]
    usable = [one for one in numbers if math.isfinite(one) and not isinstance(one, bool)]
    if not pairs or len(usable) < 2 * len(pairs):
        raise ValueError(f"strategies={given!r} must list (alpha, beta) pairs, as in [(0, 1)].")
    return tuple(dict.fromkeys((float(alpha), float(beta)) for alpha, beta in pairs))


def _as_heads(given: Any) -> tuple[str, ...]:
    """Heads as names in the model's order. Whether the model has them is checked later."""
    from dyvec_tl.models.heads import head_name, head_pairs

    listed = getattr(given, "heads", given)
    try:
        pairs = head_pairs(listed, sys.maxsize, sys.maxsize)
    except (TypeError, ValueError):
        raise ValueError(
            f"heads={listed!r:.60} must list names such as 'L5H1' or (layer, head) pairs, or be a "
            "circuit."
        ) from None
    if not pairs:
        raise ValueError("heads= lists no heads. Leave it out to fit in the whole model.")
    return tuple(head_name(*pair) for pair in sorted(pairs))


def _as_template(given: Any) -> Any:
    return given if isinstance(given, dict) else as_template(given)


def _choice(kind: Any) -> BeforeValidator:
    return BeforeValidator(lambda value, info: check_choice(info.field_name, value, kind))


def _count(least: float) -> BeforeValidator:
    """pydantic's own check of an integer would take ``True`` for 1, or else refuse numpy's."""
    return BeforeValidator(lambda value, info: check_count(info.field_name, value, least))


class FitConfig(BaseModel):
    """The settings of a fit. Each is also an argument of ``fit``, a flag and a key of a study.

    ``FitConfig.resolve`` gives a config with nothing left to a default, and a vector keeps such a
    config as ``vector.config``. Use one with ``fit(model, shots, config=config)``.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    site: Annotated[str, BeforeValidator(check_site)] = "sar"
    """Where in each block to read and inject: "sar" (the default), "aha", "mlp" or "block"."""
    segments: Annotated[int, _count(1)] | None = None
    """How many segments each layer's latent is cut into. It must divide the site's width."""
    search: Any = "reinforce"
    """The search: "reinforce" (the default), "paper", "gradient" or "soft".

    It may also be a search object, or a search of your own.
    """
    steps: Annotated[int, _count(1)] | None = None
    """The search's number of steps. A resolved config keeps it in its ``search``."""
    strategies: Annotated[Strategies, BeforeValidator(as_strategies)] | None = None
    """The (alpha, beta) pairs to try. The default depends on the search and the kind of task."""
    objective: Any = None
    """What the search minimises: "ce", "centred", "kl" or "kl+ce".

    It may also be an ``Objective``, or a loss of your own. The default is ``"centred"`` for
    classification, and ``"kl+ce"`` on sampled queries for open answers.
    """
    selection: Annotated[Selection, _choice(Selection)] | None = None
    """What picks a strategy: the training "loss", "held-out" rows or the "shots" alone."""
    budget: Annotated[int | float, BeforeValidator(check_budget)] | None = None
    """The most positions that the mask may use or, below 1, a fraction of them all."""
    heads: Annotated[tuple[str, ...], BeforeValidator(_as_heads)] | None = None
    """Fit at "aha" within these heads, such as L5H1, and keep every other gate shut.

    It takes names, ``(layer, head)`` pairs or a circuit, and keeps the names.
    """
    steer: Annotated[Steer, _choice(Steer)] = "prompt"
    """Which tokens to edit: the last of the "prompt" (the default), the "answer", or "all"."""
    shots_per_prompt: Annotated[int, _count(2)] | None = None
    """Rotate within groups of this many shots, and train on all of them."""
    answer_latents: StrictBool = False
    """Read a second set of latents from the answers, and inject it at each generated token."""
    seed: Annotated[int, _count(-math.inf)] = 0
    """Seeds the search."""
    template: Annotated[Template, BeforeValidator(_as_template)] = Template()
    """How examples are written into a prompt."""

    # These two describe the fit that a config was resolved for, and aren't settings.
    classification: bool = False
    """The kind of task, which decides what a search's name means."""
    needs: tuple[str, ...] = ()
    """What the fit was given that a config can't hold, such as ``latents`` or ``train``."""

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            problem = error.errors()[0]
            name = problem["loc"][0]
            if problem["type"] == "extra_forbidden":
                reason = _no_such_setting(name, SETTINGS)
            elif problem["type"] == "value_error":
                reason = str(problem["ctx"]["error"])
            else:
                reason = f"{name}={problem['input']!r:.60} is wrong: {problem['msg']}."
            raise ValueError(reason) from None

    @classmethod
    def resolve(
        cls,
        model: Any,
        shots: Pairs,
        *,
        train: Sized | None = None,
        unlabelled: Sized | None = None,
        **settings: Any,
    ) -> Self:
        """Return the settings that ``fit`` would use on this model and these shots.

        With ``model=None`` the settings are checked as far as they can be, and ``segments`` is 1.

        Args:
            train: As in ``fit``.
            unlabelled: As in ``fit``.
            settings: Any of the config's fields. ``None`` leaves one to its default.
        """
        from dyvec_tl.search.defaults import completed

        given = cls(**{name: value for name, value in settings.items() if value is not None})
        counts = len(train or ()), len(unlabelled or ())
        return cls(**completed(given, model, Shots(shots), *counts))._consistent()

    @property
    def is_sparse(self) -> bool:
        """Whether the mask is confined by a ``budget`` or to some ``heads``."""
        return self.budget is not None or self.heads is not None

    @property
    def given(self) -> dict[str, Any]:
        """The settings that this config was given, as against those that are left to defaults."""
        return {name: value for name, value in self if name in self.model_fields_set}

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some settings changed, and no others.

        Args:
            changes: Fields of the config, of its search (such as ``steps``) or of its objective
                (such as ``loss`` and ``sampled_queries``).
        """
        from dyvec_tl.search.defaults import Kind, as_objective, as_search, overridden
        from dyvec_tl.search.names import changed, field_names

        if self.objective is None:  # The config isn't resolved, so it has no parts to change.
            return type(self)(**self.given | changes)
        known = [name for name in type(self).model_fields if name != "steps"]
        own = {name: changes.pop(name) for name in known if name in changes}
        settings = overridden(dict(self), own)
        is_sparse = settings["budget"] is not None or settings["heads"] is not None
        parts = {
            "search": as_search(settings["search"], Kind(self.classification, is_sparse=is_sparse)),
            "objective": as_objective(settings["objective"]),
        }
        for key, part in parts.items():
            inner = {name: changes.pop(name) for name in field_names(part) if name in changes}
            settings[key] = changed(part, **inner) if inner else part
            known += field_names(part)
        if changes:
            raise ValueError(_no_such_setting(min(changes), known))
        return type(self)(**settings)._consistent()

    def has_more_data(self, shots: float = math.inf) -> bool:
        """Whether a fit on this many ``shots`` has rows besides those of one prompt."""
        is_grouped = self.shots_per_prompt is not None and shots > self.shots_per_prompt + 1
        return is_grouped or bool({"train", "unlabelled"} & set(self.needs))

    def to_dict(self) -> dict[str, Any]:
        """Plain data. A search or a loss of your own is kept only by its name."""
        from dyvec_tl.search.names import describe

        parts = {"search": describe(self.search), "objective": describe(self.objective)}
        return self.model_dump(exclude={"steps", *parts}) | parts

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """Make a config from the ``data`` that ``to_dict`` gave, in this release or an earlier one.

        A setting that no longer exists is kept in ``needs``, as ``name=value``.
        """
        from dyvec_tl.search.names import restore_objective, restore_search

        settings = {name: value for name, value in data.items() if name in cls.model_fields}
        gone = [f"{name}={value}" for name, value in data.items() if name not in settings]
        settings["needs"] = (*data.get("needs", ()), *gone)
        settings["search"] = restore_search(data["search"])
        settings["objective"] = restore_objective(data["objective"])
        return cls(**settings)

    def _consistent(self) -> Self:
        """Refuse resolved settings that don't go together."""
        from dyvec_tl.search import Paper, Reinforce
        from dyvec_tl.search.objectives import Objective

        if self.answer_latents and self.steer == "prompt":
            raise ValueError("Answer latents go on generated tokens, so they need steer='all'.")
        if self.selection == "held-out" and not (
            self.objective.sampled_queries or self.has_more_data()
        ):
            raise ValueError(
                "selection='held-out' needs an objective with sampled_queries, or more rows."
            )
        if self.heads is not None and self.site != "aha":
            raise ValueError(f"Only site='aha' has heads, so heads= can't go with {self.site!r}.")
        is_per_example = isinstance(self.search, Reinforce) and self.search.per_example
        if is_per_example and self.objective.loss == "centred":
            raise ValueError(
                "The 'centred' objective compares the shots under one mask, so it can't be used "
                "with per_example=True. Pass objective='ce'."
            )
        departures = {
            "with no budget and in every head": self.is_sparse,
            "on cross-entropy": self.objective != Objective("ce"),
            "on the shots of one prompt": self.has_more_data(),
        }
        broken = [rule for rule, is_broken in departures.items() if is_broken]
        if isinstance(self.search, Paper) and broken:
            raise ValueError(
                f"The 'paper' search stays as printed, {broken[0]}. Use another search."
            )
        return self


SETTINGS = [name for name in FitConfig.model_fields if name not in ("classification", "needs")]


def _no_such_setting(name: object, known: list[str]) -> str:
    return f"There is no setting {name!r}; choose from {', '.join(known)}."
