"""The usual names of columns and of splits, as ``plain_name`` spells them."""

import re
import unicodedata
from collections.abc import Iterable

INPUTS = ("input", "text", "sentence", "question")
OUTPUTS = ("label", "answer", "output", "target")
CHATS = ("messages", "conversations")
OTHER_INPUTS = ("prompt", "instruction", "query", "questionstem", "ctx", *CHATS)
OTHER_OUTPUTS = ("correctanswer", "bestanswer", "answers", "answerstext", "response", "completion")
RIGHT_OPTIONS = ("answerkey", "answerindex", "answeridx", "correct", "gold", "cop")
SCORED_OPTIONS = ("targetscores", "mc1targets")
NEGATIVES = {
    "answermatchingbehavior": "answernotmatchingbehavior",
    "chosen": "rejected",
    "positive": "negative",
}
"""Each column of positive completions, with the column of its negative ones."""

KNOWN = {*INPUTS, *OUTPUTS, *OTHER_INPUTS, *OTHER_OUTPUTS, *RIGHT_OPTIONS, *SCORED_OPTIONS}
KNOWN |= {*NEGATIVES, *NEGATIVES.values(), "choices", "options"}

ID = re.compile(
    r"|(?!.*(answer|correct|gold|label))(.* )?((u?u|gu|q|row|example|item)?id|idx|index)"
    r"|ind|key|no|row|split|unnamed|index level"
)
RECORD = re.compile(
    r"(date|time|timestamp|created|updated|at|source|src|url|link|file|filename|path|license"
    r"|annotator|annotation|coder|rater|worker|author|user|username|reviewer|by|meta|metadata|info"
    r"|score|rating|confidence|weight|count|length|label|answer|targets|token|parse|messages"
    r"|note|comment|remark|explanation|exp|rationale|reasoning|solution)s?"
)
"""The last word in the name of a column that is about a row, and is no part of its input."""

TAG = re.compile(
    r"(tag|categor(y|ie)|topic|subject|concept|type|genre|domain|lang(uage)?|name|country|city)s?"
)
PASSAGES = ("passage", "context", "paragraph", "article", "premise", "hypothesis")
INPUT_PART = re.compile(
    r"([a-e]|instruction|prompt|system|title|history|background|evidence|choice|option|ending"
    rf"|target|aspect|entity|{'|'.join(INPUTS + PASSAGES)})(s|\d+|[a-e]|pair)?"
)
VERDICT = re.compile(r"stance|sentiment|polarity|label|class|verdict|judge?ment|correct")
ANSWER_LISTS = ("answers", "aliases", "labels", "references", "targets")

TRAINING = ("train", "training")
HELD_OUT = (
    *("test", "validation", "dev", "testing", "valid", "val", "development", "devel"),
    *("eval", "evaluation", "heldout", "holdout"),
)
_SPLITS = [split + end for end in ("", "set", "data", "split") for split in TRAINING + HELD_OUT]


def plain_name(name: object) -> str:
    """A name without its case, spacing or punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", str(name)).casefold())


def words_in(name: str) -> list[str]:
    """The words of a name such as ``tweetID`` or ``answer_2``, without any digits."""
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def is_split(name: object) -> bool:
    return plain_name(name) in _SPLITS


def in_order(names: Iterable[str]) -> list[str]:
    """The training part's name, then the held-out parts', best first. Empty without the former."""
    ranked = sorted(filter(is_split, names), key=lambda name: _SPLITS.index(plain_name(name)))
    training = [name for name in ranked if plain_name(name).startswith(TRAINING)]
    return training[:1] + [name for name in ranked if name not in training] if training else []
