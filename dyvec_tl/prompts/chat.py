"""Examples as turns of a model's chat template.

A template's generation prompt needn't end where its answers begin: it may leave a thinking block
open, or leave out a space. So the place of an answer is read off a finished conversation.
"""

import datetime
import re
import textwrap
from collections.abc import Sequence
from functools import cached_property
from os.path import commonprefix

from dyvec_tl.prompts.template import Template
from dyvec_tl.prompts.tokens import Vocabulary
from dyvec_tl.tasks.examples import Example

Turn = tuple[str, str]
"""A role, and what it says."""

# Private-use characters, which show where the template puts each kind of text.
_INPUT, _ANSWER, _INSTRUCTION, _SHOWN_INPUT, _SHOWN_ANSWER = map(chr, range(0x10FFF0, 0x10FFF5))

# Some templates write today's date. A vector must get the same prompt on every day.
_DATE = datetime.date(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")

_NO_CHAT = "Leave the chat option off."
_NO_INSTRUCTION = "Leave the instruction out, or write it into the template before {input}."


class Chat:
    """Writes prompts and answers as the chat template does, with users' special tokens hidden."""

    def __init__(self, vocabulary: Vocabulary, template: Template) -> None:
        if not vocabulary.tokenizer.chat_template:
            raise ValueError("This model has no chat template; leave the chat option off.")
        self._vocabulary, self._template = vocabulary, template
        self._system = [("system", template.instruction)] if template.instruction else []
        self._answers: dict[str, str] = {}

    def prompt(self, query: str, demonstrations: Sequence[Example] = ()) -> str:
        """The conversation up to its answer, without a space that belongs to the answer's token."""
        if demonstrations and not self._keeps_earlier_turns:
            raise ValueError(
                f"The model's chat template drops earlier turns, so it can't show shots. {_NO_CHAT}"
            )
        turns = [*self._system, *self._turns(query, demonstrations)]
        if self._lead_in is None:
            before, _ = self._around_answer(turns)
        else:
            before = self._render(turns, generation_prompt=True) + self._lead_in
        return before.removesuffix(self.space)

    def last_turn(self, query: str) -> str:
        """The end of a few-shot prompt, from where its last demonstration has ended."""
        shown = [Example(_SHOWN_INPUT, _SHOWN_ANSWER)]
        rest = self.prompt(query, shown).rpartition(_SHOWN_ANSWER)[2]
        return rest.removeprefix(commonprefix([rest, self.after_answer]))

    def answer(self, output: str) -> str:
        """The output as the template writes it, with the space that ``prompt`` left for it."""
        if output not in self._answers:
            before, after = self._sample
            whole = self._render([*self._turns(_INPUT), ("assistant", output)])
            if not (whole.startswith(before) and whole.endswith(after)):
                raise ValueError(
                    f"The model's chat template reads the answer {output[:40]!r} as markup. "
                    "Reword it, or leave the chat option off."
                )
            self._answers[output] = self.space + whole[len(before) :].removesuffix(after)
        return self._answers[output]

    @cached_property
    def has_own_opening(self) -> bool:
        """Whether a conversation begins with a mark that no turn repeats, as GLM's does."""
        turns = self._turns(_INPUT, [Example(_SHOWN_INPUT, _SHOWN_ANSWER)])
        (tokens,) = self._vocabulary.marked_up([self._render(turns)])
        is_mark = bool(tokens) and tokens[0] in self._vocabulary.added
        return is_mark and self._keeps_earlier_turns and tokens.count(tokens[0]) == 1

    @cached_property
    def space(self) -> str:
        """The spaces before an answer, if the tokenizer would join them to it."""
        before, _ = self._sample
        spaces = before[len(before.rstrip(" ")) :]
        return spaces if spaces and self._vocabulary.joins_spaces else ""

    @property
    def after_answer(self) -> str:
        return self._sample[1]

    @property
    def after_input(self) -> str:
        return self._sample[0].rpartition(_INPUT)[2]

    @cached_property
    def _sample(self) -> tuple[str, str]:
        """The text before and after the answer to one question."""
        before, after = self._around_answer(self._turns(_INPUT))
        if _INPUT not in before:
            raise ValueError(f"The model's chat template drops the user's text. {_NO_CHAT}")
        return before, after

    @cached_property
    def _keeps_earlier_turns(self) -> bool:
        before, _ = self._around_answer(self._turns(_INPUT, [Example(_SHOWN_INPUT, _SHOWN_ANSWER)]))
        return _SHOWN_INPUT in before and _SHOWN_ANSWER in before

    @cached_property
    def _lead_in(self) -> str | None:
        """What to add to the generation prompt, if a finished conversation loses the instruction.

        Mistral's templates write the system message only into a last turn that is the user's.
        """
        question = self._turns(_INPUT)
        instructed = [("system", _INSTRUCTION), *question]
        if not self._system or _INSTRUCTION in self._around_answer(instructed)[0]:
            return None
        before, _ = self._sample
        asked = self._render(question, generation_prompt=True)
        is_kept = _INSTRUCTION in self._render(instructed, generation_prompt=True)
        if not is_kept or not before.startswith(asked):
            raise ValueError(
                "The model's chat template drops system messages, so the instruction would be "
                f"lost. {_NO_INSTRUCTION}"
            )
        return before.removeprefix(asked)

    def _turns(self, query: str, demonstrations: Sequence[Example] = ()) -> list[Turn]:
        turns = []
        for text, output in demonstrations:
            turns += [("user", self._template.question(text)), ("assistant", output)]
        return [*turns, ("user", self._template.question(query))]

    def _around_answer(self, turns: Sequence[Turn]) -> tuple[str, str]:
        before, found, after = self._render([*turns, ("assistant", _ANSWER)]).rpartition(_ANSWER)
        if not found:
            raise ValueError(f"The model's chat template drops the assistant's answer. {_NO_CHAT}")
        return before, after

    def _render(self, turns: Sequence[Turn], generation_prompt: bool = False) -> str:
        messages = [{"role": role, "content": self._vocabulary.hide(text)} for role, text in turns]
        tokenizer = self._vocabulary.tokenizer
        try:
            return tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=generation_prompt,
                chat_template=_TODAY.sub(
                    lambda call: repr(_DATE.strftime(call[2])), tokenizer.get_chat_template()
                ),
            )
        except Exception as error:  # A template is a program, and can raise anything.
            cause = textwrap.shorten(f"{type(error).__name__}: {error}", 200)
            if turns[0][0] != "system":
                raise ValueError(
                    f"The model's chat template failed ({cause}). {_NO_CHAT}"
                ) from error
            self._render(turns[1:], generation_prompt)  # Raises if the cause is another.
            raise ValueError(
                f"The model's chat template refuses the instruction as a system message ({cause}). "
                f"{_NO_INSTRUCTION}"
            ) from error
