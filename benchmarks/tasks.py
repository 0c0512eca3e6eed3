"""The named tasks that the benchmarks run on."""

from dataclasses import replace

import dyvec_tl as dv

CLASSES = ("nhsd", "sarcasm", "sst2", "ade", "ag_news", "trec6")
WORDS = (
    *("antonym", "capitalize", "country-capital", "english-french", "present-past"),
    "singular-plural",
)
GROUPS = {"classes": CLASSES, "words": WORDS}
_MORE_WORDS = (
    *("synonym", "english-german", "person-instrument", "park-country", "product-company"),
    *("lowercase_first_letter", "capitalize_last_letter", "country-currency", "next_item"),
    *("choose_first_of_3", "choose_last_of_3", "fruit_v_animal_3", "verb_v_adjective_3"),
)


def load(name: str) -> dv.Task:
    """A word task always has open answers, and ``NAME:renamed`` has unrelated labels."""
    if name.endswith(":renamed"):
        return replace(load(name.removesuffix(":renamed")).renamed(), name=name)
    return dv.load_task(name, classification=False if name in WORDS + _MORE_WORDS else None)
