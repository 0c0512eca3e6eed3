"""What a study is, and reading one from TOML."""

import math
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, get_type_hints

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
from dyvec_tl.tasks.loading import load_task

_BUILTIN = Path(__file__).parent / "builtin"
STUDIES = tuple(sorted(path.stem for path in _BUILTIN.glob("*.toml")))

HEAD_MULTIPLE = re.compile(r"([1-9]\d{0,5})?H(?:/([1-9]\d{0,5}))?")
_USES = {"lora": {"train"}, "probe": {"train"}, "free": {"train", "unlabelled"}}
_USES |= {"instruction": {"instruction"}, "contrast": {"layers"}}
_USES |= {"frozen": {"latents"}, "circuit": {"template"}}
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


class Cell(NamedTuple):
    """A point in a study's grid."""

    model: str
    task: str
    shots: int
    seed: int

    @classmethod
    def of(cls, record: dict[str, Any]) -> Self:
        return cls(*(record[key] for key in cls._fields))


class Part(NamedTuple):
    """One of a study's ``"arms"`` or ``"analyses"``. A cell has a record for each."""

    kind: str
    name: str


class ArmOutline(BaseModel):
    """An arm of an ``Outline``. Its other settings are plain data."""

    model_config = ConfigDict(frozen=True, extra="allow")

    paper: dict[int, str] = Field({})


class Outline(BaseModel):
    """What a report needs of a ``Study``, with all its other settings as plain data.

    A stored study opens as this alone if it used an option that no longer exists.
    """

    model_config = ConfigDict(frozen=True, extra="allow")

    name: str
    arms: Annotated[Mapping[str, ArmOutline], Field(min_length=1)]
    models: Annotated[list[str], Field(min_length=1)]
    revision: Annotated[list[str], Field(min_length=1)] | str | None = None
    tasks: Annotated[list[str], Field(min_length=1)]
    question: str = ""
    shots: Annotated[list[Annotated[_Whole, Field(ge=2)]], Field(min_length=1)] = [8]
    seeds: Annotated[_Whole, Field(ge=1)] = 3
    limit: Annotated[_Whole, Field(ge=1)] | None = None
    fit: Any = Field({})
    timed: bool = False
    analyses: Sequence[str] = ()
    protocol: str = "ours"
    score: str | None = None

    @property
    def revisions(self) -> Sequence[str | None]:
        return self.revision if isinstance(self.revision, list) else [self.revision]

    @property
    def checkpoints(self) -> dict[str, tuple[str, str | None]]:
        """Each model at each revision, by the name that its cells have."""
        return {
            model if revision is None else f"{model}@{revision}": (model, revision)
            for model in self.models
            for revision in self.revisions
        }

    @property
    def cell_count(self) -> int:
        grid = self.models, self.revisions, self.tasks, self.shots
        return math.prod(map(len, grid)) * self.seeds

    @property
    def first(self) -> str:
        """The name of the first arm."""
        return next(iter(self.arms))


Reading: Any = create_model(  # type: ignore[call-overload]
    "Reading",
    __doc__="How to read a task. These are ``load_task``'s arguments, and ``None`` is its default.",
    __config__=ConfigDict(frozen=True, extra="forbid"),
    **{
        name: (kind | None, None)
        for name, kind in get_type_hints(load_task).items()
        if name not in ("source", "data_dir", "return")
    },
)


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
        heads: The names of the only heads to use, or ``"circuit"`` for those of the cell's circuit.
        train: How many more of the task's training rows the search gets.
        unlabelled: How many more of them it gets without their outputs.
        config: Changes to the resolved settings, as for ``FitConfig.replace``.
    """

    segments: int | str | None = None
    heads: tuple[str, ...] | Literal["circuit"] | None = None
    train: Annotated[_Whole, Field(ge=2, le=1_000_000)] | None = None
    unlabelled: Annotated[_Whole, Field(ge=1, le=1_000_000)] | None = None
    config: dict[str, bool | int | float | str] | None = None

    @field_validator("segments", mode="before")
    @classmethod
    def _number_or_heads(cls, value: Any) -> Any:
        if value is None or HEAD_MULTIPLE.fullmatch(str(value)):
            return value
        if not re.fullmatch(r"[1-9]\d{0,5}|1000000", str(value)):
            raise ValueError('give a number from 1 to 1,000,000, or count heads, as in "2H"')
        return int(value)

    @field_validator("heads", mode="before")
    @classmethod
    def _names_or_circuit(cls, value: Any) -> Any:
        return value if value == "circuit" else FitConfig(heads=value).heads

    @field_validator("config")
    @classmethod
    def _within_limits(cls, changes: dict[str, Any] | None) -> dict[str, Any] | None:
        for key, value in (changes or {}).items():
            if not isinstance(value, str) and value > _MOST.get(key, math.inf):
                raise ValueError(f"{key} is over the limit of {_MOST[key]:,}")
        return changes


class Arm(FitSettings, ArmOutline):
    """One of the things that a study compares: a vector, a circuit's swap or a baseline.

    Attributes:
        latents: Where the latents that the search runs on come from.
        transfer: Take the first arm's mask, with latents from this many other examples (Eq. 10).
        frozen: Take the first arm's mask, with the arm's ``latents``, and don't search again.
        baseline: A baseline's name, in place of a vector.
        instruction: The words for the ``"instruction"`` baseline. The default is the task's own.
        layers: The blocks for the ``"contrast"`` baseline, whose shots need negative completions.
        circuit: Find the task's circuit for the cell's shots and seed, and score its swap.
        paper: The paper's figure, for each number of shots that has one.
    """

    model_config = ConfigDict(extra="forbid")

    latents: Annotated[str, Field(pattern=_LATENTS)] = "eqr"
    transfer: Annotated[_Whole, Field(ge=2, le=1_000)] | None = None
    baseline: str | None = None
    frozen: bool = False
    circuit: bool = False
    instruction: str | None = None
    layers: list[_Whole] | None = None

    @property
    def kind(self) -> str:
        """The key that says how the arm's method is made, or ``"fitted"`` for a search."""
        kinds = ("baseline", "transfer", "frozen", "circuit")
        return next((key for key in kinds if getattr(self, key)), "fitted")

    @property
    def fits(self) -> bool:
        """Whether the arm makes a vector, or a mask of heads, of its own."""
        return self.kind in ("fitted", "circuit")

    @property
    def usable_keys(self) -> set[str]:
        """The keys that an arm of this kind has a use for."""
        if self.kind == "fitted":
            return {"paper", "latents", *FitSettings.model_fields}
        return {"paper", self.kind, *_USES.get(self.baseline or self.kind, ())}


class Study(Reading, Outline):
    """Arms to compare in every cell of a grid of models, tasks, numbers of shots and seeds.

    It also takes ``load_task``'s arguments, such as ``input_column``, and reads every task by them.

    Attributes:
        name: The study's name, for its report.
        arms: The first is a vector or a circuit, and the others are compared with it.
        models: The models' hub ids or folders.
        revision: The models' branch, tag or commit on the hub, or a list of several to compare. A
            cell's model is then named as in ``EleutherAI/pythia-70m@step1000``.
        tasks: The tasks, as ``load_task`` names them.
        reading: By task, arguments of ``load_task`` for that task alone.
        question: What the study asks, for its report.
        shots: The numbers of shots.
        seeds: How many seeds, counting from 0.
        limit: How many of each task's test rows to use, as a sample that keeps the classes.
        fit: Settings for every arm that doesn't give its own.
        dtype: The type to load the models in.
        timed: Let no arm share work with another, through the store or the test rows' prefixes.
            That is slower, but makes fitting times comparable and gives inference times.
        analyses: Tests of the first arm, by their names in ``interp``.
        protocol: ``"paper"`` decodes freely, balances ADE, and gives TV and FV their oracle layer.
        score: Another score to report beside accuracy, by its name in ``dyvec_tl.evaluate``.
    """

    model_config = ConfigDict(extra="forbid")

    arms: Annotated[dict[str, Arm], Field(min_length=1)]
    reading: dict[str, Reading] = Field({})
    fit: FitSettings = FitSettings()
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    analyses: list[Analysis] = Field([])
    protocol: Literal["ours", "paper"] = "ours"
    score: Literal["token-f1", "json", "log-prob", "logit-difference", "first-token"] | None = None

    def reading_of(self, task: str) -> dict[str, Any]:
        """Return the arguments of ``load_task`` for ``task``. Its own come before the study's."""
        return _given(self, Reading) | _given(self.reading.get(task, Reading()), Reading)

    def settings_of(self, arm: Arm) -> dict[str, Any]:
        """Return the fit settings that ``arm`` has: its own, and those that it inherits."""
        return self.inherited_by(arm) | _given(arm, FitSettings)

    def inherited_by(self, arm: Arm) -> dict[str, Any]:
        """Return the settings that ``arm`` has a use for, and gets without giving them.

        An arm that fits takes them from ``fit``, and a baseline takes them from the first arm.
        """
        first = self.arms[self.first]
        offered = _given(self.fit, FitSettings) if arm.fits else self.settings_of(first)
        wanted = arm.usable_keys - _given(arm, FitSettings).keys()
        return {key: value for key, value in offered.items() if key in wanted}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.arms[self.first].fits:
            raise ValueError(f"the first arm, {self.first!r}, must fit a vector of its own")
        for axis in (self.models, self.revisions, self.tasks, self.shots):
            if len(set(axis)) < len(axis):
                raise ValueError(f"{axis} repeats a value")
        return self


def _given(table: BaseModel, kind: type[BaseModel]) -> dict[str, Any]:
    """The settings of this ``kind`` that the table doesn't leave to their defaults."""
    return {key: value for key, value in table if key in kind.model_fields and value is not None}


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
    listed = given["tasks"] if isinstance(given.get("tasks"), list) else []
    study = _validated(path, given | {key: new for key, new in changes.items() if new is not None})
    if unknown := sorted(set(arms or ()) - study.arms.keys()):
        raise ValueError(
            f"The study has no arm {unknown[0]!r}; choose from {', '.join(study.arms)}."
        )
    kept = {
        name: arm for name, arm in study.arms.items() if not arms or name in (study.first, *arms)
    }
    left_out = [task for task in study.reading if task in listed and task not in study.tasks]
    reading = {task: how for task, how in study.reading.items() if task not in left_out}
    fit = dict(study.fit) | fit
    return _validated(path, dict(study) | {"arms": kept, "reading": reading, "fit": fit})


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
        tables: dict[Any, Any] = {"arms": Arm, "fit": FitSettings, "reading": Reading}
        table = Study if len(place) == 1 else tables[place[0]]
        message = f"there is no such key; choose from {', '.join(table.model_fields)}"
    if problem["type"] == "unexpected_keyword_argument":
        message = f"there is no such key; choose from {', '.join(vars(Template()))}"
    return f"{'.'.join(map(str, place)) or 'the study'}: {message}"
