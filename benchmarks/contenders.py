"""Other ways to score masks. Each takes a workload, and gives a function from masks to losses.

All but the plain loop unembed only the last position, which is in their favour.
"""

import copy
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
import transformers
from torch import Tensor

from benchmarks.workload import Workload

Scorer = Callable[[Tensor], Tensor]


def add_at_last_token(shifts: Tensor) -> list[tuple[str, Callable[..., Tensor]]]:
    """TransformerLens hooks that add ``shifts[layer]``."""

    def add(shift: Tensor, act: Tensor, hook: object) -> Tensor:
        act[:, -1] += shift.to(act)
        return act

    return [(f"blocks.{n}.hook_attn_out", partial(add, shift)) for n, shift in enumerate(shifts)]


def plain_loop(work: Workload) -> Scorer:
    def one(shift: Tensor) -> Tensor:
        hooks = add_at_last_token(shift)
        return work.loss(
            work.model.run_with_hooks(work.tokens, attention_mask=work.attention, fwd_hooks=hooks)
        )

    return _one_at_a_time(work, one)


def stacked(work: Workload) -> Scorer:
    def score(masks: Tensor) -> Tensor:
        shifts = work.shifts(masks).repeat_interleave(len(work.shots), dim=0).transpose(0, 1)
        logits = work.model.run_with_hooks(
            work.tokens.repeat(len(masks), 1),
            attention_mask=work.attention.repeat(len(masks), 1),
            fwd_hooks=add_at_last_token(shifts),
            logits_to_keep=1,
        )
        return work.loss(logits)

    return score


def cached_loop(work: Workload) -> Scorer:
    cache = transformers.DynamicCache()
    work.model(
        work.tokens[:, :-1],
        attention_mask=work.attention[:, :-1],
        past_key_values=cache,
        logits_to_keep=1,
    )

    def one(shift: Tensor) -> Tensor:
        fork = copy.copy(cache)
        fork.layers = [copy.copy(layer) for layer in cache.layers]
        with work.model.hooks(fwd_hooks=add_at_last_token(shift)):
            return work.loss(
                work.model(work.tokens[:, -1:], attention_mask=work.attention, past_key_values=fork)
            )

    return _one_at_a_time(work, one)


def with_nnsight(work: Workload) -> Scorer:
    import nnsight

    plain, inputs, path = _hugging_face(work)
    model = nnsight.NNsight(plain)
    projections = [model.get(path.format(num=n)) for n in range(len(work.latents))]

    def one(shift: Tensor) -> Tensor:
        with model.trace(**inputs):
            for projection, added in zip(projections, shift, strict=True):
                projection.output[:, -1] += added
            logits = model.output.logits.save()
        return work.loss(logits)

    return _one_at_a_time(work, one)


def with_steering_vectors(work: Workload) -> Scorer:
    from steering_vectors import SteeringVector

    plain, inputs, path = _hugging_face(work)

    def one(shift: Tensor) -> Tensor:
        vector = SteeringVector(dict(enumerate(shift)), layer_type="self_attn")
        with vector.apply(plain, layer_config={"self_attn": path}, min_token_index=-1):
            return work.loss(plain(**inputs).logits)

    return _one_at_a_time(work, one)


def available() -> dict[str, Callable[[Workload], Scorer]]:
    contenders = {"the plain loop": plain_loop, "stacked masks": stacked}
    for name, make in {"nnsight": with_nnsight, "steering_vectors": with_steering_vectors}.items():
        if find_spec(name):
            contenders[name] = make
        else:
            print(f"  {name} isn't installed, and is left out")
    return contenders | {"the cached loop": cached_loop}


def _one_at_a_time(work: Workload, one: Callable[[Tensor], Tensor]) -> Scorer:
    return lambda masks: torch.cat([one(shift) for shift in work.shifts(masks)])


def _hugging_face(work: Workload) -> tuple[torch.nn.Module, dict[str, object], str]:
    """The same model unwrapped, its inputs, and the path of its attention's output projections."""
    plain = transformers.AutoModelForCausalLM.from_pretrained(work.model_name, dtype=torch.float32)
    names = (name for name, _ in plain.named_modules())
    first = next(name for name in names if name.endswith(("c_proj", "o_proj", "attention.dense")))
    inputs = {
        "input_ids": work.tokens,
        "attention_mask": work.attention,
        "position_ids": (work.attention.cumsum(1) - 1).clamp(min=0),
        "logits_to_keep": 1,
        "use_cache": False,
    }
    return plain.to(work.device), inputs, first.replace(".0.", ".{num}.")
