"""Chats: the assistant's last turn is the output, and all that comes before it is the input."""

import re
from typing import Any

from dyvec_tl.tasks.cells import cell_text, is_chat, is_list, unpacked
from dyvec_tl.tasks.names import CHATS, plain_name
from dyvec_tl.tasks.tables import Column

_ROLES = {"human": "user", "gpt": "assistant", "developer": "system"}
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant):")


def holds_chats(column: Column, is_alone: bool = True) -> bool:
    """Whether a column holds chats. Transcripts count if it ``is_alone``, with no input column."""
    if column.plain not in (*CHATS, "prompt", "completion", "chosen", "rejected"):
        return is_chat(column.first)
    is_transcript = is_alone and str(column.first).lstrip().startswith("Human:")
    return is_transcript or is_chat(unpacked(column.first))


def turns_in(cell: Any) -> list[tuple[str, str]]:
    """Each turn's role and text, from a list or a transcript of ``Human:`` and ``Assistant:``."""
    if not is_chat(turns := unpacked(cell)):
        before, *parts = _SPEAKER.split(cell_text(cell))
        if before:
            raise ValueError(f"holds {before!r:.40}, which isn't a list of turns")
        turns = [{"role": parts[n], "content": parts[n + 1]} for n in range(0, len(parts), 2)]
    found = []
    for turn in ({plain_name(key): value for key, value in given.items()} for given in turns):
        role = plain_name(turn.get("role", turn.get("from")))
        said: Any = turn.get("content", turn.get("value"))
        parts = said if is_list(said) else [said]
        texts = [part.get("text", part) if isinstance(part, dict) else part for part in parts]
        found.append((_ROLES.get(role, role), "\n".join(map(cell_text, texts))))
    return found


def transcript(turns: list[tuple[str, str]]) -> str:
    """Turns as one input: the system message, and then the others, each under its role."""
    system = [text for role, text in turns if role == "system" and text]
    said = [(role, text) for role, text in turns if role != "system"]
    if not said or not all(text for _, text in said):  # A call of a tool has no text.
        return ""
    lines = [text if len(said) == 1 else f"{role.title()}: {text}" for role, text in said]
    return "\n".join(system + lines)


def exchange(cell: Any) -> tuple[str, str]:
    """A chat's input and output. It has no output unless the assistant speaks last."""
    turns = turns_in(cell)
    reply = turns.pop()[1] if turns and turns[-1][0] == "assistant" else ""
    return transcript(turns), reply
