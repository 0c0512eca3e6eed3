"""Telling a cell's record from a damaged one."""

import hashlib
import json
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from interp.studies.definition import Study

_Amount = Annotated[float, Field(ge=0)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class _Score(_Strict):
    correct: Annotated[str, Field(pattern="^[01]+$")]
    balanced_accuracy: Annotated[float, Field(ge=0, le=1)] | None
    collapsed: bool
    prompt_tokens: _Amount
    fit_seconds: _Amount
    inference_seconds: _Amount | None


class _VectorScore(_Score):
    alpha: float
    beta: float
    segments: PositiveInt
    positions: _Amount


class _Record(_Strict):
    model: str
    task: str
    shots: int
    seed: int
    study: str


class _Failed(_Record):
    error: str


class _Finished(_Record):
    classification: bool
    arms: dict[str, _Score | _VectorScore]
    skipped: dict[str, str]


def fingerprint(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


def sealed(record: dict[str, Any]) -> dict[str, Any]:
    """The record with a checksum of everything else in it."""
    content = {key: value for key, value in record.items() if key != "checksum"}
    return content | {"checksum": fingerprint(content)}


def is_intact(record: dict[str, Any], study: Study) -> bool:
    """Whether the checksum holds or, with none, the first release could have written this."""
    if "checksum" in record:
        return record["checksum"] == sealed(record)["checksum"]
    try:
        parsed = (_Failed if "error" in record else _Finished).model_validate(record)
    except ValidationError:
        return False
    return not isinstance(parsed, _Finished) or _is_consistent(parsed, study)


def lacking(record: dict[str, Any], study: Study) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The study's arms and analyses that the record doesn't have."""
    done = {*record.get("arms", ()), *record.get("skipped", ())}
    analyses = tuple(name for name in study.analyses if name not in record.get("analyses", ()))
    return tuple(name for name in study.arms if name not in done), analyses


def merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """A finished cell, with more arms or analyses."""
    parts = ("arms", "skipped", "vectors", "analyses")
    return old | new | {key: old.get(key, {}) | new.get(key, {}) for key in parts}


def row_count(record: dict[str, Any]) -> int:
    """How many test rows a finished cell scored."""
    return len(next(iter(record["arms"].values()))["correct"])


def _is_consistent(record: _Finished, study: Study) -> bool:
    first = record.arms.get(next(iter(study.arms)))
    if first is None or sorted([*record.arms, *record.skipped]) != sorted(study.arms):
        return False
    rows = len(first.correct)
    return (
        all(len(score.correct) == rows for score in record.arms.values())
        and (study.limit is None or rows <= study.limit)
        and record.classification == (first.balanced_accuracy is not None)
    )
