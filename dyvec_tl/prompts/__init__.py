"""From examples to text and token ids: the template, its encoder, and the orders of shots."""

from dyvec_tl.prompts.encoder import Encoder
from dyvec_tl.prompts.orders import Prompt, in_groups, shuffle_outputs
from dyvec_tl.prompts.template import Template, as_template
from dyvec_tl.prompts.tokens import Tokens, shared_start

__all__ = [
    "Encoder",
    "Prompt",
    "Template",
    "Tokens",
    "as_template",
    "in_groups",
    "shared_start",
    "shuffle_outputs",
]
