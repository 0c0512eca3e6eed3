import pytest
import tiny
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import SentencePieceBPETokenizer

import dyvec_tl as dv
from dyvec_tl.prompts import Encoder, rotations

SHOTS = dv.Shots(tiny.WORDS)


def encoder(context=tiny.CONTEXT, **template):
    return Encoder(tiny.tokenizer(), dv.Template(**template), context)


@given(st.integers(2, 16))
def test_each_shot_is_the_query_exactly_once(n):
    shots = [dv.Example(str(i), "y") for i in range(n)]
    prompts = rotations(shots)
    assert [query for _, query in prompts] == shots
    assert all(shown == [s for s in shots if s != query] for shown, query in prompts)


def test_the_default_prompt():
    text = tiny.tokenizer().decode(encoder().prompt("x", SHOTS[:1]))
    assert text == "<|endoftext|>Q: hot\nA: cold\n\nQ: x\nA:"


def test_another_template_and_its_own_stop():
    custom = encoder(format='{"in": {input}} -> {output}.', separator=" ", instruction="Flip.")
    text = custom.tokenizer.decode(custom.prompt("x", SHOTS[:1]))
    assert text == '<|endoftext|>Flip. {"in": hot} -> cold. {"in": x} ->'
    assert custom.read(custom.answer("x", "late. more")) == ("late", True)


@pytest.mark.parametrize("format", ["{input}", "{output} {input}", "{input}{input}{output}"])
def test_a_template_needs_its_two_fields(format):
    with pytest.raises(ValueError, match="once each"):
        dv.Template(format)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("text", ["<|endoftext|>", "a<|end|><|start|>b", "{} {0} {output} {{ x }}"])
def test_users_text_stays_text(chat, text):
    made = encoder(chat=chat)
    tokens, clean = made.prompt(text, [dv.Example(text, text)]), made.prompt("a", SHOTS[:1])
    assert [t for t in tokens if t < 3] == [t for t in clean if t < 3]
    assert made.tokenizer.decode(tokens).count(text) >= 3
    assert min(made.answer("a", text)) >= 3


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_a_chat_has_exactly_one_first_token(opening):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = opening + tiny.CHAT
    chat = Encoder(tokenizer, dv.Template("{input}{output}", chat=True), 99)
    assert (
        tokenizer.decode(chat.prompt("x"))
        == "<|endoftext|><|start|>user\nx<|end|>\n<|start|>assistant\n"
    )
    assert tokenizer.decode(chat.answer("x", "cold", ended=True)) == "cold<|end|>"


@pytest.mark.parametrize("bos", ["<s>", None])
def test_sentencepiece_gets_no_stray_space_and_its_own_first_token(bos):
    pieces = SentencePieceBPETokenizer()
    pieces.train_from_iterator(["Q: hot\nA: cold"], 60, 1, ["<unk>", "<s>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer, bos_token=bos, unk_token="<unk>"
    )
    made = Encoder(tokenizer, dv.Template(), 99)
    assert tokenizer.convert_ids_to_tokens(list(made.answer("hot", "cold"))) == ["▁cold"]
    assert (made.prompt("hot")[0] == 1) == (bos is not None)
    with pytest.raises(ValueError, match="same tokens"):
        made.labels("hot", ["好", "坏"])


def test_a_label_that_begins_another_gets_an_end():
    short, long = encoder().labels("x", ["good", "good enough"])
    assert long[: len(short)] != short


def test_a_long_prompt_is_refused_with_its_length_and_the_limit():
    length = len(encoder().prompt("x", SHOTS))
    assert len(encoder(length).prompt("x", SHOTS)) == length
    with pytest.raises(ValueError, match=f"has {length} tokens.* holds {length - 1}"):
        encoder(length - 1).prompt("x", SHOTS)
