"""A tokenizer that keeps users' text as text, and sequences of its tokens."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, pairwise
from os.path import commonprefix
from typing import Any
from weakref import WeakKeyDictionary

Tokens = tuple[int, ...]

HIDDEN = "\U0010fffd"
"""A private-use character, which breaks up a special token's spelling."""

_SPACE_MARKS = (" ", "Ġ", "▁")  # How plain, byte-level and SentencePiece vocabularies spell it.
_saved: WeakKeyDictionary[Any, tuple[object, Any]] = WeakKeyDictionary()


class Vocabulary:
    """What an encoder needs of a Hugging Face tokenizer. Many texts go to it in one call."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.added = {i: token.content for i, token in added.items()}
        self.special = {token.content: i for i, token in added.items() if token.special}
        longest_first = sorted(self.special, key=len, reverse=True)
        self._spelling = f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})"

    def plain(self, texts: Sequence[str]) -> list[Tokens]:
        """Each text's tokens, in which a special token's spelling is text."""
        return self._tokenize(texts, special=False)

    def marked_up(self, texts: Sequence[str]) -> list[Tokens]:
        """Each text's tokens, in which special tokens count unless ``hide`` broke them up."""
        whole = [text for text in texts if HIDDEN not in text]
        found = dict(zip(whole, self._tokenize(whole, special=True), strict=True))
        cut = {text: self.split(text) for text in texts if HIDDEN in text}
        pieces = list({piece for parts in cut.values() for piece in parts})
        restored = self.plain([piece.replace(HIDDEN, "") for piece in pieces])
        known = dict(zip(pieces, restored, strict=True))
        known |= {piece: (self.special[piece],) for piece in pieces if piece in self.special}
        for text, parts in cut.items():
            found[text] = tuple(chain.from_iterable(known[piece] for piece in parts))
        return [found[text] for text in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def hide(self, text: str) -> str:
        """A user's text, made safe to put among markup."""
        return re.sub(self._spelling, lambda found: HIDDEN.join(found[0]), text)

    def split(self, text: str) -> list[str]:
        """The special tokens' spellings, and the text around them, in order."""
        return re.split(self._spelling, text)

    @cached_property
    def longest_token(self) -> int:
        """No token stands for more characters than it is spelled with."""
        return max(map(len, self.tokenizer.get_vocab()))

    @cached_property
    def joins_spaces(self) -> bool:
        """Whether a space can be one token with what follows it."""
        spellings = map(self.tokenizer.convert_ids_to_tokens, range(len(self.tokenizer)))
        return any(token and token[1:] and token.startswith(_SPACE_MARKS) for token in spellings)

    def _tokenize(self, texts: Sequence[str], special: bool) -> list[Tokens]:
        if not texts:
            return []
        encoded = self.tokenizer(
            list(texts), add_special_tokens=False, split_special_tokens=not special, verbose=False
        )
        return list(map(tuple, encoded["input_ids"]))


def opens_with_bos(tokenizer: Any) -> bool:
    """Whether the tokenizer, as it was published, begins each text with its BOS token.

    TransformerLens makes every tokenizer do so, which is why the saved one is asked.
    """
    if tokenizer("a")["input_ids"][:1] != [tokenizer.bos_token_id]:
        return False
    try:
        saved = saved_tokenizer(tokenizer, tokenizer.name_or_path)
    except ValueError:
        return True
    is_changed = saved.bos_token != tokenizer.bos_token
    return is_changed or saved("a")["input_ids"][:1] == [saved.bos_token_id]


def saved_tokenizer(owner: Any, name: str, revision: str | None = None, size: int = 0) -> Any:
    """The tokenizer that is saved under ``name``, which is read once for each ``owner``.

    A folder may be written again. A model that is loaded afterwards then gets the new tokenizer,
    and an earlier model keeps its own until the ``size`` of its vocabulary changes.
    """
    known, tokenizer = _saved.get(owner, (None, None))
    if known != (name, size):
        _saved[owner] = (name, size), (tokenizer := load_tokenizer(name, revision))
    return tokenizer


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    from transformers import AutoTokenizer

    missing = f"No tokenizer is found for the model {name!r}; pass tokenizer=."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
    except (OSError, ValueError) as error:
        raise ValueError(missing) from error
    # For a folder with no tokenizer's files, transformers makes one with no vocabulary.
    if not tokenizer("a b", add_special_tokens=False)["input_ids"] or len(tokenizer) < 16:
        raise ValueError(missing)
    return tokenizer


def shared_start(sequences: Sequence[Tokens]) -> Tokens:
    """The tokens that all the sequences begin with."""
    return tuple(commonprefix(sequences))


def changed_part(versions: Sequence[Tokens]) -> range:
    """The places in the first version between the start and the end that all of them share."""
    start = len(shared_start(versions))
    end = shared_start([tokens[start:][::-1] for tokens in versions])
    return range(start, len(versions[0]) - len(end))


def nested_pairs(sequences: Sequence[Tokens]) -> list[tuple[int, int]]:
    """Places of a sequence and of one that begins with it. Empty only if there is no such pair.

    In sorted order, a sequence that begins any other begins the next one.
    """
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    return [(a, b) for a, b in pairwise(order) if sequences[b][: len(sequences[a])] == sequences[a]]
