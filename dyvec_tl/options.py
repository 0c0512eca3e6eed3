"""``fit``'s settings as they are written in text: on the command line, and in a study's file.

Nothing here imports torch, so that asking for help is quick.
"""

from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator

from dyvec_tl.sites import SITES, check_site

SearchName = Literal["reinforce", "paper", "gradient", "soft"]
LossName = Literal["ce", "centred", "kl", "kl+ce"]
Selection = Literal["loss", "held-out", "cv"]
Recipe = Literal["best", "map"]
Precision = Literal["exact", "draft"]
Steer = Literal["prompt", "all"]
"""Which tokens are edited: the prompt's last one, or that and every token of the answer."""


class FitOptions(BaseModel):
    """The arguments of ``fit`` that text can give. ``None`` leaves one at its default.

    ``dyvec fit``'s flags and a study's settings are made from these fields.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    recipe: Recipe | None = Field(
        default=None, description="best: the most accurate settings; map: a sparse map of heads"
    )
    site: str | None = Field(default=None, description="where in a block to inject (default: sar)")
    segments: PositiveInt | Literal["auto"] | None = Field(
        default=None, description="a divisor of the site's width, or auto"
    )
    search: SearchName | None = Field(default=None, description="default: reinforce")
    steps: PositiveInt | None = Field(default=None, description="default: the search's own")
    strategies: list[tuple[float, float]] | None = Field(default=None, description="repeatable")
    objective: LossName | None = Field(default=None, description="what the search minimises")
    selection: Selection | None = Field(
        default=None, description="how to pick among the strategies"
    )
    budget: PositiveInt | float | None = Field(
        default=None, description="inject at most this many positions, or this fraction of them"
    )
    steer: Steer | None = Field(default=None, description="all: new tokens too (default: prompt)")
    precision: Precision | None = Field(
        default=None, description="draft is quicker (default: exact)"
    )
    shots_per_prompt: PositiveInt | None = Field(
        default=None, description="rotate within groups of this many shots, and train on them all"
    )

    @field_validator("site")
    @classmethod
    def _known_site(cls, site: str | None) -> str | None:
        if site is not None:
            check_site(site)
        return site

    @field_validator("budget")
    @classmethod
    def _count_or_fraction(cls, budget: float | None) -> float | None:
        if budget is not None and not isinstance(budget, int) and not 0 < budget < 1:
            raise ValueError("it must be a whole number, 1 or more, or a fraction between 0 and 1")
        return budget

    @classmethod
    def choices(cls, name: str) -> tuple[str, ...] | None:
        """The words that a setting may be, if it is always one of a few."""
        kind = get_args(cls.model_fields[name].annotation)[0]
        words = tuple(word for word in get_args(kind) if isinstance(word, str))
        return tuple(SITES) if name == "site" else words or None


def check_choice(name: str, value: Any, kind: Any) -> None:
    """Refuse a value that the ``Literal`` type doesn't list."""
    if value not in get_args(kind):
        raise ValueError(f"{name}={value!r} is unknown; choose one of {', '.join(get_args(kind))}.")
