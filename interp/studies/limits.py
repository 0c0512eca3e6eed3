"""How large a study may be. These bind running it, and never opening its folder."""

import re
from collections.abc import Iterator
from decimal import Decimal

from interp.studies.definition import FitSettings, Study

MAX_CELLS = 10_000
MAX_ARMS = 200
MAX_WORKERS = 128
# A list's length, a number, or the numbers in a word such as "random-50" or "2H".
_MOST = {
    "shots": 1_000,
    "transfer": 1_000,
    "shots_per_prompt": 1_000,
    "train": 1_000_000,
    "unlabelled": 1_000_000,
    "strategies": 1_000,
    "latents": 10_000,
    "steps": 100_000,
    "samples": 10_000,
    "sampled_queries": 10_000,
    "segments": 1_000_000,
    "budget": 1_000_000_000,
}


def excesses(study: Study) -> Iterator[str]:
    """A sentence for each limit that the study passes."""
    if study.cell_count > MAX_CELLS:
        yield (
            f"The study has {study.cell_count:,} cells, and the limit is {MAX_CELLS:,}. "
            "Use fewer seeds, tasks, models or numbers of shots."
        )
    if len(study.arms) > MAX_ARMS:
        yield f"The study has {len(study.arms):,} arms, and the limit is {MAX_ARMS}. Split it."
    values: list[tuple[str, str, object]] = [("", "shots", max(study.shots))]
    tables: dict[str, FitSettings] = {"fit.": study.fit}
    tables |= {f"arms.{name}.": arm for name, arm in study.arms.items()}
    for prefix, table in tables.items():
        values += [(prefix, key, value) for key, value in table if key in _MOST]
        changes = (table.config or {}).items()
        values += [(f"{prefix}config.", key, value) for key, value in changes if key in _MOST]
    for prefix, key, value in values:
        if _size(value) > _MOST[key]:
            yield f"{prefix}{key} is over the limit of {_MOST[key]:,}. Make it smaller."


def _size(value: object) -> float | Decimal:
    if isinstance(value, int | float):
        return value
    if isinstance(value, list):
        return len(value)
    # Unlike int, Decimal reads any number of digits.
    return max(map(Decimal, re.findall(r"\d+", str(value))), default=0)
