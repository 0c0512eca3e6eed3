"""From examples to text and token ids: the template, its encoder, and the orders of shots."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, takewhile
from typing import Any

from dyvec_tl.tasks.examples import Example

Tokens = tuple[int, ...]
Prompt = tuple[Sequence[Example], Example]
"""Demonstrations, and the example whose input is the query."""

_FIRST_TOKEN = "<|endoftext|>"
_HIDDEN = "\U0010fffd"  # A private-use character, which breaks up a special token's spelling.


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


class Encoder:
    """A template bound to a model's tokenizer and context length."""

    def __init__(self, tokenizer: Any, template: Template, context: int) -> None:
        if tokenizer is None:
            raise ValueError("The model has no tokenizer; load it with one.")
        if template.chat and not tokenizer.chat_template:
            raise ValueError("This model has no chat template; leave the chat option off.")
        self.tokenizer, self.template, self.context = tokenizer, template, context
        added = tokenizer.added_tokens_decoder
        self._special = {token.content: i for i, token in added.items() if token.special}
        first = tokenizer.convert_tokens_to_ids(_FIRST_TOKEN)
        if first is None or tokenizer.convert_ids_to_tokens(first) != _FIRST_TOKEN:
            first = tokenizer.bos_token_id
        self._first: Tokens = () if first is None else (first,)
        self._ends = set(self._special.values()) - {tokenizer.unk_token_id}
        self._ends |= {tokenizer.eos_token_id, first}

    def prompt(self, query: str, demonstrations: Sequence[Example] = (), room: int = 0) -> Tokens:
        """A prompt's tokens. It is refused unless it fits the context with ``room`` to spare."""
        tokens = self._encode(query, demonstrations)
        if len(tokens) + room > self.context:
            needs = f" and {room} more for its answer" if room else ""
            remedy = "fewer or shorter shots" if demonstrations else "a shorter input"
            raise ValueError(
                f"The prompt for {query[:40]!r} has {len(tokens)} tokens{needs}, but the model's "
                f"context holds {self.context}. Use {remedy}."
            )
        return tokens

    def answer(self, query: str, output: str, ended: bool = False) -> Tokens:
        """The tokens of ``output`` as they follow the prompt, and if ``ended`` the next one too."""
        prompt = self._encode(query)
        answered = self._encode(query, answer=self.template.answer(output))
        if answered[: len(prompt)] == prompt:
            tokens = answered[len(prompt) :]
        else:  # The answer fused with the prompt's last token, which generation can't do.
            tokens = self._text(self.template.answer(output))
        if not tokens:
            raise ValueError(f"The answer {output!r} has no tokens in this model's vocabulary.")
        return (*tokens, self._end_token()) if ended else tokens

    def labels(self, query: str, labels: Sequence[str]) -> list[Tokens]:
        """Each label's tokens.

        If one label begins another, the shorter would always score higher, so all get an end.
        """
        tokens = [self.answer(query, label) for label in labels]
        nested = False
        for (name, one), (other_name, other) in combinations(zip(labels, tokens, strict=True), 2):
            if one == other:
                raise ValueError(
                    f"The model's tokenizer reads the labels {name!r} and {other_name!r} as the "
                    "same tokens. Rename one."
                )
            nested |= one[: len(other)] == other[: len(one)]
        return [(*label, self._end_token()) for label in tokens] if nested else tokens

    def opening(self, demonstrations: Sequence[Example]) -> Tokens:
        """A prompt up to the place where its query's input would begin."""
        return shared_start([self._encode(text, demonstrations) for text in "az"])

    def read(self, tokens: Sequence[int], field: str = "output") -> tuple[str, bool]:
        """The output, or the input, in generated tokens, and whether it has reached its end."""
        length = next((i for i, token in enumerate(tokens) if token in self._ends), len(tokens))
        text = self.tokenizer.decode(list(tokens[:length]), clean_up_tokenization_spaces=False)
        ending = "" if self.template.chat else self.template.ending
        if field == "input":
            ending = self.template.question("{input}").split("{input}")[1]
        stop = ending.split("\n")[0].strip()
        answer = text.split("\n")[0].split(stop or "\n")[0]
        return answer.strip(), answer != text or length < len(tokens)

    def _end_token(self) -> int:
        """The token that follows an output in a demonstration."""
        answered = self._encode("a", answer=self.template.answer("b"))
        return self._encode("a", [Example("a", "b")])[len(answered)]

    def _encode(self, query: str, demos: Sequence[Example] = (), answer: str = "") -> Tokens:
        if not self.template.chat:
            return self._first + self._text(self.template.render(query, demos) + answer)
        tokens = self._chat(query, demos, answer)
        opens_itself = tokens[0] in (*self._first, self.tokenizer.bos_token_id)
        return tokens if opens_itself else self._first + tokens

    def _text(self, text: str, special: bool = False) -> Tokens:
        encoded = self.tokenizer(
            text, add_special_tokens=False, split_special_tokens=not special, verbose=False
        )
        return tuple(encoded["input_ids"])

    def _chat(self, query: str, demos: Sequence[Example], answer: str) -> Tokens:
        """Encode a chat, in which the markup's special tokens count and the user's are text."""
        spelling = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True))) or "(?!)"

        def hide(text: str) -> str:
            return re.sub(spelling, lambda found: _HIDDEN.join(found[0]), text)

        turns = [("system", self.template.instruction)] if self.template.instruction else []
        for text, output in demos:
            turns += [("user", self.template.question(text)), ("assistant", output)]
        turns.append(("user", self.template.question(query)))
        messages = [{"role": role, "content": hide(content)} for role, content in turns]
        chat = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        ) + hide(answer)
        if _HIDDEN not in chat:
            return self._text(chat, special=True)
        tokens: Tokens = ()
        for piece in re.split(f"({spelling})", chat):
            is_markup = piece in self._special
            tokens += self._text(piece.replace(_HIDDEN, ""), special=is_markup)
        return tokens


def shared_start(sequences: Sequence[Tokens]) -> Tokens:
    """The tokens that all the sequences begin with."""
    pairs = zip(min(sequences), max(sequences), strict=False)
    return tuple(one for one, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def rotations(shots: Sequence[Example]) -> list[Prompt]:
    """Prompt n asks shot n, after all the other shots in their own order (Eq. 4)."""
    if len(shots) < 2:
        raise ValueError(
            f"Got {len(shots)} shots, but at least 2 are needed: one query, one demonstration."
        )
    return [([*shots[:n], *shots[n + 1 :]], shot) for n, shot in enumerate(shots)]


def shuffle_outputs(examples: Sequence[Example], rng: random.Random) -> list[Example]:
    """The same inputs, with their outputs dealt out at random."""
    outputs = rng.sample([output for _, output in examples], len(examples))
    return [Example(text, output) for (text, _), output in zip(examples, outputs, strict=True)]
