"""The parts of a prompt and its answer that an edit tells apart. Nothing here imports torch."""

from typing import Literal

PARTS = LAST, ANSWER, QUERY = range(3)
"""A token is its prompt's last, or comes after that, or is another token of a swap's query."""

Steer = Literal["prompt", "answer", "all"]
"""Which tokens are edited: the prompt's last token, the generated tokens, or both."""

STEERED = {"prompt": (LAST,), "answer": (ANSWER,), "all": (LAST, ANSWER)}
