"""What a study is, and reading one from TOML."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    create_model,
    model_validator,
)

from dyvec_tl import Template
from dyvec_tl.search.config import SETTINGS, FitConfig
from interp.studies.toml_file import read_toml

_BUILTIN = Path(__file__).parent / "builtin"
STUDIES = tuple(sorted(path.stem for path in _BUILTIN.glob("*.toml")))

HEAD_MULTIPLE = re.compile(r"([1-9]\d*)?H(?:/([1-9]\d*))?")
_Segments = PositiveInt | Annotated[str, Field(pattern=f"^(auto|{HEAD_MULTIPLE.pattern})$")]
MAP_KEYS = ("site", "segments", "search", "steps", "template", "budget", "answer_latents")
"""The settings that an arm with ``shared = true`` has a use for."""
BASELINE_KEYS = {"lora": {"train"}, "probe": {"train"}, "free": {"train", "unlabelled"}}
BASELINE_KEYS |= {"instruction": {"instruction"}, "contrast": {"layers"}}
"""The settings that a baseline's arm has a use for."""
Analysis = Literal["faithfulness", "necessity", "controls", "portability", "strength_sweep"]
_LATENTS = r"^(eqr|random-[1-9]\d*|partial|full|zero-shot|shuffled-labels|other-task|noise)$"


_FitOptions: Any = create_model(  # type: ignore[call-overload]
    "_FitOptions",
    __config__=ConfigDict(frozen=True, extra="forbid"),
    **{
        name: (FitConfig.model_fields[name].rebuild_annotation() | None, None)
        for name in SETTINGS
        if name != "seed"
    },
)


class FitSettings(_FitOptions):
    """``dyvec_tl.fit``'s options. ``segments`` may also count heads: ``"2H"``, ``"H/2"``.

    Attributes:
        train: How many more of the task's training rows the search gets.
        unlabelled: How many more of them it gets without their outputs.
        start: A shared map to refine, as ``load_map`` names it. ``{model}`` is the cell's model.
        config: Changes to the resolved settings, as for ``FitConfig.replace``.
    """

    segments: _Segments | None = None
    precision: None = None  # Folders of format version 2 store this key.
    train: Annotated[int, Field(ge=2)] | None = None
    unlabelled: PositiveInt | None = None
    template: Template | None = None
    start: str | None = None
    config: dict[str, bool | int | float | str] | None = None


class Arm(FitSettings):
    """One of the things that a study compares: a vector with settings of its own, or a baseline.

    Attributes:
        latents: Where the latents that the search runs on come from.
        transfer: Take the first arm's mask, with latents from this many other examples (Eq. 10).
        frozen: Take the first arm's mask, with the arm's ``latents``, and don't search again.
        map: Use this shared map, named as ``start`` is, in place of a search.
        baseline: A baseline's name, in place of a vector.
        instruction: The words for the ``"instruction"`` baseline. The default is the task's own.
        layers: The blocks for the ``"contrast"`` baseline, whose shots need negative completions.
        shared: Use a map that is learned on the study's ``map_tasks``, in place of a search.
        paper: The paper's figure, for each number of shots that has one.
    """

    latents: Annotated[str, Field(pattern=_LATENTS)] = "eqr"
    transfer: Annotated[int, Field(ge=2)] | None = None
    baseline: str | None = None
    shared: bool = False
    paper: dict[int, str] = Field({})
    frozen: bool = False
    map: str | None = None
    instruction: str | None = None
    layers: list[int] | None = None

    @property
    def fits(self) -> bool:
        """Whether the arm makes a vector of its own."""
        return not (self.baseline or self.transfer or self.frozen)


class Study(BaseModel):
    """Arms to compare in every cell of a grid of models, tasks, numbers of shots and seeds.

    Attributes:
        name: The study's name, for its report.
        arms: The first is a vector, and the others are compared with it.
        models: The models' hub ids or folders.
        tasks: The tasks, as ``load_task`` names them.
        question: What the study asks, for its report.
        shots: The numbers of shots.
        seeds: How many seeds, counting from 0.
        limit: How many of each task's test rows to use.
        fit: Settings for every arm that doesn't give its own.
        dtype: The type to load the models in.
        timed: Let no arm share work with another, through the store or the test rows' prefixes.
            That is slower, but makes fitting times comparable and gives inference times.
        map_tasks: The tasks that the ``shared`` arms' maps are learned on.
        classification: Overrides the kind that is inferred for every task.
        analyses: Tests of the first arm's vector, by their names in ``interp``.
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
    shots: Annotated[list[Annotated[int, Field(ge=2)]], Field(min_length=1)] = [8]
    seeds: PositiveInt = 3
    limit: PositiveInt | None = None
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

    def settings_of(self, arm: Arm) -> dict[str, Any]:
        """Return the fit settings that ``arm`` is given, by itself or by the study's ``fit``."""
        given = [*self.fit, *arm]
        return {k: v for k, v in given if v is not None and k in FitSettings.model_fields}

    # Stored studies pass through this too, so a new rule belongs in ``checks`` or ``limits``.
    @model_validator(mode="after")
    def _check(self) -> Self:
        name, first = next(iter(self.arms.items()))
        if not first.fits:
            raise ValueError(f"the first arm, {name!r}, must fit a vector of its own")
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
    given = {"name": path.stem} | read_toml(path)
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
        study = Study(**settings)
    except ValidationError as error:
        raise ValueError(f"{path.name}: {_explained(error)}.") from error
    if place := next(_truths_read_as_numbers(settings, study.model_dump()), None):
        raise ValueError(f"{path.name}: {place}: give a number, not true or false.")
    return study


def _explained(error: ValidationError) -> str:
    """The first problem. A misspelt key comes before the missing one that it was meant to be."""
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    place, message = problem["loc"], problem["msg"]
    if problem["type"] == "extra_forbidden":
        table = Study if len(place) == 1 else Arm if place[0] == "arms" else FitSettings
        message = f"there is no such key; choose from {', '.join(table.model_fields)}"
    if problem["type"] == "unexpected_keyword_argument":
        message = f"there is no such key; choose from {', '.join(vars(Template()))}"
    return f"{'.'.join(map(str, place)) or 'the study'}: {message}"


def _truths_read_as_numbers(given: Any, read: Any, place: str = "") -> Iterator[str]:
    """The places at which pydantic took ``true`` for 1, as it would in ``budget = true``."""
    if isinstance(given, bool) and not isinstance(read, bool):
        yield place.removeprefix(".")
    elif isinstance(given, dict) and isinstance(read, dict):
        for key in filter(read.__contains__, given):
            yield from _truths_read_as_numbers(given[key], read[key], f"{place}.{key}")
    elif isinstance(given, list):
        for item, read_item in zip(given, read, strict=True):
            yield from _truths_read_as_numbers(item, read_item, place)
