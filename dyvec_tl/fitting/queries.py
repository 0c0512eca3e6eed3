"""More queries from no more data: the model continues the shots with examples of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dyvec_tl.answering import Prompted, batches
from dyvec_tl.models import Lens
from dyvec_tl.prompts import Encoder
from dyvec_tl.runners import Node, Runners
from dyvec_tl.tasks.examples import Example, Shots
from dyvec_tl.tasks.task import input_key

_DRAWS_PER_QUERY = 1.5  # Some draws repeat, or never end.


@torch.no_grad()
def sample_examples(
    lens: Lens, encoder: Encoder, shots: Shots, n: int, generator: torch.Generator
) -> list[Example]:
    """Up to ``n`` new inputs, sampled after the shots, each with the answer that ICL gives it."""
    opening = encoder.opening(shots)
    longest = max(len(encoder.prompt(shot.input)) for shot in shots)
    input_limit = longest - len(encoder.prompt("")) + 3
    answer_limit = max(len(encoder.answer(*shot)) for shot in shots) + 2
    if len(opening) + longest + 3 + answer_limit > encoder.context:
        return []

    def finished(_: int, tokens: Sequence[int]) -> bool:
        return len(tokens) >= input_limit or encoder.read(tokens, "input")[1]

    def choose(logits: Tensor) -> Tensor:
        return torch.multinomial(logits.float().softmax(-1).cpu(), 1, generator=generator)[:, 0]

    prompts = [opening] * round(n * _DRAWS_PER_QUERY)
    runners, known = Runners(lens, prompts, input_limit), {input_key(s.input) for s in shots}
    inputs: dict[str, str] = {}
    for batch in batches(lens, prompts, len(opening) - 1, 1, input_limit):
        runner = runners.make(prompts[: len(batch)], map(Node, range(len(batch))))
        for tokens in runner.decode(None, finished, choose):
            text, ended = encoder.read(tokens, "input")
            if (
                text
                and ended
                and input_key(text) not in known
                and len(encoder.prompt(text)) <= longest + 3
            ):
                inputs.setdefault(input_key(text), text)
    texts = list(inputs.values())[:n]
    answers = Prompted(encoder.template, shots.labels, tuple(shots)).answer(
        lens, texts, answer_limit
    )
    return [Example(text, a.text) for text, a in zip(texts, answers, strict=True) if a.text]
