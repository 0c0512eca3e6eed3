import itertools
import subprocess
import sys
from functools import cache

import pytest
import tiny
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import (
    ByteLevelBPETokenizer,
    Regex,
    SentencePieceBPETokenizer,
    Tokenizer,
    models,
    pre_tokenizers,
    trainers,
)

import dyvec_tl as dv
from dyvec_tl import rotations
from dyvec_tl.prompts import Encoder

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


def test_prompts_and_tasks_need_no_torch():
    code = "import sys, dyvec_tl.prompts, dyvec_tl.tasks.loading; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


CORPUS = ["Q: hot\nA: cold\n\nit's good, good enough 1234 [/INST] cold\n\n", "hotcold a:b  a.\n\n"]


@cache
def _trained(kind):
    special = ["<s>", "</s>"]
    if kind in ("bytes", "words"):
        made = ByteLevelBPETokenizer()
        size = 258 if kind == "bytes" else 400
        made.train_from_iterator(CORPUS, size, 1, False, special)
        return made.to_str()
    made = Tokenizer(models.BPE(unk_token="<unk>"))
    made.pre_tokenizer = {
        "unsplit": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
        "digits": pre_tokenizers.Split(Regex(r"\d{1,3}| ?[a-z]+|[^\sa-z\d]+\n*|\s+"), "isolated"),
    }[kind]
    trainer = trainers.BpeTrainer(
        vocab_size=60, special_tokens=[*special, "<unk>"], show_progress=False
    )
    made.train_from_iterator(CORPUS, trainer)
    return made.to_str()


def trained(kind, chat=None):
    """Single bytes; byte-level words; tokens that span spaces; or digits in threes."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained(kind)),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=chat,
    )


def turns(user, assistant, asking="", system="{{ m.content }}|"):
    return (
        "<s>{% for m in messages %}{% if m.role == 'system' %}"
        + system
        + "{% elif m.role == 'user' %}"
        + user.replace("TEXT", "{{ m.content }}")
        + "{% else %}"
        + assistant.replace("TEXT", "{{ m.content | trim }}")
        + "{% endif %}{% endfor %}{% if add_generation_prompt %}"
        + asking
        + "{% endif %}"
    )


CHATS = {
    "llama-2": turns("[INST] TEXT [/INST]", " TEXT </s>"),
    "deepseek": turns("User: TEXT\n\n", "Assistant: TEXT</s>", "Assistant:"),
    "open thought": turns("U:TEXT;", "B:<think></think>TEXT[end]", "B:<think>"),
    "thought only when asked": turns("U:TEXT;", "B>TEXT</s>", "B><think>\n"),
    "thought in the last turn": turns(
        "U:TEXT;", "B>{% if loop.last %}<think></think>\n\n{% endif %}TEXT</s>", "B>"
    ),
}


def chatting(chat, kind="words", **template):
    return Encoder(trained(kind, chat), dv.Template("{input}{output}", chat=True, **template), 999)


@pytest.mark.parametrize("kind", ["words", "bytes"])
@pytest.mark.parametrize("name", CHATS)
def test_an_answer_has_the_tokens_and_place_of_a_real_one(name, kind):
    made = chatting(CHATS[name], kind, instruction="Flip.")
    said = zip(
        ["system", "user", "assistant", "user", "assistant"],
        ["Flip.", "up", "down", "hot", "cold"],
        strict=True,
    )
    messages = [{"role": role, "content": text} for role, text in said]
    real = tuple(made.tokenizer.apply_chat_template(messages, return_dict=False))
    prompt = made.prompt("hot", [dv.Example("up", "down")])
    answer = made.answer("hot", "cold", ended=True)
    assert prompt + answer == real[: len(prompt) + len(answer)]
    spaced = kind == "words" and name in ("llama-2", "deepseek")
    assert made.tokenizer.decode(answer[:-1]) == (" cold" if spaced else "cold")
    assert made.read(real[len(prompt) :] + answer) == ("cold", True)


def test_a_sampled_input_ends_with_the_users_turn():
    made = chatting(CHATS["llama-2"])
    assert made.read(made.tokenizer.encode("hot [/INST] cold"), "input") == ("hot", True)


def test_a_space_is_no_end_for_a_label_that_goes_on_with_one():
    made = chatting(CHATS["llama-2"], "bytes")
    tokens = made.labels("x", ["good", "good enough"])
    assert made.tokenizer.batch_decode(tokens) == ["good </s>", "good enough </s>"]


def test_an_instruction_that_only_an_unanswered_turn_holds_is_kept():
    user = "[INST] {% if loop.last and not loop.first %}{{ messages[0].content }} {% endif %}"
    made = chatting(turns(user + "TEXT[/INST]", " TEXT</s>", system=""), instruction="Flip.")
    text = made.tokenizer.decode(made.prompt("hot") + made.answer("hot", "cold", ended=True))
    assert text == "<s>[INST] Flip. hot[/INST] cold</s>"


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        (turns("TEXT", "TEXT", system="{{ raise_exception('no\nway') }}"), "instruction.*no way"),
        (turns("TEXT", "TEXT", system=""), "instruction would be lost"),
        (turns("TEXT", "{{ 1 / 0 }}"), r"failed \(ZeroDivisionError"),
        ("{% for", r"failed \(TemplateSyntaxError"),
        (turns("TEXT", ""), "drops the assistant's answer"),
        (turns("TEXT", "{% if loop.last %}TEXT{% endif %}"), "drops earlier turns"),
    ],
)
def test_a_chat_template_that_cant_serve_gets_one_line(chat, message):
    with pytest.raises(ValueError, match=message) as caught:
        chatting(chat, instruction="Flip.").prompt("x", SHOTS)
    assert "\n" not in str(caught.value)


@pytest.fixture
def calls(monkeypatch):
    """The texts of each call to a tokenizer."""
    seen, kind = [], type(tiny.tokenizer())
    call = kind.__call__

    def record(self, texts, **options):
        seen.append(texts)
        return call(self, texts, **options)

    monkeypatch.setattr(kind, "__call__", record)
    return seen


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize(("context", "words"), [(256, 40_000), (10**7, 4_000_000)])
def test_a_huge_text_is_refused_without_tokenising_it(calls, chat, context, words):
    made, huge = encoder(context, chat=chat), "word " * words
    for call in (
        lambda: made.prompt(huge),
        lambda: made.prompt("x", [dv.Example("y", huge)]),
        lambda: made.labels(huge, tiny.LABELS),
        lambda: made.answer(huge, "y"),
    ):
        with pytest.raises(ValueError, match="characters, but"):
            call()
    assert not calls


def test_a_long_text_of_long_tokens_still_fits():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["=" * 1000])
    made = Encoder(tokenizer, dv.Template("{input}{output}"), 201)
    assert len(made.prompt("=" * 200_000)) == 201


def test_unreachable_answers():
    dotted = encoder(format="{input} is {output}.")
    assert "'.'" in dotted.unreachable("x", "St. Paul")
    assert "newline" in dotted.unreachable("x", "two\nlines")
    assert "'[end]'" in chatting(CHATS["open thought"]).unreachable("x", "the [end] of it")
    assert "tokenizer" in Encoder(trained("digits"), dv.Template(), 99).unreachable("hot", "好")
    for output in ("St. Paul", " 好 ", "<|end|>", "a , b"):
        assert encoder().unreachable("x", output) is None
        assert encoder(chat=True).unreachable("x", output) is None


@pytest.mark.parametrize("kind", ["words", "unsplit", "digits"])
@pytest.mark.parametrize(
    "format", ["{input}{output}", "{input} {output}", "{input}\n{output}", "{input}\nA: {output}"]
)
@pytest.mark.parametrize("chat", [None, turns("TEXT", "TEXT</s>"), turns("TEXT<s>", " TEXT</s>")])
def test_labels_are_the_same_as_one_by_one(kind, format, chat):
    made = Encoder(trained(kind, chat), dv.Template(format, chat=bool(chat)), 999)
    labels = ["cold", "s good", "34", ":b", "ood enough"]
    pieces = ["hot", " ", "\n", "it'", "12", "a.", "g", "</s>", "good enough 1" * 9]
    for parts in itertools.product(pieces, pieces, ["", "1", "a"]):
        query = "".join(parts)
        assert made.labels(query, labels) == [made.answer(query, label) for label in labels]


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("format", ["Q: {input}\nA: {output}", "{input} {output}"])
def test_many_labels_cost_few_calls_and_share_a_list(calls, format, chat):
    made, labels = encoder(format=format, chat=chat), [f"kind {n:03}" for n in range(200)]
    first = made.labels("row", labels)
    for n in range(10):
        calls.clear()
        assert made.labels(f"row {n}", labels) is first
        assert len(calls) <= (1 if chat or "A:" in format else 5)
    assert made.labels("row", labels[::-1]) == first[::-1]


def merging_tokenizers():
    """Llama 2's kind, which puts a space before a text that stands alone, and BERT's kind."""
    merges = [("e", "d"), ("▁", "ed"), ("k", "ed"), ("b", ";")]
    pieces = ["<unk>", "<s>", "</s>", *"▁\n;abdeklwz", *map("".join, merges)]
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    yield transformers.LlamaTokenizer(vocab=vocabulary, merges=merges), "ed"
    pieces = ["[UNK]", "[CLS]", "[SEP]", "a", "b", "q", "walk", "walked", "ed", "##ed"]
    yield transformers.BertTokenizer(vocab={piece: n for n, piece in enumerate(pieces)}), "##ed"


def test_an_answer_that_merges_with_its_prompt_gains_no_space():
    for tokenizer, piece in merging_tokenizers():
        made = Encoder(tokenizer, dv.Template("{input}{output}"), 99)
        wanted = (tokenizer.convert_tokens_to_ids(piece),)
        assert made.answer("walk", "ed") == made.labels("walk", ["ed"])[0] == wanted


def test_an_ending_that_merges_with_an_answer_gains_no_space():
    tokenizer, _ = next(merging_tokenizers())
    made = Encoder(tokenizer, dv.Template("{input} {output}", ";"), 99)
    assert tokenizer.convert_ids_to_tokens(made.answer("walk", "ed", ended=True)) == ["▁ed", ";"]


def test_a_template_given_as_a_string_is_a_clear_error(model):
    with pytest.raises(ValueError, match=r"must be a Template.*dv\.Template"):
        dv.extract_latents(model, tiny.WORDS, template="{input} -> {output}")
