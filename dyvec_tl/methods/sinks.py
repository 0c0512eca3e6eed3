"""Finding the attention sinks among a prompt's demonstrations.

A head with nothing to read rests its attention on a sink, which is usually the first token. Some
models have more, such as the first newline (Sun et al., 2024). Hiding one breaks heads that read
nothing, so that they would pass for reading heads.
"""

from collections.abc import Sequence

import torch

from dyvec_tl.models import Adapter
from dyvec_tl.models.patching import without_user_hooks
from dyvec_tl.prompts import Template
from dyvec_tl.tasks.examples import Example

_SHARE, _TIMES_TYPICAL = 0.08, 15  # A sink's share of all attention, and against the median token.
_FOLLOWING, _LOOKING = 16, 4


def find_sinks(adapter: Adapter, template: Template, shown: Sequence[Example]) -> tuple[int, ...]:
    """The indices of the demonstrations' tokens that are sinks."""
    encoder = adapter.encoder(template)
    (start, prefix), prompt = encoder.shown(shown), encoder.prompt("a", shown)
    # The nearest tokens get much attention in any model, so we look back from further on.
    tokens = (prefix + (prompt[len(prefix) :] * _FOLLOWING)[:_FOLLOWING])[: adapter.context]
    with without_user_hooks(adapter.modules):
        patterns = adapter.attention_patterns(
            torch.tensor([tokens], device=adapter.device), _LOOKING
        )
    shares = patterns[..., start : len(prefix)].mean((0, 1, 2, 3)).cpu()
    is_sink = (shares > _SHARE) & (shares > _TIMES_TYPICAL * shares.median())
    return tuple((start + is_sink.nonzero()[:, 0]).tolist())
