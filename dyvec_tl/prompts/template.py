"""How examples are written as text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from dyvec_tl.tasks.examples import Example


@dataclass(frozen=True)
class Template:
    """How examples are written into a prompt.

    Args:
        format: One example, with ``{input}`` and then ``{output}``. Other braces are text.
        separator: What follows each demonstration.
        instruction: Text before the first example, or the system message of a chat.
        chat: Write each example as two turns of the model's chat template. The user says
            ``format`` up to ``{output}``, and the assistant says the output.
    """

    format: str = "Q: {input}\nA: {output}"
    separator: str = "\n\n"
    instruction: str = ""
    chat: bool = False

    def __post_init__(self) -> None:
        if re.findall(r"\{(input|output)\}", self.format) != ["input", "output"]:
            raise ValueError(
                f"The template {self.format!r} must hold {{input}} and then {{output}}, once each."
            )

    def render(self, query: str, demonstrations: Sequence[Example] = ()) -> str:
        """The prompt's text, without a first token or chat markup."""
        shown = [
            self.question(text) + self.answer(output) + self.ending
            for text, output in demonstrations
        ]
        opening = self.instruction + self.separator if self.instruction else ""
        return opening + "".join(shown) + self.question(query)

    def question(self, text: str) -> str:
        """An example up to its output. Tokenizers join a space to the word after it, so it goes."""
        before, after = self.format.split("{output}")[0].split("{input}")
        return before + text + after.rstrip(" ")

    def answer(self, output: str) -> str:
        """The output, with the space that ``question`` left for it."""
        head = self.format.split("{output}")[0]
        return output if self.chat else head[len(head.rstrip(" ")) :] + output

    @property
    def ending(self) -> str:
        """What stands between an output and the next example."""
        return self.format.split("{output}")[1] + self.separator
