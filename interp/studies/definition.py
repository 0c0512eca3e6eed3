"""What a study is, and reading one from TOML."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

_BUILTIN = Path(__file__).parent / "builtin"
STUDIES = tuple(sorted(path.stem for path in _BUILTIN.glob("*.toml")))

HEAD_MULTIPLE = re.compile(r"([1-9]\d*)?H(?:/([1-9]\d*))?")
_LATENTS = r"^(eqr|random-[1-9]\d*|partial|full|zero-shot|shuffled-labels|other-task|noise)$"


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class FitSettings(_Settings):
    """``dyvec_tl.fit``'s options. ``segments`` may also count heads: ``"2H"``, ``"H/2"``."""

    site: Literal["sar", "aha"] | None = None
    segments: (
        PositiveInt | Annotated[str, Field(pattern=f"^(auto|{HEAD_MULTIPLE.pattern})$")] | None
    ) = None
    search: Literal["reinforce", "paper", "gradient", "soft"] | None = None
    steps: PositiveInt | None = None
    strategies: list[tuple[float, float]] | None = None
    objective: Literal["ce", "centred", "kl", "kl+ce"] | None = None
    selection: Literal["loss", "held-out", "cv"] | None = None
    budget: PositiveInt | None = None
    steer: Literal["prompt", "all"] | None = None


class Arm(FitSettings):
    """One of the things that a study compares: a vector with settings of its own, or a baseline.

    Attributes:
        latents: Where the latents that the search runs on come from.
        transfer: Take the first arm's mask, with latents from this many other examples (Eq. 10).
        baseline: A baseline's name, in place of a vector.
        paper: The paper's figure, for each number of shots that has one.
    """

    latents: Annotated[str, Field(pattern=_LATENTS)] = "eqr"
    transfer: Annotated[int, Field(ge=2)] | None = None
    baseline: str | None = None
    paper: dict[int, str] = {}


class Study(_Settings):
    """Arms to compare in every cell of a grid of models, tasks, numbers of shots and seeds.

    Attributes:
        arms: The first is a vector, and the others are compared with it.
        seeds: How many seeds, counting from 0.
        limit: How many of each task's test rows to use.
        fit: Settings for every arm that doesn't give its own.
        timed: Let no arm share work with another, through the store or the test rows' prefixes.
            That is slower, but makes fitting times comparable and gives inference times.
    """

    name: str
    arms: Annotated[dict[str, Arm], Field(min_length=1)]
    models: Annotated[list[str], Field(min_length=1)]
    tasks: Annotated[list[str], Field(min_length=1)]
    question: str = ""
    shots: Annotated[list[Annotated[int, Field(ge=2)]], Field(min_length=1)] = [8]
    seeds: PositiveInt = 3
    limit: PositiveInt | None = None
    fit: FitSettings = FitSettings()
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    timed: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        name, first = next(iter(self.arms.items()))
        if first.baseline or first.transfer:
            raise ValueError(f"the first arm, {name!r}, must fit a vector of its own")
        for axis in (self.models, self.tasks, self.shots):
            if len(set(axis)) < len(axis):
                raise ValueError(f"{axis} repeats a value")
        return self


def load_study(source: str | Path, *, arms: list[str] | None = None, **changes: Any) -> Study:
    """A built-in study, or one from a TOML file.

    Args:
        arms: Keep only these arms, and the first.
        changes: Settings that replace the study's own. Those in ``fit`` are merged with its own.
    """
    path = _BUILTIN / f"{source}.toml" if source in STUDIES else Path(source).expanduser()
    if not path.is_file():
        raise ValueError(f"{source} is neither a file nor one of the studies {', '.join(STUDIES)}.")
    try:
        given = {"name": path.stem} | tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} isn't valid TOML in UTF-8: {error}") from error
    fit = changes.pop("fit", {})
    study = _validated(path, given | {key: new for key, new in changes.items() if new is not None})
    if unknown := sorted(set(arms or ()) - study.arms.keys()):
        raise ValueError(
            f"The study has no arm {unknown[0]!r}; choose from {', '.join(study.arms)}."
        )
    kept = {
        name: arm
        for n, (name, arm) in enumerate(study.arms.items())
        if not arms or not n or name in arms
    }
    return _validated(path, dict(study) | {"arms": kept, "fit": dict(study.fit) | fit})


def _validated(path: Path, settings: dict[str, Any]) -> Study:
    try:
        return Study(**settings)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "the study"
        raise ValueError(f"{path.name}: {where}: {problem['msg']}.") from error
