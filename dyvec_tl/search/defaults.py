"""The one place that decides what a fit does when it isn't told. ``docs/fitting.md`` says why."""

from dataclasses import dataclass, replace
from typing import Any

from dyvec_tl.edits.edit import check_segments, nearest_divisor
from dyvec_tl.models import Adapter, Model, adapt
from dyvec_tl.models.heads import head_pairs
from dyvec_tl.search.algorithm1 import Paper
from dyvec_tl.search.descent import Descent
from dyvec_tl.search.names import SEARCHES, changed
from dyvec_tl.search.objectives import LossName, Objective
from dyvec_tl.search.reinforce import Reinforce
from dyvec_tl.tasks.examples import Shots

Settings = dict[str, Any]

# With fine gates any strategy can fit the shots. So their loss can't rule out a strength that
# generalises badly, which is a weak one for classification or a strong one for open answers.
_CLASSIFICATION: Settings = {"objective": Objective("centred"), "strategies": [(0, 2), (1, 2)]}
_OPEN_ANSWERS: Settings = {
    "objective": Objective("kl+ce", leave_one_out=True, whole_answers=True, sampled_queries=40),
    "strategies": [(0, 1), (1, 1)],
}
# A long answer has many tokens to learn from, and costs that many times more to score.
_LONG_ANSWERS: Settings = {
    "objective": replace(_OPEN_ANSWERS["objective"], sampled_queries=24),
    "strategies": [(0, 1)],
    "answer_latents": True,
}
_LONG_ANSWER_CHARACTERS = 40
TABLE_14 = [(alpha, beta) for alpha in (0, 1) for beta in (1, 2, 4)]
# A few positions must do the work of many, so each needs a stronger edit.
_SPARSE_STRATEGIES = [(0, 2), (1, 2), (1, 4)]
_WARM_SHARE = 0.88


@dataclass(frozen=True)
class Kind:
    """The facts about a fit that its search's settings depend on.

    Attributes:
        rows: How many rows the fit has besides the shots of one prompt.
        is_sparse: Whether the fit has a ``budget`` or ``heads``.
        has_gradient: Whether the loss's gradient can be relied on. That of a user's own loss may
            be the gradient of only a part of it.
    """

    classification: bool
    rows: int = 0
    is_sparse: bool = False
    has_gradient: bool = True


def completed(config: Any, model: Model, shots: Shots, train: int, unlabelled: int) -> Settings:
    """All the settings of a ``FitConfig``: those that it was given, and defaults for the others.

    Args:
        train: How many more labelled rows the fit has.
        unlabelled: How many unlabelled inputs it has.
    """
    labelled = train + len(shots) - len(shots.in_groups(config.shots_per_prompt)[0])
    has_own_loss = callable(getattr(config.objective, "loss", config.objective))
    kind = Kind(
        classification=bool(shots.labels),
        rows=labelled + unlabelled,
        is_sparse=config.is_sparse,
        has_gradient=not has_own_loss,
    )
    search = as_search(config.search, kind)

    usual = _for_task(shots, is_default_search=config.search == "reinforce")
    if kind.rows and not kind.classification:  # Real rows replace the sampled queries.
        # True answers can take a vector past ICL.
        loss: LossName = "ce" if labelled else "kl+ce"
        usual["objective"] = Objective(loss, leave_one_out=True, whole_answers=True)
    if isinstance(search, Paper):
        usual["objective"] = Objective("ce")
    if not _follows_gradients(search):
        usual["strategies"] = TABLE_14
    if kind.is_sparse:
        # A few gates can't learn when to copy and when to do the task, and copying is the easier.
        usual["objective"] = replace(usual["objective"], skip_copies=not kind.classification)
        usual["strategies"] = _SPARSE_STRATEGIES
    if config.heads is not None:
        usual["site"] = "aha"

    given = {name: value for name, value in config.given.items() if value is not None}
    settings = overridden(dict(config) | usual, given)
    settings["search"] = as_search(config.search, kind, config.steps)
    settings["objective"] = as_objective(settings["objective"])
    if model is None:
        settings["segments"] = config.segments or 1
    else:
        settings["segments"] = _segments(adapt(model), settings, search)
    settings["selection"] = config.selection or _selection(kind, settings["objective"])
    more = [name for name, count in (("train", train), ("unlabelled", unlabelled)) if count]
    settings["needs"] = tuple(dict.fromkeys([*config.needs, *more]))
    return settings | {"classification": kind.classification, "steps": None}


def overridden(old: Settings, given: Settings) -> Settings:
    """``old | given``. Answer latents imply ``steer="all"``, and a ``steer`` alone means none."""
    new = old | given
    if "steer" in given:
        new["answer_latents"] = given.get("answer_latents", False)
    elif new.get("answer_latents"):
        new["steer"] = "answer" if old.get("steer") == "answer" else "all"
    elif old.get("answer_latents"):
        new["steer"] = "prompt"
    return new


def as_objective(given: Any) -> Objective:
    """The objective that a loss, or its name, stands for."""
    if isinstance(given, Objective):
        return given
    return Objective(given, leave_one_out=given in ("kl", "kl+ce"))


def as_search(given: Any, kind: Kind, steps: int | None = None) -> Any:
    """The search that a name stands for in this ``kind`` of fit. An object stands for itself."""
    if callable(given) and not isinstance(given, type):
        search = given
    elif not isinstance(given, str) or given not in SEARCHES:
        raise ValueError(
            f"search={given!r} is unknown; choose one of {', '.join(SEARCHES)}, or pass a search "
            "object such as dyvec_tl.search.Soft(steps=20)."
        )
    elif given == "reinforce":
        return _reinforce(kind, steps)
    elif given == "paper":
        search = Paper()
    else:
        search = _descent(SEARCHES[given](race=not kind.is_sparse), kind)
    return search if steps is None else changed(search, steps=steps)


def rows_per_step(search: Any) -> int:
    """How many rows a step trains on, when a fit has more rows than its shots."""
    return 16 if isinstance(search, Descent) else 8


def _for_task(shots: Shots, is_default_search: bool) -> Settings:
    if shots.labels:
        return dict(_CLASSIFICATION)
    is_long = sum(len(output) for _, output in shots) > _LONG_ANSWER_CHARACTERS * len(shots)
    return dict(_LONG_ANSWERS if is_long and is_default_search else _OPEN_ANSWERS)


def _selection(kind: Kind, objective: Objective) -> str:
    if kind.rows:
        return "held-out"
    if not objective.sampled_queries:
        return "loss"
    # A sparse mask can't memorise its shots, and their answers are true, unlike ICL's.
    return "shots" if kind.is_sparse else "held-out"


def _reinforce(kind: Kind, steps: int | None) -> Reinforce:
    if not kind.has_gradient:  # Sampling alone takes many more masks.
        for_open_answers = Reinforce(steps=40, samples=8, rate=0.6, per_example=True, decay=True)
        search = Reinforce() if kind.classification else for_open_answers
        return replace(search, steps=steps or search.steps, race=not kind.is_sparse)
    if steps is None and kind.rows:
        steps = _one_pass(kind.rows, Reinforce())
    elif steps is None:
        steps = 15 if kind.classification else 24
    return Reinforce(
        steps=steps,
        samples=4,
        rate=0.3,
        race=not kind.is_sparse,  # An early loss says little of how a sparse mask will end.
        per_example=not kind.classification,
        warm_up=_WARM_SHARE,
        warm_up_rate=0.8,
        rescue=kind.classification and not kind.rows,
    )


def _descent(search: Descent, kind: Kind) -> Descent:
    search = replace(search, start=0.0) if kind.classification else replace(search, steps=20)
    return replace(search, steps=_one_pass(kind.rows, search)) if kind.rows else search


def _one_pass(rows: int, search: Any) -> int:
    """With more rows, a search takes the steps for one pass over them, within limits."""
    return min(max(rows // rows_per_step(search), 64), 128)


def _follows_gradients(search: Any) -> bool:
    return isinstance(search, Descent) or (isinstance(search, Reinforce) and search.warm_up > 0)


def _segments(adapter: Adapter, settings: Settings, search: Any) -> int:
    """The number of segments, which is checked against the model if it was given."""
    width, n_heads, heads = adapter.width(settings["site"]), adapter.n_heads, settings["heads"]
    budget = settings["budget"]
    counts_heads = budget is not None and (budget >= 1 or settings["site"] == "aha")
    if isinstance(search, Descent):
        per_head = 64  # A backward pass costs the same however many gates there are.
    elif _follows_gradients(search) and not counts_heads:
        per_head = 16
    else:
        per_head = 1  # The paper's S = H.
    usual = nearest_divisor(width, per_head * n_heads)
    if heads is not None:
        head_pairs(heads, adapter.n_layers, n_heads)  # It refuses a head that the model lacks.
        usual = n_heads * nearest_divisor(adapter.d_head, per_head)
    segments: int = settings["segments"] or usual
    check_segments(width, segments)
    if heads is not None and segments % n_heads:
        raise ValueError(
            f"segments={segments} would cut across heads. With heads=, it must be a multiple of "
            f"the {n_heads} heads in a layer."
        )
    return segments
