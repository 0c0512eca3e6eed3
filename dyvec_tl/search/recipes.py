"""The settings that a fit takes when it isn't given them, for each recipe and kind of task."""

import dataclasses
from typing import Any

from dyvec_tl.edits.segments import check_segments, nearest_divisor
from dyvec_tl.models import Model, adapt
from dyvec_tl.prompts import in_groups
from dyvec_tl.search.base import Circumstances, tuning_of
from dyvec_tl.search.names import as_search, field_names
from dyvec_tl.search.objectives import Objective
from dyvec_tl.tasks.examples import Shots

Settings = dict[str, Any]

_RECIPES: dict[str, Settings] = {
    "best": {"site": "aha", "search": "soft"},
    "map": {"site": "aha", "search": "reinforce", "budget": 0.15, "strategies": [(0, 2), (1, 2)]},
}
_OPEN_ANSWERS = Objective("kl+ce", leave_one_out=True, whole_answers=True, sampled_queries=40)
# A long answer has many tokens to learn from, and costs that many times more to score.
_FOR_LONG_ANSWERS = {"strategies": [(0, 1)], "answer_latents": True}
_LONG_ANSWER_CHARACTERS, _QUERIES_FOR_LONG_ANSWERS = 40, 24


def completed(config: Any, model: Model, shots: Shots, more: dict[str, int]) -> Settings:
    """All the settings of a ``FitConfig``, with nothing left to a default.

    A setting comes from the first of these that has it: the user, a starting map, the recipe, the
    search, and the kind of task.

    Args:
        more: How many rows the fit has as ``train`` and as ``unlabelled``.
    """
    is_default = (config.recipe, config.search, config.budget) == (None, "reinforce", None)
    is_long = (is_default or config.recipe == "best") and _has_long_answers(shots)
    chosen = _RECIPES.get(config.recipe, {}) | (_FOR_LONG_ANSWERS if is_long else {})
    settings = dict(config) | chosen | config.given
    settings |= steering(dict(config) | chosen, config.given)
    settings["classification"] = classification = bool(shots.labels)
    settings["needs"] += tuple(name for name, n in more.items() if n and name not in config.needs)

    beyond = len(shots) - len(in_groups(shots, config.shots_per_prompt)[0])
    labelled, rows = beyond + more["train"], beyond + sum(more.values())
    has_own_loss = callable(getattr(config.objective, "loss", config.objective))
    fit = Circumstances(classification, rows, not has_own_loss, settings["budget"] is not None)
    settings["search"] = as_search(settings["search"], fit)
    usual: Settings = {"objective": _objective(shots, labelled, rows, is_long), "segments": 1}
    usual |= tuning_of(settings["search"]).fit_defaults(fit)
    per_head = usual.pop("segments_per_head")
    if model is not None:
        width, heads = adapt(model).width(settings["site"]), adapt(model).n_heads
        wanted = heads if config.recipe == "map" else per_head * heads
        usual["segments"] = nearest_divisor(width, wanted)
        check_segments(width, settings["segments"] or usual["segments"])
    settings |= {name: value for name, value in usual.items() if settings[name] is None}
    settings |= as_objects(settings)
    if config.steps is not None:
        if "steps" not in field_names(settings["search"]):
            raise ValueError("There is no setting 'steps' in a search of your own.")
        settings["search"] = dataclasses.replace(settings["search"], steps=config.steps)
    can_hold_out = settings["objective"].sampled_queries or rows
    selection = config.selection or ("held-out" if can_hold_out else "loss")
    return settings | {"selection": selection, "recipe": None, "steps": None}


def as_objects(settings: Settings) -> Settings:
    """The search and the objective, which the settings may give by name."""
    objective = settings["objective"]
    if not isinstance(objective, Objective):
        objective = Objective(objective, leave_one_out=objective in ("kl", "kl+ce"))
    fit = Circumstances(settings["classification"], has_budget=settings["budget"] is not None)
    return {"search": as_search(settings["search"], fit), "objective": objective}


def steering(old: Settings, given: Settings) -> Settings:
    """Answer latents imply ``steer="all"``, and a new ``steer`` by itself means none."""
    if "steer" in given:
        return {"answer_latents": given.get("answer_latents", False)}
    if given.get("answer_latents", old["answer_latents"]):
        return {"steer": "answer" if old["steer"] == "answer" else "all"}
    return {"steer": "prompt"} if old["answer_latents"] else {}


def _objective(shots: Shots, labelled: int, rows: int, is_long: bool) -> Objective:
    """``rows`` counts the rows besides one prompt's shots, and ``labelled`` those with answers."""
    if shots.labels:
        return Objective("centred")
    if labelled:  # True answers can take a vector past ICL.
        return Objective("ce", leave_one_out=True, whole_answers=True)
    if rows or is_long:
        queries = 0 if rows else _QUERIES_FOR_LONG_ANSWERS
        return dataclasses.replace(_OPEN_ANSWERS, sampled_queries=queries)
    return _OPEN_ANSWERS


def _has_long_answers(shots: Shots) -> bool:
    characters = sum(len(output) for _, output in shots)
    return not shots.labels and characters > _LONG_ANSWER_CHARACTERS * len(shots)
