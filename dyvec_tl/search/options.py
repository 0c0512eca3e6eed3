"""``fit``'s settings as they are written in text: on the command line, and in a study's file.

Nothing here imports torch, so that asking for help is quick.
"""

from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationInfo, field_validator

from dyvec_tl.checks import check_budget
from dyvec_tl.models.sites import SITES, check_site

SearchName = Literal["reinforce", "paper", "gradient", "soft", "annealed"]
LossName = Literal["ce", "centred", "kl", "kl+ce"]
Selection = Literal["loss", "held-out", "cv"]
Recipe = Literal["best", "map"]
Precision = Literal["exact", "draft"]
Steer = Literal["prompt", "answer", "all"]
"""Which tokens are edited: the prompt's last token, the generated tokens, or both."""
MapKind = Literal["vector", "readers"]
Rest = Literal["hidden", "mean"]
"""What a head that doesn't read gets of the demonstrations: nothing, or their mean effect."""

_COUNT = "a whole number, 1 or more"


def _option(meaning: str, values: str | None = None) -> Any:
    return Field(default=None, description=meaning, title=values)


class FitOptions(BaseModel):
    """The arguments of ``fit`` that text can give. ``None`` leaves one at its default.

    ``dyvec fit``'s flags, a study's settings and ``FitConfig.resolve``'s arguments are made from
    these fields.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    recipe: Recipe | None = _option("best: the most accurate settings; map: a sparse mask of heads")
    site: str | None = _option("where in a block to inject (default: sar)")
    segments: PositiveInt | Literal["auto"] | None = _option(
        "a divisor of the site's width, or auto", "a whole number, or auto"
    )
    search: SearchName | None = _option("default: reinforce")
    steps: PositiveInt | None = _option("default: the search's own", _COUNT)
    strategies: list[tuple[float, float]] | None = _option("repeatable", "two numbers, as in 0,1")
    objective: LossName | None = _option("what the search minimises")
    selection: Selection | None = _option("how to pick among the strategies")
    budget: PositiveInt | float | None = _option(
        "inject at most this many positions, or this fraction of them",
        f"{_COUNT}, or a fraction between 0 and 1",
    )
    steer: Steer | None = _option("which tokens to edit; all includes new ones (default: prompt)")
    precision: Precision | None = _option("draft is quicker (default: exact)")
    shots_per_prompt: PositiveInt | None = _option(
        "rotate within groups of this many shots, and train on them all", _COUNT
    )
    answer_latents: bool | None = _option("inject a second set of latents at each generated token")

    @field_validator("site", "budget")
    @classmethod
    def _checked(cls, value: Any, info: ValidationInfo) -> Any:
        if value is not None:
            (check_site if info.field_name == "site" else check_budget)(value)
        return value

    @classmethod
    def choices(cls, name: str) -> tuple[str, ...] | None:
        """Return the words that the setting ``name`` may be, if it is always one of a few."""
        kind = get_args(cls.model_fields[name].annotation)[0]
        words = tuple(word for word in get_args(kind) if isinstance(word, str))
        return tuple(SITES) if name == "site" else words or None
