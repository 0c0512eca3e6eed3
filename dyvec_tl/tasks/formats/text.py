"""A file's size limit, and its text."""

from pathlib import Path

MAX_FILE_BYTES = 500_000_000


def check_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ValueError(
            f"{path} holds {size / 1e6:,.0f} MB; the limit is {MAX_FILE_BYTES // 10**6} MB. "
            "A few thousand rows are plenty, so save a sample."
        )


def read_text(path: Path, encoding: str) -> str:
    """The file's text, with plain newlines and no byte-order mark."""
    remedy = "Save it as UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16."
    try:
        text = path.read_text(encoding)
    except LookupError:
        raise ValueError(f"--encoding {encoding} isn't an encoding that Python knows.") from None
    except UnicodeError as error:
        raise ValueError(f"{path} isn't {encoding} text ({error}). {remedy}") from None
    if "\0" in text:
        raise ValueError(f"{path} holds null bytes, so it isn't {encoding} text. {remedy}")
    if not text.strip():
        raise ValueError(f"{path} is empty.")
    return text.lstrip("\ufeff")
