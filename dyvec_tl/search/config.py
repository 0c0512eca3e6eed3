"""``FitConfig``: every setting of a fit, checked and ready to save."""

import dataclasses
import math
import sys
import warnings
from dataclasses import dataclass
from inspect import Parameter, Signature
from numbers import Integral
from typing import Any, Literal, NoReturn, Self

from dyvec_tl.checks import check_budget, check_choice, check_count
from dyvec_tl.edits.segments import check_segments, nearest_divisor
from dyvec_tl.models import Model, adapt
from dyvec_tl.models.sites import Site, check_site
from dyvec_tl.prompts import Template, in_groups
from dyvec_tl.search import SEARCHES, Paper, Reinforce, Search, by_name, recipes
from dyvec_tl.search.descent import Descent
from dyvec_tl.search.objectives import Objective
from dyvec_tl.search.options import FitOptions, Precision, Selection, Steer
from dyvec_tl.search.recipes import Strategies
from dyvec_tl.tasks.examples import Pairs, Shots


@dataclass(frozen=True)
class FitConfig:
    """Every setting of a fit, with nothing left to a default.

    ``FitConfig.resolve`` makes a config, a vector keeps its own as ``config``, and ``replace``
    changes a single setting. Use one with ``fit(model, shots, config=config)``.

    ``site``, ``segments``, ``search``, ``objective``, ``strategies``, ``selection``, ``budget``,
    ``steer``, ``precision``, ``shots_per_prompt`` and ``answer_latents`` mean what they do in
    ``fit``.

    Attributes:
        classification: The kind of task, which decides what a search's name means.
        needs: The arguments that the fit had and a config can't hold: ``latents``, ``start``,
            ``train`` or ``unlabelled``.
    """

    site: Site
    segments: int | Literal["auto"]
    search: Search
    objective: Objective
    strategies: Strategies
    selection: Selection
    budget: float | None
    steer: Steer
    precision: Precision
    seed: int
    template: Template
    classification: bool
    needs: tuple[str, ...] = ()
    shots_per_prompt: int | None = None
    answer_latents: bool = False

    def __post_init__(self) -> None:
        vars(self).update(
            search=as_search(self.search, self.classification),
            objective=_as_objective(self.objective),
            strategies=as_strategies(self.strategies),
            needs=tuple(self.needs),
        )
        self._check()

    @classmethod
    def resolve(cls, model: Model, shots: Pairs, **given: Any) -> Self:
        """Return the settings that ``fit`` would use on this model and these shots.

        With ``model=None`` the settings are checked as far as they can be, and ``segments`` is 1.

        Args:
            given: Any of ``fit``'s settings, and its ``train``, ``unlabelled`` and ``start``.
        """
        _RESOLVE.bind(cls, model, shots, **given)
        adapter, shots = None if model is None else adapt(model), Shots(shots)
        given = {name: value for name, value in given.items() if value is not None}
        more = {name: n for name in ("train", "unlabelled") if (n := len(given.pop(name, ())))}
        recipe, steps = given.pop("recipe", None), given.pop("steps", None)
        settings = recipes.settings(recipe, shots, given.pop("start", None))
        settings |= given | _steering(settings, given)

        beyond = len(shots) - len(in_groups(shots, given.get("shots_per_prompt"))[0])
        labelled, rows = beyond + more.get("train", 0), beyond + sum(more.values())
        classification, is_named = bool(shots.labels), isinstance(settings["search"], str)
        search = as_search(settings["search"], classification)
        is_descent = isinstance(search, Descent)
        if steps is None and rows and is_named and is_descent:
            steps = recipes.steps_for(rows)
        usual = recipes.objective(recipe, search, shots, labelled, rows)
        objective = _as_objective(settings.get("objective", usual))
        if is_named and isinstance(search, Reinforce) and callable(objective.loss):
            search = dataclasses.replace(search, warm_up=0.0)  # Its gradient may be only a part's.

        if adapter is None:
            settings.pop("segments", None)
        width, heads = (adapter.width(settings["site"]), adapter.n_heads) if adapter else (1, 1)
        per_head = recipes.FINE_SEGMENTS_PER_HEAD if is_descent and recipe != "map" else 1
        segments = settings.get("segments", nearest_divisor(width, per_head * heads))
        is_choosing = len(segment_options(segments, width, heads)) > 1
        can_hold_out = objective.sampled_queries or rows
        derived: dict[str, Any] = {
            "strategies": recipes.strategies(search, shots),
            "selection": "held-out" if can_hold_out else "cv" if is_choosing else "loss",
        }
        settings |= {"search": search, "objective": objective}
        settings["segments"] = segments if segments == "auto" else int(segments)
        config = cls(**derived | settings, classification=classification, needs=tuple(more))
        return config if steps is None else config.replace(steps=steps)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some settings changed, and no others.

        Args:
            changes: Fields of the config, of its search (such as ``steps``) or of its objective
                (such as ``loss`` and ``sampled_queries``).
        """
        own = {name: changes.pop(name) for name in _field_names(self) if name in changes}
        own |= _steering(vars(self), own)
        search = as_search(own.get("search", self.search), self.classification)
        parts = {"search": search, "objective": _as_objective(own.get("objective", self.objective))}
        known = _field_names(self)
        for key, part in parts.items():
            known += _field_names(part)
            inner = {name: changes.pop(name) for name in _field_names(part) if name in changes}
            own[key] = dataclasses.replace(part, **inner) if inner else part  # type: ignore[type-var]
        if changes:
            raise ValueError(
                f"There is no setting {min(changes)!r}; choose from {', '.join(known)}."
            )
        return dataclasses.replace(self, **own)

    def has_more_data(self, shots: int) -> bool:
        """Whether a fit on this many shots has rows besides those of one prompt."""
        is_grouped = self.shots_per_prompt is not None and shots > self.shots_per_prompt + 1
        return is_grouped or bool({"train", "unlabelled"} & set(self.needs))

    def summary(self) -> dict[str, str]:
        """The settings that a vector's own facts don't show, as text."""
        search, objective = describe(self.search), describe(self.objective)
        name, loss = search.pop("name"), objective.pop("loss")
        return {
            "search": ", ".join([name, f"seed {self.seed}", *_assignments(search)]),
            "objective": ", ".join([loss, *_assignments(objective)]),
            "selection": f"{self.selection}, among {len(self.strategies)} strategies",
            "precision": self.precision,
        }

    def to_dict(self) -> dict[str, Any]:
        """Plain data. A search or a loss of your own is kept only by its name."""
        return vars(self) | {
            "search": describe(self.search) | {"built_in": type(self.search) in SEARCHES.values()},
            "objective": describe(self.objective)
            | {"built_in": isinstance(self.objective.loss, str)},
            "template": dataclasses.asdict(self.template),
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """Make a config from the ``data`` that ``to_dict`` gave."""
        search, objective = dict(data["search"]), dict(data["objective"])
        name, is_built_in = search.pop("name"), search.pop("built_in")
        if not objective.pop("built_in"):
            objective["loss"] = _Unsaved(objective["loss"], "loss")
        parts: dict[str, Any] = {
            "search": SEARCHES[name](**search) if is_built_in else _Unsaved(name, "search"),
            "objective": Objective(**objective),
            "template": Template(**data["template"]),
        }
        return cls(**data | parts)

    def _check(self) -> None:
        check_site(self.site)
        check_choice("selection", self.selection, Selection)
        check_choice("steer", self.steer, Steer)
        check_choice("precision", self.precision, Precision)
        if not isinstance(self.seed, Integral):
            raise ValueError(f"seed={self.seed!r} must be a whole number.")
        vars(self)["seed"] = int(self.seed)
        if not isinstance(self.answer_latents, bool):
            raise ValueError(f"answer_latents={self.answer_latents!r:.60} must be True or False.")
        if self.answer_latents and self.steer == "prompt":
            raise ValueError("Answer latents go on generated tokens, so they need steer='all'.")
        if self.budget is not None:
            vars(self)["budget"] = check_budget(self.budget)
        if self.shots_per_prompt is not None:
            vars(self)["shots_per_prompt"] = check_count(
                "shots_per_prompt", self.shots_per_prompt, 2
            )
        has_rows = self.objective.sampled_queries or self.has_more_data(sys.maxsize)
        if self.selection == "held-out" and not has_rows:
            raise ValueError(
                "selection='held-out' needs an objective with sampled_queries, or more rows; "
                "try 'cv'."
            )
        if self.objective.loss == "centred" and getattr(self.search, "per_example", False):
            raise ValueError(
                "The 'centred' objective compares the shots under one mask, so it can't be used "
                "with per_example=True. Pass objective='ce'."
            )
        if isinstance(self.search, Paper):
            self._check_as_printed()

    def _check_as_printed(self) -> None:
        departures = {
            "with no budget": self.budget is not None,
            "on cross-entropy": self.objective != Objective(),
            "from p = 0.5": "start" in self.needs,
            "on the shots of one prompt": self.has_more_data(sys.maxsize),
        }
        for rule, is_broken in departures.items():
            if is_broken:
                raise ValueError(
                    f"The 'paper' search stays as printed, {rule}. Use another search."
                )
        if self.precision == "draft":
            warnings.warn("The 'paper' search stays exact, and won't use a draft.", stacklevel=5)
            vars(self)["precision"] = "exact"


SETTINGS = (*FitOptions.model_fields, "seed", "template")
"""The arguments of ``fit`` that a config is resolved from, besides its data and its start."""

_RESOLVE = Signature(
    [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("cls", "model", "shots")]
    + [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None)
        for name in (*SETTINGS, "train", "unlabelled", "start")
    ]
)
FitConfig.resolve.__func__.__signature__ = _RESOLVE  # type: ignore[attr-defined]


class _Unsaved:
    """Stands for a user's own search or loss in a config that was read from a file."""

    def __init__(self, name: str, setting: str) -> None:
        self.__name__, self._setting = name, setting

    def __call__(self, *_: Any) -> NoReturn:
        raise ValueError(
            f"The {self._setting} {self.__name__!r} is your own code, which a file doesn't hold. "
            f"Give it again, with config.replace({self._setting}=...)."
        )


def segment_options(given: int | str, width: int, heads: int) -> list[int]:
    """The numbers of segments to try."""
    if given == "auto":
        return sorted({nearest_divisor(width, n * heads) for n in recipes.AUTO_SEGMENTS_PER_HEAD})
    check_segments(width, given)
    return [int(given)]


def describe(thing: Any) -> dict[str, Any]:
    """A search's or an objective's name and settings, as values that JSON keeps as they are."""

    def plain(value: Any) -> Any:
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        is_plain = value is None or type(value) in (bool, int, str)
        if is_plain or (type(value) is float and math.isfinite(value)):
            return value
        return getattr(value, "__name__", None) or repr(value)

    fields = {name: plain(getattr(thing, name)) for name in _field_names(thing)}
    name = getattr(thing, "__name__", type(thing).__name__).lower()
    return fields if isinstance(thing, Objective) else {"name": name} | fields


def as_search(given: str | Search, classification: bool) -> Search:
    if isinstance(given, str):
        return by_name(given, classification=classification)
    if not callable(given) or isinstance(given, type):
        raise ValueError(
            f"search={given!r} is unknown; choose one of {', '.join(SEARCHES)}, or pass a search "
            "object such as dyvec_tl.search.Soft(steps=20)."
        )
    return given


def as_strategies(given: Any) -> Strategies:
    try:
        pairs = [(float(alpha), float(beta)) for alpha, beta in given]
    except (TypeError, ValueError):
        pairs = []
    if not pairs or not all(math.isfinite(alpha + beta) for alpha, beta in pairs):
        raise ValueError(f"strategies={given!r} must list (alpha, beta) pairs, as in [(0, 1)].")
    return tuple(dict.fromkeys(pairs))


def _steering(old: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Answer latents imply ``steer="all"``, and a new ``steer`` by itself means none."""
    if "steer" in given:
        return {"answer_latents": given.get("answer_latents", False)}
    if given.get("answer_latents", old["answer_latents"]):
        return {"steer": "answer" if old["steer"] == "answer" else "all"}
    return {"steer": "prompt"} if old["answer_latents"] else {}


def _as_objective(given: Any) -> Objective:
    if isinstance(given, Objective):
        return given
    return Objective(given, leave_one_out=given in ("kl", "kl+ce"))


def _field_names(thing: Any) -> list[str]:
    return [f.name for f in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []


def _assignments(settings: dict[str, Any]) -> list[str]:
    return [f"{name}={value}" for name, value in settings.items()]
