"""Reading a TOML file of bounded size and depth."""

import re
import tomllib
from itertools import accumulate
from pathlib import Path
from typing import Any

MAX_BYTES = 1_000_000
MAX_DEPTH = 16

# Closing quotes are optional, so that an unclosed string is scanned only once.
_STRING_OR_COMMENT = re.compile(
    r"""
      "{3} (?: \\. | [^"\\] | "(?!"") )*+ "{0,5}
    | '{3} (?: [^'] | '(?!'') )*+ '{0,5}
    | " (?: \\. | [^"\\\n] )*+ "?
    | ' [^'\n]* '?
    | \# [^\n]*
    """,
    re.VERBOSE | re.DOTALL,
)


def read_toml(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(
            f"{path} is over the limit of {MAX_BYTES:,} bytes. Is it a study's TOML file?"
        )
    if _depth(content.decode(errors="replace")) > MAX_DEPTH:
        raise ValueError(
            f"{path} nests deeper than the limit of {MAX_DEPTH} levels. Is it a study's TOML file?"
        )
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} isn't valid TOML in UTF-8: {error}") from error


def _depth(text: str) -> int:
    """The deepest brackets, on which tomllib recurses, or dotted key, on which it is quadratic."""
    structure = _STRING_OR_COMMENT.sub("", text)
    steps = (1 if bracket in "[{" else -1 for bracket in re.findall(r"[\[\]{}]", structure))
    brackets = max(accumulate(steps), default=0)
    dots = max(key.count(".") for key in re.split(r"[=,\n]", structure))
    return max(brackets, dots + 1)
