"""A template bound to a tokenizer: prompts and answers as tokens, and tokens as answers."""

from collections.abc import Sequence
from functools import cached_property
from itertools import product
from os.path import commonprefix
from typing import Any

from dyvec_tl.errors import NotApplicableError
from dyvec_tl.prompts.chat import Chat
from dyvec_tl.prompts.template import Template
from dyvec_tl.prompts.tokens import (
    HIDDEN,
    Tokens,
    Vocabulary,
    changed_part,
    nested_pairs,
    opens_with_bos,
    shared_start,
)
from dyvec_tl.tasks.examples import Example, Shots, accepted

MAX_PROMPT_LENGTH = 5_000_000
"""In characters, whatever the model's context."""

_QUICK_LENGTH = 100_000  # Tokenising this much takes no longer than listing a vocabulary.
_MAX_COMPOSED = 4  # Unicode normalisation makes one character out of at most this many.
_END_LENGTH = 100  # The characters of a prompt that stand in for it, if they hold all its ending.
_PROBE = "\U0010fff8"  # A private-use character, which no demonstration begins with.
_LEADS = ("", "\n", _PROBE, "0", "q")  # Characters that seldom merge with what follows them.
_FIRST_TOKEN = "<|endoftext|>"
_ROLES = {"input": "input", "answer": "output"}


class Encoder:
    """A template bound to a model's tokenizer and context length."""

    def __init__(self, tokenizer: Any, template: Template, context: int) -> None:
        if tokenizer is None:
            raise ValueError("The model has no tokenizer; load it with one.")
        self.tokenizer, self.template, self.context = tokenizer, template, context
        self._vocabulary = Vocabulary(tokenizer)
        self._chat = Chat(self._vocabulary, template) if template.chat else None
        first = tokenizer.convert_tokens_to_ids(_FIRST_TOKEN)
        has_first = first is not None and tokenizer.convert_ids_to_tokens(first) == _FIRST_TOKEN
        may_open = template.own_opening and first != tokenizer.bos_token_id
        if not has_first or (may_open and opens_with_bos(tokenizer)):
            first = tokenizer.bos_token_id
        self._first: Tokens = () if first is None else (first,)
        self._ends = set(self._vocabulary.special.values()) - {tokenizer.unk_token_id}
        self._ends |= {tokenizer.eos_token_id, first}
        self._labels_after: dict[tuple[object, ...], list[Tokens]] = {}
        self._label_lists: dict[tuple[Tokens, ...], list[Tokens]] = {}

    def prompt(self, query: str, demonstrations: Sequence[Example] = (), room: int = 0) -> Tokens:
        """A prompt's tokens. It is refused unless it fits the context with ``room`` to spare."""
        tokens = self._prompt_tokens(self._prompt_text(query, demonstrations))
        if len(tokens) + room > self.context:
            needs = f" and {room} more for its answer" if room else ""
            problem = f"{len(tokens)} tokens{needs}, but the model's context holds {self.context}"
            raise _too_long(query, demonstrations, problem)
        return tokens

    def answer(self, query: str, output: str, ended: bool = False) -> Tokens:
        """The tokens of ``output`` as they follow the prompt, with its end if ``ended``."""
        [tokens] = self._answers(self._prompt_text(query), [output])
        _require_tokens(output, tokens)
        return tokens + self._ending[: self._end_length] if ended else tokens

    def labels(self, query: str, labels: Sequence[str]) -> list[Tokens]:
        """Each label's tokens. Queries with the same result get the same list, so don't edit it.

        If one label begins another, the shorter would always score higher, so all get an end.
        """
        text = self._prompt_text(query)
        boundary = self._boundary(text)
        key = (boundary, *labels)
        if key not in self._labels_after:
            if self._boundary(text[-_END_LENGTH:]) == boundary:
                text = text[-_END_LENGTH:]
            tokens = self._told_apart(labels, self._answers(text, labels))
            self._labels_after[key] = self._label_lists.setdefault(tuple(tokens), tokens)
        return self._labels_after[key]

    def opening(self, demonstrations: Sequence[Example]) -> Tokens:
        """A prompt up to the place where its query's input would begin."""
        texts = [self._prompt_text(query, demonstrations) for query in "az"]
        return shared_start(self._encode(texts))

    def shown(self, demonstrations: Sequence[Example]) -> tuple[int, Tokens]:
        """Where the demonstrations begin, and a prompt's tokens up to the end of their separator.

        The first token, an instruction and a chat's system message come before the demonstrations.
        """
        query = self._chat.last_turn(_PROBE) if self._chat else self.template.question(_PROBE)
        whole = self._prompt_text(_PROBE, demonstrations)
        opening = commonprefix([self._prompt_text(_PROBE).removesuffix(query), whole])
        # A space may join a letter and not a digit, and then it counts as the query's for both.
        prompts = [self._prompt_tokens(self._prompt_text(text, demonstrations)) for text in "a7"]

        def length(text: str) -> int:
            # Blank lines may be one token at the end of a text, and several before a word.
            ways = self._encode([text])[0], shared_start(self._encode([text + "a", text + "z"]))
            return max(len(shared_start([*(prompt[:-1] for prompt in prompts), w])) for w in ways)

        return length(opening), prompts[0][: length(whole.removesuffix(query))]

    def roles(self, demonstrations: Sequence[Example]) -> list[tuple[str, int | None]]:
        """For each of ``shown``'s tokens, its role, and whose input or answer it is part of.

        A token is part of a text if it changes when that text does. The opening counts as format.
        """
        prompt = self.prompt("a", demonstrations)
        roles: list[tuple[str, int | None]] = [("format", None)] * len(prompt)
        for n, (role, field) in product(range(len(demonstrations)), _ROLES.items()):
            versions = [prompt]
            for text in "az":
                changed = [*demonstrations]
                changed[n] = Example(*changed[n])._replace(**{field: text})
                versions.append(self._prompt_tokens(self._prompt_text("a", changed)))
            for index in changed_part(versions):
                roles[index] = role, n
        return roles[: len(self.shown(demonstrations)[1])]

    def read(self, tokens: Sequence[int], field: str = "output") -> tuple[str, bool]:
        """The output, or the input, in generated tokens, and whether it has reached its end."""
        length = next((i for i, token in enumerate(tokens) if token in self._ends), len(tokens))
        text = self._vocabulary.decode(tokens[:length])
        stop = self._input_stop if field == "input" else self._output_stop
        line = text if self.template.multiline and field == "output" else text.split("\n")[0]
        answer = line.split(stop)[0] if stop else line
        return answer.strip(), answer != text or length < len(tokens)

    def unreachable(self, query: str, output: str) -> str | None:
        """Why decoding and then ``read`` could never give this open answer, or ``None``.

        The reason is a clause, such as "it holds a newline, where an answer ends".
        """
        wanted = output.strip()
        if "\n" in wanted and not self.template.multiline:
            return "it holds a newline, where an answer ends unless the template is multiline"
        if self._output_stop and self._output_stop in wanted:
            return f"it holds {self._output_stop!r}, where the template ends an answer"
        [tokens] = self._answers(self._prompt_text(query), [wanted])
        found, _ = self.read(tokens)
        return None if found == wanted else f"the model's tokenizer turns it into {found[:40]!r}"

    def _prompt_text(self, query: str, demonstrations: Sequence[Example] = ()) -> str:
        self._check_length(query, demonstrations)
        if self._chat:
            return self._chat.prompt(query, demonstrations)
        return self.template.render(query, demonstrations)

    def _check_length(self, query: str, demonstrations: Sequence[Example]) -> None:
        """Refuse, without tokenising it, a text that even the longest tokens couldn't fit."""
        length = len(self.template.render(query, demonstrations))
        if length <= _QUICK_LENGTH:
            return
        if length > MAX_PROMPT_LENGTH:
            problem = (
                f"{length:,} characters, but the limit is {MAX_PROMPT_LENGTH:,}, and the model's "
                f"context holds {self.context} tokens"
            )
            raise _too_long(query, demonstrations, problem)
        if length > self.context * self._vocabulary.longest_token * _MAX_COMPOSED:
            problem = f"{length:,} characters, but the model's context holds {self.context} tokens"
            raise _too_long(query, demonstrations, problem)

    def _prompt_tokens(self, text: str) -> Tokens:
        if self._chat and not self._chat.space and text[-1:].isspace():
            # Blank lines may be one token at the end of a text, and several before a word.
            [followed] = self._encode([text + "a"])
            if self._vocabulary.decode(followed[-1:]) == "a":
                return followed[:-1]
        return self._encode([text])[0]

    def _encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Texts that begin a sequence, each with exactly one first token."""
        if not self._chat:
            return [self._first + tokens for tokens in self._vocabulary.plain(texts)]
        openers = self._first, (self.tokenizer.bos_token_id,)
        chats = self._vocabulary.marked_up(texts)
        if self.template.own_opening and self._chat.has_own_opening:
            return chats
        return [tokens if tokens[:1] in openers else self._first + tokens for tokens in chats]

    def _answer_text(self, output: str) -> str:
        return self._chat.answer(output) if self._chat else self.template.answer(output)

    def _answers(self, text: str, outputs: Sequence[str]) -> list[Tokens]:
        """Each output's tokens as they follow the prompt ``text``."""
        prompt = self._prompt_tokens(text)
        written = list(map(self._answer_text, outputs))
        wholes = self._encode([text + answer for answer in written])
        pairs = zip(written, wholes, strict=True)
        return [self._continuation(prompt, answer, whole) for answer, whole in pairs]

    def _continuation(self, start: Tokens, text: str, whole: Tokens) -> Tokens:
        """The tokens that spell ``text`` after ``start``. ``whole`` is the two encoded together.

        Generation can't merge a token with the one before it, so a text that would merge is encoded
        apart. Some tokenizers put a space before a text that stands alone, so it is also tried
        after other characters, until it decodes to what was written.
        """
        if whole[: len(start)] == start:
            return whole[len(start) :]
        decode = self._vocabulary.decode
        encode = self._vocabulary.marked_up if self._chat else self._vocabulary.plain
        spellings = decode(whole), decode(start) + text.replace(HIDDEN, "")
        encoded = (encode([lead, lead + text]) for lead in _LEADS)
        ways = [both[len(lead) :] for lead, both in encoded if both[: len(lead)] == lead]
        # A tokenizer that can't decode exactly gets the first way that follows another character.
        return next((way for way in ways if decode(start + way) in spellings), ways[:2][-1])

    def _boundary(self, text: str) -> tuple[object, ...]:
        """All of a prompt that the tokens after it depend on.

        A tokenizer first cuts text into words, by rules that start afresh after a space or an added
        token. Within a word, BPE's next token depends only on the one before it.
        """
        tokens = self._prompt_tokens(text)
        ending = _last_word(text)
        added = self._vocabulary.added
        if self._chat:
            markup = next((added[token] for token in reversed(tokens) if token in added), None)
            if markup and markup in ending:
                ending = ending[ending.rindex(markup) :]
        return ending, tokens[-1:], HIDDEN in text

    def _told_apart(self, labels: Sequence[str], tokens: list[Tokens]) -> list[Tokens]:
        """The labels' tokens, with as much of the ending as leaves none the start of another."""
        for label, own in zip(labels, tokens, strict=True):
            _require_tokens(label, own)
        ended, length = tokens, 0
        while nested := nested_pairs(ended):
            for a, b in nested:
                if tokens[a] == tokens[b]:
                    raise ValueError(
                        f"The model's tokenizer reads the labels {labels[a]!r} and {labels[b]!r} "
                        "as the same tokens. Rename one."
                    )
            length += 1
            if length > len(self._ending):
                short, long = (labels[n] for n in nested[0])
                raise ValueError(
                    f"The label {long!r} begins with {short!r} and the template's ending, so they "
                    "can't be told apart. Rename one."
                )
            ended = [own + self._ending[:length] for own in tokens]
        return ended

    @cached_property
    def _ending(self) -> Tokens:
        """The tokens that follow an output: in a demonstration, or at the end of a chat."""
        answered = self._prompt_text("a") + self._answer_text("b")
        if self._chat:
            following = self._chat.after_answer
        else:
            following = self.template.ending + self.template.question("a")
        start, whole = self._encode([answered, answered + following])
        if ending := self._continuation(start, following, whole):
            return ending
        if self.tokenizer.eos_token_id is None:
            raise ValueError(
                "Neither the template nor the tokenizer marks where an answer ends. Use a template "
                "with a separator, and leave the chat option off."
            )
        return (self.tokenizer.eos_token_id,)

    @cached_property
    def _end_length(self) -> int:
        """How many of the ending's tokens it takes to end an answer of several lines."""
        lengths = range(1, len(self._ending) + 1) if self.template.multiline else ()
        return next((n for n in lengths if self.read(self._ending[:n])[1]), 1)

    @cached_property
    def _output_stop(self) -> str:
        """The text that ends an output, besides a special token or a one-line answer's newline."""
        ending = self.template.ending
        if self._chat:
            ending = self._vocabulary.split(self._chat.after_answer)[0]
        return ending if self.template.multiline else _first_line(ending)

    @cached_property
    def _input_stop(self) -> str:
        own = _first_line(self.template.question("{input}").split("{input}")[1])
        if self._chat and not own:
            return _first_line(self._vocabulary.split(self._chat.after_input)[0])
        return own


def _first_line(text: str) -> str:
    return text.split("\n")[0].strip()


def _last_word(text: str) -> str:
    """The text from its last run of spaces or newlines, or from just before a run that ends it."""
    word_start = max(text.rfind(" "), text.rfind("\n")) + 1
    run_start = len(text[:word_start].rstrip(" \n"))
    return text[max(run_start - 1, 0) :] if word_start == len(text) else text[run_start:]


def _require_tokens(output: str, tokens: Tokens) -> None:
    if not tokens:
        raise ValueError(f"The answer {output!r} has no tokens in this model's vocabulary.")


def _too_long(query: str, demonstrations: Sequence[Example], problem: str) -> NotApplicableError:
    remedy = (
        "fewer or shorter shots, or fit's shots_per_prompt" if demonstrations else "a shorter input"
    )
    return NotApplicableError(f"The prompt for {query[:40]!r} has {problem}. Use {remedy}.")


def check_reachable(encoder: Encoder, rows: Shots, what: str) -> None:
    """A vector would learn to give such an answer, and then be cut off before its end."""
    if rows.labels is not None:
        return
    reasons = [
        [encoder.unreachable(text, one) for one in accepted(output)] for text, output in rows
    ]
    if found := [(row, own[0]) for row, own in zip(rows, reasons, strict=True) if all(own)]:
        row, reason = found[0]
        raise ValueError(
            f"{len(found)} of {len(rows)} {what} have an answer that can never be scored right, "
            f"such as {row.output[:40]!r}: {reason}. Change the template, or those answers."
        )
