"""What a study is, and reading one from TOML."""

import math
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
    field_validator,
    model_validator,
)

from dyvec_tl import Template
from dyvec_tl.checks import check_count
from dyvec_tl.search.config import SETTINGS, FitConfig

_BUILTIN = Path(__file__).parent / "builtin"
STUDIES = tuple(sorted(path.stem for path in _BUILTIN.glob("*.toml")))

HEAD_MULTIPLE = re.compile(r"([1-9]\d{0,5})?H(?:/([1-9]\d{0,5}))?")
BASELINE_KEYS = {"lora": {"train"}, "probe": {"train"}, "free": {"train", "unlabelled"}}
BASELINE_KEYS |= {"instruction": {"instruction"}, "contrast": {"layers"}}
"""The settings that a baseline's arm has a use for."""
Analysis = Literal["faithfulness", "necessity", "controls", "portability", "strength_sweep"]
_LATENTS = (
    r"^(eqr|random-([1-9]\d{0,3}|10000)|partial|full|zero-shot|shuffled-labels|other-task|noise)$"
)
_MOST = {"steps": 100_000, "shots_per_prompt": 1_000, "segments": 1_000_000, "budget": 10**9}
_MOST |= {"samples": 10_000, "sampled_queries": 10_000}
_MAX_BYTES = 1_000_000
# A key of more than 16 parts. tomllib's time grows with the square of their number.
_DEEP_KEY = re.compile(r"""(\.[ \t]*([\w-]+|"(\\.|[^"\\\n])*"|'[^'\n]*')[ \t]*){16}""")

# pydantic's own check of an integer would take true for 1, or else refuse numpy's.
_Whole = Annotated[int, BeforeValidator(lambda n, at: check_count(at.field_name, n, -math.inf))]


def _optional(setting: str) -> tuple[Any, Any]:
    """A field for one of ``FitConfig``'s settings. A study's folder can hold names but no code."""
    kind = FitConfig.model_fields[setting].rebuild_annotation()
    most = {"max_length": 1_000} if setting == "strategies" else {"le": _MOST.get(setting)}
    return (str if kind is Any else kind) | None, Field(None, **most)


_FitOptions: Any = create_model(  # type: ignore[call-overload]
    "_FitOptions",
    __config__=ConfigDict(frozen=True, extra="forbid"),
    **{name: _optional(name) for name in SETTINGS if name != "seed"},
)


class FitSettings(_FitOptions):
    """``dyvec_tl.fit``'s settings. ``segments`` may also count heads: ``"2H"``, ``"H/2"``.

    Attributes:
        train: How many more of the task's training rows the search gets.
        unlabelled: How many more of them it gets without their outputs.
        start: A shared map to refine, as ``load_map`` names it. ``{model}`` is the cell's model.
        config: Changes to the resolved settings, as for ``FitConfig.replace``.
    """

    segments: int | str | None = None
    train: Annotated[_Whole, Field(ge=2, le=1_000_000)] | None = None
    unlabelled: Annotated[_Whole, Field(ge=1, le=1_000_000)] | None = None
    start: str | None = None
    config: dict[str, bool | int | float | str] | None = None

    @field_validator("segments", mode="before")
    @classmethod
    def _number_or_heads(cls, value: Any) -> Any:
        if value is None or HEAD_MULTIPLE.fullmatch(str(value)):
            return value
        if not re.fullmatch(r"[1-9]\d{0,5}|1000000", str(value)):
            raise ValueError('give a number from 1 to 1,000,000, or count heads, as in "2H"')
        return int(value)

    @field_validator("config")
    @classmethod
    def _within_limits(cls, changes: dict[str, Any] | None) -> dict[str, Any] | None:
        for key, value in (changes or {}).items():
            if not isinstance(value, str) and value > _MOST.get(key, math.inf):
                raise ValueError(f"{key} is over the limit of {_MOST[key]:,}")
        return changes


class Arm(FitSettings):
    """One of the things that a study compares: a vector, masked ICL or a baseline.

    Attributes:
        latents: Where the latents that the search runs on come from.
        transfer: Take the first arm's mask, with latents from this many other examples (Eq. 10).
        frozen: Take the first arm's mask, with the arm's ``latents``, and don't search again.
        map: Use this shared map, named as ``start`` is, in place of a search. A map of reading
            heads makes the arm masked ICL.
        readers: Where ``map`` names a model, take that model's shipped map of reading heads.
        baseline: A baseline's name, in place of a vector.
        instruction: The words for the ``"instruction"`` baseline. The default is the task's own.
        layers: The blocks for the ``"contrast"`` baseline, whose shots need negative completions.
        shared: Use a map that is learned on the study's ``map_tasks``, in place of a search.
        circuit: Find the task's circuit for the cell's shots and seed, and score its swap.
        paper: The paper's figure, for each number of shots that has one.
    """

    latents: Annotated[str, Field(pattern=_LATENTS)] = "eqr"
    transfer: Annotated[_Whole, Field(ge=2, le=1_000)] | None = None
    baseline: str | None = None
    shared: bool = False
    paper: dict[int, str] = Field({})
    frozen: bool = False
    map: str | None = None
    readers: bool = False
    circuit: bool = False
    instruction: str | None = None
    layers: list[_Whole] | None = None

    @property
    def kind(self) -> str:
        """The key that says how the arm's method is made, or ``"fitted"`` for a search."""
        kinds = ("baseline", "transfer", "frozen", "map", "shared", "circuit")
        return next((key for key in kinds if getattr(self, key)), "fitted")

    @property
    def recipe_keys(self) -> set[str]:
        """The settings that the arm's own recipe decides."""
        from dyvec_tl.search.recipes import _RECIPES  # Not at the top, since it imports torch.

        return {*_RECIPES[self.recipe], "segments", "strategies"} if self.recipe else set()

    @property
    def fits(self) -> bool:
        """Whether the arm makes a vector, or a mask of heads, of its own."""
        return not (self.baseline or self.transfer or self.frozen)


class Study(BaseModel):
    """Arms to compare in every cell of a grid of models, tasks, numbers of shots and seeds.

    Attributes:
        name: The study's name, for its report.
        arms: The first is a vector or masked ICL, and the others are compared with it.
        models: The models' hub ids or folders.
        tasks: The tasks, as ``load_task`` names them.
        question: What the study asks, for its report.
        shots: The numbers of shots.
        seeds: How many seeds, counting from 0.
        limit: How many of each task's test rows to use, as a sample that keeps the classes.
        fit: Settings for every arm that doesn't give its own.
        dtype: The type to load the models in.
        timed: Let no arm share work with another, through the store or the test rows' prefixes.
            That is slower, but makes fitting times comparable and gives inference times.
        map_tasks: The tasks that the ``shared`` arms' maps are learned on.
        classification: Overrides the kind that is inferred for every task.
        analyses: Tests of the first arm, by their names in ``interp``.
        protocol: ``"paper"`` decodes freely, balances ADE, and gives TV and FV their oracle layer.
        score: Another score to report beside accuracy, by its name in ``dyvec_tl.evaluate``.
        choices_column: How to read multiple-choice tasks, as in ``load_task``.
        answer_form: How their answers name an option, as in ``load_task``.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    arms: Annotated[dict[str, Arm], Field(min_length=1)]
    models: Annotated[list[str], Field(min_length=1)]
    tasks: Annotated[list[str], Field(min_length=1)]
    question: str = ""
    shots: Annotated[list[Annotated[_Whole, Field(ge=2)]], Field(min_length=1)] = [8]
    seeds: Annotated[_Whole, Field(ge=1)] = 3
    limit: Annotated[_Whole, Field(ge=1)] | None = None
    fit: FitSettings = FitSettings()
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    timed: bool = False
    map_tasks: list[str] = Field([])
    classification: bool | None = None
    analyses: list[Analysis] = Field([])
    protocol: Literal["ours", "paper"] = "ours"
    score: Literal["token-f1", "json", "log-prob", "logit-difference", "first-token"] | None = None
    choices_column: str | list[str] | None = None
    answer_form: str | None = None

    @property
    def cell_count(self) -> int:
        return len(self.models) * len(self.tasks) * len(self.shots) * self.seeds

    @property
    def first(self) -> str:
        """The name of the first arm."""
        return next(iter(self.arms))

    def settings_of(self, arm: Arm) -> dict[str, Any]:
        """Return the fit settings that ``arm`` has: its own, and those that it inherits."""
        own = {k: v for k, v in arm if v is not None and k in FitSettings.model_fields}
        return self.inherited_by(arm) | own

    def inherited_by(self, arm: Arm) -> dict[str, Any]:
        """Return the settings that ``arm`` gets without giving them.

        An arm that fits takes those of ``fit`` that neither the arm nor its recipe sets. A baseline
        takes the first arm's ``train`` and ``unlabelled``, if it can learn from them.
        """
        if arm.fits:
            offered = {k: v for k, v in self.fit if v is not None and k not in arm.recipe_keys}
        else:
            usable = BASELINE_KEYS.get(arm.baseline or "", ())
            first = self.settings_of(self.arms[self.first])
            offered = {key: value for key, value in first.items() if key in usable}
        return {key: value for key, value in offered.items() if getattr(arm, key) is None}

    # Stored studies pass through this too, so a new rule belongs in ``checks``.
    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.arms[self.first].fits:
            raise ValueError(f"the first arm, {self.first!r}, must fit a vector of its own")
        for axis in (self.models, self.tasks, self.shots):
            if len(set(axis)) < len(axis):
                raise ValueError(f"{axis} repeats a value")
        return self


def load_study(source: str | Path, *, arms: list[str] | None = None, **changes: Any) -> Study:
    """Load and check a study's settings.

    Args:
        source: A built-in study's name, or a TOML file.
        arms: Keep only these arms, and the first.
        changes: Settings that replace the study's own. Those in ``fit`` are merged with its own.
    """
    path = _BUILTIN / f"{source}.toml" if source in STUDIES else Path(source).expanduser()
    if not path.is_file():
        raise ValueError(f"{source} is neither a file nor one of the studies {', '.join(STUDIES)}.")
    given, fit = {"name": path.stem} | _read_toml(path), changes.pop("fit", {})
    study = _validated(path, given | {key: new for key, new in changes.items() if new is not None})
    if unknown := sorted(set(arms or ()) - study.arms.keys()):
        raise ValueError(
            f"The study has no arm {unknown[0]!r}; choose from {', '.join(study.arms)}."
        )
    kept = {
        name: arm for name, arm in study.arms.items() if not arms or name in (study.first, *arms)
    }
    return _validated(path, dict(study) | {"arms": kept, "fit": dict(study.fit) | fit})


def _read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {_MAX_BYTES:,} bytes for a study.")
    try:
        if not _DEEP_KEY.search(text := path.read_text("utf-8-sig")):
            return tomllib.loads(text)
    except ValueError as error:
        raise ValueError(f"{path} isn't valid TOML in UTF-8: {error}") from error
    except RecursionError:  # That is how tomllib gives up on deep brackets.
        pass
    raise ValueError(f"{path} nests deeper than the limit of 16 levels for a study.")


def _validated(path: Path, settings: dict[str, Any]) -> Study:
    try:
        return Study(**settings)
    except ValidationError as error:
        raise ValueError(f"{path.name}: {_explained(error).rstrip('.')}.") from error


def _explained(error: ValidationError) -> str:
    """The first problem. A misspelt key comes before the missing one that it was meant to be."""
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    place, message = problem["loc"], problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        table = Study if len(place) == 1 else Arm if place[0] == "arms" else FitSettings
        message = f"there is no such key; choose from {', '.join(table.model_fields)}"
    if problem["type"] == "unexpected_keyword_argument":
        message = f"there is no such key; choose from {', '.join(vars(Template()))}"
    return f"{'.'.join(map(str, place)) or 'the study'}: {message}"
