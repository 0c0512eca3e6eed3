"""How examples are written as text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from dyvec_tl.tasks.examples import Example


@dataclass(frozen=True)
class Template:
    """How examples are written into a prompt.

    Args:
        format: One example, with ``{input}`` and then ``{output}``. Other braces are text.
        separator: What follows each demonstration.
        instruction: Text before the first example, or the system message of a chat.
        chat: Write each example as two turns of the model's chat template. The user says
            ``format`` up to ``{output}``, and the assistant says the output. ``Template.turns``
            puts nothing but the input and the output in the turns.
        multiline: An answer may have several lines. It ends with its turn or, outside a chat, with
            the separator.
        own_opening: Open with the tokenizer's BOS token if the tokenizer always does. Otherwise
            ``<|endoftext|>`` comes first wherever there is one, as in vector files 1 and 2.
    """

    format: str = "Q: {input}\nA: {output}"
    separator: str = "\n\n"
    instruction: str = ""
    chat: bool = False
    multiline: bool = False
    own_opening: bool = field(default=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        if re.findall(r"\{(input|output)\}", self.format) != ["input", "output"]:
            raise ValueError(
                f"The template {self.format!r} must hold {{input}} and then {{output}}, once each."
            )

    @classmethod
    def turns(cls, instruction: str = "", *, multiline: bool = False) -> Self:
        """Return a chat template whose turns hold only the input and the output.

        Args:
            instruction: The system message.
            multiline: Whether an answer may have several lines.
        """
        return cls("{input}{output}", instruction=instruction, chat=True, multiline=multiline)

    def render(self, query: str, demonstrations: Sequence[Example] = ()) -> str:
        """Return the prompt for ``query`` after ``demonstrations`` (Eq. 1), as plain text."""
        shown = [
            self.question(text) + self.answer(output) + self.ending
            for text, output in demonstrations
        ]
        opening = self.instruction + self.separator if self.instruction else ""
        return opening + "".join(shown) + self.question(query)

    def question(self, text: str) -> str:
        """Return the example with the input ``text``, up to its output.

        A space before the output is left off, since tokenizers join it to the word after it.
        """
        before, after = self.format.split("{output}")[0].split("{input}")
        return before + text + after.rstrip(" ")

    def answer(self, output: str) -> str:
        """Return ``output``, with the space that ``question`` left off."""
        head = self.format.split("{output}")[0]
        return output if self.chat else head[len(head.rstrip(" ")) :] + output

    @property
    def ending(self) -> str:
        """What stands between an output and the next example."""
        return self.format.split("{output}")[1] + self.separator


def as_template(given: object) -> Template:
    """The template that a user gave, or the default one for ``None``."""
    if given is None:
        return Template()
    if not isinstance(given, Template):
        raise ValueError(
            f"template={given!r:.60} must be a Template. Write a format as "
            r'dv.Template("Q: {input}\nA: {output}"), or a system message as '
            "dv.Template.turns(text)."
        )
    return given
