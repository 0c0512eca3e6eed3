"""The settings that a fit takes when it isn't given them, for each recipe and kind of task."""

import dataclasses
from typing import Any

from dyvec_tl.checks import check_choice
from dyvec_tl.prompts import Template
from dyvec_tl.search import Paper, Search
from dyvec_tl.search.descent import Descent
from dyvec_tl.search.objectives import Objective
from dyvec_tl.search.options import Recipe
from dyvec_tl.tasks.examples import Shots

Strategies = tuple[tuple[float, float], ...]

# A backward pass costs the same however many gates there are, while REINFORCE's noise grows.
FINE_SEGMENTS_PER_HEAD = 64
AUTO_SEGMENTS_PER_HEAD = (1, 8, 64)

_TABLE_14 = ((0, 1), (0, 2), (0, 4), (1, 1), (1, 2), (1, 4))
# Gradient descent brings any strategy's training loss near zero, so the loss can't rule out the
# strengths that generalise badly: weak ones for classification, and strong ones for open answers.
_STRONG, _GENTLE = ((0, 2), (1, 2)), ((0, 1), (1, 1))
_OPEN_ANSWERS = Objective("kl+ce", leave_one_out=True, whole_answers=True, sampled_queries=40)
_PLAIN: dict[str, Any] = {"site": "sar", "search": "reinforce", "steer": "prompt", "seed": 0}
_PLAIN |= {"precision": "exact", "budget": None, "template": Template(), "answer_latents": False}
_RECIPES: dict[str, dict[str, Any]] = {
    "best": {"site": "aha", "search": "soft"},
    "map": {"site": "aha", "search": "reinforce", "budget": 0.15, "strategies": _STRONG},
}
# A long answer has many tokens to learn from, and costs that many times more to score.
_BEST_FOR_LONG_ANSWERS = {"strategies": ((0, 1),), "answer_latents": True}
_LONG_ANSWER_CHARACTERS, _QUERIES_FOR_LONG_ANSWERS = 40, 24


def settings(recipe: str | None, shots: Shots, start: Any) -> dict[str, Any]:
    """The plain defaults, overridden by the recipe's, and then by those of a starting map."""
    found = dict(_PLAIN)
    if recipe is not None:
        check_choice("recipe", recipe, Recipe)
        found |= _RECIPES[recipe] | (_BEST_FOR_LONG_ANSWERS if _is_long(recipe, shots) else {})
    if start is not None:
        names = ("site", "segments", "template", "steer", "answer_latents")
        found |= {name: getattr(start, name) for name in names}
        found["strategies"] = [(start.alpha, start.beta)]
    return found


def strategies(search: Search, shots: Shots) -> Strategies:
    if not isinstance(search, Descent):
        return _TABLE_14
    return _STRONG if shots.labels else _GENTLE


def steps_for(rows: int) -> int:
    """With more data a gradient search makes one pass, at 16 rows a step, within limits."""
    return min(max(rows // 16, 64), 128)


def objective(
    recipe: str | None, search: Search, shots: Shots, labelled: int, rows: int
) -> Objective:
    """``rows`` counts the rows besides one prompt's shots, and ``labelled`` those with answers."""
    if isinstance(search, Paper):
        return Objective("ce")
    if shots.labels:
        return Objective("centred")
    if labelled:  # True answers can take a vector past ICL.
        return Objective("ce", leave_one_out=True, whole_answers=True)
    if rows or _is_long(recipe, shots):
        queries = 0 if rows else _QUERIES_FOR_LONG_ANSWERS
        return dataclasses.replace(_OPEN_ANSWERS, sampled_queries=queries)
    return _OPEN_ANSWERS


def _is_long(recipe: str | None, shots: Shots) -> bool:
    characters = sum(len(output) for _, output in shots)
    is_long = characters > _LONG_ANSWER_CHARACTERS * len(shots)
    return recipe == "best" and not shots.labels and is_long
