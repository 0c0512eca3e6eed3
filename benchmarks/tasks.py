"""Which named tasks the shipped maps are learned on, and which are set aside to test them."""

from dataclasses import replace

import dyvec_tl as dv

SEEN_WORDS = (
    *("antonym", "capitalize", "country-capital", "present-past", "synonym", "english-german"),
    *("person-instrument", "park-country", "product-company", "lowercase_first_letter"),
    *("country-currency", "next_item"),
)
UNSEEN_WORDS = (
    *("english-french", "singular-plural", "capitalize_last_letter", "choose_first_of_3"),
    *("choose_last_of_3", "fruit_v_animal_3", "verb_v_adjective_3"),
)
SEEN_CLASSES = ("nhsd", "sarcasm", "ade", "ag_news")
UNSEEN_CLASSES = ("sst2", "trec6", "sst2:renamed", "trec6:renamed")
GROUPS = {"seen": SEEN_WORDS + SEEN_CLASSES, "unseen": UNSEEN_WORDS + UNSEEN_CLASSES}
GROUPS |= {"seen-words": SEEN_WORDS, "unseen-words": UNSEEN_WORDS}
HELD_OUT = 24
"""No map of reading heads is learned on this many of each task's last training rows."""


def load(name: str) -> dv.Task:
    """A word task always has open answers, and ``NAME:renamed`` has unrelated labels."""
    if name.endswith(":renamed"):
        return replace(load(name.removesuffix(":renamed")).renamed(), name=name)
    return dv.load_task(name, classification=False if name in SEEN_WORDS + UNSEEN_WORDS else None)
